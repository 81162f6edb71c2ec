"""Match a photo to the avatar. The photo acts as a generator, whose latent warps and relights it at low frequencies."""

from dataclasses import dataclass, replace

import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn.functional import interpolate, pad

from splatkin.inset.face.align import CloseUp, UnusablePhotoError
from splatkin.inset.face.images import IMAGE_SIZE_PX, IMAGE_WIDTH_M, blur_image, make_pixel_centers, sample_image
from splatkin.inset.joint import Inset, fit_insets
from splatkin.inset.latent_optimizer import Source
from splatkin.inset.losses import Term, Weights
from splatkin.inset.regions import Box, Region, resize_image
from splatkin.metrics.lpips import LPIPS
from splatkin.splat.shading import evaluate_sh_basis

# For each grid of the pyramid, by its cells per side: the shift in meters and the log gain of one unit of latent.
_GRID_UNITS = {2: (0.003, 0.5), 5: (0.0015, 0.25), 10: (0.0005, 0.1), 20: (0.0, 0.04)}
_GRID_CHANNEL_COUNT = 5  # Two of shift and three of log gain.
_SH_COEFFICIENT_COUNT = 8
_SH_LOG_GAIN = 0.3  # Of one unit of latent.
_LATENT_SEGMENT_SIZES = [*(_GRID_CHANNEL_COUNT * size**2 for size in _GRID_UNITS), _SH_COEFFICIENT_COUNT]

_LOSS_WEIGHTS = Weights(coarse=Term(l1=1, lpips=0.02), border=Term(l1=0.1), to_mean=0.01)
_LEARNING_RATE = 0.02
_ROUND_COUNT = 3
_OPTIMIZATION_SIZE_PX = IMAGE_SIZE_PX // 4

_MIN_VISIBLE_RADIUS_M = 0.03  # The photo must show a disc of this radius on the head.
_EDGE_MARGIN_M = 0.003  # The band inside the head's silhouette that is discarded.
_FEATHER_WIDTH_M = 0.006
# A color this far from the avatar's, over about a centimeter, belongs to something else, such as the background.
_OUTLIER_COLOR_DISTANCE = 0.15
_OUTLIER_SIGMA_M = 0.004

_FACE_WINDOW = (
    slice(int(0.42 * IMAGE_SIZE_PX), int(0.74 * IMAGE_SIZE_PX)),
    slice(int(0.35 * IMAGE_SIZE_PX), int(0.65 * IMAGE_SIZE_PX)),
)
_FEATURE_SIGMA_M = 0.002
_DETAIL_SIGMA_M = 0.0004
_MIN_CORRELATION = 0.55  # The same face correlates at 0.8 or more, and a different face at 0.3 or less.
_MIN_SHARPNESS_RATIO = 0.9  # Of the photo to the avatar.


@dataclass(frozen=True, eq=False)
class _PhotoGenerator:
    """A `Generator` whose (1, D) latent is a smooth warp, a smooth color gain, and spherical harmonic lighting."""

    photo: Tensor  # (H, W, 3)
    sh_basis: Tensor  # (H, W, 8): evaluated at the avatar's normals, to model light from another direction
    spread: float = 1.0

    @property
    def mean_latent(self) -> Tensor:
        return torch.zeros(sum(_LATENT_SEGMENT_SIZES))

    def __call__(self, latents: Tensor) -> Tensor:
        *grids, sh_coefficients = latents[0].split(_LATENT_SEGMENT_SIZES)
        size_px = len(self.photo)
        fields = torch.zeros(1, _GRID_CHANNEL_COUNT, 2, 2)
        for (grid_size, (shift_m, log_gain)), grid in zip(_GRID_UNITS.items(), grids, strict=True):
            units = torch.tensor([shift_m, shift_m, log_gain, log_gain, log_gain])[:, None, None]
            fields = interpolate(fields, grid_size, mode="bicubic", align_corners=True)
            fields = fields + units * grid.view(_GRID_CHANNEL_COUNT, grid_size, -1)
        fields = interpolate(fields, size_px, mode="bilinear", align_corners=True)
        shifts_m, log_gains = fields[0].movedim(0, 2).split([2, 3], 2)
        sample_points_px = make_pixel_centers(size_px, size_px) + shifts_m * size_px / IMAGE_WIDTH_M
        warped = sample_image(self.photo, sample_points_px, "bicubic")
        return warped * (log_gains + _SH_LOG_GAIN * self.sh_basis @ sh_coefficients[:, None]).exp()


def match_appearance(close_up: CloseUp, metric: LPIPS) -> CloseUp:
    """Give the photo of `close_up` the avatar's shape and colors, and limit its validity to where the two agree."""
    view = close_up.view
    canvas = view.composite_over(0.5)
    head_mask = (view.head_coverage > 0.5) & (close_up.validity > 0.99)
    edge_distances_px = distance_transform_edt(pad(head_mask, (1, 1, 1, 1)))[1:-1, 1:-1]
    edge_distances_m = torch.from_numpy(edge_distances_px).float() * IMAGE_WIDTH_M / IMAGE_SIZE_PX
    if not (edge_distances_m > _MIN_VISIBLE_RADIUS_M).any():
        raise UnusablePhotoError("shows too little of the face. Use a photo that contains the whole head.")
    sh_basis = evaluate_sh_basis(view.normals.flatten(0, 1)).unflatten(0, head_mask.shape)

    # The latent is independent of resolution: fit it on small images, then apply it at full size.
    small_canvas = _downscale_for_optimization(canvas)
    generator = _PhotoGenerator(_downscale_for_optimization(close_up.photo), _downscale_for_optimization(sh_basis))
    segmentation = _downscale_for_optimization(edge_distances_m[:, :, None])[:, :, 0] > _EDGE_MARGIN_M
    region = Region.from_box(Box(0, 0, _OPTIMIZATION_SIZE_PX, _OPTIMIZATION_SIZE_PX), small_canvas, segmentation)
    inset = Inset(Source(generator, generator.mean_latent[None], _LOSS_WEIGHTS, _LEARNING_RATE), region)
    [output] = fit_insets(small_canvas, [inset], metric, round_count=_ROUND_COUNT).insets
    photo = _PhotoGenerator(close_up.photo, sh_basis)(output.latents).clamp(0, 1)
    _check_similarity_and_sharpness(photo, canvas, head_mask)

    color_distances = blur_image((photo - canvas) * head_mask[:, :, None], _OUTLIER_SIGMA_M).norm(dim=2)
    inlier_weights = (-((color_distances / _OUTLIER_COLOR_DISTANCE) ** 4)).exp()
    edge_weights = ((edge_distances_m - _EDGE_MARGIN_M) / _FEATHER_WIDTH_M).clamp(0, 1)
    return replace(close_up, photo=photo, validity=edge_weights * inlier_weights)


def _downscale_for_optimization(image: Tensor) -> Tensor:
    return resize_image(image, _OPTIMIZATION_SIZE_PX, _OPTIMIZATION_SIZE_PX)


def _check_similarity_and_sharpness(photo: Tensor, canvas: Tensor, head_mask: Tensor) -> None:
    grayscale_pair = torch.stack([photo.mean(2), canvas.mean(2)], 2)

    def extract_frequency_band(sigma_m: float) -> Tensor:
        """Return the (2, N) difference of Gaussians of the photo and of the canvas, at the pixels of the face."""
        band = blur_image(grayscale_pair, sigma_m) - blur_image(grayscale_pair, 3 * sigma_m)
        return band[_FACE_WINDOW][head_mask[_FACE_WINDOW]].T

    features = extract_frequency_band(_FEATURE_SIGMA_M)
    details = extract_frequency_band(_DETAIL_SIGMA_M)
    correlation = features.corrcoef()[0, 1]
    if not correlation >= _MIN_CORRELATION:  # Also rejects NaN.
        raise UnusablePhotoError(
            f"does not match the avatar's face (correlation {correlation:.2f}, minimum {_MIN_CORRELATION}). "
            "Use a photo of the same person, with the face uncovered and the expression of the video."
        )
    photo_sharpness, avatar_sharpness = details.std(1) / features.std(1)
    if photo_sharpness < _MIN_SHARPNESS_RATIO * avatar_sharpness:
        raise UnusablePhotoError(
            f"is more blurred than the avatar's face (sharpness ratio {photo_sharpness / avatar_sharpness:.2f}, "
            f"minimum {_MIN_SHARPNESS_RATIO}). Use a sharper photo."
        )
