"""The thread pool for frames, and the thread count of the Numba kernels."""

import itertools
import os
import subprocess
import sys

import pytest

from splatkin.compute.threads import map_in_threads


def test_map_in_threads_preserves_order_and_limits_prefetch():
    numbers = itertools.count()
    squares = map_in_threads(lambda number: number**2, numbers)
    assert list(itertools.islice(squares, 20)) == [number**2 for number in range(20)]
    assert next(numbers) < 30


def test_map_in_threads_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda number: 1 / number, [2, 1, 0]))


def test_numba_uses_pytorch_thread_count():
    script = (
        "import torch; torch.set_num_threads(1); import splatkin.splat.cpu, numba\n"
        "print(numba.get_num_threads(), torch.get_num_threads())"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=os.environ | {"NUMBA_NUM_THREADS": "4"}
    )
    assert process.stdout.split() == [b"1", b"1"]
