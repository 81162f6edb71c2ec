"""Training settings: the size of an avatar, its optional parts, and the hyperparameters of its optimization."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from splatkin.avatar.hash_field import HashGridConfig
from splatkin.errors import SplatkinError, check_at_least_one
from splatkin.option_types import Quality
from splatkin.track.settings import DEFAULT_REFINEMENT, RefinementSettings

SMALL_GRID = HashGridConfig(levels=6, growth=2.0, features=4, entries=2**17, hidden=(32,))
PAPER_GRID = HashGridConfig(levels=16, growth=1.5, features=4, entries=2**17, hidden=(64, 64))


@dataclass(frozen=True)
class LearningRate:
    """An exponentially decaying learning rate for Adam."""

    initial: float
    final_fraction: float
    """The rate at the end of training, as a fraction of `initial`."""
    weight_decay: float = 0.0

    def evaluate(self, progress: float) -> float:
        """Return the rate after the fraction `progress` of training."""
        return self.initial * self.final_fraction**progress


@dataclass(frozen=True, kw_only=True)
class LearningRates:
    """The learning rate of each group of parameters."""

    shape: LearningRate = LearningRate(2e-3, final_fraction=0.01)
    """The body model's shape coefficients."""
    node_offsets: LearningRate = LearningRate(3e-4, final_fraction=0.02)
    """The smooth displacement of the surface, in meters."""
    offsets: LearningRate = LearningRate(0.01, final_fraction=0.05, weight_decay=0.05)
    """The displacement of each splat, in sample spacings."""
    quats: LearningRate = LearningRate(1.5e-3, final_fraction=0.1)
    """The orientation of each splat."""
    log_scales: LearningRate = LearningRate(1e-2, final_fraction=0.1)
    """The log standard deviations of each splat."""
    opacity_logits: LearningRate = LearningRate(0.03, final_fraction=0.1)
    """The opacity of each splat, before the sigmoid."""
    colors: LearningRate = LearningRate(8e-3, final_fraction=0.1)
    """The view-independent color of each splat."""
    normals: LearningRate = LearningRate(5e-3, final_fraction=0.2)
    """The shading normal of each splat."""
    sh_coefficients: LearningRate = LearningRate(1e-3, final_fraction=0.2, weight_decay=2)
    """The view-dependent color of each splat."""
    light: LearningRate = LearningRate(2e-3, final_fraction=0.05)
    """The spherical harmonics of the light."""
    pose_basis: LearningRate = LearningRate(3e-5, final_fraction=0.1, weight_decay=30)
    """The pose-dependent correctives."""
    time_basis: LearningRate = LearningRate(1e-3, final_fraction=0.1, weight_decay=2)
    """The time-varying occlusion."""
    field_table: LearningRate = LearningRate(2e-2, final_fraction=0.1)
    """The hash field's feature table."""
    field_network: LearningRate = LearningRate(3e-3, final_fraction=0.1)
    """The hash field's MLP."""
    skin_weights: LearningRate = LearningRate(5e-3, final_fraction=0.1, weight_decay=0.5)
    """The smooth correction of the skin weights."""
    exposures: LearningRate = LearningRate(1e-2, final_fraction=0.1)
    """The log color gains of each camera, if there are several."""
    poses: LearningRate = LearningRate(0.014, final_fraction=0.15, weight_decay=5e-4)
    """The preconditioned pose correction of each frame. The rate of its expression is proportional to this."""
    pose_momentum: float = 0.6
    """Adam's beta1 for the poses."""


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    """The weights of the auxiliary losses, relative to the image loss. `Settings.perceptual` is that of LPIPS."""

    close_up: float = 4.0
    """The image loss on a close-up. It is also multiplied by the fraction of the view that the close-up covers."""
    normal: float = 0.1
    """The cosine distance to a supplied normal map."""
    depth: float = 2.0
    """The robust distance to a supplied depth map, per meter."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When each periodic or one-time task runs. Intervals are in steps, and progress is a fraction of all steps."""

    close_up_interval: int = 3
    """Between close-up losses."""
    map_interval: int = 5
    """Between normal and depth losses."""
    perceptual_interval: int = 4
    """Between LPIPS losses."""
    perceptual_start_progress: float = 0.6
    """LPIPS is used only after this point."""
    skin_interval: int = 20
    """Between updates of the skin weights, which use the sum of those steps' gradients."""
    prior_interval: int = 10
    """Between applications of the priors."""
    final_prior_strength: float = 0.1
    """The priors and the smoothing of skin weights decay exponentially to this fraction of their initial strength."""
    outlier_rejection_progress: float = 0.15
    """Views that fit far worse than the median are dropped at this point, but not before two steps per view."""
    consistency_check_step: int = 230
    """Views are compared with the avatar at this step, before it has had time to fit contradictory ones."""
    color_fill_progress: float = 0.6
    """Unobserved splats are recolored at this point, early enough for the light to learn the silhouette's shading."""
    min_check_interval: int = 100
    """The minimum between checks for non-finite values, each of which synchronizes the device."""
    checkpoint_interval_s: float = 20.0
    """The minimum time between checkpoints, which are written only after a check."""

    def __post_init__(self) -> None:
        check_at_least_one("close_up_interval", self.close_up_interval)
        check_at_least_one("map_interval", self.map_interval)
        check_at_least_one("perceptual_interval", self.perceptual_interval)
        check_at_least_one("skin_interval", self.skin_interval)
        check_at_least_one("prior_interval", self.prior_interval)
        check_at_least_one("min_check_interval", self.min_check_interval)


@dataclass(frozen=True, kw_only=True)
class RetargetConfig:
    """The optimization of an avatar's `Retarget`, for a capture that comes with poses of another body model."""

    step_count: int = 300
    """Each step renders one random view."""
    learning_rate: float = 0.003
    """Adam's initial rate, which decays linearly to zero."""


@dataclass(frozen=True)
class Settings:
    """All settings of training. `PRESETS` has one for each quality."""

    tracked_frames: int
    """The maximum number of frames to track, evenly spaced."""
    views: int
    """The maximum number of tracked frames to train on."""
    splats: int
    """The number of splats, which is constant during training."""
    steps: int
    """The number of training steps. Each renders one view of each person."""
    fine_share: float
    """The fraction of steps, late in training, that use full resolution. The others use half resolution."""
    by_region: bool = True
    """Sample the face and hands more densely than the rest of the body."""
    close_ups: bool = True
    """Also train on crops of the face and hands, at the capture's original resolution."""
    field: HashGridConfig | None = SMALL_GRID
    """The hash field for color and displacement, or None for no field."""
    field_every: int = 8
    """The number of steps between updates of the field, which use the sum of those steps' gradients."""
    free_splats: bool = True
    """Optimize each splat's color, offset and rotation, in addition to the field's output."""
    priors: bool = True
    """Keep splats smooth, tangent to the surface, and outside the body."""
    maps: bool = False
    """Use the capture's normal and depth maps, if it has any. They lowered the scores in our measurements."""
    learn_skin: bool = True
    """Optimize a smooth correction of the body model's skin weights."""
    sh_degree: Literal[0, 1, 2] = 1
    """The spherical harmonic degree of the view-dependent color."""
    shading: bool = True
    """Separate the scene's lighting and the body's ambient occlusion from the colors."""
    time_occlusion: bool | None = None
    """Let the occlusion also vary with the time in the capture. None enables it if several people are trained."""
    cloth: bool = True
    """Let the surface and its shading depend on the rotations of nearby joints."""
    expressions: bool = True
    """Optimize each frame's facial expression."""
    perceptual: float = 0.0
    """The weight of LPIPS on a small patch, in some of the last steps."""
    seed: int = 0
    """The random seed for the order of the views and for their crops."""
    _: KW_ONLY
    learning_rates: LearningRates = LearningRates()
    loss_weights: LossWeights = LossWeights()
    schedule: Schedule = Schedule()
    retarget: RetargetConfig = RetargetConfig()
    tracking: RefinementSettings = DEFAULT_REFINEMENT
    min_mask_iou: float = 0.75
    """The fit has failed if the median view's mask IoU is below this."""
    max_outlier_fraction: float = 0.3
    """The fit has also failed if the median view has a larger fraction of wrong pixels."""
    max_inconsistent_fraction: float = 1 / 3
    """The fit has also failed if, at `Schedule.consistency_check_step`, more of the views have a large wrong region."""

    def __post_init__(self) -> None:
        check_at_least_one("field_every", self.field_every)


PRESETS: dict[Quality, Settings] = {
    "draft": Settings(tracked_frames=75, views=60, splats=30_000, steps=1600, fine_share=0.1),
    "standard": Settings(tracked_frames=160, views=120, splats=60_000, steps=4500, fine_share=0.15),
    "high": Settings(tracked_frames=240, views=160, splats=120_000, steps=9000, fine_share=0.25),
    "paper": Settings(
        tracked_frames=160,
        views=120,
        splats=137_800,
        steps=1800,
        fine_share=0,
        field=PAPER_GRID,
        field_every=1,
        free_splats=False,
        maps=True,
        learn_skin=False,
        sh_degree=2,
        shading=False,
        time_occlusion=True,
        cloth=False,
    ),
}


def resolve_settings(quality: Quality | Settings, seed: int | None) -> Settings:
    """Return the settings of `quality`, with `seed` in place of their own if it is given."""
    if not isinstance(quality, Settings) and quality not in PRESETS:
        raise SplatkinError(f"There is no quality {quality!r}. Choose one of {', '.join(PRESETS)}.")
    if not 0 <= (seed or 0) < 2**63:
        raise SplatkinError(f"The seed {seed} is negative or too large. Choose one from 0 to 2**63 - 1.")
    settings = quality if isinstance(quality, Settings) else PRESETS[quality]
    return settings if seed is None else replace(settings, seed=seed)
