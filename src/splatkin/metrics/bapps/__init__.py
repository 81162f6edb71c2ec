"""The 2AFC and JND benchmarks and the training procedure of the LPIPS paper, for data in the BAPPS layout."""

from splatkin.metrics.bapps.agreement import compute_jnd_score, compute_two_afc_score
from splatkin.metrics.bapps.calibration import train_lpips_weights
from splatkin.metrics.bapps.distortions import DISTORTIONS, distort
from splatkin.metrics.bapps.layout import Judgments, find_judgment_sets

__all__ = [
    "DISTORTIONS",
    "Judgments",
    "compute_jnd_score",
    "compute_two_afc_score",
    "distort",
    "find_judgment_sets",
    "train_lpips_weights",
]
