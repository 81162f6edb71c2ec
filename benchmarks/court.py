"""Render scenes in GalaBasketball's layout: rigged characters, ray traced with shadows from seven cameras."""

import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import tyro
from scipy.spatial.transform import Rotation

from splatkin import Motion
from splatkin.body import JOINT
from splatkin_dev.character import Character, load_character, normalize_vectors
from splatkin_dev.studio import (
    PosedScene,
    StudioCamera,
    build_scene,
    encode_unpremultiplied_srgb,
    gather_light,
    load_albedo,
    set_vertex_light,
    trace_body,
)

PLAYER_COUNTS = (1, 2, 10)
PLAYERS_PER_ROW = 4
PLAYER_SPACING_M = 1.5
HEADING_STEP_RAD = 2.4  # Between consecutive players.

FRAME_COUNT = 14
NOVEL_FRAME_COUNT = 6
FRAME_STEP = 4
CLIP_NAMES = ("006_02", "006_03", "006_04", "006_05", "006_06", "006_07", "006_08", "006_09", "006_10", "006_11")
NOVEL_CLIP_NAME = "006_14"

WIDTH_PX = 960
HEIGHT_PX = 540
FOCAL_LENGTH_PX = 1050.0
CAMERA_DISTANCE_M = 7.5
TRAINING_CAMERA_COUNT = 6
BOX_MARGIN_PX = 12
LIGHT_RAY_COUNT = 48
COURT_SRGB = np.array([196, 160, 112], np.uint8)
MIRROR_X = np.array([-1, 1, 1])  # Between our right-handed world and the layout's left-handed one, which is Unity's.

_CENTER_JOINTS = {
    "Hips": "pelvis", "Spine": "spine1", "Spine1": "spine2", "Spine2": "spine3",
    "Neck": "neck", "Head": "head", "HeadEnd": None,
}  # fmt: skip
_LIMB_JOINTS = {
    "UpLeg": "hip", "Leg": "knee", "Foot": "ankle", "ToeBase": None, "ToeEnd": None,
    "Shoulder": "collar", "Arm": "shoulder", "ForeArm": "elbow", "Hand": "wrist", "HandMiddle1": None,
}  # fmt: skip
# The rig's 27 joints, each with the joint of splatkin's body that supplies its rotation, if any.
RIG_JOINTS = _CENTER_JOINTS | {
    side + rig_joint: None if body_joint is None else f"{side.lower()}_{body_joint}"
    for side in ("Left", "Right")
    for rig_joint, body_joint in _LIMB_JOINTS.items()
}


def create_camera(azimuth_rad: float, height_m: float) -> StudioCamera:
    position_m = np.array([CAMERA_DISTANCE_M * np.sin(azimuth_rad), height_m, CAMERA_DISTANCE_M * np.cos(azimuth_rad)])
    forward = normalize_vectors(np.array([0, 0.8, 0]) - position_m)
    right = normalize_vectors(np.cross(forward, [0, 1, 0]))
    rotation = Rotation.from_matrix(np.stack([right, np.cross(forward, right), forward], 1))
    return StudioCamera(position_m, rotation, FOCAL_LENGTH_PX, (WIDTH_PX, HEIGHT_PX), (WIDTH_PX / 2, HEIGHT_PX / 2))


def create_cameras() -> list[StudioCamera]:
    """Return six training cameras in a ring, alternately low and high, and a test camera between two of them."""
    ring = [create_camera(index * np.pi / 3, 2.8 if index % 2 else 1.5) for index in range(TRAINING_CAMERA_COUNT)]
    return [*ring, create_camera(np.pi / 6, 2.0)]


def write_rows(path: Path, rows: list) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, np.atleast_1d(row).tolist())) + "\n" for row in rows))


def write_camera(path: Path, camera: StudioCamera) -> None:
    rotation = Rotation.from_matrix(np.diag(MIRROR_X) @ camera.world_from_camera.as_matrix() @ np.diag([1, -1, 1]))
    vertical_fov_deg = np.degrees(2 * np.arctan(HEIGHT_PX / 2 / FOCAL_LENGTH_PX))
    intrinsics = [vertical_fov_deg, WIDTH_PX, HEIGHT_PX]
    write_rows(path, [intrinsics, MIRROR_X * camera.position_m, rotation.as_quat(), [1, 1, 1]])


def encode_joint(position_m: np.ndarray, rotation: Rotation) -> list:
    """Return a joint's three rows, in Unity's axes: position, Euler angles in degrees, and scale."""
    y, x, z = Rotation.from_rotvec(-MIRROR_X * rotation.as_rotvec()).as_euler("YXZ", degrees=True)
    return [MIRROR_X * position_m, [x, y, z], [1, 1, 1]]


def find_rig_parent(character: Character, joint_name: str) -> int:
    """Return the index in `RIG_JOINTS` of the nearest ancestor of `joint_name` that is in it, or -1 if none is."""
    ancestor = character.parents.get(character.joint_names.index(joint_name))
    while ancestor is not None and character.joint_names[ancestor] not in RIG_JOINTS:
        ancestor = character.parents.get(ancestor)
    return -1 if ancestor is None else list(RIG_JOINTS).index(character.joint_names[ancestor])


def write_rig(directory: Path, character: Character) -> None:
    parents = [find_rig_parent(character, name) for name in RIG_JOINTS]
    positions_m = [character.get_joint_position(name) for name in RIG_JOINTS]
    rows = []
    for position_m, parent in zip(positions_m, parents, strict=True):
        offset_m = position_m - positions_m[parent] if parent >= 0 else position_m
        rows += encode_joint(offset_m, Rotation.identity())
    write_rows(directory / "jointParent.txt", parents)
    write_rows(directory / "tpose.txt", rows)


def merge_meshes(players: list[Character]) -> Character:
    """Return one character for all `players`. Only its faces, texture coordinates and texture atlas are valid."""
    textures_by_id = {id(player.texture_srgb): player.texture_srgb for player in players}
    faces = []
    uvs = []
    vertex_count = 0
    for player in players:
        atlas_column = list(textures_by_id).index(id(player.texture_srgb))
        uvs.append((player.uvs + np.array([atlas_column, 0])) / (len(textures_by_id), 1))
        faces.append(player.faces + vertex_count)
        vertex_count += len(player.uvs)
    tiles = [cv2.resize(texture, (1024, 1024), interpolation=cv2.INTER_AREA) for texture in textures_by_id.values()]
    return replace(players[0], faces=np.concatenate(faces), uvs=np.concatenate(uvs), texture_srgb=np.hstack(tiles))


def render_frame(posed: PosedScene, camera: StudioCamera, vertices_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 image and mask. Only the bounding box of `vertices_m` is traced."""
    points_m = camera.world_from_camera.inv().apply(vertices_m[::20] - camera.position_m)
    points_px = camera.focal_length_px * points_m[:, :2] / points_m[:, 2:] + camera.principal_point_px
    left, top = (points_px.min(0) - BOX_MARGIN_PX).clip(0, camera.size_px).astype(int).tolist()
    right, bottom = (points_px.max(0) + BOX_MARGIN_PX).clip(0, camera.size_px).astype(int).tolist()
    box_camera = replace(
        camera, size_px=(right - left, bottom - top), principal_point_px=(WIDTH_PX / 2 - left, HEIGHT_PX / 2 - top)
    )
    colors = np.zeros((HEIGHT_PX, WIDTH_PX, 3), np.float32)
    coverage = np.zeros((HEIGHT_PX, WIDTH_PX, 1), np.float32)
    colors[top:bottom, left:right], coverage[top:bottom, left:right] = trace_body(posed, box_camera)
    image = coverage * encode_unpremultiplied_srgb(colors, coverage) + (1 - coverage) * COURT_SRGB
    return image.round().astype(np.uint8), (255 * coverage).round().astype(np.uint8)


def compute_floor_positions(player_count: int) -> np.ndarray:
    """Return (players, 3) positions in meters, in staggered rows that are centered on the origin."""
    rows, columns = np.divmod(np.arange(player_count), PLAYERS_PER_ROW)
    positions_m = PLAYER_SPACING_M * np.column_stack([columns + rows % 2 / 2, np.zeros(player_count), rows])
    return positions_m - positions_m.mean(0)


def make_rig_pose(motion: Motion, frame_index: int, heading_rad: float) -> dict[str, Rotation]:
    rotvecs = motion[min(frame_index, len(motion) - 1)].rotations.numpy()
    pose = {
        rig_joint: Rotation.from_rotvec(rotvecs[JOINT[body_joint]] if body_joint else np.zeros(3))
        for rig_joint, body_joint in RIG_JOINTS.items()
    }
    pose["Hips"] = Rotation.from_euler("y", heading_rad) * pose["Hips"]
    return pose


def write_scene(
    directory: Path, players: list[Character], motions: list[Motion], frame_count: int, first_camera_index: int
) -> None:
    """Write the cameras, poses, images and masks of `players`, who perform `motions` without root translation."""
    merged_mesh = merge_meshes(players)
    albedo = load_albedo(merged_mesh)
    floor_positions_m = compute_floor_positions(len(players))
    cameras = dict(enumerate(create_cameras()[first_camera_index:], first_camera_index))
    for camera_index, camera in cameras.items():
        write_camera(directory / f"camera/{camera_index}.txt", camera)
        (directory / str(camera_index)).mkdir(exist_ok=True)

    for frame_index in range(0, FRAME_STEP * frame_count, FRAME_STEP):
        pose_rows = []
        posed_meshes = []
        for player_index, (player, motion) in enumerate(zip(players, motions, strict=True)):
            pose = make_rig_pose(motion, frame_index, HEADING_STEP_RAD * player_index)
            vertices_m, normals = player.pose_mesh(pose)
            translation_m = floor_positions_m[player_index] - (0, vertices_m[:, 1].min(), 0)
            posed_meshes.append((vertices_m + translation_m, normals))
            for rotation in pose.values():
                pose_rows += encode_joint(player.get_joint_position("Hips") + translation_m, rotation)
        write_rows(directory / f"pose/{frame_index:04d}.txt", pose_rows)

        vertices_m, normals = map(np.concatenate, zip(*posed_meshes, strict=True))
        scene = build_scene(merged_mesh, vertices_m)
        vertex_light = np.concatenate([gather_light(scene, *mesh, LIGHT_RAY_COUNT)[0] for mesh in posed_meshes])
        set_vertex_light(scene, vertex_light)
        posed = PosedScene(scene, albedo, normals, light_ray_count=0)
        for camera_index, camera in cameras.items():
            image, mask = render_frame(posed, camera, vertices_m)
            cv2.imwrite(str(directory / f"{camera_index}/{frame_index:04d}.png"), image[:, :, ::-1])
            cv2.imwrite(str(directory / f"{camera_index}/{frame_index:04d}_mask.png"), mask)


def load_characters(directory: Path) -> list[Character]:
    """Load the characters in `directory`, scaled to one hip height because the layout has one rig for all players."""
    characters = [load_character(path) for path in sorted(directory.glob("*.glb"), reverse=True)]
    hip_height_m = characters[0].get_joint_position("Hips")[1]
    scaled = []
    for character in characters:
        scale = hip_height_m / character.get_joint_position("Hips")[1]
        scaled.append(replace(character, vertices_m=scale * character.vertices_m, joints_m=scale * character.joints_m))
    return scaled


def load_motions(archive_path: Path, clip_names: list[str]) -> list[Motion]:
    with tarfile.open(archive_path) as archive, tempfile.TemporaryDirectory() as directory:
        archive.extractall(directory, filter="data")
        return [Motion.load(next(Path(directory).rglob(f"{name}.bvh"))) for name in clip_names]


def main(data_directory: Path, output_directory: Path, /, players: tuple[int, ...] = PLAYER_COUNTS) -> None:
    """Render the scenes for basketball.py.

    Args:
        data_directory: The directory that contains data/.
        output_directory: The directory for model/, and for a scene and a held-out motion for each player count.
        players: The player count of each scene.
    """
    characters = load_characters(data_directory / "data/characters")
    write_rig(output_directory / "model", characters[0])
    archive_path = data_directory / "data/motions/cmu-30fps.tar.xz"
    *motions, novel_motion = load_motions(archive_path, [*CLIP_NAMES, NOVEL_CLIP_NAME])
    for count in players:
        team = [characters[index % len(characters)] for index in range(count)]
        novel_motions = [novel_motion.limit_fps(10)] * count
        write_scene(output_directory / f"players-{count}", team, motions[:count], FRAME_COUNT, first_camera_index=0)
        write_scene(output_directory / f"novel-{count}", team, novel_motions, NOVEL_FRAME_COUNT, TRAINING_CAMERA_COUNT)


if __name__ == "__main__":
    tyro.cli(main)
