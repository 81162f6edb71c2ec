"""The up axis and the unit are inferred for every format, and motions that lie down, swim or fly keep theirs."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import Motion, Pose
from splatkin.body import JOINT
from splatkin_dev.rigs import build_rig, encode_bvh, encode_glb, to_mixamo_name

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")

SMPLX_PELVIS_M = np.array([0, -0.35, 0.01])
FRAME_COUNT = 30


def make_rigid_poses(pelvis, pitch_deg=0):
    """Return the rest pose, pitched forward by `pitch_deg`, at the (3,) or (F, 3) `pelvis`."""
    rotations = torch.zeros(FRAME_COUNT, 55, 3)
    rotations[:, 0, 0] = np.radians(pitch_deg)
    return Pose(rotations, torch.tensor(np.broadcast_to(pelvis, (FRAME_COUNT, 3)), dtype=torch.float32))


def make_poses(name):
    if name == "walking":
        return Motion.load("walk").poses[:FRAME_COUNT]
    if name == "swaying":
        return make_rigid_poses(np.outer(np.linspace(0, 1, FRAME_COUNT), [0.04, 0.002, 0]) + np.array([0, 0.95, 0]))
    poses = make_rigid_poses([0, 0.55, 0])  # Sitting.
    poses.rotations[:, [JOINT["left_hip"], JOINT["right_hip"]], 0] = -1.9
    poses.rotations[:, [JOINT["left_knee"], JOINT["right_knee"]], 0] = 1.9
    poses.rotations[:, JOINT["spine1"], 0] = 0.7
    poses.pelvis[:, 1] = 0.42
    return poses


def transform_root(poses, angle_deg, offset=(0, 0, 0)):
    """Rotate `poses` about x, and then translate them."""
    rotation = Rotation.from_euler("x", angle_deg, degrees=True)
    rotations = poses.rotations.clone()
    rotations[:, 0] = torch.tensor((rotation * Rotation.from_rotvec(rotations[:, 0].numpy())).as_rotvec())
    return Pose(rotations, torch.tensor(rotation.apply(poses.pelvis.numpy()) + offset).float())


def round_trip(directory, file_format, poses, units_per_meter=1):
    """Write `poses` as "glb" or "bvh", or as an .npz whose frame rate has the key `file_format`. Load the file."""
    if file_format == "glb":
        path = directory / "a.glb"
        path.write_bytes(encode_glb(build_rig(poses, to_mixamo_name, z_up=True)))  # Its root node converts to y up.
    elif file_format == "bvh":
        path = directory / "a.bvh"
        path.write_text(encode_bvh(build_rig(poses, to_mixamo_name)))
    else:
        path = directory / "a.npz"
        translations = units_per_meter * (poses.pelvis.numpy() - SMPLX_PELVIS_M)
        np.savez(path, poses=poses.rotations, trans=translations, **{file_format: 30})
    return Motion.load(path).poses


def compute_pitches_deg(poses):
    """Return the angle between +y and the root's y axis, for each frame."""
    root_up = Rotation.from_rotvec(poses.rotations[:, 0].numpy()).apply([0, 1, 0])
    return np.degrees(np.arccos(root_up[:, 1].clip(-1, 1)))


def assert_same_trajectory(actual, expected):
    for measure in (lambda steps: steps[:, 1], lambda steps: steps.norm(dim=1)):
        torch.testing.assert_close(
            measure(actual.pelvis - actual.pelvis[0]), measure(expected.pelvis - expected.pelvis[0]), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("file_format", ["fps", "mocap_framerate", "bvh", "glb"])
@pytest.mark.parametrize("name", ["walking", "swaying", "sitting"])
@pytest.mark.parametrize(
    ("angle_deg", "offset"),
    [(0, (0, 0, 0)), (90, (0, 0, 0)), (180, (0, 1, 4)), (180, (0, 1.6, 4))],
    ids=["y up", "z up", "camera", "camera at eye level"],
)
def test_load_makes_motion_upright(tmp_path, file_format, name, angle_deg, offset):
    poses = make_poses(name)
    actual = round_trip(tmp_path, file_format, transform_root(poses, angle_deg, offset))
    np.testing.assert_allclose(compute_pitches_deg(actual), compute_pitches_deg(poses), atol=3)


def test_load_keeps_person_standing_with_back_at_origin(tmp_path):
    assert compute_pitches_deg(round_trip(tmp_path, "mocap_framerate", make_rigid_poses([0, 0.95, 0.12]))).max() < 1


def test_load_makes_z_up_glb_upright_above_floor(tmp_path):
    bend_rad = torch.linspace(0, 0.7, FRAME_COUNT)
    poses = make_rigid_poses(np.outer(2 + 0.83 * bend_rad.cos(), [0, 1, 0]))  # A squat on a platform.
    for part, factor in (("hip", -1), ("knee", 2), ("ankle", -1)):
        poses.rotations[:, [JOINT[f"left_{part}"], JOINT[f"right_{part}"]], 0] = factor * bend_rad[:, None]
    assert compute_pitches_deg(round_trip(tmp_path, "glb", transform_root(poses, 90))).max() < 3


@pytest.mark.parametrize("tilt_deg", [-25, 25])
def test_load_levels_motion_of_tilted_camera(tmp_path, tilt_deg):
    actual = round_trip(tmp_path, "fps", transform_root(make_poses("swaying"), 180 + tilt_deg, (0, 1, 4)))
    assert compute_pitches_deg(actual).max() < 3


@pytest.mark.parametrize("file_format", ["fps", "mocap_framerate", "bvh", "glb"])
@pytest.mark.parametrize(
    ("pelvis", "pitch_deg", "ankle_rad"),
    [
        ((0, 0.12, 0.93), 90, 0.45),
        ((0, 0.12, -0.93), -90, 0.45),
        ((0, 0.7, 0), 90, 0),
        ((0, -0.2, 0), 90, 1),
        ((0, 3, 0), 90, 1),
    ],
    ids=["prone with feet at origin", "supine", "on a bed", "swimming below 0", "flying"],
)
def test_load_keeps_horizontal_motion(tmp_path, file_format, pelvis, pitch_deg, ankle_rad):
    poses = make_rigid_poses(pelvis, pitch_deg)
    poses.rotations[:, [JOINT["left_ankle"], JOINT["right_ankle"]], 0] = ankle_rad
    actual = round_trip(tmp_path, file_format, transform_root(poses, 90 * (file_format == "mocap_framerate")))
    np.testing.assert_allclose(compute_pitches_deg(actual), 90, atol=3)


@pytest.mark.parametrize("file_format", ["fps", "bvh", "glb"])
def test_load_keeps_handstand(tmp_path, file_format):
    poses = make_rigid_poses([0, 1.1, 2], 180)
    poses.rotations[:, [JOINT["left_shoulder"], JOINT["right_shoulder"]], 2] = torch.tensor([1.5, -1.5])
    assert compute_pitches_deg(round_trip(tmp_path, file_format, poses)).min() > 175


@pytest.mark.parametrize("units_per_meter", [1, 100, 1000])
@pytest.mark.parametrize("name", ["walking", "swaying"])
@pytest.mark.parametrize(("angle_deg", "offset"), [(0, (0, 0, 0)), (90, (0, 0, 0)), (180, (0, 1, 4))])
def test_load_converts_translation_to_meters(tmp_path, units_per_meter, name, angle_deg, offset):
    poses = make_poses(name)
    assert_same_trajectory(
        round_trip(tmp_path, "fps", transform_root(poses, angle_deg, offset), units_per_meter), poses
    )


def test_load_infers_unit_from_footsteps_wherever_origin_is(tmp_path):
    poses = make_poses("walking")
    assert_same_trajectory(round_trip(tmp_path, "fps", transform_root(poses, 0, (0, -1.3, 0)), 100), poses)
    assert_same_trajectory(round_trip(tmp_path, "fps", transform_root(poses, 0, (300, 115, 0))), poses)


@pytest.mark.parametrize(
    ("start", "velocity", "gravity"),
    [((0, 1, 0), (0, 9, 0), 9.8), ((0, 28, 0), (0, 0, 1), 9.8), ((200, 1, 50), (0, 0, 20), 0)],
    ids=["trampoline", "high dive", "skating"],
)
def test_load_keeps_meters_of_motion_without_footsteps(tmp_path, start, velocity, gravity):
    times_s = np.arange(FRAME_COUNT) / 30
    poses = make_rigid_poses(start + np.outer(times_s, velocity) - np.outer(times_s**2 / 2, [0, gravity, 0]))
    assert_same_trajectory(round_trip(tmp_path, "fps", poses), poses)
