"""Resolve motion names to files, and convert the motion formats that other programs write."""

import os
import re
from pathlib import Path

from splatkin.arrays import Array, check_values
from splatkin.errors import SplatkinError
from splatkin.motion.conventions import ExternalMotion
from splatkin.motion.parameter_files import PARAMETER_SUFFIXES
from splatkin.motion.rig_files import CLIP_SUFFIXES, RIG_SUFFIXES, read_rig_motion
from splatkin.motion.smpl_parameters import get_default_up_axis, get_fps, parse_poses, select_person
from splatkin.option_types import PathLike

BUILT_IN_DIRECTORY = Path(__file__).with_name("built_in")
BUILT_IN_MOTIONS = ("walk", "dance", "punch")

_MARKER_FORMAT_HINT = "They hold marker positions: solve a skeleton from them, and export it as .bvh."
_UNSUPPORTED_SUFFIX_HINTS = {
    ".gltf": "Export it as binary glTF (.glb).",
    ".fbx": "Import it into Blender and export it as .glb.",
    ".c3d": _MARKER_FORMAT_HINT,
    ".trc": _MARKER_FORMAT_HINT,
}
SUFFIXES = (*PARAMETER_SUFFIXES, *RIG_SUFFIXES, *_UNSUPPORTED_SUFFIX_HINTS)
"""The suffixes that identify a motion file, including the unsupported ones."""

_CLIP_SEPARATOR = re.compile(f"({'|'.join(map(re.escape, (*CLIP_SUFFIXES, *PARAMETER_SUFFIXES)))})#", re.IGNORECASE)


def resolve_motion_path(name: PathLike) -> tuple[Path, str | None]:
    """Return the file and the clip name, if any, for a built-in motion's `name`, a path, or file.glb#clip.

    Built-in names take precedence: a file or directory called walk must be given as ./walk.
    """
    if isinstance(name, str) and name in BUILT_IN_MOTIONS:
        return BUILT_IN_DIRECTORY / f"{name}.npz", None
    text = os.fspath(name)
    separator = None if os.path.exists(text) else _CLIP_SEPARATOR.search(text)
    if separator is None:
        return Path(text), None
    return Path(text[: separator.end(1)]), text[separator.end() :]


def check_motion_suffix(path: Path) -> None:
    """Reject a `path` in a known but unsupported format, and say how to convert it."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIX_HINTS and suffix not in RIG_SUFFIXES:
        hint = _UNSUPPORTED_SUFFIX_HINTS[suffix]
        raise SplatkinError(f"Cannot read {path}: {suffix} files are not supported. {hint}")


def import_rig(path: Path, clip: str | None, joint_map_path: Path | None) -> ExternalMotion:
    """Read and retarget the animation `clip` of `path`, whose suffix is in `RIG_SUFFIXES`."""
    motion = read_rig_motion(path, clip, joint_map_path)
    is_up_specified = path.suffix.lower() != ".bvh"
    return ExternalMotion(motion.poses, motion.fps, motion.default_up, is_up_specified, is_scale_specified=True)


def import_smpl_parameters(path: Path, arrays: dict[str, Array], person: str | None) -> ExternalMotion:
    """Convert the `arrays` that were read from `path`. `person` is the number after # in its name, if any."""
    arrays = select_person(path, arrays, person)
    poses, rest_pelvis_m = parse_poses(arrays)
    check_values(poses.rotations, poses.pelvis)
    is_scale_specified = "smpl_scaling" in arrays
    return ExternalMotion(poses, get_fps(arrays), get_default_up_axis(arrays), False, is_scale_specified, rest_pelvis_m)
