"""Atomic writes keep a replaced file's permissions, and leave no temporary files."""

import os
import subprocess
import sys

import pytest

from splatkin.errors import SplatkinError
from splatkin.io.inputs import protect_inputs
from splatkin.io.write import check_output_file, write_all_atomically, write_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="POSIX modes")

# Writes the file in argv[1], and waits for a line of input before it finishes.
WRITER_SCRIPT = """
import sys
from pathlib import Path
from splatkin.io.write import write_atomically
with write_atomically(Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("new")
    print(flush=True)
    input()
"""


def get_mode(path):
    return path.stat().st_mode & 0o777


def start_writer(path):
    process = subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    process.stdout.readline()
    return process


def write_nested(path):
    """Write as `Avatar.save` does when it is given a temporary path."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600


@requires_posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_replaced_file_keeps_mode_and_temporary_file_is_private(tmp_path, mode):
    path = tmp_path / "a.avatar"
    path.write_text("old")
    path.chmod(mode)
    write_all_atomically([(path, write_nested)])
    assert path.read_text() == "new"
    assert get_mode(path) == mode
    assert os.listdir(tmp_path) == ["a.avatar"]


@requires_posix
def test_group_permissions_are_dropped_if_group_cannot_be_kept(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", raise_permission_error)
    path = tmp_path / "a.avatar"
    path.touch()
    path.chmod(0o640)
    write_nested(path)
    assert get_mode(path) == 0o600


def test_new_file_has_default_mode(tmp_path):
    (tmp_path / "expected").write_text("new")
    with write_atomically(tmp_path / "actual") as temporary_path:
        temporary_path.write_text("new")
    assert get_mode(tmp_path / "actual") == get_mode(tmp_path / "expected")


def test_write_refuses_protected_input_without_earlier_check(tmp_path):
    path = tmp_path / "a.png"
    path.write_text("old")
    with protect_inputs([path]), pytest.raises(SplatkinError, match="also an input"):
        write_nested(path)
    assert path.read_text() == "old"


def test_next_run_removes_files_of_killed_process_only(tmp_path):
    (tmp_path / ".download.part").touch()
    with start_writer(tmp_path / "live.ply") as live_process:
        expected_names = set(os.listdir(tmp_path))
        with start_writer(tmp_path / "killed.ply") as killed_process:
            killed_process.kill()
        assert set(os.listdir(tmp_path)) > expected_names
        check_output_file(tmp_path / "next.ply", [], [".ply"])
        assert set(os.listdir(tmp_path)) == expected_names
        live_process.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == [".download.part", "live.ply"]
