"""SMPL parameters load from other programs' containers and layouts, and the rest is rejected with advice."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import Motion, SplatkinError
from splatkin.pipeline.motions import open_motion

pytestmark = pytest.mark.filterwarnings("ignore:.*states no frame rate")

FRAME_COUNT = 12
TRAVEL_M = 1.5
ROTATIONS = np.random.default_rng(0).normal(0, 0.05, (FRAME_COUNT, 24, 3))
ROTATIONS[:, 0] = 0
MATRICES = Rotation.from_rotvec(ROTATIONS.reshape(-1, 3)).as_matrix().reshape(FRAME_COUNT, 24, 3, 3)
POSES = ROTATIONS.reshape(FRAME_COUNT, 72)
TRANSLATIONS = np.outer(np.linspace(0, TRAVEL_M, FRAME_COUNT), [0, 0, 1]) + np.array([0, 1.2, 0])
CAMERA_POSES = POSES + np.pi * np.eye(72)[0]
CAMERA_TRANSLATIONS = np.tile([0, 0.3, 4], (FRAME_COUNT, 1))


def make_gvhmr_parameters(poses, translations):
    arrays = {"global_orient": poses[:, :3], "body_pose": poses[:, 3:66], "transl": translations}
    return {key: torch.tensor(array).float() for key, array in arrays.items()}


LAYOUTS = {
    "aist.pkl": {"smpl_poses": POSES, "smpl_trans": 93 * TRANSLATIONS, "smpl_scaling": np.array([93.0])},
    "lists.pkl": {"poses": POSES.tolist(), "trans": TRANSLATIONS.tolist(), "fps": 30, "pose_hand": None},
    "dictionary.npy": {"poses": POSES, "trans": TRANSLATIONS},
    "wham.npz": {"pose": CAMERA_POSES, "trans": CAMERA_TRANSLATIONS, "pose_world": POSES, "trans_world": TRANSLATIONS},
    "slahmr.npz": {"root_orient": POSES[None, :, :3], "pose_body": POSES[None, :, 3:66], "trans": TRANSLATIONS[None]},
    "batches.npz": {"poses": POSES[:, None], "trans": TRANSLATIONS[:, None]},
    "matrices.npz": {"global_orient": MATRICES[:, :1], "body_pose": MATRICES[:, 1:], "transl": TRANSLATIONS},
    "root-matrix.npz": {"global_orient": MATRICES[:, 0], "body_pose": MATRICES[:, 1:22], "transl": TRANSLATIONS},
    "flat-matrices.npz": {"poses": MATRICES.reshape(FRAME_COUNT, -1), "trans": TRANSLATIONS},
    "person-matrices.npz": {"poses": MATRICES[None], "trans": TRANSLATIONS[None]},
    "hmr4d_results.pt": {
        "smpl_params_global": make_gvhmr_parameters(POSES, TRANSLATIONS),
        "smpl_params_incam": make_gvhmr_parameters(CAMERA_POSES, CAMERA_TRANSLATIONS),
        "net_outputs": {"model_output": {"pred_x": torch.zeros(1, FRAME_COUNT, 151)}},
    },
}


def write_entries(path, entries):
    writers = {
        ".npz": lambda: np.savez(path, **entries),
        ".npy": lambda: np.save(path, entries),
        ".pkl": lambda: path.write_bytes(pickle.dumps(entries)),
        ".pt": lambda: torch.save(entries, path),
    }
    writers[path.suffix]()
    return path


def assert_is_expected_motion(motion):
    np.testing.assert_allclose(motion.poses.rotations[:, :22], ROTATIONS[:, :22], atol=1e-5)
    np.testing.assert_allclose(motion.poses.pelvis - motion.poses.pelvis[0], TRANSLATIONS - TRANSLATIONS[0], atol=1e-5)


@pytest.mark.parametrize("name", LAYOUTS)
def test_open_motion_reads_layout(tmp_path, name):
    assert_is_expected_motion(open_motion(write_entries(tmp_path / name, LAYOUTS[name])).content)


def test_aist_layout_plays_at_60_fps(tmp_path):
    assert Motion.load(write_entries(tmp_path / "aist.pkl", LAYOUTS["aist.pkl"])).fps == 60


@pytest.mark.parametrize("name", ["wham.npz", "hmr4d_results.pt"])
def test_unaligned_motion_is_in_camera_frame(tmp_path, name):
    source = open_motion(write_entries(tmp_path / name, LAYOUTS[name]))
    np.testing.assert_allclose(source.unaligned_motion.poses.pelvis[:, 2], 4, atol=0.05)


def test_load_requires_person_number_when_file_has_several(tmp_path):
    entries = {key: np.concatenate([0 * array, array]) for key, array in LAYOUTS["slahmr.npz"].items()}
    path = write_entries(tmp_path / "two.npz", entries)
    assert_is_expected_motion(Motion.load(f"{path}#2"))
    for name in (path, f"{path}#3"):
        with pytest.raises(SplatkinError, match=r"from 1 to 2, as in .*two\.npz#1"):
            Motion.load(name)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [
        ("a.npy", np.zeros((30, 22, 3)), r"shape \(30, 22, 3\), probably 3D joint positions.*\.bvh"),
        ("a.npy", np.zeros((30, 263)), "HumanML3D features"),
        ("a.npz", {"joints": np.zeros((30, 22, 3))}, "no entry with joint rotations"),
        ("a.npz", {"global_orient": POSES[:, :3], "body_pose": np.ones((FRAME_COUNT, 21, 6))}, "21 or 23 rotation"),
        ("a.npz", {"poses": 2 * MATRICES}, "not rotations"),
        ("a.pkl", {"poses": "text"}, "real numbers"),
        ("a.pkl", {"module": "joblib.numpy_pickle"}, "joblib's format"),
        ("a.pt", [torch.zeros(3)], "must contain a dictionary"),
        ("a.pt", {"poses": torch.zeros(1, 72).expand(250_001, 72)}, "250,001 frames"),
    ],
)
def test_open_motion_rejects_unusable_content(tmp_path, name, entries, message):
    with pytest.raises(SplatkinError, match=message):
        open_motion(write_entries(tmp_path / name, entries))


@pytest.mark.parametrize("name", ["a.pkl", "a.npy", "a.pt"])
def test_load_runs_no_code_from_file(tmp_path, name):
    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    with pytest.raises(SplatkinError):
        Motion.load(write_entries(tmp_path / name, {"poses": MarkerWriter()}))
    assert not (tmp_path / "marker").exists()


def test_joint_map_is_an_input_file_and_warns_where_unused(tmp_path):
    with pytest.warns(UserWarning, match="--joint-map applies only to"):
        assert tmp_path / "map.json" in open_motion("walk", joint_map=tmp_path / "map.json").files
