"""The array type alias, validation of input arrays, and index sampling."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatkin.limits import MAX_MAGNITUDE

type Array = NDArray[Any]


def check_values(*arrays: Any) -> None:
    """Raise ValueError unless all values in `arrays` (NumPy or PyTorch) are finite and within ±`MAX_MAGNITUDE`."""
    for array in arrays:
        if 0 in array.shape:
            continue
        minimum = float(array.min())
        maximum = float(array.max())
        if not -MAX_MAGNITUDE <= minimum <= maximum <= MAX_MAGNITUDE:  # Comparisons with NaN are false.
            raise ValueError(
                f"its values must be finite, and within ±{MAX_MAGNITUDE:,.0f}, got the range {minimum:g} to {maximum:g}"
            )


def check_shapes(**arrays_and_patterns: tuple[Any, str]) -> None:
    """Raise ValueError unless each array matches its shape pattern, as in `check_shapes(means=(means, "N 3"))`.

    A named axis must have the same size in every pattern of one call.
    """
    axis_sizes: dict[str, int] = {}
    for name, (array, pattern) in arrays_and_patterns.items():
        axes = pattern.split()
        shape = tuple(array.shape)
        expected_shape = tuple(
            int(axis) if axis.isdigit() else axis_sizes.setdefault(axis, size)
            for axis, size in zip(axes, shape, strict=False)
        )
        if len(axes) != len(shape) or expected_shape != shape:
            expected_text = ", ".join(str(axis_sizes.get(axis, axis)) for axis in axes)
            raise ValueError(f"{name} has shape {shape}, not ({expected_text})")


def sample_uniform_indices(count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from 0 to `count - 1` inclusive."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()
