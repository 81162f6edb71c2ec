"""Read and validate the arrays of an SMPL-X, SMPL+H or SMPL model file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import check_shapes
from splatkin.body.skeleton import JOINT, JOINT_NAMES, PARENTS
from splatkin.errors import SplatkinError
from splatkin.io.pickles import read_pickle
from splatkin.io.read import read_npz

# At most this many components are kept.
SHAPE_COMPONENTS = 32
EXPRESSION_COMPONENTS = 50

_KEYS = ("v_template", "f", "shapedirs", "J_regressor", "weights", "kintree_table", "lmk_faces_idx", "lmk_bary_coords")
_BODY_JOINTS = JOINT_NAMES[: JOINT["jaw"]]
_FINGER_JOINTS = JOINT_NAMES[JOINT["left_index1"] :]
_JOINT_NAMES_BY_TYPE = {
    "smplx": JOINT_NAMES,
    "smplh": (*_BODY_JOINTS, *_FINGER_JOINTS),
    "smpl": (*_BODY_JOINTS, "left_hand", "right_hand"),
}
# Both are keyed by (vertex count, joint count).
_MODEL_TYPES = {(10475, 55): "smplx", (6890, 52): "smplh", (6890, 24): "smpl"}
_UNSUPPORTED_MODELS = {(778, 16): "MANO, a hand", (5023, 5): "FLAME, a head", (10475, 75): "SUPR"}
_STAR_POSE_CORRECTIVE_COUNT = 93  # STAR has SMPL's mesh and joints, so only this count identifies it.
_MAX_MAGNITUDE = 100  # Lengths in meters and weights are all far smaller.
_ROW_SUM_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class SmplFile:
    """The validated contents of a model file, with the file's K joints."""

    model_type: str  # smplx, smplh or smpl
    template: Tensor  # (V, 3)
    triangles: Tensor  # (T, 3)
    shape_basis: Tensor  # (V, 3, S)
    expression_basis: Tensor  # (V, 3, E)
    joint_regressor: Tensor  # (K, V)
    weights: Tensor  # (V, K)
    face_regressor: Tensor | None  # (51, V), for SMPL-X's face landmarks: the last 51 of iBUG's 68

    @property
    def joint_names(self) -> tuple[str, ...]:
        return _JOINT_NAMES_BY_TYPE[self.model_type]

    def compute_name(self) -> str:
        """Return the model type and a content hash that is independent of the file's format and float width."""
        digest = hashlib.sha256()
        for tensor in (self.template, self.triangles, self.shape_basis, self.expression_basis, self.weights):
            digest.update(tensor.numpy().tobytes())
        # Adding 0 converts -0, which sparse matrices do not store, to 0.
        digest.update((self.joint_regressor + 0).numpy().tobytes())
        return f"{self.model_type}-{digest.hexdigest()[:8]}"

    @staticmethod
    def read(path: Path) -> "SmplFile":
        """Read the .npz or pickle at `path`. Call it inside `wrap_read_errors`."""
        arrays = _read_entries(path, *_KEYS)
        template = _parse_floats("v_template", arrays["v_template"])
        weights = _parse_floats("weights", arrays["weights"])
        check_shapes(v_template=(template, "V 3"), weights=(weights, "V K"))
        vertex_count, joint_count = weights.shape
        model_type = _detect_model_type(path, vertex_count, joint_count)
        blend_shapes = np.asarray(arrays["shapedirs"])
        kinematic_tree = np.asarray(arrays["kintree_table"])
        triangles = _parse_indices("f", arrays["f"], vertex_count)
        joint_regressor = _parse_floats("J_regressor", arrays["J_regressor"])
        check_shapes(
            shapedirs=(blend_shapes, f"{vertex_count} 3 C"),
            kintree_table=(kinematic_tree, f"2 {joint_count}"),
            f=(triangles, "T 3"),
            J_regressor=(joint_regressor, f"{joint_count} {vertex_count}"),
        )
        # The root is skipped: its parent is -1 or, unsigned, 4294967295.
        _check_parents(kinematic_tree[0, 1:].tolist(), model_type)
        for key, rows in (("weights", weights), ("J_regressor", joint_regressor)):
            max_error = (rows.sum(1) - 1).abs().max()
            if max_error > _ROW_SUM_TOLERANCE:
                raise ValueError(
                    f"the rows of {key} do not add up to 1 (max error {max_error:.3g}, tolerance {_ROW_SUM_TOLERANCE})"
                )

        # shapedirs holds 300 shape components, or 10 in SMPL-X's first release, and then the expressions.
        shape_count = 10 if (model_type, blend_shapes.shape[2]) == ("smplx", 20) else 300
        shapes = _parse_floats("shapedirs", blend_shapes[:, :, : min(shape_count, SHAPE_COMPONENTS)])
        expressions = _parse_floats("shapedirs", blend_shapes[:, :, shape_count : shape_count + EXPRESSION_COMPONENTS])
        if not (len(triangles) and shapes.numel()):
            raise ValueError(
                f"f and shapedirs must not be empty, got shapes {tuple(triangles.shape)} and {blend_shapes.shape}"
            )
        face_regressor = _build_face_regressor(arrays, triangles, vertex_count) if "lmk_faces_idx" in arrays else None
        return SmplFile(model_type, template, triangles, shapes, expressions, joint_regressor, weights, face_regressor)


def _read_entries(path: Path, *keys: str) -> dict[str, Any]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return read_npz(path, *keys) if is_zip else read_pickle(path, *keys)


def _detect_model_type(path: Path, vertex_count: int, joint_count: int) -> str:
    """Return smplx, smplh or smpl, or raise an error that names the unsupported model at `path`."""
    model_type = _MODEL_TYPES.get((vertex_count, joint_count))
    if model_type is None:
        unknown_model = f"a model of {vertex_count} vertices and {joint_count} joints"
        description = _UNSUPPORTED_MODELS.get((vertex_count, joint_count), unknown_model)
    elif model_type == "smpl" and _is_star_model(path):
        description = "STAR"
    else:
        return model_type
    raise SplatkinError(
        f"{path} holds {description}, which is not supported. Give an SMPL-X, SMPL+H or SMPL model file."
    )


def _is_star_model(path: Path) -> bool:
    pose_correctives = _read_entries(path, "posedirs").get("posedirs", 0)
    return np.shape(pose_correctives)[2:] == (_STAR_POSE_CORRECTIVE_COUNT,)


def _check_parents(parents: list[Any], model_type: str) -> None:
    """Check the `parents` of all joints but the root against the kinematic tree of `model_type`."""
    names = _JOINT_NAMES_BY_TYPE[model_type]
    for name, parent in zip(names[1:], parents, strict=True):
        parent_name = JOINT_NAMES[PARENTS[JOINT[name]]] if name in JOINT else name.replace("hand", "wrist")
        expected = names.index(parent_name)
        if parent != expected:
            raise ValueError(f"kintree_table must give {name} the parent {expected}, as in {model_type}, got {parent}")


def _parse_floats(key: str, values: Any) -> Tensor:
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "fiu"
    if not (is_numeric and (np.abs(values) < _MAX_MAGNITUDE).all()):  # NaN fails the comparison too.
        raise ValueError(f"{key} holds something other than finite numbers of magnitude below {_MAX_MAGNITUDE}")
    return torch.from_numpy(np.array(values, np.float32, order="C"))


def _parse_indices(key: str, values: Any, stop: int) -> Tensor:
    is_integer = isinstance(values, np.ndarray) and values.dtype.kind in "iu"
    if not is_integer or ((values < 0) | (values >= stop)).any():
        raise ValueError(f"{key} holds something other than indices below {stop}")
    return torch.from_numpy(np.array(values, np.int64, order="C"))


def _build_face_regressor(arrays: dict[str, Any], triangles: Tensor, vertex_count: int) -> Tensor:
    """Convert the face landmarks' triangles and barycentric coordinates to a (51, V) regressor."""
    triangle_indices = _parse_indices("lmk_faces_idx", arrays["lmk_faces_idx"], len(triangles))
    barycentrics = _parse_floats("lmk_bary_coords", arrays["lmk_bary_coords"])
    check_shapes(lmk_faces_idx=(triangle_indices, "51"), lmk_bary_coords=(barycentrics, "51 3"))
    return torch.zeros(len(triangle_indices), vertex_count).scatter_add_(1, triangles[triangle_indices], barycentrics)
