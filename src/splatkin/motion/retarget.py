"""Retarget a rig's animation to SMPL-X's joints.

Each SMPL-X joint's world rotation is that of the matching rig joint times a constant rotation offset. The offsets are
calibrated by aligning the mean skeleton with the rig in reference poses: the rig's rest pose if that is a standing
pose, and otherwise the frames in which the body is most extended.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from splatkin.arrays import Array
from splatkin.body.mean_skeleton import MEAN_SKELETON, RELAXED_ROTATIONS, measure_leg_length
from splatkin.body.skeleton import FINGERS, JOINT, JOINT_NAMES, PARENTS, SIDES, Pose
from splatkin.motion.arm_correction import correct_collars, distribute_twist
from splatkin.motion.hierarchy import ARM, LEG
from splatkin.motion.joint_matching import has_smplx_names, match_joints
from splatkin.motion.rig import Rig
from splatkin.motion.vectors import build_basis, normalize_vectors
from splatkin.progress import log_message

# Both are in the world frame, and keyed by SMPL-X joint name.
type _Positions = dict[str, Array]  # (F, 3); (3,) for the mean skeleton
type _Rotations = dict[str, Array]  # (F, 3, 3)

_X, _Y, _Z = np.eye(3)
_SMPLX_POSITIONS: _Positions = dict(zip(JOINT_NAMES, MEAN_SKELETON.joints.double().numpy(), strict=True))
# The joint at the end of each bone whose direction is aligned.
_BONE_ENDS = {"hip": "knee", "knee": "ankle", "shoulder": "elbow", "elbow": "wrist", "wrist": "middle1"}
_BONE_ENDS |= {f"{finger}{segment}": f"{finger}{segment + 1}" for finger in FINGERS for segment in (1, 2)}
_HIP_PARENTS = ("left_hip_parent", "right_hip_parent")  # Keys for the rig joints that carry the hips.
_CHUNK_FRAME_COUNT = 10_000

# Calibration.
_MAX_CALIBRATION_FRAMES = 20_000
_MAX_REFERENCE_FRAMES = 200
_FLAT_FOOT_QUANTILE = 0.4  # A foot is flat while its ankle's height is below this quantile.
_MIN_SWING_WEIGHT = 0.02  # The minimal swing's weight against the measured hinge axis, whose length is a mean sine.
_SPLAYED_LEG_SINE = 0.28
_AXIS_SNAP_TOLERANCE = 0.25  # Per element of a rotation matrix.

# A leading calibration frame is followed by a jump of more than this margin plus a multiple of the next displacements.
_CALIBRATION_JUMP_MARGIN_M = 0.25
_CALIBRATION_JUMP_RATIO = 3
_CALIBRATION_WINDOW_FRAMES = 6

# Bounds for a standing rest pose, on components of unit bone directions in the torso's frame.
_MAX_ASYMMETRY = 0.15
_MAX_LEG_UP = -0.8
_MIN_ARM_OUTWARD = -0.2
_MAX_ARM_UP = 0.5
_MIN_FOOT_FORWARD = 0.2


@dataclass(frozen=True, eq=False)
class _Tracks:
    """The world transforms of the matched joints, without scale and shear. Compact, since a clip may last for hours."""

    quats_xyzw: dict[str, Array]  # (F, 4) float32
    positions: dict[str, Array]  # (F, 3) float32

    def add_joint(self, name: str, transforms: Array) -> None:
        """Store the (F, 4, 4) `transforms` of the joint `name`."""
        if not np.isfinite(transforms).all():
            raise ValueError(f"the transforms of the joint that matches {name} are not finite")
        self.set_rotations(name, build_basis(transforms[:, :3, 0], transforms[:, :3, 1]))
        self.positions[name] = transforms[:, :3, 3].astype(np.float32)

    def set_rotations(self, name: str, matrices: Array) -> None:
        if not (np.abs(matrices[:, :, 2]).max(1) > 0).all():
            raise ValueError(f"the transforms of the joint that matches {name} are singular")
        self.quats_xyzw[name] = Rotation.from_matrix(matrices, assume_valid=True).as_quat().astype(np.float32)

    def get_frames(self, frames: slice) -> tuple[_Rotations, _Positions]:
        rotations = {name: Rotation.from_quat(quats[frames]).as_matrix() for name, quats in self.quats_xyzw.items()}
        return rotations, {name: values[frames].astype(float) for name, values in self.positions.items()}


def retarget_rig(rig: Rig, joint_map: dict[str, str] | None = None) -> tuple[Pose, Array, float]:
    """Return (poses, up, scale) for `rig`. `joint_map` overrides the rig's joint name for some SMPL-X joint names.

    The poses are in the rig's axes, at the mean skeleton's size. `up` is the rest pose's up direction, or +y if the rig
    has no standing rest pose. `scale` converts the rig's lengths to the mean skeleton's.
    """
    joints = match_joints(rig, joint_map or {})
    tracks, rest_tracks = _compute_tracks(rig, joints)
    _, first_positions = tracks.get_frames(slice(_CALIBRATION_WINDOW_FRAMES))
    scale = _compute_scale(first_positions)

    rest_rotations, rest_positions = rest_tracks.get_frames(slice(1))
    if _has_calibration_frame(first_positions, scale):
        if not _is_standing_pose(rest_positions):
            rest_rotations, rest_positions = tracks.get_frames(slice(1))
        for values in (*tracks.quats_xyzw.values(), *tracks.positions.values()):
            values[0] = values[1]
    has_standing_rest_pose = _is_standing_pose(rest_positions)
    if not has_standing_rest_pose:
        rest_rotations, rest_positions = tracks.get_frames(slice(1))
    _derive_pelvis_from_hips(tracks, rest_rotations, rest_positions)

    is_smplx = has_smplx_names(rig, joints)
    if has_standing_rest_pose:
        torso_rotations = _snap_to_axes(_compute_torso_rotations(rest_positions))
        up = torso_rotations[0, :, 1]
        if is_smplx:
            offsets = {name: rotation[0].T @ torso_rotations[0] for name, rotation in rest_rotations.items()}
        else:
            sole_normals = {side: _estimate_sole_normal(rest_positions, torso_rotations[0], side) for side in SIDES}
            offsets = _compute_offsets(rest_rotations, rest_positions, torso_rotations, sole_normals, hinge_axes={})
    else:
        log_message(
            "The motion file has no standing rest pose, so its most extended frames are taken as neutral. "
            "To keep a stoop or head rotation that lasts the whole clip, export it with a T pose as its first frame."
        )
        up = _Y
        stride = len(tracks.positions["pelvis"]) // _MAX_CALIBRATION_FRAMES + 1
        offsets = _estimate_offsets_from_motion(*tracks.get_frames(slice(None, None, stride)))

    poses = _apply_offsets(tracks, offsets, scale)
    del tracks  # Frees them before the arm corrections copy the poses.
    if not is_smplx:
        poses = Pose(distribute_twist(correct_collars(poses.rotations, has_standing_rest_pose)), poses.pelvis)
    return poses, up, scale


def _compute_tracks(rig: Rig, joints: dict[str, int]) -> tuple[_Tracks, _Tracks]:
    """Return the tracks of `joints` and of `_HIP_PARENTS`, in the animation and in the rest pose."""
    hip_parents = [rig.parents[joints[f"{side}_hip"]] for side in SIDES]
    if min(hip_parents) < 0:
        raise ValueError("each of its hips must have a parent joint, but one is a root")
    joints = joints | dict(zip(_HIP_PARENTS, hip_parents, strict=True))
    tracks = _Tracks({}, {})
    rest_tracks = _Tracks({}, {})
    for joint, transforms in rig.iterate_world_transforms(joints.values()):
        for name in [name for name in joints if joints[name] == joint]:
            tracks.add_joint(name, transforms)
            rest_tracks.add_joint(name, rig.rest_transforms[joint, None])
    return tracks, rest_tracks


def _derive_pelvis_from_hips(tracks: _Tracks, reference_rotations: _Rotations, reference_positions: _Positions) -> None:
    """Replace the pelvis's rotation in `tracks` and in one reference pose, and remove `_HIP_PARENTS` from both.

    The joint at which the legs branch may have any rotation if helper joints below it undo that. So the pelvis's
    lateral axis is the line between the hips, and its pitch about that line is that of the hips' parents.
    """
    reference_up = _compute_torso_rotations(reference_positions)[0, :, 1]
    ups = sum(
        Rotation.from_quat(tracks.quats_xyzw.pop(name)).apply(reference_up @ reference_rotations.pop(name)[0])
        for name in _HIP_PARENTS
    )
    for name in _HIP_PARENTS:
        del tracks.positions[name], reference_positions[name]
    reference_basis = build_basis(reference_positions["left_hip"] - reference_positions["right_hip"], reference_up)
    bases = build_basis(tracks.positions["left_hip"] - tracks.positions["right_hip"], np.asarray(ups))
    if reference_basis[:, :, 2].any() and bases[:, :, 2].any(1).all():  # In a stick figure, the hips may coincide.
        reference_rotations["pelvis"] = reference_basis
        tracks.set_rotations("pelvis", bases)


def _apply_offsets(tracks: _Tracks, offsets: dict[str, Array], scale: float) -> Pose:
    """Return the SMPL-X poses for `tracks`, given each joint's (3, 3) rotation offset."""
    frame_count = len(tracks.positions["pelvis"])
    poses = Pose(RELAXED_ROTATIONS.repeat(frame_count, 1, 1), torch.empty(frame_count, 3))
    pelvis_offset = _SMPLX_POSITIONS["pelvis"] - _compute_midpoint(_SMPLX_POSITIONS, "hip")
    for start in range(0, frame_count, _CHUNK_FRAME_COUNT):
        frames = slice(start, start + _CHUNK_FRAME_COUNT)
        rotations, positions = tracks.get_frames(frames)
        rotations = {name: rotation @ offsets[name] for name, rotation in rotations.items()}
        for name, rotation in rotations.items():
            if name != "pelvis":
                rotation = rotations[_find_matched_ancestor(name, rotations)].mT @ rotation
            poses.rotations[frames, JOINT[name]] = torch.from_numpy(Rotation.from_matrix(rotation).as_rotvec())
        pelvis = scale * _compute_midpoint(positions, "hip") + rotations["pelvis"] @ pelvis_offset
        poses.pelvis[frames] = torch.from_numpy(pelvis)
    return poses


def _compute_scale(positions: _Positions) -> float:
    """Return the mean skeleton's leg length divided by the rig's, in the first frame of `positions`."""
    joints = torch.tensor(np.array([positions.get(name, positions["pelvis"])[0] for name in JOINT_NAMES]))
    leg_length = measure_leg_length(joints)
    if not leg_length > 0:
        raise ValueError(f"its leg length must be positive, got {leg_length}")
    return measure_leg_length(MEAN_SKELETON.joints) / leg_length


def _estimate_offsets_from_motion(rotations: _Rotations, positions: _Positions) -> dict[str, Array]:
    """Calibrate on the most extended third of the frames.

    This is for rigs with an unusable rest pose: one with arbitrary axes per bone, or just a frame of the motion.
    """
    body_axes = _compute_midpoint(positions, "shoulder") - _compute_midpoint(positions, "ankle")
    extended_frames = np.argsort(-np.linalg.norm(body_axes, axis=1))[: len(body_axes) // 3 + 1]
    reference_frames = extended_frames[:: len(extended_frames) // _MAX_REFERENCE_FRAMES + 1]
    mean_axis = body_axes[reference_frames].mean(0)
    up = np.eye(3)[np.abs(mean_axis).argmax()] * np.sign(mean_axis)
    sole_normals: dict[str, Array] = {}
    hinge_axes: dict[str, Array] = {}
    for side in SIDES:
        heights = positions[f"{side}_ankle"][reference_frames] @ up
        sole_normals[side] = (heights <= np.quantile(heights, _FLAT_FOOT_QUANTILE))[:, None] * up
        for proximal, hinge, distal in (LEG, ARM):
            upper_directions = _compute_direction(positions, side, proximal, hinge)
            lower_directions = _compute_direction(positions, side, hinge, distal)
            world_axes = np.cross(upper_directions, lower_directions)
            for name in (f"{side}_{proximal}", f"{side}_{hinge}"):
                hinge_axes[name] = _average_in_local_frame(rotations[name], world_axes)
    reference_rotations = {name: values[reference_frames] for name, values in rotations.items()}
    reference_positions = {name: values[reference_frames] for name, values in positions.items()}
    torso_rotations = _compute_torso_rotations(reference_positions)
    return _compute_offsets(reference_rotations, reference_positions, torso_rotations, sole_normals, hinge_axes)


def _compute_offsets(
    rotations: _Rotations,
    positions: _Positions,
    torso_rotations: Array,
    sole_normals: dict[str, Array],
    hinge_axes: dict[str, Array],
) -> dict[str, Array]:
    """Return the (3, 3) rotation from each SMPL-X joint's frame to the rig joint's, for F reference poses.

    `torso_rotations` is (F, 3, 3). `sole_normals` has (F, 3) world directions for each side, zero in frames to ignore.
    `hinge_axes` has the knees' and elbows' (3,) axes in the rig joints' frames, where they are known.
    """
    offsets: dict[str, Array] = {}
    for name in sorted(rotations, key=JOINT.__getitem__):
        side, _, part = name.rpartition("_")
        rotation = rotations[name]
        if not side or part in ("hip", "collar"):
            parent_rotation = torso_rotations
        else:
            ancestor = _find_matched_ancestor(name, rotations)
            parent_rotation = rotations[ancestor] @ offsets[ancestor]

        if part in _BONE_ENDS and f"{side}_{_BONE_ENDS[part]}" in positions:
            offsets[name] = _compute_bone_offset(name, rotation, parent_rotation, positions, hinge_axes)
        elif part == "ankle":
            if f"{side}_foot" in positions:
                smplx_forward = _compute_direction(_SMPLX_POSITIONS, side, "ankle", "foot")
                rig_forward = _compute_direction(positions, side, "ankle", "foot")
            else:
                smplx_forward = _Z
                rig_forward = torso_rotations[:, :, 2]
            rig_basis = build_basis(
                _average_in_local_frame(rotation, sole_normals[side]), _average_in_local_frame(rotation, rig_forward)
            )
            offsets[name] = rig_basis @ build_basis(_Y, smplx_forward).T
        else:
            offsets[name] = Rotation.from_matrix(rotation.mT @ parent_rotation).mean().as_matrix()
    return offsets


def _compute_bone_offset(
    name: str, rotation: Array, parent_rotation: Array, positions: _Positions, hinge_axes: dict[str, Array]
) -> Array:
    """Return the offset that aligns the bone of the joint `name` exactly, and a lateral axis as closely as possible."""
    side, _, part = name.rpartition("_")
    smplx_direction = _compute_direction(_SMPLX_POSITIONS, side, part, _BONE_ENDS[part])
    rig_directions = _compute_direction(positions, side, part, _BONE_ENDS[part])
    if part == "wrist" and f"{side}_pinky1" in positions and f"{side}_index1" in positions:
        smplx_lateral = _compute_direction(_SMPLX_POSITIONS, side, "pinky1", "index1")
        rig_lateral = _average_in_local_frame(rotation, _compute_direction(positions, side, "pinky1", "index1"))
    else:
        # The direction leaves the twist undetermined. The hinge axis determines it if the hinge ever bends, and the
        # minimal swing from the parent does otherwise.
        swings = _compute_swings(parent_rotation @ smplx_direction, rig_directions)
        swing_offset = Rotation.from_matrix(rotation.mT @ swings @ parent_rotation).mean()
        smplx_lateral = _X if part in LEG else normalize_vectors(np.cross(smplx_direction, _Z))
        rig_lateral = _MIN_SWING_WEIGHT * swing_offset.apply(smplx_lateral) + hinge_axes.get(name, 0)
    rig_basis = build_basis(_average_in_local_frame(rotation, rig_directions), rig_lateral)
    return rig_basis @ build_basis(smplx_direction, smplx_lateral).T


def _has_calibration_frame(positions: _Positions, scale: float) -> bool:
    """Return whether the first frame is a T pose that was added for calibration, and is not part of the motion."""
    first_frames = [values[:_CALIBRATION_WINDOW_FRAMES] for values in positions.values()]
    displacements_m = scale * np.linalg.norm(np.diff(first_frames, axis=1), axis=2).max(0)
    return (
        len(displacements_m) > 1
        and displacements_m[0] > _CALIBRATION_JUMP_MARGIN_M + _CALIBRATION_JUMP_RATIO * displacements_m[1:].max()
        and _is_standing_pose(positions)
    )


def _is_standing_pose(positions: _Positions) -> bool:
    """Return whether the first frame is an authored rest pose. A frame of a recorded motion is rarely symmetric."""
    torso_rotation = _compute_torso_rotations(positions)[0]

    def compute_limb_directions(side: str) -> Array:
        """Return the (4, 3) directions of the thigh, shin, upper arm and forearm, in the torso's frame."""
        bones = (LEG[:2], LEG[1:], ARM[:2], ARM[1:])
        return np.array([_compute_direction(positions, side, start, end)[0] for start, end in bones]) @ torso_rotation

    left = compute_limb_directions("left")
    right = compute_limb_directions("right")
    is_symmetric = np.abs(left - right * (-1, 1, 1)).max() < _MAX_ASYMMETRY
    legs_point_down = left[:2, 1].max() < _MAX_LEG_UP
    arms_point_out_or_down = left[2, 0] > _MIN_ARM_OUTWARD and left[2, 1] < _MAX_ARM_UP
    feet_point_forward = all(
        _compute_direction(positions, side, "ankle", "foot")[0] @ torso_rotation[:, 2] > _MIN_FOOT_FORWARD
        for side in SIDES
        if f"{side}_foot" in positions
    )
    return is_symmetric and legs_point_down and arms_point_out_or_down and feet_point_forward


def _estimate_sole_normal(rest_positions: _Positions, torso_rotation: Array, side: str) -> Array:
    """Return the foot's (1, 3) up direction at rest.

    CMU's zero pose splays the legs by 20 degrees, including the feet. In other rigs the feet are flat.
    """
    x, y, _ = _compute_direction(rest_positions, side, "ankle", "hip")[0] @ torso_rotation
    return (torso_rotation @ ((x, y, 0) if abs(x) > _SPLAYED_LEG_SINE else _Y))[None]


def _compute_torso_rotations(positions: _Positions) -> Array:
    """Return the (F, 3, 3) rotations from the mean skeleton's torso to the rig's, using the hips and shoulders."""

    def build_torso_basis(joints: _Positions) -> Array:
        up = _compute_midpoint(joints, "shoulder") - _compute_midpoint(joints, "hip")
        left = sum(joints[f"left_{part}"] - joints[f"right_{part}"] for part in ("hip", "shoulder"))
        return build_basis(up, np.asarray(left))

    return build_torso_basis(positions) @ build_torso_basis(_SMPLX_POSITIONS).T


def _snap_to_axes(rotations: Array) -> Array:
    """Round nearly axis-aligned `rotations`.

    A rest pose is authored along its file's axes, although its shoulders may be slightly ahead of or behind its hips.
    """
    rounded = rotations.round()
    return rounded if np.abs(rotations - rounded).max() < _AXIS_SNAP_TOLERANCE else rotations


def _find_matched_ancestor(name: str, matched: _Rotations) -> str:
    """Return the nearest ancestor of the joint `name` that is a key of `matched`."""
    ancestor = PARENTS[JOINT[name]]
    while JOINT_NAMES[ancestor] not in matched:
        ancestor = PARENTS[ancestor]
    return JOINT_NAMES[ancestor]


def _compute_midpoint(positions: _Positions, part: str) -> Array:
    return (positions[f"left_{part}"] + positions[f"right_{part}"]) / 2


def _compute_direction(positions: _Positions, side: str, start: str, end: str) -> Array:
    """Return the unit vectors from the joint `start` to the joint `end`, both on `side`."""
    return normalize_vectors(positions[f"{side}_{end}"] - positions[f"{side}_{start}"])


def _average_in_local_frame(rotations: Array, vectors: Array) -> Array:
    """Return the mean of (F, 3) world `vectors`, each expressed in the frame of its (3, 3) rotation."""
    return (rotations * vectors[:, :, None]).sum(1).mean(0)


def _compute_swings(starts: Array, ends: Array) -> Array:
    """Return the (F, 3, 3) shortest-arc rotations from the unit vectors `starts` to `ends`."""
    scalar_parts = 1 + 1e-9 + (starts * ends).sum(1, keepdims=True)
    return Rotation.from_quat(np.hstack([np.cross(starts, ends), scalar_parts])).as_matrix()
