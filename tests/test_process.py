"""The `splatkin` executable under signals, and with closed standard streams."""

import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="POSIX signals and shell")

# The real entry point and writer, with an export that needs no PyTorch. It can log as native code does.
SCRIPT = """
import os
import sys
from pathlib import Path
import splatkin
from splatkin.cli import run
from splatkin.io.write import write_atomically
from splatkin.progress import log_message

def export_avatar(output, **_):
    with write_atomically(Path(output)) as temporary_path, temporary_path.open("w") as file:
        file.write("new")
        log_message("started")
        if "NATIVE_LOG" in os.environ:
            os.write(2, b"log")
        sys.stdin.read()

splatkin.export_avatar = export_avatar
run()
"""
COMMAND = [sys.executable, "-c", SCRIPT, "export", "me.avatar", "-o", "a.ply"]


@pytest.fixture(autouse=True)
def output_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a.ply"
    path.write_text("old")
    return path


def test_sigterm_removes_temporary_files(output_path):
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"started\n"
        assert len(os.listdir()) > 1
        process.terminate()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGTERM
    assert os.listdir() == ["a.ply"]
    assert output_path.read_text() == "old"


@pytest.mark.parametrize("stream_names", [["stdout"], ["stdout", "stderr"]])
def test_closed_pipe_does_not_fail_command(output_path, stream_names):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE} | dict.fromkeys(stream_names, write_descriptor)
    process = subprocess.run(COMMAND, **streams)
    os.close(write_descriptor)
    assert process.returncode == 0
    assert process.stderr in (None, b"started\n")
    assert output_path.read_text() == "new"


def test_closed_stderr_does_not_fail_command(output_path):
    command = ["sh", "-c", 'NATIVE_LOG=1 "$@" 2>&-', "sh", *COMMAND]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    assert process.returncode == 0
    assert process.stdout == b"Wrote a.ply\n"
    assert output_path.read_text() == "new"
