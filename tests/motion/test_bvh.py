"""An independent reader recovers the joint positions from exported BVH files, and long files fit in memory."""

import tracemalloc

import numpy as np
import pybvh
import pytest
import torch

from splatkin import Motion, Pose, SplatkinError
from splatkin.body import JOINT_NAMES
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.limits import MAX_MOTION_FRAMES
from splatkin.motion import bvh as bvh_module
from splatkin.motion import retarget
from splatkin.motion.bvh import write_bvh
from splatkin.motion.rig_files import read_rig_motion
from splatkin_dev.rigs import build_rig, encode_bvh, to_mixamo_name
from splatkin_dev.samples import make_toy_avatar


def test_write_bvh_matches_pybvh_joint_positions(tmp_path):
    skeleton = make_toy_avatar().skeleton
    poses = Pose(1.5 * torch.randn(6, 55, 3), torch.randn(6, 3))
    poses.rotations[0, 0] = torch.tensor([0, 0, np.pi / 2])  # Gimbal lock.
    write_bvh(tmp_path / "a.bvh", skeleton, poses, 30000 / 1001)
    bvh = pybvh.read_bvh_file(tmp_path / "a.bvh")
    joints_cm = bvh.joint_positions()[:, [bvh.joint_index[name] for name in JOINT_NAMES]]
    assert np.abs(joints_cm / 100 - skeleton.posed_joints(poses).numpy()).max() < 1e-4
    assert abs(bvh.frame_time - 1001 / 30000) < 1e-6


def test_chunk_size_does_not_change_written_file_or_retargeted_poses(tmp_path, monkeypatch):
    poses = Motion.load("walk").poses[:20]
    poses.rotations[:, 0] = torch.arange(20.0)[:, None] * torch.tensor([0, 1, 0])  # Three turns, to be unwrapped.
    write_bvh(tmp_path / "whole.bvh", MEAN_SKELETON, poses, 30)
    monkeypatch.setattr(bvh_module, "_CHUNK_FRAME_COUNT", 3)
    monkeypatch.setattr(retarget, "_CHUNK_FRAME_COUNT", 3)
    write_bvh(tmp_path / "chunked.bvh", MEAN_SKELETON, poses, 30)
    assert (tmp_path / "chunked.bvh").read_text() == (tmp_path / "whole.bvh").read_text()
    actual = read_rig_motion(tmp_path / "chunked.bvh", None, None).poses
    assert (MEAN_SKELETON.posed_joints(actual) - MEAN_SKELETON.posed_joints(poses)).abs().max() < 1e-4


def test_long_bvh_is_read_with_bounded_memory_per_frame(tmp_path, monkeypatch):
    frame_count = 4000
    header, rows = encode_bvh(build_rig(Motion.load("walk").poses[:10], to_mixamo_name)).split("0.0333333\n")
    header = header.replace("Frames: 10", f"Frames: {frame_count}")
    (tmp_path / "a.bvh").write_text(f"{header}0.0333333\n{rows * (frame_count // 10)}")
    # Scale the fixed buffers down with the clip.
    monkeypatch.setattr(bvh_module, "_MAX_HIERARCHY_CHARACTERS", 2**16)
    monkeypatch.setattr(retarget, "_CHUNK_FRAME_COUNT", 200)
    tracemalloc.start()
    try:
        poses = read_rig_motion(tmp_path / "a.bvh", None, None).poses
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (poses.rotations[-10:] - poses.rotations[:10]).abs().max() < 1e-5
    assert peak_bytes / frame_count * MAX_MOTION_FRAMES < 2**30


def test_too_many_values_are_rejected_from_the_header(tmp_path):
    joint = "ROOT a\n{\nOFFSET 0 0 0\nCHANNELS 3 Xrotation Yrotation Zrotation\n}\n"
    (tmp_path / "a.bvh").write_text(f"HIERARCHY\n{joint * 200}MOTION\nFrames: 250000\nFrame Time: 0.1\n")
    with pytest.raises(SplatkinError, match="150,000,000 frames times channels"):
        Motion.load(tmp_path / "a.bvh")
