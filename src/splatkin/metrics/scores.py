"""PSNR, SSIM and LPIPS as one result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from splatkin.metrics.lazy_image import LazyImage
from splatkin.metrics.lpips import LPIPS
from splatkin.metrics.pixelwise import compute_psnr, compute_ssim


@dataclass(frozen=True)
class Scores:
    """Mean metrics over `frames` image pairs. The LPIPS fields are None if LPIPS was not computed."""

    frames: int
    psnr: float
    ssim: float
    lpips: float | None = None
    lpips_net: str | None = None
    lpips_variant: str | None = None

    @staticmethod
    @torch.no_grad()
    def from_images(a: Tensor, b: Tensor, metric: LPIPS | None) -> "Scores":
        """Score the images `a` and `b`, (H, W, 3) from 0 to 1. LPIPS is skipped if `metric` is None."""
        scores = Scores.from_pixels(a, b)
        return scores if metric is None else scores.with_lpips(float(metric(a, b)), metric)

    @staticmethod
    @torch.no_grad()
    def from_pixels(a: Tensor | LazyImage, b: Tensor | LazyImage) -> "Scores":
        """Return the PSNR and SSIM of the images `a` and `b`."""
        return Scores(frames=1, psnr=float(compute_psnr(a, b)), ssim=float(compute_ssim(a, b)))

    def with_lpips(self, distance: float, metric: LPIPS) -> "Scores":
        return replace(self, lpips=distance, lpips_net=metric.net, lpips_variant=metric.variant)

    @staticmethod
    def average(pair_scores: Sequence["Scores"]) -> "Scores":
        """Return the mean of `pair_scores`, each of which describes one image pair."""
        distances = [scores.lpips for scores in pair_scores if scores.lpips is not None]
        return replace(
            pair_scores[0],
            frames=len(pair_scores),
            psnr=fmean(scores.psnr for scores in pair_scores),
            ssim=fmean(scores.ssim for scores in pair_scores),
            lpips=fmean(distances) if distances else None,
        )

    def __str__(self) -> str:
        lpips = "" if self.lpips is None else f", LPIPS ({self.lpips_net}, {self.lpips_variant}) {self.lpips:.4f}"
        return f"PSNR {self.psnr:.2f} dB, SSIM {self.ssim:.4f}{lpips}, over {self.frames} frames"
