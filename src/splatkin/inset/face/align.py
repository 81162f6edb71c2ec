"""Detect the face in a photo, and estimate the camera that shows the avatar's head from the same viewpoint."""

from dataclasses import dataclass, replace
from operator import itemgetter

import cv2
import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.camera import Camera
from splatkin.errors import SplatkinError
from splatkin.inset.face.head import Head, HeadView
from splatkin.inset.face.images import IMAGE_SIZE_PX, IMAGE_WIDTH_M, sample_image
from splatkin.inset.face_mesh import CHIN_INDEX, FOREHEAD_INDEX
from splatkin.inset.regions import resize_image
from splatkin.io.images import downscale_image
from splatkin.perception import RotatedBox
from splatkin.perception.detector import KeypointDetector
from splatkin.render.output import to_uint8

_FACE_HEIGHT_M = 0.175  # From the chin to the forehead landmark, in an adult.
_CROP_RISE_FRACTION = 0.15  # Of the face's height: the head's center lies this far above the landmarks' mean.
_MIN_FACE_HEIGHT_PX = 150
_MIN_CHROMA = 0.03
_ITERATION_COUNT = 3
_INNER_LANDMARK_FRACTION = 0.8
_CANDIDATE_DISTANCES_M = (0.35, 0.5, 0.75, 1.2, 2.5)  # From the camera to the head. Each implies a focal length.


class UnusablePhotoError(SplatkinError):
    """A photo is rejected. The message completes a sentence that starts with the photo's name."""


@dataclass(frozen=True, eq=False)
class CloseUp:
    """A photo that is registered to the avatar's head."""

    photo: Tensor  # (IMAGE_SIZE_PX, IMAGE_SIZE_PX, 3): an upright crop of the head
    validity: Tensor  # (IMAGE_SIZE_PX, IMAGE_SIZE_PX): from 0, where the photo does not show the head, to 1
    view: HeadView  # The avatar, rendered by the photo's camera.


def align_photo(photo: Tensor, head: Head, detector: KeypointDetector) -> CloseUp:
    """Crop an (H, W, 3) `photo` to its face, and solve for the camera that sees `head` in the same way."""
    crop, coverage, photo_landmarks_px = _crop_head(photo, _detect_single_face(photo, detector))
    if (crop.amax(2) - crop.amin(2)).max() < _MIN_CHROMA:
        raise UnusablePhotoError("is black and white. Use a color photo.")
    face_box = RotatedBox(np.full(2, IMAGE_SIZE_PX / 2), np.array([0, -0.4 * IMAGE_SIZE_PX]))
    view = head.render_view(head.make_camera(IMAGE_SIZE_PX))
    # The detector's errors are alike in two images from the same viewpoint, so each iteration reduces the error.
    for iteration in range(_ITERATION_COUNT):
        avatar_landmarks_px = detector.detect_face(to_uint8(view.composite_over(0.6)), face_box)
        if avatar_landmarks_px is None:
            if iteration > 0:
                raise UnusablePhotoError("shows the face too far from the front. Use a photo that shows both eyes.")
            raise SplatkinError("No face is detected on the avatar. Create it from a video that shows the face.")
        # Landmarks on the face's outline slide over the surface as the head rotates, so they are excluded.
        radii_px = np.linalg.norm(avatar_landmarks_px - avatar_landmarks_px.mean(0), axis=1)
        is_inner = radii_px < np.quantile(radii_px, _INNER_LANDMARK_FRACTION)
        points_m = sample_image(view.points_m, torch.from_numpy(avatar_landmarks_px[is_inner]).float())
        solutions = [
            _solve_camera(points_m, photo_landmarks_px[is_inner], distance_m) for distance_m in _CANDIDATE_DISTANCES_M
        ]
        _, camera = min(solutions, key=itemgetter(0))
        view = head.render_view(camera)
    return CloseUp(crop, coverage, view)


def _detect_single_face(photo: Tensor, detector: KeypointDetector) -> Array:
    """Return the landmarks of the largest face, which must be large enough and at least twice as high as any other."""
    faces = detector.detect_faces(to_uint8(photo))
    if not faces:
        raise UnusablePhotoError("shows no face close up. Use an upright photo with both eyes, cropped to the head.")
    heights_px = [float(np.linalg.norm(face[FOREHEAD_INDEX] - face[CHIN_INDEX])) for face in faces]
    if heights_px[0] < _MIN_FACE_HEIGHT_PX:
        raise UnusablePhotoError(
            f"shows a face only {heights_px[0]:.0f} pixels high. Use a close-up, with at least {_MIN_FACE_HEIGHT_PX}."
        )
    if len(faces) > 1 and heights_px[1] > heights_px[0] / 2:
        raise UnusablePhotoError("shows several faces. Crop it to the face of the avatar's person.")
    return faces[0]


def _crop_head(photo: Tensor, landmarks_px: Array) -> tuple[Tensor, Tensor, Array]:
    """Return the upright square crop of the head, its coverage by `photo` (0 to 1), and the landmarks in the crop."""
    up_px = landmarks_px[FOREHEAD_INDEX] - landmarks_px[CHIN_INDEX]
    box = RotatedBox(landmarks_px.mean(0) + _CROP_RISE_FRACTION * up_px, up_px * IMAGE_WIDTH_M / _FACE_HEIGHT_M / 2)
    # Sampling much more coarsely than the photo would alias, so downscale it first and warp at twice the final size.
    downscale_factor = max(1, int(box.side_px / IMAGE_SIZE_PX))
    pixels = downscale_image(photo.numpy(), downscale_factor)
    pixels_from_crop = box.compute_affine(2 * IMAGE_SIZE_PX, downscale_factor)
    warp_size = (2 * IMAGE_SIZE_PX, 2 * IMAGE_SIZE_PX)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    colors = cv2.warpAffine(pixels, pixels_from_crop, warp_size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    coverage = cv2.warpAffine(np.ones(pixels.shape[:2], np.float32), pixels_from_crop, warp_size, flags=flags)
    crop = resize_image(torch.from_numpy(np.dstack([colors, coverage])), IMAGE_SIZE_PX, IMAGE_SIZE_PX).clamp(0, 1)
    crop_from_photo = cv2.invertAffineTransform(box.compute_affine(IMAGE_SIZE_PX))
    crop_landmarks_px = (landmarks_px - 0.5) @ crop_from_photo[:, :2].T + crop_from_photo[:, 2] + 0.5
    return crop[:, :, :3], crop[:, :, 3], crop_landmarks_px


def _solve_camera(points_m: Tensor, points_px: Array, distance_m: float) -> tuple[float, Camera]:
    """Solve PnP with the focal length of a photo from `distance_m`. Return the mean error in pixels, and the camera."""
    camera = Camera.from_focal_length(IMAGE_SIZE_PX * distance_m / IMAGE_WIDTH_M, IMAGE_SIZE_PX, IMAGE_SIZE_PX)
    pnp_inputs = (points_m.double().numpy(), points_px, camera.intrinsic.double().numpy(), np.zeros(4))
    _, rotvec, translation = cv2.solvePnP(*pnp_inputs, flags=cv2.SOLVEPNP_SQPNP)
    rotvec, translation = cv2.solvePnPRefineLM(*pnp_inputs, rotvec, translation)
    camera_from_world = np.eye(4, dtype=np.float32)
    camera_from_world[:3, :3] = cv2.Rodrigues(rotvec)[0]
    camera_from_world[:3, 3:] = translation
    camera = replace(camera, camera_from_world=torch.from_numpy(camera_from_world))
    errors_px = np.linalg.norm(camera.project(points_m).numpy() - points_px, axis=1)
    return float(errors_px.mean()), camera
