"""Images round-trip through each output format, and a failed write leaves the previous output intact."""

import weakref

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from splatkin.render import write_images
from splatkin.render.output import write_frames

COLORS = [(200, 30, 40), (20, 180, 60), (255, 255, 255)]


def make_images(colors=COLORS):
    return (torch.tensor(color).expand(33, 47, 3) / 255 for color in colors)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_mp4_round_trips_with_odd_size(tmp_path):
    write_images(tmp_path / "a.mp4", make_images(), 12.5)
    with av.open(str(tmp_path / "a.mp4")) as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.08, 0.16])
    np.testing.assert_allclose([frame.to_ndarray(format="rgb24")[16, 16] for frame in frames], COLORS, atol=4)


def test_mp4_has_index_before_frames_and_color_tags(tmp_path):
    path = tmp_path / "é %d #1.mp4"
    write_images(path, make_images(), 25)
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    assert b"colrnclx\0\1\0\x0d\0\1\0" in content  # BT.709 primaries and matrix, sRGB transfer, limited range.


@pytest.mark.parametrize("level_count", [4, 256])
def test_gif_frames_equal_independently_quantized_frames(tmp_path, level_count):
    frames = np.random.default_rng(0).integers(level_count, size=(5, 40, 50, 3)) * (255 // (level_count - 1))
    frames = frames.astype(np.uint8)
    frames[1:4] = frames[0]  # Frame 1 is unchanged, frame 2 changes in two corners of a box, and frame 3 reverts that.
    frames[2, 5:9, 7:12] = 255
    frames[2, 30:33, 40:45] = 0
    write_frames(tmp_path / "a.gif", iter(frames), 25)
    with av.open(str(tmp_path / "a.gif")) as container:
        decoded = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    expected = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE).convert("RGB") for frame in frames]
    assert np.array_equal(decoded, expected)


def test_gif_writer_releases_earlier_frames(tmp_path, monkeypatch):
    live_images = weakref.WeakValueDictionary()
    quantize = Image.Image.quantize

    def quantize_and_register(image, **options):
        assert len(live_images) <= 2
        quantized = quantize(image, **options)
        live_images[id(quantized)] = quantized
        return quantized

    monkeypatch.setattr(Image.Image, "quantize", quantize_and_register)
    write_images(tmp_path / "a.gif", make_images(5 * COLORS), 25)


def test_gif_preserves_colors_and_total_duration(tmp_path):
    write_images(tmp_path / "a.gif", make_images(), 30)
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(gif)]
    assert [frame.getpixel((0, 0)) for frame in frames] == COLORS
    assert sum(frame.info["duration"] for frame in frames) == 100


def test_directory_output_removes_only_stale_frames(tmp_path):
    (tmp_path / "other.png").write_bytes(b"other")
    write_images(tmp_path, make_images())
    write_images(tmp_path, make_images(COLORS[1:]))
    other_path, *frame_paths = sorted(tmp_path.iterdir())
    assert other_path.read_bytes() == b"other"
    assert [Image.open(path).getpixel((0, 0)) for path in frame_paths] == COLORS[1:]


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "frames"])
def test_interrupted_write_preserves_previous_output(tmp_path, name):
    def generate_then_interrupt():
        yield from make_images(COLORS[1:])
        raise KeyboardInterrupt

    write_images(tmp_path / name, make_images())
    expected = read_files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_images(tmp_path / name, generate_then_interrupt())
    assert read_files(tmp_path) == expected
