"""Loading a network leaves file descriptor 2 as it was."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier, BrokenBarrierError, Event
from unittest.mock import MagicMock

import pytest

from splatkin.perception.backends import litert


@pytest.fixture
def interpreter(monkeypatch):
    interpreter = MagicMock()
    monkeypatch.setattr(litert, "Interpreter", lambda **_: interpreter)
    monkeypatch.setattr(litert, "read_model_file", lambda *_: b"")
    return interpreter


def test_concurrent_loads_restore_stderr(interpreter, capfd):
    """Without mutual exclusion, this forces the order in which the second thread restores the null device last."""
    first_started = Event()
    first_finished = Event()
    both_started = Barrier(2, timeout=0.3)

    def allocate_tensors():
        is_second = first_started.is_set()
        first_started.set()
        os.write(2, b"INFO")
        with suppress(BrokenBarrierError):
            both_started.wait()
        if is_second:
            first_finished.wait()

    interpreter.allocate_tensors = allocate_tensors
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(litert.LiteRTNetwork, "first")
        first_started.wait()
        second = pool.submit(litert.LiteRTNetwork, "second")
        first.result()
        first_finished.set()
        second.result()
    os.write(2, b"visible")
    assert capfd.readouterr().err == "visible"


def test_network_loads_with_closed_stderr(interpreter):
    saved_descriptor = os.dup(2)
    os.close(2)
    try:
        litert.LiteRTNetwork("pose")
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
    interpreter.allocate_tensors.assert_called_once()
