"""Hyperparameters of online adaptation and of whole-sequence refinement."""

from dataclasses import dataclass

from splatkin.errors import SplatkinError
from splatkin.option_types import Adaptation


@dataclass(frozen=True)
class Method:
    """Online adaptation. The first four defaults suit our regressor; the papers use 3e-6, 8e-6, 0.1 and 0.1."""

    rate: float = 1.5e-4
    """Adam's learning rate in the upper level."""
    probe_rate: float = 3e-3
    """The learning rate of the lower level's gradient step. 0 disables the lower level."""
    source: float = 1.0
    """The loss weight of the replayed training sample."""
    teacher_keeps: float = 0.99
    """The decay of the teacher's exponential moving average."""
    second_order: bool = True
    """Differentiate through the lower level's step."""
    teacher: float = 0.1
    """The loss weight of consistency with the teacher."""
    motion: float = 0.1
    """The loss weight of the keypoints' motion over five frames."""
    steps: int = 1
    """The number of bilevel updates for each frame."""
    extra_steps: int = 0
    """The maximum number of further single-level updates, made while the feature changes by more than `settled`."""
    settled: float = 3.1e-4
    """The change of the feature, as a cosine distance, below which the extra updates stop."""
    betas: tuple[float, float] = (0.5, 0.999)
    """Adam's decay rates for its first and second moments."""


METHODS: dict[Adaptation, Method] = {
    "boa": Method(),
    "dynaboa": Method(second_order=False, motion=0.8, extra_steps=7, betas=(0.5, 0.9)),
    "none": Method(steps=0),
}


def get_method(adapt: Adaptation | Method) -> Method:
    if not isinstance(adapt, Method) and adapt not in METHODS:
        raise SplatkinError(f"There is no adaptation {adapt!r}. Choose one of {', '.join(METHODS)}.")
    return adapt if isinstance(adapt, Method) else METHODS[adapt]


@dataclass(frozen=True)
class RefinementSettings:
    """Whole-sequence refinement, with Adam."""

    keypoint_steps: int = 200
    """Steps that fit only the keypoints."""
    silhouette_steps: int = 150
    """Further steps that also fit the silhouettes."""
    surface_point_count: int = 1500
    """The number of body vertices that are compared with the silhouettes."""
    rotation_lr: float = 0.04
    """In units of three standard deviations of each joint's prior, at most one radian."""
    position_lr: float = 0.01
    """Of the pelvis's position in the image plane, in meters, and of its logarithmic scale."""
    shape_lr: float = 0.05
    focal_length_lr: float = 0.03
    """Of the logarithm of the focal length."""
    landmark_offset_lr: float = 0.001
    """In meters."""
    betas: tuple[float, float] = (0.9, 0.97)
    """Adam's decay rates for its first and second moments."""


DEFAULT_REFINEMENT = RefinementSettings()
