"""No export contains a NaN or an infinity."""

from dataclasses import replace

import gsply
import numpy as np
import pygltflib
import pytest
import torch

from splatkin import Avatar, SplatkinError, export_avatar
from splatkin.export.glb import write_splat_glb
from splatkin.export.mesh.surface import extract_surface
from splatkin.export.page import Clip, build_page
from splatkin.export.splat_files import write_ply, write_spz
from splatkin_dev.samples import make_full_toy_avatar

WRITERS = {
    "ply": lambda path, avatar: write_ply(path, avatar.pose(), view_dependent=True),
    "spz": lambda path, avatar: write_spz(path, avatar.pose(), view_dependent=True),
    "glb": lambda path, avatar: write_splat_glb(path, avatar, {}, view_dependent=True),
    "html": lambda path, avatar: build_page([avatar], "", [], ""),
    "mesh": lambda path, avatar: extract_surface(avatar),
}


def read_float_values(path):
    if path.suffix != ".glb":
        data = gsply.plyread(path) if path.suffix == ".ply" else gsply.read_spz(path)
        return np.concatenate([np.ravel(array) for array in data.unpack()])
    gltf = pygltflib.GLTF2.load_from_bytes(path.read_bytes())
    accessors = [accessor for accessor in gltf.accessors if accessor.componentType == pygltflib.FLOAT]
    views = [gltf.bufferViews[accessor.bufferView] for accessor in accessors]
    buffer = gltf.binary_blob()
    return np.concatenate([np.frombuffer(buffer, "<f4", view.byteLength // 4, view.byteOffset) for view in views])


@pytest.mark.parametrize("name", ["a.ply", "a.spz", "a.glb"])
def test_export_is_finite_for_degenerate_splats_and_extreme_gains(tmp_path, name):
    avatar = make_full_toy_avatar()
    avatar.splats.quats_wxyz[:9] = 0
    avatar.splats.scales[5:20] = 0
    avatar.splats.colors[::2] = 0
    avatar.splats.opacities[::2] = 0
    avatar.splats.opacities[1::2] = 1
    avatar.shading.normals[:50] = 0
    avatar.correctives.time_basis[:] = 1e4
    avatar.save(tmp_path / "me.avatar")
    assert Avatar.load(tmp_path / "me.avatar").splats.quats_wxyz[0].tolist() == [1, 0, 0, 0]
    export_avatar(tmp_path / "me.avatar", tmp_path / name, motion="own")
    values = read_float_values(tmp_path / name)
    assert len(values) > 4000
    assert np.isfinite(values).all()


@pytest.mark.parametrize("attribute", ["means", "quats_wxyz", "scales", "opacities"])
@pytest.mark.parametrize("format_name", WRITERS)
def test_writer_rejects_avatar_with_nan(tmp_path, format_name, attribute):
    avatar = make_full_toy_avatar()
    getattr(avatar.splats, attribute)[7] = torch.nan
    with pytest.raises(SplatkinError, match="not finite"):
        WRITERS[format_name](tmp_path / "a", avatar)
    assert not list(tmp_path.iterdir())


def test_build_page_rejects_expression_that_overflows_float16():
    avatar = make_full_toy_avatar()
    avatar.motion.poses.expression[0, 0] = 1e5
    with pytest.raises(SplatkinError, match="not finite"):
        build_page([avatar], "", [Clip("", [avatar.motion], [False])], "")


def test_save_rejects_scales_that_load_would_reject(tmp_path):
    avatar = make_full_toy_avatar()
    with pytest.raises(ValueError, match="over 100 m"):
        replace(avatar, splats=replace(avatar.splats, scales=1e30 * avatar.splats.scales)).save(tmp_path / "a.avatar")
