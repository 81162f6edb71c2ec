"""Run the detector on renders of the default body in CMU poses, and save its output with the ground truth.

recipes/regressor.py trains on the result.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from safetensors.torch import save_file
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin import Camera, Pose
from splatkin.body import JOINT, JOINT_NAMES, Body, landmarks, load_default_body
from splatkin.body.landmarks import LANDMARK
from splatkin.motion.arm_correction import infer_collars_from_arms
from splatkin.perception import RotatedBox
from splatkin.perception.backends.mediapipe import MediaPipeDetector
from splatkin.track.losses.priors import MEAN_ROTATIONS, ROTATION_STD, clamp_to_joint_limits
from splatkin.track.sparse_body import BODY_JOINT_COUNT
from splatkin_dev.cmu import load_clips
from splatkin_dev.synthetic_people import SyntheticPerson, sample_background, sample_light, sample_person

# Both sets are excluded from training.
TUNING_CLIPS = ("002_02", "005_08", "006_04")  # The adaptation's learning rates were chosen on these.
TEST_CLIPS = ("002_04", "005_11", "006_06", "007_03")  # The benchmarks use these.
ELEVATION_RANGE_DEG = (-15, 30)
DISTANCE_RANGE_M = (2.2, 9)
HIP_LANDMARKS = [LANDMARK["left_hip"], LANDMARK["right_hip"]]
_SHOULDER_LANDMARKS = [LANDMARK["left_shoulder"], LANDMARK["right_shoulder"]]
_ARM_PARTS = ("collar", "shoulder", "elbow", "wrist")
_ARM_JOINTS = [index for index, name in enumerate(JOINT_NAMES) if name.split("_")[-1] in _ARM_PARTS]

_SAMPLES_PER_PERSON = 16
_MAX_MEAN_ERROR_M = 0.15  # Of a sample's keypoints, weighted by confidence.
_STANDING_PROBABILITY = 0.35
_ARM_SWAP_PROBABILITY = 0.2
_SITTING_PROBABILITY = 0.06
_CROP_PROBABILITY = 0.2  # Of an image that truncates the person.
_MAX_CROP_FRACTIONS = (0.3, 0.2, 0.3, 0.5)  # Left, top, right and bottom.


def sample_poses(mocap_rotations: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Return (count, J, 3) rotations, recombined from the (F, J, 3) `mocap_rotations`.

    The clips rarely show sitting, or standing still as in the footage for an avatar, so some poses are moved toward
    those.
    """

    def sample_rows(probability: float) -> np.ndarray:
        return np.flatnonzero(rng.random(count) < probability)

    def sample_noise(*shape: int) -> Tensor:
        return torch.tensor(rng.normal(size=shape)).float()

    poses = mocap_rotations[rng.integers(len(mocap_rotations), size=count)]
    other_poses = mocap_rotations[rng.integers(len(mocap_rotations), size=count)]
    root_angles = Rotation.from_rotvec(poses[:, 0].numpy()).as_euler("YXZ")
    root_angles[:, 0] = rng.uniform(-np.pi, np.pi, count)

    standing_rows = sample_rows(_STANDING_PROBABILITY)
    scales = torch.tensor(rng.uniform(0, 0.6, (len(standing_rows), 1, 1)) ** 1.5).float()
    poses[standing_rows, : JOINT["left_shoulder"]] *= scales
    root_angles[standing_rows, 1:] *= scales[:, 0].numpy()
    random_arm_rows = standing_rows[: len(standing_rows) // 2, None]
    prior_samples = MEAN_ROTATIONS + 0.7 * ROTATION_STD * sample_noise(len(random_arm_rows), *MEAN_ROTATIONS.shape)
    poses[random_arm_rows, _ARM_JOINTS] = clamp_to_joint_limits(prior_samples)[:, _ARM_JOINTS]

    swapped_rows = sample_rows(_ARM_SWAP_PROBABILITY)[:, None]
    poses[swapped_rows, _ARM_JOINTS] = other_poses[swapped_rows, _ARM_JOINTS]

    sitting_rows = sample_rows(_SITTING_PROBABILITY)[:, None]
    for part, angle in (("hip", -1.4), ("knee", 1.5)):
        joints = [JOINT[f"left_{part}"], JOINT[f"right_{part}"]]
        poses[sitting_rows, joints, 0] = angle + 0.3 * sample_noise(len(sitting_rows), 2)

    poses = infer_collars_from_arms(poses) + 0.25 * ROTATION_STD.clamp(max=1) * sample_noise(*poses.shape)
    poses[:, 0] = torch.tensor(Rotation.from_euler("YXZ", root_angles).as_rotvec())
    return poses


def sample_camera(points: Tensor, rng: np.random.Generator) -> tuple[Camera, int]:
    """Return a camera that frames the (P, 3) `points`, and the side of its image before any cropping."""
    side_px = int(rng.uniform(190, 340))
    max_tangent = (points[:, :2] / points[:, 2:]).norm(dim=1).max().item()
    camera = Camera.from_focal_length(side_px / 2.9 / max_tangent, side_px, side_px)
    if rng.random() < _CROP_PROBABILITY:
        left, top, right, bottom = (side_px * rng.uniform(0, _MAX_CROP_FRACTIONS)).astype(int).tolist()
        camera = camera.crop(left, top, side_px - left - right, side_px - top - bottom)
    return camera, side_px


def generate_sample(
    detector: MediaPipeDetector, body: Body, person: SyntheticPerson, rotations: Tensor, rng: np.random.Generator
) -> dict[str, Tensor] | None:
    """Render `person` with the (J, 3) `rotations` and run `detector`. Return None if the detection fails.

    The sample is in the coordinates of a camera that looks at the pelvis. The root of `rotations` is changed in place.
    """
    elevation_deg = np.clip(rng.normal(6, 11), *ELEVATION_RANGE_DEG)
    camera_from_world = Rotation.from_euler("xz", [180 + elevation_deg, rng.normal(0, 3)], degrees=True)
    rotations[0] = torch.tensor((camera_from_world * Rotation.from_rotvec(rotations[0].numpy())).as_rotvec())
    distance_m = np.exp(rng.uniform(*np.log(DISTANCE_RANGE_M)))
    pose = Pose(rotations, torch.tensor([0, 0, distance_m]).float())
    transforms = person.skeleton.compute_world_from_rest(pose)[None]
    body_landmarks = body.landmarks[landmarks.BODY]
    ground_truth_m = body_landmarks.apply_skinning(body_landmarks.apply_shape(person.shape), transforms)[0]

    camera, side_px = sample_camera(ground_truth_m, rng)
    image = person.render_image(pose, camera, sample_light(rng), sample_background(rng, camera.width, camera.height))

    ground_truth_px = camera.project(ground_truth_m).numpy()
    hips_px = ground_truth_px[HIP_LANDMARKS].mean(0) + rng.normal(0, 0.006 * side_px, 2)
    box = RotatedBox.from_keypoints(ground_truth_px, hips_px, ground_truth_px[_SHOULDER_LANDMARKS].mean(0))
    detection = detector.detect_body(image, box, max_iterations=1)
    if detection is None:
        return None
    rays = camera.unproject(torch.tensor(detection.keypoints_px[landmarks.BODY], dtype=torch.float32))
    confidence = detection.confidence[landmarks.BODY]
    errors_m = (rays * ground_truth_m[:, 2:] - ground_truth_m).norm(dim=1).numpy()
    if errors_m @ confidence > _MAX_MEAN_ERROR_M * confidence.sum():
        return None
    return {
        "rotations": rotations[:BODY_JOINT_COUNT],
        "shape": person.shape,
        "pelvis": pose.pelvis,
        "rays": rays,
        "confidence": torch.tensor(confidence),
        "guess_m": torch.tensor(detection.body_keypoints_m),
    }


def write_detections(archive_path: Path, output_path: Path, /, render_count: int = 24_000, seed: int = 0) -> None:
    """Write the regressor's training data.

    Args:
        archive_path: The path of cmu-30fps.tar.xz.
        output_path: The .safetensors file to write.
        render_count: The number of images. Those with no detection, or a very inaccurate one, are dropped.
        seed: The random seed for poses, people and cameras.
    """
    body = load_default_body()
    detector = MediaPipeDetector()
    rng = np.random.default_rng(seed)
    clips = load_clips(archive_path, body.build_skeleton(body.get_mean_shape()))
    training_clips = [poses.rotations for name, poses in clips.items() if name not in TUNING_CLIPS + TEST_CLIPS]
    sampled_rotations = sample_poses(torch.cat(training_clips), render_count, rng)
    columns = defaultdict(list)
    for person_rotations in track(sampled_rotations.split(_SAMPLES_PER_PERSON), "Detecting"):
        person = sample_person(body, rng)
        for rotations in person_rotations:
            if sample := generate_sample(detector, body, person, rotations, rng):
                for key, tensor in sample.items():
                    columns[key].append(tensor)
    save_file({key: torch.stack(tensors) for key, tensors in columns.items()}, output_path)
    print(f"Kept {len(columns['rays'])} of {render_count}")
