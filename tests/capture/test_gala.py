"""The GalaBasketball reader, tested on a scene computed in Unity's left-handed axes without the reader's code."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatkin import SplatkinError, create, track_motion
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.capture.people import select_person
from splatkin.track import RefinementSettings
from splatkin.train import Settings

WIDTH, HEIGHT = 200, 150
FOV_DEG = 40
FRAME_COUNT = 4
CAMERA_COUNT = 7
COURT_BGR = (60, 120, 180)
UNIT_SCALE = (1, 1, 1)
ANGLES_DEG = {"hips": (5, 160, -4), "left_shoulder": (10, 20, 50), "left_elbow": (0, 70, 0), "right_knee": (60, 0, 0)}
ROOT_POSITIONS = ((-0.5, 1.0, 0), (0.6, 1.0, 0.8))  # One per player.


def build_rig():
    """Map each joint name to its parent's name and its offset from it. The rig faces +z, so its left is at -x."""
    rig = {
        "hips": (None, (0, 1.0, 0)),
        "back": ("hips", (0, 0.1, 0)),
        "ribs": ("back", (0, 0.15, 0)),
        "chest": ("ribs", (0, 0.15, 0)),
        "neck": ("chest", (0, 0.15, 0)),
        "head": ("neck", (0, 0.1, 0)),
        "crown": ("head", (0, 0.2, 0)),
    }
    for side, sign in (("right", 1), ("left", -1)):
        arm = {
            "collar": (0.06 * sign, 0.09, 0),
            "shoulder": (0.13 * sign, 0, 0),
            "elbow": (0.28 * sign, 0, 0),
            "wrist": (0.25 * sign, 0, 0),
            "finger": (0.1 * sign, 0, 0),
        }
        leg = {
            "hip": (0.11 * sign, -0.05, 0),
            "knee": (0, -0.42, 0),
            "ankle": (0, -0.45, 0),
            "foot": (0, -0.06, 0.14),
            "toe": (0, 0, 0.06),
        }
        for parent, limb in (("chest", arm), ("hips", leg)):
            for part, offset in limb.items():
                name = f"{side}_{part}"
                rig[name] = (parent, offset)
                parent = name
    return rig


RIG = build_rig()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, np.atleast_1d(row))) + "\r\n" for row in rows), newline="")


def project_joints(root_position, camera_position, camera_rotation):
    """Pose `RIG` with `ANGLES_DEG` at `root_position`, and map each joint name to its pixel position."""
    rotations = {None: Rotation.identity()}
    positions = {}
    for name, (parent, offset) in RIG.items():
        rotation_x, rotation_y, rotation_z = (
            Rotation.from_euler(axis, angle_deg, degrees=True)
            for axis, angle_deg in zip("xyz", ANGLES_DEG.get(name, (0, 0, 0)), strict=True)
        )
        positions[name] = positions[parent] + rotations[parent].apply(offset) if parent else np.array(root_position)
        rotations[name] = rotations[parent] * rotation_y * rotation_x * rotation_z
    x, y, z = camera_rotation.inv().apply(np.array(list(positions.values())) - camera_position).T
    focal_px = HEIGHT / 2 / np.tan(np.radians(FOV_DEG / 2))
    return dict(zip(RIG, np.stack([WIDTH / 2 + focal_px * x / z, HEIGHT / 2 - focal_px * y / z], 1), strict=True))


def make_camera_pose(camera_index):
    """Return the position and rotation of a camera on a circle around the players."""
    rotation = Rotation.from_euler("YX", [55 * camera_index, 8], degrees=True)
    return np.array([0, 1, 0]) - rotation.apply([0, 0, 4.5]), rotation


@pytest.fixture
def scene_directory(tmp_path):
    """A scene with two players drawn as stick figures of different colors."""
    root = tmp_path / "block"
    parents = [list(RIG).index(parent) if parent else -1 for parent, _ in RIG.values()]
    write_rows(tmp_path / "model/jointParent.txt", parents)
    rest_rows = [row for _, offset in RIG.values() for row in (offset, (0, 0, 0), UNIT_SCALE)]
    write_rows(tmp_path / "model/tpose.txt", rest_rows)
    pose_rows = [
        row
        for root_position in ROOT_POSITIONS
        for name in RIG
        for row in (root_position, ANGLES_DEG.get(name, (0, 0, 0)), UNIT_SCALE)
    ]
    for frame_index in range(FRAME_COUNT):
        write_rows(root / f"pose/{frame_index:04d}.txt", pose_rows)
    (root / "bg").mkdir()
    for camera_index in range(CAMERA_COUNT):
        position, rotation = make_camera_pose(camera_index)
        camera_rows = [(FOV_DEG, WIDTH, HEIGHT), position, rotation.as_quat(), UNIT_SCALE]
        write_rows(root / f"camera/{camera_index}.txt", camera_rows)
        image = np.full((HEIGHT, WIDTH, 3), COURT_BGR, np.uint8)
        cv2.imwrite(str(root / f"bg/{camera_index}.png"), image)
        image[130:] = 0.6 * image[130:]  # A shadow.
        for player_index, root_position in enumerate(ROOT_POSITIONS):
            joints_px = project_joints(root_position, position, rotation)
            color_bgr = (255, 100 * player_index, 0)
            for name, (parent, _) in list(RIG.items())[1:]:
                cv2.line(image, joints_px[name].astype(int), joints_px[parent].astype(int), color_bgr, 3)
        (root / str(camera_index)).mkdir()
        for frame_index in range(FRAME_COUNT):
            cv2.imwrite(str(root / f"{camera_index}/{frame_index:04d}.png"), image)
    return root


def test_gala_poses_project_onto_players(scene_directory):
    train, test = (open_capture(scene_directory, split) for split in ("train", "test"))
    assert [len(stream) for stream in train.streams] == [2] * 6
    assert [len(stream) for stream in test.streams] == [4]
    assert np.linalg.det(test.primary.camera.camera_from_world) == pytest.approx(1, abs=1e-4)
    for motion, root_position in zip(test.primary.people, ROOT_POSITIONS, strict=True):
        expected_px = project_joints(root_position, *make_camera_pose(CAMERA_COUNT - 1))
        actual_px = test.primary.camera.project(motion.skeleton.posed_joints(motion[0])).numpy()
        assert max(np.abs(actual_px[JOINT[name]] - expected_px[name]).max() for name in RIG if name in JOINT) < 4


def test_select_person_masks_only_that_player(scene_directory):
    for person in (1, 2):
        [frame] = select_person(open_capture(scene_directory, "test"), person).primary.read([1])
        expected = (frame.image == (0, 100 * (person - 1), 255)).all(2)
        actual = frame.mask > 0
        assert (expected & actual).sum() > 0.85 * (expected | actual).sum()


@pytest.mark.parametrize(("person", "message"), [(None, "Pick one"), (3, "from 1 to 2"), (2, "Nobody was found")])
def test_track_motion_rejects_unspecified_invalid_or_undetected_person(scene_directory, person, message):
    for camera_index in range(2, CAMERA_COUNT):
        (scene_directory / f"camera/{camera_index}.txt").unlink()
    with pytest.raises(SplatkinError, match=message):
        track_motion(scene_directory, person=person)


def test_create_uses_poses_of_selected_person(scene_directory):
    settings = Settings(
        tracked_frames=4,
        views=4,
        splats=1500,
        steps=4,
        fine_share=0,
        close_ups=False,
        tracking=RefinementSettings(keypoint_steps=40, silhouette_steps=20),
        min_mask_iou=0,  # No body fits a stick figure.
        max_outlier_fraction=1,
    )
    pelvis = create(scene_directory, quality=settings, person=2, split="all").motion.poses.pelvis
    first_distance_m, second_distance_m = (
        (pelvis - motion.poses.pelvis).norm(dim=1).max() for motion in open_capture(scene_directory).primary.people
    )
    assert second_distance_m < 0.3 < first_distance_m
