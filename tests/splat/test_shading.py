"""The shading kernel matches its reference, gsplat's spherical harmonics and an analytic lighting case."""

from dataclasses import replace

import pytest
import torch
from gsplat.cuda._torch_impl import _spherical_harmonics

from splatkin import Pose
from splatkin.compute.devices import map_tensors
from splatkin.splat import Shading, shade
from splatkin.splat.shading import shade_reference
from splatkin_dev.samples import make_front_camera, make_random_shading, make_toy_avatar

SH_DC = 0.28209479  # The degree-0 spherical harmonic.


@pytest.mark.parametrize("sh_count", [0, 3, 8])
@pytest.mark.parametrize("splat_count", [1, 16, 4133])
def test_shade_matches_reference(sh_count, splat_count):
    avatar = make_toy_avatar(count=splat_count)
    posed = avatar.pose(avatar.motion[0])
    shading = make_random_shading(splat_count, sh_count)
    d_colors = torch.randn(splat_count, 3)
    posed.splats.colors[::3] = 0  # On a clamp bound, where PyTorch versions disagree about the gradient.
    inputs = posed.splats, posed.skin, shading, make_front_camera().camera_from_world @ posed.world_from_rest

    def evaluate_shading(shade_function, dtype):
        def to_leaf(tensor):
            return tensor.to(dtype, copy=True).requires_grad_() if tensor.is_floating_point() else tensor

        splats, skin, leaf_shading, camera_from_rest = map_tensors(inputs, to_leaf)
        colors = shade_function(splats, skin, leaf_shading, camera_from_rest)
        return [colors, *torch.autograd.grad(colors, [splats.colors, *leaf_shading.tensors], d_colors.to(dtype))]

    actual = evaluate_shading(shade, torch.float32)
    expected = evaluate_shading(shade_reference, torch.float64)
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=2e-4, rtol=1e-3)


def test_view_dependent_color_matches_gsplat_in_rest_frame():
    avatar = make_toy_avatar()
    camera = make_front_camera()
    shading = replace(make_random_shading(400, 8), light=torch.zeros(8, 3), gains=torch.ones(400))
    rotations = torch.zeros(55, 3)
    rotations[0, 1] = torch.pi / 2
    posed = replace(avatar, shading=shading).pose(Pose(rotations, avatar.skeleton.joints[0]))
    x, y, z = (posed.means - camera.camera_from_world.inverse()[:3, 3]).unbind(1)
    coefficients = torch.cat([avatar.splats.colors[None] / SH_DC, shading.sh_coefficients]).transpose(0, 1)
    expected = _spherical_harmonics(2, torch.stack([-z, y, x], 1), coefficients).clamp(0, 1)
    torch.testing.assert_close(posed.apply_shading(camera).splats.colors, expected, atol=1e-4, rtol=0)


def test_light_is_fixed_in_camera_frame():
    avatar = make_toy_avatar()
    light = torch.zeros(8, 3)
    light[2] = 0.5  # From the left of the image.
    shading = Shading(torch.tensor([1.0, 0, 0]).repeat(400, 1), torch.zeros(0, 400, 3), light, torch.ones(400))
    avatar = replace(avatar, splats=replace(avatar.splats, colors=torch.full((400, 3), 0.5)), shading=shading)
    mean_colors = []
    for yaw in (0, torch.pi):
        rotations = torch.zeros(55, 3)
        rotations[0, 1] = yaw
        shaded = avatar.pose(Pose(rotations, torch.zeros(3))).apply_shading(make_front_camera())
        mean_colors.append(shaded.splats.colors.mean().item())
    assert mean_colors == pytest.approx([0.5 * (1 - 0.2443), 0.5 * (1 + 0.2443)], abs=1e-3)
