"""Render ground truth of a rigged character, in studio.py's room and the directory layout of docs/formats.md.

train/  One full turn with the fingers spread. Besides images/ and masks/ it has normals/ (0.5 + 0.5 n, with x right,
        y up and z toward the camera) and depths/ (z in millimeters), both at pixel centers and zero off the person.
test/   Headings between the training headings, in similar but not identical poses.
far/    Novel poses, by name. poses.npz has them for splatkin's body, and close/ has close-ups of the face and the
        right hand on white, each with its camera.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from splatkin.body import JOINT, JOINT_NAMES, PARENTS, Body, Pose, load_default_body
from splatkin.body.landmarks import HAND_FINGERS, LEFT_HAND, RIGHT_HAND
from splatkin.camera import Camera
from splatkin.motion import Motion
from splatkin.motion.model import DEFAULT_FPS
from splatkin_dev.character import Character, load_character, normalize_vectors
from splatkin_dev.sample_clip import make_body_pose, make_finger_pose
from splatkin_dev.studio import (
    PosedScene,
    Room,
    StudioCamera,
    iter_posed_scenes,
    make_rotation_deg,
    place_camera,
    render_on_white,
    trace_geometry,
)

type CharacterPose = dict[str, Rotation]  # By the character's joint names, as `Character.pose_mesh` takes them.

TRAIN_FRAME_COUNT = 48
TEST_FRAME_COUNT = 8
FRAME_NUMBER_STEP = 4  # Between the numbers in consecutive file names.
TEST_PROGRESS_OFFSET = 0.15  # Puts every sway of the test poses out of phase with the training poses.
NOVEL_HEADING_DEG = -20.0  # With this sign, a right hand that is held forward does not overlap the body.
LIGHT_RAY_COUNT = 96

CLOSE_UP_SIZE_PX = 384
# For each close-up: the joints at its center, and its width in meters.
CLOSE_UPS = {"face": (("LeftEye", "RightEye", "Head"), 0.34), "hand": (("RightHandMiddle1", "RightHandThumb3"), 0.26)}

SIDES = ("Left", "Right")
FINGER_SPREADS_DEG = {"Thumb": 12, "Index": 16, "Middle": 2, "Ring": -12, "Pinky": -28}
# The rig has no twist bones, so rotating the palm forward at a single joint would collapse the skin there.
PALM_TWISTS_DEG = {"Arm": -40, "ForeArm": -27, "Hand": -15}

_CENTER_JOINTS = {
    "pelvis": "Hips", "spine1": "Spine", "spine2": "Spine1", "spine3": "Spine2", "neck": "Neck", "head": "Head",
}  # fmt: skip
_SIDE_JOINTS = {
    "hip": "UpLeg", "knee": "Leg", "ankle": "Foot", "foot": "ToeBase",
    "collar": "Shoulder", "shoulder": "Arm", "elbow": "ForeArm", "wrist": "Hand",
    **{f"{finger}{number}": f"Hand{finger.title()}{number}" for finger in HAND_FINGERS for number in (1, 2, 3, 4)},
}  # fmt: skip
# The character's joint for each joint of splatkin's body. The jaw and eyes have none, and follow the head.
CHARACTER_JOINTS = _CENTER_JOINTS | {
    f"{side.lower()}_{body_joint}": side + character_joint
    for side in SIDES
    for body_joint, character_joint in _SIDE_JOINTS.items()
}
# The joint at the end of each bone. The torso, head and feet are omitted: at rest they are upright or level in both
# bodies, and their bones differ only by where each rig places its joints inside the mesh.
BONE_ENDS = {
    "hip": "knee", "knee": "ankle", "collar": "shoulder", "shoulder": "elbow", "elbow": "wrist", "wrist": "middle1",
    **{f"{finger}{number}": f"{finger}{number + 1}" for finger in HAND_FINGERS for number in (1, 2, 3)},
}  # fmt: skip


def mirror_to_both_sides(left_rotations: Mapping[str, Rotation]) -> CharacterPose:
    """Return `left_rotations`, whose joint names have no side, for the left side and mirrored for the right."""
    return {
        side + joint: Rotation.from_rotvec(rotation.as_rotvec() * signs)
        for side, signs in zip(SIDES, [(1, 1, 1), (1, -1, -1)], strict=True)
        for joint, rotation in left_rotations.items()
    }


def make_training_pose(character: Character, progress: float, heading_deg: float) -> CharacterPose:
    """Return the sample clip's A-pose, with the palms forward and the fingers spread."""
    pose = make_body_pose(character, progress, heading_deg)
    twists = {joint: make_rotation_deg(x=angle_deg) for joint, angle_deg in PALM_TWISTS_DEG.items()}
    for joint, twist in mirror_to_both_sides(twists).items():
        pose[joint] = pose.get(joint, Rotation.identity()) * twist
    for side in SIDES:
        pose |= make_finger_pose(character, side, FINGER_SPREADS_DEG)
    return pose


def make_fist_pose() -> CharacterPose:
    """Return the rotations of a left fist, for `mirror_to_both_sides`."""
    curls = {
        f"Hand{finger}{number}": make_rotation_deg(z=-curl_deg)
        for finger in ("Index", "Middle", "Ring", "Pinky")
        for number, curl_deg in enumerate((72, 92, 55), 1)
    }
    # The thumb rotates away from the palm, then folds across the outside of the fingers.
    return curls | {
        "HandThumb1": make_rotation_deg(x=30) * make_rotation_deg(y=8),
        "HandThumb2": make_rotation_deg(x=8, y=16),
        "HandThumb3": make_rotation_deg(x=25, y=50, z=10),
    }


def make_novel_poses(character: Character) -> dict[str, CharacterPose]:
    """Return poses by name, in natural sort order, which is the order in which a directory's frames are read."""
    standing = make_training_pose(character, 0, NOVEL_HEADING_DEG)
    raised = {
        "Shoulder": make_rotation_deg(z=18),
        "Arm": make_rotation_deg(y=-12) * make_rotation_deg(z=36) * make_rotation_deg(x=-45),
        "ForeArm": make_rotation_deg(y=-15) * make_rotation_deg(x=-20),
        "Hand": make_rotation_deg(x=-10),
    }
    fists = {
        "Shoulder": make_rotation_deg(z=-6),
        "Arm": make_rotation_deg(y=-25) * make_rotation_deg(z=-35) * make_rotation_deg(x=-65),
        "ForeArm": make_rotation_deg(y=-105),
        "Hand": make_rotation_deg(z=8),
    }
    # The angles of the squat, from the vertical.
    lean_deg = 25
    thigh_deg = 70
    shin_deg = 28
    thigh_yaw = make_rotation_deg(y=16)
    reaching_arm = make_rotation_deg(x=-lean_deg) * make_rotation_deg(y=-58) * make_rotation_deg(z=-20)
    squat = {
        "UpLeg": make_rotation_deg(x=-lean_deg) * thigh_yaw * make_rotation_deg(x=-thigh_deg, z=3),
        "Leg": make_rotation_deg(x=thigh_deg + shin_deg),
        "Foot": make_rotation_deg(x=-shin_deg),
        "Shoulder": make_rotation_deg(y=-10, z=-4),
        "Arm": reaching_arm * make_rotation_deg(x=-30),
        "ForeArm": make_rotation_deg(y=-25) * make_rotation_deg(x=-30),
        "Hand": make_rotation_deg(x=-15) * make_rotation_deg(z=15),
    }
    leaning = {
        "Hips": make_rotation_deg(y=NOVEL_HEADING_DEG) * make_rotation_deg(x=lean_deg),
        "Spine": make_rotation_deg(x=4),
        "Neck": make_rotation_deg(x=-12),
        "Head": make_rotation_deg(x=-12),
    }
    return {
        "arms_raised": standing | mirror_to_both_sides(raised),
        "fist": standing | mirror_to_both_sides(fists | make_fist_pose()),
        "front": make_training_pose(character, 0, 0),
        "squat": standing | mirror_to_both_sides(squat) | leaning,
    }


def compute_world_from_rest(character: Character, pose: CharacterPose) -> dict[str, np.ndarray]:
    """Return each joint's (4, 4) transform, with the character on the floor as in `iter_posed_scenes`."""
    transforms = character.compute_posed_from_rest(pose)
    transforms[:, 1, 3] -= character.pose_mesh(pose)[0][:, 1].min()
    return dict(zip(character.joint_names, transforms, strict=True))


def compute_rest_alignments(character: Character, body: Body) -> list[Rotation]:
    """Return, for each joint of `body`, the world rotation from its bone's rest direction to the character's."""
    points_m = dict(zip(JOINT_NAMES, body.joint_template.numpy(), strict=True))
    for side, hand in (("left", LEFT_HAND), ("right", RIGHT_HAND)):
        tips_m = body.landmarks.template[hand][4::4].numpy()
        points_m |= {f"{side}_{finger}4": tip_m for finger, tip_m in zip(HAND_FINGERS, tips_m, strict=True)}

    alignments: list[Rotation] = []
    for name, parent in zip(JOINT_NAMES, PARENTS, strict=True):
        side, _, part = name.rpartition("_")
        if part not in BONE_ENDS:
            alignments.append(Rotation.identity())
            continue
        # The shortest swing adds no twist to the parent's. For the wrist, the axis across the palm sets the twist.
        axes = [(name, f"{side}_{BONE_ENDS[part]}")]
        if part == "wrist":
            axes.append((f"{side}_pinky1", f"{side}_index1"))
        rest_directions = [normalize_vectors(points_m[end] - points_m[start]) for start, end in axes]
        body_directions = alignments[parent].apply(rest_directions)
        character_directions = [
            character.get_bone_direction(CHARACTER_JOINTS[start], CHARACTER_JOINTS[end]) for start, end in axes
        ]
        alignments.append(Rotation.align_vectors(character_directions, body_directions)[0] * alignments[parent])
    return alignments


def retarget_pose(character: Character, body: Body, pose: CharacterPose) -> Pose:
    """Return the pose of `body`, scaled to the height of `character`, that matches the character's `pose`."""
    transforms = compute_world_from_rest(character, pose)
    world_rotations = [
        Rotation.from_matrix(transforms[CHARACTER_JOINTS.get(name, "Head")][:3, :3]) * alignment
        for name, alignment in zip(JOINT_NAMES, compute_rest_alignments(character, body), strict=True)
    ]
    local_rotations = [
        rotation if parent < 0 else world_rotations[parent].inv() * rotation
        for rotation, parent in zip(world_rotations, PARENTS, strict=True)
    ]
    # The rigs place their roots differently, so the pelvis is located with both at rest on the floor, torsos aligned.
    joints_m = (body.joint_template * character.height_m / body.vertices.template[:, 1].max()).numpy()
    forward_offsets_m = [
        character.get_joint_position(CHARACTER_JOINTS[name])[2] - joints_m[JOINT[name], 2]
        for name in ("left_hip", "left_shoulder")
    ]
    pelvis_m = transforms["Hips"][:3] @ np.append(joints_m[JOINT["pelvis"]] + (0, 0, np.mean(forward_offsets_m)), 1)
    rotvecs = Rotation.concatenate(local_rotations).as_rotvec()
    return Pose(torch.tensor(rotvecs).float(), torch.tensor(pelvis_m).float())


def to_splatkin_camera(camera: StudioCamera) -> Camera:
    intrinsic = np.diag([camera.focal_length_px, camera.focal_length_px, 1])
    intrinsic[:2, 2] = camera.principal_point_px
    world_from_camera = np.eye(4)
    world_from_camera[:3] = np.column_stack([camera.world_from_camera.as_matrix(), camera.position_m])
    return Camera(torch.tensor(intrinsic).float(), torch.tensor(world_from_camera).inverse().float(), *camera.size_px)


def write_camera(camera: StudioCamera, path: Path) -> None:
    np.savez(path, **to_splatkin_camera(camera).to_arrays())


def write_png(pixels: np.ndarray, directory: Path, name: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(directory / f"{name}.png", compress_level=3)


def write_frame(room: Room, posed: PosedScene, directory: Path, name: str) -> None:
    image_srgb, coverage = room.render(posed)
    write_png(image_srgb, directory / "images", name)
    write_png(np.round(255 * coverage).astype(np.uint8), directory / "masks", name)


def write_geometry_maps(camera: StudioCamera, posed: PosedScene, directory: Path, name: str) -> None:
    depths_m, normals = trace_geometry(posed, camera)
    encoded_normals = np.where(depths_m[..., None] > 0, 0.5 + normals * np.float32([0.5, -0.5, -0.5]), 0)
    write_png(np.round(255 * encoded_normals).astype(np.uint8), directory / "normals", name)
    write_png(np.round(1000 * depths_m).astype(np.uint16), directory / "depths", name)


def write_sequence(
    character: Character, poses: list[CharacterPose], room: Room, directory: Path, *, write_maps: bool
) -> None:
    for frame_index, posed in enumerate(iter_posed_scenes(character, poses, LIGHT_RAY_COUNT)):
        name = f"image_{FRAME_NUMBER_STEP * frame_index:04d}"
        write_frame(room, posed, directory, name)
        if write_maps:
            write_geometry_maps(room.camera, posed, directory, name)
    write_camera(room.camera, directory / "cameras.npz")


def create_close_up_cameras(character: Character, pose: CharacterPose, camera: StudioCamera) -> dict[str, StudioCamera]:
    transforms = compute_world_from_rest(character, pose)
    cameras = {}
    for part, (joints, width_m) in CLOSE_UPS.items():
        positions_m = [transforms[joint][:3] @ np.append(character.get_joint_position(joint), 1) for joint in joints]
        cameras[part] = camera.crop_around(np.mean(positions_m, 0), width_m, CLOSE_UP_SIZE_PX)
    return cameras


def write_novel_poses(character: Character, directory: Path) -> None:
    poses = make_novel_poses(character)
    max_height_m = max(np.ptp(character.pose_mesh(pose)[0][:, 1]) for pose in poses.values())
    room = Room(place_camera(max_height_m))
    posed_scenes = iter_posed_scenes(character, poses.values(), LIGHT_RAY_COUNT)
    for (name, pose), posed in zip(poses.items(), posed_scenes, strict=True):
        write_frame(room, posed, directory, name)
        for part, camera in create_close_up_cameras(character, pose, room.camera).items():
            write_png(render_on_white(posed, camera), directory / "close", f"{name}_{part}")
            write_camera(camera, directory / "close" / f"{name}_{part}.npz")
    write_camera(room.camera, directory / "cameras.npz")
    body_poses = Pose.stack([retarget_pose(character, load_default_body(), pose) for pose in poses.values()])
    is_detected = torch.ones(len(poses), dtype=torch.bool)
    motion = Motion(body_poses, DEFAULT_FPS, is_detected, body="valid", camera=to_splatkin_camera(room.camera))
    motion.save(directory / "poses.npz")


def write_character_takes(character_glb: Path, output_directory: Path, /) -> None:
    """Render a character's turn for training, and similar and novel poses for testing.

    Args:
        character_glb: A rigged character from the VALID library, as binary glTF.
        output_directory: The directory in which to write train/, test/ and far/.
    """
    character = load_character(character_glb)
    room = Room(place_camera(character.height_m))
    progress_values = np.arange(TRAIN_FRAME_COUNT) / TRAIN_FRAME_COUNT
    test_progress_values = progress_values[:: TRAIN_FRAME_COUNT // TEST_FRAME_COUNT] + 0.5 / TRAIN_FRAME_COUNT
    training_poses = [make_training_pose(character, progress, 360 * progress) for progress in progress_values]
    test_poses = [
        make_training_pose(character, progress + TEST_PROGRESS_OFFSET, 360 * progress)
        for progress in test_progress_values
    ]
    write_sequence(character, training_poses, room, output_directory / "train", write_maps=True)
    write_sequence(character, test_poses, room, output_directory / "test", write_maps=False)
    write_novel_poses(character, output_directory / "far")
