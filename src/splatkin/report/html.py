"""Render an avatar's diagnostics as one self-contained web page."""

import base64
from collections.abc import Iterable, Sequence

import cv2
import jinja2
import numpy as np

from splatkin.arrays import Array
from splatkin.body import Skeleton
from splatkin.capture import Stream
from splatkin.render.overlay import draw_skeleton
from splatkin.report.diagnostics import Diagnostics, format_ranges
from splatkin.train.validation import PosedMatte, ValidationResult

_MAX_IMAGE_HEIGHT_PX = 480
_BACKGROUND_TINT = np.array([255, 0, 160])


def render_report(
    diagnostics: Diagnostics,
    stream: Stream,
    skeleton: Skeleton,
    preview: Array,
    examples: Iterable[PosedMatte],
    validation: Sequence[ValidationResult],
) -> str:
    """Return the HTML for the avatar that has `skeleton` and the uint8 image `preview`, made from `stream`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("splatkin.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        data_url=_encode_data_url,
        label=lambda frame: frame.stream.format_frame(frame.frame_index),
        ranges=lambda frames: format_ranges(frames, diagnostics.sampled_frames, stream),
        with_skeleton=lambda frame: _draw_tracking(frame, skeleton),
        with_tint=_tint_background,
    )
    return environment.get_template("template.html").render(
        title=stream.path.absolute().name,
        diagnostics=diagnostics,
        preview=preview,
        examples=list(examples),
        validation=validation,
    )


def _draw_tracking(frame: PosedMatte, skeleton: Skeleton) -> Array:
    joints_px = frame.matte.crop_camera(frame.camera).project(skeleton.posed_joints(frame.pose))
    return draw_skeleton(np.ascontiguousarray(frame.matte.rgba[:, :, :3]), joints_px.numpy())


def _tint_background(frame: PosedMatte) -> Array:
    opacity = 0.4 + 0.6 * frame.matte.rgba[:, :, 3:] / np.float32(255)
    return (opacity * frame.matte.rgba[:, :, :3] + (1 - opacity) * _BACKGROUND_TINT).astype(np.uint8)


def _encode_data_url(image: Array) -> str:
    scale = min(_MAX_IMAGE_HEIGHT_PX / len(image), 1)
    size = [max(round(scale * side), 1) for side in image.shape[1::-1]]
    _, jpeg = cv2.imencode(".jpg", cv2.resize(image, size, interpolation=cv2.INTER_AREA)[:, :, ::-1])
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
