"""Read arrays from pickles and PyTorch checkpoints, without running their code or trusting their declared sizes.

`pickle_parser` turns a pickle into a tree of placeholders. This module builds the requested values from that tree.
"""

import argparse
import io
import math
import mmap
import re
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from splatkin.arrays import Array, check_shapes
from splatkin.io.pickle_parser import ObjectNode, parse_pickle
from splatkin.limits import MAX_PICKLE_EXPANSION_BYTES

_STORAGE_DTYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}
_ALLOWED_DTYPES = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|[SU][1-9]\d{0,3})")
_ARRAY_NODE_NAMES = (
    "Ch",
    "Select",
    "_reconstruct",
    "_frombuffer",
    "FloatTensor",
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
)
_OBJECT_OVERHEAD_BYTES = 256  # Charged to the memory budget for each object.
_MAX_DIMENSION_COUNT = 32
_MALFORMED_TREE_ERRORS = (LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def read_pickle(path: Path, *keys: str, skipped_keys: Collection[str] = ()) -> dict[str, Any]:
    """Return the entries of the pickled dictionary at `path` that are named in `keys`. Missing keys are omitted.

    chumpy arrays, PyTorch tensors and SciPy sparse matrices become NumPy arrays, which may be read-only. NVIDIA's
    networks become dictionaries of their attributes, and Python 2 strings are decoded as Latin-1. A pickled tuple has
    the keys "0", "1" and so on. An invalid file raises ValueError, so call this inside `wrap_read_errors`.

    `skipped_keys` are omitted at any depth. Their nested lists of numbers are not parsed, so they may be very long.
    """
    file_size = path.stat().st_size
    if not file_size:
        raise ValueError("it is empty")
    # Unlike a file's `read`, a memory map's allocates no more than the file's size, whatever length is requested.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        try:
            _skip_npy_header(stream)
            tree = parse_pickle(stream, skipped_keys=skipped_keys)
            match tree:
                case ObjectNode("_reconstruct", _, (_, (), _, _, [item])):  # `numpy.save` wraps a dict in a 0-d array.
                    tree = item
                case tuple():
                    tree = {str(index): item for index, item in enumerate(tree)}
            if not isinstance(tree, dict):
                raise ValueError(f"it must contain a dictionary, got {_get_node_type(tree)}")
            builder = _ValueBuilder(_compute_budget_bytes(file_size), skipped_keys=skipped_keys)
            return {key: builder.build_value(tree[key]) for key in keys if key in tree}
        except _MALFORMED_TREE_ERRORS as error:
            raise ValueError("it is corrupt, or not a pickle") from error


def read_torch_checkpoint(file: IO[bytes]) -> Any:
    """Return the tensors and plain data that `torch.save` wrote to `file`. Call this inside `wrap_read_errors`."""
    budget_bytes = _compute_budget_bytes(file.seek(0, io.SEEK_END))
    file.seek(0)
    # PyTorch's safe loader reads only the zip format, but LPIPS's weights and many generators use the legacy format.
    if file.read(2) != b"PK":
        file.seek(0)
        builder = _ValueBuilder(budget_bytes, lambda array: torch.from_numpy(array.copy()))
        try:
            return builder.build_value(_parse_legacy_checkpoint(file.read()))
        except _MALFORMED_TREE_ERRORS as error:
            raise ValueError("it is corrupt, or contains objects other than tensors") from error
    with zipfile.ZipFile(file) as archive:
        _check_budget(sum(member.file_size for member in archive.infolist()), budget_bytes)
    file.seek(0)
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # `torch.load` has no specific exception for a corrupt file.
        raise ValueError("it is corrupt, or contains objects other than tensors") from error


def _compute_budget_bytes(file_size: int) -> int:
    return 2 * file_size + MAX_PICKLE_EXPANSION_BYTES


def _check_budget(byte_count: int, budget_bytes: int) -> None:
    if byte_count > budget_bytes:
        raise ValueError(f"its contents expand to more than {budget_bytes:,} bytes, the limit for a file of its size")


def _skip_npy_header(stream: mmap.mmap) -> None:
    if stream[:6] == np.lib.format.MAGIC_PREFIX:
        header_start = 10 if stream[6] == 1 else 12  # The header's length has 2 bytes in version 1, and 4 later.
        stream.seek(header_start + int.from_bytes(stream[8:header_start], "little"))


def _get_node_type(node: Any) -> str:
    return node.name if isinstance(node, ObjectNode) else type(node).__name__


@dataclass
class _ValueBuilder:
    """Builds values from a parsed tree within a memory budget, because a file can reference a node many times."""

    budget_bytes: int
    convert_array: Callable[[Array], Any] = np.asarray
    skipped_keys: Collection[str] = ()
    used_bytes: int = 0

    def build_value(self, node: Any) -> Any:
        self._record_allocation(
            _OBJECT_OVERHEAD_BYTES + (len(node) if isinstance(node, str | bytes | bytearray) else 0)
        )
        match node:
            case dict():
                return {key: self.build_value(item) for key, item in node.items() if key not in self.skipped_keys}
            case list() | tuple():
                return type(node)(self.build_value(item) for item in node)
            case ObjectNode(name) if name in _ARRAY_NODE_NAMES:
                return self.convert_array(self._build_array(node))
            case (
                ObjectNode("_reconstruct_persistent_obj", ({"state": child},))
                | ObjectNode("Network" | "Namespace", _, child)
                | ObjectNode("Parameter", _, (child, *_))
                | ObjectNode("_rebuild_parameter" | "set", (child, *_))
            ):
                return self.build_value(child)
            case ObjectNode("scalar", (dtype, data)):
                return self._build_from_buffer(data, dtype, (), "C")[()]
            case ObjectNode("bytes" | "encode"):
                return self._build_bytes(node)
            case ObjectNode(name) if name.startswith(("csc_", "csr_", "coo_")):
                return self._build_dense_matrix(name[:3], node.state)
            case ObjectNode(name):
                raise ValueError(f"expected plain data, got an instance of {name}")
        return node

    def _record_allocation(self, byte_count: int) -> None:
        self.used_bytes += byte_count
        _check_budget(self.used_bytes, self.budget_bytes)

    def _build_array(self, node: Any) -> Array:
        self._record_allocation(_OBJECT_OVERHEAD_BYTES)
        match node:
            case ObjectNode("_reconstruct", _, (_, shape, dtype, is_fortran, data)):
                return self._build_from_buffer(data, dtype, shape, "F" if is_fortran else "C")
            case ObjectNode("_frombuffer", (data, dtype, shape, "C" | "F" as order)):
                return self._build_from_buffer(data, dtype, shape, order)
            case ObjectNode("_frombuffer", (data, dtype, shape, "K", axes)):
                return self._build_from_buffer(data, dtype, shape, "C").transpose(axes)
            case ObjectNode("_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_)):
                return self._build_strided_view(storage, offset, shape, strides)
            case ObjectNode("FloatTensor", _, (storage, offset, shape, strides)):
                return self._build_strided_view(storage, offset, shape, strides)
            case ObjectNode("Ch", _, {"x": child}):
                return self._build_array(child)
            case ObjectNode("Select", _, {"a": child, "idxs": indices_node} as state):
                values = self._build_array(child).ravel()
                indices = self._build_indices(indices_node, len(values))
                self._record_allocation(indices.size * values.itemsize)
                return values[indices].reshape(_validate_shape(state.get("preferred_shape", indices.shape)))
        raise ValueError(f"it contains a corrupt array of type {_get_node_type(node)}")

    def _build_strided_view(self, storage: ObjectNode, offset: Any, shape: Any, strides: Any) -> Array:
        """Return a PyTorch tensor as a view of `storage`. `offset` and `strides` are in elements."""
        if storage.name == "_load_from_bytes":
            storage = _parse_legacy_checkpoint(self._build_bytes(storage.arguments[0]))
        values = storage.state
        if not isinstance(values, np.ndarray):
            raise ValueError("it contains a tensor with no storage")
        element_count = math.prod(_validate_shape(shape))
        self._record_allocation(element_count * values.itemsize)
        if not element_count:
            return np.zeros(shape, values.dtype)
        # NumPy's bounds check overflows, and accepts any view of an empty buffer.
        offset, *strides = _validate_shape((offset, *strides))
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last_index >= len(values):
            raise ValueError(f"a tensor reads index {last_index:,}, outside its storage of {len(values):,} elements")
        byte_strides = [values.itemsize * stride for stride in strides]
        return np.lib.stride_tricks.as_strided(values[offset:], shape, byte_strides)

    def _build_from_buffer(self, data: Any, dtype: ObjectNode, shape: Any, order: Any) -> Array:
        # Only the byte order and type code are used. The rest of a dtype's state can make NumPy read bytes as pointers.
        type_code = "".join((dtype.state[1], dtype.arguments[0]))
        if not _ALLOWED_DTYPES.fullmatch(type_code):
            raise ValueError(f"arrays must contain numbers or text, got dtype {type_code[:20]!r}")
        return np.frombuffer(self._build_bytes(data), type_code).reshape(_validate_shape(shape), order=order)

    def _build_bytes(self, node: Any) -> bytes:
        match node:
            case ObjectNode("bytes", ()):
                return b""
            case ObjectNode("encode", (str() as data, "latin1")) | (str() | bytes() | bytearray() as data):
                self._record_allocation(len(data))
                return data.encode("latin-1") if isinstance(data, str) else bytes(data)
        raise ValueError(f"it contains a corrupt buffer of type {_get_node_type(node)}")

    def _build_indices(self, node: Any, stop: int) -> Array:
        """Return the array `node` as int64, after checking that its values are in `range(stop)`."""
        indices = self._build_array(node)
        if indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= stop)).any():
            raise ValueError(f"an index is out of range: indices must be integers in [0, {stop:,})")
        self._record_allocation(8 * indices.size)
        return indices.astype(np.int64)

    def _build_dense_matrix(self, layout: str, state: dict[str, Any]) -> Array:
        """Return the SciPy sparse matrix with `layout` "coo", "csr" or "csc" and attributes `state` as an array."""
        shape = _validate_shape(state.get("_shape", state.get("shape")))
        values = self._build_array(state["data"])
        self._record_allocation(math.prod(shape) * values.itemsize)
        row_count, column_count = shape
        if layout == "coo":
            coordinates = state.get("coords") or (state["row"], state["col"])
            rows = self._build_indices(coordinates[0], row_count)
            columns = self._build_indices(coordinates[1], column_count)
        else:
            major_count, minor_count = shape if layout == "csr" else shape[::-1]
            indptr = self._build_indices(state["indptr"], values.size + 1)
            minor_indices = self._build_indices(state["indices"], minor_count)
            if indptr.shape != (major_count + 1,) or indptr[0] or (np.diff(indptr) < 0).any():
                raise ValueError(f"a sparse matrix's indptr must be {major_count + 1:,} non-decreasing values from 0")
            major_indices = np.repeat(np.arange(major_count), np.diff(indptr))
            rows, columns = (major_indices, minor_indices) if layout == "csr" else (minor_indices, major_indices)
        check_shapes(values=(values, "N"), rows=(rows, "N"), columns=(columns, "N"))
        dense = np.zeros(shape, values.dtype)
        np.add.at(dense, (rows, columns), values)
        return dense


def _parse_legacy_checkpoint(content: bytes) -> Any:
    """Return the tree of `content` in the legacy `torch.save` format, with each storage's array as its node's state.

    The format is three header pickles, the saved object, the list of storage keys, and then each storage's data.
    """
    stream = io.BytesIO(content)
    storages: list[ObjectNode] = []
    *_, tree, storage_keys = (parse_pickle(stream, storages) for _ in range(5))
    dtypes = {}
    for storage in storages:
        _, storage_type, key, _, _, view_metadata = storage.arguments
        if view_metadata or not isinstance(key, str):
            raise ValueError("storages that are views, or whose keys are not strings, are not supported")
        dtypes[key] = _STORAGE_DTYPES[storage_type.name]
    arrays = {}
    offset = stream.tell()
    for key in storage_keys:
        data_offset = offset + 8
        element_count = int.from_bytes(content[offset:data_offset], "little")
        if not isinstance(key, str) or data_offset + element_count * np.dtype(dtypes[key]).itemsize > len(content):
            raise ValueError(f"it is truncated in the storage at byte {offset:,}")
        arrays[key] = np.frombuffer(content, dtypes[key], element_count, data_offset)
        offset = data_offset + arrays[key].nbytes
    for storage in storages:
        storage.state = arrays[storage.arguments[2]]
    return tree


def _validate_shape(sizes: Any) -> tuple[int, ...]:
    # The message omits `sizes`, because the repr of an untrusted tree can be exponentially long.
    if len(sizes) > _MAX_DIMENSION_COUNT or not all(isinstance(size, int) and 0 <= size < 1 << 40 for size in sizes):
        raise ValueError(f"invalid array shape: expected at most {_MAX_DIMENSION_COUNT} integers in [0, 2**40)")
    return tuple(sizes)
