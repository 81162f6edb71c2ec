"""The key table of the latents file, against a file that the released version wrote."""

from pathlib import Path
from typing import get_args

import pytest
import torch
from safetensors.torch import load, load_file, save_file

from splatkin import InsetGAN, SplatkinError
from splatkin.inset.latents_file import LATENT_KEYS, encode_latents, read_latents
from splatkin.inset.parts import PartName

RELEASED_PATH = Path(__file__).parents[1] / "released/inset-latents.safetensors"


@pytest.fixture(scope="module")
def generators():
    return InsetGAN(device="cpu").generators


def test_released_latents_file_round_trips_completely(generators):
    latents = {part: read_latents(RELEASED_PATH, part, generators[part]) for part in ("body", "face")}
    torch.testing.assert_close(latents, load_file(RELEASED_PATH), atol=0, rtol=0)
    assert encode_latents(latents) == RELEASED_PATH.read_bytes()


def test_encode_latents_writes_released_key_for_every_part():
    assert set(LATENT_KEYS) == {"body", *get_args(PartName)}
    stored = load(encode_latents({part: torch.zeros(1, 1) for part in LATENT_KEYS}))
    assert set(stored) == {"body", "face", "left_hand", "right_hand", "shoes"}


def test_read_latents_rejects_nonfinite_values(generators, tmp_path):
    save_file({"face": load_file(RELEASED_PATH)["face"] * torch.nan}, tmp_path / "nan.safetensors")
    with pytest.raises(SplatkinError, match="finite"):
        read_latents(tmp_path / "nan.safetensors", "face", generators["face"])
