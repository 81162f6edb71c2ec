"""Parse SMPL, SMPL+H and SMPL-X parameters as stored by AMASS, AIST++, SLAHMR, the smplx package and .smpl files."""

from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin.arrays import Array, check_shapes, check_values
from splatkin.body.mean_skeleton import RELAXED_ROTATIONS
from splatkin.body.skeleton import JOINT, JOINT_NAMES, Pose
from splatkin.errors import SplatkinError

# SMPL models position a body by a translation, not by its pelvis. The pelvis position at zero translation depends on
# shape coefficients that only those models can evaluate. These are typical values; fitting, or placing the motion on
# the ground, removes the remaining error.
SMPL_PELVIS_M = (0.0, -0.23, 0.025)
SMPLX_PELVIS_M = (0.0, -0.35, 0.01)

_BODY_JOINT_COUNT = JOINT["jaw"]
_SMPL_JOINT_COUNT = 24
_FIRST_FINGER_JOINT = JOINT["left_index1"]
_VALUES_PER_HAND = 45
_BODY_ARRAY_JOINT_COUNTS = (21, 23, 51, 54)  # The joints after the root: of the body, SMPL, SMPL+H and SMPL-X.
_ORTHONORMAL_TOLERANCE = 0.05  # Per element of R Rᵀ.
_AIST_FPS = 60.0

# Each tuple holds alternative keys for one quantity, in order of precedence.
_ROOT_KEYS = ("poses", "smpl_poses", "pose", "bodyPose", "root_orient", "global_orient")  # The root, or all joints.
_BODY_KEYS = ("pose_body", "body_pose")
_JAW_KEYS = ("pose_jaw", "jaw_pose", "headPose")
_PART_KEYS_BY_FIRST_JOINT = {
    1: _BODY_KEYS,
    JOINT["jaw"]: _JAW_KEYS,
    JOINT["left_eye"]: ("pose_eye", "leye_pose"),
    JOINT["right_eye"]: ("reye_pose",),
    JOINT["left_index1"]: ("pose_hand", "left_hand_pose", "leftHandPose"),
    JOINT["right_index1"]: ("right_hand_pose", "rightHandPose"),
}
_TRANSLATION_KEYS = ("trans", "transl", "bodyTranslation", "smpl_trans")
_AMASS_FPS_KEYS = ("mocap_frame_rate", "mocap_framerate")
_FPS_KEYS = (*_AMASS_FPS_KEYS, "frameRate", "fps", "frame_rate")
_ROTATION_KEYS = (*_ROOT_KEYS, *(key for keys in _PART_KEYS_BY_FIRST_JOINT.values() for key in keys))
SMPL_KEYS = ("thetas", "smpl_scaling", *_ROTATION_KEYS, *_TRANSLATION_KEYS, *_FPS_KEYS)


def parse_thetas(thetas: Array, transl: Array) -> Pose:
    """Convert SMPL's (F, 72) `thetas` and (F, 3) `transl`, as datasets store them, to poses."""
    check_shapes(thetas=(thetas, "F 72"), transl=(transl, "F 3"))
    body_rotations = _parse_vectors(thetas)[:, :_BODY_JOINT_COUNT]  # SMPL's two hand joints have no SMPL-X equivalent.
    rotations = torch.nn.functional.pad(body_rotations, (0, 0, 0, len(JOINT_NAMES) - _BODY_JOINT_COUNT))
    return Pose(rotations, _parse_vectors(transl)[:, 0] + torch.tensor(SMPL_PELVIS_M))


def select_person(path: Path, arrays: dict[str, Array], person: str | None) -> dict[str, Array]:
    """Return the `arrays` of `path` with rotation vectors in place of matrices, and with no person axis.

    `person` is a number from 1, which is required if there are several people.
    """
    arrays = {key: _convert_matrices(array) if key in _ROTATION_KEYS else array for key, array in arrays.items()}
    rotations = _get_first(arrays, (*_BODY_KEYS, *_ROOT_KEYS))
    if rotations is None:
        return arrays
    # A frame is either a flat vector, or one 3D vector per joint.
    leading_shape = rotations.shape[: -2 if rotations.shape[-1:] == (3,) else -1]
    has_person_axis = len(leading_shape) == 2 and rotations.shape[-1] not in (4, 6, 9)  # Not other rotation formats.
    person_count = min(leading_shape) if has_person_axis else 1  # The longer axis is taken for the frames.
    if person is None and person_count <= 1:
        person = "1"
    if person is None or person not in map(str, range(1, person_count + 1)):
        requested = "" if person is None else f", so there is no person {person!r}"
        raise SplatkinError(
            f"The number of people in {path} is {person_count}{requested}. "
            f"Select one from 1 to {person_count}, as in {path}#1."
        )
    if not has_person_axis:
        return arrays
    axis = leading_shape.index(person_count)
    return {
        key: array.take(int(person) - 1, axis) if array.shape[:2] == leading_shape else array
        for key, array in arrays.items()
    }


def parse_poses(arrays: dict[str, Array]) -> tuple[Pose, tuple[float, float, float]]:
    """Return the poses in `arrays`, and the offset that was added to their translations to give the pelvis.

    The rotation vectors may be in one array, or in one array per body part.
    """
    root_array = _get_first(arrays, _ROOT_KEYS)
    if root_array is None:
        raise ValueError(
            f"it has no entry with joint rotations ({', '.join(_ROOT_KEYS)}). "
            "Joint positions must first be converted to a .bvh file or to SMPL parameters"
        )
    root_vectors = _parse_vectors(root_array)
    frame_count, joint_count, _ = root_vectors.shape
    if joint_count not in (1, 22, 24, 52, 55) or (joint_count == 1 and _get_first(arrays, _BODY_KEYS) is None):
        raise ValueError(f"its poses must have 24 joints (SMPL), 52 (SMPL+H) or 55 (SMPL-X), got {joint_count}")
    rotations = RELAXED_ROTATIONS.repeat(frame_count, 1, 1)
    rotations[:, : min(joint_count, _BODY_JOINT_COUNT)] = root_vectors[:, :_BODY_JOINT_COUNT]
    if joint_count > _SMPL_JOINT_COUNT:  # In both SMPL+H and SMPL-X, the remaining joints are SMPL-X's last ones.
        rotations[:, _BODY_JOINT_COUNT - joint_count :] = root_vectors[:, _BODY_JOINT_COUNT:]

    for start, keys in _PART_KEYS_BY_FIRST_JOINT.items():
        part = _get_first(arrays, keys)
        # Hands with fewer values are PCA coefficients, whose basis is only in the model file.
        min_values_per_frame = _VALUES_PER_HAND if start >= _FIRST_FINGER_JOINT else 1
        if part is None or part.size < frame_count * min_values_per_frame:
            continue
        stop = _BODY_JOINT_COUNT if keys == _BODY_KEYS else len(JOINT_NAMES)
        vectors = _parse_vectors(part)
        if keys == _BODY_KEYS and vectors.shape[1] not in _BODY_ARRAY_JOINT_COUNTS:
            raise ValueError(f"its body pose must have 21 or 23 rotation vectors or matrices, got shape {part.shape}")
        vectors = vectors[:, : stop - start]
        check_shapes(**{keys[0]: (vectors, f"{frame_count} J 3")})
        rotations[:, start : start + vectors.shape[1]] = vectors

    translation_array = _get_first(arrays, _TRANSLATION_KEYS)
    scaling = arrays.get("smpl_scaling", np.ones(1)).item()
    if translation_array is None:
        translations = torch.zeros(frame_count, 1, 3)
    else:
        translations = _parse_vectors(translation_array / scaling)
    check_shapes(trans=(translations, f"{frame_count} 1 3"))
    is_smplx = joint_count == len(JOINT_NAMES) or _get_first(arrays, _JAW_KEYS) is not None
    rest_pelvis_m = SMPLX_PELVIS_M if is_smplx else SMPL_PELVIS_M
    return Pose(rotations, translations[:, 0] + torch.tensor(rest_pelvis_m)), rest_pelvis_m


def get_fps(arrays: dict[str, Array]) -> float | None:
    """Return the frame rate that `arrays` state, or AIST++'s for its layout, or None."""
    fps_array = _get_first(arrays, _FPS_KEYS)
    if fps_array is not None:
        return float(fps_array.item())
    return _AIST_FPS if "smpl_scaling" in arrays else None


def get_default_up_axis(arrays: dict[str, Array]) -> Array:
    """Return +z if `arrays` have AMASS's frame rate key, and +y otherwise."""
    is_amass = _get_first(arrays, _AMASS_FPS_KEYS) is not None
    return np.eye(3)[2 if is_amass else 1]


def _get_first(arrays: dict[str, Array], keys: tuple[str, ...]) -> Array | None:
    return next((arrays[key] for key in keys if key in arrays), None)


def _convert_matrices(array: Array) -> Array:
    """Convert (..., 3, 3) or (..., 9 N) rotation matrices to rotation vectors. Return any other `array` unchanged."""
    if not array.size or not array.ndim or (array.shape[-2:] != (3, 3) and array.shape[-1] % 9):
        return array
    matrices = array.reshape(-1, 3, 3)
    # The first matrix alone rules out almost every array of rotation vectors.
    if not (_are_rotation_matrices(matrices[:1]) and _are_rotation_matrices(matrices)):
        if array.ndim > 3 and array.shape[-2:] == (3, 3):
            raise ValueError(f"its array of shape {array.shape} has matrices that are not rotations")
        return array
    leading_shape = array.shape[:-2] if array.shape[-2:] == (3, 3) else array.shape[:-1]
    return Rotation.from_matrix(matrices).as_rotvec().reshape(*leading_shape, -1)


def _are_rotation_matrices(matrices: Array) -> bool:
    matrices = matrices.astype(np.float32)
    is_orthonormal = np.abs(matrices @ matrices.mT - np.eye(3)).max() < _ORTHONORMAL_TOLERANCE
    return bool(is_orthonormal and (np.linalg.det(matrices) > 0).all())


def _parse_vectors(array: Array) -> Tensor:
    """Reshape `array` to (F, N, 3). A 1D array is a single frame."""
    array = np.atleast_2d(array)
    if array.ndim > 3 or not array.size or array[0].size % 3:
        raise ValueError(f"its arrays must have one row of 3D vectors per frame, got shape {array.shape}")
    check_values(array)
    return torch.from_numpy(array.astype(np.float32).reshape(len(array), -1, 3))
