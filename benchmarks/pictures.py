"""Write images of avatars beside the rendered characters that they were trained on, in novel poses."""

from pathlib import Path

import cv2
import numpy as np
import torch
import tyro
from torch.nn.functional import pad

from splatkin import Avatar, Camera, Pose
from splatkin.body import JOINT
from splatkin.capture import Stream, open_capture
from splatkin.io.images import read_image
from splatkin.render import write_images

POSE_NAMES = ("arms_raised", "squat", "fist")
CLOSE_UPS = (("front", "face"), ("front", "hand"), ("fist", "hand"))  # The pose and the body part.
CLOSE_UP_CENTER_JOINTS = {"face": ("left_eye", "right_eye", "head"), "hand": ("right_middle1", "right_thumb3")}
ROW_HEIGHT_PX = 420
MARGIN_PX = 12


def get_novel_pose(stream: Stream, pose_name: str, avatar: Avatar, camera: Camera) -> Pose:
    """Return the pose of the frame `pose_name` of `stream`, moved along its ray from `camera`.

    One camera does not determine a person's height. Scaling the distance gives `avatar` the character's apparent size.
    """
    training_camera = avatar.motion.camera
    assert stream.motion and training_camera
    front_pelvis = stream.motion[stream.names.index("front")].pelvis
    actual_depth_m = training_camera.compute_depths(front_pelvis).median()
    estimated_depth_m = training_camera.compute_depths(avatar.motion.poses.pelvis).median()
    pose = stream.motion[stream.names.index(pose_name)]
    camera_position = camera.camera_from_world.inverse()[:3, 3]
    return Pose(pose.rotations, camera_position.lerp(pose.pelvis, estimated_depth_m / actual_depth_m))


def render_close_up(avatar: Avatar, pose: Pose, camera: Camera, part: str) -> np.ndarray:
    """Render `part`, centered on the joints of `avatar`, whose limb lengths differ slightly from the character's."""
    joints = avatar.skeleton.posed_joints(pose)[[JOINT[name] for name in CLOSE_UP_CENTER_JOINTS[part]]]
    left, top = (camera.project(joints.mean(0)) - camera.width / 2).tolist()
    return avatar.render(camera.crop(left, top, camera.width, camera.height), pose).color.numpy()


def concatenate_images(images: list[np.ndarray], height: int) -> np.ndarray:
    """Resize `images` to `height` and join them from left to right."""
    resized = [
        cv2.resize(image, (round(image.shape[1] * height / len(image)), height), interpolation=cv2.INTER_AREA)
        for image in images
    ]
    return np.hstack(resized)


def stack_rows(rows: list[np.ndarray]) -> torch.Tensor:
    """Join `rows` from top to bottom, padded on the right with white."""
    width = max(row.shape[1] for row in rows)
    return torch.cat([pad(torch.tensor(row), (0, 0, 0, width - row.shape[1]), value=1) for row in rows])


def render_pose_row(character_directory: Path, avatar: Avatar) -> np.ndarray:
    """Return the character and `avatar` side by side in each of `POSE_NAMES`."""
    stream = open_capture(character_directory / "far").primary
    assert stream.camera
    panels = []
    for pose_name in POSE_NAMES:
        [frame] = stream.read([stream.names.index(pose_name)])
        assert frame.mask is not None
        alpha = frame.mask[:, :, None] / np.float32(255)
        target = frame.image / np.float32(255) * alpha + 1 - alpha
        pose = get_novel_pose(stream, pose_name, avatar, stream.camera)
        rendered = avatar.render(stream.camera, pose).color.numpy()
        is_foreground = (rendered.min(2) < 0.95) | (frame.mask > 0)
        left, _, width, _ = cv2.boundingRect(is_foreground.astype(np.uint8))
        columns = slice(max(left - MARGIN_PX, 0), left + width + MARGIN_PX)
        panels += [target[:, columns], rendered[:, columns]]
    return concatenate_images(panels, ROW_HEIGHT_PX)


def render_close_up_rows(character_directory: Path, avatars: list[Avatar]) -> list[np.ndarray]:
    """Return a row of `CLOSE_UPS` for the character, and then one for each of `avatars`."""
    stream = open_capture(character_directory / "far").primary
    target_row = []
    avatar_rows: list[list[np.ndarray]] = [[] for _ in avatars]
    for pose_name, part in CLOSE_UPS:
        stem = character_directory / "far/close" / f"{pose_name}_{part}"
        camera = Camera.load(stem.with_suffix(".npz"))
        target_row.append(read_image(stem.with_suffix(".png")))
        for row, avatar in zip(avatar_rows, avatars, strict=True):
            row.append(render_close_up(avatar, get_novel_pose(stream, pose_name, avatar, camera), camera, part))
    return [concatenate_images(row, ROW_HEIGHT_PX // 2) for row in (target_row, *avatar_rows)]


def main(
    output_directory: Path, character_directories: list[Path], /, avatar_names: tuple[str, ...] = ("standard.avatar",)
) -> None:
    """Write poses.png and close-ups.png.

    Args:
        output_directory: The directory for the two images.
        character_directories: Outputs of recipes/character_takes.py.
        avatar_names: Files in each character directory. poses.png shows the first, and close-ups.png shows all.
    """
    pose_rows = []
    close_up_columns = []
    for directory in character_directories:
        avatars = [Avatar.load(directory / name) for name in avatar_names]
        pose_rows.append(render_pose_row(directory, avatars[0]))
        close_up_columns.append(stack_rows(render_close_up_rows(directory, avatars)))
    write_images(output_directory / "poses.png", [stack_rows(pose_rows)])
    write_images(output_directory / "close-ups.png", [torch.cat(close_up_columns, 1)])


if __name__ == "__main__":
    tyro.cli(main)
