"""Score an avatar on every frame of a capture, with the PeopleSnapshot protocol."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.avatar import Avatar
from splatkin.body import Pose
from splatkin.camera import Camera
from splatkin.capture import Capture, Frame, Matte
from splatkin.compute.devices import to_device
from splatkin.io.images import downscale_image
from splatkin.metrics.lpips import LPIPS
from splatkin.metrics.scores import Scores
from splatkin.motion import Motion
from splatkin.perception import Detections, Matting
from splatkin.perception.matting.model import iter_mattes
from splatkin.progress import track_progress
from splatkin.render import to_uint8
from splatkin.train.poses import fit_pose
from splatkin.train.views import TrainingView

type _MattedFrame = tuple[int, Frame, Matte]  # With its stream index.


class Evaluator:
    """Renders `avatar` in the poses of `motion`, through each stream's camera in `cameras` downscaled by a factor."""

    def __init__(
        self, avatar: Avatar, motion: Motion, cameras: Sequence[Camera], downscale_factor: int, device: torch.device
    ) -> None:
        self.poses: list[Pose] = to_device([motion[index] for index in range(len(motion))], device)
        self._avatar = to_device(avatar, device)
        self._cameras = cameras
        self._downscaled_cameras = to_device([camera.downscale(downscale_factor) for camera in cameras], device)
        self._downscale_factor = downscale_factor
        self._device = device

    def render_frame(self, stream_index: int, frame_index: int) -> Array:
        return to_uint8(self._avatar.render(self._downscaled_cameras[stream_index], self.poses[frame_index]).color)

    def score_frames(
        self,
        capture: Capture,
        detections: Sequence[Detections],
        matting: Matting,
        metric: LPIPS | None,
        fit_poses: bool,
        all_people: Capture | None = None,
    ) -> dict[int, list[Scores]]:
        """Return the scores of each stream that shows the person, by frame index. `fit_poses` updates `poses`.

        `all_people` is `capture` with masks that cover everyone. The other people's pixels are then white in both
        images, because they may occlude the person.
        """
        factor = self._downscale_factor
        scores: dict[int, list[Scores]] = {}
        stage = "Fitting and scoring" if fit_poses else "Scoring"
        for index, matted in track_progress(_iter_matted_frames(capture, detections, matting), stage, len(capture)):
            occluder_masks = {stream: _read_occluder_mask(all_people, stream, frame) for stream, frame, _ in matted}
            usable = [(stream, matte) for stream, _, matte in matted if min(matte.rgba.shape[:2]) >= factor]
            if fit_poses and usable:
                views = [self._make_view(stream, index, matte, occluder_masks[stream]) for stream, matte in usable]
                self.poses[index] = fit_pose(self._avatar, self.poses[index], to_device(views, self._device))
            for stream_index, frame, matte in matted:
                images = self.render_frame(stream_index, index), _composite_on_white(frame, matte, factor)
                is_occluder = downscale_image(occluder_masks[stream_index], factor) > 127
                for image in images:
                    image[is_occluder] = 255
                rendered, target = (torch.from_numpy(image).to(self._device) / 255 for image in images)
                scores.setdefault(index, []).append(Scores.from_images(rendered, target, metric))
        return scores

    def _make_view(self, stream_index: int, frame_index: int, matte: Matte, occluder_mask: Array) -> TrainingView:
        """Return the view to fit the pose to. Under `occluder_mask`, it shows the avatar in its initial pose."""
        view = TrainingView.from_matte(matte, self._cameras[stream_index])
        is_occluder = torch.from_numpy(occluder_mask[matte.window] > 127)[:, :, None]
        if is_occluder.any():
            rendering = self._avatar.render(to_device(view.camera, self._device), self.poses[frame_index], (0, 0, 0))
            rgba = torch.from_numpy(to_uint8(torch.cat([rendering.color, rendering.alpha[:, :, None]], 2)))
            view = replace(view, rgba=torch.where(is_occluder, rgba, view.rgba))
        return view.downscale(self._downscale_factor)


def _read_occluder_mask(all_people: Capture | None, stream_index: int, frame: Frame) -> Array:
    """Return the (H, W) uint8 mask of everyone in `all_people` except the person that `frame.mask` covers."""
    if all_people is None:
        return np.zeros(frame.image.shape[:2], np.uint8)
    [unselected] = all_people.streams[stream_index].read([frame.index])
    assert unselected.mask is not None and frame.mask is not None
    return unselected.mask * (frame.mask == 0)


def _iter_matted_frames(
    capture: Capture, detections: Sequence[Detections], matting: Matting
) -> Iterator[tuple[int, list[_MattedFrame]]]:
    """Yield the index of each frame that shows the person, with its matte in each stream that has one."""

    def iter_stream(stream_index: int) -> Iterator[_MattedFrame]:
        mattes = iter_mattes(capture.streams[stream_index], detections[stream_index], range(len(capture)), matting)
        return ((stream_index, frame, matte) for frame, matte in mattes)

    merged = heapq.merge(*map(iter_stream, range(len(capture.streams))), key=lambda matted: matted[1].index)
    return ((index, list(matted)) for index, matted in groupby(merged, lambda matted: matted[1].index))


def _composite_on_white(frame: Frame, matte: Matte, factor: int) -> Array:
    """As in the protocol, the image and the mask are downscaled separately, and the mask is binary."""
    mask = np.zeros(frame.image.shape[:2], np.uint8)
    mask[matte.window] = matte.rgba[:, :, 3]
    is_foreground = downscale_image(mask, factor)[:, :, None] > 127
    return np.where(is_foreground, downscale_image(frame.image, factor), np.uint8(255))
