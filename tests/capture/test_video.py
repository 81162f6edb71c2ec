"""Reading videos: frames, timestamps, color conversion, orientation and corrupt files."""

from fractions import Fraction

import av
import numpy as np
import pytest

from splatkin import SplatkinError
from splatkin.capture import open_capture
from splatkin_dev.samples import SAMPLE_VIDEO, write_video

SWATCHES = np.array([(20, 20, 20), (118, 118, 118), (205, 150, 120), (60, 90, 170), (70, 160, 80), (215, 215, 215)])
# The weights of red and blue in luma.
BT601_WEIGHTS = (0.299, 0.114)
BT709_WEIGHTS = (0.2126, 0.0722)
BT2020_WEIGHTS = (0.2627, 0.0593)


def make_indexed_frames(count):
    """Return `count` RGB frames. Each has a brightness of 10 times its index, and a red top left corner."""
    frames = np.full((count, 48, 64, 3), 10 * np.arange(count)[:, None, None, None], np.uint8)
    frames[:, :16, :16] = (200, 30, 30)
    return frames


def convert_to_ycbcr(signal, red_weight, blue_weight, full_range=False, scale=1):
    """Convert `signal` (H, W, 3) in [0, 1] to planes (3, H, W) by the ITU-R equations. `scale` is 4 for 10 bits."""
    luma = signal @ (red_weight, 1 - red_weight - blue_weight, blue_weight)
    blue_chroma = (signal[..., 2] - luma) / (2 - 2 * blue_weight)
    red_chroma = (signal[..., 0] - luma) / (2 - 2 * red_weight)
    luma_plane = 255 * luma if full_range else 16 + 219 * luma
    chroma_range = 255 if full_range else 224
    return scale * np.stack([luma_plane, 128 + chroma_range * blue_chroma, 128 + chroma_range * red_chroma])


def make_gray_ycbcr_frames(count):
    return [convert_to_ycbcr(np.full((48, 64, 3), 3 * index / 255), *BT601_WEIGHTS) for index in range(count)]


def make_color_chart(colors):
    """Return an image with one 32x64 patch for each of `colors`, side by side."""
    return np.repeat(np.repeat(colors[None], 64, 0), 32, 1)


def read_chart_colors(path):
    return next(open_capture(path).primary.read([0])).image[32, 16::32]


def write_ycbcr_video(
    path, frames, codec="libx264", pix_fmt="yuv420p", options=None, times_ms=None, configure=None, **attributes
):
    """Encode `frames`, each (3, H, W) planes of Y, Cb and Cr, without FFmpeg's color conversion.

    `attributes` are set on the codec context, and `configure(container, stream)` is called before the first frame.
    """
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options=options or {})
        height, width = frames[0].shape[1:]
        attributes |= {"width": width, "height": height, "pix_fmt": pix_fmt, "time_base": Fraction(1, 1000)}
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        if configure:
            configure(container, stream)
        dtype = np.uint16 if "10" in pix_fmt else np.uint8
        for index, planes in enumerate(frames):
            frame = av.VideoFrame(width, height, pix_fmt)
            for plane, values in zip(frame.planes, planes, strict=True):
                rows = np.frombuffer(plane, dtype).reshape(plane.height, -1)
                subsampling = round(height / plane.height)
                rows[:, : plane.width] = values[::subsampling, ::subsampling].round()
            frame.pts = 40 * index if times_ms is None else times_ms[index]
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_sample_video(path, time_offset_s=0, sample_aspect_ratio=None):
    """Remux `SAMPLE_VIDEO` to `path`, with the container's index at the start of the file."""
    options = {} if path.suffix == ".mkv" else {"movflags": "faststart"}
    with av.open(str(SAMPLE_VIDEO)) as source, av.open(str(path), "w", options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        if sample_aspect_ratio:
            stream.codec_context.sample_aspect_ratio = sample_aspect_ratio
        for packet in source.demux(video=0):
            if packet.size:
                offset = int(time_offset_s / packet.time_base)
                packet.pts += offset
                packet.dts += offset
                packet.stream = stream
                output.mux(packet)
    return path


def encode_hlg(nits):
    """Convert display light (..., 3) to an HLG signal, for a display with a peak of 1,000 nits."""
    scene_light = nits / 1000 * (nits @ (0.2627, 0.678, 0.0593) / 1000)[..., None] ** (-0.2 / 1.2)
    logarithmic = 0.17883 * np.log(np.maximum(12 * scene_light - 0.28467, 1e-9)) + 0.55991
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), logarithmic)


def encode_pq(nits):
    """Convert display light to a PQ signal."""
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


@pytest.mark.parametrize(
    ("name", "codec"), [("a b é.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("A.MOV", "libx265")]
)
def test_open_capture_reads_frames_and_times(tmp_path, name, codec):
    stream = open_capture(write_video(tmp_path / name, make_indexed_frames(20), Fraction(30000, 1001), codec)).primary
    assert (len(stream), stream.width, stream.height) == (20, 64, 48)
    assert stream.fps == pytest.approx(29.97, abs=0.03)
    np.testing.assert_allclose(stream.times_s, np.arange(20) / 29.97, atol=1e-3)
    frames = list(stream.read([0, 7, 19]))
    assert [frame.index for frame in frames] == [0, 7, 19]
    np.testing.assert_allclose([frame.image[40, 40, 1] for frame in frames], [0, 70, 190], atol=4)


@pytest.mark.parametrize("rotation_deg", [90, 180, 270])
def test_read_applies_display_rotation(tmp_path, rotation_deg):
    # The metadata is the counterclockwise rotation to apply to the stored frames.
    stored_frames = np.rot90(make_indexed_frames(2), -rotation_deg // 90, (1, 2))
    path = write_video(tmp_path / "a.mp4", stored_frames, rotation=rotation_deg)
    image = next(open_capture(path).primary.read([0])).image
    assert image.shape == (48, 64, 3)
    assert image[4, 4, 0] > 150


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("colorspace", "luma_weights"), [(1, BT709_WEIGHTS), (6, BT601_WEIGHTS)])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
def test_read_applies_color_range_and_matrix(tmp_path, full_range, colorspace, luma_weights, name, codec):
    planes = convert_to_ycbcr(make_color_chart(SWATCHES / 255), *luma_weights, full_range)
    attributes = {"colorspace": colorspace, "color_range": 2 if full_range else 1}
    path = write_ycbcr_video(tmp_path / name, [planes], codec, options={"crf": "1"}, **attributes)
    np.testing.assert_allclose(read_chart_colors(path), SWATCHES, atol=3.5)


@pytest.mark.parametrize(("transfer", "encode_signal", "white_signal"), [(18, encode_hlg, 0.75), (16, encode_pq, 0.58)])
def test_read_tone_maps_hdr(tmp_path, transfer, encode_signal, white_signal):
    assert encode_signal(np.full(3, 203.0)) == pytest.approx(white_signal, abs=0.002)  # From ITU-R BT.2408.
    bt2020_from_bt709 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = np.vstack([203 * (SWATCHES / 255) ** 2.4 @ bt2020_from_bt709.T, [[203] * 3, [300] * 3, [900] * 3]])
    planes = convert_to_ycbcr(make_color_chart(encode_signal(nits)), *BT2020_WEIGHTS, scale=4)
    attributes = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer, "color_range": 1}
    options = {"x265-params": "lossless=1:log-level=none"}
    path = write_ycbcr_video(tmp_path / "a.mov", [planes], "libx265", "yuv420p10le", options, **attributes)
    colors = read_chart_colors(path)
    np.testing.assert_allclose(colors[:-3], SWATCHES, atol=2.5)
    assert 240 < colors[-3, 1] < colors[-2, 1] < colors[-1, 1]  # Highlights are compressed, not clipped.


def test_open_capture_preserves_variable_frame_rate_times(tmp_path):
    times_ms = np.cumsum([500, 33, 33, 17, 100, 33, 67, 33])
    path = write_ycbcr_video(tmp_path / "a.mp4", make_gray_ycbcr_frames(8), times_ms=times_ms.tolist())
    stream = open_capture(path).primary
    np.testing.assert_allclose(stream.times_s, (times_ms - 500) / 1000, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=8:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}),
        ("a.mov", "libx265", {"x265-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0:log-level=none"}),
        ("a.ts", "libx264", {"g": "8"}),
        ("a.h264", "libx264", {"g": "8"}),
    ],
)
def test_read_of_sparse_indices_matches_sequential_decoding(tmp_path, name, codec, options):
    path = write_ycbcr_video(tmp_path / name, make_gray_ycbcr_frames(70), codec, options=options)
    with av.open(str(path)) as container:
        expected_images = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    stream = open_capture(path).primary
    for indices in ([6, 23, 24, 47, 69], [15], range(70)):
        for frame, index in zip(stream.read(indices), indices, strict=True):
            assert np.array_equal(frame.image, expected_images[index])


def test_read_supports_odd_frame_size(tmp_path):
    path = write_video(tmp_path / "a.webm", make_indexed_frames(2)[:, :47, :61], codec="libvpx-vp9")
    image = next(open_capture(path).primary.read([1])).image
    assert image.shape == (47, 61, 3)
    assert abs(image[-1, -1] - 10.0).max() < 4


def test_read_applies_display_flip(tmp_path):
    planes = convert_to_ycbcr(make_color_chart(SWATCHES / 255), *BT601_WEIGHTS)
    path = write_ycbcr_video(
        tmp_path / "a.mp4", [planes], configure=lambda _, stream: stream.set_display_rotation(0, hflip=True)
    )
    np.testing.assert_allclose(read_chart_colors(path), SWATCHES[::-1], atol=6)


def test_open_capture_ignores_audio_and_larger_cover_art(tmp_path):
    def add_cover_and_audio(container, _):
        cover = container.add_stream("mjpeg")
        audio = container.add_stream("aac", 8000, layout="mono")
        cover.codec_context.width, cover.codec_context.height = 256, 256
        cover.codec_context.pix_fmt = "yuvj420p"
        cover.disposition = av.stream.Disposition.attached_pic
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), format="fltp", layout="mono")
        silence.sample_rate = 8000
        container.mux([*cover.encode(av.VideoFrame(256, 256, "yuvj420p")), *audio.encode(silence), *audio.encode()])

    for name in ("a.mp4", "a.mkv"):
        path = write_ycbcr_video(tmp_path / name, make_gray_ycbcr_frames(5), configure=add_cover_and_audio)
        stream = open_capture(path).primary
        assert (len(stream), stream.width) == (5, 64)


@pytest.mark.parametrize(
    ("limit_name", "limit", "message"),
    [("MAX_FRAMES", 19, "over 19 frames"), ("MAX_VIDEO_PIXELS", 3000, "over the limit")],
)
def test_open_capture_enforces_video_limits(tmp_path, monkeypatch, limit_name, limit, message):
    path = write_video(tmp_path / "a.mkv", make_indexed_frames(20))
    monkeypatch.setattr(f"splatkin.capture.video.{limit_name}", limit)
    with pytest.raises(SplatkinError, match=message):
        open_capture(path)


def test_open_capture_accepts_metadata_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "a.mp4", make_indexed_frames(2))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(open_capture(path)) == 2


def test_open_capture_skips_frames_trimmed_without_reencoding(tmp_path):
    stream = open_capture(copy_sample_video(tmp_path / "a.mp4", time_offset_s=-4)).primary
    assert len(stream) == 50
    assert np.array_equal(next(stream.read([3])).image, next(open_capture(SAMPLE_VIDEO).primary.read([103])).image)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_open_capture_rejects_truncated_video(tmp_path, name):
    path = copy_sample_video(tmp_path / name)
    path.write_bytes(path.read_bytes()[:900_000])
    with pytest.raises(SplatkinError, match="it is truncated"):
        open_capture(path)


def test_read_skips_corrupt_frame_without_shifting_indices(tmp_path):
    path = write_video(tmp_path / "a.avi", make_indexed_frames(12), codec="mjpeg", pix_fmt="yuvj420p")
    with av.open(str(path)) as container:
        offset, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][4]
    content = path.read_bytes()
    path.write_bytes(content[:offset] + bytes(size) + content[offset + size :])
    frames = list(open_capture(path).primary.read([2, 4, 9]))
    assert [frame.index for frame in frames] == [2, 9]
    assert frames[1].image[40, 40, 1] == pytest.approx(90, abs=3)


def test_open_capture_applies_sample_aspect_ratio(tmp_path):
    stream = open_capture(copy_sample_video(tmp_path / "a.mp4", sample_aspect_ratio=Fraction(3, 2))).primary
    assert (stream.width, stream.height) == (1080, 960)


def test_open_capture_rejects_audio_only_file(tmp_path):
    with av.open(str(tmp_path / "a.wav"), "w") as container:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), format="s16", layout="mono")
        frame.sample_rate = 8000
        container.mux(container.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    with pytest.raises(SplatkinError, match="no video stream"):
        open_capture(tmp_path / "a.wav")


@pytest.mark.parametrize(
    "content", [b"", b"not a video" * 50, SAMPLE_VIDEO.read_bytes()[:200_000]], ids=["empty", "text", "truncated"]
)
def test_open_capture_rejects_unreadable_file(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(SplatkinError, match=r"Cannot read .*a\.mp4 as a video"):
        open_capture(tmp_path / "a.mp4")


def test_open_capture_does_not_follow_playlist(tmp_path):
    write_video(tmp_path / "other.ts", make_indexed_frames(3))
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:1,", str(tmp_path / "other.ts"), "#EXT-X-ENDLIST"]
    (tmp_path / "a.m3u8").write_text("\n".join(lines))
    with pytest.raises(SplatkinError, match="Cannot read"):
        open_capture(tmp_path / "a.m3u8")
