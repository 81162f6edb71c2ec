"""The loss terms on cases with analytic values, and the joint optimization on generators with a known optimum."""

from dataclasses import dataclass, replace

import pytest
import torch

from splatkin import LPIPS
from splatkin.inset import Box, Inset, Region, Source, Term, Weights, compute_border_error, fit_insets
from splatkin.inset.losses import compute_consistency_loss, compute_masked_loss

SIZE_PX = 64
Y, X = torch.meshgrid(*[(torch.arange(SIZE_PX) + 0.5) / SIZE_PX] * 2, indexing="ij")
SEAM_WEIGHTS = Weights(coarse=Term(l1=0.2), border=Term(l1=1))


@pytest.fixture(scope="module")
def metric():
    return LPIPS()


@dataclass
class DiscGenerator:
    """The first layer's latent is the background color, and each other layer's is the color of a soft-edged disc."""

    discs: tuple  # (x, y, radius) as fractions of the image size
    mean_latent = torch.full((3,), 0.5)
    spread = 0.25

    def __call__(self, latents):
        image = latents[0].expand(SIZE_PX, SIZE_PX, 3)
        for color, (x, y, radius) in zip(latents[1:], self.discs, strict=True):
            image = image.lerp(color, (200 * (radius - torch.hypot(X - x, Y - y))).sigmoid()[:, :, None])
        return image


def make_source(colors, discs, weights, learning_rate=0.08):
    return Source(DiscGenerator(discs), torch.tensor(colors), weights, learning_rate)


def test_border_mask_has_paper_width_and_excludes_canvas_edges():
    canvas = torch.zeros(400, 400, 3)
    assert Region.from_box(Box(50, 60, 256, 256), canvas).border_mask.sum() == 256**2 - 240**2
    clipped_border = Region.from_box(Box(50, -56, 256, 256), canvas).border_mask
    assert clipped_border.shape == (200, 256)
    assert clipped_border.sum() == 200 * 256 - 192 * 240


def test_region_rejects_box_outside_canvas():
    with pytest.raises(ValueError, match="none of the canvas"):
        Region.from_box(Box(400, 0, 20, 20), torch.zeros(400, 400, 3))


@pytest.mark.parametrize(("left", "top"), [(-3, -2), (5, 4), (17, 15)])
def test_composite_inset_copies_only_masked_pixels(left, top):
    canvas = torch.rand(20, 22, 3)
    inset = torch.rand(8, 9, 3)
    segmentation = torch.rand(20, 22) > 0.3
    expected = canvas.clone()
    for row, column in segmentation.nonzero().tolist():
        if 0 <= row - top < 8 and 0 <= column - left < 9:
            expected[row, column] = inset[row - top, column - left]
    region = Region.from_box(Box(left, top, 9, 8), canvas, segmentation)
    assert region.composite_inset(canvas, inset).equal(expected)


def test_loss_terms_respond_only_to_their_own_pixels_and_frequencies(metric):
    canvas = torch.full((96, 96, 3), 0.5)
    region = Region.from_box(Box(16, 16, SIZE_PX, SIZE_PX), canvas)
    bright_center = torch.full((SIZE_PX, SIZE_PX, 3), 0.5)
    bright_center[16:48, 16:48] = 0.9
    checkerboard = (0.5 + 0.2 * (-1) ** (SIZE_PX * (X + Y)).round()[:, :, None]).expand(-1, -1, 3)

    def compute_loss(inset, **terms):
        return compute_consistency_loss(canvas, inset, region, Weights(**terms), metric)

    assert compute_loss(bright_center, coarse=Term(l1=1)) == pytest.approx(0.4 / 4, abs=1e-3)
    assert compute_loss(bright_center, border=Term(l1=1, lpips=1)) == pytest.approx(0, abs=1e-6)
    assert compute_loss(checkerboard, coarse=Term(l1=1)) < 0.005
    assert compute_loss(checkerboard, border=Term(l1=1)) == pytest.approx(0.2)
    assert compute_border_error(canvas, checkerboard, region) == pytest.approx(0.2)
    full_mask = torch.ones(SIZE_PX, SIZE_PX, dtype=torch.bool)
    lpips_loss = compute_masked_loss(bright_center, checkerboard, full_mask, Term(lpips=2), metric)
    assert lpips_loss == pytest.approx(2 * metric(bright_center, checkerboard))


def test_fit_insets_removes_seam_and_preserves_kept_areas(metric):
    # The canvas has a background, a shirt under the box and trousers far from it. The inset has a surround and a face.
    weights = replace(SEAM_WEIGHTS, keep=Term(l1=8))
    body = make_source([[0.9] * 3, [0.8, 0.2, 0.2], [0.1, 0.1, 0.7]], ((0.5, 0.3, 0.17), (0.5, 0.8, 0.15)), weights)
    face = make_source([[0.2, 0.7, 0.3], [0.6, 0.4, 0.3]], ((0.5, 0.5, 0.42),), weights)
    region = Region.from_box(Box(22, 9, 20, 20), X, torch.hypot(X - 0.5, Y - 0.3) < 0.16)
    initial_error = compute_border_error(body.generator(body.start), face.generator(face.start), region)
    composite = fit_insets(body, [Inset(face, region)], metric)
    assert compute_border_error(composite.canvas.image, composite.insets[0].image, region) < initial_error / 5
    image = composite.render_image()
    torch.testing.assert_close(image[19, 32], face.start[1], atol=0.02, rtol=0)
    torch.testing.assert_close(image[51, 32], body.start[2], atol=0.02, rtol=0)
    torch.testing.assert_close(image[2, 2], body.start[0], atol=0.02, rtol=0)


def test_fit_insets_matches_each_inset_to_its_region_of_fixed_canvas(metric):
    canvas = torch.where(X[:, :, None] < 0.5, torch.tensor([0.8, 0.2, 0.1]), torch.tensor([0.1, 0.3, 0.9]))
    insets = [
        Inset(make_source([[0.5] * 3], (), SEAM_WEIGHTS), Region.from_box(Box(left, 9, 20, 20), canvas))
        for left in (4, 40)
    ]
    composite = fit_insets(canvas, insets, metric, round_count=2)
    assert composite.canvas.image.equal(canvas)
    torch.testing.assert_close(composite.render_image(), canvas, atol=0.02, rtol=0)


@pytest.mark.parametrize(("weights", "expected"), [(Weights(to_mean=1), [0.6, 0.4]), (Weights(offsets=1), [0.8, 0.8])])
def test_regularizers_shrink_shared_latent_and_layer_offsets(metric, weights, expected):
    source = make_source([[0.9] * 3, [0.7] * 3], ((0.5, 0.5, 0.3),), weights)
    composite = fit_insets(X[:, :, None], [Inset(source, Region.from_box(Box(0, 0, 9, 9), X))], metric)
    torch.testing.assert_close(composite.insets[0].latents[:, 0], torch.tensor(expected), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("detected_box", "is_accepted"), [(Box(14, 12, 20, 20), True), (Box(40, 40, 20, 20), False), (None, False)]
)
def test_fit_insets_updates_region_only_with_overlapping_detection(metric, detected_box, is_accepted):
    initial_box = Box(10, 10, 20, 20)
    canvases = []

    def locate_region(canvas, _):
        canvases.append(canvas)
        return None if detected_box is None else Region.from_box(detected_box, canvas)

    inset_source = make_source([[0.2] * 3], (), SEAM_WEIGHTS, learning_rate=0.01)
    inset = Inset(inset_source, Region.from_box(initial_box, X), locate_region)
    canvas_source = make_source([[0.9] * 3], (), SEAM_WEIGHTS)
    composite = fit_insets(canvas_source, [inset], metric, round_count=4, steps_per_round=3)
    assert composite.regions[0].box == (detected_box if is_accepted else initial_box)
    assert len(canvases) == 2
    assert 0.9 > canvases[0].mean() > canvases[1].mean()
