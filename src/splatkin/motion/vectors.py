"""Unit vectors and orthonormal bases, for arrays with any leading axes."""

import numpy as np

from splatkin.arrays import Array


def normalize_vectors(vectors: Array) -> Array:
    """Return (..., 3) `vectors` scaled to unit length. Zero vectors stay zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def build_basis(primary: Array, secondary: Array) -> Array:
    """Return (..., 3, 3) orthonormal bases with x along `primary`, and y as close to `secondary` as possible."""
    x = normalize_vectors(primary)
    z = normalize_vectors(np.cross(x, normalize_vectors(secondary)))
    return np.stack([x, np.cross(z, x), z], -1)
