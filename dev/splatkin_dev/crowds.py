"""Images of several people, composited from the sample clip's one person."""

import cv2
import numpy as np

from splatkin.capture import Capture, open_capture
from splatkin.perception import Selection, detect_people
from splatkin.perception.matting.model import iter_mattes
from splatkin.pipeline.models import load_models
from splatkin_dev.samples import SAMPLE_VIDEO


def detect_frames(capture, frame_indices, person=None):
    """Run the default detector on only `frame_indices`. Returns detections by person, stream and frame index."""
    frame_indices = list(frame_indices)
    subset = capture.map_streams(lambda stream: stream.select_frames(frame_indices))
    people = detect_people(subset, Selection(person, keep_all_masks=True), load_models().detector).people
    return [
        [{frame_indices[index]: detection for index, detection in stream.items()} for stream in streams]
        for streams in people
    ]


def matte_frames(stream, frame_indices):
    """Yield each of `frame_indices` of `stream` with the main person's matte."""
    [[detections]] = detect_frames(Capture((stream,)), frame_indices)
    return iter_mattes(stream, detections, frame_indices, load_models().matting)


def extract_sample_sprites(count):
    """Return the person in the first `count` frames of the sample clip, as RGBA at half resolution."""
    stream = open_capture(SAMPLE_VIDEO).primary.downscale(2)
    return [matte.rgba for _, matte in matte_frames(stream, range(count))]


def composite_people(*people, gray=150):
    """Each of `people` is an RGBA sprite, the column of its center, and its scale. Later ones are in front."""
    image = np.full((540, 960, 3), float(gray))
    for rgba, column, scale in people:
        affine = np.array([[scale, 0, column - scale * rgba.shape[1] / 2], [0, scale, 520 - scale * len(rgba)]])
        warped = cv2.warpAffine(rgba, affine, (960, 540)).astype(float)
        image += warped[:, :, 3:] / 255 * (warped[:, :, :3] - image)
    return image.astype(np.uint8)


def recolor_clothes(rgba):
    """Return the sprite `rgba` with different colors below the head."""
    recolored = rgba.copy()
    recolored[len(rgba) // 4 :, :, :3] = 255 - rgba[len(rgba) // 4 :, :, [1, 2, 0]]
    return recolored
