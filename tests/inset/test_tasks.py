"""InsetGAN's tasks on the demonstration generators, through the library and the command line."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import splatkin
from splatkin import InsetGAN
from splatkin.body import landmarks
from splatkin.capture import open_capture
from splatkin.cli import main
from splatkin.inset import InsetGANSettings, compute_border_error, load_generator
from splatkin.inset.parts import PartLocator
from splatkin.io.images import read_image
from splatkin.pipeline.models import load_models
from splatkin_dev.samples import SAMPLE_VIDEO

ROOT = Path(__file__).parents[2]
DEMONSTRATION_DIRECTORY = ROOT / "src/splatkin/inset/demonstration"
FAST_SETTINGS = InsetGANSettings(steps_per_round=2, projection_steps_per_phase=12)


@pytest.fixture(scope="module")
def gan():
    return InsetGAN(device="cpu", settings=InsetGANSettings(steps_per_round=14))


@pytest.fixture
def locator():
    return PartLocator(load_models().detector)


@pytest.fixture
def fast_commands(monkeypatch, tmp_path):
    """Run commands in `tmp_path`. They have no option for the settings, so those are bound to the class they call."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(splatkin, "InsetGAN", partial(InsetGAN, settings=FAST_SETTINGS))


def generate_image(gan, kind, source):
    return gan.load_input(kind, source).generate_output().image


def read_first_sample_frame():
    return next(open_capture(SAMPLE_VIDEO).primary.read([0])).image


def test_demonstration_generators_are_small_and_generate_detectable_people(gan, locator):
    assert sum(path.stat().st_size for path in DEMONSTRATION_DIRECTORY.iterdir()) < 12e6
    for seed in range(3):
        detection = locator.detect_person(generate_image(gan, "body", seed))
        assert detection.confidence[landmarks.BODY].mean() > 0.8
        assert locator.detect_face(generate_image(gan, "face", seed)) is not None


def test_montage_removes_seam_and_preserves_face_and_body(gan):
    result = gan.fit_parts(gan.load_input("body", 6), {"face": gan.load_input("face", 12)})
    error_before, error_after = (
        compute_border_error(composite.canvas.image, composite.insets[0].image, composite.regions[0])
        for composite in (result.before, result.after)
    )
    assert error_after < error_before / 4
    changes = (result.after.render_image() - result.before.render_image()).abs()
    assert changes[result.after.regions[0].core].mean() < 0.05
    assert changes[80:].mean() < 0.01


def test_locate_region_finds_each_part_in_sample_frame(gan, locator):
    canvas = torch.from_numpy(read_first_sample_frame() / 255).float()
    # Read off that frame, as fractions of its width and height.
    expected_centers = {
        "face": (0.5, 0.16),
        "left_hand": (0.83, 0.48),
        "right_hand": (0.17, 0.48),
        "shoes": (0.5, 0.89),
    }
    for part, expected_center in expected_centers.items():
        inset = generate_image(gan, part.split("_")[-1], 0)
        box_region = locator.locate_region(part, "box", canvas, inset)
        outline_region = locator.locate_region(part, "outline", canvas, inset)
        center_px = box_region.mask.nonzero().float().mean(0).flip(0)
        np.testing.assert_allclose(center_px / torch.tensor([720, 960]), expected_center, atol=0.04)
        assert 0.1 < outline_region.mask.sum() / box_region.mask.sum() < 0.9


def test_refine_changes_only_parts_and_saves_matching_latents(gan, fast_commands):
    main(["inset", "refine", "3", "-o", "é b.png", "--parts", "face", "hands", "shoes"])
    assert set(load_file("é b.safetensors")) == {"body", "face", "left_hand", "right_hand", "shoes"}
    canvas = generate_image(gan, "body", "é b.safetensors").clamp(0, 1).numpy()
    differences = np.abs(read_image(Path("é b.png")) - canvas).max(2)
    assert differences[70:100].max() < 0.003
    assert differences[:50].max() > 0.1
    assert read_image(Path("é b.sheet.png")).shape[1] > 4000


def test_project_approaches_photo_and_its_latents_get_distinct_bodies(fast_commands):
    cv2.imwrite("photo.jpg", read_first_sample_frame()[30:300, 230:500, ::-1])
    main(["inset", "project", "photo.jpg", "-o", "face.png"])
    target = cv2.resize(read_image(Path("face.sheet.png"))[:, 2:514], (64, 64))
    mean_face = generate_image(InsetGAN(truncation=0), "face", 0).numpy()
    assert np.abs(read_image(Path("face.png")) - target).mean() < 0.5 * np.abs(mean_face - target).mean()

    main(["inset", "bodies", "face.safetensors", "-o", "out.png", "--count", "2"])
    differences = np.abs(read_image(Path("out-1.png")) - read_image(Path("out-2.png")))
    assert differences[70:200, 50:78].mean() > 0.03


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("refine 1 -o a.png --body-generator missing.pkl", "Give a StyleGAN2 generator"),
        ("refine 1 -o a.png --body-generator {demonstration}/shoes.safetensors", "must draw one whole person"),
        ("refine 1 -o a.jpg", "must end in .png"),
        ("refine other.safetensors -o other.png", "also an input"),
        ("refine other.safetensors -o a.png", r"requires latents of shape \(14, 128\), got \(18, 512\)"),
        ("montage other.safetensors 1 -o a.png", "has no entry 'face'"),
        ("project wall.png -o a.png", "Found no face in wall.png"),
        ("project wall.png -o a.png --into body", "Found no body in wall.png"),
        ("bodies 1 -o a.png --count 0", "count must be from 1 to 100, got 0"),
    ],
)
def test_commands_reject_invalid_input_without_writing_files(fast_commands, capsys, tmp_path, command, message):
    save_file({"body": torch.zeros(18, 512)}, "other.safetensors")
    cv2.imwrite("wall.png", np.full((64, 64, 3), 90, np.uint8))
    with pytest.raises(SystemExit):
        main(["inset", *(argument.format(demonstration=DEMONSTRATION_DIRECTORY) for argument in command.split())])
    assert re.search(message, capsys.readouterr().err)
    assert len(list(tmp_path.iterdir())) == 2


def test_generator_recipe_learns_both_modes_of_image_directory(tmp_path):
    """Half of the images are red on the left and half on the right, so the mean image does not fit them."""
    red_on_left = np.tile(np.uint8([[0, 0, 255]] * 12 + [[255] * 3] * 12), (20, 1, 1))
    for index in range(12):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.roll(red_on_left, 12 * (index % 2), 1))
    options = ["--out", tmp_path / "g.safetensors", "--size", 8, 8, "--channels", 8, 8, "--step-count", 150]
    subprocess.run([sys.executable, ROOT / "recipes/generator.py", tmp_path, *map(str, options)], check=True)
    generator = load_generator(tmp_path / "g.safetensors")
    images = generator(generator.sample(0, count=40)[:, None].expand(-1, generator.layers, -1))
    green_left_minus_right = images[:, :, :3, 1].mean((1, 2)) - images[:, :, 5:, 1].mean((1, 2))
    assert images[..., 0].mean() > 0.9
    assert green_left_minus_right.min() < -0.6
    assert green_left_minus_right.max() > 0.6
