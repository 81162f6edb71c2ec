"""LPIPS (Zhang et al. 2018), as a metric and as a loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from splatkin.compute.devices import get_device_constant
from splatkin.errors import SplatkinError
from splatkin.metrics.lazy_image import LazyImage
from splatkin.metrics.lpips.backbones import BACKBONES, Backbone, compute_squared_differences, extract_features
from splatkin.metrics.lpips.cpu import CpuBackbone, compute_distance_map
from splatkin.metrics.lpips.weights import Weights
from splatkin.option_types import Net, PathLike, Variant

# The per-channel normalization of inputs in [-1, 1].
_INPUT_MEAN = torch.tensor([-0.030, -0.088, -0.188])
_INPUT_STD = torch.tensor([0.458, 0.448, 0.450])
_RANGE_TOLERANCE = 1e-4  # Rounding can put a blend of valid colors this far outside [0, 1].
_TILE_MARGIN_PX = 112  # No feature's receptive field extends beyond this margin.
_TILE_ALIGNMENT_PX = 16  # The stride of the last tap in every backbone.
_MAX_FUSED_PIXEL_COUNT = 256**2  # Up to this many pixels, both inputs share one pass through the CPU backbone.
# `compute_tap_maps` shrinks its tiles until the estimated memory of the images, maps and features fits this budget.
_MEMORY_BUDGET_BYTES = 1_500_000_000
_BYTES_PER_IMAGE_PIXEL = 18
_BYTES_PER_TILE_PIXEL = 1250  # For VGG, the largest backbone.
_MIN_BUDGETED_TILE_SIZE_PX = 384  # The margins of smaller tiles would dominate the time.


@dataclass(frozen=True, eq=False)
class Target:
    """The precomputed features of images that are compared with many others. `LPIPS.target` creates it."""

    metric: "LPIPS"
    shape: tuple[int, ...]  # (..., H, W, 3)
    features: list[Tensor]


@dataclass(frozen=True, eq=False)
class _DeviceWeights:
    """The weights on one device, in one dtype."""

    backbone: dict[str, Tensor]
    linear: list[Tensor]


class LPIPS:
    """The perceptual distance between images: floats from 0 to 1, as (..., H, W, 3) or (..., 3, H, W).

    Args:
        net: The backbone: "vgg", "alex" or "squeeze". By default that of `weights`, or "vgg".
        variant: "standard"; "unscaled", which omits the mapping to [-1, 1] as most avatar papers do; or
            "uncalibrated", the paper's baseline, with all linear weights 1.
        weights: A file from `splatkin bapps train`, instead of the published weights.
        tile_size_px: Larger images are processed in overlapping tiles of about this height and width, which bounds
            the memory use and does not change the result.
    """

    def __init__(
        self,
        net: Net | None = None,
        variant: Variant = "standard",
        *,
        weights: PathLike | Weights | None = None,
        tile_size_px: int = 1088,
    ) -> None:
        if net not in (None, *BACKBONES):
            raise SplatkinError(f"Unknown LPIPS backbone {net!r}. Choose from {', '.join(BACKBONES)}.")
        if variant not in get_args(Variant):
            raise SplatkinError(f"Unknown LPIPS variant {variant!r}. Choose from {', '.join(get_args(Variant))}.")
        if tile_size_px < 1:
            raise ValueError(f"tile_size_px must be at least 1, got {tile_size_px}")
        if weights is None:
            weights = Weights.load_published(net or "vgg")
        elif not isinstance(weights, Weights):
            weights = Weights.load(Path(weights))
        if net not in (None, weights.net):
            raise SplatkinError(f"The weights are for the {weights.net} backbone, but net is {net!r}. Omit net.")
        if variant == "uncalibrated":
            weights = replace(weights, linear=[torch.ones_like(weight) for weight in weights.linear])
        self.weights = weights
        self.net = weights.net
        self.variant = f"{variant}, {weights.origin}" if weights.origin else str(variant)
        self.min_size_px = BACKBONES[self.net].min_size_px
        self._tile_size_px = tile_size_px
        self._is_unscaled = variant == "unscaled"
        self._device_weights: dict[tuple[torch.device, torch.dtype], _DeviceWeights] = {}

    @property
    def label(self) -> str:
        """The name to print with a score. Scores of different backbones or variants are not comparable."""
        return f"LPIPS ({self.net}, {self.variant})"

    def __repr__(self) -> str:
        return self.label

    def __call__(self, a: Tensor, b: Tensor | Target) -> Tensor:
        """Return one distance (...) for each pair of images in `a` and `b`, differentiable in both."""
        a = self._validate_images(a)
        return sum_tap_means(self._compare_images(a, b)).view(a.shape[:-3])

    def map(self, a: Tensor, b: Tensor | Target) -> Tensor:
        """Return the per-pixel distance (..., H, W) between `a` and `b`."""
        a = self._validate_images(a)
        return sum_upsampled_taps(self._compare_images(a, b), a.shape[-3], a.shape[-2]).view(a.shape[:-1])

    @torch.no_grad()
    def compute_tap_maps(self, a: LazyImage, b: LazyImage) -> list[Tensor]:
        """Return the distances (1, h, w) at each tap, in bounded memory. `a` and `b` are not validated."""

        def compare_window(rows: slice, columns: slice) -> list[Tensor]:
            tile_a = a[rows, columns][None]
            tile_b = b[rows, columns][None]
            if not tile_a.equal(tile_b):
                return self._compare_untiled(tile_a, tile_b)
            return _make_zero_maps(BACKBONES[self.net], tile_a, tile_a.shape[1], tile_a.shape[2])

        height, width = a.shape[:2]
        return self._compare_tiles(compare_window, height, width, _limit_tile_size(height, width, self._tile_size_px))

    @torch.no_grad()
    def target(self, images: Tensor) -> Target:
        """Precompute the features of `images`, to pass as `b` in many calls. It does not tile, so use small crops."""
        images = self._validate_images(images)
        return Target(self, tuple(images.shape), self.extract_features(images.reshape(-1, *images.shape[-3:])))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the features (N, h, w, C) at each tap. `images` (N, H, W, 3) is not validated."""
        inputs = normalize_images(images, self._is_unscaled)
        if _has_cpu_kernels(inputs):
            return self._cpu_backbone(inputs, len(inputs))[0]
        return extract_features(BACKBONES[self.net], self._get_device_weights(inputs).backbone, inputs)

    def compute_distance_maps(self, features_a: list[Tensor], features_b: list[Tensor]) -> list[Tensor]:
        """Return the distances (N, h, w) between `features_a` and `features_b` at each tap."""
        taps = zip(features_a, features_b, self._get_device_weights(features_a[0]).linear, strict=True)
        if _has_cpu_kernels(features_a[0]):
            return [compute_distance_map(a, b, linear) for a, b, linear in taps]
        return [compute_squared_differences(a, b) @ linear for a, b, linear in taps]

    @cached_property
    def _cpu_backbone(self) -> CpuBackbone:
        return CpuBackbone(BACKBONES[self.net], self.weights.backbone)

    def _get_device_weights(self, like: Tensor) -> _DeviceWeights:
        """Return the weights with the device and dtype of `like`."""
        key = (like.device, like.dtype)
        if key not in self._device_weights:
            with torch.inference_mode(False):
                backbone = {name: tensor.to(like) for name, tensor in self.weights.backbone.items()}
                linear = [weight.to(like) for weight in self.weights.linear]
            self._device_weights[key] = _DeviceWeights(backbone, linear)
        return self._device_weights[key]

    def _validate_images(self, images: Tensor) -> Tensor:
        """Check `images` and return it channels-last, as float32 or float64."""
        if not isinstance(images, Tensor) or not images.is_floating_point():
            actual_type = images.dtype if isinstance(images, Tensor) else type(images).__name__
            raise ValueError(f"LPIPS requires floating-point tensors from 0 to 1, got {actual_type}")
        if images.ndim < 3 or 3 not in (images.shape[-1], images.shape[-3]) or not images.numel():
            raise ValueError(f"LPIPS requires RGB images, (..., H, W, 3) or (..., 3, H, W), got {tuple(images.shape)}")
        # `min_size_px` exceeds 3, so the layout of a valid image is unambiguous.
        if images.shape[-1] != 3:
            images = images.movedim(-3, -1)
        height, width = images.shape[-3:-1]
        if min(height, width) < self.min_size_px:
            raise ValueError(f"{self.label} requires at least {self.min_size_px} pixels per side, got {width}x{height}")
        low, high = torch.stack(images.detach().aminmax()).tolist()
        if not (low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE):
            raise ValueError(f"LPIPS requires values from 0 to 1, got {low:.4g} to {high:.4g}")
        return images if images.dtype == torch.float64 else images.float()

    def _compare_images(self, a: Tensor, b: Tensor | Target) -> list[Tensor]:
        """Return the distances (N, h, w) at each tap. `a` is already validated; `b` is validated here."""
        if not isinstance(b, Target):
            b = self._validate_images(b).to(a.dtype)
        if a.shape != b.shape:
            raise ValueError(f"a and b must have the same shape, got {tuple(a.shape)} and {tuple(b.shape)}")
        a = a.reshape(-1, *a.shape[-3:])
        if isinstance(b, Target):
            if b.metric is not self:
                raise ValueError(f"the target b was created by another LPIPS instance, {b.metric.label}")
            return self.compute_distance_maps(self.extract_features(a), b.features)
        batch_size = max(self._tile_size_px**2 // (4 * a.shape[1] * a.shape[2]), 1)
        batches = zip(a.split(batch_size), b.reshape(a.shape).split(batch_size), strict=True)
        return _concatenate_maps([self._compare_batch(batch_a, batch_b) for batch_a, batch_b in batches])

    def _compare_batch(self, a: Tensor, b: Tensor) -> list[Tensor]:
        def compare_window(rows: slice, columns: slice) -> list[Tensor]:
            return self._compare_untiled(a[:, rows, columns], b[:, rows, columns])

        return self._compare_tiles(compare_window, a.shape[1], a.shape[2], self._tile_size_px)

    def _compare_tiles(
        self, compare_window: Callable[[slice, slice], list[Tensor]], height: int, width: int, tile_size_px: int
    ) -> list[Tensor]:
        """Assemble the maps of whole images from those that `compare_window(rows, columns)` returns for each tile."""
        row_spans = list(_iter_tile_spans(height, tile_size_px))
        column_spans = list(_iter_tile_spans(width, tile_size_px))
        if len(row_spans) == len(column_spans) == 1:
            return compare_window(slice(None), slice(None))
        backbone = BACKBONES[self.net]
        strides = backbone.compute_tap_strides()
        tap_maps: list[Tensor] = []
        for (input_rows, output_rows), (input_columns, output_columns) in product(row_spans, column_spans):
            tile_maps = compare_window(input_rows, input_columns)
            tap_maps = tap_maps or _make_zero_maps(backbone, tile_maps[0], height, width)
            for tap_map, tile_map, stride in zip(tap_maps, tile_maps, strides, strict=True):
                window = (slice(None), _downscale_span(output_rows, stride), _downscale_span(output_columns, stride))
                tap_map[:, input_rows.start // stride :, input_columns.start // stride :][window] = tile_map[window]
        return tap_maps

    def _compare_untiled(self, a: Tensor, b: Tensor) -> list[Tensor]:
        is_small = a.shape[:3].numel() <= _MAX_FUSED_PIXEL_COUNT
        if _has_cpu_kernels(a) and is_small and not (a.requires_grad and b.requires_grad):
            # Reading the weights dominates the time for small images, so both inputs form one batch.
            batch = torch.cat([b, a] if b.requires_grad else [a, b])
            return self.compute_distance_maps(*self._cpu_backbone(normalize_images(batch, self._is_unscaled), len(a)))
        return self.compute_distance_maps(self.extract_features(a), self.extract_features(b))


def sum_tap_means(tap_maps: list[Tensor]) -> Tensor:
    """Return the LPIPS (N,) from the distances (N, h, w) at each tap."""
    return torch.stack([tap_map.mean((1, 2)) for tap_map in tap_maps]).sum(0)


def sum_upsampled_taps(tap_maps: list[Tensor], height: int, width: int) -> Tensor:
    """Return the LPIPS map (N, `height`, `width`) from the distances (N, h, w) at each tap."""
    total = tap_maps[0].new_zeros(len(tap_maps[0]), height, width)
    for tap_map in tap_maps:
        total += interpolate(tap_map[:, None], (height, width), mode="bilinear")[:, 0]
    return total


def normalize_images(images: Tensor, is_unscaled: bool = False) -> Tensor:
    """Convert `images` (..., 3) from 0 to 1 to backbone inputs. `is_unscaled` omits the mapping to [-1, 1]."""
    mean = get_device_constant(_INPUT_MEAN, images.device, images.dtype)
    std = get_device_constant(_INPUT_STD, images.device, images.dtype)
    black, white = (0, 1) if is_unscaled else (-1, 1)
    return torch.addcmul((black - mean) / std, images, (white - black) / std)


def _has_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _iter_tile_spans(size_px: int, tile_size_px: int) -> Iterator[tuple[slice, slice]]:
    """Yield for each tile along an axis of `size_px` its span in the image with margins, and in the tile without."""
    tile_count = max(-(-(size_px - 2 * _TILE_MARGIN_PX) // tile_size_px), 1)
    step = -(-size_px // (_TILE_ALIGNMENT_PX * tile_count)) * _TILE_ALIGNMENT_PX
    for start in range(0, size_px, step):
        margin = min(start, _TILE_MARGIN_PX)
        yield slice(start - margin, start + step + _TILE_MARGIN_PX), slice(margin, margin + step)


def _limit_tile_size(height: int, width: int, tile_size_px: int) -> int:
    """Return the largest tile size up to `tile_size_px` that fits `_MEMORY_BUDGET_BYTES` for images of that size."""
    max_pixel_count = (_MEMORY_BUDGET_BYTES - _BYTES_PER_IMAGE_PIXEL * height * width) / _BYTES_PER_TILE_PIXEL

    def compute_max_extent(size_px: int) -> int:
        return max(min(span.stop, size_px) - span.start for span, _ in _iter_tile_spans(size_px, tile_size_px))

    while (
        tile_size_px > _MIN_BUDGETED_TILE_SIZE_PX
        and compute_max_extent(height) * compute_max_extent(width) > max_pixel_count
    ):
        tile_size_px -= _TILE_ALIGNMENT_PX
    return tile_size_px


def _downscale_span(span: slice, stride: int) -> slice:
    return slice(span.start // stride, span.stop // stride)


def _make_zero_maps(backbone: Backbone, like: Tensor, height: int, width: int) -> list[Tensor]:
    """Return zeros (N, h, w) per tap for inputs of `height` x `width`, with the N, dtype and device of `like`."""
    tap_sizes = zip(backbone.compute_tap_sizes(height), backbone.compute_tap_sizes(width), strict=True)
    return [like.new_zeros(len(like), *size) for size in tap_sizes]


def _concatenate_maps(batches: list[list[Tensor]]) -> list[Tensor]:
    """Concatenate `batches`, separately for each tap. Each batch has one map per tap."""
    return batches[0] if len(batches) == 1 else [torch.cat(tap_maps) for tap_maps in zip(*batches, strict=True)]
