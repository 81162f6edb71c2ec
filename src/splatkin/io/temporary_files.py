"""Temporary files next to an output, which a later process removes if their owner was killed.

The files .splatkin-TOKEN-N.part belong to the process that holds the lock on .splatkin-TOKEN.lock. The operating system
releases that lock when the process ends. Unlike a process ID, a lock is also valid across containers.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_PREFIX = ".splatkin-"
_TOKEN_DIGITS = 12
_LOCK_TIMEOUT_S = 5  # Another process holds a new lock only briefly, to test whether it has an owner.


@contextmanager
def reserve_temporary_paths(directory: Path) -> Iterator[Iterator[Path]]:
    """Yield an endless iterator of unused paths in `directory`. Files at those paths are removed after the block.

    The files of killed processes in `directory` are removed first. Raises OSError if `directory` is not writable.
    """
    from filelock import FileLock  # Commands that write nothing do not wait for this import.

    for stale_lock_path in directory.glob(f"{_PREFIX}{'[0-9a-f]' * _TOKEN_DIGITS}.lock"):
        with suppress(OSError), FileLock(stale_lock_path, blocking=False):  # Timeout, an OSError, if it has an owner.
            _remove_files(stale_lock_path)
        _remove_released_lock(stale_lock_path)

    lock_path = directory / f"{_PREFIX}{secrets.token_hex(_TOKEN_DIGITS // 2)}.lock"
    lock = FileLock(lock_path, _LOCK_TIMEOUT_S)
    try:
        lock_path.touch()
        with suppress(OSError):  # On a file system without locks, no other process acquires this one either.
            lock.acquire()
        yield (directory / f"{lock_path.stem}-{index}.part" for index in count())
    finally:
        _remove_files(lock_path)
        lock.release()
        _remove_released_lock(lock_path)


def _remove_files(lock_path: Path) -> None:
    """Remove the temporary files that belong to `lock_path`, and then `lock_path`."""
    for path in [*lock_path.parent.glob(f"{lock_path.stem}-*.part"), lock_path]:
        with suppress(OSError):
            path.unlink()


def _remove_released_lock(lock_path: Path) -> None:
    """Windows cannot remove a lock file while any process holds it, so `_remove_files` leaves it there."""
    if os.name == "nt":
        with suppress(OSError):
            lock_path.unlink()
