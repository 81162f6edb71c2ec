"""Render the inputs of face_inset.py: a character's turn, close-up photos in different lighting, and ground truth."""

from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from splatkin_dev.character import Character, load_character
from splatkin_dev.character_takes import (
    LIGHT_RAY_COUNT,
    create_close_up_cameras,
    make_training_pose,
    write_camera,
    write_png,
    write_sequence,
)
from splatkin_dev.studio import (
    PosedScene,
    Room,
    StudioCamera,
    encode_srgb,
    encode_unpremultiplied_srgb,
    iter_posed_scenes,
    make_rotation_deg,
    place_camera,
    trace_body,
)

TRAINING_FRAME_COUNT = 36
TEST_YAWS_DEG = (-65, -45, -18, 20, 45, 65)
PHOTO_YAWS_DEG = {"front": -3, "left": 29, "right": -35}
# For the photos, the character turns its side to the studio's window, and the light is warmer and dimmer.
PHOTO_HEADING_DEG = 35
PHOTO_TINT = np.array([1.0, 0.8, 0.55])
PHOTO_DISTANCE_M = 0.7
PHOTO_FOCAL_LENGTH_PX = 1150
PHOTO_BACKGROUND_LINEAR = (0.1, 0.16, 0.3)


def render_photo(posed: PosedScene, eye_center_m: np.ndarray, yaw_deg: float) -> np.ndarray:
    rotation = make_rotation_deg(y=PHOTO_HEADING_DEG + yaw_deg) * make_rotation_deg(x=-5) * make_rotation_deg(z=4)
    position_m = eye_center_m + rotation.apply([0.01, -0.02, PHOTO_DISTANCE_M])
    camera = StudioCamera(position_m, rotation * make_rotation_deg(x=180), PHOTO_FOCAL_LENGTH_PX)
    colors, coverage = trace_body(posed, camera)
    return encode_srgb(colors * PHOTO_TINT + (1 - coverage) * PHOTO_BACKGROUND_LINEAR)


def write_photos(character: Character, output_directory: Path) -> None:
    [posed] = iter_posed_scenes(character, [make_training_pose(character, 0.3, PHOTO_HEADING_DEG)])
    rest_eye_center_m = (character.get_joint_position("LeftEye") + character.get_joint_position("RightEye")) / 2
    eye_center_m = make_rotation_deg(y=PHOTO_HEADING_DEG).apply(rest_eye_center_m)
    for name, yaw_deg in PHOTO_YAWS_DEG.items():
        photo = render_photo(posed, eye_center_m, yaw_deg)
        Image.fromarray(photo).save(output_directory / f"{name}.jpg", quality=92)


def main(character_glb: Path, output_directory: Path, /) -> None:
    """Render a scene for face_inset.py.

    Args:
        character_glb: A rigged character.
        output_directory: The directory for train/, test/, close/ and the photos.
    """
    character = load_character(character_glb)
    room = Room(place_camera(character.height_m))
    training_poses = [
        make_training_pose(character, index / TRAINING_FRAME_COUNT, 360 * index / TRAINING_FRAME_COUNT)
        for index in range(TRAINING_FRAME_COUNT)
    ]
    test_poses = [make_training_pose(character, 0.15 + yaw_deg / 360, yaw_deg) for yaw_deg in TEST_YAWS_DEG]
    write_sequence(character, training_poses, room, output_directory / "train", write_maps=False)
    write_sequence(character, test_poses, room, output_directory / "test", write_maps=False)
    write_photos(character, output_directory)
    posed_scenes = iter_posed_scenes(character, test_poses, LIGHT_RAY_COUNT)
    for index, (pose, posed) in enumerate(zip(test_poses, posed_scenes, strict=True)):
        camera = create_close_up_cameras(character, pose, room.camera)["face"]
        colors, coverage = trace_body(posed, camera)
        unpremultiplied = encode_unpremultiplied_srgb(colors, coverage)
        write_png(np.dstack([unpremultiplied, np.uint8(255 * coverage + 0.5)]), output_directory / "close", str(index))
        write_camera(camera, output_directory / f"close/{index}.npz")


if __name__ == "__main__":
    tyro.cli(main)
