"""Check the GPU backend against the reference, then time it. Needs no network and no data."""

import itertools
import json
import time
from collections.abc import Callable
from dataclasses import replace

import torch
import tyro

from splatkin import Camera, Pose, Rendering, SplatkinError, rasterize
from splatkin.avatar.model import concatenate_posed
from splatkin.compute.devices import CPU, to_device
from splatkin.metrics import compute_psnr
from splatkin.option_types import DeviceName
from splatkin.splat import SkinWeights, Splats, draw
from splatkin.splat.device import choose_device
from splatkin.splat.reference import draw_reference
from splatkin.train import Settings, fit_avatar
from splatkin.train.loss import compute_image_loss, compute_reference_loss
from splatkin.train.schedule import schedule_step
from splatkin.train.step import AvatarOptimizer
from splatkin_dev.mannequin import build_mannequin
from splatkin_dev.synthetic_scene import SyntheticScene, make_turntable_scene

MAX_RELATIVE_ERROR = 0.01
WARMUP_RUN_COUNT = 3


def print_row(**fields: object) -> None:
    """Print `fields` as one line of JSON, with floats rounded to four significant digits."""
    row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in fields.items()}
    print(json.dumps(row), flush=True)


def check_against_reference(device: torch.device) -> None:
    """Exit unless a skinned image, its loss and every gradient on `device` match the float64 reference."""
    scene = make_turntable_scene(build_mannequin(), 1000, 56)
    posed = scene.avatar.pose(scene.poses[1])

    def compute_outputs(
        draw_function: Callable[..., Rendering],
        loss_function: Callable[..., torch.Tensor],
        target_device: torch.device,
        dtype: torch.dtype,
    ) -> list[torch.Tensor]:
        inputs = *posed.splats.tensors, posed.skin.weights, posed.world_from_rest
        leaves = [tensor.to(target_device, dtype, copy=True).requires_grad_() for tensor in inputs]
        *splat_tensors, weights, transforms = leaves
        splats = Splats(*splat_tensors)
        skin = SkinWeights(posed.skin.joints.to(target_device), weights)
        background = torch.tensor([0.2, 0.5, 0.9]).to(target_device, dtype)
        image = draw_function(
            splats, scene.camera, skin=skin, world_from_rest=transforms, background=background, antialias=True
        )
        loss = loss_function(image, scene.views[4].rgba.to(target_device), background)
        return [tensor.detach().cpu().double() for tensor in (image.color, loss, *torch.autograd.grad(loss, leaves))]

    names = "color", "loss", "means", "quats_wxyz", "scales", "opacities", "colors", "weights", "transforms"
    actual_outputs = compute_outputs(draw, compute_image_loss, device, torch.float32)
    expected_outputs = compute_outputs(draw_reference, compute_reference_loss, CPU, torch.float64)
    errors = {
        name: float((actual - expected).norm() / expected.norm())
        for name, actual, expected in zip(names, actual_outputs, expected_outputs, strict=True)
    }
    print_row(check="relative error", **errors)
    failures = {name: error for name, error in errors.items() if not error < MAX_RELATIVE_ERROR}
    if failures:
        raise SystemExit(f"The kernels' relative errors must be below {MAX_RELATIVE_ERROR}, got {failures}.")


def measure_mean_ms(call: Callable[[], object], run_count: int, device: torch.device) -> float:
    """Return the mean wall time of `run_count` calls that are queued back to back, including the host's overhead."""
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(WARMUP_RUN_COUNT):
        call()
    synchronize()
    start = time.perf_counter()
    for _ in range(run_count):
        call()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / run_count


def rasterize_with_gsplat(*tensors: torch.Tensor, camera: Camera) -> Rendering:
    from gsplat import rasterization

    cameras = camera.camera_from_world[None], camera.intrinsic[None]
    color, alpha, _ = rasterization(*tensors, *cameras, camera.width, camera.height, packed=False)
    return Rendering(color[0], alpha[0, :, :, 0])


def measure_rasterizers(scene: SyntheticScene, run_count: int, device: torch.device) -> None:
    """Time both rasterizers on the avatar in its rest pose, because gsplat does not support skinning."""
    tensors = [tensor.to(device, copy=True).requires_grad_() for tensor in scene.avatar.splats.tensors]
    splat_count = len(scene.avatar.splats.means)
    camera = to_device(scene.camera, device)
    d_color = torch.rand(camera.height, camera.width, 3, device=device)

    def measure_program(program: str, rasterizer: Callable[..., Rendering]) -> None:
        def run_forward() -> torch.Tensor:
            return rasterizer(*tensors, camera=camera).color

        forward_ms = measure_mean_ms(run_forward, run_count, device)
        total_ms = measure_mean_ms(lambda: torch.autograd.grad(run_forward(), tensors, d_color), run_count, device)
        print_row(
            splats=splat_count,
            program=program,
            forward_ms=forward_ms,
            backward_ms=total_ms - forward_ms,
            with_backward_ms=total_ms,
        )

    measure_program("splatkin", rasterize)
    if device.type == "cuda":
        try:
            measure_program("gsplat", rasterize_with_gsplat)
        except (ImportError, AttributeError, RuntimeError) as error:  # Not installed, or its kernels failed to build.
            print_row(splats=splat_count, program="gsplat", skipped=str(error)[:200])


def measure_step_ms(scene: SyntheticScene, settings: Settings, run_count: int, device: torch.device) -> float:
    """Return the mean time of a training step. The optimizer is freed on return, so later peak memory excludes it."""
    optimizer = AvatarOptimizer(scene.body, scene.body.get_mean_shape(), scene.poses, scene.views, settings, device)
    view = to_device(scene.views[0], device)
    # Every periodic task runs at its normal interval, with the learning rates of the middle of training.
    plans = (replace(schedule_step(settings, index), progress=0.5) for index in itertools.count())
    return measure_mean_ms(lambda: optimizer.step(0, view, next(plans)), run_count, device)


def measure_training(scene: SyntheticScene, run_count: int, fit_steps: int, device: torch.device) -> None:
    """Time one training step, then time and score a fit of `fit_steps` steps."""
    splat_count = len(scene.avatar.splats.means)
    shape = scene.body.get_mean_shape()
    settings = Settings(0, 0, splat_count, fit_steps, 1)
    step_ms = measure_step_ms(scene, settings, run_count, device)

    # Hold out the first view, and train on the others from slightly perturbed poses.
    torch.manual_seed(0)
    poses = replace(scene.poses[1:], rotations=scene.poses.rotations[1:] + 0.01 * torch.randn(1, 55, 3))
    start = time.perf_counter()
    avatar = fit_avatar(scene.body, shape, poses, scene.views[1:], settings, device)
    fit_seconds = time.perf_counter() - start
    view = to_device(scene.views[0], device)
    rendered = avatar.to(device).render(view.camera, scene.poses[0], (0, 0, 0)).color
    psnr = float(compute_psnr(rendered, view.rgba[:, :, :3] / 255))
    print_row(splats=splat_count, step_ms=step_ms, fit_steps=fit_steps, fit_seconds=fit_seconds, fit_held_out_psnr=psnr)


def measure_playback(scene: SyntheticScene, person_count: int, run_count: int, device: torch.device) -> None:
    """Time posing and rendering `person_count` copies of the avatar in one image."""
    avatar = scene.avatar.to(device)
    camera = to_device(scene.camera, device)
    poses = []
    for index in range(person_count):
        # Several people stand in rows of five, farther from the camera so that they fit in the image.
        offset = [0.9 * (index % 5 - 2), 0, -5 - index // 5] if person_count > 1 else [0, 0, 0]
        pose = Pose(scene.poses.rotations[index], scene.poses.pelvis[index] + torch.tensor(offset))
        poses.append(to_device(pose, device))
    white = torch.ones(3, device=device)

    def render_frame() -> None:
        concatenate_posed([avatar.pose(pose) for pose in poses], camera).render(camera, white)

    frame_ms = measure_mean_ms(render_frame, run_count, device)
    print_row(splats=person_count * len(avatar.splats.means), people=person_count, frames_per_second=1e3 / frame_ms)


def main(
    device: DeviceName = "cuda",
    cases: tuple[tuple[int, int], ...] = ((50_000, 540), (200_000, 1080), (1_400_000, 1080)),
    runs: int = 100,
    fit_steps: int = 500,
) -> None:
    """Args:
    device: With "cpu", the same measurements run on the CPU backend.
    cases: Pairs of splat count and image side in pixels. Playback is timed on the first.
    runs: The number of calls per timing.
    fit_steps: The number of steps in the short fit.
    """
    try:
        torch_device = choose_device(device)
    except SplatkinError as error:
        raise SystemExit(str(error)) from error
    is_cuda = torch_device.type == "cuda"
    print_row(device=torch.cuda.get_device_name(torch_device) if is_cuda else "cpu", torch=torch.__version__)
    check_against_reference(torch_device)
    for splat_count, side_px in cases:
        scene = make_turntable_scene(build_mannequin(), splat_count, side_px)
        measure_rasterizers(scene, runs, torch_device)
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        measure_training(scene, runs, fit_steps, torch_device)
        if is_cuda:
            print_row(splats=splat_count, training_peak_gb=torch.cuda.max_memory_allocated() / 1e9)
        if (splat_count, side_px) == cases[0]:
            for person_count in (1, 10):
                measure_playback(scene, person_count, runs, torch_device)


if __name__ == "__main__":
    tyro.cli(main)
