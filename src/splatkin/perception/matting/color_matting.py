"""The default `Matting`: the detector's coarse mask, refined with color models of the person and the background."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from splatkin.body import landmarks
from splatkin.capture import Frame, Matte, Stream
from splatkin.compute.threads import map_in_threads
from splatkin.perception.detection import Detection, Detections
from splatkin.perception.matting.alpha_estimation import estimate_foreground, remove_color_spill
from splatkin.perception.matting.background_model import PersonCrop, fit_background_model
from splatkin.perception.matting.graph_cut import classify_foreground, compute_signed_distance_px
from splatkin.perception.matting.model import find_window, make_matte
from splatkin.perception.selection import sample_frames

_BACKGROUND_FRAME_COUNT = 40
_KNUCKLES = [landmarks.LANDMARK["left_index"], landmarks.LANDMARK["right_index"]]
_FINGER_WIDTH = 0.006  # As a fraction of the person's height.


class ColorMatting:
    def estimate_mattes(
        self, stream: Stream, detections: Detections, frame_indices: Sequence[int]
    ) -> Iterator[tuple[Frame, Matte]]:
        masked_frames = [index for index, detection in detections.items() if detection.mask is not None]
        background_frames = stream.read(sample_frames(masked_frames, _BACKGROUND_FRAME_COUNT))
        crops = map_in_threads(lambda frame: _crop_person(frame, detections[frame.index]), background_frames)
        background = fit_background_model(filter(None, crops), stream.width, stream.height)

        def estimate_matte(frame: Frame) -> tuple[Frame, Matte] | None:
            crop = _crop_person(frame, detections[frame.index])
            if crop is None or not (foreground := classify_foreground(crop, background)).any():
                return None
            signed_distance_px = compute_signed_distance_px(foreground)
            colors, alpha = estimate_foreground(crop, background, signed_distance_px)
            return frame, make_matte(crop.window, remove_color_spill(colors, signed_distance_px, crop.size_px), alpha)

        frames = stream.read([index for index in frame_indices if index in detections])
        yield from filter(None, map_in_threads(estimate_matte, frames))


def _crop_person(frame: Frame, detection: Detection) -> PersonCrop | None:
    mask = detection.warp_mask(frame.image.shape[1], frame.image.shape[0])
    # The body network's mask often lacks fingers that the hand network finds.
    for hand in (landmarks.LEFT_HAND, landmarks.RIGHT_HAND):
        if detection.confidence[hand].all():
            points_px = detection.keypoints_px[hand].astype(np.int32)
            fingers = [np.vstack([points_px[:1], finger]) for finger in points_px[1:].reshape(5, 4, 2)]
            cv2.polylines(mask, fingers, False, 255, max(1, round(_FINGER_WIDTH * detection.size_px)))
    window = find_window(mask > 127)
    if window is None:
        return None
    signed_distance = compute_signed_distance_px(mask[window] > 127) / np.float32(detection.size_px)
    knuckles_px = detection.keypoints_px[_KNUCKLES][detection.confidence[_KNUCKLES] > 0]
    hands_px = knuckles_px - (window[1].start, window[0].start)
    return PersonCrop(window, np.ascontiguousarray(frame.image[window]), signed_distance, detection.size_px, hands_px)
