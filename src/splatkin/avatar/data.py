"""The stored fields of an avatar."""

from dataclasses import dataclass

from torch import Tensor

from splatkin.arrays import check_shapes
from splatkin.avatar.correctives import Correctives
from splatkin.avatar.retarget import Retarget
from splatkin.body import Skeleton
from splatkin.motion import Motion
from splatkin.splat import Shading, SkinWeights, Splats


@dataclass(frozen=True, eq=False)
class AvatarData:
    """The contents of a .avatar file. `Avatar` adds the methods, some of which depend on the file format."""

    splats: Splats
    skin: SkinWeights
    skeleton: Skeleton
    body: str  # The name of the body model that the splats were initialized on.
    shape: Tensor  # (S,): that model's shape coefficients, used to track further captures of the same person
    motion: Motion  # The person's motion in the training capture.
    retarget: Retarget | None = None
    shading: Shading | None = None
    correctives: Correctives | None = None
    expression_basis: Tensor | None = None  # (K, 3, E) in meters, for the first K splats

    def __post_init__(self) -> None:
        patterns = {
            "colors": (self.splats.colors, "N 3"),
            "joints": (self.skin.joints, "N 4"),
            "rest_joints": (self.skeleton.joints, "J 3"),
            "rotations": (self.motion.poses.rotations, "F J 3"),
            "shape": (self.shape, "S"),
        }
        if self.retarget:
            patterns["retarget"] = (self.retarget.rotations, "J 3")
        if self.shading:
            patterns["normals"] = (self.shading.normals, "N 3")
        if self.correctives:
            patterns["nodes"] = (self.correctives.to_splats.nodes, "N 4")
            patterns["rotation_statistics"] = (self.correctives.rotation_statistics, "4 J 3")
        check_shapes(**patterns)
