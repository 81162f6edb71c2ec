"""Deinterlacing of video, at one output frame per coded frame."""

from collections.abc import Sequence

import av
import av.filter
import numpy as np

from splatkin.arrays import Array

_MAX_FIELD_DURATION = 0.75  # In frames. A packet that is shorter holds one field.


def deinterlace_frame(frames: Sequence[av.VideoFrame]) -> av.VideoFrame:
    """Return the second of three consecutive `frames` at the time of its first field, using FFmpeg's bwdif.

    Static regions keep their full resolution. At an end of the video, pass the frame itself as its missing neighbor.
    """
    current = frames[1]
    layout = (current.width, current.height, current.format.name)
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{current.width}x{current.height}",
        pix_fmt=current.format.name,
        time_base="1",
        colorspace=str(current.colorspace),
        range=str(current.color_range),
    )
    graph.link_nodes(source, graph.add("bwdif", mode="send_frame"), graph.add("buffersink")).configure()
    for frame in frames:
        graph.vpush(frame if (frame.width, frame.height, frame.format.name) == layout else current)
    graph.vpull()  # The result for the previous frame.
    return graph.vpull()


def find_second_fields(durations: Array, is_keyframe: Array) -> Array:
    """Return a (P,) mask of the packets that hold only the second field of a frame. `durations` are in frames.

    AVCHD camcorders and broadcasts code the fields of an H.264 frame separately. FFmpeg demuxes each as a packet.
    """
    is_field = (durations > 0) & (durations < _MAX_FIELD_DURATION)
    is_second_field = np.zeros(len(is_field), bool)
    for index in np.flatnonzero(is_field[1:] & is_field[:-1]) + 1:
        starts_gop = is_keyframe[index] and not is_keyframe[index - 1]
        is_second_field[index] = not (is_second_field[index - 1] or starts_gop)
    return is_second_field
