"""Read BVH files with any skeleton, and write them with SMPL-X's."""

import io
import re
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from splatkin.arrays import Array
from splatkin.body.skeleton import JOINT_NAMES, Pose, Skeleton
from splatkin.io.write import write_atomically
from splatkin.limits import MAX_JOINT_FRAMES, MAX_MOTION_FRAMES, MAX_TEXT_BYTES, check_limit
from splatkin.motion.rig import Rig, check_rig_size, make_transforms

_CENTIMETERS_PER_METER = 100
_END_SITE_LENGTH_M = 0.03
_EULER_ORDER = "YZX"  # With y as the middle axis, the root would be in gimbal lock whenever the person faces sideways.
_MAX_HIERARCHY_CHARACTERS = 2**24
_MAX_LINE_CHARACTERS = 2**20
_MAX_VALUE_COUNT = 6 * MAX_JOINT_FRAMES
_CHUNK_FRAME_COUNT = 2_000
_MOTION_HEADER = re.compile(r"\bMOTION\s+Frames\s*:\s*(\d+)\s+Frame\s+Time\s*:\s*(\S+)", re.IGNORECASE)
# The groups are a joint's name, a keyword, its values, and a brace.
_HIERARCHY_TOKEN = re.compile(
    r"\b(?:ROOT|JOINT)[ \t]+([^{}\n]*)|\b(OFFSET|CHANNELS)((?:[ \t]+[^\s{}]+)+)|([{}])", re.IGNORECASE
)
_CHANNEL_NAME = re.compile("[xyz](position|rotation|scale)")


def read_bvh(path: Path) -> Rig:
    """Read the BVH file at `path`. Any joint may have position channels, which then replace its offset."""
    byte_count = path.stat().st_size
    check_limit(byte_count, MAX_TEXT_BYTES, "bytes")
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(min(byte_count, _MAX_HIERARCHY_CHARACTERS)) + file.readline(_MAX_LINE_CHARACTERS)
        header = _MOTION_HEADER.search(text)
        if header is None:
            raise ValueError("it has no MOTION section with Frames and Frame Time")
        names, parents, offsets, channels = _parse_hierarchy(text[: header.start()])
        column_starts = np.cumsum([0, *map(len, channels)])
        lines = chain(io.StringIO(text[header.end() :]), iter(partial(file.readline, _MAX_LINE_CHARACTERS), ""))
        rows = _parse_rows(lines, int(header[1]), int(column_starts[-1]))
    frame_time_s = float(header[2])
    if not frame_time_s > 0:
        raise ValueError(f"Frame Time must be positive, got {frame_time_s}")

    def get_local_transforms(joint: int) -> Array:
        rotations = np.eye(3)
        positions = np.tile(offsets[joint], (len(rows), 1))
        for channel, values in zip(channels[joint], rows.T[column_starts[joint] :], strict=False):
            axis = "xyz".index(channel[0])
            if channel.endswith("position"):
                positions[:, axis] = values
            elif channel.endswith("rotation"):
                axis_rotations = Rotation.from_rotvec(values[:, None] * np.eye(3)[axis], degrees=True)
                rotations = rotations @ axis_rotations.as_matrix()
        return make_transforms(rotations, positions)

    rest_positions = np.array(offsets)
    for joint, parent in enumerate(parents):
        rest_positions[joint] += rest_positions[parent] if parent >= 0 else 0
    return Rig(names, parents, make_transforms(np.eye(3), rest_positions), get_local_transforms, 1 / frame_time_s)


def _parse_rows(lines: Iterator[str], frame_count: int, column_count: int) -> Array:
    """Return the (F, `column_count`) values in the `lines` of the MOTION section, which states `frame_count`."""

    def check_size(row_count: int) -> None:
        check_rig_size(1, row_count)
        check_limit(row_count * column_count, _MAX_VALUE_COUNT, "frames times channels")

    check_size(frame_count)
    max_row_count = min(MAX_MOTION_FRAMES, _MAX_VALUE_COUNT // max(column_count, 1))
    with warnings.catch_warnings(action="ignore"):  # NumPy warns of empty input, which is rejected below.
        rows = np.loadtxt(islice(filter(str.strip, lines), max_row_count + 1), np.float32, ndmin=2)
    # Some exporters count one frame too many.
    if rows.shape[1] != column_count or len(rows) < max(frame_count - 1, 1):
        raise ValueError(
            f"MOTION must have {frame_count} rows of {column_count} values, got {len(rows)} rows of {rows.shape[1]}"
        )
    check_size(len(rows))
    if not np.isfinite(rows).all():
        raise ValueError("the values in MOTION must be finite, got NaN or infinity")
    return rows


def _parse_hierarchy(text: str) -> tuple[list[str], list[int], list[Array], list[list[str]]]:
    """Return the joints' names, parents, offsets and lowercase channel names from the HIERARCHY section `text`."""
    names: list[str] = []
    parents: list[int] = []
    offsets: list[Array] = []
    channels: list[list[str]] = []
    joint_stack = [-1]  # The joint of each open block; -1 at the top level and in an End Site.
    follows_joint_name = False
    for match in _HIERARCHY_TOKEN.finditer(text):
        name, keyword, values, brace = match.groups()
        joint = joint_stack[-1]
        if name is not None:
            names.append(name.strip())
            parents.append(joint)
            offsets.append(np.zeros(3))
            channels.append([])
            check_rig_size(len(names), 1)
        elif brace == "{":
            joint_stack.append(len(names) - 1 if follows_joint_name else -1)
        elif brace == "}":
            if len(joint_stack) == 1:
                raise ValueError(f"HIERARCHY has an unmatched closing brace at character {match.start()}")
            joint_stack.pop()
        elif joint >= 0 and keyword.upper() == "OFFSET":
            offsets[joint][:] = values.split()
        elif joint >= 0:
            channels[joint] = values.lower().split()[1:]
            for channel in channels[joint]:
                if not _CHANNEL_NAME.fullmatch(channel):
                    raise ValueError(f"the joint {names[joint]!r} has an unknown channel, {channel!r}")
        follows_joint_name = name is not None
    if len(joint_stack) > 1 or not names:
        raise ValueError(f"HIERARCHY is incomplete: it has {len(names)} joints and {len(joint_stack) - 1} open blocks")
    return names, parents, offsets, channels


def write_bvh(path: Path, skeleton: Skeleton, poses: Pose, fps: float) -> None:
    """Write (F,) `poses` to `path`, in centimeters and with the T pose of `skeleton` as the zero pose."""
    joints_cm = _CENTIMETERS_PER_METER * skeleton.joints.double().numpy()
    joint_order: list[int] = []  # Depth first, which is also the order of the columns.

    def format_joint(joint: int) -> Iterator[str]:
        joint_order.append(joint)
        is_root = joint == 0
        # Importers disagree on whether the root's position is added to its offset, so that offset is zero.
        offset = joints_cm[joint] - joints_cm[max(skeleton.parents[joint], 0)]
        children = [child for child, parent in enumerate(skeleton.parents) if parent == joint]
        channels = [f"{axis}position" for axis in "XYZ"] if is_root else []
        channels += [f"{axis}rotation" for axis in _EULER_ORDER]
        block = [f"OFFSET {_format_numbers(offset)}", f"CHANNELS {len(channels)} {' '.join(channels)}"]
        block += [line for child in children for line in format_joint(child)]
        if not children:
            bone_length = max(float(np.linalg.norm(offset)), 1e-9)
            end_offset = offset * _CENTIMETERS_PER_METER * _END_SITE_LENGTH_M / bone_length
            block += ["End Site", "{", f"\tOFFSET {_format_numbers(end_offset)}", "}"]
        yield f"{'ROOT' if is_root else 'JOINT'} {JOINT_NAMES[joint]}"
        yield from ("{", *(f"\t{line}" for line in block), "}")

    frame_count = len(poses.pelvis)
    lines = ["HIERARCHY", *format_joint(0), "MOTION", f"Frames: {frame_count}", f"Frame Time: {1 / fps:.8f}"]
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(f"{line}\n" for line in chain(lines, _format_rows(poses, joint_order)))


def _format_rows(poses: Pose, joint_order: list[int]) -> Iterator[str]:
    """Yield the MOTION section's line for each of `poses`."""
    angles = np.zeros((1, 3 * len(joint_order)))
    for start in range(0, len(poses.pelvis), _CHUNK_FRAME_COUNT):
        chunk = poses[start : start + _CHUNK_FRAME_COUNT]
        rotation_vectors = chunk.rotations[:, joint_order].reshape(-1, 3).double().numpy()
        with warnings.catch_warnings(
            action="ignore"
        ):  # SciPy warns of gimbal lock, where any equivalent angles will do.
            wrapped_angles = Rotation.from_rotvec(rotation_vectors).as_euler(_EULER_ORDER)
        # Unwrap, or importers that interpolate the angles would rotate a joint by 360 degrees between two frames.
        angles = np.unwrap(np.vstack([angles[-1], wrapped_angles.reshape(len(chunk.pelvis), -1)]), axis=0)[1:]
        pelvis_cm = _CENTIMETERS_PER_METER * chunk.pelvis.double().numpy()
        yield from map(_format_numbers, np.hstack([pelvis_cm, np.degrees(angles)]))


def _format_numbers(values: Array) -> str:
    return " ".join(f"{value:.4f}" for value in values.tolist())
