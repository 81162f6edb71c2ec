"""`GeometryMaps.read` gives the same normals and depths for every common storage convention."""

import cv2
import numpy as np
import pytest

from splatkin import SplatkinError
from splatkin.capture import open_capture

# A unit sphere at a depth of 3, in OpenCV's camera axes.
X, Y = np.meshgrid(np.linspace(-1.2, 1.2, 80), np.linspace(-1.5, 1.5, 100))
MASK = X * X + Y * Y < 1
NORMALS = np.dstack([X, Y, -np.sqrt(np.maximum(1 - X * X - Y * Y, 0))]) * MASK[:, :, None]
DEPTHS = (3 + NORMALS[:, :, 2]) * MASK


def write_and_read_maps(root, subdirectory, values, suffix):
    """Save `values` as the map of a one-frame capture in `root`, and return the result of `GeometryMaps.read`."""
    (root / "images").mkdir()
    (root / subdirectory).mkdir()
    cv2.imwrite(str(root / "images/0.png"), np.zeros((100, 80, 3), np.uint8))
    path = root / subdirectory / f"0{suffix}"
    if suffix == ".npy":
        np.save(path, values)
    else:
        cv2.imwrite(str(path), values[:, :, ::-1] if values.ndim == 3 else values)
    return open_capture(root).primary.maps.read(0, np.uint8(255 * MASK))


@pytest.mark.parametrize("axis_signs", [(1, 1, 1), (1, -1, -1), (1, 1, -1), (-1, -1, -1)])
@pytest.mark.parametrize(
    ("encode_normals", "suffix"),
    [
        (lambda normals: np.uint8(127.5 * (normals + 1) + 0.5) * MASK[:, :, None], ".png"),
        (lambda normals: np.uint16(32767.5 * (normals + 1)), ".png"),
        (lambda normals: normals, ".npy"),
        (lambda normals: (normals.transpose(2, 0, 1)[None] + 1) / 2, ".npy"),
    ],
)
def test_read_recovers_normals_for_any_encoding_and_axis_signs(tmp_path, axis_signs, encode_normals, suffix):
    maps = write_and_read_maps(tmp_path, "normals", encode_normals(NORMALS * axis_signs), suffix)
    assert np.abs(maps[MASK, :3] - NORMALS[MASK]).max() < 0.01
    assert np.isnan(maps[~MASK]).all()
    assert np.isnan(maps[:, :, 3]).all()


@pytest.mark.parametrize(
    ("values", "suffix"),
    [(np.uint16(1000 * DEPTHS), ".png"), (np.float32(DEPTHS), ".tif"), (np.where(X > 0.9, 1e10, DEPTHS), ".npy")],
)
def test_read_recovers_depths_up_to_scale_and_offset(tmp_path, values, suffix):
    depths = write_and_read_maps(tmp_path, "depths", values, suffix)[:, :, 3]
    is_valid = np.isfinite(depths)
    assert is_valid.sum() > 0.9 * MASK.sum()
    assert np.corrcoef(depths[is_valid], DEPTHS[is_valid])[0, 1] > 0.9999


@pytest.mark.parametrize(
    ("subdirectory", "values", "message"),
    [
        ("normals", NORMALS[:, :, [0, 2, 1]], "not world or tangent space"),
        ("normals", NORMALS[::2, ::2], "its shape is"),
        ("depths", NORMALS, "false colors"),
    ],
)
def test_read_rejects_invalid_maps(tmp_path, subdirectory, values, message):
    with pytest.raises(SplatkinError, match=message):
        write_and_read_maps(tmp_path, subdirectory, values, ".npy")
