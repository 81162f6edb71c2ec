"""Reading video files with PyAV."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import cast

import av
import cv2
import numpy as np
from av.stream import Disposition

from splatkin.arrays import Array
from splatkin.capture.color_conversion import convert_to_display_rgb, extract_display_alpha, has_alpha
from splatkin.capture.interlacing import deinterlace_frame, find_second_fields
from splatkin.capture.model import MAX_MATTED_MEAN_ALPHA, Frame, Stream
from splatkin.errors import SplatkinError
from splatkin.io.archives import check_not_archive
from splatkin.io.images import decode_image, is_special_still_image
from splatkin.io.read import wrap_read_errors
from splatkin.limits import MAX_FRAMES, MAX_SIDE_PX, MAX_VIDEO_PIXELS
from splatkin.motion.model import DEFAULT_FPS

_MISSING_PTS = np.iinfo(np.int64).min
_DECODER_OPTIONS = {"max_pixels": str(MAX_VIDEO_PIXELS)}
# A file is truncated if its packets end before this fraction of the duration in its header, minus the tolerance.
_MIN_DURATION_FRACTION = 0.95
_DURATION_TOLERANCE_S = 0.5
_ALPHA_SAMPLE_COUNT = 5
# WebM stores alpha beside the frames, and only libvpx decodes it.
_WEBM_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_INTERLACED_FIELD_ORDERS = (2, 3, 4, 5)  # Values of FFmpeg's AVFieldOrder.


@dataclass(frozen=True, eq=False)
class _PacketIndex:
    """The metadata of the P packets of one video stream, in decoding order."""

    video_stream_index: int  # Into `container.streams.video`.
    pts: Array  # (P,) presentation timestamps, or `_MISSING_PTS`
    durations: Array  # (P,) in the units of `pts`, or 0
    is_keyframe: Array  # (P,) bool
    frame_packets: Array  # (F,) the packet of each frame, in presentation order
    is_second_field: Array  # (P,) bool: whether the packet completes the frame of the previous packet
    is_interlaced: bool = False

    @cached_property
    def has_timestamps(self) -> bool:
        """Whether every packet has a timestamp, and no two frames have the same one."""
        is_unique = len(np.unique(self.pts[self.frame_packets])) == len(self.frame_packets)
        return is_unique and self.pts.min() > _MISSING_PTS

    def merge_fields(self, frames_per_tick: float) -> "_PacketIndex":
        """Return the index in which two packets that hold one field each count as one frame."""
        is_second_field = find_second_fields(self.durations * frames_per_tick, self.is_keyframe)
        return replace(
            self,
            pts=np.where(is_second_field, np.roll(self.pts, 1), self.pts),
            is_keyframe=self.is_keyframe & ~is_second_field,
            frame_packets=self.frame_packets[~is_second_field[self.frame_packets]],
            is_second_field=is_second_field,
        )

    def find_required_packets(self, frame_indices: Sequence[int]) -> Array:
        """Return a (P,) mask of the packets to decode for `frame_indices`, or of all packets without timestamps.

        A frame requires the packets from the last keyframe that is presented no later than it, up to its own. An
        interlaced frame also requires the frames before and after it.
        """
        indices = np.array(frame_indices, int)
        if self.is_interlaced:
            indices = np.unique((indices[:, None] + (-1, 0, 1)).clip(0, len(self.frame_packets) - 1))
        is_required = np.full(len(self.pts), not self.has_timestamps)
        keyframe_packets = np.flatnonzero(self.is_keyframe)
        for packet_index in self.frame_packets[indices].tolist():
            keyframe_index = np.searchsorted(keyframe_packets, packet_index, side="right") - 1
            if keyframe_index >= 0 and self.pts[keyframe_packets[keyframe_index]] > self.pts[packet_index]:
                keyframe_index -= 1  # In an open GOP, a leading frame also references the previous GOP.
            start = keyframe_packets[keyframe_index] if keyframe_index >= 0 else 0
            is_required[start : packet_index + 1] = True
        is_required[1:] |= is_required[:-1] & self.is_second_field[1:]
        return is_required


def open_video(path: Path) -> Stream:
    """Index the packets of the video at `path`, and return a stream that decodes frames on demand.

    If the video has a transparent background, its alpha channel is the mask. An image is a video of one frame.
    """
    if is_special_still_image(path):
        image = decode_image(path, cv2.IMREAD_COLOR_RGB)
        return _make_stream(path, np.zeros(1), image, lambda indices: (Frame(0, image.copy()) for _ in indices), False)
    with wrap_read_errors(path, "a video"):
        check_not_archive(path)  # FFmpeg can mistake an archive for one of the files in it.
    with _open_container(path) as container:
        # Headers often lack the frame count, but packets can be counted without decoding them.
        packets = _build_packet_index(container)
    with _open_container(path) as container:
        video_stream = container.streams.video[packets.video_stream_index]
        codec_context = video_stream.codec_context
        size = _compute_display_size(video_stream, codec_context) if codec_context.width else None
        packet_count = len(packets.frame_packets)
        rate = video_stream.guessed_rate
        first_frame = next(_decode_packets(container, video_stream, np.ones(len(packets.pts), bool)), None)
        if first_frame is None:
            raise SplatkinError(
                f"None of the frames of {path} can be decoded. Convert it to H.264, or use another copy."
            )
        if first_frame.interlaced_frame or codec_context.field_order in _INTERLACED_FIELD_ORDERS:
            packets = replace(packets, is_interlaced=True)
            if codec_context.name == "h264" and codec_context.framerate and video_stream.time_base:
                packets = packets.merge_fields(float(video_stream.time_base) * float(codec_context.framerate))
                rate = codec_context.framerate
        times_s = np.arange(len(packets.frame_packets)) / float(rate or DEFAULT_FPS)
        if packets.has_timestamps and video_stream.time_base:
            frame_pts = packets.pts[packets.frame_packets]
            times_s = (frame_pts - frame_pts[0]) * float(video_stream.time_base)
            if video_stream.frames > packet_count:
                _check_duration(times_s[-1], float((video_stream.duration or 0) * video_stream.time_base))
        size = size or _compute_display_size(video_stream, first_frame)
        first_image = convert_to_display_rgb(first_frame, *size)
        has_masks = has_alpha(first_frame) and _is_matted(path, packets, extract_display_alpha(first_frame, *size))
    return _make_stream(path, times_s, first_image, partial(_read_frames, path, packets, has_masks), has_masks)


def _make_stream(
    path: Path, times_s: Array, first_image: Array, read: Callable[[Sequence[int]], Iterator[Frame]], has_masks: bool
) -> Stream:
    frame_count = len(times_s)
    return Stream(
        path=path,
        names=[f"frame_{index:06d}" for index in range(frame_count)],
        times_s=times_s,
        fps=float((frame_count - 1) / times_s[-1]) if frame_count > 1 else DEFAULT_FPS,
        width=first_image.shape[1],
        height=first_image.shape[0],
        read=read,
        files=[path],
        has_masks=has_masks,
    )


def _is_matted(path: Path, packets: _PacketIndex, first_alpha: Array) -> bool:
    """Return whether the first frame and most others have a transparent background. Empty frames do not count."""
    if first_alpha.mean() >= MAX_MATTED_MEAN_ALPHA:
        return False
    indices = np.unique(np.linspace(0, len(packets.frame_packets) - 1, _ALPHA_SAMPLE_COUNT).astype(int))
    masks = (frame.mask for frame in _read_frames(path, packets, with_alpha=True, indices=indices.tolist()))
    means = [mask.mean() for mask in masks if mask is not None and mask.max() > 127]
    return bool(means and np.median(means) < MAX_MATTED_MEAN_ALPHA)


@contextmanager
def _open_container(path: Path) -> Iterator[av.container.InputContainer]:
    """Open the video at `path`. Errors inside the block become `SplatkinError`."""
    with wrap_read_errors(path, "a video"), path.open("rb") as file:
        try:
            if not file.peek(1):
                raise ValueError("it is empty")
            # With a file object and no protocols, neither a file name nor a playlist can make FFmpeg open a URL or
            # another file.
            with av.open(file, "r", options={"protocol_whitelist": "none", **_DECODER_OPTIONS}) as container:
                yield container
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from error


def _compute_display_size(
    video_stream: av.VideoStream, source: av.VideoFrame | av.VideoCodecContext
) -> tuple[int, int]:
    """Return the width and height of `source` with square pixels. Raise ValueError if they exceed the limits."""
    width = round(source.width * (video_stream.sample_aspect_ratio or 1))
    height = source.height
    if width * height > MAX_VIDEO_PIXELS or max(width, height) > MAX_SIDE_PX:
        raise ValueError(
            f"its frames are {width}x{height}, over the limit of {MAX_VIDEO_PIXELS:,} pixels or {MAX_SIDE_PX} per side"
        )
    return width, height


def _build_packet_index(container: av.container.InputContainer) -> _PacketIndex:
    """Demux `container` without decoding, and index the packets of its main video stream."""
    video_streams = [stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition]
    if not video_streams:
        raise ValueError("it has no video stream")
    candidates = [stream for stream in video_streams if stream.codec_context]
    if not candidates:
        raise ValueError("its video codec is not supported")
    pixel_counts = {
        stream.index: math.prod(_compute_display_size(stream, stream.codec_context)) for stream in candidates
    }
    records_by_stream: dict[int, list[tuple[int, int, bool, bool]]] = {stream.index: [] for stream in candidates}
    end_time_s = 0.0
    for packet in container.demux():
        if not packet.size:
            continue
        end_pts = (packet.pts or 0) + (packet.duration or 0)
        end_time_s = max(end_time_s, float(end_pts * (packet.time_base or 0)))
        records = records_by_stream.get(packet.stream_index)
        if records is not None:
            packet_pts = _MISSING_PTS if packet.pts is None else packet.pts
            records.append((packet_pts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
            if len(records) > MAX_FRAMES:
                raise ValueError(f"it has over {MAX_FRAMES:,} frames, which is the limit")
    # Cover art can be a stream with one frame, and phones add depth or thumbnail streams of lower resolution.
    main_stream = max(
        candidates, key=lambda stream: (len(records_by_stream[stream.index]) > 1, pixel_counts[stream.index])
    )
    if "matroska" in container.format.name:  # Matroska stores no frame count, only the longest stream's duration.
        _check_duration(end_time_s, (container.duration or 0) / av.time_base)
    pts, durations, is_keyframe, is_discarded = (
        np.array(records_by_stream[main_stream.index], np.int64).reshape(-1, 4).T
    )
    presentation_order = np.argsort(pts, kind="stable")
    frame_packets = presentation_order[is_discarded[presentation_order] == 0]
    if not len(frame_packets):
        raise ValueError("it has no frames")
    return _PacketIndex(
        video_stream_index=container.streams.video.index(main_stream),
        pts=pts,
        durations=durations,
        is_keyframe=is_keyframe > 0,
        frame_packets=frame_packets,
        is_second_field=np.zeros(len(pts), bool),
    )


def _check_duration(actual_s: float, expected_s: float) -> None:
    if actual_s < _MIN_DURATION_FRACTION * expected_s - _DURATION_TOLERANCE_S:
        raise ValueError(f"it is truncated at {actual_s:.1f} of {expected_s:.1f} seconds")


def _read_frames(path: Path, packets: _PacketIndex, with_alpha: bool, indices: Sequence[int]) -> Iterator[Frame]:
    """Yield the frames at `indices`, skipping corrupt ones. With `with_alpha`, any alpha channel is the mask.

    Frames are identified by timestamp if possible, so that a corrupt frame does not shift the indices of later ones.
    Otherwise they are identified by their position in the decoder's output.
    """
    has_timestamps = packets.has_timestamps
    frame_ids = packets.pts[packets.frame_packets[list(indices)]].tolist() if has_timestamps else indices
    pending_indices = dict(zip(frame_ids, indices, strict=True))
    with _open_container(path) as container:
        video_stream = container.streams.video[packets.video_stream_index]
        codec_context = video_stream.codec_context
        size = _compute_display_size(video_stream, codec_context) if codec_context.width else None
        frames = _decode_packets(container, video_stream, packets.find_required_packets(indices))
        for position, neighborhood in enumerate(_iter_neighborhoods(frames)):
            frame = neighborhood[1]
            size = size or _compute_display_size(video_stream, frame)
            index = pending_indices.pop(frame.pts if has_timestamps else position, None)
            if index is not None:
                if frame.interlaced_frame:
                    frame = deinterlace_frame(neighborhood)
                mask = extract_display_alpha(frame, *size) if with_alpha and has_alpha(frame) else None
                yield Frame(index, convert_to_display_rgb(frame, *size), mask)
            if not pending_indices:
                return


def _iter_neighborhoods(frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, ...]]:
    """Yield the previous, current and next frame for each of `frames`. The current one replaces a missing neighbor.

    It also replaces the next frame unless it is interlaced, so that progressive video is not decoded ahead.
    """
    previous = None
    current = next(frames, None)
    while current is not None:
        following = next(frames, None) if current.interlaced_frame else None
        yield previous or current, current, following or current
        previous = current
        current = following or next(frames, None)


def _create_decoder(video_stream: av.VideoStream) -> av.VideoCodecContext:
    decoder = video_stream.codec_context
    metadata = {key.lower(): value for key, value in video_stream.metadata.items()}
    if metadata.get("alpha_mode") == "1" and decoder.name in _WEBM_ALPHA_DECODERS:
        container_tags = {name: getattr(decoder, name) for name in ("color_primaries", "color_trc", "colorspace")}
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(_WEBM_ALPHA_DECODERS[decoder.name], "r"))
        for name, value in container_tags.items():
            setattr(decoder, name, value)
    decoder.thread_type = "AUTO"
    decoder.options = dict(_DECODER_OPTIONS)
    return decoder


def _decode_packets(
    container: av.container.InputContainer, video_stream: av.VideoStream, is_required: Array
) -> Iterator[av.VideoFrame]:
    """Decode the packets selected by the mask `is_required`, flushing the decoder after each consecutive run."""
    decoder = _create_decoder(video_stream)

    def decode_packet(packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            return decoder.decode(packet)
        except av.InvalidDataError:
            return []

    is_run_end = is_required & ~np.append(is_required[1:], False)
    packet_count = len(np.trim_zeros(is_required, "b"))
    packets = islice((packet for packet in container.demux(video_stream) if packet.size), packet_count)
    for packet, should_decode, should_flush in zip(packets, is_required, is_run_end, strict=False):
        if should_decode:
            yield from decode_packet(packet)
        if should_flush:
            yield from decode_packet(None)
            decoder.flush_buffers()
