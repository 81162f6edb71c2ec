"""The input files of the running command, and the check that no output overwrites one of them.

`splatkin --help` imports this module, so it must not import PyTorch or NumPy.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from pathlib import Path

from splatkin.errors import SplatkinError

_protected_paths: ContextVar[tuple[Path, ...]] = ContextVar("protected_paths", default=())


@contextmanager
def protect_inputs(paths: Iterable[Path]) -> Iterator[None]:
    """Make every call of `check_not_inputs` in this block also check against `paths`."""
    token = _protected_paths.set((*_protected_paths.get(), *paths))
    try:
        yield
    finally:
        _protected_paths.reset(token)


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Raise `SplatkinError` if one of `outputs` is the same file as one of `inputs` or of the protected inputs.

    Files are compared by device and inode, which covers symbolic links, hard links and case-insensitive names.
    """
    # A write resolves "missing/../a.png" to "a.png", although that path does not exist for `os.stat`.
    outputs_by_id = {_get_file_id(os.path.realpath(output)): output for output in outputs}
    outputs_by_id.pop(None, None)
    if not outputs_by_id:
        return
    for input_path in chain(_protected_paths.get(), inputs):
        if output := outputs_by_id.get(_get_file_id(input_path)):
            alias = "" if output == input_path else f": it is the same file as {input_path}"
            raise SplatkinError(f"The output {output} is also an input{alias}. Choose another output path.")


def _get_file_id(path: Path | str) -> tuple[int, int] | None:
    """Return the device and inode of the file at `path`, or None if it is not an existing regular file."""
    if not os.path.isfile(path):
        return None
    try:
        status = os.stat(path)
    except OSError:  # Another process has removed it.
        return None
    return status.st_dev, status.st_ino
