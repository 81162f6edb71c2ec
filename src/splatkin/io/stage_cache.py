"""Results of a job's finished stages, kept in the cache directory until the job ends so that it can resume."""

import hashlib
import time
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkin.errors import SplatkinError
from splatkin.io.read import compute_file_digest, get_cache_directory
from splatkin.io.write import write_atomically
from splatkin.progress import log_message

_KEY_PATTERN = "[0-9a-f]" * 32  # Other files in the directory are not ours.
_MAX_AGE_S = 7 * 24 * 3600
_PRIVATE_DIRECTORY_MODE = 0o700
# What unpickling a float32, float64 or uint8 array needs.
_NUMPY_GLOBALS: list[Any] = [
    np.empty(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "fdB"),
]


@dataclass(frozen=True)
class StageCache:
    key: str | None = None
    """Identifies the job. With None, nothing is stored."""

    @staticmethod
    def from_inputs(input_files: Iterable[Path], *options: object) -> "StageCache":
        """Key a job by the names and contents of `input_files`, the reprs of `options`, and splatkin's own code."""
        digest = hashlib.sha256(repr((options, torch.__version__)).encode())
        package = Path(__file__).parents[1]
        package_files = [*sorted(package.rglob("*.py")), *sorted(package.rglob("*.safetensors"))]
        for path in dict.fromkeys([*input_files, *package_files]):
            if path.is_file():
                digest.update(ascii(path.name).encode() + compute_file_digest(path))
        _remove_entries(f"{_KEY_PATTERN}.*", min_age_s=_MAX_AGE_S)
        return StageCache(digest.hexdigest()[:32])

    def load_or_compute[T](self, stage: str, compute: Callable[[], T], *classes: type) -> T:
        result = self.load(stage, *classes)
        if result is None:
            result = compute()
            self.save(stage, result)
        return result

    def load(self, stage: str, *classes: type) -> Any:
        """Return the result of `stage`, or None if it is missing or corrupt.

        It may contain tensors, arrays, built-in containers and instances of `classes`.
        """
        try:
            with self._get_path(stage).open("rb") as file, zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    return None
                file.seek(0)
                with torch.serialization.safe_globals([*classes, *_NUMPY_GLOBALS]):
                    result = torch.load(file, "cpu", weights_only=True)
        except Exception:  # Whatever is wrong with an entry, the remedy is to compute it again.
            return None
        log_message(f"Resuming: loaded the {stage} from an earlier run.")
        return result

    def save(self, stage: str, result: object) -> None:
        if not self.key:
            return
        try:
            _make_private_directory(get_stage_directory())
            with write_atomically(self._get_path(stage), private=True) as path, path.open("wb") as file:
                torch.save(result, file)
        except (SplatkinError, OSError, RuntimeError):  # PyTorch raises RuntimeError when the disk is full.
            log_message(f"Cannot cache the {stage} in {get_stage_directory()}. Continuing without it.")

    def clear(self) -> None:
        """Remove this job's entries."""
        if self.key:
            _remove_entries(f"{self.key}.*")

    def _get_path(self, stage: str) -> Path:
        return get_stage_directory() / f"{self.key}.{stage}"


NO_CACHE = StageCache()


def get_stage_directory() -> Path:
    return get_cache_directory() / "work"


def _make_private_directory(directory: Path) -> None:
    """Create `directory`, or restrict the existing one, so that only its owner can read the person's data in it."""
    directory.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    with suppress(OSError):  # It has another owner, or the file system has no modes.
        directory.chmod(_PRIVATE_DIRECTORY_MODE)


def _remove_entries(pattern: str, min_age_s: float = -np.inf) -> None:
    for path in get_stage_directory().glob(pattern):
        with suppress(OSError):  # Another process may have removed it.
            if time.time() - path.stat().st_mtime > min_age_s:
                path.unlink()
