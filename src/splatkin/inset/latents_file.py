"""The .safetensors file of latents that is written beside each InsetGAN result."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from splatkin.inset.stylegan import StyleGAN2
from splatkin.io.read import read_safetensors, wrap_read_errors

LATENT_KEYS = {
    "body": "body",
    "face": "face",
    "left_hand": "left_hand",
    "right_hand": "right_hand",
    "shoes": "shoes",
}
"""The file key of each part's (layers, D) latents. A file holds only the parts that its task generated."""


def encode_latents(latents_by_part: Mapping[str, Tensor]) -> bytes:
    tensors = {LATENT_KEYS[part]: latents.cpu().contiguous() for part, latents in latents_by_part.items()}
    return safetensors.torch.save(tensors)


def read_latents(path: Path, part: str, generator: StyleGAN2) -> Tensor:
    """Read the latents of `part`, check that they fit `generator`, and move them to its device."""
    expected_shape = (generator.layers, len(generator.mean_latent))
    with wrap_read_errors(path, f"the latents of a {part}"):
        tensors, _ = read_safetensors(path)
        latents = tensors[LATENT_KEYS[part]]
        if latents.shape != expected_shape:
            raise ValueError(f"this generator requires latents of shape {expected_shape}, got {tuple(latents.shape)}")
        if not latents.isfinite().all():
            raise ValueError("latents must be finite, got NaN or infinity")
    return latents.to(generator.mean_latent)
