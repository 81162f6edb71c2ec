"""Adapt retargeted arm rotations to SMPL-X's skinning.

`rotations` are (F, J, 3) rotation vectors. The corrections keep the world direction of the upper arm and forearm.
"""

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import JOINT, SIDES, rotvec_to_rotmat

_COLLARS = [JOINT[f"{side}_collar"] for side in SIDES]
_SHOULDERS = [JOINT[f"{side}_shoulder"] for side in SIDES]
_ELBOWS = [JOINT[f"{side}_elbow"] for side in SIDES]
_WRISTS = [JOINT[f"{side}_wrist"] for side in SIDES]

_STATIC_COLLAR_RAD = 0.12  # Collars count as static if the 95th percentile of their angles is below this.
_TWIST_TRANSFER_FRACTION = 0.7

# A linear model of the collar's rotation, from the upward and forward components of the upper arm's direction.
_COLLAR_ELEVATION_GAIN_RAD = 0.24
_COLLAR_DROOP_RAD = 0.02
_COLLAR_PROTRACTION_GAIN_RAD = 0.15


def correct_collars(rotations: Tensor, is_mean_reliable: bool) -> Tensor:
    """Infer static collars from the arms. Of animated collars infer only the mean, unless `is_mean_reliable`."""
    collars = rotations[:, _COLLARS]
    if collars.norm(dim=2).quantile(0.95) < _STATIC_COLLAR_RAD:
        return infer_collars_from_arms(rotations)
    if is_mean_reliable:
        return rotations
    return _replace_collars(rotations, collars - collars.mean(0) + _predict_collars(rotations).mean(0))


def infer_collars_from_arms(rotations: Tensor) -> Tensor:
    """Make each collar follow its arm, for motion capture with no markers on the collars."""
    return _replace_collars(rotations, _predict_collars(rotations))


def distribute_twist(rotations: Tensor) -> Tensor:
    """Split each arm bone's twist between its two joints, as twist bones do, to reduce the candy-wrapper artifact."""
    rotations = rotations.clone()
    # Twist moves from the shoulder to the elbow, from the elbow to the wrist, and from the wrist back to the elbow.
    for proximal, distal, distal_weight in ((_SHOULDERS, _ELBOWS, 0), (_ELBOWS, _WRISTS, 1)):
        axes = normalize(MEAN_SKELETON.joints[distal] - MEAN_SKELETON.joints[proximal], dim=1)
        # Sines, unlike angles, are continuous where a twist passes 180 degrees.
        proximal_sines = _compute_twist_angles(rotations[:, proximal], axes).sin()
        distal_sines = _compute_twist_angles(rotations[:, distal], axes).sin()
        angles = _TWIST_TRANSFER_FRACTION * (proximal_sines - distal_weight * distal_sines)
        twists = rotvec_to_rotmat(angles * axes)
        rotations[:, proximal] = _to_rotation_vectors(rotvec_to_rotmat(rotations[:, proximal]) @ twists.mT)
        rotations[:, distal] = _to_rotation_vectors(twists @ rotvec_to_rotmat(rotations[:, distal]))
    return rotations


def _predict_collars(rotations: Tensor) -> Tensor:
    """Return (F, 2, 3) collar rotation vectors from the directions of the upper arms."""
    mirror_signs = torch.tensor([[1.0], [-1.0]])
    _, up, forward = (mirror_signs * _compute_arm_rotations(rotations)[:, :, :, 0]).unbind(2)
    protraction = -_COLLAR_PROTRACTION_GAIN_RAD * forward
    elevation = _COLLAR_ELEVATION_GAIN_RAD * up - _COLLAR_DROOP_RAD
    return mirror_signs * torch.stack([0 * up, protraction, elevation], 2)


def _replace_collars(rotations: Tensor, collars: Tensor) -> Tensor:
    """Return `rotations` with the (F, 2, 3) `collars`, and with shoulders that compensate for the change."""
    result = rotations.clone()
    result[:, _COLLARS] = collars
    result[:, _SHOULDERS] = _to_rotation_vectors(rotvec_to_rotmat(collars).mT @ _compute_arm_rotations(rotations))
    return result


def _compute_arm_rotations(rotations: Tensor) -> Tensor:
    """Return the (F, 2, 3, 3) rotations of the upper arms relative to the chest."""
    return rotvec_to_rotmat(rotations[:, _COLLARS]) @ rotvec_to_rotmat(rotations[:, _SHOULDERS])


def _compute_twist_angles(rotation_vectors: Tensor, axes: Tensor) -> Tensor:
    """Return the (F, 2, 1) twist angles about (2, 3) unit `axes`, by swing-twist decomposition."""
    half_angles = rotation_vectors.norm(dim=2, keepdim=True) / 2
    projections = (normalize(rotation_vectors, dim=2) * axes).sum(2, keepdim=True)
    return 2 * torch.atan2(projections * half_angles.sin(), half_angles.cos())


def _to_rotation_vectors(matrices: Tensor) -> Tensor:
    """Convert (F, 2, 3, 3) `matrices` to (F, 2, 3) rotation vectors."""
    return torch.from_numpy(Rotation.from_matrix(matrices.flatten(0, 1).numpy()).as_rotvec()).float().view(-1, 2, 3)
