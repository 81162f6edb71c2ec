"""The .avatar format is stable, saving preserves renders, and invalid files are rejected before any kernel runs."""

import errno
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.numpy
import torch

from splatkin import Avatar, SplatkinError
from splatkin.avatar import Retarget
from splatkin.avatar.file import MOTION_PREFIX, TENSOR_DTYPES
from splatkin_dev.samples import make_front_camera, make_full_toy_avatar, make_toy_avatar

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
VERSION_2_PATH = RELEASED_DIRECTORY / "version-2.avatar"


def read_raw_file(path):
    """Return the tensors and the metadata of a safetensors file, without using splatkin's reader."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    return safetensors.numpy.load_file(path), metadata


def get_dtypes(arrays):
    return {key: array.dtype for key, array in arrays.items()}


def add_retarget(avatar):
    return replace(avatar, retarget=Retarget("smpl", torch.rand(55, 3), torch.rand(2, 3)))


@pytest.mark.parametrize("path", sorted(RELEASED_DIRECTORY.glob("*.avatar")), ids=lambda path: path.stem)
def test_released_file_renders_as_in_its_release(path, tmp_path):
    resaved_path = tmp_path / "resaved.avatar"
    Avatar.load(path).save(resaved_path)
    expected = cv2.imread(str(path.with_suffix(".png")))[:, :, ::-1]
    assert expected.std() > 10
    for avatar in (Avatar.load(path), Avatar.load(resaved_path)):
        actual = 255 * avatar.render(avatar.motion.camera, avatar.motion[1]).color.numpy()
        assert np.abs(actual - expected).max() < 2


def test_load_and_save_preserve_every_tensor_and_metadata_key_of_released_file(tmp_path):
    resaved_path = tmp_path / "resaved.avatar"
    Avatar.load(VERSION_2_PATH).save(resaved_path)
    expected_arrays, expected_metadata = read_raw_file(VERSION_2_PATH)
    actual_arrays, actual_metadata = read_raw_file(resaved_path)
    assert actual_metadata == expected_metadata
    assert get_dtypes(actual_arrays) == get_dtypes(expected_arrays)
    for key, expected in expected_arrays.items():
        assert actual_arrays[key].shape == expected.shape, key
        # Unit vectors are normalized again when saved, which can move them by one quantization step.
        tolerance = 1 if key in ("quats_wxyz", "shading.normals") else 0
        np.testing.assert_allclose(actual_arrays[key].astype(float), expected, rtol=1e-6, atol=tolerance, err_msg=key)


def test_save_writes_the_keys_and_dtypes_of_released_file(tmp_path):
    path = tmp_path / "a.avatar"
    add_retarget(make_full_toy_avatar()).save(path)
    expected_arrays, expected_metadata = read_raw_file(VERSION_2_PATH)
    actual_arrays, actual_metadata = read_raw_file(path)
    assert actual_metadata == expected_metadata
    assert get_dtypes(actual_arrays) == get_dtypes(expected_arrays)


def test_key_table_matches_released_file():
    arrays, _ = read_raw_file(VERSION_2_PATH)
    assert TENSOR_DTYPES.keys() == {key for key in arrays if not key.startswith(MOTION_PREFIX)}
    for key, dtype in TENSOR_DTYPES.items():
        assert dtype is None or arrays[key].dtype == dtype, key


@pytest.mark.parametrize("make_avatar", [make_toy_avatar, make_full_toy_avatar])
def test_save_and_load_round_trip(tmp_path, make_avatar):
    original = add_retarget(make_avatar())
    original.save(tmp_path / "a.avatar")
    loaded = Avatar.load(tmp_path / "a.avatar")
    assert (loaded.pose(loaded.motion[1]).means - original.pose(original.motion[1]).means).abs().max() < 1e-3
    expected = original.pose(original.motion[1], 0.3).render(make_front_camera())
    actual = loaded.pose(loaded.motion[1], 0.3).render(make_front_camera())
    assert expected.alpha.mean() > 0.05
    assert (actual.color - expected.color).abs().mean() < 5e-4
    assert (loaded.skin.weights.sum(1) - 1).abs().max() < 1e-6
    assert loaded.retarget.source == "smpl"
    assert torch.equal(loaded.retarget.rotations, original.retarget.rotations)
    assert (loaded.motion.fps, loaded.motion.camera.width, loaded.body) == (12.5, 96, "toy")


@pytest.mark.parametrize(
    ("header_overrides", "array_overrides", "message"),
    [
        ({"version": 3}, {}, "Upgrade splatkin"),
        ({}, {"joints": np.full((400, 4), 55, np.uint8)}, "joints outside"),
        ({}, {"weights": np.ones((399, 4), np.uint8)}, "shape"),
        ({}, {"colors": np.zeros((400, 2), np.uint8)}, "shape"),
        ({}, {"parents": np.arange(55, dtype=np.int16)}, "tree"),
        ({}, {"log_scales": np.full((400, 3), np.nan, np.float16)}, "must be finite"),
        ({}, {"log_scales": np.full((400, 3), 90, np.float16)}, "over 100 m"),
        ({}, {"opacities": np.full(400, 300, np.int16)}, "opacities has dtype int16, not uint8"),
        ({}, {"weights": np.zeros((400, 4), np.uint8)}, "nonzero skin weight, got 400 rows"),
        ({}, {"rest_joints": np.zeros((55, 3), np.float32)}, "not a person's"),
        ({}, {"motion.pelvis": np.full((3, 3), 1e30, np.float32)}, "within"),
        ({}, {"motion.expression": np.zeros((3, 10), np.float32)}, "expression has shape"),
        ({}, {"motion.pelvis": np.zeros((2, 3), np.float32)}, "shape"),
        ({}, {"shading.harmonics": np.zeros((5, 400, 3), np.int8)}, "shape"),
        ({}, {"shading.normals": np.zeros((399, 3), np.int8)}, "shape"),
        ({}, {"nodes.followed": np.full((400, 4), 150, np.int16)}, "node indices must be from 0 to 149"),
        ({}, {"nodes.drivers": np.full((150, 2), 55, np.uint8)}, "nodes.drivers must be joint indices below 55"),
        ({}, {"nodes.angles": np.zeros((4, 55, 3), np.float32)}, "nodes.angles must be at least"),
        ({}, {"nodes.disc_m2": np.zeros((), np.float32)}, "nodes.disc_m2 must be at least"),
        ({}, {"nodes.joints": np.full((150, 4), 55, np.uint8)}, "joints outside"),
        ({}, {"expressions.offsets": np.zeros((1, 3), np.int8)}, r"expressions.offsets must have \d+ rows"),
    ],
)
def test_load_rejects_invalid_contents(tmp_path, header_overrides, array_overrides, message):
    path = tmp_path / "a.avatar"
    make_full_toy_avatar().save(path)
    header = json.dumps({"version": 2, "body": "toy", "motion_body": "toy"} | header_overrides)
    arrays = safetensors.numpy.load(path.read_bytes()) | array_overrides
    path.write_bytes(safetensors.numpy.save(arrays, {"splatkin_avatar": header}))
    with pytest.raises(SplatkinError, match=message):
        Avatar.load(path)


@pytest.mark.parametrize("byte_count", [0, 5, 300, 5000])
def test_load_rejects_truncated_file(tmp_path, byte_count):
    path = tmp_path / "a.avatar"
    make_toy_avatar().save(path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(SplatkinError, match="as an avatar"):
        Avatar.load(path)


def test_adopt_rejects_mismatched_expression_count_for_same_body():
    avatar = make_full_toy_avatar()
    motion = replace(avatar.motion, poses=replace(avatar.motion.poses, expression=torch.zeros(3, 10)))
    with pytest.raises(SplatkinError, match="10 expressions, and the avatar 11"):
        avatar.adopt(motion)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    path = tmp_path / "a.avatar"
    make_toy_avatar().save(path)
    original_bytes = path.read_bytes()

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(SplatkinError, match="No space left"):
        make_toy_avatar(seed=1).save(path)
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]
