"""Time splatkin's LPIPS against the `lpips` package in one run: python benchmarks/lpips_speed.py [NET...]

VGG has its published weights. The other backbones have random weights, which do not affect the time.
"""

import sys
from collections.abc import Callable
from functools import partial

import skimage.data
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from splatkin import LPIPS
from splatkin.metrics.lpips import PatchLoss, Weights
from splatkin_dev.lpips_peer import get_backbone_weights, get_linear_weights, load_reference_lpips
from splatkin_dev.timing import measure_best_ms

RUN_COUNTS_BY_SIZE_PX = {64: 30, 256: 6, 1080: 2}

Metric = Callable[[Tensor, Tensor], Tensor]


def make_image_pair(size_px: int) -> tuple[Tensor, Tensor]:
    """Return a blurred and a sharp photograph, each (1, 3, size_px, size_px)."""
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    sharp = interpolate(photo, (size_px, size_px), mode="bilinear", antialias=True).clamp(0, 1).contiguous()
    return avg_pool2d(sharp, 3, 1, 1), sharp


def run_forward(metric: Metric, a: Tensor, b: Tensor) -> None:
    metric(a, b)


def run_forward_and_backward(metric: Metric, a: Tensor, b: Tensor) -> None:
    metric(a, b).sum().backward()


def measure_patch_loss_ms(metric: LPIPS) -> float:
    image, target = (batch[0].permute(1, 2, 0).contiguous() for batch in make_image_pair(540))
    loss = PatchLoss(metric, target)
    image.requires_grad_()
    return measure_best_ms(lambda: loss(image).backward(), 40)


def main(nets: list[str]) -> None:
    print(
        "| backbone | size | forward: package, ms | ours | ratio | as a loss: package, ms | ours | ratio | difference |"
    )
    for net in nets:
        model = load_reference_lpips(net, Weights.load_published(net).backbone if net == "vgg" else None)
        reference = partial(model, normalize=True)
        metric = LPIPS(weights=Weights(net, get_backbone_weights(model), get_linear_weights(model), "benchmark"))
        for size_px, run_count in RUN_COUNTS_BY_SIZE_PX.items():
            a, b = make_image_pair(size_px)
            cells = []
            for run, image in ((run_forward, a), (run_forward_and_backward, a.clone().requires_grad_())):
                reference_ms = measure_best_ms(partial(run, reference, image, b), run_count)
                splatkin_ms = measure_best_ms(partial(run, metric, image, b), run_count)
                cells += [f"{reference_ms:,.1f}", f"{splatkin_ms:,.1f}", f"{reference_ms / splatkin_ms:.1f}"]
            difference = abs(reference(a, b).item() - metric(a, b).item())
            print(f"| {net} | {size_px}² | {' | '.join(cells)} | {difference:.0e} |", flush=True)
        print(f"{net}: PatchLoss on 540², {measure_patch_loss_ms(metric):.1f} ms", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:] or ["vgg", "alex", "squeeze"])
