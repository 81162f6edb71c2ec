"""The digest of a job's inputs, which batch.json stores as `made_from`.

The hashed text is part of that file format: if it changes, every finished batch is created again. It is

    ([VIDEO_SHA256, BODY_SHA256], Settings(tracked_frames=75, ..., field=Grid(levels=6, ...), ..., seed=0))

with Python's `repr` for each value, and no BODY_SHA256 for the default body. The keys in the tables below always
appear. Any other setting follows them only if it differs from its default, so adding a setting changes no digest.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splatkin.io.read import compute_file_digest
from splatkin.train import Settings

_DIGEST_LENGTH = 32  # Hexadecimal digits.
# Key in the hashed text: attribute of `Settings`. The order matters.
_SETTINGS_KEYS = {
    "tracked_frames": "tracked_frames",
    "views": "views",
    "splats": "splats",
    "steps": "steps",
    "fine_share": "fine_share",
    "by_region": "by_region",
    "close_ups": "close_ups",
    "field": "field",
    "field_every": "field_every",
    "free_splats": "free_splats",
    "priors": "priors",
    "maps": "maps",
    "learn_skin": "learn_skin",
    "sh_degree": "sh_degree",
    "shading": "shading",
    "time_occlusion": "time_occlusion",
    "cloth": "cloth",
    "expressions": "expressions",
    "perceptual": "perceptual",
    "seed": "seed",
}
# The same for the attributes of `Settings.field`.
_HASH_GRID_KEYS = {
    "levels": "levels",
    "growth": "growth",
    "features": "features",
    "entries": "entries",
    "hidden": "hidden",
}


def compute_input_digest(video_path: Path, body_path: Path | None, settings: Settings) -> str:
    """Return a hexadecimal digest of `settings` and of the contents of the video and the body model."""
    file_digests = [compute_file_digest(path) for path in (video_path, body_path) if path is not None]
    # A batch has one person and no maps in each video, so these two are hashed as the defaults of format version 1.
    settings = dataclasses.replace(settings, maps=True, time_occlusion=bool(settings.time_occlusion))
    text = f"({file_digests!r}, {_format_config('Settings', settings, _SETTINGS_KEYS)})"
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def _format_config(label: str, config: Any, keys: dict[str, str]) -> str:
    """Return `label(key=value, ...)` for the `keys` of the dataclass `config`, then its other non-default fields."""
    items = []
    for key, attribute in keys.items():
        value = getattr(config, attribute)
        is_hash_grid = key == "field" and value is not None
        items.append(f"{key}={_format_config('Grid', value, _HASH_GRID_KEYS) if is_hash_grid else repr(value)}")
    for field in dataclasses.fields(config):
        if field.name not in keys.values():
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            items += _iter_differences(field.name, getattr(config, field.name), default)
    return f"{label}({', '.join(items)})"


def _iter_differences(name: str, value: Any, default: Any) -> Iterator[str]:
    """Yield `name=value` if `value` differs from `default`. For a dataclass, yield `name.field=value` per field."""
    if dataclasses.is_dataclass(value) and type(value) is type(default):
        for field in dataclasses.fields(value):
            field_name = f"{name}.{field.name}"
            yield from _iter_differences(field_name, getattr(value, field.name), getattr(default, field.name))
    elif value != default:
        yield f"{name}={value!r}"
