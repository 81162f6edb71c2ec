"""The 3DPW protocol, on synthetic files in its documented layout. It has not been tested on the real data set."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.capture.datasets.threedpw import read_person_sequences
from splatkin.metrics.joints import compute_mpjpe, compute_pa_mpjpe
from splatkin.pipeline.threedpw import score_3dpw
from splatkin_dev.samples import SAMPLE_FOCAL_PX, SAMPLE_VIDEO
from splatkin_dev.smpl_files import encode_python2_pickle

FRAME_COUNT = 6


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The directory of one sequence with a moving camera, and its (2, F, 24, 3) joints in camera coordinates.

    Both people are the sample's person. The second has a wrist that is offset by 7 cm.
    """
    directory = tmp_path_factory.mktemp("3dpw")
    image_directory = directory / "imageFiles/yard_turn_00"
    sequence_directory = directory / "sequenceFiles/test"
    image_directory.mkdir(parents=True)
    sequence_directory.mkdir(parents=True)

    stream = open_capture(SAMPLE_VIDEO).primary
    camera = splatkin.Camera.from_focal_length(SAMPLE_FOCAL_PX, stream.width, stream.height)
    tracker = splatkin.LiveTracker(camera, adapt="none")
    tracked_joints = []
    for frame in stream.read(range(FRAME_COUNT)):
        cv2.imwrite(str(image_directory / f"image_{frame.index:05d}.jpg"), frame.image[:, :, ::-1])
        estimate = tracker.step(frame.image, frame.index / 30)
        tracked_joints.append(estimate.skeleton.posed_joints(estimate.pose)[:24].double().numpy())
    joints_camera = np.stack([tracked_joints, tracked_joints])
    joints_camera[1, :, JOINT["left_wrist"], 1] -= 0.07

    rotations = Rotation.random(FRAME_COUNT, 0).as_matrix()
    translations = np.arange(FRAME_COUNT * 3.0).reshape(-1, 3)
    camera_from_world = np.tile(np.eye(4), (FRAME_COUNT, 1, 1))
    camera_from_world[:, :3, :3] = rotations
    camera_from_world[:, :3, 3] = translations
    joints_world = (joints_camera - translations[:, None]) @ rotations
    sequence = {
        "jointPositions": list(joints_world.reshape(2, FRAME_COUNT, -1)),
        "campose_valid": [np.array([1.0, 1, 0, 1, 1, 1]), np.ones(FRAME_COUNT)],
        "cam_poses": camera_from_world,
        "cam_intrinsics": camera.to_arrays()["intrinsic"],
        "genders": ["m", "m"],
        "sequence": "yard_turn_00",
    }
    (sequence_directory / "yard_turn_00.pkl").write_bytes(encode_python2_pickle(sequence, 2))
    return directory, joints_camera


def test_read_person_sequences_returns_joints_in_camera_coordinates(dataset):
    directory, expected_joints = dataset
    sequences = read_person_sequences(directory)
    np.testing.assert_allclose([sequence.joints_camera for sequence in sequences], expected_joints, atol=1e-9)
    assert [sequence.valid.sum() for sequence in sequences] == [5, 6]


def test_score_3dpw_scores_valid_frames_and_adapts_to_selected_keypoints(dataset):
    directory, _ = dataset
    baseline = score_3dpw(directory, adapt="none")
    adapted = score_3dpw(directory, adapt="boa")
    assert (baseline.frames, baseline.missed, baseline.keypoints) == (11, 0, "true")
    assert 70 / 14 * 6 / 11 < baseline.mpjpe_mm < 35  # One of 14 joints is off by 70 mm in 6 of 11 frames.
    assert baseline.pa_mpjpe_mm < 25
    assert adapted.mpjpe_mm not in (baseline.mpjpe_mm, score_3dpw(directory, keypoints="detected").mpjpe_mm)
    with pytest.raises(splatkin.SplatkinError, match="no sequences"):
        score_3dpw(directory, split="validation")


def test_joint_errors_match_analytic_values():
    ground_truth = np.random.default_rng(0).normal(size=(4, 14, 3))
    translated = ground_truth + np.array([5, 0, 0])
    translated[:, 7, 1] += 1.4
    np.testing.assert_allclose(compute_mpjpe(translated, ground_truth, [0, 1]), 0.1)
    similar = 2.5 * ground_truth @ Rotation.random(1, 0).as_matrix() + 3
    np.testing.assert_allclose(compute_pa_mpjpe(similar, ground_truth), 0, atol=1e-12)
    assert (compute_pa_mpjpe(-ground_truth, ground_truth) > 0.5).all()
    # Aligning a square to a 2:1 rectangle scales it by 1.5, which leaves each corner off by 0.5 in x and in y.
    square = np.array([[[1.0, 1, 0], [1, -1, 0], [-1, -1, 0], [-1, 1, 0]]])
    np.testing.assert_allclose(compute_pa_mpjpe(square, square * [2, 1, 1]), np.sqrt(0.5))
