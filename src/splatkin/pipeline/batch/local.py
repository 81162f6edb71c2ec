"""The executor for this machine. Each job has its own process, so a crash fails only that job."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from subprocess import PIPE
from threading import Event, Thread

import psutil
import torch

from splatkin.errors import SplatkinError
from splatkin.io.termination import install_termination_handlers
from splatkin.option_types import DeviceName
from splatkin.pipeline.batch.executor import POLL_INTERVAL_S, Executor, Job, execute_job
from splatkin.splat.device import choose_device

_BYTES_PER_WORKER = 3e9  # Twice the typical peak.
# multiprocessing would run the caller's script again. -P keeps the working directory out of sys.path.
_WORKER_COMMAND = [sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"]


@contextmanager
def open_local_executor(
    job_count: int, device: DeviceName, cpus_per_job: int | None, gpu_fraction: float
) -> Iterator[Executor]:
    """Yield an executor with as many workers as the cores, GPUs and free memory allow. Closing it ends its jobs."""
    # Parallel jobs use the cores more efficiently than threads within one job do.
    core_count = torch.get_num_threads()
    worker_slots = _list_worker_slots(device, core_count, gpu_fraction)
    max_workers_by_memory = int(psutil.virtual_memory().available // _BYTES_PER_WORKER)
    max_workers = max(min(job_count, core_count // (cpus_per_job or 1), max_workers_by_memory), 1)
    worker_slots = worker_slots[:max_workers]
    thread_count = min(cpus_per_job or core_count // len(worker_slots), core_count)
    free_slots: SimpleQueue[dict[str, str]] = SimpleQueue()
    for worker_slot in worker_slots:
        free_slots.put(worker_slot)
    closed = Event()

    def run_job(job: Job) -> None:
        worker_slot = free_slots.get()
        environment = os.environ | worker_slot
        request: bytes | None = pickle.dumps((os.getpid(), job, thread_count))
        with subprocess.Popen(_WORKER_COMMAND, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment) as process:
            while process.returncode is None:
                if closed.is_set():
                    process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(request, POLL_INTERVAL_S)
                request = None  # Only the first call of `communicate` may pass input.
        free_slots.put(worker_slot)
        if process.returncode:
            raise SplatkinError(stdout.decode(errors="replace") or _format_crash(process.returncode, stderr))

    try:
        yield Executor(len(worker_slots), run_job)
    finally:
        closed.set()


def run_worker() -> None:
    """Run the job pickled on standard input. On SplatkinError, write its message to standard output and exit with 2."""
    parent_pid, job, thread_count = pickle.load(sys.stdin.buffer)

    def wait_for_parent_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    install_termination_handlers()
    Thread(target=wait_for_parent_and_exit, daemon=True).start()
    try:
        execute_job(job, thread_count)
    except SplatkinError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(2)


def _list_worker_slots(device: DeviceName, core_count: int, gpu_fraction: float) -> list[dict[str, str]]:
    """Return the extra environment variables of each possible worker: one per GPU fraction, or else one per core."""
    gpu_ids = _list_gpu_ids() if choose_device(device).type == "cuda" else []
    if not gpu_ids:
        return [{}] * core_count
    return [{"CUDA_VISIBLE_DEVICES": gpu_id} for gpu_id in gpu_ids] * int(1 / gpu_fraction)


def _list_gpu_ids() -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return visible_devices.split(",")
    return [str(index) for index in range(torch.cuda.device_count())]


def _format_crash(return_code: int, stderr: bytes) -> str:
    if return_code < 0:
        return (
            f"The worker process was terminated by signal {-return_code}, possibly for lack of memory. "
            "Run the batch again to resume."
        )
    last_line = "".join(stderr.decode(errors="replace").splitlines()[-1:])
    return f"The worker process exited with status {return_code}: {last_line}"
