"""Read and write .avatar files: safetensors, with the layout that docs/formats.md describes."""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.arrays import Array, check_shapes, check_values
from splatkin.avatar.correctives import Correctives, Nodes
from splatkin.avatar.data import AvatarData
from splatkin.avatar.interpolation import Interpolation
from splatkin.avatar.retarget import Retarget
from splatkin.avatar.surface_sampling import MIN_EXPRESSION_OFFSET_M
from splatkin.body import Skeleton
from splatkin.compute.devices import map_tensors
from splatkin.errors import SplatkinError
from splatkin.io.read import check_unpacked_size, open_safetensors, wrap_read_errors
from splatkin.io.write import write_atomically
from splatkin.limits import MAX_FRAMES, MAX_MAGNITUDE, MAX_NODES, MAX_SPLAT_M, MAX_SPLATS, check_limit
from splatkin.motion import Motion
from splatkin.motion.model import check_skeleton
from splatkin.splat import Shading, SkinWeights, Splats

VERSION = 2  # Version 1 is the same without shading, correctives and expressions.

# Every tensor key of the format, except the motion's, with the dtype that a file must use for it. A required dtype
# bounds the tensor's values. None accepts any real dtype, and only `check_values` bounds the values.
# Released files and the web player depend on these keys: they do not follow the Python field names.
TENSOR_DTYPES: dict[str, str | None] = {
    "means": "int16",
    "quats_wxyz": "int16",
    "log_scales": "float16",
    "opacities": "uint8",
    "colors": "uint8",
    "joints": "uint8",
    "weights": "uint8",
    "rest_joints": None,
    "parents": "int16",
    "shape": None,
    "shading.normals": "int8",
    "shading.harmonics": "int8",  # Shading.sh_coefficients
    "shading.light": None,
    "nodes.positions": None,
    "nodes.normals": None,
    "nodes.disc_m2": None,  # Nodes.disk_area_m2
    "nodes.angles": None,  # Correctives.rotation_statistics
    "nodes.by_pose": "float16",  # Correctives.pose_basis
    "nodes.by_time": None,  # Correctives.time_basis
    "nodes.usual_occlusion": None,  # Correctives.mean_occlusion
    "nodes.occlusion_strength": None,
    "nodes.joints": "uint8",
    "nodes.weights": "uint8",
    "nodes.drivers": None,  # Correctives.driver_joints
    "nodes.followed": "int16",  # Correctives.to_splats.nodes
    "nodes.followed_weights": "uint8",  # Correctives.to_splats.weights
    "expressions.moving": None,
    "expressions.offsets": "int8",
    "expressions.steps_m": None,
    "retarget.rotations": None,
    "retarget.pelvis_m": None,
}
MOTION_PREFIX = "motion."  # Followed by the keys of `Motion.to_arrays`.
# The only metadata entry, a JSON object. safetensors writes several entries in an order that varies between runs.
METADATA_KEY = "splatkin_avatar"

_ROW_LIMITS = {
    "means": (MAX_SPLATS, "splats"),
    "nodes.positions": (MAX_NODES, "nodes"),
    "motion.poses": (MAX_FRAMES, "frames"),
}
_INT8_MAX = 127
_UINT8_MAX = 255
_INT16_MAX = 32767
_POSITION_STEP_M = 2.0**-13  # 0.12 mm
_MAX_POSITION_M = (_INT16_MAX + 1) * _POSITION_STEP_M  # 4 m
_MAX_JOINT_COUNT = _UINT8_MAX + 1
_MIN_SCALE_M = 1e-9  # Keeps the logarithm finite.


def save_avatar(avatar: AvatarData, path: Path) -> None:
    """Write `avatar`, whose tensors must be on the CPU, to `path` atomically."""
    arrays = encode_avatar(avatar)
    _check_arrays(arrays)
    header = {"version": VERSION, "body": avatar.body, "motion_body": avatar.motion.body}
    if avatar.retarget:
        header["retarget_source"] = avatar.retarget.source
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, {METADATA_KEY: json.dumps(header)}))


def load_avatar[T: AvatarData](path: Path, avatar_class: type[T]) -> T:
    """Read and validate the file at `path`, and return it as an instance of `avatar_class`."""
    with wrap_read_errors(path, "an avatar"):
        with open_safetensors(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[METADATA_KEY])
            if header["version"] > VERSION:
                raise SplatkinError(
                    f"{path} has format version {header['version']}, and this splatkin reads up to {VERSION}. "
                    "Upgrade splatkin."
                )
            keys = file.keys()
            for key in _ROW_LIMITS.keys() & keys:
                check_limit(file.get_slice(key).get_shape()[0], *_ROW_LIMITS[key])
            arrays = {key: file.get_tensor(key) for key in keys}
        _check_arrays(arrays)
        return _decode_avatar(arrays, header, avatar_class)


def encode_avatar(avatar: AvatarData) -> dict[str, Array]:
    """Return the quantized tensors of `avatar`, by file key."""
    _check_encodable(avatar)
    splats = avatar.splats
    arrays = {
        "means": _quantize(splats.means / _POSITION_STEP_M, np.int16),
        "quats_wxyz": _quantize(splats.unit_quats_wxyz * _INT16_MAX, np.int16),
        "log_scales": splats.scales.clamp_min(_MIN_SCALE_M).log().half().numpy(force=True),
        "opacities": _quantize(_UINT8_MAX * splats.opacities.clamp(0, 1), np.uint8),
        "colors": _quantize(_UINT8_MAX * splats.colors.clamp(0, 1), np.uint8),
        "joints": avatar.skin.joints.byte().numpy(),
        "weights": _quantize_weights(avatar.skin.weights),
        "rest_joints": avatar.skeleton.joints.numpy(force=True),
        "parents": np.array(avatar.skeleton.parents, np.int16),
        "shape": avatar.shape.numpy(force=True),
    }
    arrays |= {MOTION_PREFIX + key: array for key, array in avatar.motion.to_arrays().items()}
    if avatar.shading:
        arrays |= _encode_shading(avatar.shading)
    if avatar.correctives:
        arrays |= _encode_correctives(avatar.correctives)
    if avatar.expression_basis is not None:
        arrays |= _encode_expression_basis(avatar.expression_basis)
    if avatar.retarget:
        arrays["retarget.rotations"] = avatar.retarget.rotations.numpy()
        arrays["retarget.pelvis_m"] = avatar.retarget.pelvis_m.numpy()
    return {key: np.asarray(array, order="C") for key, array in arrays.items()}


def _decode_avatar[T: AvatarData](arrays: dict[str, Array], header: dict[str, str], avatar_class: type[T]) -> T:
    splats = Splats(
        _to_float(arrays["means"]) * _POSITION_STEP_M,
        _to_float(arrays["quats_wxyz"]) / _INT16_MAX,
        _to_float(arrays["log_scales"]).exp(),
        _to_float(arrays["opacities"]) / _UINT8_MAX,
        _to_float(arrays["colors"]) / _UINT8_MAX,
    )
    splat_count = len(splats.means)
    skeleton = Skeleton(_to_float(arrays["rest_joints"]), tuple(int(parent) for parent in arrays["parents"]))
    check_skeleton(skeleton)
    joint_count = len(skeleton.parents)
    skin = _decode_skin(arrays["joints"], arrays["weights"], joint_count)

    motion_arrays = {key.removeprefix(MOTION_PREFIX): arrays[key] for key in arrays if key.startswith(MOTION_PREFIX)}
    motion = Motion.from_arrays(motion_arrays | {"body": np.array(header["motion_body"])})
    retarget = _decode_retarget(arrays, header["retarget_source"]) if "retarget_source" in header else None
    shading = _decode_shading(arrays, splat_count) if "shading.normals" in arrays else None
    correctives = _decode_correctives(arrays, joint_count) if "nodes.positions" in arrays else None
    expression_basis = _decode_expression_basis(arrays, splat_count) if "expressions.offsets" in arrays else None
    if expression_basis is not None and motion.poses.expression is not None:
        check_shapes(expression_basis=(expression_basis, "S 3 E"), expression=(motion.poses.expression, "F E"))
    return avatar_class(
        splats=splats,
        skin=skin,
        skeleton=skeleton,
        body=str(header["body"]),
        shape=_to_float(arrays["shape"]),
        motion=motion,
        retarget=retarget,
        shading=shading,
        correctives=correctives,
        expression_basis=expression_basis,
    )


def _decode_skin(joints: Array, weights: Array, joint_count: int) -> SkinWeights:
    skin = SkinWeights(_to_float(joints).int(), _to_float(weights) / _UINT8_MAX)
    skin.check_joints(joint_count)
    return skin


def _decode_retarget(arrays: dict[str, Array], source: str) -> Retarget:
    return Retarget(source, _to_float(arrays["retarget.rotations"]), _to_float(arrays["retarget.pelvis_m"]))


def _encode_shading(shading: Shading) -> dict[str, Array]:
    return {
        "shading.normals": _quantize(_INT8_MAX * normalize(shading.normals, dim=1), np.int8),
        "shading.harmonics": _quantize(_INT8_MAX * shading.sh_coefficients.clamp(-1, 1), np.int8),
        "shading.light": shading.light.numpy(force=True),
    }


def _decode_shading(arrays: dict[str, Array], splat_count: int) -> Shading:
    return Shading(
        normals=_to_float(arrays["shading.normals"]) / _INT8_MAX,
        sh_coefficients=_to_float(arrays["shading.harmonics"]) / _INT8_MAX,
        light=_to_float(arrays["shading.light"]),
        gains=torch.ones(splat_count),
    )


def _encode_correctives(correctives: Correctives) -> dict[str, Array]:
    nodes = correctives.nodes
    return {
        "nodes.positions": nodes.positions.numpy(force=True),
        "nodes.normals": nodes.normals.numpy(force=True),
        "nodes.disc_m2": nodes.disk_area_m2.numpy(force=True),
        "nodes.angles": correctives.rotation_statistics.numpy(force=True),
        "nodes.by_pose": correctives.pose_basis.half().numpy(force=True),
        "nodes.by_time": correctives.time_basis.numpy(force=True),
        "nodes.usual_occlusion": correctives.mean_occlusion.numpy(force=True),
        "nodes.occlusion_strength": correctives.occlusion_strength.numpy(force=True),
        "nodes.joints": nodes.skin.joints.byte().numpy(),
        "nodes.weights": _quantize_weights(nodes.skin.weights),
        "nodes.drivers": correctives.driver_joints.byte().numpy(),
        "nodes.followed": correctives.to_splats.nodes.short().numpy(),
        "nodes.followed_weights": _quantize_weights(correctives.to_splats.weights),
    }


def _decode_correctives(arrays: dict[str, Array], joint_count: int) -> Correctives:
    nodes = Nodes(
        positions=_to_float(arrays["nodes.positions"]),
        normals=_to_float(arrays["nodes.normals"]),
        skin=_decode_skin(arrays["nodes.joints"], arrays["nodes.weights"], joint_count),
        disk_area_m2=_to_float(arrays["nodes.disc_m2"]),
    )
    to_splats = Interpolation.from_weights(
        _to_float(arrays["nodes.followed"]),
        _to_float(arrays["nodes.followed_weights"]) / _UINT8_MAX,
        len(nodes.skin.joints),
    )
    correctives = Correctives(
        nodes=nodes,
        to_splats=to_splats,
        driver_joints=_to_float(arrays["nodes.drivers"]).long(),
        rotation_statistics=_to_float(arrays["nodes.angles"]),
        pose_basis=_to_float(arrays["nodes.by_pose"]),
        time_basis=_to_float(arrays["nodes.by_time"]),
        mean_occlusion=_to_float(arrays["nodes.usual_occlusion"]),
        occlusion_strength=_to_float(arrays["nodes.occlusion_strength"]),
    )
    driver_joints = correctives.driver_joints
    invalid_joints = driver_joints[(driver_joints < 0) | (driver_joints >= joint_count)]
    if len(invalid_joints):
        raise ValueError(f"nodes.drivers must be joint indices below {joint_count}, got {int(invalid_joints[0])}")
    min_divisor = 1 / MAX_MAGNITUDE
    for name, divisor in (
        ("the standard deviations in nodes.angles", correctives.rotation_statistics[3].min()),
        ("nodes.disc_m2", nodes.disk_area_m2),
    ):
        if divisor < min_divisor:
            raise ValueError(f"{name} must be at least {min_divisor:g}, got {float(divisor):g}")
    return correctives


def _encode_expression_basis(basis: Tensor) -> dict[str, Array]:
    """Store `basis` (K, 3, E) sparsely, as a bit mask and the offsets of its set bits: most expressions are local."""
    is_moving = basis.abs().amax(1) > MIN_EXPRESSION_OFFSET_M
    steps_m = basis.abs().amax((0, 1)).clamp_min(MIN_EXPRESSION_OFFSET_M) / _INT8_MAX
    return {
        "expressions.moving": np.packbits(is_moving.numpy(), 1),
        "expressions.offsets": _quantize((basis / steps_m).mT[is_moving], np.int8),
        "expressions.steps_m": steps_m.numpy(force=True),
    }


def _decode_expression_basis(arrays: dict[str, Array], splat_count: int) -> Tensor:
    packed_mask = _to_float(arrays["expressions.moving"])
    offsets = _to_float(arrays["expressions.offsets"])
    steps_m = _to_float(arrays["expressions.steps_m"])
    bytes_per_row = math.ceil(steps_m.numel() / 8)
    check_shapes(moving=(packed_mask, f"S {bytes_per_row}"), offsets=(offsets, "P 3"), steps_m=(steps_m, "E"))
    check_unpacked_size([(len(packed_mask), 3, len(steps_m))])
    is_moving = torch.from_numpy(np.unpackbits(packed_mask.byte().numpy(), 1, len(steps_m))).bool()
    if len(is_moving) > splat_count:
        raise ValueError(f"expressions.moving must have at most {splat_count} rows (splats), got {len(is_moving)}")
    set_bit_count = int(is_moving.sum())
    if len(offsets) != set_bit_count:
        raise ValueError(
            f"expressions.offsets must have {set_bit_count} rows (set bits of expressions.moving), got {len(offsets)}"
        )
    dense_offsets = torch.zeros(*is_moving.shape, 3).masked_scatter(is_moving[:, :, None], offsets)
    return dense_offsets.mT.contiguous() * steps_m


def _check_encodable(avatar: AvatarData) -> None:
    map_tensors(avatar, _check_finite)
    coordinates_m = avatar.splats.means.abs()
    if (coordinates_m > _MAX_POSITION_M).any():
        raise ValueError(
            f"splat means must be within {_MAX_POSITION_M:g} m of the origin, got {coordinates_m.max().item():g} m"
        )
    joint_count = len(avatar.skeleton.parents)
    if joint_count > _MAX_JOINT_COUNT:
        raise ValueError(f"an avatar file holds at most {_MAX_JOINT_COUNT} joints, got {joint_count}")


def _check_finite(tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise ValueError(f"the avatar holds values that are not finite, in a tensor of shape {tuple(tensor.shape)}")
    return tensor


def _check_arrays(arrays: dict[str, Array]) -> None:
    """Check the dtypes and value ranges that posing and rendering rely on. The dataclasses check shapes and indices."""
    for key, array in arrays.items():
        if np.iscomplexobj(array):
            raise ValueError(f"{key} must be real, got {array.dtype}")
    check_values(*arrays.values())
    for key, array in arrays.items():
        expected_dtype = TENSOR_DTYPES.get(key)
        if expected_dtype and array.dtype != expected_dtype:
            raise ValueError(f"{key} has dtype {array.dtype}, not {expected_dtype}")
    weights = arrays["weights"]
    if not weights.size:
        raise ValueError(f"it has no splats: weights has shape {weights.shape}")
    unskinned_count = np.count_nonzero(~weights.any(-1))
    if unskinned_count:
        raise ValueError(f"every splat must have a nonzero skin weight, got {unskinned_count} rows of zeros in weights")
    max_log_scale = arrays["log_scales"].max()
    if max_log_scale > math.log(MAX_SPLAT_M):
        raise ValueError(f"it has splats that are over {MAX_SPLAT_M} m in size: log_scales reaches {max_log_scale:g}")


def _to_float(array: Array) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))


def _quantize_weights(weights: Tensor) -> Array:
    """Quantize rows that sum to 1 to uint8. Rounding the cumulative sum makes each row sum to exactly 255."""
    cumulative_weights = (_UINT8_MAX * weights.cumsum(1)).round()
    return _quantize(cumulative_weights.diff(dim=1, prepend=torch.zeros(len(weights), 1)), np.uint8)


def _quantize(values: Tensor, dtype: type[np.integer]) -> Array:
    """Round `values` and saturate them to the range of `dtype`."""
    limits = np.iinfo(dtype)
    return values.round().clamp(limits.min, limits.max).numpy(force=True).astype(dtype)
