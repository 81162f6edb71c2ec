"""Convert Anny (NAVER; CC0 data from MakeHuman) to SMPL-X's parameterization.

Anny is z up, in an A pose, has 163 bones, and is nonlinear in its parameters. Its bones are merged into SMPL-X's
joints, a seeded random population of its bodies is reposed to a T pose, and their principal components become the
shape basis.
"""

import gzip
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anny
import anny.face_segmentation
import numpy as np
import roma
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from splatkin.body.landmarks import BODY_NAMES, FACE_VERTICES, HAND_FINGERS
from splatkin.body.model import Body, Region, SkinnedPoints, is_in_face_bounds
from splatkin.body.skeleton import JOINT, JOINT_NAMES, PARENTS, SIDES, Pose, Skeleton, get_part_name

SHAPE_COMPONENTS = 32
_POPULATION_SIZE = 600
_BATCH_SIZE = 50
_CHILD_STRIDE = 15  # One body in this many is a child's.
_SMPLX_FROM_ANNY = torch.tensor([[1, 0, 0], [0, 0, 1], [0, -1, 0]], dtype=torch.float64)

# The Anny bone whose head is each joint. The joint also takes the skin weights of that bone's descendants, down to the
# next joint.
_CENTER_BONES = {
    "pelvis": "root", "spine1": "spine03", "spine2": "spine02", "spine3": "spine01", "neck": "neck01",
    "head": "head", "jaw": "jaw",
}  # fmt: skip
_SIDE_BONES = {
    "hip": "upperleg01", "knee": "lowerleg01", "ankle": "foot", "foot": "toe3-1", "collar": "clavicle",
    "shoulder": "upperarm01", "elbow": "lowerarm01", "wrist": "wrist", "eye": "eye",
    **{
        f"{finger}{segment}": f"finger{number}-{segment}"
        for number, finger in enumerate(HAND_FINGERS, 1)
        for segment in (1, 2, 3)
    },
}  # fmt: skip
_BONES = _CENTER_BONES | {
    f"{side}_{joint}": f"{bone}.{side[0].upper()}" for side in SIDES for joint, bone in _SIDE_BONES.items()
}
# Joints that lie between the heads of two Anny bones: (start bone, end bone, interpolation weight).
_INTERPOLATED_JOINTS = {
    "pelvis": ("spine05", "spine04", 0.4),
    "spine2": ("spine02", "spine01", 0.25),
    "spine3": ("spine02", "spine01", 0.75),
    "head": ("neck03", "head", 0.3),
    "left_collar": ("clavicle.L", "shoulder01.L", 0.5),
    "right_collar": ("clavicle.R", "shoulder01.R", 0.5),
}

# Anny's root is on the spine; SMPL-X's is at the center of the torso.
_PELVIS_FORWARD_M = 0.02

# {joint: (descendant joint, direction to it)} for the left side in the T pose (x left, y up, z forward). The ears are
# directly above the hips, the shoulder girdle rises with the arm, the legs converge slightly with the shins leaning
# back, and the hand lies flat with the thumb forward.
_T_POSE_DIRECTIONS = {
    "spine1": ("head", (0, 1, 0.03)),
    "hip": ("knee", (0.0, -1, -0.02)),
    "knee": ("ankle", (-0.03, -1, -0.09)),
    "collar": ("shoulder", (1, -0.05, -0.08)),
    "shoulder": ("elbow", (1, -0.04, -0.08)),
    "elbow": ("wrist", (1, 0.02, 0)),
    **{
        f"{finger}{segment}": (f"{finger}{segment + 1}", (1, -0.08, splay))
        for finger, splay in {"index": 0.08, "middle": -0.05, "ring": -0.2, "pinky": -0.45}.items()
        for segment in (1, 2)
    },
}
# The left palm's axes in the T pose: from the wrist to the middle finger, and from the pinky to the index finger.
_T_POSE_PALM_AXES = ((1, -0.05, 0), (0.25, 0.15, 0.95))

# Anny's local changes that vary body proportions beyond its phenotypes. "?" expands to both sides, sampled together.
_LOCAL_CHANGES = (
    "measure-upperarm-length", "measure-lowerarm-length", "measure-upperarm-circ", "?-lowerarm-fat", "?-hand-scale",
    "measure-upperleg-height", "measure-lowerleg-height", "measure-thigh-circ", "measure-knee-circ",
    "measure-calf-circ", "measure-ankle-circ", "?-foot-scale", "buttocks-volume", "hip-scale-horiz", "hip-scale-depth",
    "stomach-pregnant", "torso-scale-horiz", "torso-scale-depth", "torso-scale-vert", "torso-vshape",
    "measure-shoulder-dist", "measure-waist-circ", "measure-neck-circ", "measure-neck-height", "head-scale-vert",
    "head-scale-horiz", "head-scale-depth",
)  # fmt: skip

_REGION_LABELS = {
    Region.HEAD: ["head", "eye_front.L", "eye_front.R"],
    Region.HANDS: ["hand.L", "hand.R"],
    Region.FEET: ["foot.L", "foot.R"],
    Region.INSIDE: ["mouth_cavity", "tongue", "eye_back.L", "eye_back.R", "eye_cavity.L", "eye_cavity.R"],
}


def convert_anny(name: str) -> Body:
    """Convert Anny to a `Body` with the given `name`."""
    model = load_anny()
    weights = _merge_skin_weights(model)
    vertices, joints = _sample_population(model)
    t_from_a = _compute_t_pose_transforms(joints.mean(0))

    # Invert the skinning from the T pose to the A pose, instead of skinning to the T pose. With the arms lowered again,
    # the shoulders are then exactly Anny's, and have not lost volume to linear blending twice.
    vertex_t_from_a = torch.einsum("vj,jab->vab", weights, t_from_a.inverse()).inverse()[:, :3, :3]
    t_joints = torch.zeros_like(joints)
    for joint, parent in enumerate(PARENTS[1:], 1):
        t_joints[:, joint] = t_joints[:, parent] + (joints[:, joint] - joints[:, parent]) @ t_from_a[parent, :3, :3].T
    translations = joints - torch.einsum("jba,njb->nja", t_from_a[:, :3, :3], t_joints)
    t_vertices = torch.einsum("vab,nvb->nva", vertex_t_from_a, vertices - weights @ translations)
    template, basis = _compute_principal_components(torch.cat([t_vertices, t_joints], 1))
    template[:, 1] -= template[:, 1].min()  # The mean body stands on y = 0.

    vertex_count = len(weights)
    points = SkinnedPoints(template, basis, torch.cat([weights, torch.eye(len(PARENTS))]))  # Vertices, then joints.
    landmark_regressor = _build_landmark_regressor(model, points)
    landmarks = SkinnedPoints(
        torch.tensordot(landmark_regressor, points.template, 1).float(),
        torch.tensordot(landmark_regressor, points.shape_basis, 1).float(),
        torch.tensordot(landmark_regressor, points.weights, 1).float(),
    )
    actions = torch.eye(len(model.facial_action_labels), dtype=torch.float64)
    expressions = _evaluate_rest_pose(model, facial_actions=actions)[0] - _evaluate_rest_pose(model)[0]
    return Body(
        name=name,
        vertices=SkinnedPoints(template[:vertex_count].float(), basis[:vertex_count].float(), weights.float()),
        triangles=model.faces,
        regions=_classify_triangles(model, template[:vertex_count], template[vertex_count:]),
        expression_basis=torch.einsum("vab,evb->vae", vertex_t_from_a, expressions).float(),
        joint_template=template[vertex_count:].float(),
        joint_shape_basis=basis[vertex_count:].float(),
        landmarks=landmarks,
    )


def load_anny() -> Any:
    """Construct the Anny model with the local changes and facial actions that the conversion uses."""
    local_changes = sorted({label for change in _LOCAL_CHANGES for label in _expand_local_change(change)})
    # Anny would cache over a gigabyte that is never needed again.
    with (
        patch("anny.models.model_data.get_anny_cache_path", lambda: None),
        patch("anny.models.full_model.load_blend_shape", _read_blend_shape),
    ):
        return anny.Anny(
            rig="makehuman",
            local_changes=local_changes,
            facial_actions="all",
            skinning_method="lbs",
            phenotype_blendshapes="original",
        )


def _expand_local_change(change: str) -> list[str]:
    """Return Anny's labels for the left and right sides of `change`; they are equal if it has no "?"."""
    return [f"{change.replace('?', side)}-incr" for side in "lr"]


def _read_blend_shape(filename: str, vertices_count: int, world_transformation: Any, dtype: torch.dtype) -> Tensor:
    """Replace Anny's reader, which takes a minute because it creates a tensor for each of several million lines."""
    offsets = torch.zeros(vertices_count, 3, dtype=dtype)
    lines = gzip.decompress(Path(filename).read_bytes()).decode().strip().splitlines()
    if lines:
        rows = torch.from_numpy(np.loadtxt(lines, ndmin=2))
        offsets[rows[:, 0].long()] = rows[:, 1:].to(dtype)
    return world_transformation.apply(offsets)


def _evaluate_rest_pose(model: Any, **parameters: Any) -> tuple[Tensor, Tensor]:
    """Return Anny's (N, V, 3) vertices and (N, 55, 3) SMPL-X joints for `parameters`, in the A pose with y up."""
    output = model(**parameters)
    bone_heads = dict(zip(model.bone_labels, output["rest_bone_heads"].unbind(1), strict=True))
    segments = (_INTERPOLATED_JOINTS.get(name, (_BONES[name], _BONES[name], 0)) for name in JOINT_NAMES)
    joints = torch.stack([bone_heads[start].lerp(bone_heads[end], weight) for start, end, weight in segments], 1)
    joints = joints @ _SMPLX_FROM_ANNY.T
    joints[:, JOINT["pelvis"], 2] += _PELVIS_FORWARD_M
    return output["rest_vertices"] @ _SMPLX_FROM_ANNY.T, joints


def _merge_skin_weights(model: Any) -> Tensor:
    """Return (V, 55) skin weights, by summing the weights of the Anny bones that map to each joint."""
    joint_by_bone = {bone: JOINT[joint] for joint, bone in _BONES.items()}
    bone_joints: list[int] = []
    for label, parent in zip(model.bone_labels, model.bone_parents, strict=True):
        bone = f"toe3-1{label[-2:]}" if label.startswith("toe") else label
        bone_joints.append(joint_by_bone[bone] if bone in joint_by_bone else bone_joints[parent])
    weights = torch.zeros(len(model.template_vertices), len(PARENTS), dtype=torch.float64)
    weights.scatter_add_(1, torch.tensor(bone_joints)[model.vertex_bone_indices], model.vertex_bone_weights)
    return normalize(weights, p=1, dim=1)


def _sample_population(model: Any) -> tuple[Tensor, Tensor]:
    """Return the (N, V, 3) vertices and (N, 55, 3) joints of random bodies in the A pose, from a fixed seed."""
    generator = torch.Generator().manual_seed(0)

    def sample_clamped_normal(mean: float, std: float, minimum: float = 0) -> Tensor:
        noise = torch.randn(_POPULATION_SIZE, generator=generator, dtype=torch.float64)
        return (mean + std * noise).clamp(minimum, 1)

    phenotypes = {
        "gender": sample_clamped_normal(0.5, 0.6),
        "age": sample_clamped_normal(0.72, 0.1),
        "height": sample_clamped_normal(0.42, 0.1),
        "muscle": sample_clamped_normal(0.5, 0.28),
        "weight": sample_clamped_normal(0.5, 0.28),
        "proportions": sample_clamped_normal(0.5, 0.28),
    }
    phenotypes["age"][::_CHILD_STRIDE] = sample_clamped_normal(0.35, 0.1)[::_CHILD_STRIDE]
    local_changes: dict[str, Tensor] = {}
    for change in _LOCAL_CHANGES:
        local_changes |= dict.fromkeys(_expand_local_change(change), sample_clamped_normal(0, 0.35, -1))
    batches = [
        _evaluate_rest_pose(
            model,
            phenotype_kwargs={label: values[batch] for label, values in phenotypes.items()},
            local_changes_kwargs={label: values[batch] for label, values in local_changes.items()},
        )
        for batch in torch.arange(_POPULATION_SIZE).split(_BATCH_SIZE)
    ]
    return torch.cat([vertices for vertices, _ in batches]), torch.cat([joints for _, joints in batches])


def _compute_t_pose_transforms(joints: Tensor) -> Tensor:
    """Return the (55, 4, 4) skinning transforms from the A pose, given its (55, 3) `joints`, to the T pose."""
    identity = torch.eye(3, dtype=torch.float64)
    rotations = [identity]
    for name, parent in zip(JOINT_NAMES[1:], PARENTS[1:], strict=True):
        part = get_part_name(name)
        prefix = name.removesuffix(part)
        mirror = joints.new_tensor([-1 if prefix == "right_" else 1, 1, 1])
        rotation = rotations[parent]
        if part in _T_POSE_DIRECTIONS:
            descendant, direction = _T_POSE_DIRECTIONS[part]
            current = normalize(rotation @ (joints[JOINT[prefix + descendant]] - joints[JOINT[name]]), dim=0)
            target = normalize(mirror * joints.new_tensor(direction), dim=0)
            swing = normalize(torch.linalg.cross(current, target), dim=0) * torch.acos(current @ target)
            rotation = roma.rotvec_to_rotmat(swing) @ rotation
        elif part == "wrist":
            along_palm = joints[JOINT[f"{prefix}middle1"]] - joints[JOINT[name]]
            across_palm = joints[JOINT[f"{prefix}index1"]] - joints[JOINT[f"{prefix}pinky1"]]
            palm_axes = normalize(torch.stack([along_palm, across_palm]), dim=1)
            rotation = roma.rigid_vectors_registration(palm_axes, mirror * joints.new_tensor(_T_POSE_PALM_AXES))
        elif part in ("ankle", "head"):
            rotation = identity  # The soles and the gaze stay horizontal.
        rotations.append(rotation)
    world_rotations = torch.stack(rotations)
    local_rotations = torch.cat([world_rotations[:1], world_rotations[list(PARENTS[1:])].mT @ world_rotations[1:]])
    return Skeleton(joints).compute_world_from_rest(Pose(roma.rotmat_to_rotvec(local_rotations), joints[0]))


def _compute_principal_components(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (P, 3) mean and the (P, 3, S) basis of (N, P, 3) `samples`, for coefficients of unit variance."""
    mean = samples.mean(0)
    centered = (samples - mean).flatten(1)
    eigenvectors = torch.linalg.eigh(centered @ centered.T).eigenvectors.flip(1)[:, :SHAPE_COMPONENTS]
    # An eigenvector's sign is arbitrary, and must not differ between machines.
    eigenvectors = eigenvectors * eigenvectors.gather(0, eigenvectors.abs().argmax(0, keepdim=True)).sign()
    return mean, (centered.T @ eigenvectors).unflatten(0, (-1, 3)) / len(samples) ** 0.5


def _build_landmark_regressor(model: Any, points: SkinnedPoints) -> Tensor:
    """Return (landmarks, V + 55) weights that give each landmark from `points`, the vertices followed by the joints."""
    point_count = len(points.template)
    vertex_count = len(model.template_vertices)
    coco_regressor = anny.KeypointsRegressor.coco(model)
    coco_weights = pad(coco_regressor.regression_weights, (0, point_count - vertex_count))
    coco_rows = dict(zip(coco_regressor.labels, coco_weights, strict=True))

    def select_point(index: int | Tensor) -> Tensor:
        return one_hot(torch.as_tensor(index), point_count).double()

    def select_joint(name: str) -> Tensor:
        return select_point(vertex_count + JOINT[name])

    def select_fingertip(distal_joint: int) -> Tensor:
        distances = (points.template - points.template[vertex_count + distal_joint]).norm(dim=1)
        return select_point((distances * (points.weights[:, distal_joint] > 0.5)).argmax())

    rows = [coco_rows[name] if name in coco_rows else select_joint(f"{name}1") for name in BODY_NAMES]
    for side in SIDES:
        rows.append(select_joint(f"{side}_wrist"))
        for finger in HAND_FINGERS:
            rows += [select_joint(f"{side}_{finger}{segment}") for segment in (1, 2, 3)]
            rows.append(select_fingertip(JOINT[f"{side}_{finger}3"]))
    rows += [select_point(vertex) for vertex in FACE_VERTICES.values()]
    return torch.stack(rows)


def _classify_triangles(model: Any, vertices: Tensor, joints: Tensor) -> Tensor:
    """Return the (T,) `Region` of each triangle, from Anny's segmentation."""
    regions = torch.full((len(model.faces),), Region.BODY, dtype=torch.uint8)
    for region, labels in _REGION_LABELS.items():
        regions[anny.face_segmentation.get_face_segmentation_mask(model, labels)] = region
    offsets_from_eye = vertices[model.faces].mean(1) - joints[JOINT["left_eye"]]
    regions[(regions == Region.HEAD) & is_in_face_bounds(offsets_from_eye)] = Region.FACE
    return regions
