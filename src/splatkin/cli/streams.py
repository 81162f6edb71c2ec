"""Standard streams that do not fail a command when they are closed, or are a pipe whose reader has exited."""

import errno
import io
import os
import sys
from typing import Any, TextIO

_CLOSED_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL)  # Windows reports EINVAL.


def configure_standard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr`. Call it before any file is opened."""
    # A new file gets the lowest free descriptor. If that were 2, native libraries would write their logs into the file.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = _wrap_stream(sys.stdout, 1)
    sys.stderr = _wrap_stream(sys.stderr, 2)


def _wrap_stream(stream: TextIO | None, descriptor: int) -> TextIO:
    """Return a stream for `descriptor` that escapes characters outside the encoding of `stream`, as in file names."""
    if isinstance(stream, io.TextIOWrapper) and stream.isatty():  # A Windows console needs its own raw stream.
        stream.reconfigure(errors="backslashreplace")
        return stream
    file = _PipeWriter(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, stream.encoding if stream else "utf-8", "backslashreplace", write_through=True)


class _PipeWriter(io.FileIO):
    """Discards the data once the reader has closed the pipe."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _CLOSED_PIPE_ERRNOS:
                raise
            return len(data)
