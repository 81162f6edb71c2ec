"""The default `BodyRegressor`: an MLP over one frame's detected keypoints. recipes/regressor.py trains it."""

from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import gelu

from splatkin.arrays import Array
from splatkin.body import SkinnedPoints, landmarks
from splatkin.camera import Camera
from splatkin.perception import Detection
from splatkin.track.adapt import ReplayBuffer
from splatkin.track.estimate import Estimate, VirtualCamera, decode_outputs
from splatkin.track.losses.priors import PoseMixture
from splatkin.track.sparse_body import BODY_JOINT_COUNT, SparseBodyModel

WEIGHTS_PATH = Path(__file__).with_suffix(".safetensors")
SHAPE_COUNT = 10
_INPUT_SIZE = 6 * landmarks.BODY.stop + 1
_HIDDEN_SIZE = 384
_BLOCK_COUNT = 3

# The weights file holds the network's state dict under this prefix, and each of these keys for an attribute.
_NETWORK_PREFIX = "regressor/"
_TENSOR_KEYS = {
    "figure/joint_template": "body.joint_template",
    "figure/joint_shape_basis": "body.joint_shape_basis",
    "landmarks/template": "body.landmarks.template",
    "landmarks/shape_basis": "body.landmarks.shape_basis",
    "landmarks/weights": "body.landmarks.weights",
    "prior/means": "pose_prior.means",
    "prior/whiteners": "pose_prior.whiteners",
    "prior/costs": "pose_prior.costs",
    "source/inputs": "replay_buffer.inputs",
    "source/half_tangents": "replay_buffer.half_tangents",
    "labels/rotations": "replay_buffer.labels.rotations",
    "labels/shape": "replay_buffer.labels.shape",
    "labels/camera": "replay_buffer.labels.camera",
    "labels/feature": "replay_buffer.labels.feature",
}


class KeypointMLP(nn.Module):
    """A residual network without batch normalization, since it adapts on one frame at a time."""

    def __init__(self) -> None:
        super().__init__()
        # Neighboring keypoints are highly correlated, and the pose is in their small differences.
        self.mean = nn.Buffer(torch.zeros(_INPUT_SIZE))
        self.whitener = nn.Buffer(torch.eye(_INPUT_SIZE))
        self.first = nn.Linear(_INPUT_SIZE, _HIDDEN_SIZE)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(_HIDDEN_SIZE),
                nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
                nn.GELU(),
                nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            )
            for _ in range(_BLOCK_COUNT)
        )
        self.last = nn.Linear(_HIDDEN_SIZE, 6 * BODY_JOINT_COUNT + SHAPE_COUNT + 3)

    def forward(self, inputs: Tensor) -> Estimate:
        feature = self.first((inputs - self.mean) @ self.whitener)
        for block in self.blocks:
            feature = feature + block(feature)
        return decode_outputs(self.last(gelu(feature)), feature)


@dataclass(frozen=True, eq=False)
class KeypointRegressor:
    network: KeypointMLP
    body: SparseBodyModel  # Of the default body.
    pose_prior: PoseMixture
    replay_buffer: ReplayBuffer
    needs_image: bool = False

    def encode_inputs(
        self, detection: Detection, image: Array | None, camera: Camera, virtual_camera: VirtualCamera
    ) -> Tensor:
        rays = camera.unproject(torch.tensor(detection.keypoints_px[None, landmarks.BODY], dtype=torch.float32))
        confidence = torch.tensor(detection.confidence[None, landmarks.BODY])
        return encode_keypoints(virtual_camera, rays, confidence, torch.tensor(detection.body_keypoints_m[None]))

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the contents of the weights file."""
        tensors = {_NETWORK_PREFIX + name: tensor for name, tensor in self.network.state_dict().items()}
        return tensors | {key: attrgetter(attribute)(self) for key, attribute in _TENSOR_KEYS.items()}


@cache
@torch.inference_mode(False)
def load_keypoint_regressor() -> KeypointRegressor:
    tensors = {key: tensor.float() for key, tensor in load_file(WEIGHTS_PATH).items()}
    network = KeypointMLP()
    network.load_state_dict({name: tensors[_NETWORK_PREFIX + name] for name in network.state_dict()})

    def get_fields(owner: str) -> dict[str, Tensor]:
        paths = ((key, *attribute.rsplit(".", 1)) for key, attribute in _TENSOR_KEYS.items())
        return {field: tensors[key] for key, parent, field in paths if parent == owner}

    return KeypointRegressor(
        network,
        SparseBodyModel(**get_fields("body"), landmarks=SkinnedPoints(**get_fields("body.landmarks"))),
        PoseMixture(**get_fields("pose_prior")),
        ReplayBuffer(**get_fields("replay_buffer"), labels=Estimate(**get_fields("replay_buffer.labels"))),
    )


def encode_keypoints(virtual_camera: VirtualCamera, rays: Tensor, confidence: Tensor, keypoints_m: Tensor) -> Tensor:
    """Return the network's input for the body keypoints' (B, P, 3) `rays` and (B, P) `confidence`.

    The detector estimates the (B, P, 3) `keypoints_m` from a crop, so they are already in the virtual camera's axes.
    """
    points = virtual_camera.project(rays).clamp(-3, 3)
    parts = 2 * points, confidence - 0.5, 2 * keypoints_m, 2 * virtual_camera.half_tangents[:, None]
    return torch.cat([part.flatten(1) for part in parts], 1)
