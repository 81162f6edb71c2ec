"""BAPPS scores on cases with closed-form results, and training on simulated judgments. The real dataset is not used."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from splatkin import LPIPS, SplatkinError
from splatkin.cli import main
from splatkin.metrics.bapps import (
    DISTORTIONS,
    compute_jnd_score,
    compute_two_afc_score,
    distort,
    find_judgment_sets,
    train_lpips_weights,
)
from splatkin.metrics.bapps.agreement import compute_human_score
from splatkin.pipeline.bapps import score_bapps
from splatkin_dev.simulated_judgments import PHOTOGRAPHS, sample_patches, write_judgment_set, write_simulated_set

KINDS = [kind for family in DISTORTIONS.values() for kind in family]
CPU = torch.device("cpu")


def test_two_afc_score_matches_closed_form():
    distances_p0, distances_p1, p1_fractions = torch.tensor([[1, 3, 2, 0], [2, 1, 2, 5], [0.2, 0.6, 1, 1]])
    assert compute_two_afc_score(distances_p0, distances_p1, p1_fractions) == pytest.approx((0.8 + 0.6 + 0.5 + 0) / 4)
    assert compute_human_score(p1_fractions) == pytest.approx((0.68 + 0.52 + 1 + 1) / 4)


def test_jnd_score_matches_closed_form():
    # Sorted by distance, the fractions are 1, 0, 2/3, 1. Precision is 1, 1/2, 5/9, 2/3; 5/9 is interpolated to 2/3.
    distances, same_fractions = torch.tensor([[0.4, 0.1, 0.3, 0.2], [1, 1, 2 / 3, 0]])
    assert compute_jnd_score(distances, same_fractions) == pytest.approx((1 + 2 / 3 * 2 / 3 + 2 / 3) / (8 / 3))
    assert compute_jnd_score(torch.zeros(4), torch.tensor([1.0, 0, 0, 0])) == pytest.approx(1 / 4)


def make_noisy_patches(*noise_levels):
    """Blend one patch with one noise image at each of `noise_levels`. Every metric ranks the results by level."""
    patch = sample_patches(1, np.random.default_rng(0))[0]
    noise = np.random.default_rng(1).random((64, 64, 3))
    return np.uint8([255 * (patch + level / 10 * (noise - patch)) for level in noise_levels])


def load_simulated_set(root, split, patch_size_px):
    """Patches smaller than BAPPS's 64 pixels make training fast enough for a test."""
    return replace(find_judgment_sets(root, "2afc", split)["simulated"], patch_size_px=patch_size_px)


def score_metric(metric, judgments):
    reference, p0, p1 = judgments.read_patches(range(len(judgments)))
    return compute_two_afc_score(metric(p0, reference), metric(p1, reference), judgments.vote_fractions)


@pytest.fixture
def bapps_root(tmp_path):
    triplets = {
        "ref": make_noisy_patches(0, 0, 0),
        "p0": make_noisy_patches(1, 4, 2),
        "p1": make_noisy_patches(3, 1, 2),
    }
    pairs = {"p0": make_noisy_patches(0, 0, 0), "p1": make_noisy_patches(3, 1, 2)}
    write_judgment_set(tmp_path / "2afc/train/cnn", triplets, "judge", [0.2, 0.6, 1])
    write_judgment_set(tmp_path / "2afc/val/cnn", triplets, "judge", [0.2, 0.6, 1])
    write_judgment_set(tmp_path / "2afc/val/color", triplets, "judge", [1])
    write_judgment_set(tmp_path / "jnd/val/cnn", pairs, "same", [1, 1, 0])
    return tmp_path


def test_score_command_prints_scores_of_each_set(bapps_root, capsys):
    main(["bapps", "score", str(bapps_root), "--json"])
    scores = json.loads(capsys.readouterr().out)
    for metric_name in ("lpips", "l2", "ssim"):
        scores_by_set = {name: row[metric_name] for name, row in scores["two_afc"].items()}
        assert scores_by_set == pytest.approx({"cnn": 1.9 / 3, "color": 0, "(all)": 1.9 / 6})
        assert scores["jnd"]["cnn"][metric_name] == pytest.approx((1 + 2 / 3) / 2)
    main(["bapps", "score", str(bapps_root), "--variant", "uncalibrated"])
    output = capsys.readouterr().out
    assert "LPIPS (vgg, uncalibrated)" in output
    assert "63.33" in output


@pytest.mark.parametrize(("regime", "net"), [("lin", "vgg"), ("scratch", "squeeze")])
def test_train_command_saves_weights_of_its_options(bapps_root, regime, net):
    path = bapps_root / "trained.safetensors"
    options = [f"--regime={regime}", f"--net={net}", "--epochs=2", "--rate=1e-3", "--seed=1"]
    main(["bapps", "train", str(bapps_root), "-o", str(path), *options])
    assert (path.stat().st_size < 10_000) == (regime == "lin")  # Only `lin` omits the backbone.

    judgments = find_judgment_sets(bapps_root, "2afc", "train")["cnn"]
    expected = train_lpips_weights(judgments, net, regime, epoch_count=2, learning_rate=1e-3, seed=1, device=CPU)
    torch.testing.assert_close(LPIPS(weights=path).weights.linear, expected.linear)
    scores = score_bapps(bapps_root, weights=path)
    assert scores.lpips_net == net
    assert scores.lpips_variant == f"standard, {regime} weights from trained.safetensors"


def test_read_patches_antialiases_when_downsampling(tmp_path):
    stripes = np.zeros((1, 256, 256, 3), np.uint8)
    stripes[:, :, ::4] = 240
    write_judgment_set(tmp_path / "jnd/val/cnn", {"p0": stripes, "p1": stripes}, "same", [1])
    patches = find_judgment_sets(tmp_path, "jnd", "val")["cnn"].read_patches([0])
    assert patches.shape == (2, 1, 64, 64, 3)
    assert torch.allclose(patches[:, :, :, 1:-1], torch.tensor(60 / 255))


@pytest.mark.parametrize(
    ("corrupt_set", "message"),
    [
        (lambda directory: (directory / "p1/000001.png").unlink(), "000001 is in only one of"),
        (lambda directory: np.save(directory / "judge/000001.npy", [2.0]), "one number from 0 to 1, got 2"),
        (lambda directory: np.save(directory / "judge/000001.npy", np.array([{}])), "pickled objects"),
        (lambda directory: Image.new("RGB", (90, 64)).save(directory / "p0/000002.png"), "different aspect ratios"),
    ],
)
def test_score_bapps_rejects_corrupt_set(bapps_root, corrupt_set, message):
    corrupt_set(bapps_root / "2afc/val/cnn")
    with pytest.raises(SplatkinError, match=message):
        score_bapps(bapps_root)


def test_lin_regime_recovers_weights_of_simulated_observer(tmp_path):
    size_px = 16
    rng = np.random.default_rng(0)
    published = LPIPS().weights
    active_channels = [3, 17, 40, 58]
    linear = [torch.zeros_like(weight) for weight in published.linear]
    linear[0][active_channels] = 16
    observer = LPIPS(weights=replace(published, linear=linear))
    for split, count, photograph_names in (("train", 1000, PHOTOGRAPHS[1:]), ("val", 300, PHOTOGRAPHS[:1])):
        references = sample_patches(count, rng, photograph_names, size_px)
        write_simulated_set(tmp_path / "2afc" / split / "simulated", references, observer, 5, rng)

    training_set = load_simulated_set(tmp_path, "train", size_px)
    weights = train_lpips_weights(training_set, "vgg", "lin", epoch_count=60, learning_rate=1e-2, seed=0, device=CPU)
    # Only the first tap is checked: deeper channels that are never active can keep any weight.
    assert sorted(weights.linear[0].topk(4).indices.tolist()) == active_channels
    validation_set = load_simulated_set(tmp_path, "val", size_px)
    trained_score = score_metric(LPIPS(weights=weights), validation_set)
    assert trained_score > score_metric(observer, validation_set) - 0.03
    assert trained_score > score_metric(LPIPS(variant="uncalibrated"), validation_set) + 0.03


@pytest.mark.parametrize(("regime", "net", "learning_rate"), [("tune", "vgg", 1e-4), ("scratch", "squeeze", 1e-3)])
def test_backbone_training_fits_judgments(tmp_path, regime, net, learning_rate):
    """The simulated votes rank a slight tint as farther than strong noise. The published LPIPS does the opposite."""
    size_px = 17
    clean = sample_patches(4, np.random.default_rng(0), size_px=size_px)
    tinted = np.clip(clean + np.float32([0.08, 0, -0.08]), 0, 1)
    noisy = [distort(patch, "blue noise", 0.7, seed=0) for patch in clean]
    triplets = {"ref": [*clean, *clean], "p0": [*tinted, *noisy], "p1": [*noisy, *tinted]}
    images = {name: np.uint8(255 * np.array(patches)) for name, patches in triplets.items()}
    write_judgment_set(tmp_path / "2afc/train/simulated", images, "judge", [1] * 4 + [0] * 4)
    judgments = load_simulated_set(tmp_path, "train", size_px)

    weights = train_lpips_weights(
        judgments, net, regime, epoch_count=30, learning_rate=learning_rate, seed=0, device=CPU
    )
    path = tmp_path / "trained.safetensors"
    weights.save(path, include_backbone=True)
    trained = LPIPS(weights=path)
    assert score_metric(LPIPS(), judgments) == 0
    assert score_metric(trained, judgments) >= 0.75
    assert trained.label == f"LPIPS ({net}, standard, {regime} weights from trained.safetensors)"


@pytest.mark.parametrize("kind", KINDS)
def test_distort_is_deterministic_and_grows_with_strength(kind):
    patch = sample_patches(1, np.random.default_rng(3), PHOTOGRAPHS[:1])[0, :, :57]
    unchanged, weak, strong = (distort(patch, kind, strength, seed=5) for strength in (0, 0.3, 1))
    errors = [np.abs(distorted - patch).mean() for distorted in (unchanged, weak, strong)]
    assert errors[0] < 0.01 < errors[2]
    assert errors[0] < errors[1] < errors[2]
    assert strong.shape == patch.shape
    assert strong.min() >= 0 and strong.max() <= 1
    assert np.array_equal(strong, distort(patch, kind, 1, seed=5))


def test_lpips_penalizes_blur_more_than_lightness_at_equal_l2():
    patches = sample_patches(8, np.random.default_rng(0), PHOTOGRAPHS[:1])
    clean = torch.from_numpy(patches)
    blurred = torch.from_numpy(np.array([distort(patch, "gaussian blur", 0.6, seed=0) for patch in patches]))
    rms_errors = (clean - blurred).square().mean((1, 2, 3), keepdim=True).sqrt()
    lightened = (clean + rms_errors).clamp(max=1)
    metric = LPIPS()
    assert (metric(clean, blurred) > 2 * metric(clean, lightened)).all()
