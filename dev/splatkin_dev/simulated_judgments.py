"""Simulated judgments in the BAPPS layout: an LPIPS with known weights votes on distorted patches of photographs."""

from pathlib import Path

import cv2
import numpy as np
import skimage.data
import torch

from splatkin import LPIPS
from splatkin.metrics.bapps import distort

# The photographs bundled with scikit-image that are in the public domain or under CC0.
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def sample_patches(
    count: int, rng: np.random.Generator, photograph_names: tuple[str, ...] = PHOTOGRAPHS, size_px: int = 64
) -> np.ndarray:
    """Return (count, size_px, size_px, 3) from 0 to 1: random square crops, downscaled by a factor of 1 to 3."""
    photographs = [getattr(skimage.data, name)() for name in photograph_names]
    patches = []
    for index in rng.integers(len(photographs), size=count):
        photograph = photographs[index]
        crop_size_px = rng.integers(size_px, 3 * size_px)
        top, left = (rng.integers(length - crop_size_px) for length in photograph.shape[:2])
        crop = photograph[top : top + crop_size_px, left : left + crop_size_px]
        patches.append(cv2.resize(crop, (size_px, size_px), interpolation=cv2.INTER_AREA))
    return np.float32(patches) / 255


def write_simulated_set(
    directory: Path, references: np.ndarray, observer: LPIPS, vote_count: int, rng: np.random.Generator
) -> None:
    """Write a 2AFC set with two random distortions of each of `references`, and `vote_count` votes per triplet.

    The odds of a vote for p1 are (distance of p0 / distance of p1)⁴, with the distances from `observer`.
    """
    triplets = [[patch, distort(patch, seed=rng), distort(patch, seed=rng)] for patch in references]
    images = np.uint8(np.round(255 * np.array(triplets))).swapaxes(0, 1)
    reference, p0, p1 = torch.from_numpy(images) / 255
    error_p0 = observer(reference, p0).double().numpy() ** 4 + 1e-40
    error_p1 = observer(reference, p1).double().numpy() ** 4 + 1e-40
    vote_fractions = rng.binomial(vote_count, error_p0 / (error_p0 + error_p1)) / vote_count
    write_judgment_set(directory, dict(zip(("ref", "p0", "p1"), images, strict=True)), "judge", vote_fractions)


def write_judgment_set(
    directory: Path, images: dict[str, np.ndarray], vote_directory_name: str, vote_fractions: np.ndarray
) -> None:
    """Write one judgment for each of `vote_fractions`. `images` maps subdirectory names to (N, h, w, 3) uint8."""
    for name in (*images, vote_directory_name):
        (directory / name).mkdir(parents=True)
    for index, fraction in enumerate(vote_fractions):
        np.save(directory / vote_directory_name / f"{index:06d}.npy", np.float32([fraction]))
        for name, patches in images.items():
            cv2.imwrite(str(directory / name / f"{index:06d}.png"), patches[index, :, :, ::-1])
