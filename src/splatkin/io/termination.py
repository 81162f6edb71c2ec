"""Convert termination signals to an exception, so that a process removes its temporary files as it does on Ctrl+C."""

import signal
import sys
from types import FrameType


class TerminationInterrupt(KeyboardInterrupt):
    """Raised in the main thread when the process receives the signal `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def install_termination_handlers() -> None:
    """Make SIGTERM and SIGHUP raise `TerminationInterrupt`. A signal that is ignored, as under nohup, stays ignored."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _raise_interrupt)


def _raise_interrupt(signal_number: int, _: FrameType | None) -> None:
    # `timeout` signals both the process and its group. The second signal must not interrupt the cleanup.
    if not isinstance(sys.exception(), KeyboardInterrupt | SystemExit):
        raise TerminationInterrupt(signal_number)
