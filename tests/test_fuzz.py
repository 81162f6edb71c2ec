"""A corrupt file either raises SplatkinError, or loads as something usable whose values are all finite.

SPLATKIN_FUZZ=20 runs twenty times as many trials.
"""

import io
import json
import os
import pickle
import random
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import cv2
import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
import torch

from splatkin import Avatar, Camera, Motion, SplatkinError
from splatkin.avatar import Retarget
from splatkin.avatar.file import encode_avatar
from splatkin.body import PARENTS, load_body
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.capture import open_capture
from splatkin.capture.datasets.threedpw import read_person_sequences
from splatkin.export.bake import bake_splats
from splatkin.export.page import Clip, build_page
from splatkin.inset import load_generator
from splatkin.io.pickles import read_pickle
from splatkin.io.read import wrap_read_errors
from splatkin.metrics.lpips import BACKBONES, Weights
from splatkin.render.sequence import make_standing_motion
from splatkin_dev.rigs import build_rig, encode_bvh, encode_glb, to_mixamo_name
from splatkin_dev.samples import make_front_camera, make_full_toy_avatar, serialize_legacy_torch, write_video
from splatkin_dev.smpl_files import build_model_arrays, encode_python2_pickle, make_chumpy_array

# NumPy's warnings are errors here, because a user would see them before the error message.
pytestmark = pytest.mark.filterwarnings("ignore", "error::RuntimeWarning")

TRIAL_MULTIPLIER = int(os.environ.get("SPLATKIN_FUZZ", 1))
TOKENS = b'0 7 -1 99 0.5 1e-30 1e30 1e39 1e999 99999999999999999999 nan inf null true { } [] [[1]] "a" \xff'.split()
VALUES = (0, -1, 1e-30, 3, 200, 6e4, -6e4, 9e5, 1e30, np.inf, np.nan)
DTYPES = ("?", "i1", "u1", "i8", "u8", "f2", "f8", "c8", ">f4", "U3")
AVATAR = replace(make_full_toy_avatar(), retarget=Retarget("smpl", torch.rand(55, 3), torch.rand(2, 3)))
INTRINSICS = np.array([[20.0, 0, 8], [0, 20, 8], [0, 0, 1]])
PNG_BYTES = cv2.imencode(".png", np.ones((16, 16), np.uint8))[1].tobytes()
IMAGE_DIRECTORIES = (
    "toml/images/a",
    "yaml/images/a",
    "zju/a",
    "neuman/images",
    "neuman/segmentations",
    "gala/0",
    "gala/bg",
    "maps/images",
    "3dpw/imageFiles/a",
)


@dataclass(frozen=True)
class FuzzCase:
    load: Callable
    """Loads and uses the file at a path, and returns the arrays that must be finite."""
    content: object
    """The bytes of a valid file, or a tree of arrays if there is an `encode`."""
    encode: Callable | None = None
    trial_count: int = 18

    def to_bytes(self):
        return self.content if self.encode is None else self.encode(self.content)


def corrupt_bytes(data, rng):
    """Return `data` with one token replaced, or else truncated, overwritten, cut or repeated at one offset."""
    offset = rng.randrange(rng.choice([len(data), min(len(data), 2500)]))  # Biased toward the header.
    if rng.random() < 0.6:
        start, end = rng.choice([match.span() for match in re.finditer(rb"[\w.-]+|[{}]", data[:20_000])])
        token = rng.choice(TOKENS).ljust(end - start)
        if data.startswith(b"glTF") and start > 20:  # Keep the lengths in the GLB header valid.
            growth = len(token) - (end - start)
            file_length, json_length = struct.unpack_from("<II", data, 8)
            data = data[:8] + struct.pack("<II", file_length + growth, json_length + growth) + data[16:]
        return data[:start] + token + data[end:]
    tails = [b"", rng.randbytes(1) + data[offset + 1 :], data[offset + 9 :], data[offset // 2 :]]
    return data[:offset] + rng.choice(tails)


@np.errstate(all="ignore")
def corrupt_tree(tree, rng):
    """Return nested dictionaries and lists with one entry removed, or changed in its type, shape or value."""
    if isinstance(tree, dict):
        key = rng.choice(list(tree))
        other_entries = {name: value for name, value in tree.items() if name != key}
        return other_entries if rng.random() < 0.08 else other_entries | {key: corrupt_tree(tree[key], rng)}
    if isinstance(tree, list):
        return [corrupt_tree(tree[0], rng), *tree[1:]]
    array = np.array(tree)
    value = np.array(rng.choice(VALUES))
    element_mask = np.arange(array.size).reshape(array.shape) == rng.randrange(array.size)
    if array.dtype.kind == "U":
        return rng.choice(["", "/", "../a", value])
    new_values = [
        np.where(mask, value.astype(dtype), array) for mask in (element_mask, True) for dtype in (array.dtype, "f8")
    ]
    rows = np.atleast_1d(array)
    new_shapes = [
        rows[:0],
        rows[1:],
        rows[..., :0],
        rows[..., 1:],
        rows.flat[0],
        array[None],
        array.T,
        np.r_[rows, rows],
    ]
    new_dtypes = [array.astype(rng.choice(DTYPES))]
    candidates = rng.choice([new_values, new_values, new_shapes, new_dtypes])
    return np.array(rng.choice(candidates), order="C")


def encode_npz(arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def encode_npy(tree):
    stream = io.BytesIO()
    np.save(stream, tree)
    return stream.getvalue()


def encode_hdf5(arrays):
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        file.update({key: array.astype("S") if array.dtype.kind == "U" else array for key, array in arrays.items()})
    return stream.getvalue()


def filter_native_arrays(arrays):
    """Drop the string and byte-swapped arrays, which tensor formats cannot store."""
    return {key: array for key, array in arrays.items() if array.dtype.kind != "U" and array.dtype.isnative}


def to_tensors(arrays):
    return {key: torch.tensor(array) for key, array in filter_native_arrays(arrays).items()}


def encode_safetensors(arrays, **metadata):
    header = {key: json.dumps(value) for key, value in metadata.items()}
    return safetensors.numpy.save(filter_native_arrays(arrays), header)


def encode_torch_archive(arrays):
    stream = io.BytesIO()
    torch.save(to_tensors(arrays), stream)
    return stream.getvalue()


def encode_legacy_torch(arrays):
    return serialize_legacy_torch(to_tensors(arrays))


def encode_nvidia_pickle(arrays):
    return pickle.dumps({"G_ema": {"_parameters": to_tensors(arrays), "_buffers": {}, "_modules": {}}})


def render_last_frame(avatar, motion):
    clip = avatar.staged(motion)
    posed = avatar.pose(clip[len(clip) - 1], 0.5)
    return [posed.means, posed.render(motion.camera or make_front_camera(16)).color, clip.poses.pelvis]


def load_and_export_avatar(path):
    avatar = Avatar.load(path)
    baked = bake_splats(avatar.pose(avatar.motion[0]), view_dependent=False, file_from_world=torch.eye(3))
    build_page([avatar], "", [Clip("", [make_standing_motion(avatar)], [False])], "")
    return [*render_last_frame(avatar, replace(avatar.motion, camera=None)), *vars(baked.splats).values()]


def load_and_render_motion(path):
    motion = Motion.load(path)
    return render_last_frame(AVATAR, replace(motion, camera=motion.camera and motion.camera.resize_to_fit(16, 16)))


def load_and_render_camera(path):
    camera = Camera.load(path).resize_to_fit(16, 16)
    return [AVATAR.render(camera).color, camera.position_m, camera.unproject(torch.ones(2))]


def load_and_render_capture(path, depth):
    """Open the capture whose directory is `depth` levels above the file `path`."""
    arrays = []
    for stream in open_capture(path.parents[depth - 1]).streams:
        arrays += [frame.image for frame in stream.read([0])]
        arrays.append(stream.camera.pixel_from_world)
        if stream.motion:
            arrays.append(AVATAR.render(stream.camera, stream.motion[0]).color)
    return arrays


def load_geometry_maps(path):
    maps = open_capture(path.parents[1]).primary.maps.read(0, np.pad(np.full((8, 8), 255, np.uint8), 4))
    return [np.nan_to_num(maps, posinf=np.inf, neginf=np.inf)]  # NaN is allowed: it marks a pixel with no value.


def load_3dpw_joints(path):
    return [sequence.joints_camera[sequence.valid] for sequence in read_person_sequences(path.parents[2])]


def load_pickle(path):
    with wrap_read_errors(path, "arrays"):
        read_pickle(path, "a", "b", "c")
    return []


def load_and_run_generator(path):
    generator = load_generator(path)
    return [generator(generator.sample(0).expand(generator.layers, -1))]


def load_lpips_weights(path):
    return Weights.load(path).linear


def load_body_arrays(path):
    body = load_body(path)
    skeleton = body.build_skeleton(body.get_mean_shape())
    return [*vars(body.vertices).values(), *vars(body.landmarks).values(), skeleton.joints]


def make_standalone_cases():
    """Return the cases for files that are read by themselves, by file name."""
    poses = Motion.load("walk").poses[:3]
    rig = build_rig(poses, to_mixamo_name)
    rotations = poses.rotations.numpy()
    translations = poses.pelvis.numpy()
    native_arrays = AVATAR.motion.to_arrays() | {"body": np.array("toy")}
    amass_arrays = {"poses": rotations.reshape(3, -1), "trans": translations, "mocap_framerate": 30}
    per_part_arrays = {
        "global_orient": rotations[:, 0],
        "body_pose": rotations[:, 1:22],
        "pose_hand": rotations[:, 25:],
        "transl": translations,
        "fps": 30,
        "smpl_scaling": 1,
    }
    snapshot_arrays = {"thetas": rotations[:, :24].reshape(3, -1), "transl": translations}
    matrix = scipy.sparse.coo_matrix(INTRINSICS)
    sparse_matrices = {"a": matrix.asformat("csc"), "b": matrix.asformat("coo")}
    python2_objects = sparse_matrices | {"c": make_chumpy_array(INTRINSICS)}
    avatar_header = {"version": 2, "body": "toy", "motion_body": "toy", "retarget_source": "smpl"}
    encode_avatar_file = partial(encode_safetensors, splatkin_avatar=avatar_header)
    return {
        "a.avatar": FuzzCase(load_and_export_avatar, encode_avatar(AVATAR), encode_avatar_file, trial_count=120),
        "own.npz": FuzzCase(load_and_render_motion, native_arrays, encode_npz),
        "amass.npz": FuzzCase(load_and_render_motion, amass_arrays, encode_npz),
        "parts.npz": FuzzCase(load_and_render_motion, per_part_arrays, encode_npz),
        "snapshot.npz": FuzzCase(load_and_render_motion, snapshot_arrays, encode_npz),
        "a.bvh": FuzzCase(load_and_render_motion, encode_bvh(rig).encode()),
        "a.glb": FuzzCase(load_and_render_motion, encode_glb(rig), trial_count=12),
        "camera.npz": FuzzCase(load_and_render_camera, make_front_camera(16).to_arrays(), encode_npz),
        "0.pkl": FuzzCase(load_pickle, encode_python2_pickle(python2_objects, 0), trial_count=300),
        "2.pkl": FuzzCase(load_pickle, encode_python2_pickle(python2_objects, 2), trial_count=300),
        "5.pkl": FuzzCase(load_pickle, pickle.dumps(sparse_matrices | {"c": np.float32(2)}, 5), trial_count=300),
    }


def make_network_cases():
    """Return the cases for generator checkpoints and LPIPS weights, by file name."""
    generator_shapes = {
        "mapping.fc0.weight": (2, 2),
        "mapping.fc0.bias": (2,),
        "mapping.w_avg": (2,),
        "synthesis.b4.const": (2, 4, 4),
        "synthesis.b4.conv1.weight": (2, 2, 3, 3),
        "synthesis.b4.conv1.bias": (2,),
        "synthesis.b4.conv1.noise_strength": (),
        "synthesis.b4.torgb.weight": (3, 2, 1, 1),
        "synthesis.b4.torgb.bias": (3,),
        "synthesis.b4.conv1.affine.weight": (2, 2),
        "synthesis.b4.conv1.affine.bias": (2,),
        "synthesis.b4.torgb.affine.weight": (2, 2),
        "synthesis.b4.torgb.affine.bias": (2,),
    }
    generator_weights = {name: np.ones(shape, np.float32) for name, shape in generator_shapes.items()}
    backbone = BACKBONES["squeeze"]
    linear_shapes = {f"linear.{index}": (channel_count,) for index, channel_count in enumerate(backbone.tap_channels)}
    lpips_shapes = backbone.get_parameter_shapes() | linear_shapes
    lpips_weights = {name: np.ones(shape, np.float32) for name, shape in lpips_shapes.items()}
    encode_lpips_file = partial(encode_safetensors, splatkin_lpips={"version": 1, "net": "squeeze", "origin": "tuned"})
    return {
        "generator.safetensors": FuzzCase(load_and_run_generator, generator_weights, encode_safetensors),
        "generator.pt": FuzzCase(load_and_run_generator, generator_weights, encode_torch_archive),
        "generator.pth": FuzzCase(load_and_run_generator, generator_weights, encode_legacy_torch),
        "generator.pkl": FuzzCase(load_and_run_generator, generator_weights, encode_nvidia_pickle),
        "lpips.safetensors": FuzzCase(load_lpips_weights, lpips_weights, encode_lpips_file, trial_count=12),
    }


def encode_opencv_matrices(**matrices):
    text = "".join(f"{name}_a: !!opencv-matrix\n  dt: d\n  data: {values}\n" for name, values in matrices.items())
    return text.encode()


def encode_gala_t_pose():
    has_parent = torch.tensor(PARENTS) >= 0
    offsets = MEAN_SKELETON.joints - MEAN_SKELETON.joints[list(PARENTS)] * has_parent[:, None]
    return "".join(f"{-x:.3f},{y:.3f},{z:.3f}\n0,0,0\n1,1,1\n" for x, y, z in offsets[:22].tolist()).encode()


def make_capture_cases():
    """Return the cases for files of a capture, by relative path. The first component is the capture's directory."""
    zero_poses = np.zeros((1, 72))
    translation = np.array([[0, 0, 3.0]])
    toml_text = (
        f"[a]\nsize = [16, 16]\nmatrix = {INTRINSICS.tolist()}\ndistortions = [0.1, 0, 0, 0]\n"
        "rotation = [0, 0, 0]\ntranslation = [0, 0, 3]\n"
    )
    snapshot_camera = {
        "camera_f": INTRINSICS.diagonal()[:2],
        "camera_c": INTRINSICS[:2, 2],
        "camera_k": np.zeros(5),
        "camera_rt": np.zeros(3),
        "camera_t": translation,
    }
    zju_cameras = {"K": [INTRINSICS], "D": [np.zeros(5)], "R": [np.eye(3)], "T": [1000 * translation]}
    neuman_poses = {
        "global_orient": translation,
        "body_pose": zero_poses[:, 3:],
        "transl": translation,
        "scale": np.ones(1),
    }
    # Each file's content, and its encoder if the content is not bytes.
    files = {
        "toml/a.toml": [toml_text.encode()],
        "yaml/intri.yml": [encode_opencv_matrices(K=INTRINSICS.flatten().tolist(), dist=[0.1, 0, 0, 0])],
        "yaml/extri.yml": [encode_opencv_matrices(R=[0, 0, 0], T=[0, 0, 3])],
        "raw/camera.pkl": [snapshot_camera, pickle.dumps],
        "raw/masks.hdf5": [{"masks": np.ones((1, 16, 16), np.int8)}, encode_hdf5],
        "raw/reconstructed_poses.hdf5": [{"pose": zero_poses, "trans": translation}, encode_hdf5],
        "zju/annots.npy": [{"cams": zju_cameras, "ims": [{"ims": ["a/0.png"]}]}, encode_npy],
        "zju/params/0.npy": [{"poses": zero_poses, "Rh": translation, "Th": translation}, encode_npy],
        "neuman/sparse/cameras.txt": [b"1 SIMPLE_RADIAL 16 16 20 8 8 0.1\n"],
        "neuman/sparse/images.txt": [b"1 1 0 0 0 0 0 3 1 0.png\n\n"],
        "neuman/4d_humans/smpl_optimized_aligned_scale.npz": [neuman_poses, encode_npz],
        "gala/camera/0.txt": [b"40,16,16\n0,1,-4\n0,0,0,1\n1,1,1\n"],
        "gala/pose/0.txt": [encode_gala_t_pose()],
        "gala/model/tpose.txt": [encode_gala_t_pose()],
        "gala/model/jointParent.txt": ["\n".join(map(str, PARENTS[:22])).encode()],
    }
    cases = {
        name: FuzzCase(partial(load_and_render_capture, depth=name.count("/")), *arguments)
        for name, arguments in files.items()
    }

    x, y = np.meshgrid(np.linspace(-1, 1, 16), np.linspace(-1, 1, 16))
    normals = np.dstack([x, y, -np.ones_like(x) / 2])
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    threedpw_sequence = {
        "jointPositions": [zero_poses],
        "campose_valid": [np.ones(1)],
        "cam_poses": np.eye(4)[None],
        "cam_intrinsics": INTRINSICS,
    }
    return cases | {
        "maps/normals/0.npy": FuzzCase(load_geometry_maps, normals, encode_npy),
        "maps/depths/0.npy": FuzzCase(load_geometry_maps, 3 + x, encode_npy),
        "3dpw/sequenceFiles/test/a.pkl": FuzzCase(load_3dpw_joints, threedpw_sequence, pickle.dumps),
    }


CASES = make_standalone_cases() | make_network_cases() | make_capture_cases()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # Overwriting an existing file would wait for the disk.
    path.write_bytes(data)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with a valid file for every case, and the images and video that the captures need."""
    directory = tmp_path_factory.mktemp("fuzz")
    for name in IMAGE_DIRECTORIES:
        write_file(directory / name / "0.png", PNG_BYTES)
    for name, case in CASES.items():
        write_file(directory / name, case.to_bytes())
    write_video(directory / "raw/a.mp4", [np.zeros((16, 16, 3), np.uint8)] * 2)
    return directory


def run_trials(path, case):
    """Corrupt the valid file at `path` once per trial. At least one trial must be rejected."""
    case.load(path)
    valid_data = path.read_bytes()
    rejected_count = 0
    for trial in range(TRIAL_MULTIPLIER * case.trial_count):
        rng = random.Random(f"{path.name} {trial}")
        if case.encode and trial % 3:
            write_file(path, case.encode(corrupt_tree(case.content, rng)))
        else:
            write_file(path, corrupt_bytes(valid_data, rng))
        try:
            assert all(np.isfinite(np.asarray(array)).all() for array in case.load(path)), f"trial {trial}"
        except SplatkinError:
            rejected_count += 1
        finally:
            write_file(path, valid_data)
    assert rejected_count


@pytest.mark.parametrize("name", CASES)
def test_corrupt_file_is_rejected_or_gives_finite_values(input_directory, name):
    run_trials(input_directory / name, CASES[name])


def test_corrupt_body_model_is_rejected_or_gives_finite_values(tmp_path):
    arrays = {key: array for key, array in build_model_arrays("smpl").items() if key != "posedirs"}
    case = FuzzCase(load_body_arrays, arrays, encode_npz, trial_count=12)
    write_file(tmp_path / "a.npz", case.to_bytes())
    run_trials(tmp_path / "a.npz", case)
