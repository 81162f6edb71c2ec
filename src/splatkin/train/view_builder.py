"""Turn mattes into training views, with their geometry maps and close-ups of the face and hands."""

from collections.abc import Iterable
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import JOINT, Body
from splatkin.camera import CameraTrajectory
from splatkin.capture import Frame, Matte, Stream
from splatkin.io.images import downscale_image
from splatkin.perception import StreamObservations
from splatkin.progress import track_progress
from splatkin.track import PersonTrack
from splatkin.train.settings import Settings
from splatkin.train.views import TrainingView

# For the face and each hand: the joints at the center of the close-up, and half its side in meters.
_CLOSE_UP_RADII_M = {("left_eye", "right_eye"): 0.18, ("left_middle1",): 0.13, ("right_middle1",): 0.13}
_MIN_CLOSE_UP_PX = 16
_MAX_CLOSE_UP_PX = 768
_MAX_PX_PER_M = 1200  # Several pixels for the smallest splat. A higher resolution would only cost memory and time.


def build_views(
    observations: StreamObservations,
    frame_indices: list[int],
    track: PersonTrack,
    camera: CameraTrajectory,
    body: Body,
    settings: Settings,
) -> list[TrainingView]:
    """Return a view of the matte in each of `frame_indices`. `camera` is at the stream's full resolution."""
    stream = observations.stream
    factor = observations.downscale_factor
    close_ups = {}
    if settings.close_ups and frame_indices:
        close_ups = _build_close_ups(observations, frame_indices, track, camera, body)
    views = []
    for index in frame_indices:
        matte = observations.mattes[index]
        view = replace(
            TrainingView.from_matte(matte, camera[index].downscale(factor)),
            maps=_read_maps(stream, index, matte, factor) if settings.maps else None,
            normalized_time=torch.tensor(stream.times_s[index] / max(stream.times_s[-1], 1e-9), dtype=torch.float32),
            frame_index=index,
            close_ups=close_ups.get(index, ()),
        )
        views.append(view)
    return views


def _read_maps(stream: Stream, frame_index: int, matte: Matte, factor: int) -> Tensor | None:
    if stream.maps is None:
        return None
    upscaled = matte.upscale(factor)
    alpha = np.zeros((stream.height, stream.width), np.uint8)
    alpha[upscaled.window] = upscaled.rgba[:, :, 3]
    return torch.from_numpy(downscale_image(stream.maps.read(frame_index, alpha)[upscaled.window], factor)).half()


def _build_close_ups(
    observations: StreamObservations, frame_indices: list[int], track: PersonTrack, camera: CameraTrajectory, body: Body
) -> dict[int, tuple[TrainingView, ...]]:
    """Crop the face and hands from the full-resolution frames, even if the mattes are downscaled."""
    factor = observations.downscale_factor
    joints = body.build_skeleton(track.shape).posed_joints(track.get_poses(frame_indices))
    centers = torch.stack([joints[:, [JOINT[name] for name in names]].mean(1) for names in _CLOSE_UP_RADII_M], 1)
    cameras = camera.select_frames(frame_indices)
    px_per_m = camera.intrinsic[0, 0] / cameras.compute_depths(centers).clamp_min(1e-3)
    crop_factors = (px_per_m / _MAX_PX_PER_M).ceil().clamp(1, factor)
    centers_px = cameras.project(centers)
    radii_px = (torch.tensor([*_CLOSE_UP_RADII_M.values()]) * px_per_m).minimum(crop_factors * _MAX_CLOSE_UP_PX / 2)
    boxes = torch.cat([centers_px - radii_px[:, :, None], centers_px + radii_px[:, :, None]], 2) / factor

    frames: Iterable[Frame | None] = [None] * len(frame_indices)
    if factor > 1:
        frames = track_progress(observations.stream.read(frame_indices), "Cropping face and hands", len(frame_indices))
    close_ups = {}
    for index, frame, frame_boxes, frame_factors in zip(
        frame_indices, frames, boxes.long().tolist(), crop_factors.long().tolist(), strict=True
    ):
        views = []
        for box, crop_factor in zip(frame_boxes, frame_factors, strict=True):
            crop = _crop_matte(observations.mattes[index], box)
            if crop and frame:
                crop = _restore_resolution(crop, frame.image, factor)
            views.append(TrainingView.from_matte(crop, camera[index]).downscale(crop_factor) if crop else None)
        face, *hands = views
        close_ups[index] = tuple(filter(None, (face, face, *hands)))  # The face is sampled as often as both hands.
    return close_ups


def _crop_matte(matte: Matte, box: list[int]) -> Matte | None:
    """Return the part of `matte` inside `box` (left, top, right, bottom), or None if it is too small."""
    left, top = max(box[0], matte.left), max(box[1], matte.top)
    rgba = matte.rgba[top - matte.top : max(box[3] - matte.top, 0), left - matte.left : max(box[2] - matte.left, 0)]
    return Matte(left, top, rgba) if min(rgba.shape[:2]) >= _MIN_CLOSE_UP_PX else None


def _restore_resolution(matte: Matte, image: Array, factor: int) -> Matte:
    """Upscale `matte` by `factor` and take its opaque interior from `image`. The edge keeps its estimated colors."""
    upscaled = matte.upscale(factor)
    is_interior = cv2.erode(upscaled.rgba[:, :, 3], np.ones((4 * factor + 1,) * 2, np.uint8))[:, :, None] == 255
    colors = np.where(is_interior, image[upscaled.window], upscaled.rgba[:, :, :3])
    return replace(upscaled, rgba=np.dstack([colors, upscaled.rgba[:, :, 3]]))
