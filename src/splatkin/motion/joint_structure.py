"""Recognize a rig's limbs, fingers and head from its hierarchy and geometry, in any unit and axes.

`positions` are (S, J, 3) world positions in S sample poses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from splatkin.arrays import Array
from splatkin.body.skeleton import SIDES
from splatkin.motion.hierarchy import ARM, LEG, get_chain, list_children, list_common_ancestors, list_descendants
from splatkin.motion.vectors import normalize_vectors

_MAX_SEARCH_DEPTH = 10  # A limb's distal joint is among this many joints from where it branches off.
_MAX_BONE_RATIO = 2  # Between a limb's upper and lower bone.
_MAX_TYPICAL_BONE_RATIO = 1.6
_MIN_TORSO_OFFSET = 0.05  # From the torso's joint to a hip or shoulder, as a fraction of the limb's length.
_MIN_LIMB_FRACTION = 0.5  # Of the length of its whole branch, from the collar to the fingertip.
_STRAIGHT_COSINE = 0.995  # A joint that never bends further may be a twist joint within a bone.
_SYMMETRY_TOLERANCE = 0.1  # As a fraction of the limb's length.
_MIN_ARM_TO_LEG_RATIO = 0.45
_MAX_ARM_TO_LEG_RATIO = 1.25
_MIN_FORWARD_EVIDENCE = 0.05  # The mean sine of the knees' flexion, plus that of the feet's angle to the shins.
_MIN_SKULL_TO_LEG_RATIO = 0.17  # A final bone that is longer than this ends at the crown, and not at the head joint.
_MAX_HELPER_TO_LEG_RATIO = 0.001  # A joint that is nearer to its parent than this is at the same position.
_FINGER_JOINT_COUNT = 3


@dataclass(frozen=True)
class _Limb:
    path: list[int]  # The longest chain of its branch, which starts at a child of the torso.
    joints: tuple[int, int, int]  # proximal, hinge, distal
    length: float  # Of the upper and lower bone.
    path_length: float


type _LimbPair = tuple[_Limb, _Limb]


def match_limbs_by_structure(parents: list[int], positions: Array, known_sides: Sequence[str | None]) -> dict[str, int]:
    """Map SMPL-X's names for the main joints of the legs and arms to joint indices.

    `known_sides` has each joint's side, or None. Raise ValueError if the structure is not a person's, or is ambiguous.
    """
    legs, arms = _find_legs_and_arms(parents, positions)
    hip_axes = positions[:, legs[0].joints[0]] - positions[:, legs[1].joints[0]]
    shoulder_axes = positions[:, arms[0].joints[0]] - positions[:, arms[1].joints[0]]
    if (hip_axes * shoulder_axes).sum() < 0:
        arms = (arms[1], arms[0])

    # Positive if the first leg and arm are the left ones.
    evidence: float = sum(
        (known_sides[joint] == side) - (known_sides[joint] == opposite_side)
        for pair in (legs, arms)
        for limb, side, opposite_side in zip(pair, SIDES, SIDES[::-1], strict=True)
        for joint in limb.joints
    )
    evidence = evidence or _measure_forward_evidence(legs, positions, normalize_vectors(hip_axes))
    if not abs(evidence) > _MIN_FORWARD_EVIDENCE:
        raise ValueError("neither its toes nor its knees show which side is the left")
    return {
        f"{side}_{part}": joint
        for pair, parts in ((legs, LEG), (arms, ARM))
        for side, limb in zip(SIDES if evidence > 0 else SIDES[::-1], pair, strict=True)
        for part, joint in zip(parts, limb.joints, strict=True)
    }


def match_collars_and_feet(parents: list[int], rest_positions: Array, joints: dict[str, int]) -> dict[str, int]:
    """Return the collar and foot joints that adjoin the limbs in `joints`, given (J, 3) `rest_positions`."""
    bone_lengths = _measure_bone_lengths(parents, rest_positions[None])
    paths = _find_longest_paths(parents, bone_lengths)
    chest_depth = len(list_common_ancestors(parents, joints["left_shoulder"], joints["right_shoulder"]))
    matches = {}
    for side in SIDES:
        for collar in get_chain(parents, joints[f"{side}_shoulder"])[chest_depth:-1][:1]:
            matches[f"{side}_collar"] = collar
        for foot in [joint for joint in paths[joints[f"{side}_ankle"]][1:] if bone_lengths[joint] > 0][:1]:
            matches[f"{side}_foot"] = foot
    return matches


def match_head_by_structure(
    parents: list[int], positions: Array, joints: dict[str, int], candidates: list[int]
) -> int | None:
    """Return the head among `candidates`: the descendants of the chest that are not part of an arm in `joints`."""
    pose = positions[-1]
    hips, knees, ankles, shoulders = (pose[[joints[f"{side}_{part}"] for side in SIDES]] for part in (*LEG, "shoulder"))
    heights = (pose[candidates] - shoulders.mean(0)) @ (shoulders - hips).mean(0)
    if not heights.max() > 0:
        return None
    chain = [joint for joint in get_chain(parents, candidates[heights.argmax()]) if joint in candidates]
    leg_length = np.linalg.norm([hips - knees, knees - ankles], axis=2).sum() / 2
    relative_lengths = _measure_bone_lengths(parents, positions) / leg_length
    for joint in chain[1:]:
        if len(list_children(parents, joint)) > 1:  # The eyes, jaw or hair branch off here, maybe from a helper joint.
            return joint if relative_lengths[joint] > _MAX_HELPER_TO_LEG_RATIO else parents[joint]
    ends_at_crown = len(chain) > 2 and relative_lengths[chain[-1]] > _MIN_SKULL_TO_LEG_RATIO
    return chain[-2 if ends_at_crown else -1]


def match_fingers_by_structure(parents: list[int], rest_positions: Array, wrist: int) -> dict[str, list[int]]:
    """Return the chain of joints of each finger, if exactly five chains of at least three joints are below `wrist`."""
    hand = list_descendants(parents, wrist)
    chains = []
    for tip in sorted(set(hand) - set(parents)):
        chain = [tip]
        while parents[chain[0]] != wrist and parents.count(parents[chain[0]]) == 1:
            chain.insert(0, parents[chain[0]])
        if len(chain) >= _FINGER_JOINT_COUNT:
            chains.append(chain)
    if len(chains) != 5:
        return {}

    def measure_distance(first_joint: int, second_joint: int) -> float:
        return float(np.linalg.norm(rest_positions[first_joint] - rest_positions[second_joint]))

    # The thumb's second joint is nearer to the wrist than any knuckle is.
    thumb = min(chains, key=lambda chain: measure_distance(chain[1], wrist))
    fingers = [skip_metacarpal(chain, rest_positions, wrist) for chain in chains if chain is not thumb]
    outer_fingers = max(combinations(fingers, 2), key=lambda pair: measure_distance(pair[0][0], pair[1][0]))
    index = min(outer_fingers, key=lambda chain: measure_distance(chain[0], thumb[-1]))
    fingers.sort(key=lambda chain: measure_distance(chain[0], index[0]))
    return dict(zip(("thumb", "index", "middle", "ring", "pinky"), [thumb, *fingers], strict=True))


def skip_metacarpal(chain: list[int], rest_positions: Array, wrist: int) -> list[int]:
    """Return the `chain` of a finger other than the thumb, without its first joint if that is inside the palm."""
    if len(chain) <= _FINGER_JOINT_COUNT:
        return chain
    wrist_distance, bone_length = np.linalg.norm(np.diff(rest_positions[[wrist, *chain[:2]]], axis=0), axis=1)
    return chain[1:] if bone_length > wrist_distance else chain


def _find_legs_and_arms(parents: list[int], positions: Array) -> tuple[_LimbPair, _LimbPair]:
    """Return the only two pairs of long, symmetric limbs. The order within a pair is arbitrary."""
    bone_lengths = _measure_bone_lengths(parents, positions)
    paths = _find_longest_paths(parents, bone_lengths)
    limbs_by_parent: dict[int, list[_Limb]] = {}
    for joint, parent in enumerate(parents):
        if parent >= 0 and parents.count(parent) > 1 and (limb := _find_limb(paths[joint], positions, bone_lengths)):
            limbs_by_parent.setdefault(parent, []).append(limb)
    pairs = [pair for limbs in limbs_by_parent.values() for pair in combinations(limbs, 2) if _is_symmetric(*pair)]
    pairs.sort(key=lambda pair: -pair[0].length)
    pairs = [pair for pair in pairs if pair[0].length > _MIN_ARM_TO_LEG_RATIO * pairs[0][0].length]
    if len(pairs) != 2:
        raise ValueError(f"it must have 2 pairs of long, symmetric limbs, got {len(pairs)}")
    longer, shorter = pairs
    is_longer_pair_below = parents[shorter[0].path[0]] in get_chain(parents, longer[0].path[0])[:-2]
    if is_longer_pair_below and longer[0].length < _MAX_ARM_TO_LEG_RATIO * shorter[0].length:
        return shorter, longer
    return longer, shorter


def _find_limb(path: list[int], positions: Array, bone_lengths: Array) -> _Limb | None:
    """Return the limb along `path`: two consecutive bones of similar length that make up most of it."""
    distances = np.cumsum([0, *bone_lengths[path[1:]]])
    joints = path[:_MAX_SEARCH_DEPTH]
    directions = normalize_vectors(np.diff(positions[:, joints], axis=1))
    bends = [False, *((directions[:, :-1] * directions[:, 1:]).sum(2).min(0) < _STRAIGHT_COSINE), False]
    candidates = []
    for proximal, hinge, distal in combinations(range(len(joints)), 3):
        shorter, longer = sorted(np.diff(distances[[proximal, hinge, distal]]))
        if (
            not any(bends[proximal + 1 : hinge] + bends[hinge + 1 : distal])
            and longer < _MAX_BONE_RATIO * shorter
            and shorter + longer > _MIN_LIMB_FRACTION * distances[-1]
        ):
            limb = _Limb(path, (joints[proximal], joints[hinge], joints[distal]), shorter + longer, distances[-1])
            # A collar that starts at the spine, as CMU's does, is as long as a forearm.
            is_beside_torso = bone_lengths[path[0]] + distances[proximal] > _MIN_TORSO_OFFSET * limb.length
            is_typical = longer < _MAX_TYPICAL_BONE_RATIO * shorter
            twist_joint_count = distal - proximal - 2
            candidates.append(((bends[hinge], is_beside_torso, is_typical, -twist_joint_count, shorter), limb))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _is_symmetric(first: _Limb, second: _Limb) -> bool:
    difference = max(abs(first.length - second.length), abs(first.path_length - second.path_length))
    has_same_depth = first.path.index(first.joints[1]) == second.path.index(second.joints[1])
    return has_same_depth and difference < _SYMMETRY_TOLERANCE * first.length


def _measure_forward_evidence(legs: _LimbPair, positions: Array, left_axes: Array) -> float:
    """Return a positive value if, with (S, 3) `left_axes`, the knees bend backward and the toes point forward."""
    evidence = 0.0
    for leg in legs:
        hip, knee, ankle = (positions[:, joint] for joint in leg.joints)
        shin = normalize_vectors(ankle - knee)
        foot = normalize_vectors(positions[:, leg.path[-1]] - ankle)  # Zero if the ankle is the last joint.
        flexion_axes = np.cross(normalize_vectors(knee - hip), shin) + np.cross(foot, shin)
        evidence += (flexion_axes * left_axes).sum(1).mean() / len(legs)
    return evidence


def _measure_bone_lengths(parents: list[int], positions: Array) -> Array:
    """Return each joint's (J,) median distance from its parent, which is zero for a root."""
    starts = [joint if parent < 0 else parent for joint, parent in enumerate(parents)]
    return np.median(np.linalg.norm(positions - positions[:, starts], axis=2), axis=0)


def _find_longest_paths(parents: list[int], bone_lengths: Array) -> list[list[int]]:
    """Return, for each joint, the longest chain that starts at it."""
    paths = [[joint] for joint in range(len(parents))]
    path_lengths = np.zeros(len(parents))
    for joint, parent in reversed(list(enumerate(parents))):
        length = path_lengths[joint] + bone_lengths[joint]
        if parent >= 0 and length >= path_lengths[parent]:
            paths[parent] = [parent, *paths[joint]]
            path_lengths[parent] = length
    return paths
