"""A small file that declares or decompresses to a huge size is rejected before that memory is allocated."""

import io
import json
import struct
import tracemalloc
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace

import h5py
import numpy as np
import pytest
import safetensors.numpy

from splatkin import Avatar, Camera, Motion, SplatkinError, limits
from splatkin.avatar.file import encode_avatar
from splatkin.body import load_body
from splatkin.capture.calibration_files import read_toml_calibration
from splatkin.capture.datasets import people_snapshot
from splatkin.export.mesh.surface import extract_surface
from splatkin.inset import load_generator
from splatkin.io.read import read_npy, wrap_read_errors
from splatkin_dev.rigs import build_rig, encode_bvh, encode_glb, to_mixamo_name
from splatkin_dev.samples import make_toy_avatar

RIG = build_rig(Motion.load("walk").poses[:3], to_mixamo_name)


@dataclass(frozen=True)
class LimitCase:
    write: Callable
    read: Callable
    expected_message: str
    max_peak_mib: int = 4


def write_sparse_file(path, header, zero_count):
    """Write `header`, followed by `zero_count` zero bytes that take no disk space."""
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + zero_count)


def encode_npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "u1", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def write_sparse_npy(path, shape, byte_count):
    write_sparse_file(path, encode_npy_header(shape), byte_count)


def write_header_only_npz(path, key, shape, declared_bytes=0, compression=zipfile.ZIP_DEFLATED):
    """Write an archive whose one array has no data, but whose ZIP entry declares `declared_bytes` of it."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(f"{key}.npy", encode_npy_header(shape))
        archive.infolist()[0].file_size += declared_bytes


def write_avatar_with_huge_expressions(path):
    arrays = encode_avatar(make_toy_avatar(count=12_000)) | {
        "expressions.moving": np.zeros((12_000, 1000), np.uint8),
        "expressions.offsets": np.zeros((0, 3), np.int8),
        "expressions.steps_m": np.ones(8000, np.float32),
    }
    header = json.dumps({"version": 2, "body": "toy", "motion_body": "toy"})
    path.write_bytes(safetensors.numpy.save(arrays, {"splatkin_avatar": header}))


def write_single_tensor(path, key, row_count):
    """Write a sparse safetensors file with an avatar's metadata and one uint8 vector."""
    tensor = {"dtype": "U8", "shape": [row_count], "data_offsets": [0, row_count]}
    header = json.dumps({key: tensor, "__metadata__": {"splatkin_avatar": json.dumps({"version": 2})}})
    write_sparse_file(path, struct.pack("<Q", len(header)) + header.encode(), row_count)


def write_modified_glb(path, modify, **options):
    """Write `RIG` as a GLB whose JSON document `modify` has changed in place."""
    data = encode_glb(RIG, **options)
    json_end = 20 + struct.unpack_from("<I", data, 12)[0]
    document = json.loads(data[20:json_end])
    modify(document)
    json_chunk = json.dumps(document).encode()
    binary_chunk = data[json_end:]
    header = data[:8] + struct.pack("<II4s", 20 + len(json_chunk) + len(binary_chunk), len(json_chunk), b"JSON")
    path.write_bytes(header + json_chunk + binary_chunk)


def add_ancestor_chain(document):
    last_index = len(document["nodes"]) - 1
    document["nodes"] += [{"children": [last_index + offset]} for offset in range(200)]


def write_hdf5_poses(path, **dataset_options):
    with h5py.File(path, "w") as file:
        file.create_dataset("pose", dtype="f4", **dataset_options)


def read_hdf5_poses(path):
    with wrap_read_errors(path, "poses"), h5py.File(path) as file:
        people_snapshot._get_dataset(file, "pose", 10)[:10]


def read_array(path):
    with wrap_read_errors(path, "an array"):
        read_npy(path)


def write_huge_torch_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", b"")
        archive.infolist()[0].file_size = 2**31


def extract_oversized_surface(_):
    avatar = make_toy_avatar()
    extract_surface(replace(avatar, splats=replace(avatar.splats, means=3 * avatar.splats.means)))


CASES = {
    "huge.npy": LimitCase(
        lambda path: write_sparse_npy(path, (20_000, 20_000), 20_000**2), read_array, "bytes when unpacked"
    ),
    "short.npy": LimitCase(lambda path: write_sparse_npy(path, (9000, 9000), 9), read_array, "truncated"),
    "empty.npy": LimitCase(
        lambda path: write_sparse_npy(path, (0, 10**6, 10**6), 0), read_array, "bytes when unpacked"
    ),
    "objects.npy": LimitCase(lambda path: np.save(path, np.array([print])), read_array, "pickled"),
    "camera.npz": LimitCase(
        lambda path: write_header_only_npz(path, "intrinsic", (10**5, 10**5), 10**10),
        Camera.load,
        "bytes when unpacked",
    ),
    "model.npz": LimitCase(
        lambda path: write_header_only_npz(path, "shapedirs", (10475, 3, 10**5), 10**10),
        load_body,
        "bytes when unpacked",
    ),
    "long.npz": LimitCase(
        lambda path: write_header_only_npz(path, "poses", (250_001, 72), 10**8), Motion.load, "250,001 frames"
    ),
    "bzip2.npz": LimitCase(
        lambda path: write_header_only_npz(path, "poses", (0,), compression=zipfile.ZIP_BZIP2),
        Motion.load,
        "not compressed as",
    ),
    "slow.npz": LimitCase(
        lambda path: np.savez(path, poses=np.zeros((100, 72)), fps=0.001),
        lambda path: Motion.load(path).resampled(30),
        "3,000,000 frames",
    ),
    "splats.avatar": LimitCase(
        lambda path: write_single_tensor(path, "means", limits.MAX_SPLATS + 1), Avatar.load, "4,000,001 splats"
    ),
    "nodes.avatar": LimitCase(
        lambda path: write_single_tensor(path, "nodes.positions", 10**5), Avatar.load, "100,000 nodes"
    ),
    "huge.avatar": LimitCase(
        lambda path: write_single_tensor(path, "shape", 2**29), Avatar.load, "bytes when unpacked"
    ),
    "wide.safetensors": LimitCase(
        lambda path: write_single_tensor(path, "mapping.w_avg", 5000), load_generator, "5,000 channels"
    ),
    "zeros.pt": LimitCase(write_huge_torch_archive, load_generator, "expand to"),
    "huge.bvh": LimitCase(
        lambda path: write_sparse_file(path, b"", limits.MAX_TEXT_BYTES + 1), Motion.load, "bytes, and the limit"
    ),
    "long.bvh": LimitCase(
        lambda path: path.write_text(encode_bvh(RIG).replace(": 3", ": 250001")), Motion.load, "250,001 frames"
    ),
    "deep.bvh": LimitCase(
        lambda path: path.write_text("JOINT b\n{\n" * 5000 + "MOTION Frames: 1 Frame Time: 1"),
        Motion.load,
        "2,001 joints",
    ),
    "slow.glb": LimitCase(
        lambda path: path.write_bytes(encode_glb(RIG, fps=1e-6)), Motion.load, "frames, and the limit"
    ),
    "nodes.glb": LimitCase(
        lambda path: write_modified_glb(path, lambda document: document.update(nodes=[{}] * 9000)),
        Motion.load,
        "9,000 joints",
    ),
    "count.glb": LimitCase(
        lambda path: write_modified_glb(path, lambda document: document["accessors"][0].update(count=10**7)),
        Motion.load,
        "when unpacked",
    ),
    "huge.toml": LimitCase(
        lambda path: write_sparse_file(path, b"", 2**23), read_toml_calibration, "bytes, and the limit"
    ),
    "wide.hdf5": LimitCase(
        lambda path: write_hdf5_poses(path, shape=(10, 10**9)), read_hdf5_poses, "bytes when unpacked"
    ),
    "outside.hdf5": LimitCase(
        lambda path: write_hdf5_poses(path, shape=(10, 72), external=[(path, 0, 2880)]),
        read_hdf5_poses,
        "stored inline",
    ),
    "mesh": LimitCase(lambda path: None, extract_oversized_surface, "span over 3 m"),
    # These two must read or build something of moderate size before they reach the limit.
    "faces.avatar": LimitCase(write_avatar_with_huge_expressions, Avatar.load, "bytes when unpacked", max_peak_mib=80),
    "chain.glb": LimitCase(
        lambda path: write_modified_glb(path, add_ancestor_chain, fps=6e-4),
        Motion.load,
        "frames times posed joints",
        max_peak_mib=80,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_oversized_input_is_rejected_with_bounded_memory(tmp_path, name):
    import splatkin.motion.gltf  # noqa: F401  (Imported lazily otherwise, which would count toward the peak.)

    case = CASES[name]
    case.write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(SplatkinError, match=case.expected_message):
            case.read(tmp_path / name)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < case.max_peak_mib * 2**20
    finally:
        tracemalloc.stop()
