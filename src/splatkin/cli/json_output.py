"""The JSON objects that `--json` prints. Their keys are public, and independent of the results' attribute names."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import tyro

if TYPE_CHECKING:
    from splatkin.metrics.scores import Scores
    from splatkin.pipeline.bapps import BappsScores
    from splatkin.pipeline.comparison import Comparison

JsonFlag = Annotated[bool, tyro.conf.arg(help="Print the result as one JSON object.")]


def format_scores_json(scores: "Scores") -> str:
    """Return the output of `evaluate --json`."""
    return json.dumps(_encode_scores(scores))


def format_comparison_json(comparison: "Comparison") -> str:
    """Return the output of `compare --json`: the keys of `evaluate --json`, and `pairs`."""
    pairs = [
        {"a": pair.a, "b": pair.b, "psnr": pair.psnr, "ssim": pair.ssim, "lpips": pair.lpips}
        for pair in comparison.pairs
    ]
    return json.dumps(_encode_scores(comparison) | {"pairs": pairs})


def format_bapps_json(scores: "BappsScores") -> str:
    """Return the output of `bapps score --json`."""
    return json.dumps(
        {
            "two_afc": scores.two_afc,
            "jnd": scores.jnd,
            "lpips_net": scores.lpips_net,
            "lpips_variant": scores.lpips_variant,
        }
    )


def _encode_scores(scores: "Scores") -> dict[str, Any]:
    return {
        "frames": scores.frames,
        "psnr": scores.psnr,
        "ssim": scores.ssim,
        "lpips": scores.lpips,
        "lpips_net": scores.lpips_net,
        "lpips_variant": scores.lpips_variant,
    }
