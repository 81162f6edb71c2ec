"""`Motion.load` recovers known poses from each file format, with y up and the correct frame rate."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import Motion, Pose, SplatkinError, export_avatar
from splatkin.body import JOINT, JOINT_NAMES
from splatkin.body.mean_skeleton import MEAN_SKELETON, RELAXED_ROTATIONS
from splatkin.body.skeleton import rotvec_to_rotmat, transform_poses
from splatkin.motion.bvh import write_bvh
from splatkin.motion.files import BUILT_IN_MOTIONS
from splatkin.progress import send_progress_to
from splatkin_dev.rigs import build_rig, encode_bvh, encode_glb, to_character_creator_name, to_mixamo_name
from splatkin_dev.samples import make_toy_avatar

FINGER_JOINTS = slice(JOINT["left_index1"], None)


@pytest.fixture(scope="module")
def ground_truth():
    """A walk followed by a punch, with fingers that gradually close."""
    walk = Motion.load("walk").poses[::3]
    punch = Motion.load("punch").poses[::6]
    rotations = torch.cat([walk.rotations, punch.rotations])
    rotations[:, FINGER_JOINTS] = RELAXED_ROTATIONS[FINGER_JOINTS] * torch.linspace(0, 4, len(rotations))[:, None, None]
    return Pose(rotations, torch.cat([walk.pelvis, punch.pelvis - punch.pelvis[0] + walk.pelvis[-1]]))


def compute_joint_errors_m(actual_poses, expected_poses):
    """Return (F, J) joint position errors, after aligning the translation and the rotation about y."""
    actual = MEAN_SKELETON.posed_joints(actual_poses).numpy()
    expected = MEAN_SKELETON.posed_joints(expected_poses).numpy()
    actual = actual - actual.mean((0, 1))
    expected = expected - expected.mean((0, 1))
    yaw = Rotation.align_vectors(expected.reshape(-1, 3) * (1, 0, 1), actual.reshape(-1, 3) * (1, 0, 1))[0]
    return np.linalg.norm(actual @ yaw.as_matrix().T - expected, axis=2)


def assert_motion_matches(motion, expected_poses, tolerance_m):
    assert motion.grounded
    assert len(motion) == len(expected_poses.pelvis)
    assert compute_joint_errors_m(motion.poses, expected_poses).max() < tolerance_m
    # Joint positions do not constrain the rotations of end effectors, so compare their up directions too.
    end_effectors = [JOINT[name] for name in ("head", "left_foot", "right_wrist", "left_index3", "right_pinky3")]
    actual_up = MEAN_SKELETON.compute_world_from_rest(motion.poses)[:, end_effectors, 1, :3]
    expected_up = MEAN_SKELETON.compute_world_from_rest(expected_poses)[:, end_effectors, 1, :3]
    assert (actual_up - expected_up).norm(dim=2).mean(0).max() < 10 * tolerance_m


def rotate_about_x(poses, angle_deg):
    transform = torch.eye(4)
    transform[:3, :3] = rotvec_to_rotmat(torch.tensor([np.radians(angle_deg), 0, 0]).float())
    return transform_poses(poses, transform)


def to_unprefixed_mixamo_name(name):
    return to_mixamo_name(name).removeprefix("mixamorig:")


def test_mean_skeleton_matches_default_body(body):
    assert (MEAN_SKELETON.joints - body.joint_template).abs().max() < 0.002


@pytest.mark.parametrize(
    ("rename_joint", "rig_options", "bvh_options", "tolerance_m"),
    [
        (to_mixamo_name, {}, {}, 0.02),
        (
            to_mixamo_name,
            {"rest_pose": "A", "units_per_meter": 1, "z_up": True},
            {"all_joints_have_positions": True, "euler_order": "XYZ"},
            0.02,
        ),
        (to_unprefixed_mixamo_name, {"rest_pose": "I", "units_per_meter": 39.4}, {"euler_order": "YXZ"}, 0.02),
        (to_character_creator_name, {"rest_pose": "A"}, {"euler_order": "ZYX"}, 0.02),
        (to_character_creator_name, {"random_axes": True}, {}, 0.07),
        (to_mixamo_name, {"random_axes": True, "z_up": True}, {}, 0.07),
    ],
)
def test_load_retargets_bvh(ground_truth, tmp_path, rename_joint, rig_options, bvh_options, tolerance_m):
    rig = build_rig(ground_truth, rename_joint, **rig_options)
    (tmp_path / "a.BVH").write_text(encode_bvh(rig, 120, **bvh_options))
    motion = Motion.load(tmp_path / "a.BVH")
    assert_motion_matches(motion, ground_truth, tolerance_m)
    assert motion.fps == pytest.approx(120, 1e-4)


def test_exported_bvh_round_trips(ground_truth, tmp_path):
    write_bvh(tmp_path / "a.bvh", MEAN_SKELETON, ground_truth, 25)
    assert (Motion.load(tmp_path / "a.bvh").poses.rotations - ground_truth.rotations)[:, 1:].abs().max() < 1e-4


@pytest.mark.parametrize("interpolation", ["LINEAR", "STEP", "CUBICSPLINE"])
def test_load_retargets_glb(ground_truth, tmp_path, interpolation):
    rig = build_rig(ground_truth, to_mixamo_name, "A", z_up=True, random_axes=True)
    (tmp_path / "a.glb").write_bytes(encode_glb(rig, 24, interpolation=interpolation))
    motion = Motion.load(tmp_path / "a.glb")
    assert_motion_matches(motion, ground_truth, 0.02)
    assert motion.fps == pytest.approx(24)


@pytest.mark.parametrize("interpolation", ["LINEAR", "CUBICSPLINE"])
def test_load_interpolates_sparse_keyframes(tmp_path, interpolation):
    def make_knee_bend(frame_count):
        rotations = torch.zeros(frame_count, 55, 3)
        rotations[:, JOINT["left_knee"], 0] = torch.linspace(0, 1.5, frame_count)
        pelvis = MEAN_SKELETON.joints[0] + torch.linspace(0, 1, frame_count)[:, None] * torch.tensor([0, 0, 1])
        return Pose(rotations, pelvis)

    rig = build_rig(make_knee_bend(4), to_mixamo_name, z_up=True)
    (tmp_path / "a.glb").write_bytes(encode_glb(rig, 3, interpolation=interpolation))
    assert_motion_matches(Motion.load(tmp_path / "a.glb"), make_knee_bend(31), 0.01)


def test_load_requires_clip_name_when_glb_has_several(ground_truth, tmp_path):
    rig = build_rig(ground_truth[:3], to_mixamo_name, z_up=True)
    (tmp_path / "a.glb").write_bytes(encode_glb(rig, clips=("Idle", "Run #2", "Idle")))
    assert len(Motion.load(tmp_path / "a.glb#Run #2")) == 3
    for name in ("a.glb", "a.glb#Walk"):
        with pytest.raises(SplatkinError, match="'Idle', 'Run #2', '3'"):
            Motion.load(tmp_path / name)


# {file name: (arrays from (F, 55, 3) rotations and (F, 3) pelvis, world rotation about x in degrees, has fingers)}
SMPL_LAYOUTS = {
    "amass-h.npz": (
        lambda rotations, pelvis: {
            "poses": np.delete(rotations, [22, 23, 24], 1).reshape(len(rotations), 156),
            "trans": pelvis,
            "mocap_framerate": 60.0,
            "gender": b"male",
            "markers": np.array([{}]),
        },
        90,
        True,
    ),
    "amass-x.npz": (
        lambda rotations, pelvis: {"poses": rotations.reshape(-1, 165), "trans": pelvis, "mocap_frame_rate": 60.0},
        90,
        True,
    ),
    "y-up.npz": (
        lambda rotations, pelvis: {"poses": rotations, "trans": pelvis, "mocap_frame_rate": np.array([60])},
        0,
        True,
    ),
    "parts.npz": (
        lambda rotations, pelvis: {
            "root_orient": rotations[:, 0],
            "pose_body": rotations[:, 1:22],
            "pose_hand": rotations[:, 25:],
            "trans": pelvis,
            "fps": 60,
        },
        0,
        True,
    ),
    "smplx.npz": (
        lambda rotations, pelvis: {
            "global_orient": rotations[:, 0],
            "body_pose": rotations[:, 1:24],
            "left_hand_pose": rotations[:, 0],
            "transl": pelvis,
            "fps": 60,
        },
        0,
        False,
    ),
    "aist.npz": (
        lambda rotations, pelvis: {
            "smpl_poses": rotations[:, :24],
            "smpl_trans": 90 * pelvis,
            "smpl_scaling": [90],
            "fps": 60,
        },
        0,
        False,
    ),
    "camera.npz": (
        lambda rotations, pelvis: {"poses": rotations[:, :24].reshape(-1, 72), "trans": pelvis, "fps": 60},
        180,
        False,
    ),
    "codec.smpl": (
        lambda rotations, pelvis: {
            "bodyPose": rotations[:, :22],
            "headPose": rotations[:, 22:25],
            "leftHandPose": rotations[:, 25:40],
            "rightHandPose": rotations[:, 40:],
            "bodyTranslation": pelvis,
            "frameRate": 60.0,
            "smplVersion": 2,
        },
        0,
        True,
    ),
}


@pytest.mark.parametrize("name", SMPL_LAYOUTS)
def test_load_reads_smpl_layout(ground_truth, tmp_path, name):
    build_arrays, angle_deg, has_fingers = SMPL_LAYOUTS[name]
    poses = rotate_about_x(ground_truth, angle_deg)
    with (tmp_path / name).open("wb") as file:
        np.savez(file, **build_arrays(poses.rotations.numpy(), poses.pelvis.numpy()))
    motion = Motion.load(tmp_path / name)
    expected = Pose(ground_truth.rotations.clone(), ground_truth.pelvis)
    if not has_fingers:
        expected.rotations[:, FINGER_JOINTS] = RELAXED_ROTATIONS[FINGER_JOINTS]
    assert_motion_matches(motion, expected, 1e-3)
    assert motion.fps == 60


def test_load_keeps_lying_pose_horizontal(tmp_path):
    rotations = torch.zeros(2, 55, 3)
    rotations[:, 0, 0] = -np.pi / 2
    poses = rotate_about_x(Pose(rotations, torch.tensor([[2, 0.14, 3]] * 2)), 90)
    trans = poses.pelvis.numpy() + np.array([0, 0.35, -0.01])
    np.savez(tmp_path / "a.npz", poses=poses.rotations.flatten(1), trans=trans, mocap_frame_rate=30)
    heights = MEAN_SKELETON.posed_joints(Motion.load(tmp_path / "a.npz").poses)[..., 1]
    assert heights.max() - heights.min() < 0.25


@pytest.mark.parametrize("name", ["a.bvh", "a.glb", "a.npz"])
@pytest.mark.parametrize("is_swimming", [False, True])
def test_load_keeps_up_axis_of_falling_and_swimming_motions(tmp_path, name, is_swimming):
    pitches = torch.full((60,), 1.5) if is_swimming else -torch.linspace(0, 6, 60).clamp(max=1.5)
    rotations = torch.zeros(60, 55, 3)
    rotations[:, 0, 0] = pitches
    heights = 0.1 + 0.85 * pitches.cos() + is_swimming
    poses = Pose(rotations, torch.stack([0 * pitches, heights, 0.9 * pitches.sin() * (not is_swimming)], 1))
    (tmp_path / "a.bvh").write_text(encode_bvh(build_rig(poses, to_mixamo_name)))
    (tmp_path / "a.glb").write_bytes(encode_glb(build_rig(poses, to_mixamo_name, z_up=True)))
    z_up_poses = rotate_about_x(poses, 90)
    trans = z_up_poses.pelvis + torch.tensor([0, 0.35, 0])
    np.savez(tmp_path / "a.npz", poses=z_up_poses.rotations, trans=trans, mocap_frame_rate=30)
    pitch_cosines = rotvec_to_rotmat(Motion.load(tmp_path / name).poses.rotations[:, 0])[:, 1, 1]
    assert (pitch_cosines - pitches.cos()).abs().max() < 0.03


def test_load_calibrates_on_leading_t_pose_and_replaces_it(ground_truth, tmp_path):
    rotations = torch.cat([torch.zeros(1, 55, 3), ground_truth.rotations])
    pelvis = torch.cat([3 + ground_truth.pelvis[:1], ground_truth.pelvis])
    rig = build_rig(Pose(rotations, pelvis), to_character_creator_name, random_axes=True)
    (tmp_path / "a.bvh").write_text(encode_bvh(rig))
    assert_motion_matches(Motion.load(tmp_path / "a.bvh"), ground_truth[[0, *range(len(ground_truth.pelvis))]], 0.02)


@pytest.mark.parametrize("random_axes", [False, True])
def test_load_reports_missing_rest_pose(ground_truth, tmp_path, random_axes):
    (tmp_path / "a.bvh").write_text(encode_bvh(build_rig(ground_truth, to_mixamo_name, random_axes=random_axes)))
    events = []
    with send_progress_to(events.append):
        Motion.load(tmp_path / "a.bvh")
    assert any("no standing rest pose" in event.message for event in events) == random_axes


def test_load_ignores_unrelated_joint_named_head(ground_truth, tmp_path):
    text = encode_bvh(build_rig(ground_truth, to_mixamo_name))
    (tmp_path / "a.bvh").write_text(text.replace("ROOT", "ROOT Head\n{\nOFFSET 0 0 0\nCHANNELS 0\n}\nROOT"))
    assert_motion_matches(Motion.load(tmp_path / "a.bvh"), ground_truth, 0.02)


def test_directory_does_not_shadow_built_in_motion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "walk").mkdir()
    assert len(Motion.load("walk")) == 66


def test_load_warns_of_missing_frame_rate_and_accepts_override(tmp_path):
    np.savez(tmp_path / "a.npz", poses=np.zeros((4, 72)))
    with pytest.warns(UserWarning, match="no frame rate"):
        assert Motion.load(tmp_path / "a.npz").fps == 30
    assert Motion.load(tmp_path / "a.npz", fps=60).fps == 60


@pytest.mark.parametrize("name", BUILT_IN_MOTIONS)
def test_built_in_motion_is_upright_and_animated(name, tmp_path):
    Motion.load(name).save(tmp_path / "copy.npz")
    motion = Motion.load(tmp_path / "copy.npz")
    joints = dict(zip(JOINT_NAMES, MEAN_SKELETON.posed_joints(motion.poses).unbind(1), strict=True))
    assert motion.grounded
    assert (joints["head"] - joints["pelvis"])[:, 1].median() > 0.5
    assert (joints["right_wrist"] - joints["pelvis"]).std(0).norm() > 0.08


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"byteOffset": 0', b'"byteOffset":-8'), (b'"count": 3,', b'"count":0 ,'), (b"BIN", None)],
    ids=["negative offset", "zero count", "no buffer"],
)
def test_load_rejects_accessor_outside_buffer(ground_truth, tmp_path, old, new):
    content = encode_glb(build_rig(ground_truth[:3], to_mixamo_name))
    (tmp_path / "a.glb").write_bytes(content.replace(old, new) if new else content[: content.index(old) + 4])
    with pytest.raises(SplatkinError, match="outside its buffer"):
        Motion.load(tmp_path / "a.glb")


def test_load_and_export_apply_joint_map(ground_truth, tmp_path):
    (tmp_path / "a.bvh").write_text(encode_bvh(build_rig(ground_truth, lambda name: f"j{JOINT[name]}")))
    (tmp_path / "map.json").write_text(json.dumps({name: f"j{JOINT[name]}" for name in JOINT_NAMES[:22]}))
    motion = Motion.load(tmp_path / "a.bvh", joint_map=tmp_path / "map.json")
    assert compute_joint_errors_m(motion.poses, ground_truth)[:, :22].max() < 0.03

    make_toy_avatar().save(tmp_path / "me.avatar")
    (tmp_path / "map.json").write_text(json.dumps({"pelvis": "absent"}))
    with pytest.raises(SplatkinError, match="absent"):
        export_avatar(
            tmp_path / "me.avatar", tmp_path / "b.bvh", motion=tmp_path / "a.bvh", joint_map=tmp_path / "map.json"
        )
