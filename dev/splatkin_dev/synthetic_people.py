"""The default body with random shapes, clothes, lighting and backgrounds, as input images for the detector."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from splatkin import Camera, Pose
from splatkin.arrays import Array
from splatkin.avatar import PosedSplats
from splatkin.avatar.surface_sampling import SurfaceSamples, sample_surface
from splatkin.body import JOINT, Body, Skeleton, landmarks
from splatkin.render import to_uint8
from splatkin.splat import Shading, SkinWeights, Splats

SPLAT_COUNT = 7000
_OPACITY = 0.95
_SHADING_GAIN = 0.75
_SCALES_PER_SPACING = (0.8, 0.8, 0.3)  # Two tangents and the normal.

# Vertices of MediaPipe's face mesh.
_EYE_CORNER_VERTICES = [33, 133, 362, 263]
_EYELID_VERTICES = [159, 145, 386, 374]
_EYEBROW_VERTICES = [70, 105, 107, 336, 334, 300]
_LIP_VERTICES = [61, 0, 291, 17]
_NOSTRIL_VERTICES = [98, 327]
_LANDMARK_OF_VERTEX = dict(zip(landmarks.FACE_VERTICES, range(landmarks.FACE.start, landmarks.FACE.stop), strict=True))


@dataclass(frozen=True, eq=False)
class SyntheticPerson:
    shape: Tensor
    skeleton: Skeleton
    splats: Splats
    skin: SkinWeights
    normals: Tensor

    def render_image(self, pose: Pose, camera: Camera, light: Tensor, background: Tensor) -> Array:
        """Return the (H, W, 3) uint8 image of the person in `pose`, over the (H, W, 3) `background`."""
        gains = torch.full((SPLAT_COUNT,), _SHADING_GAIN)
        shading = Shading(self.normals, torch.zeros(0, SPLAT_COUNT, 3), light, gains)
        posed = PosedSplats(self.splats, self.skin, self.skeleton.compute_world_from_rest(pose), shading)
        return to_uint8(posed.render(camera, background).color)


def sample_person(body: Body, rng: np.random.Generator, leg_scale: float = 1, arm_scale: float = 1) -> SyntheticPerson:
    """Sample a shape and clothes. `leg_scale` and `arm_scale` stretch the limbs beyond the body's shape space."""
    shape = torch.tensor(rng.normal(size=len(body.get_mean_shape()))).float()
    samples = sample_surface(body, shape, SPLAT_COUNT)
    joints = body.build_skeleton(shape).joints
    colors, thickness_m = _sample_appearance(samples, joints, body.landmarks.apply_shape(shape), rng)

    def scale_limbs(points: Tensor) -> Tensor:
        x, y, z = points.T
        below_hip_m = (joints[JOINT["left_hip"], 1] - y).relu()
        beyond_shoulder_m = ((x.abs() - joints[JOINT["left_shoulder"], 0]) * (y > joints[0, 1])).relu()
        scaled_x = x + (arm_scale - 1) * beyond_shoulder_m * x.sign()
        scaled_y = y - (leg_scale - 1) * below_hip_m
        return torch.stack([scaled_x, scaled_y, z], 1)

    means = scale_limbs(samples.positions + thickness_m[:, None] * samples.normals)
    scales = samples.spacings_m[:, None] * torch.tensor(_SCALES_PER_SPACING)
    splats = Splats(means, samples.compute_quats_wxyz(), scales, torch.full((SPLAT_COUNT,), _OPACITY), colors)
    skin = SkinWeights.from_dense(samples.weights)
    return SyntheticPerson(shape, Skeleton(scale_limbs(joints)), splats, skin, samples.normals)


def sample_light(rng: np.random.Generator) -> Tensor:
    """Return the (8, 3) coefficients of a white light, mostly from above and in front."""
    light = torch.zeros(8, 3)
    light[:3] = torch.tensor(rng.normal((0.45, -0.3, 0), (0.15, 0.2, 0.4)))[:, None]
    return light


def sample_background(rng: np.random.Generator, width: int, height: int) -> Tensor:
    """Return a (height, width, 3) image from 0 to 1: a coarse grid of random colors, upsampled."""
    mean = rng.uniform(0.1, 0.9)
    std = rng.uniform(0, 0.2)
    cells = mean + std * rng.normal(size=(*rng.integers(2, 12, 2), 3))
    interpolation = int(rng.choice([cv2.INTER_NEAREST, cv2.INTER_LINEAR]))
    image = cv2.resize(cells.astype(np.float32), (width, height), interpolation=interpolation)
    return torch.from_numpy(image).clamp(0, 1)


def _sample_appearance(
    samples: SurfaceSamples, joints: Tensor, landmark_positions: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the (N, 3) colors of `samples`, and the (N,) thickness of clothes and hair in meters."""
    x, y, z = samples.positions.T
    heights_m = {name: float(joints[index, 1]) for name, index in JOINT.items()}
    skin_color = torch.tensor([0.9, 0.7, 0.58]) * rng.uniform(0.35, 1)
    hair_color = torch.tensor([0.5, 0.38, 0.25]) * rng.uniform(0.1, 1) ** 2
    colors = skin_color.repeat(len(x), 1)
    thickness_m = torch.zeros(len(x))

    def add_garment(mask: Tensor, max_thickness_m: float) -> None:
        base_color = torch.tensor(rng.uniform(0.05, 0.9) + rng.uniform(0, 0.25) * rng.normal(size=3)).float()
        frequencies = torch.tensor(rng.normal(0, 40, (3, 4))).float()
        pattern = (samples.positions[mask] @ frequencies).sin().mean(1)
        colors[mask] = base_color * (1 + rng.uniform(0.1, 0.5) * pattern[:, None])
        thickness_m[mask] = rng.uniform(0, max_thickness_m)

    waist_y = heights_m["pelvis"] + rng.uniform(-0.06, 0.08)
    long_hem_y = heights_m["left_ankle"] + 0.03
    short_hem_y = heights_m["left_knee"] + rng.uniform(0, 0.25)
    hem_y = rng.choice([long_hem_y, short_hem_y], p=[0.65, 0.35])
    cuff_x = float(joints[JOINT["left_wrist"], 0]) * rng.choice([0.25, 0.5, 0.97])
    add_garment((y > hem_y) & (y < waist_y), 0.02)  # Pants.
    add_garment((y >= waist_y) & (y < heights_m["neck"] - 0.01) & (x.abs() < cuff_x), 0.022)  # Shirt.
    add_garment(y < heights_m["left_ankle"] + 0.01, 0.01)  # Shoes.

    eye = landmark_positions[landmarks.LANDMARK["left_eye"]]
    is_hair = y > eye[1] + 0.05 - 1.2 * (eye[2] - 0.04 - z).clamp(0, 0.1)
    colors[is_hair] = hair_color
    thickness_m[is_hair] = rng.uniform(0.003, 0.02)

    def draw_face_feature(vertices: list[int], radius_m: float, color: Tensor | float) -> None:
        centers = landmark_positions[[_LANDMARK_OF_VERTEX[vertex] for vertex in vertices]]
        colors[torch.cdist(samples.positions, centers).amin(1) < radius_m] = color

    draw_face_feature(_EYE_CORNER_VERTICES, 0.006, 0.7)
    draw_face_feature(_EYELID_VERTICES, 0.007, 0.1)
    draw_face_feature(_EYEBROW_VERTICES, 0.009, hair_color)
    draw_face_feature(_LIP_VERTICES, 0.011, skin_color * torch.tensor([0.8, 0.55, 0.6]))
    draw_face_feature(_NOSTRIL_VERTICES, 0.005, 0.5 * skin_color)
    return colors.clamp(0, 1), thickness_m
