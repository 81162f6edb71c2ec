"""Skeletons, poses and forward kinematics. At rest every joint's axes are the world's, as in SMPL-X."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin.arrays import check_shapes
from splatkin.compute.devices import get_device_constant, to_device

SIDES = ("left", "right")
FINGERS = ("index", "middle", "pinky", "ring", "thumb")

_PARENT_NAMES = {
    "pelvis": "",
    **{f"{side}_hip": "pelvis" for side in SIDES},
    "spine1": "pelvis",
    **{f"{side}_knee": f"{side}_hip" for side in SIDES},
    "spine2": "spine1",
    **{f"{side}_ankle": f"{side}_knee" for side in SIDES},
    "spine3": "spine2",
    **{f"{side}_foot": f"{side}_ankle" for side in SIDES},
    "neck": "spine3",
    **{f"{side}_collar": "spine3" for side in SIDES},
    "head": "neck",
    **{f"{side}_shoulder": f"{side}_collar" for side in SIDES},
    **{f"{side}_elbow": f"{side}_shoulder" for side in SIDES},
    **{f"{side}_wrist": f"{side}_elbow" for side in SIDES},
    "jaw": "head",
    **{f"{side}_eye": "head" for side in SIDES},
    **{
        f"{side}_{finger}{segment}": f"{side}_{finger}{segment - 1}" if segment > 1 else f"{side}_wrist"
        for side in SIDES
        for finger in FINGERS
        for segment in (1, 2, 3)
    },
}
JOINT_NAMES = tuple(_PARENT_NAMES)
"""SMPL-X's 55 joints, in its order."""
JOINT = {name: index for index, name in enumerate(JOINT_NAMES)}
PARENTS = tuple(JOINT.get(parent, -1) for parent in _PARENT_NAMES.values())

_CHUNK_FRAME_COUNT = 10_000  # Longer sequences are processed in chunks, to bound the memory of their matrices.
_IDENTITY = torch.eye(3)
# The flattened generators of so(3): a vector times this is its skew-symmetric cross product matrix.
_GENERATORS = torch.tensor([[0, 0, 0, 0, 0, -1, 0, 1, 0], [0, 0, 1, 0, 0, 0, -1, 0, 0], [0, -1, 0, 1, 0, 0, 0, 0, 0.0]])


def get_part_name(name: str) -> str:
    """Return the last word of a joint or landmark `name`: "knee" for "left_knee"."""
    return name.split("_")[-1]


@dataclass(frozen=True, eq=False)
class Pose:
    """One pose, or a batch of poses along leading axes."""

    rotations: Tensor  # (..., J, 3) rotation vectors in radians, relative to the parent; the root's to the world
    pelvis: Tensor  # (..., 3): the root joint's world position, in meters
    expression: Tensor | None = None  # (..., E) expression coefficients of one body model; None for a neutral face

    def __getitem__(self, index: int | slice | Tensor | list[int]) -> "Pose":
        expression = None if self.expression is None else self.expression[index]
        return Pose(self.rotations[index], self.pelvis[index], expression)

    @staticmethod
    def stack(poses: Sequence["Pose"]) -> "Pose":
        """Stack `poses` along a new first axis. If any has an expression, those without one get zeros."""
        rotations = torch.stack([pose.rotations for pose in poses])
        pelvis = torch.stack([pose.pelvis for pose in poses])
        first_expression = next((pose.expression for pose in poses if pose.expression is not None), None)
        if first_expression is None:
            return Pose(rotations, pelvis)
        expressions = [0 * first_expression if pose.expression is None else pose.expression for pose in poses]
        return Pose(rotations, pelvis, torch.stack(expressions))

    def scale(self, factors: Tensor) -> "Pose":
        """Multiply a pose delta by `factors`, which broadcast over the leading axes."""
        expression = None if self.expression is None else self.expression * factors[..., None]
        return Pose(self.rotations * factors[..., None, None], self.pelvis * factors[..., None], expression)


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A kinematic tree in its rest pose."""

    joints: Tensor  # (J, 3) rest positions, in meters
    parents: tuple[int, ...] = PARENTS  # -1 for joint 0, the root; parents come before their children

    def __post_init__(self) -> None:
        check_shapes(joints=(self.joints, f"{len(self.parents)} 3"))
        if self.parents[:1] != (-1,):
            raise ValueError(
                f"parents must form a tree whose root is joint 0, so start with -1, got {self.parents[:1]}"
            )
        for joint, parent in enumerate(self.parents[1:], 1):
            if not 0 <= parent < joint:
                raise ValueError(f"parents must form a tree with parents first, got parent {parent} for joint {joint}")

    def make_rest_pose(self) -> Pose:
        return Pose(torch.zeros_like(self.joints), self.joints[0].clone())

    def compute_world_from_rest(self, pose: Pose) -> Tensor:
        """Return the (..., J, 4, 4) skinning transforms of `pose`."""
        if pose.rotations.shape[-2:] != self.joints.shape:
            raise ValueError(f"rotations has shape {tuple(pose.rotations.shape)}, not (..., {len(self.parents)}, 3)")
        return forward_kinematics(rotvec_to_rotmat(pose.rotations), pose.pelvis, self.joints, self.parents)

    def posed_joints(self, pose: Pose) -> Tensor:
        """Return the (..., J, 3) world positions of the joints in `pose`."""
        if pose.pelvis.ndim == 2 and len(pose.pelvis) > _CHUNK_FRAME_COUNT:
            chunks = map(Pose, pose.rotations.split(_CHUNK_FRAME_COUNT), pose.pelvis.split(_CHUNK_FRAME_COUNT))
            return torch.cat([self.posed_joints(chunk) for chunk in chunks])
        transforms = self.compute_world_from_rest(pose)
        return (transforms[..., :3, :3] * self.joints[:, None]).sum(-1) + transforms[..., :3, 3]


def forward_kinematics(rotations: Tensor, pelvis: Tensor, joints: Tensor, parents: tuple[int, ...]) -> Tensor:
    """Return (..., J, 4, 4) skinning transforms for (..., J, 3, 3) local `rotations` and a (..., 3) `pelvis` position.

    `joints` are the (J, 3) rest positions, and may have leading axes too.
    """
    pivots = torch.cat([pelvis[..., None, :], joints[..., 1:, :].expand_as(rotations[..., 1:, 0, :])], -2)
    translations = pivots - (rotations * joints[..., None, :]).sum(-1)
    # Pad with the homogeneous row, and with a sentinel joint: the identity, parent of the root and of itself.
    padded = torch.nn.functional.pad(torch.cat([rotations, translations[..., None]], -1), (0, 0, 0, 1, 0, 1))
    padding_values, ancestor_tables = _build_pointer_jumping_tables(parents, padded.device)
    transforms = padded + padding_values
    for ancestors in ancestor_tables:
        transforms = transforms.index_select(-3, ancestors) @ transforms
    return transforms[..., :-1, :, :]


@cache
@torch.inference_mode(False)
def _build_pointer_jumping_tables(parents: tuple[int, ...], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """Return the (J + 1, 4, 4) values of the padding, and each joint's 1st, 2nd, 4th, ... ancestor.

    Each jump doubles the length of the chain that a joint has composed, so four matrix products cover eleven levels.
    """
    sentinel = len(parents)
    padding_values = torch.zeros(sentinel + 1, 4, 4)
    padding_values[:, 3, 3] = 1
    padding_values[sentinel] = torch.eye(4)
    ancestors = torch.tensor([sentinel, *parents[1:], sentinel])
    ancestor_tables = []
    while (ancestors < sentinel).any():
        ancestor_tables.append(ancestors)
        ancestors = ancestors[ancestors]
    return to_device((padding_values, ancestor_tables), device)


def apply_pose_delta(poses: Pose, deltas: Pose) -> Pose:
    """Rotate each joint of `poses` by `deltas` in the joint's local frame, and add the pelvis and expression deltas."""
    import roma  # It loads PyTorch's compiler, which would add over a second to every command.

    def compose_rotations(first: Tensor, second: Tensor) -> Tensor:
        if max(first.ndim, second.ndim) == 3 and max(len(first), len(second)) > _CHUNK_FRAME_COUNT:
            chunks = (vectors.split(_CHUNK_FRAME_COUNT) for vectors in torch.broadcast_tensors(first, second))
            return torch.cat(list(map(compose_rotations, *chunks)))
        return roma.rotmat_to_rotvec(rotvec_to_rotmat(first) @ rotvec_to_rotmat(second))

    expression = poses.expression
    if deltas.expression is not None:
        expression = deltas.expression if expression is None else expression + deltas.expression
    return Pose(compose_rotations(poses.rotations, deltas.rotations), poses.pelvis + deltas.pelvis, expression)


def compute_pose_delta(start: Pose, end: Pose) -> Pose:
    """Return the delta for which `apply_pose_delta(start, delta)` is `end`, with rotations along the shortest arc."""
    return apply_pose_delta(start.scale(torch.tensor(-1.0, device=start.pelvis.device)), end)


def transform_poses(poses: Pose, transform: Tensor) -> Pose:
    """Apply a rigid (4, 4) `transform` to the root of (F,) `poses` on the CPU."""
    root = Rotation.from_matrix(transform[:3, :3].numpy()) * Rotation.from_rotvec(poses.rotations[:, 0].numpy())
    rotations = torch.cat([torch.tensor(root.as_rotvec(), dtype=torch.float32)[:, None], poses.rotations[:, 1:]], 1)
    return Pose(rotations, poses.pelvis @ transform[:3, :3].T + transform[:3, 3], poses.expression)


def rotvec_to_rotmat(rotation_vectors: Tensor) -> Tensor:
    """Convert (..., 3) `rotation_vectors` to (..., 3, 3) matrices by Rodrigues' formula.

    This takes a third of the operations of roma's version, whose overhead would show in every training step.
    """
    half_angles = 0.5 * (rotation_vectors.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    generators = get_device_constant(_GENERATORS, half_angles.device, half_angles.dtype)
    identity = get_device_constant(_IDENTITY, half_angles.device, half_angles.dtype)
    skew = (rotation_vectors * (half_angles.sin() / half_angles) @ generators).unflatten(-1, (3, 3))
    return identity + half_angles.cos()[..., None] * skew + 0.5 * skew @ skew
