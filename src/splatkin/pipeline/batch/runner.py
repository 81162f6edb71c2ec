"""`create_batch`: find the videos that need an avatar, and run their jobs on an executor."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from contextvars import copy_context
from pathlib import Path

from safetensors import SafetensorError

from splatkin.avatar import Avatar
from splatkin.body import load_body, load_default_body
from splatkin.capture.multiview import VIDEO_SUFFIXES
from splatkin.errors import SplatkinError
from splatkin.io.images import list_files
from splatkin.io.inputs import protect_inputs
from splatkin.io.read import compute_file_digest, open_safetensors
from splatkin.io.write import check_output_file
from splatkin.pipeline.avatar_files import check_avatar_output
from splatkin.pipeline.batch.digest import compute_input_digest
from splatkin.pipeline.batch.executor import Executor, Job
from splatkin.pipeline.batch.local import open_local_executor
from splatkin.pipeline.batch.manifest import MANIFEST_NAME, BatchManifest, BatchSummary
from splatkin.pipeline.options import BatchOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.progress import log_message, track_progress
from splatkin.train.settings import resolve_settings

_MIN_GPU_FRACTION = 0.01


@expand_options(BatchOptions)
def create_batch(options: BatchOptions) -> BatchSummary:
    """Run `create` on each video in a directory. A failure is recorded in the summary and does not stop the batch."""
    settings = resolve_settings(options.quality, options.seed)
    if options.cpus is not None and options.cpus < 1:
        raise SplatkinError(f"cpus must be at least 1, got {options.cpus}.")
    if options.gpus is not None and not _MIN_GPU_FRACTION <= options.gpus <= 1:
        raise SplatkinError(f"gpus must be a fraction of a GPU from {_MIN_GPU_FRACTION} to 1, got {options.gpus}.")
    avatar_names = _choose_avatar_names(Path(options.folder))
    output_directory = Path(options.output)
    check_output_file(output_directory / MANIFEST_NAME, avatar_names, [".json"])
    body_path = None if options.body is None else Path(options.body)
    if body_path is not None:
        load_body(body_path)  # Rejects an invalid file once, instead of in every job.

    manifest = BatchManifest(output_directory / MANIFEST_NAME)
    jobs = [
        Job(video_path, output_directory / avatar_name, settings, body_path, options.device)
        for video_path, avatar_name in avatar_names.items()
    ]
    pending_jobs = []
    with protect_inputs(avatar_names):  # One video's output may be a link to another video.
        for job in track_progress(jobs, "Checking the videos"):
            input_digest = _check_job(job, manifest)
            if input_digest is not None:
                pending_jobs.append((job, input_digest))
    manifest.save()

    if pending_jobs:
        with _open_executor(options, len(pending_jobs)) as executor:
            if options.ray is None and body_path is None and executor.worker_count > 1:
                load_default_body()  # Fills the cache. Otherwise every worker would convert the body on a first run.
            _run_jobs(pending_jobs, executor, manifest)
    return BatchSummary([manifest.entries[job.avatar_path.name] for job in jobs])


def _choose_avatar_names(directory: Path) -> dict[Path, str]:
    """Map each video in `directory` to an avatar file name. Videos whose stems collide keep their suffix."""
    video_paths = list_files(directory, VIDEO_SUFFIXES)
    if not video_paths:
        suffixes = ", ".join(sorted(VIDEO_SUFFIXES))
        raise SplatkinError(f"{directory} contains no videos. Give a directory of {suffixes} files.")
    name_counts = Counter(name.casefold() for path in video_paths for name in (path.stem, path.name))
    avatar_names = {}
    for path in video_paths:
        stem = path.name if name_counts[path.stem.casefold()] > 1 else path.stem
        avatar_names[path] = f"{stem}.avatar"
    return avatar_names


def _check_job(job: Job, manifest: BatchManifest) -> str | None:
    """Return the input digest of `job` if it must run. Otherwise record the reason in `manifest` and return None."""
    entry = manifest.entries.get(job.avatar_path.name)
    try:
        check_avatar_output(job.avatar_path, [job.video_path])
        input_digest = compute_input_digest(job.video_path, job.body_path, job.settings)
        if not _is_complete_file(job.avatar_path):
            return input_digest
        if entry is None or entry.sha256 != compute_file_digest(job.avatar_path).hex():
            Avatar.load(job.avatar_path)  # A file that is not a valid avatar fails the job.
            message = f"{job.avatar_path.name} was not written by a batch. Remove it to have it created."
            manifest.record(job, "skipped", message=message)
        elif entry.made_from == input_digest:
            manifest.record(job, "skipped")
        else:
            return input_digest
    except SplatkinError as error:
        manifest.record(job, "failed", message=str(error))
    return None


def _is_complete_file(avatar_path: Path) -> bool:
    """Return whether `avatar_path` exists and is a safetensors file of the length that its header states."""
    try:
        with open_safetensors(avatar_path, "pt"):
            return True
    except (OSError, ValueError, SafetensorError):
        return False


def _open_executor(options: BatchOptions, job_count: int) -> AbstractContextManager[Executor]:
    gpu_fraction = options.gpus or 1
    if options.ray is None:
        return open_local_executor(job_count, options.device, options.cpus, gpu_fraction)
    from splatkin.pipeline.batch.cluster import open_ray_executor  # Ray is an optional dependency.

    return open_ray_executor(options.ray, options.device, options.cpus, gpu_fraction)


def _run_jobs(jobs: list[tuple[Job, str]], executor: Executor, manifest: BatchManifest) -> None:
    """Run `jobs`, which are (job, input digest) pairs, and save `manifest` after each one."""

    def run_and_record(job: Job, input_digest: str) -> None:
        log_message(f"{job.video_path.name}: started")
        start_time = time.monotonic()
        try:
            executor.run_job(job)
            manifest.record(job, "made", time.monotonic() - start_time, input_digest=input_digest)
        except SplatkinError as error:
            manifest.record(job, "failed", time.monotonic() - start_time, str(error))
        manifest.save()
        log_message(f"{job.video_path.name}: {manifest.entries[job.avatar_path.name].status}")

    # The threads only wait for the executor. After an interrupt, closing the executor ends their jobs.
    pool = ThreadPoolExecutor(executor.worker_count)
    try:
        futures = [pool.submit(copy_context().run, run_and_record, job, input_digest) for job, input_digest in jobs]
        for future in track_progress(as_completed(futures), "Creating avatars", len(jobs)):
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
