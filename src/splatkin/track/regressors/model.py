"""The interface of a body regressor."""

from typing import Protocol

from torch import Tensor, nn

from splatkin.arrays import Array
from splatkin.camera import Camera
from splatkin.perception import Detection
from splatkin.track.adapt import ReplayBuffer
from splatkin.track.estimate import VirtualCamera
from splatkin.track.losses.priors import PoseMixture
from splatkin.track.sparse_body import SparseBodyModel


class BodyRegressor(Protocol):
    """A network from one frame to an `Estimate`, with what `Adapter` needs to adapt it."""

    @property
    def network(self) -> nn.Module:
        """Maps a batch of `encode_inputs` results to an `Estimate`."""

    @property
    def body(self) -> SparseBodyModel: ...

    @property
    def pose_prior(self) -> PoseMixture: ...

    @property
    def replay_buffer(self) -> ReplayBuffer: ...

    @property
    def needs_image(self) -> bool:
        """If false, tracking does not decode the frames, and `encode_inputs` may get no image."""

    def encode_inputs(
        self, detection: Detection, image: Array | None, camera: Camera, virtual_camera: VirtualCamera
    ) -> Tensor:
        """Return the (1, ...) network input for `detection` in the (H, W, 3) uint8 `image` of `camera`."""
