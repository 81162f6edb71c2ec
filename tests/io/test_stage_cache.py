"""`StageCache` returns an entry only to the job that stored it, and never a corrupt one."""

import os
import pickle
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from splatkin.io.stage_cache import StageCache

STAGE = "keypoints"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "stages"
    directory.mkdir()
    monkeypatch.setattr("splatkin.io.stage_cache.get_stage_directory", lambda: directory)
    return directory


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "input.mp4"
    path.write_bytes(os.urandom(64))
    return path


def test_cache_key_depends_on_options_and_file_contents(input_path):
    def load_or_compute(quality, result):
        return StageCache.from_inputs([input_path], quality).load_or_compute(STAGE, lambda: result)

    assert load_or_compute("draft", 1) == 1
    assert load_or_compute("draft", 2) == 1
    assert load_or_compute("high", 3) == 3
    original_stat = input_path.stat()
    input_path.write_bytes(input_path.read_bytes()[::-1])
    os.utime(input_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_or_compute("draft", 4) == 4


def test_cleared_and_expired_entries_are_removed(input_path, cache_directory):
    cleared, expired, recent = (StageCache.from_inputs([input_path], option) for option in range(3))
    for cache in (cleared, expired, recent):
        cache.save(STAGE, 1)
    cleared.clear()
    os.utime(cache_directory / f"{expired.key}.{STAGE}", (0, time.time() - 8 * 24 * 3600))
    (unrelated_path := cache_directory / "notes.txt").touch()
    os.utime(unrelated_path, (0, 0))
    StageCache.from_inputs([input_path])
    assert unrelated_path.exists()
    assert [cache.load(STAGE) for cache in (cleared, expired, recent)] == [None, None, 1]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-50], lambda data: data[:2500] + b"\1" + data[2501:]],
    ids=["empty", "truncated", "changed_byte"],
)
def test_corrupt_entry_is_recomputed(input_path, cache_directory, corrupt):
    cache = StageCache.from_inputs([input_path])
    cache.save(STAGE, (torch.zeros(1000), np.ones(3, np.uint8)))
    assert cache.load(STAGE)[1].tolist() == [1, 1, 1]
    entry_path = cache_directory / f"{cache.key}.{STAGE}"
    entry_path.write_bytes(corrupt(entry_path.read_bytes()))
    assert cache.load_or_compute(STAGE, lambda: "recomputed") == "recomputed"


def test_load_does_not_execute_pickled_code(input_path, cache_directory, tmp_path):
    marker_path = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    cache = StageCache.from_inputs([input_path])
    entry_path = cache_directory / f"{cache.key}.{STAGE}"
    torch.save(Payload(), entry_path)
    assert cache.load(STAGE) is None
    assert not marker_path.exists()

    # Positive control: an unrestricted unpickler does execute the payload.
    with zipfile.ZipFile(entry_path) as archive:
        pickle.loads(archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl"))))
    assert marker_path.exists()


def test_concurrent_jobs_never_load_partial_entry(input_path):
    cache = StageCache.from_inputs([input_path])

    def run_job(job_index):
        for _ in range(10):
            cache.save(STAGE, torch.full((200_000,), job_index))
            loaded = cache.load(STAGE)
            if loaded is not None:
                assert len(loaded.unique()) == 1
            if job_index == 0:
                cache.clear()
        return True

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run_job, range(3)))


@pytest.mark.skipif(os.name != "posix", reason="POSIX modes")
def test_cache_is_private_even_if_its_directory_was_not(input_path, cache_directory):
    cache_directory.chmod(0o755)
    StageCache.from_inputs([input_path]).save(STAGE, 1)
    assert [path.stat().st_mode & 0o777 for path in (cache_directory, *cache_directory.iterdir())] == [0o700, 0o600]


def test_unwritable_cache_does_not_fail_job(input_path, monkeypatch):
    monkeypatch.setattr("splatkin.io.stage_cache.get_stage_directory", lambda: input_path / "stages")
    assert StageCache.from_inputs([input_path]).load_or_compute(STAGE, lambda: 5) == 5
