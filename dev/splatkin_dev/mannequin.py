"""A body model made of capsules, for tests and benchmarks that must run without an installed body model."""

import math

import torch
from torch.nn.functional import normalize, one_hot

from splatkin.body import JOINT, JOINT_NAMES, PARENTS, Body, Region, SkinnedPoints

# (x, y, z, radius) in meters: a joint's position on the left side, and the radius of the capsule from its parent to it.
# Joints that are not listed are at their parent's position.
_CAPSULES = {
    "pelvis": (0, 0.95, 0, 0),
    "hip": (0.09, 0.9, 0, 0.09),
    "knee": (0.1, 0.5, 0, 0.075),
    "ankle": (0.1, 0.08, 0, 0.05),
    "foot": (0.1, 0.04, 0.14, 0.04),
    "spine1": (0, 1.05, 0, 0),
    "spine2": (0, 1.1, 0, 0),
    "spine3": (0, 1.3, 0, 0.15),
    "neck": (0, 1.5, 0, 0.05),
    "head": (0, 1.57, 0, 0),
    "jaw": (0, 1.605, 0, 0.095),
    "collar": (0.08, 1.39, 0, 0),
    "shoulder": (0.18, 1.39, 0, 0),
    "elbow": (0.45, 1.39, 0, 0.048),
    "wrist": (0.78, 1.39, 0, 0.038),
}
_RING_COUNT = 16
_SEGMENT_COUNT = 16
_SCALE_PER_SHAPE_UNIT = 0.05  # The only shape coefficient scales the body about the pelvis.


def build_mannequin() -> Body:
    """Return a rigidly skinned body with one shape coefficient, no expressions and no landmarks."""
    joints = torch.zeros(len(PARENTS), 3)
    radii = torch.zeros(len(PARENTS))
    for joint, name in enumerate(JOINT_NAMES):
        x, y, z, radius = _CAPSULES.get(name.split("_")[-1], (0, 0, 0, 0))
        radii[joint] = radius
        joints[joint] = torch.tensor([-x if "right" in name else x, y, z]) if y else joints[PARENTS[joint]]
    children = radii.nonzero().flatten()
    parents = torch.tensor(PARENTS)[children]

    # Each capsule is a UV sphere whose two hemispheres are centered on the ends of the bone.
    axes = normalize(joints[children] - joints[parents], dim=1)
    tangents = normalize(torch.linalg.cross(axes, torch.ones_like(axes)), dim=1)
    bases = torch.stack([tangents, torch.linalg.cross(axes, tangents), axes], 1)
    polar, azimuth = torch.meshgrid(
        torch.linspace(math.pi, 0, _RING_COUNT),
        torch.arange(_SEGMENT_COUNT) * 2 * math.pi / _SEGMENT_COUNT,
        indexing="ij",
    )
    sphere = torch.stack([polar.sin() * azimuth.cos(), polar.sin() * azimuth.sin(), polar.cos()], -1).flatten(0, 1)
    centers = torch.where(sphere[:, 2:] > 0, joints[children, None], joints[parents, None])
    vertices = (centers + radii[children, None, None] * (sphere @ bases)).flatten(0, 1)

    indices = torch.arange(len(vertices)).view(len(children), _RING_COUNT, _SEGMENT_COUNT)
    lower, upper = indices[:, :-1], indices[:, 1:]
    next_lower, next_upper = lower.roll(-1, 2), upper.roll(-1, 2)
    triangles = torch.stack([lower, next_lower, next_upper, lower, next_upper, upper], -1).view(-1, 3)
    regions = torch.full((len(triangles),), Region.BODY)
    weights = one_hot(parents.repeat_interleave(len(sphere)), len(PARENTS)).float()
    pelvis = joints[JOINT["pelvis"]]
    surface = SkinnedPoints(vertices, _SCALE_PER_SHAPE_UNIT * (vertices - pelvis)[:, :, None], weights)
    joint_basis = _SCALE_PER_SHAPE_UNIT * (joints - pelvis)[:, :, None]
    expression_basis = torch.zeros(len(vertices), 3, 0)
    return Body("mannequin", surface, triangles, regions, expression_basis, joints, joint_basis, surface[:0])
