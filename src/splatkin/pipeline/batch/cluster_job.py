"""One attempt at a job on a Ray cluster. Files are sent in chunks, so the nodes need no shared file system."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import Event, Semaphore
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from splatkin.errors import SplatkinError
from splatkin.io.read import wrap_read_errors
from splatkin.io.write import write_all_atomically
from splatkin.pipeline.avatar_files import remove_failure_report
from splatkin.pipeline.batch.cluster_worker import ClusterWorker
from splatkin.pipeline.batch.executor import POLL_INTERVAL_S, Job

# The driver holds at most one chunk per transfer, whatever the file sizes and the number of workers.
_CHUNK_BYTES = 4 * 2**20
_MAX_CONCURRENT_TRANSFERS = 8
_CLEANUP_TIMEOUT_S = 30


class ClusterJobRunner:
    """Runs each job in a new actor that declares `resources`. Setting `closed` cancels the jobs."""

    def __init__(self, resources: dict[str, float], closed: Event) -> None:
        self._resources = resources
        self._closed = closed
        self._transfer_slots = Semaphore(_MAX_CONCURRENT_TRANSFERS)
        self._actor_class = ray.remote(num_cpus=resources["CPU"], num_gpus=resources.get("GPU", 0))(ClusterWorker)

    def run_attempt(self, job: Job) -> None:
        """Send the inputs of `job` to a new worker, run the job there, and write its outputs on this machine."""
        with ExitStack() as cleanup:
            worker = self._actor_class.remote()
            cleanup.callback(ray.kill, worker)  # For a worker that has no directory yet.
            node_id, directory = self._get_result(worker.create_directory.remote())
            cleanup.callback(_remove_directory, worker, node_id, directory)
            with self._transfer_slots:
                for path in filter(None, (job.video_path, job.body_path)):
                    for chunk in _iter_chunks(path):
                        # Without `put`, a ray:// connection warns about the total size of the arguments.
                        self._get_result(worker.append_input.remote(path.name, ray.put(chunk)))
            body_name = None if job.body_path is None else job.body_path.name
            device = job.device if "GPU" in self._resources else "cpu"
            output_sizes, error_message = self._get_result(
                worker.run_job.remote(
                    job.video_path.name, body_name, job.avatar_path.name, job.settings, device, self._resources["CPU"]
                )
            )
            with self._transfer_slots:
                write_all_atomically(
                    (job.avatar_path.with_name(name), partial(self._download_output, worker, name, size))
                    for name, size in output_sizes.items()
                )
        if error_message:
            raise SplatkinError(error_message)
        remove_failure_report(job.avatar_path)

    def _download_output(self, worker: Any, name: str, size: int, path: Path) -> None:
        with path.open("wb") as file:
            for offset in range(0, size, _CHUNK_BYTES):
                try:
                    chunk = self._get_result(worker.read_output.remote(name, offset, _CHUNK_BYTES))
                except OSError as error:  # It would otherwise be reported as a failure to write `path`.
                    raise make_cluster_error(error) from error
                file.write(chunk)

    def _get_result(self, reference: Any) -> Any:
        while not self._closed.is_set():
            with suppress(ray.exceptions.GetTimeoutError):
                return ray.get(reference, timeout=POLL_INTERVAL_S)
        raise SplatkinError("The batch was interrupted. Run it again to resume.")


def make_cluster_error(error: Exception) -> SplatkinError:
    """Return the user-facing error for `error` from Ray, whose message can be a remote traceback."""
    last_line = "".join(str(error).strip().splitlines()[-1:])
    return SplatkinError(f"The job failed on the cluster: {last_line}")


def _iter_chunks(path: Path) -> Iterator[bytes]:
    """Yield the content of `path` in chunks. The last one is empty, so that an empty file is also created."""
    with wrap_read_errors(path, "an input"), path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
    yield b""


def _remove_directory(worker: Any, node_id: str, directory: str) -> None:
    """Kill `worker` and remove its `directory`. This uses a separate task, because `worker` may be busy or dead."""
    ray.kill(worker)
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    # The lambda is pickled by value, so the task does not import splatkin.
    task = ray.remote(num_cpus=0, scheduling_strategy=strategy)(lambda: shutil.rmtree(directory, ignore_errors=True))
    with suppress(ray.exceptions.RayError):  # If the node is down, its next job removes the directory.
        ray.get(task.remote(), timeout=_CLEANUP_TIMEOUT_S)
