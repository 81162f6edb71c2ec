"""`compare`: score one image, directory of images or video against another."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from splatkin.capture import open_capture
from splatkin.errors import SplatkinError
from splatkin.io.images import IMAGE_SUFFIXES, CompactImage, list_frames, read_compact_image
from splatkin.io.write import check_output_file
from splatkin.metrics.heat_map import draw_heat_map
from splatkin.metrics.lazy_image import LazyImage
from splatkin.metrics.lpips import LPIPS
from splatkin.metrics.lpips.metric import sum_tap_means
from splatkin.metrics.scores import Scores
from splatkin.pipeline.options import CompareOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.pipeline.tables import format_table
from splatkin.progress import track_progress
from splatkin.render.output import write_frames
from splatkin.splat.device import choose_device


@dataclass(frozen=True)
class PairScores:
    """The scores of the images named `a` and `b`."""

    a: str
    b: str
    psnr: float
    ssim: float
    lpips: float


@dataclass(frozen=True)
class Comparison(Scores):
    """The mean scores, and in `pairs` the scores of each image pair."""

    pairs: tuple[PairScores, ...] = ()

    def __str__(self) -> str:
        rows = [["", "PSNR, dB", "SSIM", f"LPIPS ({self.lpips_net}, {self.lpips_variant})"]]
        for pair in self.pairs:
            rows.append(_format_row(pair.a if pair.a == pair.b else f"{pair.a} : {pair.b}", pair))
        if len(self.pairs) != 1:
            rows.append(_format_row("mean", self))
        return format_table(rows)


@dataclass(frozen=True, eq=False)
class _ImageSequence:
    """The images of one input: an image file, a directory or a video."""

    path: Path
    names: list[str]
    files: list[Path]
    images: Iterator[CompactImage]  # Read one at a time

    def format_location(self, name: str) -> str:
        """Return how an error message refers to the image called `name`."""
        return f"{name} in {self.path}" if self.path.is_dir() else str(self.path)


@expand_options(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Compute PSNR, SSIM and LPIPS between two images, directories of images, or videos, pairing images in order."""
    device = choose_device(options.device, needs_rasterizer=False)
    sequence_a = _open_sequence(Path(options.a))
    sequence_b = _open_sequence(Path(options.b))
    _check_pairing(sequence_a, sequence_b)
    if options.heat_map is not None:
        check_output_file(Path(options.heat_map), [*sequence_a.files, *sequence_b.files], [".png"])
    metric = LPIPS(options.net, options.variant, weights=options.weights)

    all_scores = []
    pairs = []
    max_lpips = -1.0
    worst_pair: tuple[CompactImage, CompactImage, list[Tensor]] | None = None
    for name_a, name_b in track_progress(
        zip(sequence_a.names, sequence_b.names, strict=True), "Comparing", len(sequence_a.names)
    ):
        image_a = LazyImage(next(sequence_a.images), device)
        image_b = LazyImage(next(sequence_b.images), device)
        _check_sizes(image_a, image_b, sequence_a.format_location(name_a), sequence_b.format_location(name_b), metric)
        tap_maps = metric.compute_tap_maps(image_a, image_b)
        lpips = float(sum_tap_means(tap_maps))
        scores = Scores.from_pixels(image_a, image_b).with_lpips(lpips, metric)
        all_scores.append(scores)
        pairs.append(PairScores(name_a, name_b, scores.psnr, scores.ssim, lpips))
        if options.heat_map is not None and lpips > max_lpips:
            max_lpips = lpips
            worst_pair = (image_a.source, image_b.source, tap_maps)
        del image_a, image_b, tap_maps  # Frees them before the next pair is read.
    if options.heat_map is not None and worst_pair is not None:
        heat_map = draw_heat_map(*worst_pair, metric.label)
        del worst_pair  # Frees it before the encoder copies the heat map.
        write_frames(options.heat_map, iter([heat_map]), fps=1)
    return Comparison(**vars(Scores.average(all_scores)), pairs=tuple(pairs))


def _format_row(label: str, scores: PairScores | Scores) -> list[str]:
    return [label, f"{scores.psnr:.2f}", f"{scores.ssim:.4f}", f"{scores.lpips:.4f}"]


def _open_sequence(path: Path) -> _ImageSequence:
    is_directory = os.path.isdir(path)
    if is_directory or path.suffix.lower() in IMAGE_SUFFIXES:
        files = list_frames(path) if is_directory else [path]
        return _ImageSequence(path, [file.stem for file in files], files, map(read_compact_image, files))
    video = open_capture(path).primary

    def iter_images() -> Iterator[CompactImage]:
        frames = video.read(range(len(video)))
        for index in range(len(video)):
            frame = next(frames, None)
            if frame is None or frame.index != index:
                raise SplatkinError(f"Frame {index} of {path} is damaged. Use another copy of the video.")
            yield CompactImage(frame.image, None if frame.mask is None else frame.mask[:, :, None])

    return _ImageSequence(path, video.names, [path], iter_images())


def _check_pairing(a: _ImageSequence, b: _ImageSequence) -> None:
    """Require equal lengths. Directories that share some names must share all, or pairing in order would mismatch."""
    names_a = set(a.names)
    names_b = set(b.names)
    if a.path.is_dir() and b.path.is_dir() and names_a & names_b and names_a != names_b:
        unmatched_name = min(names_a ^ names_b)
        with_name, without_name = (a, b) if unmatched_name in names_a else (b, a)
        raise SplatkinError(
            f"{with_name.path} has {unmatched_name}, but {without_name.path} does not. "
            "Give directories with the same image names."
        )
    if len(a.names) != len(b.names):
        raise SplatkinError(
            f"{a.path} has {len(a.names)} images and {b.path} has {len(b.names)}. Give inputs of the same length."
        )


def _check_sizes(image_a: LazyImage, image_b: LazyImage, location_a: str, location_b: str, metric: LPIPS) -> None:
    size_a = f"{image_a.shape[1]}x{image_a.shape[0]}"
    size_b = f"{image_b.shape[1]}x{image_b.shape[0]}"
    if size_a != size_b:
        raise SplatkinError(f"{location_a} is {size_a}, but {location_b} is {size_b}. Resize or crop one to match.")
    if min(image_a.shape[:2]) < metric.min_size_px:
        raise SplatkinError(
            f"{location_a} is {size_a}, and {metric.label} needs {metric.min_size_px} pixels per side. "
            "Give larger images."
        )
