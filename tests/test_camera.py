"""`Camera` and `CameraTrajectory` agree with OpenCV, whose pixel centers are offset from ours by half a pixel."""

import cv2
import numpy as np
import pytest
import torch

from splatkin import Camera, SplatkinError
from splatkin.camera import CameraTrajectory

INTRINSIC = np.array([[500.0, 0, 310], [0, 510, 255], [0, 0, 1]])


def test_project_matches_opencv(tmp_path):
    rotation_vector = np.array([0.1, -0.3, 0.2])
    translation = np.array([0.1, 0.2, 4])
    points = np.random.default_rng(0).random((9, 3))
    extrinsic = np.c_[cv2.Rodrigues(rotation_vector)[0], translation]
    np.savez(tmp_path / "camera.npz", intrinsic=INTRINSIC, extrinsic=extrinsic, width=640, height=480)
    camera = Camera.load(tmp_path / "camera.npz")
    expected_px = cv2.projectPoints(points, rotation_vector, translation, INTRINSIC, None)[0][:, 0] + 0.5
    np.testing.assert_allclose(camera.project(torch.tensor(points)), expected_px, atol=1e-3)
    downscaled_crop = camera.crop(10, 20, 301, 200).downscale(2)
    np.testing.assert_allclose(downscaled_crop.project(torch.tensor(points)), (expected_px - [10, 20]) / 2, atol=1e-3)
    assert (downscaled_crop.width, downscaled_crop.height) == (150, 100)


def test_load_requires_only_intrinsic(tmp_path):
    np.savez(tmp_path / "camera.npz", intrinsic=INTRINSIC)
    camera = Camera.load(tmp_path / "camera.npz")
    assert (camera.width, camera.height) == (620, 510)
    assert torch.equal(camera.camera_from_world, torch.eye(4))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"K": INTRINSIC}, "no entry 'intrinsic'"),
        ({"intrinsic": INTRINSIC[:2]}, "shape"),
        ({"intrinsic": INTRINSIC * np.nan}, "finite"),
        ({"intrinsic": INTRINSIC, "extrinsic": np.zeros((4, 4))}, "no inverse"),
        ({"intrinsic": INTRINSIC, "width": 10**6, "height": 5}, "each side"),
        ({"intrinsic": np.array([len], dtype=object)}, "pickle"),
    ],
)
def test_load_rejects_invalid_file(tmp_path, arrays, message):
    np.savez(tmp_path / "camera.npz", **arrays)
    with pytest.raises(SplatkinError, match=message):
        Camera.load(tmp_path / "camera.npz")


@pytest.mark.parametrize("extrinsic_count", [5, 1], ids=["moving", "static"])
def test_trajectory_matches_opencv_in_each_frame(extrinsic_count):
    rng = np.random.default_rng(0)
    points = rng.random((5, 9, 3))
    rotation_vectors = rng.normal(0, 0.5, (extrinsic_count, 3))
    translations = rng.normal((0, 0, 5), 0.3, (extrinsic_count, 3))
    extrinsics = np.tile(np.eye(4), (extrinsic_count, 1, 1))
    extrinsics[:, :3, :3] = [cv2.Rodrigues(vector)[0] for vector in rotation_vectors]
    extrinsics[:, :3, 3] = translations
    camera = Camera.from_arrays({"intrinsic": INTRINSIC, "width": np.array(641), "height": np.array(480)})
    trajectory = CameraTrajectory.from_camera(camera, torch.tensor(extrinsics, dtype=torch.float32))
    assert trajectory.is_static == (extrinsic_count == 1)

    points_world = torch.tensor(points, dtype=torch.float32)
    expected_px = np.empty((5, 9, 2))
    for index in range(5):
        row = index % extrinsic_count
        projected_px, _ = cv2.projectPoints(points[index], rotation_vectors[row], translations[row], INTRINSIC, None)
        expected_px[index] = projected_px[:, 0] + 0.5
        np.testing.assert_allclose(trajectory[index].project(points_world[index]), expected_px[index], atol=1e-2)
    np.testing.assert_allclose(trajectory.project(points_world), expected_px, atol=1e-2)
    expected_depths = (points * extrinsics[:, None, 2, :3]).sum(2) + translations[:, 2:]
    np.testing.assert_allclose(trajectory.compute_depths(points_world), expected_depths, atol=1e-4)
    expected_positions = -np.einsum("fji,fj->fi", extrinsics[:, :3, :3], translations)
    np.testing.assert_allclose(trajectory.position_m, expected_positions, atol=1e-4)

    selected = trajectory.select_frames([1, 4])
    np.testing.assert_allclose(selected.project(points_world[[1, 4]]), expected_px[[1, 4]], atol=1e-2)
    downscaled = trajectory.downscale(2)
    np.testing.assert_allclose(downscaled.project(points_world), expected_px / 2, atol=1e-2)
    assert (downscaled.width, downscaled.height) == (320, 240)
    upscaled = downscaled.upscale(2, 641, 480)
    np.testing.assert_allclose(upscaled.project(points_world), expected_px, atol=1e-2)
    assert (upscaled.width, upscaled.height) == (641, 480)


def test_static_trajectory_keeps_camera_pose_and_is_not_iterable():
    camera_from_world = torch.eye(4)
    camera_from_world[:3, 3] = torch.tensor([1, 2, 3])
    trajectory = CameraTrajectory.from_camera(Camera(INTRINSIC, camera_from_world, 640, 480))
    assert torch.equal(trajectory[1000].camera_from_world, camera_from_world)
    with pytest.raises(TypeError, match="not iterable"):
        iter(trajectory)
