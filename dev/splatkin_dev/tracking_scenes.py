"""Clips with ground-truth joints: held-out CMU motions rendered in several domains, and a real video of a walk."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatkin import Camera, Pose
from splatkin.body import JOINT, Body, load_default_body
from splatkin.body.skeleton import transform_poses
from splatkin.capture import Frame, Stream, open_capture
from splatkin.perception.cameras import create_default_camera
from splatkin_dev.cmu import FPS, load_clips
from splatkin_dev.synthetic_people import sample_background, sample_light, sample_person

_SCORED_PARTS = ("knee", "ankle", "shoulder", "elbow", "wrist")
_SCORED_JOINT_NAMES = [f"{side}_{part}" for part in _SCORED_PARTS for side in ("left", "right")]
SCORED_JOINTS = [JOINT[name] for name in _SCORED_JOINT_NAMES]
WIDTH = 960
HEIGHT = 540
MAX_FRAME_COUNT = 70
_MARGIN_M = 0.2  # Between the joints and the border of the image.


@dataclass(frozen=True)
class Domain:
    leg_scale: float = 1
    arm_scale: float = 1
    focal_scale: float = 1
    """The actual focal length divided by the one that the tracker is given."""
    elevation_deg: float = 8


DOMAINS = {
    "source": Domain(),
    "bone length": Domain(leg_scale=1.2, arm_scale=0.85),
    "focal length": Domain(focal_scale=0.4),
    "camera height": Domain(elevation_deg=45),
    "all three": Domain(leg_scale=1.2, arm_scale=0.85, focal_scale=0.4, elevation_deg=45),
}


@dataclass(frozen=True, eq=False)
class Clip:
    stream: Stream  # Its camera is the one that the tracker is given.
    joints_m: np.ndarray  # (F, scored joints, 3) in the actual camera's coordinates
    joints_px: Tensor  # (F, scored joints, 2)


def render_clips(data_directory: Path, clip_names: tuple[str, ...], domain: Domain) -> list[Clip]:
    """Render the start of each CMU motion of `clip_names` in `domain`, each with a different random person."""
    body = load_default_body()
    rng = np.random.default_rng(0)
    motions = load_clips(data_directory / "data/motions/cmu-30fps.tar.xz", body.build_skeleton(body.get_mean_shape()))
    return [_render_clip(body, motions[name][:MAX_FRAME_COUNT], domain, rng) for name in clip_names]


def load_real_walk(data_directory: Path) -> Clip:
    """Load the walk video with its motion-capture joints and its calibration."""
    directory = data_directory / "data/walk-3d"
    ground_truth = np.load(directory / "truth.npz")
    stream = open_capture(directory / "walk.mp4").primary
    stored_names = list(ground_truth["joint_names"])
    columns = [stored_names.index(name.replace("left_", "l_").replace("right_", "r_")) for name in _SCORED_JOINT_NAMES]
    camera = Camera.from_arrays(
        {"intrinsic": ground_truth["intrinsic"], "width": np.array(stream.width), "height": np.array(stream.height)}
    )
    joints_px = torch.tensor(ground_truth["joints_px"][:, columns] + 0.5).float()
    return Clip(replace(stream, camera=camera), ground_truth["joints_camera_mm"][:, columns] / 1000, joints_px)


def _render_clip(body: Body, poses: Pose, domain: Domain, rng: np.random.Generator) -> Clip:
    assumed_camera = create_default_camera(WIDTH, HEIGHT)
    camera = Camera.from_focal_length(domain.focal_scale * float(assumed_camera.intrinsic[0, 0]), WIDTH, HEIGHT)
    person = sample_person(body, rng, domain.leg_scale, domain.arm_scale)
    rotation = Rotation.from_euler("yx", [rng.uniform(0, 360), 180 + domain.elevation_deg], degrees=True)
    poses = transform_poses(poses, _fit_extrinsics(person.skeleton.posed_joints(poses), rotation, camera))
    light = sample_light(rng)
    background = sample_background(rng, WIDTH, HEIGHT)
    frames = [
        Frame(index, person.render_image(poses[index], camera, light, background)) for index in range(len(poses.pelvis))
    ]
    stream = Stream(
        path=Path(),
        names=[str(frame.index) for frame in frames],
        times_s=np.arange(len(frames)) / FPS,
        fps=FPS,
        width=WIDTH,
        height=HEIGHT,
        read=lambda indices: (frames[index] for index in indices),
        files=[],
        camera=assumed_camera,
    )
    joints = person.skeleton.posed_joints(poses)[:, SCORED_JOINTS]
    return Clip(stream, joints.numpy(), camera.project(joints))


def _fit_extrinsics(joints: Tensor, rotation: Rotation, camera: Camera) -> Tensor:
    """Return the (4, 4) transform with `rotation` of the nearest static `camera` that shows all (F, J, 3) `joints`."""
    camera_from_world = torch.eye(4)
    camera_from_world[:3, :3] = torch.tensor(rotation.as_matrix())
    points = (joints @ camera_from_world[:3, :3].T).flatten(0, 1)
    camera_from_world[:3, 3] = -(points.amin(0) + points.amax(0)) / 2
    points = points + camera_from_world[:3, 3]
    min_depths_m = (points[:, :2].abs() + _MARGIN_M) * camera.intrinsic[0, 0] / camera.intrinsic[:2, 2]
    camera_from_world[2, 3] += (min_depths_m.amax(1) - points[:, 2]).max()
    return camera_from_world
