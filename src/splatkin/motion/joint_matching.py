"""Match a rig's joints to SMPL-X's: by a user's joint map, then by name, then by structure."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from splatkin.arrays import Array
from splatkin.body.skeleton import JOINT, JOINT_NAMES, SIDES
from splatkin.errors import SplatkinError
from splatkin.io.read import read_text, wrap_read_errors
from splatkin.motion.hierarchy import ARM, LEG, get_chain, list_common_ancestors, list_descendants
from splatkin.motion.joint_names import is_head_name, match_fingers_by_name, match_limbs_by_name, parse_side
from splatkin.motion.joint_structure import (
    match_collars_and_feet,
    match_fingers_by_structure,
    match_head_by_structure,
    match_limbs_by_structure,
    skip_metacarpal,
)
from splatkin.motion.rig import Rig

_REQUIRED_JOINTS = [f"{side}_{part}" for part in (*LEG, *ARM) for side in SIDES]
_BODY_JOINTS = JOINT_NAMES[: JOINT["jaw"]]
_MAX_JOINT_MAP_BYTES = 2**20
_MAX_LISTED_NAMES = 150
_SAMPLE_FRAME_COUNT = 64


def read_joint_map(path: Path) -> dict[str, str]:
    """Read the JSON object at `path`, which maps SMPL-X's joint names to a rig's."""
    with wrap_read_errors(path, "a joint map"):
        joint_map = json.loads(read_text(path, _MAX_JOINT_MAP_BYTES))
    if not (isinstance(joint_map, dict) and all(isinstance(value, str) for value in joint_map.values())):
        raise SplatkinError(
            f"The joint map {path} must be a JSON object whose values are strings, got {json.dumps(joint_map)[:60]}. "
            'Write it as {"left_hip": "NAME IN THE RIG", ...}.'
        )
    for name in joint_map:
        if name not in JOINT:
            raise SplatkinError(
                f"The joint map {path} has the unknown key {name!r}. Its keys must be splatkin's joint names, and its "
                f"values the rig's. Use {_suggest_names(name, JOINT_NAMES)}."
            )
    return joint_map


def match_joints(rig: Rig, joint_map: dict[str, str]) -> dict[str, int]:
    """Map SMPL-X joint names to joint indices of `rig`. The entries of `joint_map` override the automatic matches."""
    given_joints = _resolve_joint_map(rig, joint_map)
    lowercase_names = [name.lower() for name in rig.names]
    if all(lowercase_names.count(name) == 1 for name in _BODY_JOINTS):
        joints = {name: lowercase_names.index(name) for name in JOINT_NAMES if name in lowercase_names} | given_joints
    else:
        joints = _match_limbs(rig, given_joints)
        joints = _match_torso(rig, joints) | _match_fingers(rig, joints) | joints
    names_by_joint: dict[int, str] = {}
    for name in _REQUIRED_JOINTS:
        if (other_name := names_by_joint.setdefault(joints[name], name)) != name:
            raise SplatkinError(
                f"The motion's joint {rig.names[joints[name]]!r} matches both {other_name} and {name}. "
                "Give each a different joint in the --joint-map file."
            )
    return joints


def has_smplx_names(rig: Rig, joints: dict[str, int]) -> bool:
    """Return whether each of SMPL-X's 22 body joints is matched, in `joints`, to the joint of the same name."""
    return all(name in joints and rig.names[joints[name]].lower() == name for name in _BODY_JOINTS)


def _resolve_joint_map(rig: Rig, joint_map: dict[str, str]) -> dict[str, int]:
    for name, rig_name in joint_map.items():
        if (count := rig.names.count(rig_name)) != 1:
            remedy = "Give the joints unique names" if count else f"Use {_suggest_names(rig_name, rig.names)}"
            raise SplatkinError(
                f"The joint map gives {rig_name!r} for {name}, and the motion has {count} joints of that name. "
                f"{remedy}."
            )
    return {name: rig.names.index(rig_name) for name, rig_name in joint_map.items()}


def _match_limbs(rig: Rig, given_joints: dict[str, int]) -> dict[str, int]:
    """Return `given_joints`, completed with at least `_REQUIRED_JOINTS`."""
    joints = given_joints
    if _list_missing_joints(joints):
        try:
            joints = match_limbs_by_name(rig.names, rig.parents) | given_joints
        except ValueError as error:
            message = f"The motion's skeleton is ambiguous: {error}. Export one character at a time, or select one."
            raise SplatkinError(f"{message} {_describe_joint_map(rig, given_joints)}") from error
        if not _list_missing_joints(joints):
            return joints
        known_sides = [parse_side(name) for name in rig.names]
        for name, joint in joints.items():
            known_sides[joint] = parse_side(name)
        positions = _sample_positions(rig, range(len(rig.names)))
        try:
            joints = match_limbs_by_structure(rig.parents, positions, known_sides) | joints
        except ValueError as error:
            message = f"The motion's skeleton is unknown: its joint names are not recognized, and {error}."
            raise SplatkinError(f"{message} {_describe_joint_map(rig, joints)}") from error
    return match_collars_and_feet(rig.parents, rig.rest_transforms[:, :3, 3], joints) | joints


def _match_torso(rig: Rig, joints: dict[str, int]) -> dict[str, int]:
    """Match the pelvis, spine, neck and head, given the limbs in `joints`.

    A spine may have any number of joints, with any names. The legs branch off at its start, and the arms at its end.
    """
    leg_ancestors = list_common_ancestors(rig.parents, joints["left_hip"], joints["right_hip"])
    arm_ancestors = list_common_ancestors(rig.parents, joints["left_shoulder"], joints["right_shoulder"])
    if not (leg_ancestors and arm_ancestors):
        raise ValueError(f"its two {'shoulders' if leg_ancestors else 'hips'} have no common ancestor joint")
    spine = [joint for joint in arm_ancestors if joint not in leg_ancestors] or leg_ancestors[-1:]
    torso = {
        "pelvis": leg_ancestors[-1],
        "spine1": spine[0],
        "spine2": spine[(len(spine) - 1) // 2],
        "spine3": spine[-1],
    }
    head = joints["head"] if "head" in joints else _find_head(rig, joints, spine)
    if head is not None:
        torso["head"] = head
        neck = [joint for joint in get_chain(rig.parents, head)[:-1] if joint not in arm_ancestors]
        if neck:
            torso["neck"] = neck[len(neck) // 2]
    return torso


def _find_head(rig: Rig, joints: dict[str, int], spine: list[int]) -> int | None:
    # A mesh or a control may be named Head too, so require a descendant of the spine.
    for joint in list_descendants(rig.parents, spine[0]):
        if is_head_name(rig.names[joint]):
            return joint
    candidates = set(list_descendants(rig.parents, spine[-1]))
    for name in _REQUIRED_JOINTS:
        for ancestor in candidates.intersection(get_chain(rig.parents, joints[name])):
            candidates -= {ancestor, *list_descendants(rig.parents, ancestor)}
    if not candidates:
        return None
    positions = _sample_positions(rig, [*candidates, *joints.values()])
    return match_head_by_structure(rig.parents, positions, joints, sorted(candidates))


def _match_fingers(rig: Rig, joints: dict[str, int]) -> dict[str, int]:
    rest_positions = rig.rest_transforms[:, :3, 3]
    finger_joints: dict[str, int] = {}
    for side in SIDES:
        wrist = joints[f"{side}_wrist"]
        chains = {
            finger: chain if finger == "thumb" else skip_metacarpal(chain, rest_positions, wrist)
            for finger, chain in match_fingers_by_name(rig.names, rig.parents, wrist).items()
        }
        if len(chains) < 2:  # Some conventions name the thumb, and number the other fingers.
            chains = match_fingers_by_structure(rig.parents, rest_positions, wrist) or chains
        for finger, chain in chains.items():
            finger_joints |= {f"{side}_{finger}{segment}": joint for segment, joint in enumerate(chain[:3], 1)}
    return finger_joints


def _sample_positions(rig: Rig, joints: Iterable[int]) -> Array:
    """Return (S, J, 3) positions in the rest pose and then in frames across the clip. Only `joints` are posed."""
    frames = np.linspace(0, rig.count_frames() - 1, _SAMPLE_FRAME_COUNT).astype(int)
    positions = np.tile(rig.rest_transforms[:, :3, 3].astype(float), (1 + len(frames), 1, 1))
    for joint, transforms in rig.iterate_world_transforms(joints):
        positions[1:, joint] = transforms[frames, :3, 3]
    return positions


def _list_missing_joints(joints: dict[str, int]) -> list[str]:
    return [name for name in _REQUIRED_JOINTS if name not in joints]


def _describe_joint_map(rig: Rig, joints: dict[str, int]) -> str:
    """Return instructions for writing a joint map, with a template in which the matches in `joints` are filled in."""
    template = {name: rig.names[joints[name]] if name in joints else "?" for name in _REQUIRED_JOINTS}
    return (
        "Save this JSON with each ? replaced by a joint name, and pass the file as --joint-map: "
        f"{json.dumps(template, ensure_ascii=False)} "
        "The thigh starts at the hip, and the upper arm at the shoulder. "
        f"The skeleton's joints are {_format_names(rig.names)}."
    )


def _suggest_names(name: str, valid_names: Iterable[str]) -> str:
    names = list(valid_names)
    return f"one of {_format_names(difflib.get_close_matches(name, names) or names)}"


def _format_names(names: list[str]) -> str:
    quoted_names = [repr(name) for name in names if name]
    return ", ".join(quoted_names[:_MAX_LISTED_NAMES] + ["..."] * (len(quoted_names) > _MAX_LISTED_NAMES))
