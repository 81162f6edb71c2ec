"""Blender, splat-transform and the Khronos glTF validator read the exports. .ci/run shows how to install them."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pygltflib
import pytest
import torch
from scipy.spatial import KDTree

from splatkin import Avatar, Motion, export_avatar
from splatkin.body import JOINT_NAMES
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin_dev.samples import make_capsule_avatar

CHECKERS_DIRECTORY = Path(os.environ.get("SPLATKIN_CHECKERS", "")).absolute()
FRAMES = [0, 70, 150]
EXPORT_OPTIONS = {"a.ply": {"frame": 70}, "a.spz": {"frame": 70}, "a.glb": {}, "a.bvh": {}, "mesh.glb": {"mesh": True}}

requires_checkers = pytest.mark.skipif("SPLATKIN_CHECKERS" not in os.environ, reason="SPLATKIN_CHECKERS is not set")


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    make_capsule_avatar(12_000).save(directory / "me.avatar")
    for name, options in EXPORT_OPTIONS.items():
        export_avatar(directory / "me.avatar", directory / name, motion="dance", **options)
    return directory


def run_checker(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=CHECKERS_DIRECTORY)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_blender(*arguments):
    run_checker(CHECKERS_DIRECTORY / "blender/bin/python", Path(__file__).with_name("blender_script.py"), *arguments)


@requires_checkers
@pytest.mark.parametrize("name", ["a.ply", "a.spz", "a.glb"])
def test_splat_transform_reads_splat_attributes(export_directory, name):
    csv_path = export_directory / "actual.csv"
    run_checker("node", "node_modules/.bin/splat-transform", "-w", export_directory / name, csv_path)
    actual = np.genfromtxt(csv_path, delimiter=",", names=True)
    avatar = Avatar.load(export_directory / "me.avatar")
    expected_means = avatar.pose(None if name == "a.glb" else avatar.staged(Motion.load("dance"))[70]).means
    # splat-transform rotates a GLB by 180 degrees around z, and keeps the axes of the other formats.
    axis_signs = {"a.glb": (-1, -1, 1), "a.ply": (1, -1, -1), "a.spz": (1, 1, 1)}[name]
    distances_m, nearest = KDTree(expected_means).query(np.stack([actual[axis] for axis in "xyz"], 1) * axis_signs)
    assert len(actual) == len(expected_means)
    assert distances_m.max() < 5e-4
    assert np.abs(1 / (1 + np.exp(-actual["opacity"])) - 0.9).max() < 0.005
    assert np.median(np.abs(0.5 + 0.2820948 * actual["f_dc_0"] - avatar.splats.colors[nearest, 0].numpy())) < 0.03
    actual_log_volumes = sum(actual[f"scale_{axis}"] for axis in range(3))
    expected_log_volumes = avatar.splats.scales[nearest].log().sum(1).numpy()
    assert np.median(np.abs(actual_log_volumes - expected_log_volumes)) < 0.05


@requires_checkers
@pytest.mark.parametrize("name", ["a.glb", "mesh.glb"])
def test_gltf_validator_reports_no_issues(export_directory, name):
    script = (
        "require('gltf-validator').validateBytes(fs.readFileSync(process.argv[1]))"
        ".then((report) => console.log(JSON.stringify(report)))"
    )
    issues = json.loads(run_checker("node", "-e", script, export_directory / name))["issues"]["messages"]
    # The validator does not support the splat extension, so it reports that extension's attributes as invalid.
    unexpected_issues = [
        issue for issue in issues if "KHR_gaussian_splatting" not in issue["message"] + issue.get("pointer", "")
    ]
    assert unexpected_issues == []


@requires_checkers
@pytest.mark.parametrize("name", ["mesh.glb", "a.bvh"])
def test_blender_reproduces_joints_and_mesh(export_directory, name):
    run_blender("read", export_directory / name, export_directory / "actual.npz", *map(str, FRAMES))
    actual = np.load(export_directory / "actual.npz")
    avatar = Avatar.load(export_directory / "me.avatar")
    poses = avatar.staged(Motion.load("dance")).poses[FRAMES]
    actual_joints = actual["joints"][:, [list(actual["names"]).index(joint_name) for joint_name in JOINT_NAMES]]
    assert np.abs(actual_joints - avatar.skeleton.posed_joints(poses).numpy()).max() < 1e-3
    if name == "mesh.glb":
        means = avatar.pose(poses[-1]).means
        distances_m, nearest = KDTree(means).query(actual["vertices"])
        assert np.median(distances_m) < 0.012
        assert distances_m.max() < 0.04
        assert actual["volume_m3"] > 0.02
        assert np.median(KDTree(actual["vertices"]).query(means)[0]) < 0.015
        assert np.median(np.abs(actual["colors"] - avatar.splats.colors[nearest].numpy())) < 0.04


@requires_checkers
@pytest.mark.parametrize(("name", "tolerance_m"), [("mesh.glb", 0.03), ("a.bvh", 0.15)])
def test_motion_round_trips_through_fbx(export_directory, name, tolerance_m):
    """An FBX without a skin loses its rest pose, so the heading of the BVH is recovered only to a few degrees."""
    run_blender("convert-via-fbx", export_directory / name, export_directory / "converted.glb")
    actual = Motion.load(export_directory / "converted.glb")
    expected = Motion.load(export_directory / "a.bvh")
    assert actual.fps == pytest.approx(30)
    assert len(actual) == len(expected)
    errors_m = (MEAN_SKELETON.posed_joints(actual.poses) - MEAN_SKELETON.posed_joints(expected.poses)).norm(dim=2)
    assert errors_m.max() < tolerance_m


def test_mesh_rests_on_floor(export_directory):
    gltf = pygltflib.GLTF2.load(export_directory / "mesh.glb")
    view = gltf.bufferViews[gltf.accessors[gltf.meshes[0].primitives[0].attributes.POSITION].bufferView]
    vertices = np.frombuffer(gltf.binary_blob(), "<f4", view.byteLength // 4, view.byteOffset).reshape(-1, 3)
    assert vertices[:, 1].min() == pytest.approx(0, abs=1e-6)
    # The skeleton moves with the mesh. The soles of the capsule avatar are about 5 cm below its lowest joint.
    pelvis_above_lowest_joint_m = float(MEAN_SKELETON.joints[0, 1] - MEAN_SKELETON.joints[:, 1].min())
    assert gltf.nodes[0].translation[1] == pytest.approx(pelvis_above_lowest_joint_m + 0.055, abs=0.012)


@pytest.mark.parametrize("name", ["a.glb", "mesh.glb"])
def test_motion_round_trips_through_glb(export_directory, name):
    actual = Motion.load(export_directory / f"{name}#dance")
    expected = Motion.load("dance")
    assert actual.fps == 30
    assert torch.allclose(actual.poses.rotations[:, 1:], expected.poses.rotations[:, 1:], atol=1e-4)
