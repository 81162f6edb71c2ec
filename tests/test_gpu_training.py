"""Checks of GPU training that need no GPU.

Values come from Triton's interpreter. Device placement is checked on PyTorch's `meta` device, whose tensors hold no
values: reading one fails, and a tensor left on the CPU is detectable.
"""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splatkin import SplatkinError
from splatkin.compute.devices import CPU, to_device
from splatkin.splat import device as device_selection
from splatkin.train import Settings, TrainingView, fit_avatar, fit_pose
from splatkin.train.schedule import schedule_step
from splatkin.train.settings import SMALL_GRID
from splatkin.train.step import AvatarOptimizer
from splatkin_dev.mannequin import build_mannequin
from splatkin_dev.synthetic_scene import make_turntable_scene

REPOSITORY_ROOT = Path(__file__).parents[1]
META = torch.device("meta")
KERNEL_COUNT = 7


@pytest.fixture(scope="module")
def scene():
    return make_turntable_scene(build_mannequin(), 150, 16)


def test_gpu_training_matches_cpu_training(scene, request):
    settings = Settings(tracked_frames=1, views=1, splats=40, steps=2, fine_share=1)
    shape = scene.body.get_mean_shape()

    def train_on_device(device):
        return fit_avatar(scene.body, shape, scene.poses[:1], scene.views[1:2], settings, device)

    initial_splats = AvatarOptimizer(scene.body, shape, scene.poses, scene.views, settings, CPU).model.build_splats()
    cpu_avatar = train_on_device(CPU)
    gpu_avatar = train_on_device(request.getfixturevalue("gpu"))
    for name, initial in vars(initial_splats).items():
        expected = getattr(cpu_avatar.splats, name)
        actual = getattr(gpu_avatar.splats, name)
        assert (actual - expected).abs().mean() < 0.05 * (expected - initial).abs().mean(), name
    assert (gpu_avatar.motion.poses.pelvis - cpu_avatar.motion.poses.pelvis).abs().max() < 1e-4


class HostTensorDetector(TorchDispatchMode):
    """Records each operation that uses a CPU tensor, except scalars such as a learning rate, which go by value."""

    def __init__(self):
        super().__init__()
        self.host_operations = []
        self.launched_kernels = []

    def check_arguments(self, operation_name, arguments):
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim for leaf in tree_leaves(arguments)):
            self.host_operations.append(operation_name)

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.check_arguments(str(operation), (args, kwargs, result))
        return result


@pytest.fixture
def detector(monkeypatch):
    """A `HostTensorDetector` that also receives Triton's kernel launches, which are not executed."""
    jit = pytest.importorskip("triton.runtime.jit")
    detector = HostTensorDetector()

    def get_launcher(kernel, _grid):
        def record_launch(*args, **_):
            detector.launched_kernels.append(kernel.fn)
            detector.check_arguments(kernel.fn.__name__, args)

        return record_launch

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", get_launcher)
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    return detector


def test_gpu_step_uses_no_host_tensors(scene, detector):
    settings = Settings(
        tracked_frames=1, views=1, splats=150, steps=50, fine_share=1, field=SMALL_GRID, time_occlusion=True
    )
    optimizer = AvatarOptimizer(scene.body, scene.body.get_mean_shape(), scene.poses, scene.views, settings, META)
    cpu_view = scene.views[0]
    cpu_view = replace(cpu_view, maps=torch.zeros(16, 16, 4), normalized_time=torch.zeros(()), close_ups=(cpu_view,))
    view = to_device(cpu_view, META)
    optimizer.step(0, view, schedule_step(settings, 0))  # Constants are copied to the device on first use.
    detector.launched_kernels.clear()
    with detector:
        for step_index in range(1, 25):  # Covers every periodic task, and the first step of the other poses.
            optimizer.step(step_index % 12, view, schedule_step(settings, step_index))
    assert detector.host_operations == []
    assert len(set(detector.launched_kernels)) == KERNEL_COUNT

    with detector:
        optimizer.step(0, TrainingView(view.rgba, scene.camera), schedule_step(settings, 25))
    assert detector.host_operations, "a camera on the CPU must be detected"


def test_gpu_pose_fitting_uses_no_host_tensors(scene, detector):
    avatar, pose, view = to_device((scene.avatar, scene.poses[0], scene.views[0]), META)
    fit_pose(avatar, pose, [view], step_count=4)  # Constants are copied to the device on first use.
    with detector:
        assert fit_pose(avatar, pose, [view], step_count=4).pelvis.is_meta
    assert detector.host_operations == []


def test_gpu_kernels_compile_for_ampere_and_hopper(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script_path = REPOSITORY_ROOT / "tests/compile_kernels.py"
    processes = {
        capability: subprocess.Popen([sys.executable, script_path, capability], stdout=subprocess.PIPE)
        for capability in ("80", "90")
    }
    for capability, process in processes.items():
        kernels = json.loads(process.communicate()[0])
        assert len({kernel["name"] for kernel in kernels}) == KERNEL_COUNT
        for kernel in kernels:
            assert f".target sm_{capability}" in kernel["target"], kernel
            assert kernel["cubin_bytes"] > 0, kernel
            assert kernel["shared_bytes"] <= 99 * 1024, kernel  # The smallest limit among GPUs of these generations.


def test_gpu_self_test_passes_and_detects_incorrect_render(gpu, monkeypatch):
    run_uncached_self_test = device_selection.run_self_test.__wrapped__
    assert run_uncached_self_test(gpu) is None
    draw = device_selection.draw

    def draw_without_antialiasing(*args, **options):
        return draw(*args, **options | {"antialias": False})

    monkeypatch.setattr(device_selection, "draw", draw_without_antialiasing)
    assert "came out wrong" in run_uncached_self_test(gpu)


@pytest.mark.parametrize(
    ("has_cuda", "failure"), [(False, None), (True, "the triton package is not installed"), (True, None)]
)
def test_gpu_is_chosen_only_if_self_test_passes(monkeypatch, recwarn, has_cuda, failure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(device_selection, "run_self_test", lambda _: failure)
    is_usable = has_cuda and not failure
    assert device_selection.choose_device("cpu") == CPU
    assert device_selection.choose_device("auto").type == ("cuda" if is_usable else "cpu")
    assert any("triton" in str(warning.message) for warning in recwarn) == bool(failure)
    if not is_usable:
        with pytest.raises(SplatkinError, match=f"CUDA cannot be used: {failure or ''}"):
            device_selection.choose_device("cuda")


def test_gpu_benchmark_runs_without_triton():
    arguments = ["gpu.py", "--device", "cpu", "--cases", "2000", "64", "--runs", "2", "--fit-steps", "20"]
    script = f"import sys, runpy; sys.modules['triton'] = None; sys.argv = {arguments}; "
    script += "runpy.run_path('gpu.py', run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT / "benchmarks")
    rows = [json.loads(line) for line in output.splitlines()]
    assert rows[1]["means"] < 0.01
    assert rows[3]["fit_held_out_psnr"] > 20
    assert rows[-1]["people"] == 10
