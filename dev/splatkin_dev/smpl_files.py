"""Generate model files in the layouts of SMPL-X, SMPL+H and SMPL, whose real files may not be redistributed.

The default body's mesh is decimated to their vertex counts, and reordered so that the keypoint vertices have the
indices that the `smplx` package lists. This test oracle shares no code with the readers.
"""

import io
import pickle
import struct
from functools import cache
from pathlib import Path

import numpy as np
import scipy.sparse
from smplx.vertex_ids import vertex_ids

from splatkin.body import JOINT, JOINT_NAMES, PARENTS, Region, landmarks, load_default_body

# The MediaPipe face mesh index used for each of SMPL-X's 51 face landmarks: brows, nose, eyes, mouth, and inner lips.
_FACE_MESH_INDICES = (
    70, 70, 105, 107, 107, 336, 336, 334, 300, 300, 168, 197, 197, 4, 98, 98, 2, 327, 327,
    33, 159, 159, 133, 145, 145, 362, 386, 386, 263, 374, 374,
    61, 61, 0, 0, 0, 291, 291, 291, 17, 17, 17, 61, 61, 0, 0, 0, 291, 17, 17, 17,
)  # fmt: skip
_NOSE_TIP_INDEX = 4  # In MediaPipe's face mesh.
_ORIGIN_M = np.array([0, 1.25, 0])  # The real models have their origin in the chest.
_CORNEA_OFFSET_M = np.array([0, 0, 0.005])  # From the eye landmark, which is inside the eye.
_REGRESSOR_NEIGHBOR_COUNT = 200
_REGRESSOR_SHAPE_COUNT = 10


def write_model(path, model_type="smplx", component_count=None, protocol=2, **overrides):
    """Write an .npz file or, for any other suffix, a Python 2 pickle with chumpy and SciPy objects. Return `path`.

    `overrides` replace entries of the file; None omits the entry.
    """
    arrays = build_model_arrays(model_type, component_count) | overrides
    arrays = {key: value for key, value in arrays.items() if value is not None}
    if Path(path).suffix == ".npz":
        np.savez(path, **arrays)
    else:
        wrappers = {"shapedirs": make_chumpy_array, "J_regressor": scipy.sparse.csc_matrix}
        entries = {key: wrappers[key](value) if key in wrappers else value for key, value in arrays.items()}
        Path(path).write_bytes(encode_python2_pickle(entries, protocol))
    return path


def build_model_arrays(model_type="smplx", component_count=None):
    """Return the entries of a model file of `model_type` smplx, smplh or smpl.

    `component_count` is 20 (the default) or 400 for smplx, and from 10 (the default) to 300 for the others.
    """
    arrays = dict(_build_model(model_type))
    shapes = arrays.pop("shapes")
    expressions = arrays.pop("expressions")
    component_count = component_count or (20 if model_type == "smplx" else 10)
    shape_count = {20: 10, 400: 300}[component_count] if model_type == "smplx" else component_count
    arrays["shapedirs"] = np.zeros((len(shapes), 3, component_count))
    for target, source in zip(np.split(arrays["shapedirs"], [shape_count], 2), (shapes, expressions), strict=True):
        target[:, :, : source.shape[2]] = source[:, :, : target.shape[2]]
    corrective_count = 9 * (len(arrays["J_regressor"]) - 1)
    arrays["posedirs"] = np.zeros((len(shapes), 3, corrective_count), np.float16)  # float16 keeps the files small.
    return arrays


@cache
def _build_model(model_type):
    body = load_default_body()
    is_smplx = model_type == "smplx"
    keypoint_vertices = _find_keypoint_vertices(body, vertex_ids["smplx" if is_smplx else "smplh"])
    is_eyeball_vertex = body.vertices.weights[:, [JOINT["left_eye"], JOINT["right_eye"]]].sum(1) > 0.9
    is_eyeball_triangle = is_eyeball_vertex[body.triangles].all(1)
    triangles = body.triangles[(body.regions != Region.INSIDE) | (is_eyeball_triangle & is_smplx)].numpy()
    locked_vertices = {*keypoint_vertices.values(), *(landmarks.FACE_VERTICES.values() if is_smplx else ())}
    vertex_count = 10475 if is_smplx else 6890
    remaining_vertices, triangles = _decimate(body.vertices.template.numpy(), triangles, vertex_count, locked_vertices)

    vertex_order = [vertex for vertex in remaining_vertices if vertex not in keypoint_vertices.values()]
    for index in sorted(keypoint_vertices):
        vertex_order.insert(index, keypoint_vertices[index])
    new_indices = np.zeros(len(body.vertices.template), np.uint32)
    new_indices[vertex_order] = np.arange(len(vertex_order))

    template = body.vertices.template[vertex_order].double().numpy()
    shapes = body.vertices.shape_basis[vertex_order].double().numpy()
    expressions = body.expression_basis[vertex_order].double().numpy()
    joints, parents, weights = _select_joints(model_type, body.vertices.weights[vertex_order].double().numpy())
    arrays = {
        "v_template": template - _ORIGIN_M,
        "f": new_indices[triangles],
        "shapes": shapes,
        "expressions": expressions,
        "weights": weights,
        "J_regressor": _fit_joint_regressor(body, template, shapes, expressions)[joints],
        "kintree_table": np.array([parents, range(len(parents))]).astype(np.uint32),
        "bs_style": "lbs",
    }
    if is_smplx:
        face_vertices = [landmarks.FACE_VERTICES[index] for index in _FACE_MESH_INDICES]
        corners = np.array([np.argwhere(triangles == vertex)[0] for vertex in face_vertices])  # (triangle, corner)
        arrays["lmk_faces_idx"] = corners[:, 0]
        arrays["lmk_bary_coords"] = np.eye(3)[corners[:, 1]]
        arrays["joint2num"] = np.array(JOINT, object)
    if model_type != "smpl":
        arrays |= {f"hands_components{side}": np.eye(45) for side in "lr"}
        arrays |= {f"hands_mean{side}": np.zeros(45) for side in "lr"}
    return arrays


def _find_keypoint_vertices(body, required_indices):
    """Map each keypoint's index in `required_indices`, a table of the `smplx` package, to its vertex of `body`."""
    body_landmarks = dict(zip(landmarks.BODY_NAMES, body.landmarks.template.numpy(), strict=False))
    positions = {"nose": body.vertices.template[landmarks.FACE_VERTICES[_NOSE_TIP_INDEX]].numpy()}
    for side, hand in (("left", landmarks.LEFT_HAND), ("right", landmarks.RIGHT_HAND)):
        fingertips = body.landmarks.template[hand][4::4].numpy()
        positions |= {side[0] + finger: tip for finger, tip in zip(landmarks.HAND_FINGERS, fingertips, strict=True)}
        positions[f"{side[0]}eye"] = body_landmarks[f"{side}_eye"] + _CORNEA_OFFSET_M
        positions[f"{side[0]}ear"] = body_landmarks[f"{side}_ear"]
        positions[f"{side[0].upper()}Heel"] = body_landmarks[f"{side}_heel"]
        positions[f"{side[0].upper()}BigToe"] = body_landmarks[f"{side}_big_toe"]
    outer_vertices = body.triangles[body.regions != Region.INSIDE].unique().numpy()
    outer_positions = body.vertices.template.numpy()[outer_vertices]
    return {
        required_indices[name]: int(outer_vertices[np.linalg.norm(outer_positions - position, axis=1).argmin()])
        for name, position in positions.items()
    }


def _decimate(points, triangles, vertex_count, locked_vertices):
    """Collapse the shortest edges until `vertex_count` vertices remain. Return their indices, and the triangles."""
    remaining = set(np.unique(triangles).tolist())
    while len(remaining) > vertex_count:
        edges = np.stack([triangles, np.roll(triangles, 1, 1)], 2).reshape(-1, 2)
        edges = edges[np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1).argsort(kind="stable")]
        remap = np.arange(len(points))
        modified = set()
        for source, target in edges[: len(edges) // 3].tolist():
            if (
                len(remaining) > vertex_count
                and source not in locked_vertices
                and modified.isdisjoint((source, target))
            ):
                remap[source] = target
                modified |= {source, target}
                remaining.remove(source)
        triangles = remap[triangles]
        triangles = triangles[(triangles != np.roll(triangles, 1, 1)).all(1)]
    return sorted(remaining), triangles


def _select_joints(model_type, weights):
    """Return the SMPL-X indices of the joints of `model_type`, their parents, and `weights` merged onto them."""
    hands = [JOINT["left_middle1"], JOINT["right_middle1"]]
    extra_joints = {"smplx": range(22, 55), "smplh": range(25, 55), "smpl": hands}[model_type]
    joints = [*range(JOINT["jaw"]), *extra_joints]
    # The weights of an omitted joint go to the head or to a hand.
    fallback_joints = [
        JOINT["head"] if joint < JOINT["left_index1"] else hands[name.startswith("right")]
        for joint, name in enumerate(JOINT_NAMES)
    ]
    columns = [joints.index(joint if joint in joints else fallback) for joint, fallback in enumerate(fallback_joints)]
    parents = [-1, *(joints.index(PARENTS[joint]) for joint in joints[1:])]
    return joints, parents, weights @ np.eye(len(joints))[columns]


def _fit_joint_regressor(body, template, shapes, expressions):
    """Fit (55, V) weights that reproduce the joints under the main `shapes`, from vertices that no expression moves."""
    static_vertices = np.flatnonzero(np.abs(expressions).max((1, 2)) < 1e-6)
    regressor = np.zeros((len(JOINT_NAMES), len(template)))
    for row, joint, basis in zip(regressor, body.joint_template.numpy(), body.joint_shape_basis.numpy(), strict=True):
        distances = np.linalg.norm(template[static_vertices] - joint, axis=1)
        neighbors = static_vertices[distances.argsort()[:_REGRESSOR_NEIGHBOR_COUNT]]
        neighbor_shapes = shapes[neighbors, :, :_REGRESSOR_SHAPE_COUNT].reshape(len(neighbors), -1)
        features = np.column_stack([np.ones(len(neighbors)), template[neighbors] - joint, neighbor_shapes])
        targets = np.r_[1, 0, 0, 0, basis[:, :_REGRESSOR_SHAPE_COUNT].ravel()]
        row[neighbors] = np.linalg.lstsq(features.T, targets, rcond=1e-4)[0]
    return regressor


class PickledInstance:
    """Pickles as an instance of the class `name`, which need not be installed, with the given `state`."""

    def __init__(self, name, state):
        self.name = name
        self.state = state


def make_chumpy_array(array):
    return PickledInstance("chumpy.ch.Ch", {"x": array, "_dirty_vars": {"x"}, "_itr": None, "_depends_on_deps": {}})


def encode_python2_pickle(value, protocol=2):
    stream = io.BytesIO()
    _Python2Pickler(stream, protocol).dump(value)
    return stream.getvalue()


class _Python2Pickler(pickle._Pickler):
    """Writes both str and bytes as Python 2's str, and classes under their Python 2 module paths."""

    def save(self, value, save_persistent_id=True):
        if scipy.sparse.issparse(value):
            index_keys = ("row", "col") if value.format == "coo" else ("indices", "indptr")
            state = {"_shape": value.shape, "maxprint": 50}
            state |= {key: getattr(value, key) for key in ("data", *index_keys)}
            value = PickledInstance(f"scipy.sparse.{value.format}.{value.format}_matrix", state)
        if isinstance(value, PickledInstance):
            class_reference = b"c%s\n%s\n" % tuple(value.name.encode().rsplit(b".", 1))
            if self.proto == 2:
                self.write(class_reference + pickle.EMPTY_TUPLE + pickle.NEWOBJ)
            else:
                self.write(b"ccopy_reg\n_reconstructor\n(%sc__builtin__\nobject\nNtR" % class_reference)
            self.save(value.state)
            self.write(pickle.BUILD)
        elif isinstance(value, str | bytes):
            data = value.encode() if isinstance(value, str) else value
            self.write(b"T" + struct.pack("<i", len(data)) + data if self.bin else b"S%s\n" % repr(data)[1:].encode())
        elif value is np._core.multiarray._reconstruct:
            self.write(b"cnumpy.core.multiarray\n_reconstruct\n")
        else:
            super().save(value, save_persistent_id)
