"""Both backends' kernels match the float64 reference rasterizer in values and in every gradient."""

from dataclasses import replace

import numba
import pytest
import roma
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from splatkin import Camera, rasterize
from splatkin.compute import devices
from splatkin.splat import SkinWeights, Splats, draw
from splatkin.splat.reference import draw_reference, project_splats

SPLAT_COUNT = 60


def make_rigid_transforms(count, std):
    transforms = torch.eye(4, dtype=torch.float64).repeat(count, 1, 1)
    transforms[:, :3, :3] = roma.rotvec_to_rotmat(std * torch.randn(count, 3, dtype=torch.float64))
    transforms[:, :3, 3] = 0.3 * std * torch.randn(count, 3)
    return transforms


def make_scene(splat_count=SPLAT_COUNT, width=83, height=70, channel_count=3, skinned=False, seed=0):
    """Return the inputs and image size of a scene about 3 m in front of a rotated, skewed, off-center camera."""
    torch.manual_seed(seed)
    inputs = {
        "means": torch.randn(splat_count, 3) * 0.5 + torch.tensor([0, 0, 3]),
        "quats_wxyz": torch.randn(splat_count, 4),
        "scales": torch.rand(splat_count, 3) ** 2 * 0.2 + 0.003,
        "opacities": torch.rand(splat_count),
        "colors": torch.rand(splat_count, channel_count),
        "intrinsic": torch.tensor([[90, 1.5, 0.4 * width], [0, 100, 0.6 * height], [0, 0, 1]]),
        "camera_from_world": make_rigid_transforms(1, 0.1)[0],
        "background": torch.rand(channel_count),
    }
    if skinned:
        inputs |= {
            "joints": torch.randint(0, 7, (splat_count, 4), dtype=torch.int32),
            "weights": torch.randn(splat_count, 4).softmax(1),
            "world_from_rest": make_rigid_transforms(7, 0.2),
        }
    return inputs, (width, height)


@pytest.fixture
def make_device_scene(device):
    """Like `make_scene`, but limits the image to `interpreter_size` in Triton's interpreter, which is slow."""
    is_interpreted = device.type == "cpu" and devices.get_backend(device) == "gpu"

    def make_limited_scene(splat_count=SPLAT_COUNT, width=83, height=70, *args, interpreter_size=(13, 7), **options):
        if is_interpreted:
            width = min(width, interpreter_size[0])
            height = min(height, interpreter_size[1])
        return make_scene(splat_count, width, height, *args, **options)

    return make_limited_scene


def make_splats(inputs):
    return Splats(inputs["means"], inputs["quats_wxyz"], inputs["scales"], inputs["opacities"], inputs["colors"])


def render_with_gradients(draw_function, inputs, size, dtype=torch.float32, antialias=False, device="cpu"):
    """Return a dict of color, alpha, and each input's gradient under a fixed random loss."""
    leaves = {
        name: tensor.float().to(device, dtype).clone().requires_grad_()
        for name, tensor in inputs.items()
        if name != "joints"
    }
    image = draw_function(
        make_splats(leaves),
        Camera(leaves["intrinsic"], leaves["camera_from_world"], *size),
        skin=SkinWeights(inputs["joints"].to(device), leaves["weights"]) if "joints" in inputs else None,
        world_from_rest=leaves.get("world_from_rest"),
        background=leaves["background"],
        antialias=antialias,
    )
    outputs = {"color": image.color, "alpha": image.alpha}
    torch.manual_seed(1)
    loss = sum((output.cpu() * torch.randn(output.shape, dtype=torch.float32)).sum() for output in outputs.values())
    gradients = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return {name: tensor.detach().cpu() for name, tensor in (outputs | gradients).items()}


def assert_matches_reference(device, inputs, size, antialias=False):
    """Compare `draw` on `device` with the reference, and return the results of `draw`."""
    actual = render_with_gradients(draw, inputs, size, torch.float32, antialias, device)
    expected = render_with_gradients(draw_reference, inputs, size, torch.float64, antialias)
    for name in ("color", "alpha"):
        error = (actual[name] - expected[name]).abs()
        # At a few pixels, rounding may put a splat on the other side of the 1/255 alpha threshold.
        assert error.max() < 1.1 / 255, name
        assert (error > 1e-4).sum() <= 2 * inputs["colors"].shape[1], name
    for name in expected.keys() - {"color", "alpha"}:
        assert (actual[name] - expected[name]).norm() <= 2e-3 * expected[name].norm() + 1e-5, name
    return actual


@pytest.mark.parametrize("skinned", [False, True])
@pytest.mark.parametrize("antialias", [False, True])
def test_draw_matches_reference(device, make_device_scene, skinned, antialias):
    inputs, size = make_device_scene(skinned=skinned, interpreter_size=(17, 11))
    actual = assert_matches_reference(device, inputs, size, antialias)
    assert actual["alpha"].mean() > 0.1


@settings(max_examples=8, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 70), st.integers(1, 140), st.integers(1, 140), st.integers(1, 7), st.booleans(), st.booleans())
def test_draw_matches_reference_for_arbitrary_shapes(
    device, make_device_scene, splat_count, width, height, channel_count, skinned, antialias
):
    inputs, size = make_device_scene(splat_count, width, height, channel_count, skinned)
    assert_matches_reference(device, inputs, size, antialias)


def test_draw_matches_reference_across_multiple_chunks(device, make_device_scene):
    inputs, size = make_device_scene(9000, 20, 12, skinned=True)
    inputs["means"][:, :2] *= 3
    inputs["opacities"] *= 0.5
    inputs["scales"] *= 0.1
    assert_matches_reference(device, inputs, size)


def test_draw_matches_reference_with_background_image(device, make_device_scene):
    inputs, (width, height) = make_device_scene()
    assert_matches_reference(device, inputs | {"background": torch.rand(height, width, 3)}, (width, height))


DEGENERATE_OVERRIDES = {
    "partly behind camera": lambda inputs: {
        "means": inputs["means"] * torch.tensor([1, 1, 4]) - torch.tensor([0, 0, 11])
    },
    "huge": lambda inputs: {"scales": inputs["scales"] * 200, "opacities": inputs["opacities"] * 0.1},
    "large and off screen": lambda inputs: {
        "means": inputs["means"] * torch.tensor([8, 8, 1]),
        "scales": inputs["scales"] * 10,
    },
    "flat": lambda inputs: {"scales": inputs["scales"] * torch.tensor([1, 1, 0])},
    "elongated": lambda inputs: {"scales": inputs["scales"] * torch.tensor([100, 0.02, 0.02])},
    "zero scale": lambda inputs: {"scales": inputs["scales"] * 0},
    "opaque": lambda inputs: {"opacities": torch.ones(SPLAT_COUNT), "scales": inputs["scales"] * 4},
    "transparent": lambda inputs: {"opacities": inputs["opacities"] * (torch.arange(SPLAT_COUNT) % 2)},
    "equal depths": lambda inputs: {
        "means": inputs["means"].index_fill(1, torch.tensor(2), 3),
        "camera_from_world": torch.eye(4),
    },
}


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("case", DEGENERATE_OVERRIDES)
def test_draw_matches_reference_for_degenerate_splats(device, make_device_scene, case, antialias):
    inputs, size = make_device_scene()
    assert_matches_reference(device, inputs | DEGENERATE_OVERRIDES[case](inputs), size, antialias)


@pytest.mark.parametrize("splat_count", [0, 40])
def test_draw_returns_background_and_zero_gradients_when_nothing_is_visible(device, make_device_scene, splat_count):
    inputs, (width, height) = make_device_scene(splat_count)
    actual = assert_matches_reference(device, inputs | {"means": -inputs["means"]}, (width, height))
    assert torch.equal(actual["color"], inputs["background"].expand(height, width, 3))
    assert not actual["alpha"].any()
    assert not actual["means"].any()


@pytest.mark.parametrize("field", ["means", "quats_wxyz", "scales", "opacities"])
def test_draw_culls_nonfinite_splat(device, make_device_scene, field):
    inputs, size = make_device_scene()
    opacities = inputs["opacities"] * (torch.arange(SPLAT_COUNT) != 5)
    expected = render_with_gradients(draw, inputs | {"opacities": opacities}, size, device=device)
    inputs[field][5] = torch.nan
    for name, actual in render_with_gradients(draw, inputs, size, device=device).items():
        assert (actual - expected[name]).norm() <= 1e-5 * actual.norm(), name


def test_rasterize_matches_analytic_single_splat():
    # At a depth of 2 m with f = 100, 4 cm is 2 px. The mean projects to the center of pixel (10, 6).
    camera = Camera([[100, 0, 10.5], [0, 100, 6.5], [0, 0, 1]], torch.eye(4), 20, 12)
    splat = Splats(
        means=torch.tensor([[0.0, 0, 2]]),
        quats_wxyz=torch.tensor([[1.0, 0, 0, 0]]),
        scales=torch.full((1, 3), 0.04),
        opacities=torch.tensor([0.8]),
        colors=torch.tensor([[1.0, 0.5, 0]]),
    )
    image = rasterize(*splat.tensors, camera)
    assert image.color[6, 10].tolist() == pytest.approx([0.8, 0.4, 0], abs=1e-5)
    assert image.alpha[6, 13].item() == pytest.approx(0.8 * 2.718282 ** (-0.5 * 9 / 4.3), abs=1e-5)
    assert rasterize(*splat.tensors, camera, antialias=True).alpha[6, 10] == pytest.approx(0.8 * 4 / 4.3, 1e-5)


def test_draw_is_independent_of_thread_count():
    inputs, size = make_scene(9000, 200, 200, skinned=True)
    original_thread_count = numba.get_num_threads()
    results = []
    for thread_count in (numba.config.NUMBA_NUM_THREADS, 1):
        numba.set_num_threads(thread_count)
        results.append(render_with_gradients(draw, inputs, size, antialias=True))
    numba.set_num_threads(original_thread_count)
    parallel, serial = results
    assert all(torch.equal(parallel[name], serial[name]) for name in parallel)


def test_project_splats_matches_gsplat():
    from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci

    inputs, size = make_scene()
    inputs = {name: tensor.double() for name, tensor in inputs.items()}
    inputs["intrinsic"][0, 1] = 0  # gsplat does not support skew.
    inputs["means"][:, :2] *= 3  # Moves some splats beyond the guard band.
    splats = make_splats(inputs)
    actual = project_splats(splats, Camera(inputs["intrinsic"], inputs["camera_from_world"], *size))
    covariances, _ = _quat_scale_to_covar_preci(splats.quats_wxyz, splats.scales, compute_preci=False)
    cameras = inputs["camera_from_world"][None], inputs["intrinsic"][None]
    batched_outputs = _fully_fused_projection(splats.means, covariances, *cameras, *size, calc_compensations=True)
    _, centers, depths, conics, compensations = (output[0] for output in batched_outputs)
    torch.testing.assert_close(actual.centers_px, centers)
    torch.testing.assert_close(actual.depths, depths)
    torch.testing.assert_close(actual.covariances_px2.inverse().flatten(1)[:, [0, 1, 3]], conics)
    torch.testing.assert_close(actual.compensations, compensations)


def test_draw_rejects_invalid_shapes_and_joint_indices():
    inputs, size = make_scene(skinned=True)
    splats = make_splats(inputs)
    skin = SkinWeights(inputs["joints"], inputs["weights"])
    camera = Camera(inputs["intrinsic"], torch.eye(4), *size)
    with pytest.raises(ValueError, match=r"scales has shape \(3, 3\), not \(60, 3\)"):
        replace(splats, scales=torch.ones(3, 3))
    with pytest.raises(ValueError, match="background"):
        draw(splats, camera, background=torch.ones(4, 4, 3))
    with pytest.raises(ValueError, match="joints outside"):
        draw(splats, camera, skin=skin, world_from_rest=make_rigid_transforms(3, 0.1))


def test_draw_without_channels_returns_alpha_and_its_gradients(device, make_device_scene):
    inputs, size = make_device_scene(channel_count=0)
    actual = render_with_gradients(draw, inputs, size, device=device)
    black = {"colors": torch.zeros(SPLAT_COUNT, 1), "background": torch.zeros(1)}
    leaves = {name: tensor.double().requires_grad_() for name, tensor in (inputs | black).items()}
    camera = Camera(leaves["intrinsic"], leaves["camera_from_world"], *size)
    expected_alpha = draw_reference(make_splats(leaves), camera).alpha
    torch.manual_seed(1)  # The loss of `render_with_gradients`.
    (expected_alpha * torch.randn(expected_alpha.shape, dtype=torch.float32)).sum().backward()
    assert actual["color"].shape == (*expected_alpha.shape, 0)
    assert actual["colors"].shape == (SPLAT_COUNT, 0)
    assert (actual["alpha"] - expected_alpha).abs().max() < 1.1 / 255
    assert (actual["means"] - leaves["means"].grad).norm() < 2e-3 * leaves["means"].grad.norm()


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.tolist])
@pytest.mark.parametrize("name", ["means", "quats_wxyz", "scales", "opacities", "colors"])
def test_rasterize_rejects_arrays_and_lists(name, convert):
    inputs, size = make_scene()
    arguments = vars(make_splats(inputs)) | {name: convert(inputs[name])}
    with pytest.raises(ValueError, match=f"{name} must be a torch.Tensor"):
        rasterize(**arguments, camera=Camera.from_focal_length(90, *size))


def test_rasterize_rejects_integer_means():
    inputs, size = make_scene()
    splats = make_splats(inputs | {"means": inputs["means"].long()})
    with pytest.raises(ValueError, match=r"means must have a floating-point dtype, got torch\.int64"):
        rasterize(*splats.tensors, Camera.from_focal_length(90, *size))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["intrinsic", "camera_from_world"])
def test_rasterize_rejects_nonfinite_camera(name, value):
    inputs, size = make_scene()
    inputs[name][1, 2] = value
    camera = Camera(inputs["intrinsic"].tolist(), inputs["camera_from_world"].numpy(), *size)
    with pytest.raises(ValueError, match="camera must be finite"):
        rasterize(*make_splats(inputs).tensors, camera)


def test_gpu_draw_ignores_out_of_range_joint(gpu):
    inputs, size = make_scene(20, 16, 8, skinned=True)
    inputs["weights"][:, 3] = 0
    expected = render_with_gradients(draw, inputs, size, device=gpu)
    inputs["weights"][:, 3] = 0.5
    inputs["joints"][:, 3] = 10**9
    assert expected["alpha"].max() > 0.1
    assert torch.equal(render_with_gradients(draw, inputs, size, device=gpu)["color"], expected["color"])
