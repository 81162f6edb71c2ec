"""batch.json, the manifest in a batch's output directory that records the result for each video."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Literal

from splatkin.io.read import compute_file_digest, read_text, wrap_read_errors
from splatkin.io.write import write_atomically
from splatkin.pipeline.batch.executor import Job

MANIFEST_NAME = "batch.json"
_FORMAT_VERSION = 1
# Key in each object of the file's `videos` list: attribute of `ManifestEntry`.
_ENTRY_KEYS = {
    "video": "video",
    "avatar": "avatar",
    "status": "status",
    "seconds": "seconds",
    "message": "message",
    "made_from": "made_from",
    "sha256": "sha256",
}

Status = Literal["made", "skipped", "failed"]


@dataclass(frozen=True)
class ManifestEntry:
    """The result for one video. `video` and `avatar` are file names."""

    video: str
    avatar: str
    status: Status
    seconds: float
    message: str
    made_from: str | None
    """The input digest of the last job that wrote the avatar, or None if no batch has written it."""
    sha256: str | None
    """The SHA-256 of the avatar file that this job wrote."""


@dataclass(frozen=True)
class BatchSummary:
    """One entry for each video of a batch."""

    entries: list[ManifestEntry]

    @property
    def failed(self) -> list[ManifestEntry]:
        return [entry for entry in self.entries if entry.status == "failed"]

    def __str__(self) -> str:
        name_width = max(len(entry.video) for entry in self.entries)
        lines = [
            f"{entry.video:<{name_width}}  {entry.status:<7}  {entry.seconds:4.0f} s  {entry.message or entry.avatar}"
            for entry in self.entries
        ]
        counts = Counter(entry.status for entry in self.entries)
        lines.append(f"{counts['made']} made, {counts['skipped']} skipped, {counts['failed']} failed")
        return "\n".join(lines)


class BatchManifest:
    """The entries of the manifest at `path`, by avatar file name. `record` and `save` are thread-safe."""

    def __init__(self, path: Path) -> None:
        self.entries = _read_entries(path) if path.exists() else {}
        self._path = path
        self._lock = Lock()

    def record(self, job: Job, status: Status, seconds: float = 0, message: str = "", input_digest: str = "") -> None:
        """Replace the entry of `job`. Unless `status` is "made", the entry keeps its previous digests."""
        previous = self.entries.get(job.avatar_path.name)
        made_from = previous.made_from if previous else None
        sha256 = previous.sha256 if previous else None
        if status == "made":
            made_from = input_digest
            sha256 = compute_file_digest(job.avatar_path).hex()
        entry = ManifestEntry(
            job.video_path.name, job.avatar_path.name, status, round(seconds, 1), message, made_from, sha256
        )
        with self._lock:
            self.entries[entry.avatar] = entry

    def save(self) -> None:
        with self._lock, write_atomically(self._path) as temporary_path:
            rows = [
                {key: getattr(entry, attribute) for key, attribute in _ENTRY_KEYS.items()}
                for entry in self.entries.values()
            ]
            temporary_path.write_text(json.dumps({"version": _FORMAT_VERSION, "videos": rows}, indent=1), "ascii")


def _read_entries(path: Path) -> dict[str, ManifestEntry]:
    with wrap_read_errors(path, "a batch manifest"):
        document = json.loads(read_text(path))
        if document["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"its version is {document['version']!r}, not {_FORMAT_VERSION}; it needs a newer splatkin"
            )
        entries = [
            ManifestEntry(**{attribute: row[key] for key, attribute in _ENTRY_KEYS.items()})
            for row in document["videos"]
        ]
        return {entry.avatar: entry for entry in entries}
