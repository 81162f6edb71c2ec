"""`Rig`, another program's animated skeleton."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from splatkin.arrays import Array
from splatkin.limits import MAX_JOINT_FRAMES, MAX_JOINTS, MAX_MOTION_FRAMES, check_limit
from splatkin.motion.hierarchy import get_chain
from splatkin.motion.joint_structure import match_collars_and_feet, match_limbs_by_structure


@dataclass(frozen=True, eq=False)
class Rig:
    """An animated skeleton, in any unit and axes."""

    names: list[str]
    parents: list[int]  # Parents come before their children; -1 for a root.
    rest_transforms: Array  # (J, 4, 4) in the world frame
    get_local_transforms: Callable[[int], Array]  # Returns a joint's (F, 4, 4) transforms in its parent's frame.
    fps: float

    def count_frames(self) -> int:
        return len(self.get_local_transforms(0))

    def iterate_world_transforms(self, joints: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Yield each of `joints` once, with its (F, 4, 4) transforms.

        Only they and their ancestors are posed, since most of a game rig is face and helpers. The traversal is depth
        first, so a joint's transforms are kept only until its last child is posed.
        """
        requested_joints = set(joints)
        posed_joints = sorted({ancestor for joint in requested_joints for ancestor in get_chain(self.parents, joint)})
        check_limit(len(posed_joints) * self.count_frames(), MAX_JOINT_FRAMES, "frames times posed joints")
        stack = [(joint, np.eye(4, dtype=np.float32)) for joint in posed_joints if self.parents[joint] < 0]
        while stack:
            joint, parent_transforms = stack.pop()
            transforms = parent_transforms @ self.get_local_transforms(joint)
            stack += [(child, transforms) for child in posed_joints if self.parents[child] == joint]
            if joint in requested_joints:
                yield joint, transforms

    def compute_world_transforms(self, joints: Iterable[int]) -> dict[int, Array]:
        """Return the (F, 4, 4) transforms of each of `joints`."""
        return dict(self.iterate_world_transforms(joints))


def check_rig_size(joint_count: int, frame_count: float) -> None:
    check_limit(joint_count, MAX_JOINTS, "joints")
    check_limit(frame_count, MAX_MOTION_FRAMES, "frames")
    if frame_count < 1:
        raise ValueError(f"it must have at least one frame, got {frame_count}")


def make_transforms(rotations: Array, positions: Array) -> Array:
    """Return float32 (..., 4, 4) transforms from (..., 3, 3) `rotations` and (..., 3) `positions`, which broadcast."""
    batch_shape = np.broadcast_shapes(rotations.shape[:-2], positions.shape[:-1])
    transforms = np.zeros((*batch_shape, 4, 4), np.float32)
    transforms[..., :3, :3] = rotations
    transforms[..., :3, 3] = positions
    transforms[..., 3, 3] = 1
    return transforms


def infer_joint_names(parents: list[int], positions: Array) -> list[str]:
    """Return names for an unnamed rig, from its `parents` and (J, 3) rest `positions`: SMPL-X's for the limbs."""
    joints = match_limbs_by_structure(parents, positions[None], known_sides=[None] * len(parents))
    names_by_joint = {
        joint: name for name, joint in (match_collars_and_feet(parents, positions, joints) | joints).items()
    }
    return [names_by_joint.get(joint, f"joint {joint}") for joint in range(len(parents))]
