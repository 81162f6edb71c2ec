"""Motions round-trip through .npz files, including the released version's, and interpolate along the shortest arc."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import Motion, Pose, SplatkinError
from splatkin.motion.model import DERIVED_MOTION_KEYS, MOTION_KEYS, interpolate_poses
from splatkin_dev.samples import make_toy_avatar

RELEASED_MOTION = Path(__file__).parents[1] / "released" / "motion.npz"


def test_load_reads_every_field_of_released_file():
    motion = Motion.load(RELEASED_MOTION)
    with np.load(RELEASED_MOTION) as arrays:
        np.testing.assert_array_equal(motion.poses.rotations, arrays["poses"].reshape(3, 55, 3))
        np.testing.assert_array_equal(motion.poses.pelvis, arrays["pelvis"])
        np.testing.assert_array_equal(motion.poses.expression, arrays["expression"])
        np.testing.assert_array_equal(motion.skeleton.joints, arrays["rest_joints"])
        np.testing.assert_array_equal(motion.camera.camera_from_world, arrays["extrinsic"])
        # The file uses OpenCV's convention, with pixel centers at integer coordinates.
        half_pixel = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
        np.testing.assert_array_equal(motion.camera.intrinsic, arrays["intrinsic"] + half_pixel)
        assert (motion.camera.width, motion.camera.height) == (arrays["width"], arrays["height"])
        assert motion.valid.tolist() == arrays["valid"].tolist() == [True, False, True]
        assert motion.fps == arrays["mocap_frame_rate"]
        assert motion.body == arrays["body"]
        assert not motion.grounded


def test_save_changes_only_amass_frame_of_released_file(tmp_path):
    Motion.load(RELEASED_MOTION).save(tmp_path / "copy.npz")
    with np.load(tmp_path / "copy.npz") as actual, np.load(RELEASED_MOTION) as expected:
        for key in set(expected.files) - {"poses", "root_orient", "trans"}:
            if key == "joints_camera":  # It is recomputed, and rounding differs between processors.
                np.testing.assert_allclose(actual[key], expected[key], atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual[key], expected[key], err_msg=key, strict=True)
        np.testing.assert_array_equal(np.hstack([actual["pelvis_rotation"], actual["poses"][:, 3:]]), expected["poses"])


def test_key_tables_list_every_saved_key(tmp_path):
    replace(Motion.load(RELEASED_MOTION), grounded=True, times_s=np.array([0, 0.1, 0.5])).save(tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as actual:
        assert set(actual.files) == {*MOTION_KEYS, *DERIVED_MOTION_KEYS}


@pytest.mark.parametrize("grounded", [False, True])
def test_saved_amass_keys_stand_on_ground_with_z_up(tmp_path, grounded):
    """The keys and axes are those that the SMPL-X Blender add-on and aitviewer's `from_amass` read by default."""
    pelvis = np.outer(np.linspace(0, 2, 10), [1, 0, 0]) + np.array([0, 0.3, 4])
    root = Rotation.from_euler("x", 0 if grounded else 160, degrees=True)
    rotations = torch.zeros(10, 55, 3)
    rotations[:, 0] = torch.tensor(root.as_rotvec())
    poses = Pose(rotations, torch.tensor(root.apply(pelvis)).float())
    Motion(poses, 30 - 1e-12, torch.ones(10, dtype=torch.bool), "any", grounded=grounded).save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as arrays:
        assert int(arrays["mocap_frame_rate"]) == arrays["mocap_framerate"].tolist() == 30
        assert str(arrays["gender"]) == "neutral"
        assert arrays["betas"].tolist() == [0] * 16
        assert Rotation.from_rotvec(arrays["poses"][:, :3]).apply([0, 1, 0])[:, 2].min() > 0.999
        # At zero translation, SMPL-X's pelvis is at (0, -0.35, 0.01). It is 0.95 m above the soles.
        np.testing.assert_allclose(arrays["trans"][:, 2] + 0.01, 0.95, atol=0.02)
        assert np.linalg.norm(arrays["trans"][-1] - arrays["trans"][0]) == pytest.approx(2, abs=1e-3)
        np.testing.assert_array_equal(arrays["pelvis"], poses.pelvis)


def test_save_writes_amass_keys_and_round_trips(tmp_path):
    motion = make_toy_avatar().motion
    motion.save(tmp_path / "m.npz")
    arrays = np.load(tmp_path / "m.npz")
    parts = [arrays[key] for key in ("root_orient", "pose_body", "pose_jaw", "pose_eye", "pose_hand")]
    assert [part.shape[1] for part in parts] == [3, 63, 3, 6, 90]
    assert np.array_equal(np.hstack(parts), arrays["poses"])
    assert arrays["trans"].shape == (3, 3)
    # The toy avatar's camera is 3 m in front of the origin and 0.9 m above it.
    np.testing.assert_allclose(arrays["joints_camera"][:, 0], arrays["pelvis"] * [1, -1, -1] + [0, 0.9, 3], atol=1e-5)

    loaded = Motion.load(tmp_path / "m.npz")
    assert torch.equal(loaded.poses.rotations, motion.poses.rotations)
    assert torch.equal(loaded.poses.pelvis, motion.poses.pelvis)
    assert (loaded.fps, loaded.body) == (12.5, "toy")
    assert torch.equal(loaded.camera.intrinsic, motion.camera.intrinsic)


def test_load_keeps_smpl_body_rotations_and_drops_hand_joints(tmp_path):
    thetas = np.random.default_rng(0).normal(size=(2, 72)).astype(np.float32)
    np.savez(tmp_path / "poses.npz", thetas=thetas, transl=np.zeros((2, 3)), betas=np.ones(10))
    rotations = Motion.load(tmp_path / "poses.npz").poses.rotations
    assert np.array_equal(rotations[:, :22].flatten(1), thetas[:, :66])
    assert not rotations[:, 22:].any()


@pytest.mark.parametrize(
    ("thetas", "message"),
    [(np.zeros((2, 69)), "shape"), (np.full((2, 72), np.nan), "finite"), (np.zeros((3, 72)), "shape")],
)
def test_load_rejects_invalid_thetas(tmp_path, thetas, message):
    np.savez(tmp_path / "poses.npz", thetas=thetas, transl=np.zeros((2, 3)))
    with pytest.raises(SplatkinError, match=message):
        Motion.load(tmp_path / "poses.npz")


def test_interpolate_poses_takes_shortest_arc_through_180_degrees():
    poses = Pose(torch.tensor([[[0, 3.0, 0]], [[0, -3.0, 0]]]), torch.tensor([[0.0, 0, 0], [4, 0, 0]]))
    actual = interpolate_poses(poses, np.array([1.0, 3.0]), np.array([0, 1.5, 9]))
    assert actual.rotations[:, 0, 1].tolist() == pytest.approx([3, 3 + (2 * math.pi - 6) / 4, -3], abs=1e-4)
    assert actual.pelvis[:, 0].tolist() == [0, 1, 4]
