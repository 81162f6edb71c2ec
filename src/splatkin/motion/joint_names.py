"""Recognize a rig's limbs, fingers and head by name, in any of the common naming conventions.

A name is read as a prefix, a side, a word and a suffix, ignoring case and punctuation. Conventions disagree on the
meaning of words such as "shoulder", "leg" and "foot", so the hierarchy decides: a limb's hinge joint is found first,
and its other joints are the ancestors and descendants that have a suitable word.
"""

import re
from collections.abc import Collection

from splatkin.body.skeleton import SIDES
from splatkin.motion.hierarchy import ARM, LEG, get_chain, list_descendants

# The words for each of SMPL-X's limb joints, the least ambiguous first.
_PART_WORDS = {
    "hip": ("thigh", "upleg", "upperleg", "legupper", "femur", "hip", "leg"),
    "knee": ("shin", "calf", "lowerleg", "lowleg", "loleg", "leglower", "tibia", "knee", "leg"),
    "ankle": ("ankle", "foot"),
    "foot": ("toebase", "ball", "toes", "toe", "foot"),
    "collar": ("clavicle", "collar", "shoulder"),
    "shoulder": ("upperarm", "uparm", "uarm", "armupper", "shldr", "humerus", "arm", "shoulder"),
    "elbow": ("forearm", "lowerarm", "lowarm", "loarm", "farm", "armlower", "radius", "elbow"),
    "wrist": ("wrist", "hand"),
}
_FINGER_WORDS = {"thumb": "thumb", "index": "index", "middle": "mid", "ring": "ring", "pinky": "pink|little"}
_WORD = "|".join(sorted({word for words in _PART_WORDS.values() for word in words}))
_SIDE = "left|right|l|r"
_SUFFIX = r"(?:\d|bend|bind|bone|joint|jnt)*+"
_LIMB_NAME = re.compile(rf"(?P<before>{_SIDE})?(?P<word>{_WORD})(?P<suffix>{_SUFFIX})(?P<after>{_SIDE})?{_SUFFIX}$")
_HEAD_NAME = re.compile(rf"head{_SUFFIX}$")
_METACARPAL = "meta|carpal|inhand|palm"
_NAME_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[左右]")
_SIDE_TOKENS = {"left": {"left", "l", "左"}, "right": {"right", "r", "右"}}
_CONTROL_TOKENS = {"ik", "fk", "ctrl", "control", "mch", "org", "pole", "target"}


def match_limbs_by_name(names: list[str], parents: list[int]) -> dict[str, int]:
    """Map SMPL-X's joint names to joint indices, for each limb whose three main joints are recognized in `names`.

    Raise ValueError if a limb is there several times.
    """
    matches_by_side: dict[str, dict[int, re.Match[str]]] = {side: {} for side in SIDES}
    for joint, name in enumerate(names):
        match = _LIMB_NAME.search(_normalize_name(name))
        if match and (side := match["after"] or match["before"]):
            matches_by_side["left" if side.startswith("l") else "right"][joint] = match
    joints: dict[str, int] = {}
    for side, matches in matches_by_side.items():
        # A control rig repeats the names of the skeleton that it drives.
        skeleton_matches = {joint: matches[joint] for joint in matches if not _tokenize(names[joint]) & _CONTROL_TOKENS}
        for parts in (LEG, ARM):
            limbs = _find_limbs(skeleton_matches, parents, parts) or _find_limbs(matches, parents, parts)
            if len(limbs) > 1:
                hinge_names = ", ".join(repr(names[limb[parts[1]]]) for limb in limbs[:5])
                raise ValueError(f"it must have one skeleton, got {len(limbs)}: {side}_{parts[1]} is {hinge_names}")
            joints |= {f"{side}_{part}": joint for limb in limbs for part, joint in limb.items()}
    return joints


def match_fingers_by_name(names: list[str], parents: list[int], wrist: int) -> dict[str, list[int]]:
    """Return the chain of joints of each finger that is named among the descendants of `wrist`."""
    hand_names = {joint: _normalize_name(names[joint]) for joint in list_descendants(parents, wrist)}
    wrist_name = _normalize_name(names[wrist])
    fingers = {}
    for finger, word in _FINGER_WORDS.items():
        # A word that the wrist's name has too is part of a prefix.
        joints = {joint for joint, name in hand_names.items() if _has_more_matches(word, name, wrist_name)}
        if finger != "thumb":
            joints = {joint for joint in joints if not _has_more_matches(_METACARPAL, hand_names[joint], wrist_name)}
        chains = (
            [ancestor for ancestor in get_chain(parents, joint) if ancestor in joints] for joint in sorted(joints)
        )
        chain = max(chains, key=len, default=[])
        if len(chain) > 1:  # A single joint stands for the whole hand, and has no direction to calibrate.
            fingers[finger] = chain
    return fingers


def is_head_name(name: str) -> bool:
    return _HEAD_NAME.search(_normalize_name(name)) is not None


def parse_side(name: str) -> str | None:
    """Return the one of `SIDES` that `name` has as a separate word, if any."""
    sides = [side for side, tokens in _SIDE_TOKENS.items() if tokens & _tokenize(name)]
    return sides[0] if len(sides) == 1 else None


def _find_limbs(
    matches: dict[int, re.Match[str]], parents: list[int], parts: tuple[str, str, str]
) -> list[dict[str, int]]:
    """Return each distinct limb as {part: joint}, given `matches` of one side's names. `parts` is `LEG` or `ARM`."""
    proximal_part, hinge_part, distal_part = parts

    def list_candidates(part: str, joints: Collection[int]) -> list[int]:
        words = _PART_WORDS[part]
        # Of two joints with one word, such as LHipJoint and LeftHip, the one with a suffix of letters is a helper.
        ranks = {
            joint: (words.index(match["word"]), match["suffix"].isalpha(), joint)
            for joint in joints
            if (match := matches.get(joint)) and match["word"] in words
        }
        return sorted(ranks, key=ranks.__getitem__)

    # Some rigs parent a foot or a hand to the root. The hierarchy is ignored only if no limb is a chain.
    for requires_chain in (True, False):
        limbs: dict[int, dict[str, int]] = {}  # By proximal joint: a bone may be split into several of the same name.
        for hinge in list_candidates(hinge_part, matches):
            others = matches.keys() - {hinge}
            proximal = list_candidates(proximal_part, get_chain(parents, hinge)[:-1] if requires_chain else others)
            distal = list_candidates(distal_part, list_descendants(parents, hinge) if requires_chain else others)
            if not (proximal and distal):
                continue
            limb = {proximal_part: proximal[0], hinge_part: hinge, distal_part: distal[0]}
            if parts == LEG:
                extra_part = "foot"
                extra = list_candidates(extra_part, list_descendants(parents, distal[0]))
            else:
                extra_part = "collar"
                extra = list_candidates(extra_part, get_chain(parents, proximal[0])[:-1])
            if extra:
                limb[extra_part] = extra[0]
            limbs.setdefault(proximal[0], limb)
        if limbs:
            return list(limbs.values())
    return []


def _has_more_matches(pattern: str, name: str, other_name: str) -> bool:
    return len(re.findall(pattern, name)) > len(re.findall(pattern, other_name))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _tokenize(name: str) -> set[str]:
    """Return the lowercase words of `name` after its namespace, split at punctuation, digits and changes of case."""
    return {token.lower() for token in _NAME_TOKEN.findall(re.split("[:|]", name)[-1])}
