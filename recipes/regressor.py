"""Train the body regressor, fit the pose prior, and write the weights file that the package ships.

Each sample is a pose with the detector's errors on it (recipes/detections.py). To prevent overfitting, augmentation
perturbs the pose, the shape and the distance of every sample that is drawn, and keeps the errors.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import tyro
from rich.progress import track
from safetensors.torch import load_file, save_file
from sklearn.mixture import GaussianMixture
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss, one_hot, pad

from splatkin.body import JOINT, JOINT_NAMES, PARENTS, Body, SkinnedPoints, landmarks, load_default_body
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.compute.devices import detach_tensors, map_tensors
from splatkin.track.adapt import ReplayBuffer
from splatkin.track.estimate import Estimate, VirtualCamera, project_to_crop
from splatkin.track.losses.priors import ROTATION_STD, PoseMixture
from splatkin.track.regressors.keypoint_mlp import (
    SHAPE_COUNT,
    WEIGHTS_PATH,
    KeypointMLP,
    KeypointRegressor,
    encode_keypoints,
)
from splatkin.track.sparse_body import BODY_JOINT_COUNT, SparseBodyModel
from splatkin_dev.detections import DISTANCE_RANGE_M, HIP_LANDMARKS

_BATCH_SIZE = 256
_LEARNING_RATE = 2e-3
_VALIDATION_SIZE = 500
_VALIDATION_RUN_COUNT = 10
_WHITENING_SAMPLE_COUNT = 8000
_REPLAY_BUFFER_SIZE = 2000
_ROTATION_LOSS_WEIGHT = 0.3
_SHAPE_LOSS_WEIGHT = 0.01
_CAMERA_LOSS_WEIGHT = 0.02
_LANDMARK_STEP_COUNT = 300
_LANDMARK_LEARNING_RATE = 2e-3
_PRIOR_COMPONENT_COUNT = 8
_FLOAT16_KEY_PREFIXES = ("regressor/", "source/", "labels/")  # The network and the replay buffer.

_LANDMARK_COUNT = landmarks.BODY.stop
_BODY_JOINT_NAMES = JOINT_NAMES[:BODY_JOINT_COUNT]
_IS_SHOULDER = torch.tensor([[name.endswith("shoulder")] for name in _BODY_JOINT_NAMES])
_MIRRORED_JOINTS = [
    JOINT[name.replace("left", "right") if "left" in name else name.replace("right", "left")]
    for name in _BODY_JOINT_NAMES
]
_MIRRORED_LANDMARKS = list(landmarks.MIRROR_INDICES)
_FLIP_X = torch.tensor([-1.0, 1, 1])


@dataclass(frozen=True, eq=False)
class Samples:
    rotations: Tensor  # (N, BODY_JOINT_COUNT, 3)
    shape: Tensor  # (N, S)
    pelvis: Tensor  # (N, 3)
    errors_m: Tensor  # (N, landmarks, 3): of the detector's 2D keypoints, at each landmark's depth
    confidence: Tensor  # (N, landmarks)
    errors_3d_m: Tensor  # (N, landmarks, 3): of the detector's 3D keypoints

    def __len__(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: Tensor | slice) -> "Samples":
        return map_tensors(self, lambda tensor: tensor[rows])

    def append_mirrored(self) -> "Samples":
        """Return these samples followed by their left-right mirror images."""
        return Samples(
            rotations=torch.cat([self.rotations, self.rotations[:, _MIRRORED_JOINTS] * -_FLIP_X]),
            shape=torch.cat([self.shape, self.shape]),
            pelvis=torch.cat([self.pelvis, self.pelvis]),
            errors_m=torch.cat([self.errors_m, self.errors_m[:, _MIRRORED_LANDMARKS] * _FLIP_X]),
            confidence=torch.cat([self.confidence, self.confidence[:, _MIRRORED_LANDMARKS]]),
            errors_3d_m=torch.cat([self.errors_3d_m, self.errors_3d_m[:, _MIRRORED_LANDMARKS] * _FLIP_X]),
        )


def fit_landmarks(body: Body, detections: dict[str, Tensor]) -> SparseBodyModel:
    """Return the sparse model of `body`, with each landmark moved to its mean position in `detections`."""
    body_ancestors = list(range(BODY_JOINT_COUNT))  # For each joint, the body joint that takes over its skin weights.
    for parent in PARENTS[BODY_JOINT_COUNT:]:
        body_ancestors.append(body_ancestors[parent])
    initial_landmarks = body.landmarks[landmarks.BODY]
    weights = initial_landmarks.weights @ one_hot(torch.tensor(body_ancestors)).float()
    offsets = torch.zeros(_LANDMARK_COUNT, 3, requires_grad=True)
    optimizer = torch.optim.Adam([offsets], _LANDMARK_LEARNING_RATE)
    for step in range(_LANDMARK_STEP_COUNT):
        rows = torch.randint(len(detections["rays"]), (_BATCH_SIZE,))
        batch = {key: tensor[rows] for key, tensor in detections.items()}
        optimizer.param_groups[0]["lr"] = _LANDMARK_LEARNING_RATE * (1 - step / _LANDMARK_STEP_COUNT)
        symmetric_offsets = (offsets + offsets[_MIRRORED_LANDMARKS] * _FLIP_X) / 2
        moved = SkinnedPoints(initial_landmarks.template + symmetric_offsets, initial_landmarks.shape_basis, weights)
        model = SparseBodyModel(body.joint_template, body.joint_shape_basis, moved)
        points = model.pose_landmarks(rotvec_to_rotmat(batch["rotations"]), batch["shape"]) + batch["pelvis"][:, None]
        loss = (batch["confidence"] * (batch["rays"] * points[:, :, 2:] - points).norm(dim=2)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return detach_tensors(model)


def build_samples(detections: dict[str, Tensor], model: SparseBodyModel) -> Samples:
    """Express `detections` as errors relative to the landmarks of `model`."""
    points = model.pose_landmarks(rotvec_to_rotmat(detections["rotations"]), detections["shape"])
    points_camera = points + detections["pelvis"][:, None]
    return Samples(
        rotations=detections["rotations"],
        shape=detections["shape"],
        pelvis=detections["pelvis"],
        errors_m=detections["rays"] * points_camera[:, :, 2:] - points_camera,
        confidence=detections["confidence"],
        errors_3d_m=detections["guess_m"] - _subtract_hip_center(points),
    )


def augment_samples(samples: Samples, model: SparseBodyModel, strength: float) -> tuple[ReplayBuffer, Tensor]:
    """Perturb `samples` by `strength`, from 0 to 1.

    Return the network's inputs with their labels, and the (N, landmarks + BODY_JOINT_COUNT, 3) ground-truth points.
    """

    def sample_noise(*shape: int) -> Tensor:
        return strength * torch.randn(len(samples), *shape)

    # The clips cover little of the arms' range of motion, so some samples get more noise on the shoulders.
    noise_scales = torch.where(_IS_SHOULDER & (sample_noise(1, 1) > 0.5), 0.7, 0.25)
    rotation_std = noise_scales * ROTATION_STD[:BODY_JOINT_COUNT].clamp(max=0.6)
    rotations = rotvec_to_rotmat(samples.rotations + rotation_std * sample_noise(BODY_JOINT_COUNT, 3))
    roll = rotvec_to_rotmat(pad(0.06 * sample_noise(1), (2, 0)))
    pitch_and_yaw = rotvec_to_rotmat(sample_noise(3) * torch.tensor([0.05, 0.15, 0]))
    rotations[:, 0] = roll @ pitch_and_yaw @ rotations[:, 0]
    shape = math.sqrt(1 - 0.6 * strength**2) * samples.shape + math.sqrt(0.6) * sample_noise(samples.shape.shape[1])
    pelvis = samples.pelvis * (0.2 * sample_noise(1)).exp()
    pelvis[:, 2].clamp_(*DISTANCE_RANGE_M)
    points = _append_joint_landmarks(model).pose_landmarks(rotations, shape)
    landmark_points = points[:, landmarks.BODY]

    errors_m = (0.4 * sample_noise(1, 1) - 0.3 * strength).exp() * samples.errors_m @ roll.mT
    rays = landmark_points + pelvis[:, None] + errors_m
    rays = rays + 0.006 * sample_noise(1, 3) + 0.008 * sample_noise(_LANDMARK_COUNT, 3)
    virtual_camera = VirtualCamera.from_rays(rays)

    errors_3d_m = (0.3 * sample_noise(1, 1)).exp() * samples.errors_3d_m @ roll.mT
    keypoints_m = _subtract_hip_center(landmark_points) + errors_3d_m
    # The 3D keypoints have other errors on real people, so distort and drop them: the network must not rely on them.
    keypoints_m = keypoints_m @ (torch.eye(3) + 0.07 * sample_noise(3, 3)) + 0.015 * sample_noise(_LANDMARK_COUNT, 3)
    keypoints_m = keypoints_m * (sample_noise(1, 1) < 1.2)
    confidence = (samples.confidence + 0.1 * sample_noise(_LANDMARK_COUNT)).clamp(0, 1)
    inputs = encode_keypoints(virtual_camera, rays, confidence, keypoints_m)
    inputs[:, -1] *= (0.25 * sample_noise()).exp()  # The field of view, since the focal length is often unknown.

    virtual_from_camera = virtual_camera.virtual_from_camera
    rotations[:, 0] = virtual_from_camera @ rotations[:, 0]
    pelvis = (virtual_from_camera @ pelvis[:, :, None])[:, :, 0]
    camera = torch.cat([1 / (pelvis[:, 2:] * virtual_camera.half_tangents[:, None]), pelvis[:, :2]], 1)
    labels = Estimate(rotations, shape[:, :SHAPE_COUNT], camera, torch.zeros(len(samples), 0))
    return ReplayBuffer(inputs, virtual_camera.half_tangents, labels), points @ virtual_from_camera.mT


def compute_loss(estimate: Estimate, batch: ReplayBuffer, target_points: Tensor, model: SparseBodyModel) -> Tensor:
    """Return the loss of `estimate` on `batch`. The landmarks of `model` correspond to `target_points`."""
    labels = batch.labels
    half_tangents = batch.half_tangents
    points = model.pose_landmarks(estimate.rotations, estimate.shape)
    loss_3d = _compute_errors_m(points, target_points).mean()
    loss_2d = l1_loss(
        project_to_crop(points, estimate.compute_pelvis(half_tangents), half_tangents),
        project_to_crop(target_points, labels.compute_pelvis(half_tangents), half_tangents),
    )
    rotation_loss = _ROTATION_LOSS_WEIGHT * l1_loss(estimate.rotations, labels.rotations)
    shape_loss = _SHAPE_LOSS_WEIGHT * mse_loss(estimate.shape, labels.shape)
    camera_loss = _CAMERA_LOSS_WEIGHT * l1_loss(estimate.camera, labels.camera)
    return loss_3d + loss_2d + rotation_loss + (shape_loss + camera_loss)


def train_network(samples: Samples, model: SparseBodyModel, step_count: int) -> KeypointMLP:
    """Train on all but the first `_VALIDATION_SIZE` of `samples`, and print the joint error on those."""
    network = KeypointMLP()
    output_model = _append_joint_landmarks(_truncate_shape_basis(model))
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, (0.9, 0.98), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _LEARNING_RATE, step_count, pct_start=0.03, cycle_momentum=False
    )
    validation_samples = samples[:_VALIDATION_SIZE]
    training_samples = samples[_VALIDATION_SIZE:].append_mirrored()

    batch, _ = augment_samples(training_samples[:_WHITENING_SAMPLE_COUNT], model, strength=1)
    variances, axes = torch.linalg.eigh(batch.inputs.T.cov())
    network.mean = torch.nn.Buffer(batch.inputs.mean(0))
    network.whitener = torch.nn.Buffer(axes * (variances + 0.01).rsqrt())

    for step in track(range(1, step_count + 1), "Training"):
        rows = torch.randint(len(training_samples), (_BATCH_SIZE,))
        batch, target_points = augment_samples(training_samples[rows], model, strength=1)
        loss = compute_loss(network(batch.inputs), batch, target_points, output_model)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        scheduler.step()
        if step % (step_count // _VALIDATION_RUN_COUNT) == 0:
            batch, target_points = augment_samples(validation_samples, model, strength=0)
            estimate = detach_tensors(network(batch.inputs))
            points = output_model.pose_landmarks(estimate.rotations, estimate.shape)
            joint_errors_m = _compute_errors_m(points, target_points)[:, -BODY_JOINT_COUNT:]
            print(f"Step {step}: {1000 * joint_errors_m.mean():.1f} mm on the validation set", flush=True)
    return network


def fit_pose_prior(samples: Samples) -> PoseMixture:
    """Fit a Gaussian mixture to the rotation vectors of `samples` and their mirror images, without the root."""
    vectors = samples.append_mirrored().rotations[:, 1:].flatten(1).numpy()
    mixture = GaussianMixture(_PRIOR_COMPONENT_COUNT, reg_covar=1e-4, tol=0.02, random_state=0).fit(vectors)
    means = torch.tensor(mixture.means_).float()
    whiteners = torch.tensor(mixture.precisions_cholesky_).float()
    weights = torch.tensor(mixture.weights_).float()
    costs = -weights.log() - whiteners.diagonal(0, 1, 2).log().sum(1)
    return PoseMixture(means, whiteners, costs - costs.min())


def _compute_errors_m(predicted: Tensor, target: Tensor) -> Tensor:
    """Return (B, P) distances after scaling both to one total bone length, since an image does not determine scale."""
    predicted_lengths = _sum_bone_lengths(predicted)
    target_lengths = _sum_bone_lengths(target)
    return target_lengths.mean() * (predicted / predicted_lengths - target / target_lengths).norm(dim=2)


def _sum_bone_lengths(points: Tensor) -> Tensor:
    """Return (B, 1, 1) lengths for (B, P, 3) `points` that end with the body joints."""
    joints = points[:, -BODY_JOINT_COUNT:]
    return (joints[:, 1:] - joints[:, PARENTS[1:BODY_JOINT_COUNT]]).norm(dim=2).sum(1)[:, None, None]


def _subtract_hip_center(points: Tensor) -> Tensor:
    return points - points[:, HIP_LANDMARKS].mean(1, keepdim=True)


def _truncate_shape_basis(model: SparseBodyModel) -> SparseBodyModel:
    """Keep only the `SHAPE_COUNT` shape coefficients that the network predicts."""
    truncated_landmarks = replace(model.landmarks, shape_basis=model.landmarks.shape_basis[:, :, :SHAPE_COUNT])
    return SparseBodyModel(model.joint_template, model.joint_shape_basis[:, :, :SHAPE_COUNT], truncated_landmarks)


def _append_joint_landmarks(model: SparseBodyModel) -> SparseBodyModel:
    """Return `model` with the body joints as further landmarks, after its own."""
    joints = model.use_joint_landmarks(list(range(BODY_JOINT_COUNT))).landmarks
    points = SkinnedPoints(
        template=torch.cat([model.landmarks.template, joints.template]),
        shape_basis=torch.cat([model.landmarks.shape_basis, joints.shape_basis]),
        weights=torch.cat([model.landmarks.weights, joints.weights]),
    )
    return replace(model, landmarks=points)


def main(detections_path: Path, /, output_path: Path = WEIGHTS_PATH, step_count: int = 8000) -> None:
    """Train the regressor and write its weights file.

    Args:
        detections_path: The output of recipes/detections.py.
        output_path: The .safetensors file to write.
        step_count: The number of training steps, of 256 samples each.
    """
    torch.manual_seed(0)
    detections = load_file(detections_path)
    model = fit_landmarks(load_default_body(), detections)
    samples = build_samples(detections, model)
    pose_prior = fit_pose_prior(samples)
    network = train_network(samples, model, step_count)
    replay_rows = torch.randperm(len(samples))[:_REPLAY_BUFFER_SIZE]
    replay_buffer, _ = augment_samples(samples[replay_rows], model, strength=0)
    regressor = KeypointRegressor(network, _truncate_shape_basis(model), pose_prior, replay_buffer)
    tensors = {
        key: tensor.to(torch.float16 if key.startswith(_FLOAT16_KEY_PREFIXES) else torch.float32).contiguous()
        for key, tensor in regressor.to_tensors().items()
    }
    save_file(tensors, output_path)


if __name__ == "__main__":
    tyro.cli(main)
