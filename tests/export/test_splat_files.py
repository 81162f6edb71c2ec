"""PLY and SPZ exports, read by an independent library, render like the avatar."""

import gzip
from dataclasses import replace

import pytest
import torch

from splatkin import Avatar, Motion, export_avatar
from splatkin.render.cameras import compute_camera_path, make_portrait_camera
from splatkin_dev.samples import compute_psnr, make_capsule_avatar, make_front_camera, make_full_toy_avatar
from splatkin_dev.splat_oracle import render_splat_file

AZIMUTH_COUNT = 5


def compute_min_psnr(avatar, path, frame):
    """Return the lowest PSNR, over an orbit, between the file at `path` and `avatar` at `frame` of the dance."""
    motion = avatar.staged(Motion.load("dance"))
    joints = avatar.skeleton.posed_joints(motion.poses[[frame] * AZIMUTH_COUNT])[None]
    orbit = compute_camera_path("orbit", joints, 1, make_portrait_camera(160, 160))
    return min(
        compute_psnr(render_splat_file(path, orbit[index]), avatar.render(orbit[index], motion[frame]).color)
        for index in range(AZIMUTH_COUNT)
    )


@pytest.mark.parametrize("name", ["a.ply", "a.spz"])
def test_export_matches_avatar_from_all_azimuths(tmp_path, name):
    make_capsule_avatar().save(tmp_path / "me.avatar")
    psnrs = []
    for flat_colors in (False, True):
        export_avatar(tmp_path / "me.avatar", tmp_path / name, motion="dance", frame=95, flat_colors=flat_colors)
        psnrs.append(compute_min_psnr(Avatar.load(tmp_path / "me.avatar"), tmp_path / name, 95))
    view_dependent_psnr, flat_psnr = psnrs
    assert view_dependent_psnr > 46
    assert 30 < flat_psnr < view_dependent_psnr - 6


@pytest.mark.parametrize("ply_axes", [False, True])
def test_spz_has_y_up_unless_ply_axes(tmp_path, ply_axes):
    avatar = make_capsule_avatar(1000)
    avatar.save(tmp_path / "me.avatar")
    export_avatar(tmp_path / "me.avatar", tmp_path / "a.spz", ply_axes=ply_axes)
    # In the specification, a 16-byte header is followed by the positions in 24-bit fixed point.
    payload = gzip.decompress((tmp_path / "a.spz").read_bytes())
    fractional_bits = payload[13]
    integers = [int.from_bytes(payload[start : start + 3], "little", signed=True) for start in range(16, 9016, 3)]
    means = torch.tensor(integers).view(-1, 3) / 2**fractional_bits
    expected_means = Avatar.load(tmp_path / "me.avatar").splats.means * torch.tensor([1, -1, -1] if ply_axes else 1)
    assert torch.allclose(means, expected_means, atol=3e-4)
    camera = make_front_camera()
    image = render_splat_file(tmp_path / "a.spz", camera, ply_axes=ply_axes)
    assert compute_psnr(image, avatar.render(camera).color) > 40


def test_ply_bakes_shear_correctives_and_sh_coefficients(tmp_path):
    avatar = make_full_toy_avatar()
    shading = replace(avatar.shading, light=torch.zeros(8, 3), sh_coefficients=0.1 * torch.randn(8, 400, 3))
    splats = replace(avatar.splats, colors=0.2 + 0.3 * avatar.splats.colors)
    replace(avatar, shading=shading, splats=splats).save(tmp_path / "me.avatar")
    export_avatar(tmp_path / "me.avatar", tmp_path / "a.ply", motion="dance", frame=95)
    assert compute_min_psnr(Avatar.load(tmp_path / "me.avatar"), tmp_path / "a.ply", 95) > 50


def test_ply_defaults_to_rest_pose_in_reference_layout(tmp_path):
    avatar = make_capsule_avatar()
    avatar.save(tmp_path / "me.avatar")
    export_avatar(tmp_path / "me.avatar", tmp_path / "a.ply")
    header, body = (tmp_path / "a.ply").read_bytes().split(b"end_header\n", 1)
    names = [line.split()[2] for line in header.decode().splitlines() if line.startswith("property")]
    assert names[:7] == ["x", "y", "z", "nx", "ny", "nz", "f_dc_0"]
    assert names[53:56] == ["f_rest_44", "opacity", "scale_0"]
    assert len(body) == 6000 * 62 * 4
    camera = make_front_camera()
    assert compute_psnr(render_splat_file(tmp_path / "a.ply", camera), avatar.render(camera).color) > 40


def test_ply_sequence_removes_stale_frames(tmp_path):
    make_capsule_avatar(500).save(tmp_path / "me.avatar")
    for fps in (3, 1):
        export_avatar(tmp_path / "me.avatar", tmp_path / "poses", motion="walk", fps=fps)
    export_avatar(tmp_path / "me.avatar", tmp_path / "a.ply", motion="walk", fps=1, frame=1)
    assert sorted(path.name for path in (tmp_path / "poses").iterdir()) == ["pose_000000.ply", "pose_000001.ply"]
    assert (tmp_path / "poses/pose_000001.ply").read_bytes() == (tmp_path / "a.ply").read_bytes()
