"""The memory that this process may still allocate, and the errors that libraries raise when it runs out.

`splatkin --help` imports this module, so it must not import PyTorch or NumPy.
"""

import errno
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from splatkin.errors import SplatkinError

# These libraries raise a general exception type when an allocation fails, so only the message identifies the cause.
_OUT_OF_MEMORY_MESSAGES = (
    "DefaultCPUAllocator",  # PyTorch
    "out of memory",  # CUDA
    "Insufficient memory",  # OpenCV
    "Cannot allocate memory",  # strerror(ENOMEM)
    "bad_alloc",  # C++
    "failed to map segment",  # The dynamic loader, in an ImportError
    "can't start new thread",  # CPython, if the stack cannot be mapped
)
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation, on the CPU or a GPU."""
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def check_memory(required_bytes: int, task: str, remedy: str) -> None:
    """Raise `SplatkinError` if `task` needs more than the available memory. `remedy` ends the message.

    Call it before a large allocation: past a container's limit, the kernel kills the process without an error.
    """
    available_bytes = measure_available_bytes()
    if required_bytes > available_bytes:
        raise SplatkinError(
            f"{task} needs about {required_bytes / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} GB is "
            f"available. {remedy}"
        )


def measure_available_bytes() -> int:
    """Return the available RAM and swap, or on Linux what the resource limits and control groups leave, if less."""
    import psutil

    candidates = [psutil.virtual_memory().available + psutil.swap_memory().free]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            limit_bytes, _ = process.rlimit(resource)
            if limit_bytes != psutil.RLIM_INFINITY:
                candidates.append(limit_bytes - used_bytes)
        candidates += [limit_bytes - (usage.rss - usage.shared) for limit_bytes in _iter_cgroup_limits()]
    return max(min(candidates), 0)


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits in bytes of this process's control group and its ancestors, in cgroup v1 and v2."""
    if not _CGROUP_MEMBERSHIP_PATH.exists():
        return
    for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        file_name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        if file_name:
            group_path = Path(group.lstrip("/"))
            for ancestor in (group_path, *group_path.parents):
                with suppress(OSError, ValueError):  # The file is not mounted, or contains "max".
                    yield int((_CGROUP_ROOT / controller / ancestor / file_name).read_text())
