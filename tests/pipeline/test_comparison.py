"""`compare`, through the command line and the public function."""

import json
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import splatkin
from splatkin.cli import main
from splatkin.io.images import CompactImage
from splatkin_dev.samples import write_video

FRAME_NUMBERS = (1, 2, 10)  # Their natural order differs from their lexicographic order.
CLEAN_IMAGES = np.array([skimage.data.astronaut()[top : top + 150, 180:244] for top in (0, 60, 120)])
DISTORTED_IMAGES = CLEAN_IMAGES.copy()
DISTORTED_IMAGES[1, :30] //= 2
DISTORTED_IMAGES[2, 110:, :] = 128


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The clean and the distorted images, each as a directory and as a lossless video."""
    monkeypatch.chdir(tmp_path)
    for name, images in (("clean", CLEAN_IMAGES), ("distorted", DISTORTED_IMAGES)):
        Path(name).mkdir()
        for number, image in zip(FRAME_NUMBERS, images, strict=True):
            Image.fromarray(image).save(f"{name}/{number}.png")
        write_video(f"{name}.mkv", images, codec="ffv1", pix_fmt="bgr0")


def test_compare_json_matches_reference_scores(capsys):
    main(["compare", "clean/2.png", "distorted/2.png", "--json", "--variant", "unscaled"])
    actual = json.loads(capsys.readouterr().out)
    clean = CLEAN_IMAGES[1]
    distorted = DISTORTED_IMAGES[1]
    expected = {
        "psnr": peak_signal_noise_ratio(clean, distorted),
        "ssim": structural_similarity(
            clean, distorted, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
        ),
        "lpips": splatkin.LPIPS(variant="unscaled")(torch.tensor(clean) / 255, torch.tensor(distorted) / 255).item(),
    }
    assert list(actual) == ["frames", "psnr", "ssim", "lpips", "lpips_net", "lpips_variant", "pairs"]
    assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert (actual["lpips_net"], actual["lpips_variant"]) == ("vgg", "unscaled")
    assert actual["pairs"] == [{"a": "2", "b": "2"} | {key: actual[key] for key in expected}]


def test_compare_gives_same_scores_for_directories_and_videos(capsys):
    expected = [splatkin.compare(f"clean/{number}.png", f"distorted/{number}.png").lpips for number in FRAME_NUMBERS]
    assert 0 == expected[0] < expected[1] < expected[2]
    for inputs in (("clean", "distorted"), ("clean.mkv", "distorted.mkv"), ("clean.mkv", "distorted")):
        comparison = splatkin.compare(*inputs)
        assert [pair.lpips for pair in comparison.pairs] == expected
        assert comparison.lpips == pytest.approx(np.mean(expected))
    main(["compare", "clean", "distorted"])
    header, *rows = capsys.readouterr().out.splitlines()
    assert "LPIPS (vgg, standard)" in header
    assert [row.split()[0] for row in rows] == ["1", "2", "10", "mean"]


def test_compare_converts_wide_images_to_float_only_in_tiles(monkeypatch):
    clean = np.tile(CLEAN_IMAGES[0, :20], (1, 40, 1))  # 2,560 pixels wide.
    distorted = clean.copy()
    distorted[:, 1000:1100] //= 2
    Image.fromarray(clean).save("a.png")
    Image.fromarray(distorted).save("b.png")
    to_float = CompactImage.to_float

    def convert_tile(image, window):
        tile = to_float(image, window)
        assert tile.size < 0.6 * clean.size
        return tile

    monkeypatch.setattr(CompactImage, "to_float", convert_tile)
    actual = splatkin.compare("a.png", "b.png")
    ssim = structural_similarity(clean, distorted, channel_axis=2, gaussian_weights=True, use_sample_covariance=False)
    lpips = splatkin.LPIPS(tile_size_px=4096)(torch.tensor(clean) / 255, torch.tensor(distorted) / 255).item()
    expected = (peak_signal_noise_ratio(clean, distorted), ssim, lpips)
    assert (actual.psnr, actual.ssim, actual.lpips) == pytest.approx(expected, rel=1e-4)


def test_heat_map_locates_difference_in_worst_pair():
    splatkin.compare("clean", "distorted", heat_map="heat.png")
    left, right, heat_map = np.split(np.asarray(Image.open("heat.png"))[:150], 3, 1)
    assert np.array_equal(left, CLEAN_IMAGES[2])
    assert np.array_equal(right, DISTORTED_IMAGES[2])
    assert heat_map[120:].mean() > 5 * heat_map[:40].mean()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("clean/1.png small.png", "clean/1.png is 64x150, but small.png is 12x20"),
        ("small.png small.png", "needs 16 pixels"),
        ("clean/1.png distorted.mkv", "has 1 images"),
        ("clean distorted", "distorted has 11, but clean does not"),
        ("clean missing", "missing does not exist"),
        ("clean clean --heat-map clean/2.png", "also an input"),
        ("clean clean --weights small.png", "as LPIPS weights"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, expected_message, capsys):
    Image.new("L", (12, 20)).save("small.png")
    Path("distorted/2.png").rename("distorted/11.png")
    with pytest.raises(SystemExit) as exit_info:
        main(["compare", *arguments.split()])
    assert exit_info.value.code == 2
    assert expected_message in capsys.readouterr().err
