"""Read SMPL parameters from their containers: .npz files, pickles and PyTorch checkpoints."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.errors import SplatkinError
from splatkin.io.pickles import read_pickle, read_torch_checkpoint
from splatkin.io.read import check_unpacked_size, read_npz
from splatkin.limits import MAX_MOTION_FRAMES, check_limit
from splatkin.motion.smpl_parameters import SMPL_KEYS

NPZ_SUFFIXES = (".npz", ".smpl")
_PICKLE_SUFFIXES = (".pkl", ".npy")  # `numpy.save` pickles a dictionary.
_CHECKPOINT_SUFFIXES = (".pt", ".pth")
PARAMETER_SUFFIXES = (*NPZ_SUFFIXES, *_PICKLE_SUFFIXES, *_CHECKPOINT_SUFFIXES)

# WHAM and GVHMR store a motion twice: in the camera's frame, and in a world frame that has the true trajectory.
_WHAM_WORLD_KEYS = {"pose_world": "pose", "trans_world": "trans"}
_GVHMR_CAMERA_KEY = "smpl_params_incam"
_GVHMR_WORLD_KEY = "smpl_params_global"
_ARRAY_KEYS = (*SMPL_KEYS, *_WHAM_WORLD_KEYS)

_HEADER_BYTES = 4096
_JOBLIB_MODULE = b"joblib.numpy_pickle"
_HUMANML3D_FEATURE_COUNTS = (251, 263)


def read_parameter_sets(path: Path) -> list[dict[str, Array]]:
    """Return the entries of `SMPL_KEYS` in `path`: one set, or one in a camera's frame and then one in a world frame.

    Call this inside `wrap_read_errors`.
    """
    entries = _read_entries(path)
    arrays = _extract_arrays(entries)
    if gvhmr_keys := [key for key in (_GVHMR_CAMERA_KEY, _GVHMR_WORLD_KEY) if key in entries]:
        return [arrays | _extract_arrays(entries[key]) for key in gvhmr_keys]
    if _WHAM_WORLD_KEYS.keys() <= arrays.keys():
        world_arrays = arrays | {key: arrays[world_key] for world_key, key in _WHAM_WORLD_KEYS.items()}
        return [arrays, world_arrays] if "pose" in arrays else [world_arrays]
    return [arrays]


def _read_entries(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix in _CHECKPOINT_SUFFIXES:
        with path.open("rb") as file:
            checkpoint = read_torch_checkpoint(file)
        if not isinstance(checkpoint, dict):
            raise ValueError(f"it must contain a dictionary, got {type(checkpoint).__name__}")
        return checkpoint
    if suffix in _PICKLE_SUFFIXES:
        _check_pickle_header(path)
        return read_pickle(path, *_ARRAY_KEYS, _GVHMR_CAMERA_KEY, _GVHMR_WORLD_KEY)
    return read_npz(path, *_ARRAY_KEYS, max_rows=MAX_MOTION_FRAMES)


def _check_pickle_header(path: Path) -> None:
    """Reject a plain .npy array and a joblib file, with advice for each."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        if header.startswith(np.lib.format.MAGIC_PREFIX):
            file.seek(0)
            # Later versions differ only in allowing longer headers than an array of numbers or a dictionary needs.
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                if not dtype.hasobject:
                    raise SplatkinError(f"Cannot read {path} as a motion: {_describe_plain_array(shape)}")
    if _JOBLIB_MODULE in header:
        raise SplatkinError(
            f"Cannot read {path} as a motion: it is in joblib's format, which WHAM and VIBE write. If you trust the "
            "file, save one person's arrays with numpy.savez('motion.npz', **joblib.load(FILE)[PERSON_ID])."
        )


def _describe_plain_array(shape: tuple[int, ...]) -> str:
    """Return the probable content of a .npy array of `shape`, and how to make a motion file of it."""
    if len(shape) >= 3 and shape[-1] == 3:
        content = "3D joint positions, as in HumanML3D and MDM"
    elif shape and shape[-1] in _HUMANML3D_FEATURE_COUNTS:
        content = "HumanML3D features, which encode joint positions"
    else:
        content = "values of an unknown layout"
    return (
        f"it is a NumPy array of shape {shape}, probably {content}. splatkin needs joint rotations. Convert positions "
        "to a .bvh file or to SMPL parameters, for example with joints2smpl. If these are SMPL rotations, save them "
        "with numpy.savez('motion.npz', poses=ROTATIONS, trans=TRANSLATIONS, fps=FPS)."
    )


def _extract_arrays(entries: dict[str, Any]) -> dict[str, Array]:
    """Return the values of `_ARRAY_KEYS` in `entries`, which may be tensors, lists or numbers, as NumPy arrays."""
    return {key: _convert_to_array(key, entries[key]) for key in _ARRAY_KEYS if entries.get(key) is not None}


def _convert_to_array(key: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        check_unpacked_size([value.shape])  # With strides of 0, a tensor can be far larger than its file.
        value = value.detach().float().numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"its entry {key!r} must contain real numbers, got dtype {array.dtype}")
    check_limit(max(array.shape, default=0), MAX_MOTION_FRAMES, "frames or rows")
    return array
