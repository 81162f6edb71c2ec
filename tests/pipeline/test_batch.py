"""`create_batch` and `splatkin batch`, locally and on a Ray cluster."""

import filecmp
import json
import os
import shutil
import socket
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

import splatkin
from splatkin.body import load_default_body
from splatkin.capture import open_capture
from splatkin.cli import main
from splatkin.pipeline.batch.digest import compute_input_digest
from splatkin.pipeline.batch.executor import Executor, Job
from splatkin.train import PRESETS, Settings
from splatkin_dev.ray_cluster import start_cluster
from splatkin_dev.samples import SAMPLE_VIDEO, make_toy_avatar, write_video

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Restricts Ray to loopback, on Linux too. Read on import.

FAST_SETTINGS = Settings(tracked_frames=8, views=8, splats=2000, steps=40, fine_share=0)
RELEASED_BATCH = Path(__file__).parents[1] / "released" / "batch"
RELEASED_BATCH_SETTINGS = Settings(8, 8, 1000, 40, 0, cloth=False, shading=False, expressions=False, sh_degree=0)
# Computed by version 0.1.0 for a video file whose content is b"video".
RELEASED_PRESET_DIGESTS = {
    "draft": "c459c7d99dbb26ce6dfae8305f62056c",
    "standard": "c37363755260f94b4552883e9cc73c6f",
    "high": "d42e28f832efaef0f59ab46ebd98fcb8",
    "paper": "cd07d663cb85937ac8551aea6a9a9589",
}


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    """One valid video, one corrupt video, and two files that a batch must ignore."""
    directory = tmp_path_factory.mktemp("prises d'été")
    images = [frame.image for frame in open_capture(SAMPLE_VIDEO).primary.downscale(3).read(range(8))]
    write_video(directory / "-ann 1.MOV", images)
    (directory / "bad.mp4").write_bytes(b"not a video")
    for name in ("notes.txt", "._bad.mp4"):
        (directory / name).write_text("plain text")
    return directory


@pytest.fixture
def executed_videos(monkeypatch):
    """Replace the local executor with a fast fake, and return the list of the video names that it receives.

    A video whose content is "bad" fails, and one whose content is "stop" raises KeyboardInterrupt.
    """
    video_names = []

    def run_job(job):
        video_names.append(job.video_path.name)
        content = job.video_path.read_bytes()
        if content == b"bad":
            raise splatkin.SplatkinError("No person was detected.")
        if content == b"stop":
            raise KeyboardInterrupt
        make_toy_avatar().save(job.avatar_path)

    executor = Executor(1, run_job)
    monkeypatch.setattr("splatkin.pipeline.batch.runner.open_local_executor", lambda *_: nullcontext(executor))
    return video_names


@pytest.fixture
def video_path(tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"video")
    return path


def get_statuses(summary):
    return {entry.video: entry.status for entry in summary.entries}


def check_outputs(summary, output_directory):
    assert get_statuses(summary) == {"-ann 1.MOV": "made", "bad.mp4": "failed"}
    assert "bad.mp4 as a video" in summary.failed[0].message
    expected_names = {"batch.json", "-ann 1.avatar", "-ann 1.preview.png", "-ann 1.report.html"}
    assert {path.name for path in output_directory.iterdir()} == expected_names
    assert len(splatkin.Avatar.load(output_directory / "-ann 1.avatar").motion) == 8


def test_batch_continues_after_corrupt_video(video_directory, tmp_path):
    check_outputs(splatkin.create_batch(video_directory, tmp_path, quality=FAST_SETTINGS), tmp_path)


def test_worker_crash_fails_only_its_video(tmp_path, monkeypatch):
    # The process for b.mp4 aborts. The others write the content of their video to the avatar's path.
    script = """
import os, pathlib, sys
request = sys.stdin.buffer.read()
if b"b.mp4" in request:
    os.abort()
for video_path in pathlib.Path(sys.argv[1]).glob("*.mp4"):
    if video_path.name.encode() in request:
        video_path.with_suffix(".avatar").write_bytes(video_path.read_bytes())
"""
    monkeypatch.setattr("splatkin.pipeline.batch.local._WORKER_COMMAND", [sys.executable, "-c", script, tmp_path])
    for name in "abc":
        (tmp_path / f"{name}.mp4").write_text(name)
    summary = splatkin.create_batch(tmp_path, tmp_path, quality=FAST_SETTINGS)
    assert get_statuses(summary) == {"a.mp4": "made", "b.mp4": "failed", "c.mp4": "made"}
    assert summary.failed[0].message.startswith("The worker process")
    assert {path.name: path.read_text() for path in tmp_path.glob("*.avatar")} == {"a.avatar": "a", "c.avatar": "c"}


def test_batch_does_not_overwrite_a_video_through_a_linked_output(tmp_path, executed_videos):
    for name in "ab":
        (tmp_path / f"{name}.mp4").write_text(name)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.avatar").symlink_to(tmp_path / "b.mp4")
    summary = splatkin.create_batch(tmp_path, tmp_path / "out")
    assert get_statuses(summary) == {"a.mp4": "failed", "b.mp4": "made"}
    assert (tmp_path / "b.mp4").read_text() == "b"


def test_batch_repeats_only_missing_corrupt_or_changed_jobs(tmp_path, executed_videos):
    output_directory = tmp_path / "out"

    def run_batch(quality=FAST_SETTINGS, seed=None):
        """Return the first letters of the videos whose jobs ran."""
        executed_videos.clear()
        splatkin.create_batch(tmp_path, output_directory, quality=quality, seed=seed)
        return "".join(name[0] for name in executed_videos)

    for name in "abcd":
        (tmp_path / f"{name}.mp4").write_text(name)
    make_toy_avatar(seed=1).save(output_directory / "d.avatar")
    user_avatar_bytes = (output_directory / "d.avatar").read_bytes()
    assert run_batch() == "abc"
    assert run_batch() == ""

    (output_directory / "a.avatar").unlink()
    (output_directory / "b.avatar").write_bytes(b"half")
    assert run_batch() == "ab"

    (tmp_path / "c.mp4").write_text("bad")
    assert run_batch() == "c"
    assert run_batch() == "c"
    (tmp_path / "c.mp4").write_text("stop")
    with pytest.raises(KeyboardInterrupt):
        run_batch()
    (tmp_path / "c.mp4").write_text("c")
    assert run_batch() == ""

    assert run_batch(seed=3) == "abc"
    assert run_batch(quality=replace(FAST_SETTINGS, seed=3)) == ""

    (output_directory / "a.avatar").write_bytes(user_avatar_bytes)
    assert run_batch(seed=4) == "bc"
    assert (output_directory / "a.avatar").read_bytes() == user_avatar_bytes
    assert (output_directory / "d.avatar").read_bytes() == user_avatar_bytes


def test_batch_skips_video_finished_by_released_version(tmp_path, executed_videos):
    directory = shutil.copytree(RELEASED_BATCH, tmp_path / "batch")
    summary = splatkin.create_batch(directory / "videos", directory / "avatars", quality=RELEASED_BATCH_SETTINGS)
    assert executed_videos == ["corrupt.mp4"]
    assert get_statuses(summary)["turn.mp4"] == "skipped"
    expected = json.loads((RELEASED_BATCH / "avatars/batch.json").read_text())
    actual = json.loads((directory / "avatars/batch.json").read_text())
    assert actual.keys() == expected.keys()
    assert actual["version"] == expected["version"]
    assert actual["videos"][1] == expected["videos"][1] | {"status": "skipped", "seconds": 0}


@pytest.mark.parametrize("quality", RELEASED_PRESET_DIGESTS)
def test_input_digest_of_preset_matches_released_version(video_path, quality):
    assert compute_input_digest(video_path, None, PRESETS[quality]) == RELEASED_PRESET_DIGESTS[quality]


def test_input_digest_with_body_and_no_field_matches_released_version(video_path, tmp_path):
    body_path = tmp_path / "body.npz"
    body_path.write_bytes(b"body")
    settings = replace(PRESETS["draft"], field=None, seed=7, perceptual=0.1)
    assert compute_input_digest(video_path, body_path, settings) == "ea35beb1128ba1699a005dccd134d39b"


def test_input_digest_includes_new_setting_only_if_not_default(video_path):
    @dataclass(frozen=True)
    class NestedConfig:
        weight: float = 1.0

    @dataclass(frozen=True)
    class ExtendedSettings(Settings):
        extra_count: int = 1
        extra_config: NestedConfig = field(default_factory=NestedConfig)

    default, *changed = (
        compute_input_digest(video_path, None, ExtendedSettings(**vars(PRESETS["draft"]), **changes))
        for changes in (
            {},
            {"extra_count": 2},
            {"extra_config": NestedConfig(2.0)},
            {"extra_config": NestedConfig(3.0)},
        )
    )
    assert default == RELEASED_PRESET_DIGESTS["draft"]
    assert len({default, *changed}) == 4


def test_batch_command_prints_summary_and_fails_if_a_video_failed(tmp_path, executed_videos, capsys):
    for name, content in {"a.mp4": "1", "A.mov": "2", "b.mkv": "bad"}.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(SystemExit) as exit_info:
        main(["batch", str(tmp_path), "-o", str(tmp_path)])
    captured = capsys.readouterr()
    assert exit_info.value.code == 2
    assert "1 of 3 videos failed" in captured.err
    assert "No person was detected." in captured.out
    assert "2 made, 0 skipped, 1 failed" in captured.out
    rows = json.loads((tmp_path / "batch.json").read_text())["videos"]
    assert {row["avatar"] for row in rows} == {"a.mp4.avatar", "A.mov.avatar", "b.avatar"}


def test_choose_job_resources_fits_the_nodes():
    pytest.importorskip("ray")
    from splatkin.pipeline.batch.cluster import choose_job_resources

    nodes = [{"memory": 1e9}, {"CPU": 16}, {"CPU": 8, "GPU": 2}]
    assert choose_job_resources(nodes, "auto", None, 1) == ({"CPU": 2, "GPU": 1}, 2)
    assert choose_job_resources(nodes, "cuda", 1, 0.1) == ({"CPU": 1, "GPU": 0.1}, 8)
    assert choose_job_resources(nodes, "cpu", 4, 1) == ({"CPU": 4}, 6)
    assert choose_job_resources([{"CPU": 1}], "auto", None, 1) == ({"CPU": 1}, 1)
    with pytest.raises(splatkin.SplatkinError, match="No node of the cluster has 1 CPU and 1 GPU"):
        choose_job_resources(nodes[:2], "cuda", None, 1)


@pytest.fixture
def free_port():
    pytest.importorskip("ray")
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_batch_rejects_address_without_cluster(video_directory, tmp_path, free_port):
    with pytest.raises(splatkin.SplatkinError, match="Cannot join the Ray cluster"):
        splatkin.create_batch(video_directory, tmp_path, ray=f"127.0.0.1:{free_port}")


def test_ray_executor_reconnects_if_client_server_crashes_on_startup(monkeypatch):
    ray = pytest.importorskip("ray")
    from splatkin.pipeline.batch.cluster import open_ray_executor

    monkeypatch.setattr(ray, "init", Mock(side_effect=[ConnectionAbortedError(), nullcontext()]))
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 3}}])
    with open_ray_executor("auto", "cpu", 1, 1) as executor:
        assert executor.worker_count == 3


@pytest.fixture(scope="module")
def cluster(video_directory, tmp_path_factory):
    """A cluster of two single-core nodes, on which the directory of the videos is empty."""
    pytest.importorskip("ray")
    load_default_body()  # The nodes start with copies of the cache.
    with start_cluster(tmp_path_factory.mktemp("nodes"), hidden_directory=video_directory) as cluster:
        yield cluster


@pytest.fixture
def uv_run(monkeypatch, tmp_path):
    """Make Ray detect `uv run` as the parent process, in a project directory."""
    parent = SimpleNamespace(cmdline=lambda: ["uv", "run", "splatkin"])
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [parent])
    project_directory = tmp_path / "project"
    project_directory.mkdir()
    (project_directory / "pyproject.toml").touch()
    monkeypatch.chdir(project_directory)


def list_job_files(cluster):
    return [path for directory in cluster.cache_directories for path in directory.glob("cluster/*")]


def find_worker(cluster, video_name):
    """Return the process that is running the job for `video_name`, or None."""
    for process in cluster.process.children(recursive=True):
        with suppress(psutil.Error):
            if "run_job" in "".join(process.cmdline()):
                lock_paths = [Path(file.path) for file in process.open_files() if file.path.endswith("lock")]
                if any((path.parent / "in" / video_name).exists() for path in lock_paths):
                    return process
    return None


def test_ray_client_batch_uses_both_nodes_and_retries_killed_worker(video_directory, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr("splatkin.pipeline.batch.cluster_job._CHUNK_BYTES", 10_000)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            splatkin.create_batch, video_directory, tmp_path, quality=FAST_SETTINGS, ray=cluster.client_address
        )
        while not ((worker := find_worker(cluster, "-ann 1.MOV")) or future.done()):
            time.sleep(0.05)
        assert worker is not None, future.result()
        if cluster.has_mount_namespace:
            assert not os.listdir(f"/proc/{worker.pid}/root{video_directory}")
        worker.kill()
        check_outputs(future.result(), tmp_path)
    assert all((directory / "cluster").exists() for directory in cluster.cache_directories)
    assert not list_job_files(cluster)


def test_ray_batch_streams_large_video_and_removes_it_on_interrupt(tmp_path, cluster):
    from splatkin.pipeline.batch.cluster import open_ray_executor

    video_path = tmp_path / "large.mp4"
    shutil.copy(SAMPLE_VIDEO, video_path)
    padding_size = 2**27
    with video_path.open("ab") as file:  # An MP4 reader skips a "free" box.
        file.write(padding_size.to_bytes(4) + b"free")
        file.truncate(file.tell() - 8 + padding_size)
    job = Job(video_path, tmp_path / "large.avatar", replace(FAST_SETTINGS, steps=10**6), None, "cpu")
    with ThreadPoolExecutor(1) as pool, open_ray_executor(cluster.address, "cpu", 1, 1) as executor:
        tracemalloc.start()
        try:
            future = pool.submit(executor.run_job, job)
            while not (find_worker(cluster, video_path.name) or future.done()):
                time.sleep(0.05)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        [job_directory] = list_job_files(cluster)
        assert filecmp.cmp(job_directory / "in" / video_path.name, video_path, shallow=False)
    assert peak_bytes < padding_size / 4
    with pytest.raises(splatkin.SplatkinError, match="interrupted"):
        future.result()
    assert not list_job_files(cluster)


@pytest.mark.parametrize("address_name", ["address", "client_address"])
def test_ray_executor_does_not_upload_working_directory_under_uv_run(cluster, uv_run, address_name):
    from ray.experimental.internal_kv import _internal_kv_list

    from splatkin.pipeline.batch.cluster import open_ray_executor

    with open_ray_executor(getattr(cluster, address_name), "cpu", 1, 1) as executor:
        assert executor.worker_count == 2
        assert not _internal_kv_list(b"gcs://")  # Ray stores each uploaded directory under such a key.


def test_cluster_worker_removes_only_directories_of_ended_workers(tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from splatkin.pipeline.batch.cluster_worker import ClusterWorker

    monkeypatch.setenv("SPLATKIN_CACHE", str(tmp_path))
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=str))
    (tmp_path / "cluster/splatkin-job-orphaned/in").mkdir(parents=True)
    (tmp_path / "cluster/unrelated/in").mkdir(parents=True)
    workers = [ClusterWorker(), ClusterWorker()]
    directories = {Path(worker.create_directory()[1]) for worker in workers}
    assert set((tmp_path / "cluster").iterdir()) == directories | {tmp_path / "cluster/unrelated"}
