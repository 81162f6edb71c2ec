"""The default body: Anny, converted on first use and cached as one safetensors file."""

import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from splatkin.body.model import Body, SkinnedPoints
from splatkin.errors import SplatkinError
from splatkin.io.read import get_cache_directory, read_safetensors, wrap_read_errors
from splatkin.io.write import write_atomically
from splatkin.progress import report_task

# Any change to the conversion needs a new name, because avatars store their shape coefficients under it.
DEFAULT_BODY_NAME = "anny-1"

# The cache file's format, as {key in the file: field name}. The keys must stay as they are when a field is renamed.
_BODY_KEYS = {
    "triangles": "triangles",
    "regions": "regions",
    "expression_basis": "expression_basis",
    "joint_template": "joint_template",
    "joint_shape_basis": "joint_shape_basis",
}
_VERTEX_KEYS = {
    "vertices.template": "template",
    "vertices.shape_basis": "shape_basis",
    "vertices.weights": "weights",
}
_LANDMARK_KEYS = {
    "landmarks.template": "template",
    "landmarks.shape_basis": "shape_basis",
    "landmarks.weights": "weights",
}
_CHECKSUM_KEY = "crc32"


def load_default_body() -> Body:
    """Return the default body, converting it first if the cache file is missing or corrupt."""
    return _load_or_convert(get_cache_directory() / f"{DEFAULT_BODY_NAME}.safetensors")


@cache
def _load_or_convert(path: Path) -> Body:
    with suppress(SplatkinError):  # The file is missing or corrupt.
        return _read_body(path)
    from splatkin.body.from_anny import convert_anny

    # Concurrent processes need no lock: each replaces the file atomically.
    with report_task("Converting the body (once)"), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_serialize_body(convert_anny(DEFAULT_BODY_NAME)))
    return _read_body(path)


def _read_body(path: Path) -> Body:
    with wrap_read_errors(path, "the cached body"):
        tensors, metadata = read_safetensors(path)
        checksum = _compute_checksum(tensors)
        if metadata[_CHECKSUM_KEY] != checksum:
            raise ValueError(f"its checksum must be {metadata[_CHECKSUM_KEY]}, got {checksum}")
        return Body(
            name=DEFAULT_BODY_NAME,
            vertices=SkinnedPoints(**{field: tensors[key] for key, field in _VERTEX_KEYS.items()}),
            landmarks=SkinnedPoints(**{field: tensors[key] for key, field in _LANDMARK_KEYS.items()}),
            **{field: tensors[key] for key, field in _BODY_KEYS.items()},
        )


def _serialize_body(body: Body) -> bytes:
    tensors = {key: getattr(body, field) for key, field in _BODY_KEYS.items()}
    tensors |= {key: getattr(body.vertices, field) for key, field in _VERTEX_KEYS.items()}
    tensors |= {key: getattr(body.landmarks, field) for key, field in _LANDMARK_KEYS.items()}
    metadata = {_CHECKSUM_KEY: _compute_checksum(tensors)}
    return save({key: tensor.contiguous() for key, tensor in tensors.items()}, metadata)


def _compute_checksum(tensors: dict[str, Tensor]) -> str:
    """Return a CRC-32 over the keys, dtypes, shapes and values of `tensors`."""
    summaries = [
        (key, tensor.numpy().dtype.str, tuple(tensor.shape), zlib.crc32(tensor.numpy().tobytes()))
        for key, tensor in tensors.items()
    ]
    return str(zlib.crc32(str(sorted(summaries)).encode()))
