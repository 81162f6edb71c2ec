"""The part of a job that runs on a cluster node."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import ray
from filelock import FileLock

from splatkin.errors import SplatkinError
from splatkin.io.read import get_cache_directory
from splatkin.option_types import DeviceName
from splatkin.pipeline.batch.executor import Job, execute_job
from splatkin.train import Settings

_INPUT_DIRECTORY_NAME = "in"
_OUTPUT_DIRECTORY_NAME = "out"
_DIRECTORY_PREFIX = "splatkin-job-"
_LOCK_NAME = "lock"


class ClusterWorker:
    """A Ray actor that receives the input files of one job, runs the job, and serves its output files."""

    def create_directory(self) -> tuple[str, str]:
        """Create the job's private directory, which the driver must remove. Return this node's ID and the path."""
        parent_directory = get_cache_directory() / "cluster"
        parent_directory.mkdir(parents=True, exist_ok=True)
        _remove_orphaned_directories(parent_directory)
        directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent_directory))
        self._lock = FileLock(directory / _LOCK_NAME, thread_local=False)
        with suppress(OSError):  # On a file system without locks, no other worker acquires it either.
            self._lock.acquire()  # Until this process ends.
        self._input_directory = directory / _INPUT_DIRECTORY_NAME
        self._output_directory = directory / _OUTPUT_DIRECTORY_NAME
        self._input_directory.mkdir()
        return ray.get_runtime_context().get_node_id(), str(directory)

    def append_input(self, name: str, chunk: bytes) -> None:
        with (self._input_directory / name).open("ab") as file:
            file.write(chunk)

    def run_job(
        self,
        video_name: str,
        body_name: str | None,
        avatar_name: str,
        settings: Settings,
        device: DeviceName,
        thread_count: int,
    ) -> tuple[dict[str, int], str | None]:
        """Return the size in bytes of each file that `create` wrote, by name, and its error message or None."""
        body_path = None if body_name is None else self._input_directory / body_name
        job = Job(self._input_directory / video_name, self._output_directory / avatar_name, settings, body_path, device)
        error_message = None
        try:
            execute_job(job, thread_count)
        except SplatkinError as error:
            error_message = str(error)
            for directory in (self._input_directory, self._output_directory):
                error_message = error_message.replace(f"{directory}{os.sep}", "")
        return {path.name: path.stat().st_size for path in self._output_directory.glob("[!.]*")}, error_message

    def read_output(self, name: str, offset: int, byte_count: int) -> bytes:
        with (self._output_directory / name).open("rb") as file:
            file.seek(offset)
            return file.read(byte_count)


def _remove_orphaned_directories(parent_directory: Path) -> None:
    """Remove the job directories in `parent_directory` whose worker has ended. A killed driver leaves them."""
    # A worker acquires its lock before it creates its input directory.
    for input_directory in parent_directory.glob(f"{_DIRECTORY_PREFIX}*/{_INPUT_DIRECTORY_NAME}"):
        with suppress(OSError):  # Includes the timeout for a lock that a running worker holds.
            lock = FileLock(input_directory.with_name(_LOCK_NAME))
            lock.acquire(blocking=False)
            lock.release()
            shutil.rmtree(input_directory.parent)
