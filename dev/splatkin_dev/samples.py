"""Small generated inputs for tests and benchmarks."""

import io
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch
from torch.nn.functional import normalize

from splatkin import Avatar, Camera, Motion, Pose
from splatkin.avatar.correctives import TIME_CODE_SIZE, Correctives, Nodes
from splatkin.avatar.interpolation import Interpolation
from splatkin.body import PARENTS, Skeleton
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.splat import Shading, SkinWeights, Splats

SAMPLE_VIDEO = Path(__file__).parents[2] / "examples" / "turn.mp4"
SAMPLE_FOCAL_PX = 1250
_JOINT_COUNT = len(PARENTS)
_BODY_JOINT_COUNT = 22  # Without the face and the fingers.
_MOTION_FPS = 12.5


def write_video(path, frames, fps=25, codec="libx264", pix_fmt="yuv420p", rotation=0):
    """Encode the RGB uint8 `frames` to `path`, with a display `rotation` in degrees, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pix_fmt
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return path


def make_front_camera(size_px=96, distance_m=3.0):
    """Return a square camera that frames a person who stands at the origin and faces +z."""
    camera_from_world = torch.tensor([[1, 0, 0, 0], [0, -1, 0, 0.9], [0, 0, -1, distance_m], [0, 0, 0, 1]])
    intrinsic = Camera.from_focal_length(0.48 * size_px * distance_m, size_px, size_px).intrinsic
    return Camera(intrinsic, camera_from_world, size_px, size_px)


def make_toy_avatar(frame_count=3, count=400, seed=0):
    """Return `count` random splats on a random skeleton, for testing files and rendering without a body model.

    This seeds PyTorch's global generator with `seed`.
    """
    torch.manual_seed(seed)
    joints = torch.randn(_JOINT_COUNT, 3) * torch.tensor([0.2, 0.3, 0.05]) + torch.tensor([0, 0.9, 0])
    skeleton = Skeleton(joints, PARENTS)
    means = joints[torch.randint(_JOINT_COUNT, (count,))] + 0.04 * torch.randn(count, 3)
    scales = 0.01 + 0.03 * torch.rand(count, 3)
    splats = Splats(means, torch.randn(count, 4), scales, 0.5 + 0.5 * torch.rand(count), torch.rand(count, 3))
    skin = SkinWeights.from_dense(_compute_proximity_weights(means, joints))
    poses = Pose(0.05 * torch.randn(frame_count, _JOINT_COUNT, 3), joints[0] + 0.05 * torch.randn(frame_count, 3))
    motion = Motion(poses, _MOTION_FPS, torch.ones(frame_count, dtype=torch.bool), "toy", skeleton, make_front_camera())
    return Avatar(splats, skin, skeleton, "toy", torch.zeros(2), motion)


def make_full_toy_avatar(node_count=150):
    """Return a toy avatar with shading, correctives, and expressions that its motion uses."""
    avatar = make_toy_avatar()
    means = avatar.splats.means
    nodes = Nodes(
        positions=means[:node_count],
        normals=normalize(torch.randn(node_count, 3), dim=1),
        skin=SkinWeights(avatar.skin.joints[:node_count], avatar.skin.weights[:node_count]),
        disk_area_m2=torch.tensor(0.01),
    )
    correctives = Correctives(
        nodes=nodes,
        to_splats=Interpolation.from_nearest_nodes(nodes.positions, means),
        driver_joints=torch.randint(1, _JOINT_COUNT, (node_count, 2)),
        rotation_statistics=torch.tensor([-0.2, 0, 0.2, 0.1])[:, None, None].repeat(1, _JOINT_COUNT, 3),
        pose_basis=0.02 * torch.randn(node_count, 4, 6),
        time_basis=0.1 * torch.randn(node_count, TIME_CODE_SIZE),
        mean_occlusion=0.2 * torch.rand(node_count),
        occlusion_strength=torch.tensor(0.5),
    )
    expression_basis = 0.02 * torch.randn(90, 3, 11) * (torch.rand(90, 1, 11) < 0.3)
    motion = replace(avatar.motion, poses=replace(avatar.motion.poses, expression=torch.rand(3, 11)))
    shading = make_random_shading(len(means), 3)
    return replace(avatar, motion=motion, shading=shading, correctives=correctives, expression_basis=expression_basis)


def make_capsule_avatar(count=6000):
    """Return a humanoid of `count` smoothly colored splats, on capsules with a radius of 5 cm around the bones.

    This seeds PyTorch's global generator with 0.
    """
    torch.manual_seed(0)
    joints = MEAN_SKELETON.joints
    child_joints = torch.randint(1, _BODY_JOINT_COUNT, (count,))
    parent_joints = torch.tensor(PARENTS)[child_joints]
    normals = normalize(torch.randn(count, 3), dim=1)
    bone_points = joints[parent_joints].lerp(joints[child_joints], torch.rand(count, 1))
    means = bone_points + 0.05 * normals
    scales = 0.004 + 0.008 * torch.rand(count, 3)
    colors = 0.5 + 0.3 * (9 * means).sin()
    dense_weights = torch.eye(_JOINT_COUNT)[parent_joints] + 0.2 * _compute_proximity_weights(means, joints)
    skin = SkinWeights.from_dense(dense_weights)
    poses = Pose(0.3 * torch.randn(3, _JOINT_COUNT, 3), joints[0] + 0.05 * torch.randn(3, 3))
    motion = Motion(poses, _MOTION_FPS, torch.ones(3, dtype=torch.bool), "doll", MEAN_SKELETON, make_front_camera())
    sh_coefficients = 0.1 * torch.randn(3, 1, 3).repeat(1, count, 1)
    shading = Shading(normals, sh_coefficients, 0.1 * torch.randn(8, 3), torch.ones(count))
    splats = Splats(means, torch.randn(count, 4), scales, torch.full((count,), 0.9), colors)
    return Avatar(splats, skin, MEAN_SKELETON, "doll", torch.zeros(2), motion, shading=shading)


def make_random_shading(splat_count, sh_term_count):
    return Shading(
        normals=torch.randn(splat_count, 3),
        sh_coefficients=0.3 * torch.randn(sh_term_count, splat_count, 3),
        light=0.2 * torch.randn(8, 3),
        gains=0.5 + torch.rand(splat_count),
    )


def compute_psnr(actual, expected):
    """Return the PSNR in dB of two tensors with values from 0 to 1, independently of `splatkin.metrics`."""
    return float(-10 * (actual - expected).square().mean().log10())


def serialize_legacy_torch(content):
    """Return the bytes of `content` in the non-zip format that `torch.save` wrote before PyTorch 1.6."""
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def _compute_proximity_weights(points, joints):
    return (-30 * torch.cdist(points, joints)).softmax(1)
