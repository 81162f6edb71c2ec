"""Bodies loaded from SMPL-family files match the `smplx` package, and their landmarks match the default body's."""

import re
from functools import cache

import numpy as np
import pytest
import smplx
import torch
from smplx.joint_names import JOINT_NAMES as ORACLE_JOINT_NAMES
from smplx.utils import Struct

from splatkin import SplatkinError
from splatkin.avatar.surface_sampling import sample_surface
from splatkin.body import JOINT, Pose, Region, landmarks, load_body
from splatkin.body.model import compute_area_vectors
from splatkin_dev.smpl_files import build_model_arrays, write_model

MODEL_TYPES = ("smplx", "smplh", "smpl")
SMPLX_PART_JOINT_COUNTS = {
    "global_orient": 1,
    "body_pose": 21,
    "jaw_pose": 1,
    "leye_pose": 1,
    "reye_pose": 1,
    "left_hand_pose": 15,
    "right_hand_pose": 15,
}


@pytest.fixture(scope="module")
def load_generated_body(tmp_path_factory):
    @cache
    def write_and_load(model_type, component_count=None, suffix=".pkl", protocol=2):
        path = tmp_path_factory.mktemp("model") / f"model{suffix}"
        body = load_body(write_model(path, model_type, component_count, protocol, posedirs=None))
        path.unlink()
        return body

    return write_and_load


def pose_in_file_frame(body, points, rest_positions, shape, rotations, oracle):
    """Return the skinned `points` and the joints in the `oracle`'s frame, where the pelvis keeps its rest position."""
    ground_offset = oracle.v_template[:, 1].min() * torch.tensor([0, 1, 0])
    skeleton = body.build_skeleton(shape)
    pose = Pose(rotations, skeleton.joints[:1] + ground_offset)
    skinned = points.apply_skinning(rest_positions, skeleton.compute_world_from_rest(pose))
    return skinned[0], skeleton.posed_joints(pose)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("component_count", "shape_count", "expression_count"), [(400, 32, 50), (20, 10, 10)])
def test_smplx_body_matches_reference(tmp_path, component_count, shape_count, expression_count):
    path = write_model(tmp_path / "SMPLX_NEUTRAL.npz", "smplx", component_count)
    body = load_body(path)
    oracle = smplx.SMPLX(
        str(path), num_betas=shape_count, num_expression_coeffs=expression_count, use_pca=False, flat_hand_mean=True
    ).requires_grad_(False)
    path.unlink()
    torch.manual_seed(0)
    shape = torch.randn(shape_count)
    expression = torch.randn(expression_count)
    rotations = 0.3 * torch.randn(1, 55, 3)
    parts = rotations.split(list(SMPLX_PART_JOINT_COUNTS.values()), 1)
    pose_arguments = dict(zip(SMPLX_PART_JOINT_COUNTS, parts, strict=True))
    expected = oracle(betas=shape[None], expression=expression[None], **pose_arguments)

    rest_positions = body.vertices.apply_shape(shape) + body.expression_basis @ expression
    vertices, joints = pose_in_file_frame(body, body.vertices, rest_positions, shape, rotations, oracle)
    assert_close(vertices, expected.vertices[0])
    assert_close(joints, expected.joints[0, :55])

    oracle_joints = oracle(betas=shape[None], **pose_arguments).joints[0]
    expected_points = dict(zip(ORACLE_JOINT_NAMES, oracle_joints, strict=False))
    points, _ = pose_in_file_frame(body, body.landmarks, body.landmarks.apply_shape(shape), shape, rotations, oracle)
    for name, point in zip(landmarks.BODY_NAMES, points, strict=False):
        assert_close(point, expected_points[f"{name}1" if name.endswith(("pinky", "index")) else name])
    expected_fingertips = torch.stack([expected_points[f"right_{finger}"] for finger in landmarks.HAND_FINGERS])
    assert_close(points[landmarks.RIGHT_HAND][4::4], expected_fingertips)
    face_points = dict(zip(landmarks.FACE_VERTICES, points[landmarks.FACE], strict=True))
    for index, name in {70: "right_eye_brow1", 263: "left_eye1", 2: "nose_middle", 17: "mouth_bottom"}.items():
        assert_close(face_points[index], expected_points[name])


@pytest.mark.parametrize(("model_type", "component_count"), [("smpl", None), ("smpl", 300), ("smplh", None)])
def test_smpl_body_matches_reference_and_ignores_missing_joints(load_generated_body, model_type, component_count):
    body = load_generated_body(model_type, component_count)
    shape_count = 32 if component_count else 10
    torch.manual_seed(0)
    shape = torch.randn(shape_count)
    rotations = 0.3 * torch.randn(1, 55, 3)
    options = {"data_struct": Struct(**build_model_arrays(model_type, component_count)), "num_betas": shape_count}
    pose_arguments = {"global_orient": rotations[:, 0], "body_pose": rotations[:, 1:22].flatten(1)}
    if model_type == "smpl":
        oracle = smplx.SMPL("", **options)
        pose_arguments["body_pose"] = torch.nn.functional.pad(pose_arguments["body_pose"], (0, 6))
    else:
        oracle = smplx.SMPLH("", use_pca=False, flat_hand_mean=True, **options)
        pose_arguments["left_hand_pose"] = rotations[:, 25:40].flatten(1)
        pose_arguments["right_hand_pose"] = rotations[:, 40:].flatten(1)
    expected = oracle.requires_grad_(False)(betas=shape[None], **pose_arguments)

    rest_positions = body.vertices.apply_shape(shape)
    vertices, joints = pose_in_file_frame(body, body.vertices, rest_positions, shape, rotations, oracle)
    assert_close(vertices, expected.vertices[0])
    assert_close(joints[:22], expected.joints[0, :22])
    assert body.expression_basis.shape == (6890, 3, 0)
    missing_joints = slice(JOINT["jaw"], 55 if model_type == "smpl" else 25)
    assert not body.landmarks.weights[:, missing_joints].any()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_joints_and_landmarks_match_source_body(load_generated_body, body, model_type):
    loaded_body = load_generated_body(model_type)
    assert loaded_body.vertices.template[:, 1].min() == 0
    torch.manual_seed(0)
    shape = torch.randn(10)
    padded_shape = torch.nn.functional.pad(shape, (0, 22))
    joint_errors = (loaded_body.build_skeleton(shape).joints - body.build_skeleton(padded_shape).joints).norm(dim=1)
    assert joint_errors.max() < 0.025
    errors = (loaded_body.landmarks.apply_shape(shape) - body.landmarks.apply_shape(padded_shape)).norm(dim=1)
    assert errors.max() < 0.04  # At the hips, which are joints in SMPL and COCO keypoints in the default body.
    assert errors.mean() < 0.01
    assert errors[landmarks.FACE].max() < 0.012
    assert_close(loaded_body.landmarks.weights.sum(1), torch.ones(landmarks.COUNT))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_regions_match_source_body_and_can_be_sampled(load_generated_body, body, model_type):
    def compute_region_areas(model):
        triangle_areas = compute_area_vectors(model.vertices.template, model.triangles).norm(dim=1)
        return model.regions.bincount(triangle_areas)[: Region.INSIDE]

    loaded_body = load_generated_body(model_type)
    torch.testing.assert_close(compute_region_areas(loaded_body), compute_region_areas(body), atol=0, rtol=0.2)
    inside_vertices = loaded_body.vertices.template[
        loaded_body.triangles[loaded_body.regions == Region.INSIDE].unique()
    ]
    assert bool(len(inside_vertices)) == (model_type == "smplx")
    assert (torch.cdist(inside_vertices, loaded_body.joint_template[23:25]).amin(1) < 0.02).all()
    assert sample_surface(loaded_body, loaded_body.get_mean_shape(), 500).spacings_m.isfinite().all()


def test_body_name_depends_on_content_but_not_format(load_generated_body, tmp_path):
    name = load_generated_body("smpl").name
    assert re.fullmatch("smpl-[0-9a-f]{8}", name)
    assert load_generated_body("smplx").name.startswith("smplx-")
    assert load_generated_body("smpl", suffix=".npz").name == load_generated_body("smpl", protocol=0).name == name
    assert load_generated_body("smplx", suffix=".npz").name == load_generated_body("smplx").name
    blend_shapes = build_model_arrays("smpl")["shapedirs"]
    assert load_body(write_model(tmp_path / "a.npz", "smpl", shapedirs=blend_shapes.astype(np.float32))).name == name
    assert load_body(write_model(tmp_path / "a.npz", "smpl", shapedirs=-blend_shapes)).name != name


def make_corruption(value):
    """Return a function that copies an array and sets one of its elements to `value`."""

    def set_element(array):
        array = array.copy()
        array.flat[5] = value
        return array

    return set_element


@pytest.mark.parametrize(
    ("key", "corrupt", "message"),
    [
        ("weights", lambda _: None, "no entry 'weights'"),
        ("v_template", make_corruption(np.nan), "v_template holds something other than finite"),
        ("v_template", lambda array: array.astype(str), "v_template holds something other than finite"),
        ("v_template", lambda array: array[:, [0, 2, 1]], "y up"),
        ("v_template", lambda array: array[1:], "weights has shape"),
        ("shapedirs", make_corruption(1e300), "shapedirs holds something other than finite"),
        ("shapedirs", lambda array: array[:, :, :0], "empty"),
        ("shapedirs", lambda array: array[:, :, 0], "shapedirs has shape"),
        ("J_regressor", np.transpose, "J_regressor has shape"),
        ("weights", make_corruption(3), "weights do not add up"),
        ("f", make_corruption(10475), "indices below 10475"),
        ("kintree_table", make_corruption(9), "kintree_table"),
        ("lmk_faces_idx", make_corruption(-1), "lmk_faces_idx"),
    ],
)
def test_load_body_names_invalid_entry(tmp_path, key, corrupt, message):
    path = write_model(tmp_path / "model.npz", posedirs=None, **{key: corrupt(build_model_arrays()[key])})
    with pytest.raises(SplatkinError, match=f"{message}.*Check that"):
        load_body(path)
    path.unlink()


@pytest.mark.parametrize(("shape", "message"), [((778, 16), "MANO"), ((5023, 5), "FLAME"), ((9, 4), "9 vertices")])
def test_load_body_names_unsupported_model(tmp_path, shape, message):
    np.savez(tmp_path / "model.npz", v_template=np.zeros((shape[0], 3)), weights=np.zeros(shape))
    with pytest.raises(SplatkinError, match=f"{message}.*Give an SMPL-X"):
        load_body(tmp_path / "model.npz")


def test_load_body_distinguishes_star_from_smpl(tmp_path):
    with pytest.raises(SplatkinError, match="holds STAR"):
        load_body(write_model(tmp_path / "model.npz", "smpl", posedirs=np.zeros((6890, 3, 93), np.float16)))


@pytest.mark.parametrize("name", ["model.npz", "model.pkl"])
def test_load_body_rejects_missing_truncated_and_unrelated_files(tmp_path, name):
    with pytest.raises(SplatkinError, match="does not exist"):
        load_body(tmp_path / name)
    content = write_model(tmp_path / name, "smpl", posedirs=None).read_bytes()
    for data in (b"", content[:100], content[: len(content) // 2], content[:-1], b"\x89PNG\r\n", b"cos\ngetcwd\n)R."):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(SplatkinError, match=r"Cannot read .* as an SMPL-X or SMPL model"):
            load_body(tmp_path / name)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"PK\1\2-\3-", b"PK\1\2-\3\xff"), (b"(9999,), }", b"(9999,),  "), (b",), }" + b" " * 12, b"9" * 12 + b",), }")],
)
def test_load_body_rejects_corrupt_archive_headers(tmp_path, old, new):
    path = tmp_path / "model.npz"
    np.savez(path, v_template=np.zeros(9999))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(SplatkinError, match="Cannot read"):
        load_body(path)
