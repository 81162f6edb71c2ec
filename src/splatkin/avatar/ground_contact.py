"""Place a motion on the ground plane using the avatar's own geometry, so that it fits any proportions."""

from dataclasses import replace
from itertools import product

import torch
from torch.nn.functional import normalize

from splatkin.body import Pose, Skeleton, SkinnedPoints
from splatkin.body.mean_skeleton import measure_leg_length
from splatkin.splat import SkinWeights, Splats

# The 26 directions from the center of a cube to its faces, edges and corners.
_HULL_DIRECTIONS = normalize(torch.tensor([axis for axis in product((-1.0, 0, 1), repeat=3) if any(axis)]), dim=1)
_OUTLIER_FRACTION = 0.004  # This fraction of a body part's splats may lie outside its surface.
_LOWEST_FRAME_QUANTILE = 0.03
_CONTACT_TOLERANCE_M = 0.05  # Frames within this height of the lowest are in contact, to a capture's accuracy.
_FRAMES_PER_CHUNK = 1000


def place_on_ground(
    poses: Pose, source_skeleton: Skeleton, skeleton: Skeleton, splats: Splats, skin: SkinWeights
) -> Pose:
    """Translate the y-up `poses` (F,) so that the skinned `splats` stand on the plane y = 0.

    The root trajectory is scaled by the leg length of `skeleton` over that of `source_skeleton`, so that the feet do
    not slide.
    """
    leg_ratio = measure_leg_length(skeleton.joints) / measure_leg_length(source_skeleton.joints)
    poses = replace(poses, pelvis=poses.pelvis * leg_ratio)
    hull = _select_hull_points(splats, skin, len(skeleton.parents))
    chunk_heights = []
    for start in range(0, len(poses.pelvis), _FRAMES_PER_CHUNK):
        world_from_rest = skeleton.compute_world_from_rest(poses[start : start + _FRAMES_PER_CHUNK])
        chunk_heights.append(hull.apply_skinning(hull.template, world_from_rest)[:, :, 1].amin(1))
    min_heights = torch.cat(chunk_heights)
    is_in_contact = min_heights <= min_heights.quantile(_LOWEST_FRAME_QUANTILE) + _CONTACT_TOLERANCE_M
    ground_height = min_heights[is_in_contact].median()
    # A motion without root translation has no jumps, and a crouch in it must not lift the feet.
    has_root_translation = poses.pelvis.diff(dim=0).any()
    height_offsets = min_heights.clamp(max=ground_height) if has_root_translation else min_heights
    return replace(poses, pelvis=poses.pelvis - height_offsets[:, None] * torch.tensor([0, 1, 0]))


def _select_hull_points(splats: Splats, skin: SkinWeights, joint_count: int) -> SkinnedPoints:
    """Return the outermost opaque splats of each joint's body part, in each of `_HULL_DIRECTIONS`."""
    dominant_joints = skin.joints.gather(1, skin.weights.argmax(1, keepdim=True))[:, 0]
    is_opaque = splats.opacities >= splats.opacities.median() / 2
    extreme_indices = []
    for joint in dominant_joints[is_opaque].unique():
        [part_indices] = torch.where(is_opaque & (dominant_joints == joint))
        extents = _HULL_DIRECTIONS @ splats.means[part_indices].T
        outermost = extents.topk(1 + int(_OUTLIER_FRACTION * len(part_indices))).indices
        extreme_indices.append(part_indices[outermost[:, -1]])
    indices = torch.cat(extreme_indices).unique()
    weights = SkinWeights(skin.joints[indices], skin.weights[indices]).to_dense(joint_count)
    return SkinnedPoints(splats.means[indices], torch.zeros(len(indices), 3, 0), weights)
