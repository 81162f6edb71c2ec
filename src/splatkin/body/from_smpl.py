"""Convert a user's SMPL-X, SMPL+H or SMPL model to a `Body`.

Every joint and landmark is a regressor row: (V,) vertex weights that sum to 1, so it follows the body's shape. Joints
that a model lacks get an estimated position and no skin weights.
"""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from splatkin.body.landmarks import BODY_NAMES, FACE_VERTICES, HAND_FINGERS
from splatkin.body.model import Body, Region, SkinnedPoints, is_in_face_bounds
from splatkin.body.skeleton import JOINT, JOINT_NAMES, PARENTS, SIDES
from splatkin.body.smpl_file import SmplFile
from splatkin.io.read import wrap_read_errors
from splatkin.option_types import PathLike

# The vertex indices that the models' authors give for OpenPose's keypoints: (SMPL-X, SMPL and SMPL+H).
_KEYPOINT_VERTICES = {
    "nose": (9120, 332),
    "left_eye": (9448, 2800), "right_eye": (9929, 6260),
    "left_ear": (6, 583), "right_ear": (616, 4071),
    "left_heel": (8846, 3387), "right_heel": (8635, 6787),
    "left_big_toe": (5770, 3216), "right_big_toe": (8463, 6617),
    "left_thumb_tip": (5361, 2746), "right_thumb_tip": (8079, 6191),
    "left_index_tip": (4933, 2319), "right_index_tip": (7669, 5782),
    "left_middle_tip": (5058, 2445), "right_middle_tip": (7794, 5905),
    "left_ring_tip": (5169, 2556), "right_ring_tip": (7905, 6016),
    "left_pinky_tip": (5286, 2673), "right_pinky_tip": (8022, 6133),
}  # fmt: skip

# {MediaPipe face mesh index: (iBUG indices, anchor keypoint, offset)}. The landmark is the mean of the iBUG landmarks.
# In files without those, it is the vertex nearest to the anchor plus the offset: millimeters on the default body.
_FACE_LANDMARKS: dict[int, tuple[tuple[int, ...], str, tuple[int, int, int]]] = {
    70: ((17,), "right_eye", (-25, 11, -13)), 300: ((26,), "left_eye", (25, 11, -13)),
    105: ((19,), "right_eye", (-7, 16, 5)), 334: ((24,), "left_eye", (7, 16, 5)),
    107: ((21,), "right_eye", (14, 16, 10)), 336: ((22,), "left_eye", (-14, 16, 10)),
    33: ((36,), "right_eye", (-13, 0, -5)), 263: ((45,), "left_eye", (13, 0, -5)),
    159: ((37, 38), "right_eye", (-1, 4, 3)), 386: ((43, 44), "left_eye", (1, 4, 3)),
    133: ((39,), "right_eye", (12, -1, 0)), 362: ((42,), "left_eye", (-12, -1, 0)),
    145: ((40, 41), "right_eye", (-1, -6, 0)), 374: ((46, 47), "left_eye", (1, -6, 0)),
    168: ((27,), "nose", (0, 38, -19)), 197: ((28,), "nose", (0, 24, -15)),
    4: ((30,), "nose", (0, 0, 0)), 2: ((33,), "nose", (0, -11, -10)),
    98: ((31,), "nose", (-15, -8, -18)), 327: ((35,), "nose", (15, -8, -18)),
    61: ((48,), "nose", (-23, -30, -20)), 291: ((54,), "nose", (23, -30, -20)),
    0: ((51,), "nose", (0, -25, -8)), 17: ((57,), "nose", (0, -41, -12)),
    199: ((), "nose", (0, -66, -21)),
}  # fmt: skip
_FIRST_IBUG_INDEX = 17  # Lower indices are the face contour.

# Interpolation weights that position the joints that a model lacks.
_THUMB_JOINT_FRACTIONS = (0.33, 0.53, 0.8)  # From the wrist to the tip.
_FINGER_JOINT_FRACTIONS = (0.57, 0.73, 0.86)
_JAW_FRACTION = 0.1  # From the midpoint of the ears to the nose.
_EYE_LATERAL_FRACTION = 0.4  # From the midpoint of the ears to one ear, giving a point behind the eye.
_EYE_DEPTH_FRACTION = 0.15  # From the cornea to that point.

_REGION_ROOTS = {
    Region.HEAD: ("head",),
    Region.HANDS: ("left_wrist", "right_wrist"),
    Region.FEET: ("left_ankle", "right_ankle"),
}
_EYE_JOINTS = [JOINT["left_eye"], JOINT["right_eye"]]


def load_body(path: PathLike) -> Body:
    """Read an SMPL-X, SMPL+H or SMPL model file (.npz or .pkl), without running any code from it."""
    with wrap_read_errors(Path(path), "an SMPL-X or SMPL model (.npz or .pkl)"):
        model = SmplFile.read(Path(path))
        column = 0 if model.model_type == "smplx" else 1
        keypoint_vertices = {name: indices[column] for name, indices in _KEYPOINT_VERTICES.items()}
        _check_rest_pose({name: model.template[vertex] for name, vertex in keypoint_vertices.items()})

    # SMPL's two hand joints have no SMPL-X equivalent, so their skin weights go to the wrists.
    target_joints = [JOINT[name.replace("_hand", "_wrist")] for name in model.joint_names]
    weights = model.weights @ one_hot(torch.tensor(target_joints), len(JOINT)).float()
    keypoint_rows = {name: _select_vertex(model, vertex) for name, vertex in keypoint_vertices.items()}
    joint_rows = _estimate_missing_joints(model, keypoint_rows)
    joint_rows.update(zip(model.joint_names, model.joint_regressor, strict=True))
    ground_offset = model.template[:, 1].min() * torch.tensor([0, 1, 0])

    def compute_points(regressor: Tensor, skin_weights: Tensor) -> SkinnedPoints:
        template = regressor @ model.template - ground_offset
        return SkinnedPoints(template, torch.tensordot(regressor, model.shape_basis, 1), skin_weights)

    driving_joints = [JOINT[name] if name in model.joint_names else _find_body_ancestor(name) for name in JOINT_NAMES]
    joint_regressor = torch.stack([joint_rows[name] for name in JOINT_NAMES])
    joints = compute_points(joint_regressor, torch.eye(len(JOINT))[driving_joints])

    # Each point is a pair: (regressor row, skin weights).
    named_points = {name: (joint_rows[name], joints.weights[JOINT[name]]) for name in JOINT_NAMES}
    named_points |= {name: (row, row @ weights) for name, row in keypoint_rows.items()}
    landmarks = [named_points[name] for name in _list_landmark_names()]
    landmarks += [(row, row @ weights) for row in _build_face_rows(model, keypoint_rows, weights)]
    landmark_rows, landmark_weights = zip(*landmarks, strict=True)

    vertices = SkinnedPoints(model.template - ground_offset, model.shape_basis, weights)
    return Body(
        name=model.compute_name(),
        vertices=vertices,
        triangles=model.triangles,
        regions=_classify_triangles(vertices, model.triangles, joints.template),
        expression_basis=model.expression_basis,
        joint_template=joints.template,
        joint_shape_basis=joints.shape_basis,
        landmarks=compute_points(torch.stack(landmark_rows), torch.stack(landmark_weights)),
    )


def _check_rest_pose(keypoints: dict[str, Tensor]) -> None:
    """Reject converted copies of the models that have other axes, units or vertex orders."""
    nose_height = (keypoints["nose"] - keypoints["left_heel"])[1]
    arm_span = (keypoints["left_middle_tip"] - keypoints["right_middle_tip"])[0]
    nose_depth = (keypoints["nose"] - keypoints["left_ear"])[2]
    if not (1 < nose_height < 2.5 and 1 < arm_span < 2.5 and nose_depth > 0):
        raise ValueError(
            "v_template must be a person in a T pose, in meters, with y up and facing +z, got a nose height of "
            f"{nose_height:.3g}, an arm span of {arm_span:.3g} and a nose {nose_depth:.3g} in front of the ears"
        )


def _select_vertex(model: SmplFile, index: int | Tensor) -> Tensor:
    """Return the one-hot regressor row of the vertex at `index`."""
    return one_hot(torch.as_tensor(index), len(model.template)).float()


def _estimate_missing_joints(model: SmplFile, keypoint_rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return regressor rows for the jaw, eye and finger joints, for models that lack them."""
    ear_midpoint = (keypoint_rows["left_ear"] + keypoint_rows["right_ear"]) / 2
    rows = {"jaw": ear_midpoint.lerp(keypoint_rows["nose"], _JAW_FRACTION)}
    for side in SIDES:
        behind_eye = ear_midpoint.lerp(keypoint_rows[f"{side}_ear"], _EYE_LATERAL_FRACTION)
        rows[f"{side}_eye"] = keypoint_rows[f"{side}_eye"].lerp(behind_eye, _EYE_DEPTH_FRACTION)
        wrist = model.joint_regressor[JOINT[f"{side}_wrist"]]
        for finger in HAND_FINGERS:
            fractions = _THUMB_JOINT_FRACTIONS if finger == "thumb" else _FINGER_JOINT_FRACTIONS
            for segment, fraction in enumerate(fractions, 1):
                rows[f"{side}_{finger}{segment}"] = wrist.lerp(keypoint_rows[f"{side}_{finger}_tip"], fraction)
    return rows


def _find_body_ancestor(name: str) -> int:
    """Return the joint `name` or its nearest ancestor among the 22 body joints, which all the models have."""
    joint = JOINT[name]
    while joint >= JOINT["jaw"]:
        joint = PARENTS[joint]
    return joint


def _list_landmark_names() -> list[str]:
    """Return the joint or keypoint name of each body and hand landmark."""
    names = [f"{name}1" if name.endswith(HAND_FINGERS) else name for name in BODY_NAMES]
    for side in SIDES:
        names.append(f"{side}_wrist")
        names += [f"{side}_{finger}{suffix}" for finger in HAND_FINGERS for suffix in (1, 2, 3, "_tip")]
    return names


def _build_face_rows(model: SmplFile, keypoint_rows: dict[str, Tensor], weights: Tensor) -> list[Tensor]:
    """Return the regressor row of each face landmark."""
    is_eyeball = weights[:, _EYE_JOINTS].sum(1) > 0.5
    rows = []
    for face_mesh_index in FACE_VERTICES:
        ibug_indices, anchor, offset_mm = _FACE_LANDMARKS[face_mesh_index]
        if ibug_indices and model.face_regressor is not None:
            rows.append(model.face_regressor[torch.tensor(ibug_indices) - _FIRST_IBUG_INDEX].mean(0))
        else:
            anchor_position = keypoint_rows[anchor] @ model.template
            distances = (model.template - anchor_position - torch.tensor(offset_mm) / 1000).norm(dim=1)
            rows.append(_select_vertex(model, distances.masked_fill(is_eyeball, torch.inf).argmin()))
    return rows


def _classify_triangles(vertices: SkinnedPoints, triangles: Tensor, joints: Tensor) -> Tensor:
    """Return the (T,) `Region` of each triangle, from its skin weights and position."""
    weights = vertices.weights[triangles].mean(1)
    regions = torch.full((len(triangles),), Region.BODY, dtype=torch.uint8)
    for region, roots in _REGION_ROOTS.items():
        subtree = [JOINT[root] for root in roots]
        for joint, parent in enumerate(PARENTS):
            if parent in subtree:
                subtree.append(joint)
        regions[weights[:, subtree].sum(1) > 0.5] = region
    offsets_from_eyes = vertices.template[triangles].mean(1) - joints[_EYE_JOINTS].mean(0)
    regions[(regions == Region.HEAD) & is_in_face_bounds(offsets_from_eyes)] = Region.FACE
    is_eyeball = weights[:, _EYE_JOINTS].sum(1) > 0.9
    regions[is_eyeball & (offsets_from_eyes[:, 2] < 0)] = Region.INSIDE  # The backs of SMPL-X's eyeballs.
    return regions
