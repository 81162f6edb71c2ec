"""From one video, write a copy that is ten times as long and a copy in 4K, as inputs for videos.py."""

from pathlib import Path

import av
import cv2
import tyro

REPEAT_COUNT = 10
WIDTH_PX = 2160
HEIGHT_PX = 3840


def write_repeated_video(input_path: Path, output_path: Path) -> None:
    """Write the input `REPEAT_COUNT` times in succession, without re-encoding it."""
    with av.open(str(output_path), "w") as output:
        output_stream = None
        timestamp_offset = 0
        for _ in range(REPEAT_COUNT):
            with av.open(str(input_path)) as source:
                output_stream = output_stream or output.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if not packet.size:
                        continue
                    packet.pts += timestamp_offset
                    packet.dts += timestamp_offset
                    packet.stream = output_stream
                    output.mux(packet)
                timestamp_offset += source.streams.video[0].duration


def write_4k_video(input_path: Path, output_path: Path) -> None:
    """Write the input in portrait orientation at `WIDTH_PX` x `HEIGHT_PX`, cropped to its center."""
    with av.open(str(input_path)) as source, av.open(str(output_path), "w") as output:
        encoder_options = {"preset": "veryfast", "g": "30"}
        fps = source.streams.video[0].average_rate
        output_stream = output.add_stream("h264", fps, encoder_options, width=WIDTH_PX, height=HEIGHT_PX)
        for frame in source.decode(video=0):
            margin_px = max(frame.width - frame.height * WIDTH_PX // HEIGHT_PX, 0) // 2
            crop = frame.to_ndarray(format="rgb24")[:, margin_px : frame.width - margin_px]
            image = cv2.resize(crop, (WIDTH_PX, HEIGHT_PX))
            output.mux(output_stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        output.mux(output_stream.encode())


def main(video: Path, output_directory: Path, /) -> None:
    """Write long.mp4 and 4k.mp4.

    Args:
        video: A video with a person at its center.
        output_directory: The directory for both videos.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    write_repeated_video(video, output_directory / "long.mp4")
    write_4k_video(video, output_directory / "4k.mp4")


if __name__ == "__main__":
    tyro.cli(main)
