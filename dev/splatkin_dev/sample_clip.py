"""Render the sample clip: a rigged character makes one full turn in front of a static camera, in studio.py's room."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import av
import numpy as np
from scipy.spatial.transform import Rotation

from splatkin_dev.character import Character, load_character, normalize_vectors
from splatkin_dev.studio import HEIGHT_PX, WIDTH_PX, Room, iter_posed_scenes, make_rotation_deg, place_camera

FRAME_COUNT = 150
FPS = 25

ARM_ANGLE_DEG = 40.0  # From the vertical.
SHOULDER_DROP_DEG = 11.0  # Without it, arms lowered from the T-pose look shrugged.
LEG_ANGLE_DEG = 2.5  # A gap between the legs shows their inner sides.
FINGER_SPREADS_DEG = {"Index": 4, "Ring": -3, "Pinky": -7}  # Toward the thumb.


def compute_sway(progress: float, cycle_count: int, phase_rad: float) -> float:
    """Return a sine wave from -1 to 1. An integer `cycle_count` makes the clip loop."""
    return float(np.sin(2 * np.pi * cycle_count * progress + phase_rad))


def compute_heading_deg(progress: float) -> float:
    """Return the heading during one full turn that eases in and out, as a person's does."""
    return 360 * (progress - 0.7 * compute_sway(progress, 1, 0) / (2 * np.pi))


def make_arm_pose(character: Character, side: str, progress: float) -> dict[str, Rotation]:
    side_sign = 1 if side == "Left" else -1
    rest_direction = character.get_bone_direction(f"{side}Arm", f"{side}ForeArm")
    rest_angle_deg = np.degrees(np.arctan2(abs(rest_direction[0]), -rest_direction[1]))
    lift_deg = ARM_ANGLE_DEG - rest_angle_deg + SHOULDER_DROP_DEG + 2 * compute_sway(progress, 2, side_sign)
    elbow_axis = normalize_vectors(np.cross(rest_direction, [0, 0, 1]))
    swing_deg = 2.5 * compute_sway(progress, 3, 1.3 * side_sign)
    elbow_deg = 6 + 3 * compute_sway(progress, 2, 2 + side_sign)
    return {
        f"{side}Shoulder": make_rotation_deg(z=-side_sign * SHOULDER_DROP_DEG),
        f"{side}Arm": make_rotation_deg(x=swing_deg) * make_rotation_deg(z=side_sign * lift_deg),
        f"{side}ForeArm": Rotation.from_rotvec(elbow_axis * elbow_deg, degrees=True),
    }


def make_finger_pose(character: Character, side: str, spreads_deg: Mapping[str, float]) -> dict[str, Rotation]:
    hand_axis = character.get_bone_direction(f"{side}Hand", f"{side}HandMiddle1")
    knuckle_axis = character.get_bone_direction(f"{side}HandPinky1", f"{side}HandIndex1")
    spread_axis = normalize_vectors(np.cross(hand_axis, knuckle_axis))
    return {
        f"{side}Hand{finger}1": Rotation.from_rotvec(spread_axis * spread_deg, degrees=True)
        for finger, spread_deg in spreads_deg.items()
    }


def make_body_pose(character: Character, progress: float, heading_deg: float) -> dict[str, Rotation]:
    """Return a swaying A-pose, as rotations by the character's joint names."""
    hip_roll_deg = 1.2 * compute_sway(progress, 3, 0)
    pose = {
        "Hips": make_rotation_deg(y=heading_deg) * make_rotation_deg(z=hip_roll_deg),
        # The legs and spine cancel the roll of the hips, so the body stays upright over its feet.
        "LeftUpLeg": make_rotation_deg(z=LEG_ANGLE_DEG - hip_roll_deg),
        "RightUpLeg": make_rotation_deg(z=-LEG_ANGLE_DEG - hip_roll_deg),
        "LeftFoot": make_rotation_deg(y=6, z=-LEG_ANGLE_DEG),
        "RightFoot": make_rotation_deg(y=-6, z=LEG_ANGLE_DEG),
        "Spine": make_rotation_deg(
            x=0.8 * compute_sway(progress, 2, 1), y=2 * compute_sway(progress, 2, 0), z=-1.4 * hip_roll_deg
        ),
        "Head": make_rotation_deg(
            x=1.5 * compute_sway(progress, 3, 2), y=5 * compute_sway(progress, 2, 0), z=compute_sway(progress, 1, 0)
        ),
    }
    for side in ("Left", "Right"):
        pose |= make_arm_pose(character, side, progress) | make_finger_pose(character, side, FINGER_SPREADS_DEG)
    return pose


def render_frames(character: Character, progress_values: Iterable[float]) -> Iterator[np.ndarray]:
    """Yield one sRGB frame for each of `progress_values`, which are 0 at the clip's start and 1 at its end."""
    room = Room(place_camera(character.height_m))
    poses = (make_body_pose(character, progress, compute_heading_deg(progress)) for progress in progress_values)
    for posed in iter_posed_scenes(character, poses):
        image_srgb, _ = room.render(posed)
        yield image_srgb


def write_video(frames_srgb: Iterable[np.ndarray], path: Path) -> None:
    # x264's output depends on its thread count, so the count is fixed.
    options = {"crf": "17", "preset": "slow", "threads": "1"}
    options |= {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}
    with av.open(str(path), "w", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", FPS, options=options)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = WIDTH_PX, HEIGHT_PX, "yuv420p"
        for pixels in frames_srgb:
            # The encoder's default conversion would use BT.601 and contradict the tags.
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p", dst_colorspace="ITU709")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_sample_clip(character_glb: Path, output_mp4: Path, /) -> None:
    """Render a character making one full turn in an A-pose.

    Args:
        character_glb: A rigged character from the VALID library, as binary glTF.
        output_mp4: The video file to write.
    """
    character = load_character(character_glb)
    write_video(render_frames(character, np.arange(FRAME_COUNT) / FRAME_COUNT), output_mp4)
