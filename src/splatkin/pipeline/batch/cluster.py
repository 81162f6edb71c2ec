"""The executor for a Ray cluster."""

import logging
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from splatkin.errors import SplatkinError
from splatkin.option_types import DeviceName
from splatkin.pipeline.batch.executor import Executor, Job

try:
    import ray
except ModuleNotFoundError as error:
    raise SplatkinError("Ray is not installed. Install splatkin[ray], or leave out --ray.") from error

from ray._private import ray_constants

from splatkin.pipeline.batch.cluster_job import ClusterJobRunner, make_cluster_error

_DEFAULT_CPUS_PER_JOB = 2
_CONNECT_TIMEOUT_S = 10
_MAX_CONNECT_RETRIES = 2
_MAX_RETRIES = 3  # After a worker dies. A job that raises an exception is not retried.
_WORKER_DEATH_ERRORS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)


@contextmanager
def open_ray_executor(
    address: str, device: DeviceName, cpus_per_job: int | None, gpu_fraction: float
) -> Iterator[Executor]:
    """Yield an executor on the cluster at `address`, or on the cluster that this process is already connected to.

    Closing it ends its jobs.
    """
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_connect_to_cluster(address))
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        resources, worker_count = choose_job_resources(node_resources, device, cpus_per_job, gpu_fraction)
        closed = Event()
        runner = ClusterJobRunner(resources, closed)
        # Leaving the pool waits for the cancelled attempts, which need the connection to remove their files.
        pool = stack.enter_context(ThreadPoolExecutor(worker_count))
        stack.callback(closed.set)

        def run_with_retries(job: Job) -> None:
            try:
                for _ in range(_MAX_RETRIES):
                    with suppress(*_WORKER_DEATH_ERRORS):
                        return runner.run_attempt(job)
                runner.run_attempt(job)
            except (ray.exceptions.RayError, ConnectionError) as error:
                raise make_cluster_error(error) from error

        yield Executor(worker_count, lambda job: pool.submit(run_with_retries, job).result())


def choose_job_resources(
    node_resources: list[dict[str, float]], device: DeviceName, cpus_per_job: int | None, gpu_fraction: float
) -> tuple[dict[str, float], int]:
    """Return the Ray resources that each job declares, and the number of such jobs that the nodes can run at once."""
    gpu_nodes = [node for node in node_resources if node.get("GPU")]
    uses_gpu = device == "cuda" or (device == "auto" and bool(gpu_nodes))
    eligible_nodes = gpu_nodes if uses_gpu else node_resources
    max_node_cpus = max((int(node.get("CPU", 0)) for node in eligible_nodes), default=0)
    resources: dict[str, float] = {"CPU": cpus_per_job or max(min(_DEFAULT_CPUS_PER_JOB, max_node_cpus), 1)}
    if uses_gpu:
        resources["GPU"] = gpu_fraction
    worker_count = 0
    for node in node_resources:
        worker_count += int(min(node.get(name, 0) / amount for name, amount in resources.items()))
    if not worker_count:  # Ray would wait indefinitely.
        required = " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
        raise SplatkinError(f"No node of the cluster has {required}. Start one, or change --cpus or --device.")
    return resources, worker_count


def _connect_to_cluster(address: str) -> Any:
    """Connect to the cluster at `address`, and return a context manager that disconnects."""
    # Under `uv run`, Ray would upload the working directory. It reads the variable of this name only on import.
    was_uv_hook_enabled = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        _check_connection(address)
        connect = partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False)
        for _ in range(_MAX_CONNECT_RETRIES):
            try:
                return connect()
            except ConnectionAbortedError:  # The process that a ray:// server forks for a client sometimes crashes.
                ray.shutdown()
        return connect()
    except (OSError, ValueError, RuntimeError) as error:
        raise SplatkinError(f"Cannot join the Ray cluster at {address}: {error}") from error
    finally:
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = was_uv_hook_enabled


def _check_connection(address: str) -> None:
    """Raise OSError if `address` has a port that accepts no connection. Ray would retry it for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port:
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_S).close()
