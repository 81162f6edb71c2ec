"""Readers for untrusted files. They execute no code from a file, and check sizes before allocating memory.

Call the `read_*` and `open_*` functions inside `wrap_read_errors`.
"""

import hashlib
import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import platformdirs
from safetensors import SafetensorError, safe_open

from splatkin.arrays import Array
from splatkin.compute.memory import is_out_of_memory
from splatkin.errors import SplatkinError
from splatkin.limits import MAX_FRAMES, MAX_TEXT_BYTES, MAX_UNPACKED_BYTES, check_limit
from splatkin.option_types import PathLike

# Exceptions whose message is shown to the user.
_DESCRIPTIVE_ERRORS = (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, SafetensorError)
# Exceptions that parsers raise on an unexpected structure. Their messages describe internals, so they are not shown.
_STRUCTURE_ERRORS = (IndexError, AttributeError, ArithmeticError, RuntimeError, SyntaxError, TokenError, struct.error)
_MAX_NPY_HEADER_BYTES = 2**14  # NumPy rejects a longer header, but only after reading all of it.
_ZIP_ENCRYPTED_FLAG = 0x1
_FLOAT32_BYTES = 4


def to_path_list(paths: PathLike | Sequence[PathLike]) -> list[PathLike]:
    """Return `paths`, which is one path or a sequence of paths, as a list."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def get_cache_directory() -> Path:
    """Return the directory for downloaded model files and the converted body model. `SPLATKIN_CACHE` overrides it."""
    return Path(os.environ.get("SPLATKIN_CACHE") or platformdirs.user_cache_dir("splatkin"))


@contextmanager
def wrap_read_errors(path: Path, description: str) -> Iterator[None]:
    """Convert the exceptions raised while reading `path` to `SplatkinError`.

    `description` is a noun phrase for the expected content, such as "a video". The message of a ValueError is
    inserted after "Cannot read `path` as `description`:", so it can refer to the file as "it".
    """
    try:
        yield
    except FileNotFoundError as error:
        raise SplatkinError(f"{path} does not exist. Check the path.") from error
    except KeyError as error:
        raise SplatkinError(
            f"{path} is not {description}: it has no entry {error}. Check that it is the right file."
        ) from error
    except UnicodeDecodeError as error:
        raise SplatkinError(
            f"Cannot read {path} as {description}: its text is not UTF-8. Check the file, or save it as UTF-8."
        ) from error
    except (MemoryError, *_DESCRIPTIVE_ERRORS, *_STRUCTURE_ERRORS) as error:
        if is_out_of_memory(error):
            raise SplatkinError(
                f"There is not enough memory to read {path} as {description}. Use a smaller input, or free more memory."
            ) from error
        if isinstance(error, _DESCRIPTIVE_ERRORS):
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        else:
            cause = "its structure is damaged"
        raise SplatkinError(
            f"Cannot read {path} as {description}: {cause}. Check that it is the right file, and complete."
        ) from error


def compute_file_digest(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`."""
    with wrap_read_errors(path, "an input"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_unpacked_size(shapes: Iterable[Sequence[int]], item_bytes: int = _FLOAT32_BYTES) -> None:
    """Raise ValueError if arrays with `shapes` and `item_bytes` per element would exceed `MAX_UNPACKED_BYTES`.

    An axis of size 0 counts as 1, so that the sizes of the other axes are still limited.
    """
    item_count = sum(math.prod(max(size, 1) for size in shape) for shape in shapes)
    check_limit(item_count * item_bytes, MAX_UNPACKED_BYTES, "bytes when unpacked")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a UTF-8 file of up to `max_bytes`, with or without a byte order mark."""
    check_limit(path.stat().st_size, max_bytes, "bytes")
    return path.read_text("utf-8-sig")


def read_npy(path: Path) -> Array:
    """Read a .npy array of real numbers or strings. Pickled objects are rejected."""
    with path.open("rb") as file:
        byte_shape = _read_npy_byte_shape(file, path.stat().st_size, MAX_FRAMES)
        check_unpacked_size([byte_shape], item_bytes=1)
        return np.lib.format.read_array(file, allow_pickle=False)


def read_npz(path: Path, *keys: str, max_rows: int = MAX_FRAMES) -> dict[str, Array]:
    """Read the arrays named in `keys`, with the checks of `read_npy`. No axis may be longer than `max_rows`.

    Keys that the file lacks are omitted from the result. Other entries of the file are never opened.
    """
    with zipfile.ZipFile(path) as archive, ExitStack() as stack:
        members = {key: archive.getinfo(f"{key}.npy") for key in keys if f"{key}.npy" in archive.namelist()}
        for member in members.values():
            # zipfile decompresses the methods other than deflate with no bound on memory.
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG or member.compress_type > zipfile.ZIP_DEFLATED:
                raise ValueError(f"{member.filename} is encrypted, or not compressed as NumPy does (stored or deflate)")
        files = {key: stack.enter_context(archive.open(member)) for key, member in members.items()}
        byte_shapes = [_read_npy_byte_shape(files[key], member.file_size, max_rows) for key, member in members.items()]
        check_unpacked_size(byte_shapes, item_bytes=1)
        return {key: np.lib.format.read_array(file, allow_pickle=False) for key, file in files.items()}


def _read_npy_byte_shape(file: IO[bytes], file_size: int, max_rows: int) -> tuple[int, ...]:
    """Validate the .npy header of `file`, rewind it, and return the array's shape followed by its bytes per element.

    An element counts as at least 4 bytes, because callers may convert the array to float32.
    """
    header = io.BytesIO(file.read(_MAX_NPY_HEADER_BYTES))
    file.seek(0)
    if np.lib.format.read_magic(header) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    if dtype.kind not in "biufSU":
        raise ValueError("it holds pickled objects, or other values that are neither real numbers nor text")
    if min(shape, default=0) < 0 or header.tell() + math.prod(shape) * dtype.itemsize > file_size:
        raise ValueError(f"it is truncated: an array of shape {shape} does not fit in {file_size:,} bytes")
    check_limit(max(shape, default=0), max_rows, "frames or rows")
    return (*shape, max(dtype.itemsize, _FLOAT32_BYTES))


@contextmanager
def open_safetensors(path: Path, framework: str) -> Iterator[Any]:
    """Yield `safetensors.safe_open(path, framework)` after checking the total size of its tensors."""
    # `path.open` comes first because its errors say what is wrong with the path.
    with path.open("rb"), safe_open(path, framework) as file:
        names = file.keys()
        check_unpacked_size(file.get_slice(name).get_shape() for name in names)
        yield file


def read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the PyTorch tensors and the metadata in `path`. The tensors are copies, so the file can be replaced."""
    with open_safetensors(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
