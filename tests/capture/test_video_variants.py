"""Interlaced video, video with alpha, and images and archives that are given as a video."""

import shutil
import zipfile
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from splatkin import SplatkinError
from splatkin.capture import open_capture
from splatkin.io.images import read_image
from splatkin_dev.image_files import write_heic
from splatkin_dev.samples import write_video

HEIGHT = 64
WIDTH = 128
FRAME_COUNT = 10


def draw_field_time(field_index):
    """Return the luma at the time of a field: a bar that moves 4 pixels per field, beside static 1-pixel stripes."""
    luma = np.full((HEIGHT, WIDTH), 40, np.uint8)
    luma[:, 4 * field_index : 4 * field_index + 16] = 200
    luma[::2, -16:] = 120
    return luma


def weave_fields(frame_index, is_top_first=True):
    luma = draw_field_time(2 * frame_index)
    second_rows = slice(int(is_top_first), None, 2)
    luma[second_rows] = draw_field_time(2 * frame_index + 1)[second_rows]
    return luma


def write_interlaced_video(path, is_top_first):
    with av.open(str(path), "w") as container:
        parameters = f"{'tff' if is_top_first else 'bff'}=1:keyint=4:scenecut=0"
        stream = container.add_stream("libx264", 25, options={"qp": "1", "x264-params": parameters})
        stream.codec_context.width = WIDTH
        stream.codec_context.height = HEIGHT
        graph = av.filter.Graph()
        source = graph.add_buffer(width=WIDTH, height=HEIGHT, format="yuv420p", time_base=Fraction(1, 25))
        field_order = graph.add("setfield", "tff" if is_top_first else "bff")
        graph.link_nodes(source, field_order, graph.add("buffersink")).configure()
        for index in range(FRAME_COUNT):
            planes = np.vstack([weave_fields(index, is_top_first), np.full((HEIGHT // 2, WIDTH), 128, np.uint8)])
            graph.vpush(av.VideoFrame.from_ndarray(planes, format="yuv420p"))
            container.mux(stream.encode(graph.vpull()))
        container.mux(stream.encode())
    return path


def encode_golomb(*values):
    return "".join(f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1) for value in values)


def pack_bits(bits):
    byte_count = -(-len(bits) // 8)
    return int(bits.ljust(8 * byte_count, "0"), 2).to_bytes(byte_count)


def pack_nal_unit(header, payload):
    escaped = bytearray()
    for byte in payload:
        escaped += b"\3" * (escaped[-2:] == b"\0\0" and byte <= 3) + bytes([byte])
    return b"\0\0\0\1" + bytes([header]) + escaped


def encode_field_pictures(frame_index):
    """Return a frame as two H.264 field pictures of raw (I_PCM) macroblocks. No encoder in PyAV codes fields."""
    timing = f"1 0000 1{1:032b}{50:032b}1 0000".replace(" ", "")  # The VUI: 50 fields per second.
    sequence = f"{77:08b}{0:08b}{30:08b}{encode_golomb(0, 0, 2, 2)}0{encode_golomb(WIDTH // 16 - 1, HEIGHT // 32 - 1)}"
    parameter_sets = pack_nal_unit(0x67, pack_bits(f"{sequence}0010{timing}1"))
    parameter_sets += pack_nal_unit(0x68, pack_bits("1100111000111100" + "1"))
    pictures = []
    for is_bottom in (0, 1):
        is_idr = frame_index % 4 == 0 and not is_bottom
        bits = f"{encode_golomb(0, 7, 0)}{frame_index % 4:04b}1{is_bottom}"
        bits += (encode_golomb(frame_index) + "00" if is_idr else "0") + encode_golomb(0, 1)
        payload = b""
        for block in weave_fields(frame_index)[is_bottom::2].reshape(-1, 16, WIDTH // 16, 16).swapaxes(1, 2):
            for macroblock in block:
                payload += pack_bits(bits + encode_golomb(25)) + macroblock.tobytes() + b"\x80" * 128
                bits = ""
        picture = pack_nal_unit(0x65 if is_idr else 0x61, payload + b"\x80")
        pictures.append(pack_nal_unit(0x09, b"\x10") + parameter_sets * is_idr + picture)
    return pictures


def write_field_coded_video(path, fields_per_packet):
    fields = [field for index in range(FRAME_COUNT) for field in encode_field_pictures(index)]
    raw_path = path.with_suffix(".h264")
    raw_path.write_bytes(b"".join(fields))
    if path == raw_path:
        return path
    with av.open(str(raw_path)) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for index in range(0, len(fields), fields_per_packet):
            packet = av.Packet(b"".join(fields[index : index + fields_per_packet]))
            packet.stream = stream
            packet.time_base = Fraction(1, 50)
            packet.pts = index
            packet.dts = index
            packet.duration = fields_per_packet
            packet.is_keyframe = index % 8 == 0
            container.mux(packet)
    return path


def assert_is_deinterlaced(path):
    stream = open_capture(path).primary
    assert (len(stream), stream.fps) == (FRAME_COUNT, pytest.approx(25))
    images = [frame.image for frame in stream.read(range(FRAME_COUNT))]
    assert len(images) == FRAME_COUNT
    for index, image in enumerate(images):
        errors = np.abs(image[:, :, 1] - (draw_field_time(2 * index) - 16.0) * 255 / 219)
        assert errors[4:-4, :-16].max() < 40  # The combs of the woven fields are 186 levels deep.
        assert errors[:, :-16].mean() < 2
    for indices in ([3], [0, 4, 9], [7, 8]):
        for frame, index in zip(stream.read(indices), indices, strict=True):
            assert np.array_equal(frame.image, images[index])


@pytest.mark.parametrize(("name", "is_top_first"), [("a.mts", True), ("a.mp4", False), ("a.mkv", True)])
def test_interlaced_frames_show_their_first_field(tmp_path, name, is_top_first):
    assert_is_deinterlaced(write_interlaced_video(tmp_path / name, is_top_first))


@pytest.mark.parametrize(
    ("name", "fields_per_packet"), [("a.mts", 1), ("a.mts", 2), ("a.mp4", 1), ("a.mp4", 2), ("a.h264", 1)]
)
def test_separately_coded_fields_form_one_frame(tmp_path, name, fields_per_packet):
    assert_is_deinterlaced(write_field_coded_video(tmp_path / name, fields_per_packet))


def write_alpha_video(path, alphas, codec="qtrle", pix_fmt="argb", rotation_deg=0):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.height, stream.codec_context.width = alphas[0].shape
        stream.codec_context.pix_fmt = pix_fmt
        stream.set_display_rotation(rotation_deg)
        for alpha in alphas:
            rgba = np.dstack([np.full((*alpha.shape, 3), (200, 30, 40), np.uint8), alpha])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgba, format="rgba")))
        container.mux(stream.encode())
    return path


def draw_alpha(frame_index):
    alpha = np.zeros((HEIGHT, WIDTH), np.uint8)
    alpha[8:40, 16 * frame_index : 16 * frame_index + 32] = 255
    alpha[40:48] = 128
    return alpha


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "rotation_deg"),
    [
        ("a.mov", "prores_ks", "yuva444p10le", 0),
        ("a.mov", "qtrle", "argb", 90),
        ("a.mkv", "ffv1", "yuva420p", 0),
        ("a.webm", "libvpx-vp9", "yuva420p", 0),
    ],
)
def test_alpha_is_the_mask(tmp_path, name, codec, pix_fmt, rotation_deg):
    alphas = [0 * draw_alpha(0), *map(draw_alpha, range(1, 5))]  # The person enters after the first frame.
    stream = open_capture(write_alpha_video(tmp_path / name, alphas, codec, pix_fmt, rotation_deg)).primary
    assert stream.has_masks
    for frame, index in zip(stream.read([1, 4]), [1, 4], strict=True):
        assert np.abs(frame.mask.astype(int) - np.rot90(alphas[index], rotation_deg // 90)).mean() < 1
        np.testing.assert_allclose(frame.image[20, 20], (200, 30, 40), atol=5)


@pytest.mark.parametrize("levels", [[255] * 5, [0, 128, 255, 255, 255]], ids=["opaque", "fade"])
def test_alpha_without_transparent_background_is_not_a_mask(tmp_path, levels):
    alphas = [np.full((HEIGHT, WIDTH), level, np.uint8) for level in levels]
    stream = open_capture(write_alpha_video(tmp_path / "a.mov", alphas)).primary
    assert not stream.has_masks
    assert next(stream.read([2])).mask is None


def test_tiled_heic_is_a_video_of_one_frame(tmp_path):
    luma = draw_field_time(20)
    [frame] = open_capture(write_heic(tmp_path / "a.heic", np.dstack([luma] * 3))).primary.read([0])
    np.testing.assert_allclose(frame.image[:, :, 0], luma, atol=1)


def test_animated_avif_is_a_video(tmp_path):
    first, *others = (Image.fromarray(draw_field_time(index)).convert("RGB") for index in range(3))
    first.save(tmp_path / "a.avif", save_all=True, append_images=others, duration=40)
    assert len(open_capture(tmp_path / "a.avif")) == 3


@pytest.mark.parametrize(
    ("archive_format", "name"), [("zip", "ZIP"), ("tar", "tar"), ("gztar", "gzip"), ("bztar", "bzip2"), ("xztar", "xz")]
)
def test_archive_is_rejected_with_its_format(tmp_path, archive_format, name):
    (tmp_path / "frames").mkdir()
    Image.new("RGB", (16, 16)).save(tmp_path / "frames/1.jpg")
    path = tmp_path / shutil.make_archive(tmp_path / "a", archive_format, tmp_path / "frames")
    for read in (open_capture, read_image):
        with pytest.raises(SplatkinError, match=f"is an? {name} archive. Extract it"):
            read(path)


def test_uncompressed_archive_is_not_decoded_as_its_content(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_video(tmp_path / "a.ts", np.zeros((30, 48, 64, 3), np.uint8)))
    with pytest.raises(SplatkinError, match="ZIP archive"):
        open_capture(tmp_path / "a.zip")


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_array_file_is_rejected_with_its_format(tmp_path, name, save):
    save(tmp_path / name, np.zeros((2, 8, 8, 3), np.uint8))
    with pytest.raises(SplatkinError, match="NumPy array file"):
        open_capture(tmp_path / name)
