"""Load the published LPIPS weights, and read and write files of weights that users have trained."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from splatkin.arrays import check_values
from splatkin.errors import SplatkinError
from splatkin.io.download import Download
from splatkin.io.model_files import get_user_models_directory, read_model_file
from splatkin.io.model_packages import Wheel
from splatkin.io.pickles import read_torch_checkpoint
from splatkin.io.read import get_cache_directory, read_safetensors, wrap_read_errors
from splatkin.io.write import write_atomically
from splatkin.metrics.lpips.backbones import BACKBONES
from splatkin.option_types import Net

# The keys of a file of trained weights (safetensors). The backbone's tensors, if present, have torchvision's names.
_FORMAT_VERSION = 1
_HEADER_KEY = "splatkin_lpips"  # The metadata entry: a JSON object with the next three keys.
_VERSION_KEY = "version"
_NET_KEY = "net"
_ORIGIN_KEY = "origin"
_LINEAR_KEY = "linear.{tap}"  # The tensor (C,) of each tap, numbered from 0.

_PUBLISHED_LINEAR_KEY = "lin{tap}.model.1.weight"
_LPIPS_WHEEL = Wheel(
    "lpips==0.1.4",
    "fd537af5828b69d2e6ffc0a397bd506dbc28ca183543617690844c08e102ec5e",
    {
        "alex.pth": "df73285e35b22355a2df87cdb6b70b343713b667eddbda73e1977e0c860835c0",
        "vgg.pth": "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868",
        "squeeze.pth": "4a5350f23600cb79923ce65bb07cbf57dca461329894153e05a1346bd531cf76",
    },
)


@dataclass(frozen=True)
class _BackboneSource:
    download: Download
    torchvision_file_name: str
    # The result of `_hash_tensors`, which is independent of the file format. If it is set, only the convolutions are
    # cached, as safetensors with torchvision's names. Otherwise the download is cached whole, to be verified as a file.
    tensors_sha256: str | None


_BACKBONE_SOURCES: dict[Net, _BackboneSource] = {
    # The convolutions come first in this file, so only the first 59 MB of 553 MB are downloaded.
    "vgg": _BackboneSource(
        Download(
            "{hub}/timm/vgg16.tv_in1k/resolve/b8d8aa2dd860af9233c8c67385a8097fd6c35d3f/model.safetensors",
            58_861_562,
            "d7d175e1efcf3c245e9f8f2dd2643071784a0867e18e7ace320ddc2836fae3ff",
        ),
        "vgg16-397923af.pth",
        "d649de3c8126095cbd4ddf98051ee4c6eb54127548e4623473d5a202c46418fe",
    ),
    "alex": _BackboneSource(
        Download(
            "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
            244_408_911,
            "7be5be791159472b1fbf3c69796f7cb30dca7ad8466c2df70058c37116cdee02",
        ),
        "alexnet-owt-7be5be79.pth",
        "276812cc7430109e87ad2847e4409809bf867956c8a5e9621ae88a1bfcb08e76",
    ),
    "squeeze": _BackboneSource(
        Download(
            "https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth",
            4_958_839,
            "b8a52dc049b60e4b6ab68ad0df457362afab8b6304b2febdc1650a5dab4d7e7b",
        ),
        "squeezenet1_1-b8a52dc0.pth",
        None,
    ),
}


@dataclass(frozen=True, eq=False)
class Weights:
    """The parameters of an LPIPS: a backbone's, and a non-negative weight for each channel of each tap."""

    net: Net
    backbone: Mapping[str, Tensor]  # By torchvision's names.
    linear: list[Tensor]  # (C,) for each tap
    origin: str | None  # Identifies the weights in `LPIPS.label`. None for the published weights.

    def __post_init__(self) -> None:
        shapes = {name: tuple(tensor.shape) for name, tensor in self.backbone.items()}
        expected_shapes = BACKBONES[self.net].get_parameter_shapes()
        if shapes != expected_shapes:
            name = min(name for name, _ in shapes.items() ^ expected_shapes.items())
            raise ValueError(
                f"{name} does not match the {self.net} backbone: "
                f"expected {expected_shapes.get(name, 'no such tensor')}, got {shapes.get(name, 'no such tensor')}"
            )
        linear_shapes = [tuple(weight.shape) for weight in self.linear]
        expected_linear_shapes = [(count,) for count in BACKBONES[self.net].tap_channels]
        if linear_shapes != expected_linear_shapes:
            raise ValueError(
                f"the linear weights do not match the {self.net} backbone: "
                f"expected shapes {expected_linear_shapes}, got {linear_shapes}"
            )
        for name, tensor in self._get_tensors_by_key(include_backbone=True).items():
            if tensor.dtype != torch.float32 or not tensor.isfinite().all():
                raise ValueError(f"{name} ({tensor.dtype}) must contain only finite float32 values")
        for weight in self.linear:
            if (weight < 0).any():
                raise ValueError(f"the linear weights must not be negative, got {weight.min().item():g}")

    @staticmethod
    def load_published(net: Net) -> "Weights":
        """Return the LPIPS authors' linear weights for `net`, with torchvision's backbone."""
        state_dict = _parse_checkpoint(read_model_file(_LPIPS_WHEEL, f"{net}.pth"))
        linear = [state_dict[_PUBLISHED_LINEAR_KEY.format(tap=tap)].flatten() for tap in range(len(state_dict))]
        return Weights(net, load_published_backbone(net), linear, None)

    def save(self, path: Path, include_backbone: bool) -> None:
        """Write the weights to `path`. Without `include_backbone`, `load` uses the published backbone."""
        header = {_VERSION_KEY: _FORMAT_VERSION, _NET_KEY: self.net, _ORIGIN_KEY: self.origin}
        tensors = {key: tensor.contiguous() for key, tensor in self._get_tensors_by_key(include_backbone).items()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(tensors, {_HEADER_KEY: json.dumps(header)}))

    @staticmethod
    def load(path: Path) -> "Weights":
        """Read the file that `save` wrote to `path`."""
        with wrap_read_errors(path, "LPIPS weights"):
            tensors, metadata = read_safetensors(path)
            header = json.loads(metadata[_HEADER_KEY])
            if header[_VERSION_KEY] > _FORMAT_VERSION:
                raise SplatkinError(
                    f"{path} is from a newer splatkin: its format version is {header[_VERSION_KEY]}, "
                    f"and the latest supported is {_FORMAT_VERSION}. Upgrade splatkin."
                )
            check_values(*tensors.values())
            net = header[_NET_KEY]
            if net not in BACKBONES:
                raise ValueError(f"its net must be one of {', '.join(BACKBONES)}, got {net!r}")
            linear = [tensors.pop(_LINEAR_KEY.format(tap=tap)) for tap in range(len(BACKBONES[net].tap_channels))]
            backbone = tensors or load_published_backbone(net)
            return Weights(net, backbone, linear, f"{header[_ORIGIN_KEY]} weights from {path.name}")

    def _get_tensors_by_key(self, include_backbone: bool) -> dict[str, Tensor]:
        tensors = {_LINEAR_KEY.format(tap=tap): weight for tap, weight in enumerate(self.linear)}
        if include_backbone:
            tensors.update(self.backbone)
        return tensors


def load_published_backbone(net: Net) -> dict[str, Tensor]:
    """Return torchvision's ImageNet convolutions for `net`, verified by checksum.

    They are read from `SPLATKIN_MODELS` if it is set, and otherwise from the cache, which is filled on first use.
    """
    source = _BACKBONE_SOURCES[net]
    file_names = [source.torchvision_file_name]
    if source.tensors_sha256:
        file_names.insert(0, f"{net}-trunk.safetensors")
    user_directory = get_user_models_directory()
    if user_directory:
        for file_name in file_names:
            if (user_directory / file_name).exists():
                return _read_verified_backbone(user_directory / file_name, net)
        raise SplatkinError(f"{user_directory} has no {' or '.join(file_names)}. Add it, or unset SPLATKIN_MODELS.")
    cache_path = get_cache_directory() / "models" / file_names[0]
    try:
        return _read_verified_backbone(cache_path, net)
    except SplatkinError:  # The cached file is missing or corrupt.
        content = source.download.fetch(f"Fetching the {net} backbone (once)")
    is_safetensors = source.download.url.endswith(".safetensors")
    tensors = _parse_truncated_safetensors(content) if is_safetensors else _parse_checkpoint(content)
    backbone = {name: tensors[name].clone() for name in BACKBONES[net].get_parameter_shapes()}
    with write_atomically(cache_path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(backbone) if source.tensors_sha256 else content)
    return backbone


def _read_verified_backbone(path: Path, net: Net) -> dict[str, Tensor]:
    """Read the backbone `net` from `path`. The checksum of either its tensors or the whole file must match."""
    source = _BACKBONE_SOURCES[net]
    with wrap_read_errors(path, f"the {net} backbone"):
        if path.suffix == ".pth":
            content = path.read_bytes()
            tensors = _parse_checkpoint(content)
        else:
            content = b""
            tensors = read_safetensors(path)[0]
        backbone = {name: tensors[name] for name in BACKBONES[net].get_parameter_shapes()}
        is_original_file = hashlib.sha256(content).hexdigest() == source.download.sha256
        if not is_original_file and _hash_tensors(backbone) != source.tensors_sha256:
            raise ValueError("the checksum does not match torchvision's ImageNet weights")
    return backbone


def _hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the float32 values of `tensors`, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].float().contiguous().numpy(force=True).data)
    return digest.hexdigest()


def _parse_checkpoint(content: bytes) -> dict[str, Tensor]:
    return read_torch_checkpoint(io.BytesIO(content))


def _parse_truncated_safetensors(content: bytes) -> dict[str, Tensor]:
    """Return the complete tensors in `content`, a prefix of a safetensors file, which the library would reject."""
    data_offset = 8 + int.from_bytes(content[:8], "little")
    data = torch.frombuffer(bytearray(content[data_offset:]), dtype=torch.uint8)
    header = json.loads(content[8:data_offset])
    return {
        name: data[slice(*entry["data_offsets"])].view(torch.float32).view(entry["shape"])
        for name, entry in header.items()
        if entry["data_offsets"][1] <= len(data)
    }
