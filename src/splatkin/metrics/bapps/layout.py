"""Read the BAPPS directory layout: 2afc/SPLIT/SET/{ref,p0,p1,judge} and jnd/SPLIT/SET/{p0,p1,same}."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatkin.arrays import Array
from splatkin.errors import SplatkinError
from splatkin.io.images import IMAGE_SUFFIXES, list_files, read_image
from splatkin.io.read import read_npy, wrap_read_errors

PATCH_SIZE_PX = 64
_PATCH_DIRECTORY_NAMES = {"2afc": ("ref", "p0", "p1"), "jnd": ("p0", "p1")}
_VOTE_DIRECTORY_NAMES = {"2afc": "judge", "jnd": "same"}


@dataclass(frozen=True, eq=False)
class Judgments:
    """N triplets (2AFC) or pairs (JND) of patches, with the observers' votes."""

    patch_paths: list[tuple[Path, ...]]  # (ref, p0, p1) for 2AFC; (p0, p1) for JND.
    vote_fractions: Tensor  # (N,): the fraction of votes for p1 as the closer patch (2AFC), or for "same" (JND).
    patch_size_px: int = PATCH_SIZE_PX  # Patches are resized so that their shorter side has this length.

    def __len__(self) -> int:
        return len(self.patch_paths)

    @staticmethod
    def concatenate(sets: Sequence["Judgments"]) -> "Judgments":
        """Join `sets`, using the patch size of the first."""
        return replace(
            sets[0],
            patch_paths=[paths for judgments in sets for paths in judgments.patch_paths],
            vote_fractions=torch.cat([judgments.vote_fractions for judgments in sets]),
        )

    def read_patches(self, indices: Iterable[int]) -> Tensor:
        """Return the patches of the judgments at `indices`, as (2 or 3, len(indices), h, w, 3) from 0 to 1."""
        rows = [self.patch_paths[index] for index in indices]
        patches = {path: _read_patch(path, self.patch_size_px) for row in rows for path in row}
        for path, patch in patches.items():
            first_path = rows[0][0]
            if patch.shape != patches[first_path].shape:
                raise SplatkinError(
                    f"{path} and {first_path} have different aspect ratios. Crop all patches to the same shape."
                )
        columns = zip(*rows, strict=True)
        return torch.from_numpy(np.array([[patches[path] for path in column] for column in columns])) / 255

    def iter_batches(self, batch_size: int) -> Iterator[Tensor]:
        """Yield the patches of all judgments in order, `batch_size` judgments at a time."""
        for start in range(0, len(self), batch_size):
            yield self.read_patches(range(start, min(start + batch_size, len(self))))


def find_judgment_sets(root: Path, test: Literal["2afc", "jnd"], split: str) -> dict[str, Judgments]:
    """Return the sets in `root`/`test`/`split` by name; none if that directory does not exist."""
    directory = root / test / split
    if not directory.is_dir():
        return {}
    with wrap_read_errors(directory, "a directory"):
        set_directories = sorted(path for path in directory.iterdir() if path.is_dir() and path.name[0] not in "._")
    return {path.name: _read_judgment_set(path, test) for path in set_directories}


def _read_judgment_set(directory: Path, test: Literal["2afc", "jnd"]) -> Judgments:
    vote_directory = directory / _VOTE_DIRECTORY_NAMES[test]
    vote_paths = {path.stem: path for path in list_files(vote_directory, {".npy"})}
    if not vote_paths:
        raise SplatkinError(f"{vote_directory} contains no .npy files. Extract the whole dataset.")
    columns = []
    for name in _PATCH_DIRECTORY_NAMES[test]:
        image_paths = {path.stem: path for path in list_files(directory / name, IMAGE_SUFFIXES)}
        unmatched_stems = image_paths.keys() ^ vote_paths.keys()
        if unmatched_stems:
            raise SplatkinError(
                f"{min(unmatched_stems)} is in only one of {directory / name} and {vote_directory}. "
                "Extract the whole dataset."
            )
        columns.append([image_paths[stem] for stem in vote_paths])
    vote_fractions = torch.tensor([_read_vote_fraction(path) for path in vote_paths.values()])
    return Judgments(list(zip(*columns, strict=True)), vote_fractions)


def _read_vote_fraction(path: Path) -> float:
    with wrap_read_errors(path, "a judgment"):
        values = read_npy(path).astype(float)
        if values.size != 1 or not 0 <= values.item() <= 1:
            actual = values.item() if values.size == 1 else f"{values.size} values"
            raise ValueError(f"expected one number from 0 to 1, got {actual}")
    return values.item()


def _read_patch(path: Path, size_px: int) -> Array:
    """Return the image at `path` as uint8, resized so that its shorter side is `size_px`."""
    image = Image.fromarray((255 * read_image(path)).round().astype(np.uint8))
    width, height = (size_px * length // min(image.size) for length in image.size)
    # The published scores use Pillow's bilinear filter, which antialiases when it downsamples.
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
