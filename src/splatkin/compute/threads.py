"""Processing frames in parallel, for stages whose kernels are single-threaded and release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context

import torch

_MAX_THREADS = 6  # Each thread holds a frame in memory, and the video decoder cannot supply more threads than this.


def map_in_threads[S, T](function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """Yield `function(item)` for each of `items` in order, computed in a thread pool.

    Unlike `Executor.map`, this prefetches only one item per thread.
    """
    thread_count = min(torch.get_num_threads(), _MAX_THREADS)
    futures: deque[Future[T]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            futures.append(pool.submit(copy_context().run, function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
