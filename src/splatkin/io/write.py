"""Atomic file writes, and validation of output paths before any work starts."""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from splatkin.errors import SplatkinError
from splatkin.io.inputs import check_not_inputs
from splatkin.io.temporary_files import reserve_temporary_paths
from splatkin.option_types import PathLike

_RETRY_DELAYS_S = (0.05, 0.2, 0.5, 1, 0)  # The delay after each failed attempt to replace a file.
_INDEX_DIGITS = 6  # In the names of numbered files.
_PRIVATE_MODE = 0o600


@contextmanager
def write_atomically(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted if it raises.

    With `private`, only the owner can read the file. Otherwise a replaced file keeps its mode and group.
    """
    with ExitStack() as stack:
        yield _WriteTransaction(stack).add_file(path, private)


def write_all_atomically(writers: Iterable[tuple[Path, Callable[[Path], object]]]) -> set[Path]:
    """Call `write` with a temporary path for each `(path, write)` in `writers`, and return the set of paths.

    No path is replaced until every writer has succeeded.
    """
    paths = set()
    with ExitStack() as stack:
        transaction = _WriteTransaction(stack)
        for path, write in writers:
            paths.add(path)
            write(transaction.add_file(path))
    return paths


def write_numbered_files(directory: Path, stem: str, suffix: str, writers: Iterable[Callable[[Path], None]]) -> None:
    """Write `directory`/`stem`_000000`suffix` and so on, one file per writer, and delete higher-numbered files."""
    pattern = make_numbered_pattern(stem, suffix)
    check_not_inputs(directory.glob(pattern))
    written_paths = write_all_atomically(
        (directory / f"{stem}_{index:0{_INDEX_DIGITS}d}{suffix}", write) for index, write in enumerate(writers)
    )
    # Files left by an earlier, longer sequence would be mistaken for part of this one.
    for stale_path in set(directory.glob(pattern)) - written_paths:
        try:
            stale_path.unlink()
        except OSError as error:
            raise SplatkinError(
                f"Cannot remove {stale_path}, which is from an earlier run: {error.strerror}."
            ) from error


def make_numbered_pattern(stem: str, suffix: str) -> str:
    """Return the glob pattern of the files that `write_numbered_files` replaces or deletes."""
    return f"{stem}_{'[0-9]' * _INDEX_DIGITS}{suffix}"


def check_output_file(path: Path, inputs: Iterable[Path], suffixes: Sequence[str]) -> None:
    """Raise `SplatkinError` if `path` is an input, does not end in one of `suffixes`, or is not writable.

    Files that the command's options name are always checked, so `inputs` needs only the others, such as frames.
    """
    check_not_inputs([path], inputs)
    if path.suffix.lower() not in suffixes:
        raise SplatkinError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    target = _resolve_links(path)
    if os.path.exists(target) and not target.is_file():
        raise _make_write_error(path, "it exists and is not a file")
    _check_writable(path, target.parent)


def check_output_directory(
    directory: Path, frames: Sequence[Path], inputs: Iterable[Path] = (), pattern: str = "*.png"
) -> None:
    """Raise `SplatkinError` if `directory` is not writable, or if writing files that match `pattern` harms an input.

    Images written next to the input `frames` would be read as frames later. `inputs` is as in `check_output_file`.
    """
    target = _resolve_links(directory)
    frame_directories = {frame.parent for frame in frames if os.path.exists(frame)}
    if os.path.isdir(target) and any(map(target.samefile, frame_directories)):
        raise SplatkinError(f"The output {directory} is also an input. Choose another directory.")
    check_not_inputs((directory / path.name for path in target.glob(pattern)), [*frames, *inputs])
    _check_writable(directory, target)


def resolve_output_suffix(
    output: PathLike, inputs: Iterable[Path], suffixes: Sequence[str], pattern: str, frames: Sequence[Path] = ()
) -> str:
    """Validate `output` and return its lowercase suffix, or "" if it is a directory.

    A file is checked against `inputs` and `suffixes`. A directory is checked against `inputs`, `pattern` and `frames`.
    """
    if is_directory_path(output):
        check_output_directory(Path(output), frames, inputs, pattern)
        return ""
    check_output_file(Path(output), inputs, suffixes)
    return Path(output).suffix.lower()


def is_directory_path(path: PathLike) -> bool:
    """Return whether `path` is an existing directory, ends in a separator, or has no suffix."""
    return os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)) or not Path(path).suffix


class _WriteTransaction:
    """Files that replace their targets when `stack` closes without an exception. It holds one lock per directory."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._temporary_paths: dict[Path, Iterator[Path]] = {}

    def add_file(self, path: Path, private: bool = False) -> Path:
        """Return the temporary path for `path`."""
        check_not_inputs([path])
        target = _resolve_links(path)  # If `path` is a symbolic link, it will point to the new file.
        directory = target.parent
        self._stack.enter_context(_wrap_write_errors(path))
        if directory not in self._temporary_paths:
            directory.mkdir(parents=True, exist_ok=True)
            self._temporary_paths[directory] = self._stack.enter_context(reserve_temporary_paths(directory))
        temporary_path = next(self._temporary_paths[directory])
        self._stack.enter_context(_replace_on_success(temporary_path, target, private))
        return temporary_path


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(str(error)) from error
        raise _make_write_error(path, error.strerror or str(error)) from error


@contextmanager
def _replace_on_success(temporary_path: Path, target: Path, private: bool) -> Iterator[None]:
    """Rename `temporary_path` to `target` after the block. Until then it is private, unless `target` is new."""
    target_status = target.stat() if os.path.exists(target) else None
    if private or target_status:
        temporary_path.touch(_PRIVATE_MODE, exist_ok=False)
    yield
    with temporary_path.open("rb+") as file:
        if target_status and not private:
            _copy_permissions(target_status, file.fileno())
        os.fsync(file.fileno())
    _replace_with_retries(temporary_path, target)


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    """Give the open file `descriptor` the mode and group of `source`, and its owner if this process is root."""
    if sys.platform == "win32":  # A file there inherits the access control list of its directory.
        return
    mode = stat.S_IMODE(source.st_mode) & 0o777
    try:
        os.fchown(descriptor, source.st_uid if os.geteuid() == 0 else -1, source.st_gid)
    except OSError:  # The group's permissions would apply to a different group, so it gets those of other users.
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with suppress(OSError):  # FAT and some network file systems have no modes.
        os.fchmod(descriptor, mode)


def _resolve_links(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _replace_with_retries(source: Path, target: Path) -> None:
    """Rename `source` to `target`. On Windows this fails while `target` is open, often briefly in a virus scanner."""
    for delay_s in _RETRY_DELAYS_S:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_s)
    raise SplatkinError(f"Cannot replace {target}. Close any program that has it open, or choose another name.")


def _check_writable(output: Path, directory: Path) -> None:
    """Raise an error about `output` unless a file can be created in `directory` or its nearest existing ancestor."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    try:  # On Windows, os.access reports every directory as writable.
        with reserve_temporary_paths(existing_path):
            pass
    except OSError as error:
        raise _make_write_error(output, f"{existing_path} is not a writable directory") from error


def _make_write_error(path: Path, cause: str) -> SplatkinError:
    return SplatkinError(f"Cannot write {path}: {cause}. Choose a writable location with free space.")
