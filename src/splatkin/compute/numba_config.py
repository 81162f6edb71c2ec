"""Numba decorators and thread settings for the CPU kernels.

Compilation adds about 30 seconds to the first run, so importing this module registers a listener that reports it.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numba
import torch
from numba import njit
from numba.core import event

from splatkin.compute.kernel_cache import enable_disk_cache
from splatkin.errors import SplatkinError
from splatkin.progress import report_transient_task

njit_inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, _nrt=False)
"""For small functions called from kernels. Reference counting is off, so they must not allocate or return arrays."""
njit_loop_body = njit(error_model="numpy", no_cpython_wrapper=True)
"""For the body of a parallel loop, which compiles much faster as a separate function."""

_is_thread_pool_usable = True


def njit_parallel(function: Callable[..., Any]) -> Any:
    """For multithreaded entry points, which only Python can call. The compiled code is cached on disk."""
    kernel = enable_disk_cache(njit(function, parallel=True, nogil=True, error_model="numpy"))

    @functools.wraps(function)
    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        if not _is_thread_pool_usable:  # Numba would terminate the process.
            raise SplatkinError(
                "The CPU kernels cannot run in a process that was forked after they were loaded, because GNU OpenMP "
                'does not support fork(). Start the process with multiprocessing.get_context("spawn") or "forkserver".'
            )
        return kernel(*args, **kwargs)

    return run_kernel


def njit_serial(function: Callable[..., Any]) -> Any:
    """For single-threaded entry points that use no explicit SIMD. The compiled code is cached on disk."""
    return enable_disk_cache(njit(function, nogil=True, fastmath=True, error_model="numpy"))


def set_thread_count(count: int) -> None:
    """Set the thread count of both Numba and PyTorch to `count`.

    On Linux they share one OpenMP pool, which Numba resizes when it initializes, so PyTorch is set last.
    """
    numba.set_num_threads(min(count, numba.get_num_threads()))
    torch.set_num_threads(count)


def _disable_thread_pool() -> None:
    """Run in a forked child, which inherits the OpenMP pool but none of its threads."""
    global _is_thread_pool_usable
    _is_thread_pool_usable = False
    torch.set_num_threads(1)  # PyTorch would wait for those threads forever, before any kernel could raise the error.


class _CompilationListener(event.Listener):
    """Reports compilation as a task. Numba compiles under a global lock, so events from threads do not interleave."""

    def __init__(self) -> None:
        self._active_tasks: list[ExitStack] = []

    def on_start(self, _: Any) -> None:
        task = ExitStack()
        self._active_tasks.append(task)
        if len(self._active_tasks) == 1:  # Nested events are for the functions that this kernel calls.
            task.enter_context(report_transient_task("Compiling a kernel (once)"))

    def on_end(self, _: Any) -> None:
        self._active_tasks.pop().close()


set_thread_count(torch.get_num_threads())
if sys.platform == "linux" and numba.threading_layer() == "omp":
    os.register_at_fork(after_in_child=_disable_thread_pool)
event.register("numba:compile", _CompilationListener())
