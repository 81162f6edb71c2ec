"""A rig gives the same poses whatever its joints are called, and whatever helper joints it has."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import Motion, Pose, SplatkinError
from splatkin.body import JOINT, JOINT_NAMES
from splatkin.body.mean_skeleton import MEAN_SKELETON, RELAXED_ROTATIONS
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.motion.joint_names import match_limbs_by_name
from splatkin.motion.rig_files import read_rig_motion
from splatkin_dev.rigs import add_joint, build_rig, encode_bvh, encode_glb, split_bone, to_mixamo_name

LIMB_PARTS = ("hip", "knee", "ankle", "foot", "collar", "shoulder", "elbow", "wrist")
FINGERS = ("thumb", "index", "middle", "ring", "pinky")
MIXAMO_WORDS = "UpLeg Leg Foot ToeBase Shoulder Arm ForeArm Hand"
# {convention: (name pattern, words for LIMB_PARTS, words for FINGERS with # for the segment)}
CONVENTIONS = {
    "Unreal": (
        "{word}_{s}",
        "thigh calf foot ball clavicle upperarm lowerarm hand",
        "thumb_0# index_0# middle_0# ring_0# pinky_0#",
    ),
    "VRM": (
        "{side}{word}",
        "UpperLeg LowerLeg Foot Toes Shoulder UpperArm LowerArm Hand",
        "Thumb# Index# Middle# Ring# Little#",
    ),
    "VRoid": (
        "J_Bip_{S}_{word}",
        "UpperLeg LowerLeg Foot ToeBase Shoulder UpperArm LowerArm Hand",
        "Thumb# Index# Middle# Ring# Little#",
    ),
    "Daz": (
        "{s}{word}",
        "ThighBend Shin Foot Toe Collar ShldrBend ForearmBend Hand",
        "Thumb# Index# Mid# Ring# Pinky#",
    ),
    "Bandai Namco": ("{word}_{S}", "UpperLeg LowerLeg Foot Toes Shoulder UpperArm LowerArm Hand", "a# b# c# d# e#"),
    "MakeHuman": (
        "{word}.{S}",
        "upperleg01 lowerleg01 foot toe1-1 clavicle upperarm01 lowerarm01 wrist",
        "finger1-# finger2-# finger3-# finger4-# finger5-#",
    ),
    "MakeHuman MHX": ("{word}_{S}", "UpLeg LoLeg Foot Toe Clavicle UpArm LoArm Hand", "a# b# c# d# e#"),
    "SMPL": ("m_avg_{S}_{word}", "Hip Knee Ankle Foot Collar Shoulder Elbow Wrist", "a# b# c# d# e#"),
    "OptiTrack": (
        "Skeleton 001_{S}{word}",
        "Thigh Shin Foot Toe Shoulder UArm FArm Hand",
        "Thumb# Index# Middle# Ring# Pinky#",
    ),
    "Biped": (
        "Bip01 {S} {word}",
        "Thigh Calf Foot Toe0 Clavicle UpperArm Forearm Hand",
        "Finger0# Finger1# Finger2# Finger3# Finger4#",
    ),
    "prefix with a finger's word": ("Spring_{side}{word}", MIXAMO_WORDS, "Thumb# Index# Middle# Ring# Pinky#"),
    "numbered": ("mixamorig:{side}{word}_0{joint}", MIXAMO_WORDS, "Thumb# Index# Middle# Ring# Pinky#"),
}
REQUIRED_JOINTS = [
    f"{side}_{part}" for part in ("hip", "knee", "ankle", "shoulder", "elbow", "wrist") for side in ("left", "right")
]


@pytest.fixture(scope="module")
def poses():
    """A walk and a punch, in which each finger joint bends by a different angle."""
    walk = Motion.load("walk").poses[::8]
    punch = Motion.load("punch").poses[::20]
    rotations = torch.cat([walk.rotations, punch.rotations])
    rotations[:, 25:] = RELAXED_ROTATIONS[25:] * torch.linspace(0, 4, 30)[:, None]
    return Pose(rotations, torch.cat([walk.pelvis, punch.pelvis - punch.pelvis[0] + walk.pelvis[-1]]))


def make_renamer(convention):
    pattern, limb_words, finger_words = CONVENTIONS[convention]
    words = dict(zip(LIMB_PARTS, limb_words.split(), strict=True))
    for finger, word in zip(FINGERS, finger_words.split(), strict=True):
        words |= {f"{finger}{segment}": word.replace("#", segment) for segment in "123"}

    def rename_joint(name):
        side, _, part = name.rpartition("_")
        if part not in words:
            return name.title()
        return pattern.format(side=side, s=side[0], S=side[0].upper(), word=words[part], joint=JOINT[name])

    return rename_joint


def to_anonymous_name(name):
    return f"bone{JOINT[name]}"


def retarget_bvh(rig, directory, joint_map=None):
    (directory / "a.bvh").write_text(encode_bvh(rig), "utf-8")
    (directory / "map.json").write_text(json.dumps(joint_map))
    return read_rig_motion(directory / "a.bvh", None, None if joint_map is None else directory / "map.json").poses


def assert_poses_close(actual, expected):
    assert (rotvec_to_rotmat(actual.rotations) - rotvec_to_rotmat(expected.rotations)).abs().max() < 1e-3
    assert (actual.pelvis - expected.pelvis).abs().max() < 1e-3


def assert_joint_positions_close(actual, expected):
    assert (MEAN_SKELETON.posed_joints(actual) - MEAN_SKELETON.posed_joints(expected)).norm(dim=2).max() < 0.02


def add_wings(rig):
    """Return `rig` with a third pair of long limbs, which makes its structure ambiguous."""
    for sign in (1, -1):
        parent = JOINT["spine2"]
        for _ in range(3):
            rig = add_joint(rig, f"bone{len(rig.names)}", parent, (20 * sign, 0, -20))
            parent = len(rig.names) - 1
    return rig


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_naming_convention_is_recognized(poses, tmp_path, convention):
    rig = build_rig(poses, make_renamer(convention))
    expected_limbs = {f"{side}_{part}": JOINT[f"{side}_{part}"] for side in ("left", "right") for part in LIMB_PARTS}
    assert match_limbs_by_name(rig.names, list(rig.parents)) == expected_limbs
    assert_poses_close(retarget_bvh(rig, tmp_path), retarget_bvh(build_rig(poses, to_mixamo_name), tmp_path))


def test_control_twist_and_metacarpal_joints_are_skipped(poses, tmp_path):
    rig = build_rig(poses, make_renamer("Unreal"))
    expected = retarget_bvh(rig, tmp_path)
    for side in ("left", "right"):
        rig = add_joint(rig, f"ik_foot_{side[0]}", 0, (0, -90, 0))
        rig = add_joint(rig, f"knee_{side[0]}", 0, (0, -40, 40))
        rig = split_bone(rig, f"upperarm_twist_01_{side[0]}", JOINT[f"{side}_elbow"], 0.5)
        rig = split_bone(rig, f"index_metacarpal_{side[0]}", JOINT[f"{side}_index1"], 0.3)
        rig = split_bone(rig, f"ring_00_{side[0]}", JOINT[f"{side}_ring1"], 0.3)
    assert_poses_close(retarget_bvh(rig, tmp_path), expected)


def test_hip_helper_is_not_taken_for_a_thigh_named_hip(poses, tmp_path):
    rig = build_rig(poses, make_renamer("SMPL"))
    expected = retarget_bvh(rig, tmp_path)
    for name in ("left_hip", "right_hip"):
        rig = split_bone(rig, f"{name[0].upper()}HipJoint", JOINT[name], 0)
    assert_poses_close(retarget_bvh(rig, tmp_path), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"rest_pose": "A", "z_up": True, "units_per_meter": 1}, {"rest_pose": "I"}, {"random_axes": True}],
    ids=["T pose", "A pose with z up", "hanging arms", "no rest pose"],
)
def test_anonymous_rig_is_matched_by_structure(poses, tmp_path, options):
    expected = retarget_bvh(build_rig(poses, to_mixamo_name, **options), tmp_path)
    assert_poses_close(retarget_bvh(build_rig(poses, to_anonymous_name, **options), tmp_path), expected)


def test_structure_skips_twist_joints_and_hip_helpers(poses, tmp_path):
    rig = build_rig(poses, to_anonymous_name)
    for side in ("left", "right"):
        for part, fraction in (("hip", 0), ("knee", 0.5), ("ankle", 0.5), ("elbow", 0.5), ("wrist", 0.45)):
            rig = split_bone(rig, f"bone{len(rig.names)}", JOINT[f"{side}_{part}"], fraction)
    assert_joint_positions_close(retarget_bvh(rig, tmp_path), poses)


def test_structure_does_not_take_a_long_collar_for_an_upper_arm(poses, tmp_path):
    rig = build_rig(poses, to_mixamo_name)
    for side in ("left", "right"):
        rig.offsets[JOINT[f"{side}_shoulder"]] += rig.offsets[JOINT[f"{side}_collar"]]
        rig.offsets[JOINT[f"{side}_collar"]] = 0
        rig.offsets[JOINT[f"{side}_wrist"]] *= 0.8
    anonymous_rig = replace(rig, names=[to_anonymous_name(name) for name in JOINT_NAMES])
    assert_poses_close(retarget_bvh(anonymous_rig, tmp_path), retarget_bvh(rig, tmp_path))


def test_structure_tells_left_from_right_in_any_order_and_heading(poses, tmp_path):
    rig = build_rig(poses, to_anonymous_name)
    # A half turn about y: the rig faces -z, and its first limbs are at -x.
    half_turn = Rotation.from_euler("y", 180, degrees=True)
    rotations = [half_turn * rotations * half_turn.inv() for rotations in rig.rotations]
    rotations[0] = half_turn.inv() * rotations[0]
    assert_joint_positions_close(
        retarget_bvh(replace(rig, offsets=half_turn.apply(rig.offsets), rotations=rotations), tmp_path), poses
    )
    # A mirror image in x: its first limbs are the right ones, so its left wrist mirrors the original's right wrist.
    mirror = np.array([-1, 1, 1])
    rotations = [Rotation.from_rotvec(-mirror * rotations.as_rotvec()) for rotations in rig.rotations]
    rig = replace(rig, offsets=mirror * rig.offsets, rotations=rotations, root_positions=mirror * rig.root_positions)
    actual = MEAN_SKELETON.posed_joints(retarget_bvh(rig, tmp_path))[:, JOINT["left_wrist"]].numpy()
    assert np.abs(actual - mirror * MEAN_SKELETON.posed_joints(poses)[:, JOINT["right_wrist"]].numpy()).max() < 0.02


def test_rig_without_front_needs_sides_in_its_names(tmp_path):
    rig = build_rig(Pose(torch.zeros(2, 55, 3), torch.zeros(2, 3)), to_anonymous_name)
    rig.offsets[:, 2] = 0
    with pytest.raises(SplatkinError, match="which side is the left"):
        retarget_bvh(rig, tmp_path)
    rig.names[JOINT["left_knee"]] = "左ひざ"
    assert retarget_bvh(rig, tmp_path).rotations[:, 0].abs().max() < 0.1


def test_error_for_unknown_rig_has_a_joint_map_template_that_works(poses, tmp_path):
    rig = add_wings(build_rig(poses, to_anonymous_name))
    with pytest.raises(SplatkinError, match=r"symmetric limbs, got 3.*--joint-map.*'bone0', 'bone1'") as error:
        retarget_bvh(rig, tmp_path)
    template = json.loads(re.search(r"\{.*\}", str(error.value))[0])
    assert template == dict.fromkeys(REQUIRED_JOINTS, "?")
    actual = retarget_bvh(rig, tmp_path, {name: to_anonymous_name(name) for name in template})
    assert_poses_close(actual, retarget_bvh(build_rig(poses, to_mixamo_name), tmp_path))


def test_joint_map_overrides_automatic_match(poses, tmp_path):
    rig = build_rig(poses, to_mixamo_name)
    expected = retarget_bvh(rig, tmp_path)
    rig.names[JOINT["head"]] = "Skull"
    rig.names[JOINT["neck"]] = "Head"
    assert_poses_close(retarget_bvh(rig, tmp_path, {"head": "Skull"}), expected)


@pytest.mark.parametrize(
    ("joint_map", "message"),
    [
        (["left_hip"], "must be a JSON object"),
        ({"left_hip": 1}, "values are strings"),
        ({"lefthip": "mixamorig:LeftUpLeg"}, "unknown key 'lefthip'.*'left_hip'"),
        ({"left_hip": "mixamorig:LeftUpperLeg"}, "0 joints of that name.*'mixamorig:LeftUpLeg'"),
        ({"left_hip": "mixamorig:LeftLeg"}, "matches both left_hip and left_knee"),
    ],
)
def test_invalid_joint_map_is_rejected(poses, tmp_path, joint_map, message):
    with pytest.raises(SplatkinError, match=message):
        retarget_bvh(build_rig(poses[:2], to_mixamo_name), tmp_path, joint_map)


def test_joint_map_selects_one_of_two_skeletons(poses, tmp_path):
    rig = build_rig(poses, lambda name: f"first_{to_mixamo_name(name)}")
    for joint, name in enumerate(JOINT_NAMES):
        parent = len(JOINT_NAMES) + rig.parents[joint] if joint else 0
        rig = add_joint(rig, f"second_{to_mixamo_name(name)}", parent, rig.offsets[joint])
    with pytest.raises(SplatkinError, match="one skeleton, got 2"):
        retarget_bvh(rig, tmp_path)
    joint_map = {name: f"first_{to_mixamo_name(name)}" for name in REQUIRED_JOINTS}
    assert_joint_positions_close(retarget_bvh(rig, tmp_path, joint_map), poses)


@pytest.mark.parametrize("is_constant", [True, False])
def test_root_rotation_undone_by_helper_joints_is_ignored(poses, tmp_path, is_constant):
    rig = build_rig(poses, to_mixamo_name)
    expected = retarget_bvh(rig, tmp_path)
    turns = Rotation.random(len(poses.pelvis), 0)
    turns = turns[[0] * len(turns)] if is_constant else turns
    rig.rotations[0] = rig.rotations[0] * turns
    for name in ("left_hip", "right_hip"):
        rig = split_bone(rig, f"{name[0].upper()}HipJoint", JOINT[name], 0)
        rig.rotations[-1] = turns.inv()
    rig = split_bone(rig, "LowerBack", JOINT["spine1"], 0)
    rig.rotations[-1] = turns.inv()
    actual = retarget_bvh(rig, tmp_path)
    assert_poses_close(Pose(actual.rotations[:, :3], actual.pelvis), Pose(expected.rotations[:, :3], expected.pelvis))
    assert actual.rotations[:, JOINT["spine1"]].abs().max() < 1e-3


def test_vrm_animation_uses_declared_bones_and_first_clip(poses, tmp_path):
    rig = build_rig(poses, lambda _: "leftUpperLeg", z_up=True, random_axes=True)
    rename_joint = make_renamer("VRM")
    segment_names = str.maketrans({"1": "Proximal", "2": "Intermediate", "3": "Distal"})
    thumb_names = str.maketrans({"1": "Metacarpal", "2": "Proximal", "3": "Distal"})
    bones = {
        rename_joint(name).translate(thumb_names if "thumb" in name else segment_names): JOINT[name]
        for name in JOINT_NAMES
        if name.startswith(("left", "right")) and "eye" not in name
    }
    bones |= {name: JOINT[name] for name in ("neck", "head")} | {"hips": 0}
    (tmp_path / "a.vrma").write_bytes(encode_glb(rig, clips=("a", "b"), vrm_bones=bones))
    assert_joint_positions_close(read_rig_motion(tmp_path / "a.vrma", None, None).poses, poses)
