"""A batch's jobs, and the interface of the executors that run them locally or on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2

from splatkin.compute.numba_config import set_thread_count
from splatkin.option_types import DeviceName
from splatkin.pipeline.creation import create
from splatkin.train import Settings

POLL_INTERVAL_S = 0.2  # Between a running job's checks of whether its executor was closed.


@dataclass(frozen=True)
class Job:
    """The arguments of one call of `create`."""

    video_path: Path
    avatar_path: Path
    settings: Settings
    body_path: Path | None
    device: DeviceName


@dataclass(frozen=True)
class Executor:
    worker_count: int
    """The number of jobs that can run at once."""
    run_job: Callable[[Job], None]
    """Blocks until the job ends. Raises SplatkinError for any failure of that job, including a crash."""


def execute_job(job: Job, thread_count: int) -> None:
    """Run `job` in this worker process, limited to `thread_count` threads because other workers share the machine."""
    set_thread_count(thread_count)
    cv2.setNumThreads(thread_count)
    create(job.video_path, job.avatar_path, quality=job.settings, body=job.body_path, device=job.device)
