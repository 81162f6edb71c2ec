"""Numba's disk cache, changed so that a failure costs a compilation instead of raising an exception."""

from contextlib import suppress
from functools import cache
from typing import Any

from numba.core.caching import FunctionCache, NullCache

from splatkin.progress import log_message


def enable_disk_cache(kernel: Any) -> Any:
    """Cache the compiled code of the Numba dispatcher `kernel`, like `cache=True`, and return `kernel`."""
    try:
        kernel._cache = _FaultTolerantCache(kernel.__wrapped__)  # Numba has no public way to set the cache class.
    except RuntimeError:  # None of Numba's cache directories is writable.
        kernel._cache = _UnavailableCache()
    return kernel


class _FaultTolerantCache(FunctionCache):
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except MemoryError:
            raise
        except Exception:  # Unpickling a corrupt file can raise any exception.
            self._clear_index()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception:  # The disk is full, or the index is corrupt and cannot be replaced.
            self._clear_index()  # It may now refer to the code of an earlier version of the kernel.
            _report_unwritable_cache()

    def _clear_index(self) -> None:
        with suppress(OSError):
            self.flush()


class _UnavailableCache(NullCache):
    def save_overload(self, signature: Any, compile_result: Any) -> None:
        _report_unwritable_cache()


@cache
def _report_unwritable_cache() -> None:
    log_message(
        "Cannot cache the compiled kernels, so every run compiles them again. "
        "Set NUMBA_CACHE_DIR to a writable directory with free space."
    )
