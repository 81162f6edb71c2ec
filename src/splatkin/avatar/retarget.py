"""Convert poses that were fitted to another body model into poses of the avatar."""

from dataclasses import dataclass

from torch import Tensor

from splatkin.arrays import check_shapes
from splatkin.body import Pose
from splatkin.body.skeleton import apply_pose_delta, rotvec_to_rotmat


@dataclass(frozen=True, eq=False)
class Retarget:
    """The constant offset from the poses supplied with a capture to the poses that align the avatar with it.

    Joint positions differ slightly between body models, and SMPL has no finger joints.
    """

    source: str  # The name of the other body model.
    rotations: Tensor  # (J, 3): applied after each joint's rotation, in that joint's frame
    pelvis_m: Tensor  # (2, 3): a translation in the world frame, and one in the root's frame

    def __post_init__(self) -> None:
        check_shapes(rotations=(self.rotations, "J 3"), pelvis_m=(self.pelvis_m, "2 3"))

    def apply(self, poses: Pose) -> Pose:
        """Convert `poses` of the body model `source`, with any batch shape."""
        world_from_root = rotvec_to_rotmat(poses.rotations[..., 0, :])
        translation = self.pelvis_m[0] + world_from_root @ self.pelvis_m[1]
        return apply_pose_delta(poses, Pose(self.rotations, translation))
