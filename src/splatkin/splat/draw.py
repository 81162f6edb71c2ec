"""The rasterizer's entry points, and the autograd function that dispatches to a backend."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from splatkin.arrays import check_shapes
from splatkin.camera import Camera
from splatkin.compute import devices
from splatkin.splat.model import JOINTS_PER_SPLAT, Rendering, SkinWeights, Splats

_CHANNELS_PER_PASS = 3


def rasterize(
    means: Tensor,
    quats_wxyz: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    camera: Camera,
    *,
    background: Tensor | Sequence[float] | None = None,
    antialias: bool = False,
) -> Rendering:
    """Draw 3D Gaussians by EWA splatting. Gradients reach every tensor, the camera's and the background included.

    Args:
        means: (N, 3) centers in meters.
        quats_wxyz: (N, 4) rotations; they are normalized here.
        scales: (N, 3) standard deviations in meters.
        opacities: (N,) from 0 to 1.
        colors: (N, C) values to blend: RGB, and any further channels such as depth or normals.
        camera: Also defines the image size.
        background: A color (C,) or an image (H, W, C). Black by default.
        antialias: Scale each opacity to compensate for the 0.3 px² blur, as Mip-Splatting does.

    Raises:
        ValueError: If an argument has the wrong type or shape, or a camera on the CPU is not finite.
    """
    tensors = {"means": means, "quats_wxyz": quats_wxyz, "scales": scales, "opacities": opacities, "colors": colors}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}; use torch.as_tensor({name})")
    if not means.is_floating_point():  # The image has the same dtype.
        raise ValueError(f"means must have a floating-point dtype, got {means.dtype}; use means.float()")
    if not isinstance(camera, Camera):
        raise ValueError(f"camera must be a splatkin.Camera, got {type(camera).__name__}")
    splats = Splats(**tensors)
    return draw(splats, camera, background=background, antialias=antialias)


def draw(
    splats: Splats,
    camera: Camera,
    *,
    skin: SkinWeights | None = None,
    world_from_rest: Tensor | None = None,
    background: Tensor | Sequence[float] | None = None,
    antialias: bool = False,
) -> Rendering:
    """Like `rasterize`, with optional linear blend skinning by `skin` and the (J, 4, 4) `world_from_rest`."""
    _check_devices(splats, skin, world_from_rest)
    device = splats.means.device
    pixel_from_world = camera.pixel_from_world
    # Reading a camera that is on a GPU would synchronize with it.
    if pixel_from_world.is_cpu and not all(math.isfinite(value) for row in pixel_from_world.tolist() for value in row):
        raise ValueError(
            f"camera must be finite, got intrinsic {camera.intrinsic.tolist()} "
            f"and camera_from_world {camera.camera_from_world.tolist()}"
        )
    pixel_from_rest = pixel_from_world[None].to(device)
    if skin is not None and world_from_rest is not None:
        check_shapes(means=(splats.means, "N 3"), joints=(skin.joints, "N 4"), transforms=(world_from_rest, "J 4 4"))
        pixel_from_rest = pixel_from_rest.to(world_from_rest) @ world_from_rest
    elif skin is None and world_from_rest is None:
        # With empty skin weights, the kernels apply the single transform to every splat.
        skin = SkinWeights(
            joints=torch.empty(0, JOINTS_PER_SPLAT, dtype=torch.int32, device=device),
            weights=torch.empty(0, JOINTS_PER_SPLAT, device=device),
        )
    else:
        given_name = "world_from_rest" if skin is None else "skin"
        raise ValueError(f"skin and world_from_rest must be given together, got only {given_name}")

    channel_count = splats.colors.shape[1]
    if background is None:
        background = torch.zeros(channel_count, device=device)
    background = torch.as_tensor(background, device=device)
    background_shape = f"{channel_count}" if background.ndim < 2 else f"{camera.height} {camera.width} {channel_count}"
    check_shapes(background=(background, background_shape))

    def draw_pass(pass_colors: Tensor, pass_background: Tensor) -> tuple[Tensor, Tensor]:
        geometry = (splats.means, splats.quats_wxyz, splats.scales, splats.opacities)
        inputs = (*geometry, pass_colors, skin.weights, pad(pixel_from_rest, (0, 0, 0, 1)), pass_background)
        float_inputs = [tensor.float().contiguous() for tensor in inputs]
        return _Draw.apply(camera.width, camera.height, antialias, skin.joints.int().contiguous(), *float_inputs)

    if channel_count == _CHANNELS_PER_PASS:
        color, alpha = draw_pass(splats.colors, background)
    else:
        pass_count = max(math.ceil(channel_count / _CHANNELS_PER_PASS), 1)  # Without channels, alpha still needs one.
        padding = (0, pass_count * _CHANNELS_PER_PASS - channel_count)
        color_groups = pad(splats.colors, padding).split(_CHANNELS_PER_PASS, -1)
        background_groups = pad(background, padding).split(_CHANNELS_PER_PASS, -1)
        passes = [draw_pass(*group) for group in zip(color_groups, background_groups, strict=True)]
        color = torch.cat([pass_color for pass_color, _ in passes], -1)[:, :, :channel_count]
        alpha = passes[0][1]
    return Rendering(color.to(splats.means.dtype), alpha.to(splats.means.dtype))


def _check_devices(splats: Splats, skin: SkinWeights | None, world_from_rest: Tensor | None) -> None:
    tensors = list(splats.tensors)
    if skin is not None and world_from_rest is not None:
        tensors += [skin.joints, skin.weights, world_from_rest]
    tensor_devices = {tensor.device for tensor in tensors}
    if len(tensor_devices) > 1 or splats.means.device.type == "mps":
        names = ", ".join(sorted(map(str, tensor_devices)))
        raise ValueError(f"the splats' tensors must all be on the CPU or all on one CUDA device, got {names}")


def _load_backend(device: torch.device) -> ModuleType:
    """Import the backend for `device` on first use, so that the CPU path never requires Triton."""
    if devices.get_backend(device) == "cpu":
        from splatkin.splat import cpu

        return cpu
    from splatkin.splat import gpu

    return gpu


class _Draw(torch.autograd.Function):
    """One three-channel pass. `tensors` are the fields of `cpu.layout.SceneArrays`, then the background."""

    @staticmethod
    def forward(ctx: Any, width: int, height: int, antialias: bool, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        *scene, background = tensors
        ctx.backend = _load_backend(background.device)
        color, alpha, ctx.bins = ctx.backend.forward(scene, background, width, height, antialias)
        ctx.antialias = antialias
        ctx.save_for_backward(*tensors, color, alpha)
        return color, alpha

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_color: Tensor, d_alpha: Tensor) -> tuple[Tensor | None, ...]:
        *scene, background, color, alpha = ctx.saved_tensors
        images = (color, alpha, d_color.contiguous(), d_alpha.contiguous())
        d_scene = ctx.backend.backward(scene, ctx.bins, images, ctx.antialias)
        d_background = None
        if ctx.needs_input_grad[-1]:
            d_background = (d_color * (1 - alpha[:, :, None])).sum_to_size(background.shape)
        return None, None, None, None, *d_scene, d_background
