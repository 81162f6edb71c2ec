"""`track_person` recovers a known shape, motion and focal length from noisy keypoints and silhouettes."""

import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from splatkin import Camera, Motion, Pose
from splatkin.body import JOINT, landmarks
from splatkin.body.skeleton import apply_pose_delta
from splatkin.camera import CameraTrajectory
from splatkin.capture import Matte, Stream, open_capture
from splatkin.perception import Detection, StreamObservations
from splatkin.perception.cameras import create_default_camera
from splatkin.perception.silhouette import extract_silhouette
from splatkin.track import METHODS, RefinementSettings
from splatkin.track.losses.silhouette import SilhouetteLoss
from splatkin.track.refine import track_person
from splatkin.track.regressors.keypoint_mlp import load_keypoint_regressor
from splatkin_dev.samples import SAMPLE_VIDEO, make_front_camera

FRAME_COUNT = 24
FPS = 4
SIDE_PX = 640
FOCAL_PX = 1150
CONFIDENCE = np.ones(landmarks.COUNT, np.float32)


def make_stream(camera=None):
    """Return a stream whose frames cannot be read: the default regressor needs no images."""
    times_s = np.arange(FRAME_COUNT) / FPS
    return Stream(Path(), [""] * FRAME_COUNT, times_s, FPS, SIDE_PX, SIDE_PX, None, [], camera=camera)


def run_tracking(body, stream, trajectory, detections, silhouettes, method_name, settings, known_shape=None):
    observations = StreamObservations(stream, list(range(len(stream))), detections, silhouettes)
    regressor = load_keypoint_regressor()
    method = METHODS[method_name]
    fit_focal = stream.camera is None
    return track_person((observations,), [trajectory], body, regressor, method, settings, fit_focal, known_shape)


@pytest.mark.parametrize("silhouette_stride", [1, 2])  # In a long clip, only some frames have a silhouette.
def test_track_person_recovers_poses_and_focal_length(body, silhouette_stride):
    """The person rotates by 360 degrees and waves one arm."""
    torch.manual_seed(0)
    shape = 0.7 * torch.randn_like(body.get_mean_shape())
    shape[0] = 0  # With one camera, size and distance are ambiguous.
    phase = torch.arange(FRAME_COUNT) * 2 * math.pi / FRAME_COUNT
    y_down_rotations, rotations = torch.zeros(2, FRAME_COUNT, 55, 3)
    y_down_rotations[:, 0, 0] = math.pi
    rotations[:, 0, 1] = phase
    rotations[:, JOINT["left_shoulder"], 2] = -0.7 + 0.4 * phase.sin()
    rotations[:, JOINT["right_shoulder"], 2] = 1.0
    rotations[:, JOINT["right_elbow"], 1] = 0.6
    pelvis = torch.tensor([0.1, 0, 3.6]).repeat(FRAME_COUNT, 1)
    expected_poses = apply_pose_delta(Pose(y_down_rotations, torch.zeros(3)), Pose(rotations, pelvis))
    camera = Camera.from_focal_length(FOCAL_PX, SIDE_PX, SIDE_PX)
    skeleton = body.build_skeleton(shape)
    transforms = skeleton.compute_world_from_rest(expected_poses)
    landmarks_m = body.landmarks.apply_skinning(body.landmarks.apply_shape(shape), transforms)
    vertices_m = body.vertices.apply_skinning(body.vertices.apply_shape(shape), transforms)

    detections = {}
    silhouettes = {}
    for index in range(FRAME_COUNT):
        keypoints_px = camera.project(landmarks_m[index]) + 1.5 * torch.randn(landmarks.COUNT, 2)
        if index % 6 == 3:
            keypoints_px[landmarks.LANDMARK["left_knee"]] += 150  # An outlier.
        noise_m = 0.04 * torch.randn(len(landmarks.BODY_NAMES), 3)
        keypoints_m = landmarks_m[index, landmarks.BODY] - expected_poses.pelvis[index] + noise_m
        detections[index] = Detection(keypoints_px.numpy(), CONFIDENCE, keypoints_m.numpy(), None, None)
        if index % silhouette_stride == 0:
            mask = np.zeros((SIDE_PX, SIDE_PX), np.uint8)
            for triangle_px in camera.project(vertices_m[index])[body.triangles].int().numpy():
                cv2.fillConvexPoly(mask, triangle_px, 255)
            silhouettes[index] = extract_silhouette(Matte(0, 0, np.dstack([mask] * 4)))

    initial = CameraTrajectory.from_camera(create_default_camera(SIDE_PX, SIDE_PX))
    track, intrinsic = run_tracking(body, make_stream(), initial, detections, silhouettes, "boa", RefinementSettings())
    actual_m = body.build_skeleton(track.shape).posed_joints(track.poses)[:, :22]
    expected_m = skeleton.posed_joints(expected_poses)[:, :22]
    fitted_camera = replace(camera, intrinsic=intrinsic)
    assert (fitted_camera.project(actual_m) - camera.project(expected_m)).norm(dim=2).mean() < 4
    assert ((actual_m - actual_m[:, :1]) - (expected_m - expected_m[:, :1])).norm(dim=2).mean() < 0.03
    assert abs(math.log(intrinsic[0, 0] / FOCAL_PX)) < 0.15  # The initial error is 0.4.


def test_occluded_region_has_no_protrusion_and_no_contour():
    person_rgba, occluder_rgba = np.zeros((2, 100, 60, 4), np.uint8)
    person_rgba[10:50, 20:40] = 255
    occluder_rgba[40:90, 5:55] = 255
    matte = Matte(100, 200, person_rgba)
    unoccluded = extract_silhouette(matte)
    occluded = extract_silhouette(matte, [Matte(100, 210, occluder_rgba)])

    legs_px = torch.tensor([[[130.0, 280]]])
    assert SilhouetteLoss({0: unoccluded}, [0])._measure_protrusion(legs_px) == pytest.approx(30, abs=2)
    assert SilhouetteLoss({0: occluded}, [0])._measure_protrusion(legs_px) == 0
    contour_rows = unoccluded.contour_px[:, 1]
    is_at_occluder = contour_rows > 249
    assert unoccluded.normals[is_at_occluder].any()
    assert not occluded.normals[is_at_occluder].any()
    assert occluded.normals[contour_rows < 240].norm(dim=1).min() > 0.9


def test_track_person_preserves_fast_given_motion_without_keypoints(body):
    hip_angles = torch.tensor([0.8, -0.8] * 3)
    rotations = torch.zeros(6, 55, 3)
    rotations[:, 0, 1] = 1.4
    rotations[:, JOINT["left_hip"], 0] = hip_angles
    rotations[:, JOINT["right_hip"], 0] = -hip_angles
    shape = body.get_mean_shape()
    skeleton = body.build_skeleton(shape)
    given_poses = Pose(rotations, skeleton.joints[0].repeat(6, 1))
    transforms = skeleton.compute_world_from_rest(given_poses)
    vertices_m = body.vertices.apply_skinning(body.vertices.apply_shape(shape), transforms)
    camera = make_front_camera(240)
    silhouettes = {}
    for index, vertices_px in enumerate(camera.project(vertices_m)):
        rgba = np.zeros((240, 240, 4), np.uint8)
        for triangle_px in vertices_px[body.triangles[::3]].int().numpy():
            cv2.fillConvexPoly(rgba, triangle_px, (255,) * 4)
        silhouettes[index] = extract_silhouette(Matte(0, 0, cv2.morphologyEx(rgba, cv2.MORPH_CLOSE, np.ones((5, 5)))))
    motion = Motion(given_poses, 15, torch.ones(6, dtype=torch.bool), "rig", skeleton)
    stream = replace(open_capture(SAMPLE_VIDEO).primary.select_frames(range(0, 12, 2)), camera=camera, motion=motion)

    trajectory = CameraTrajectory.from_camera(camera)
    track, _ = run_tracking(body, stream, trajectory, {}, silhouettes, "none", RefinementSettings())
    errors_m = body.build_skeleton(track.shape).posed_joints(track.poses) - skeleton.posed_joints(given_poses)
    assert errors_m[:, :12].norm(dim=2).max() < 0.06


def test_track_person_recovers_world_poses_with_moving_camera(body):
    """The camera orbits by 90 degrees and moves away, while the person raises one arm."""
    torch.manual_seed(0)
    progress = torch.linspace(0, 1, FRAME_COUNT)
    rotations = torch.zeros(FRAME_COUNT, 55, 3)
    rotations[:, JOINT["left_shoulder"], 2] = -1.0 + 0.8 * progress
    rotations[:, JOINT["right_shoulder"], 2] = 1.0
    shape = body.get_mean_shape()
    skeleton = body.build_skeleton(shape)
    expected_poses = Pose(rotations, skeleton.joints[0].repeat(FRAME_COUNT, 1))
    transforms = skeleton.compute_world_from_rest(expected_poses)
    landmarks_m = body.landmarks.apply_skinning(body.landmarks.apply_shape(shape), transforms)
    vertices_m = body.vertices.apply_skinning(body.vertices.apply_shape(shape), transforms)
    camera = Camera.from_focal_length(FOCAL_PX, SIDE_PX, SIDE_PX)

    extrinsics = []
    detections = {}
    silhouettes = {}
    # The first frames lack the person, so a row of the track is not its frame index.
    tracked_frames = list(range(4, FRAME_COUNT))
    for index, fraction in enumerate(progress.tolist()):
        rotation = np.diag([1.0, -1, -1]) @ cv2.Rodrigues(np.array([0, math.pi / 2 * (fraction - 0.5), 0]))[0]
        translation = np.array([0.4 * (fraction - 0.5), 0.9, 4 + fraction])
        extrinsics.append(np.r_[np.c_[rotation, translation], [[0, 0, 0, 1]]])
        if index not in tracked_frames:
            continue
        opencv_camera = cv2.Rodrigues(rotation)[0], translation, camera.intrinsic.double().numpy(), None
        keypoints_px = cv2.projectPoints(landmarks_m[index].numpy(), *opencv_camera)[0][:, 0]
        keypoints_px += torch.randn(landmarks.COUNT, 2).numpy()
        keypoints_m = (landmarks_m[index, landmarks.BODY] - expected_poses.pelvis[index]).numpy() @ rotation.T
        detections[index] = Detection(keypoints_px, CONFIDENCE, keypoints_m.astype(np.float32), None, None)
        if index % 4 == 1:
            vertices_px = cv2.projectPoints(vertices_m[index].numpy(), *opencv_camera)[0][:, 0]
            mask = np.zeros((SIDE_PX, SIDE_PX), np.uint8)
            for triangle_px in vertices_px[body.triangles.numpy()].astype(np.int32):
                cv2.fillConvexPoly(mask, triangle_px, 255)
            silhouettes[index] = extract_silhouette(Matte(0, 0, np.dstack([mask] * 4)))
    moving = CameraTrajectory.from_camera(camera, torch.tensor(np.stack(extrinsics), dtype=torch.float32))
    static = CameraTrajectory.from_camera(moving[tracked_frames[0]])
    expected_m = skeleton.posed_joints(expected_poses)[tracked_frames, :22]

    def compute_world_error_m(trajectory):
        settings = RefinementSettings(keypoint_steps=40, silhouette_steps=20)
        stream = make_stream(trajectory[0])
        # The shape is given because, with one camera, size and distance are ambiguous.
        track, _ = run_tracking(body, stream, trajectory, detections, silhouettes, "none", settings, known_shape=shape)
        assert track.frame_indices == tracked_frames
        actual_m = body.build_skeleton(track.shape).posed_joints(track.poses)[:, :22]
        return (actual_m - expected_m).norm(dim=2).mean()

    assert compute_world_error_m(moving) < 0.06  # Mostly depth error, which is 0.04 if the camera is really static.
    assert compute_world_error_m(static) > 0.3
