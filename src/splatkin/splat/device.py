"""Device selection, with a self-test of the rasterizer's GPU kernels."""

import importlib.util
import warnings
from collections.abc import Callable
from functools import cache

import torch

from splatkin.camera import Camera
from splatkin.compute.devices import CPU
from splatkin.errors import SplatkinError
from splatkin.option_types import DeviceName
from splatkin.splat.draw import draw
from splatkin.splat.model import Rendering, SkinWeights, Splats
from splatkin.splat.reference import draw_reference

_CUDA = torch.device("cuda")
_MAX_RELATIVE_ERROR = 0.01
_MAX_MESSAGE_LENGTH = 300  # Triton's errors are long and end with the cause, so only the tail is shown.


def choose_device(name: DeviceName, needs_rasterizer: bool = True) -> torch.device:
    """Return the device called `name`. "auto" selects CUDA if it is usable, and otherwise the CPU.

    With `needs_rasterizer`, CUDA is usable only if Triton is installed and the rasterizer passes its self-test.
    """
    if name not in ("auto", "cpu", "cuda"):
        raise SplatkinError(f"device must be auto, cpu or cuda, got {name!r}.")
    if name == "cpu":
        return CPU
    if not torch.cuda.is_available():
        if name == "auto":
            return CPU
        cause = "PyTorch finds no NVIDIA GPU" if torch.version.cuda else "this build of PyTorch has no CUDA support"
        raise SplatkinError(f"CUDA cannot be used: {cause}. Fix that, or use --device cpu.")
    failure = run_self_test(_CUDA) if needs_rasterizer else _test_allocation(_CUDA)
    if failure is None:
        return _CUDA
    if name == "cuda":
        raise SplatkinError(f"CUDA cannot be used: {failure}. Fix that, or use --device cpu.")
    warnings.warn(f"Using the CPU although a GPU is present: {failure}.", stacklevel=2)
    return CPU


@cache
def run_self_test(device: torch.device) -> str | None:
    """Compare a small scene's image and gradients on `device` with the reference. Return the failure, or None."""
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    try:
        actual_outputs = _render_test_scene(draw, device)
        expected_outputs = _render_test_scene(draw_reference, CPU)
    except Exception as error:  # Triton's and the driver's exceptions have no common base class.
        return f"the rasterizer self-test failed ({_shorten_message(error)})"
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        error_norm = (actual - expected).norm()
        if not error_norm <= _MAX_RELATIVE_ERROR * expected.norm():  # Negated so that NaN fails.
            return (
                "the rasterizer self-test came out wrong "
                f"(relative error {error_norm / expected.norm():.2g}, tolerance {_MAX_RELATIVE_ERROR})"
            )
    return None


def _test_allocation(device: torch.device) -> str | None:
    """Fill a tensor on `device`, which fails if PyTorch does not support that GPU. Return the failure, or None."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        return f"PyTorch cannot run on the GPU ({_shorten_message(error)})"
    return None


def _shorten_message(error: Exception) -> str:
    return " ".join(str(error).split())[-_MAX_MESSAGE_LENGTH:].rstrip(".")


@torch.inference_mode(False)
@torch.enable_grad()
def _render_test_scene(draw_function: Callable[..., Rendering], device: torch.device) -> list[torch.Tensor]:
    """Return the image of a fixed, skinned scene and its gradients, on the CPU."""
    parameters = torch.rand(60, 14, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    means, quats, scales, opacities, colors = parameters.split([3, 4, 3, 1, 3], 1)
    splats = Splats(means - 0.5, quats, 0.1 * scales, opacities[:, 0], colors)
    transforms = torch.eye(4).repeat(4, 1, 1)
    transforms[:, 2, 3] = 2
    transforms = transforms.to(device).requires_grad_()
    skin = SkinWeights.from_dense(quats.detach())
    camera = Camera.from_focal_length(50, 40, 24)
    image = draw_function(splats, camera, skin=skin, world_from_rest=transforms, antialias=True).color
    gradients = torch.autograd.grad(image.square().sum(), [parameters, transforms])
    return [tensor.detach().cpu() for tensor in (image, *gradients)]
