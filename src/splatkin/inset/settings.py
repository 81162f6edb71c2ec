"""Hyperparameters of `InsetGAN` and `inset_face` that trade run time for quality."""

from dataclasses import dataclass

from splatkin.errors import check_at_least_one


@dataclass(frozen=True)
class InsetGANSettings:
    """Step counts of `splatkin.InsetGAN`."""

    steps_per_round: int = 25
    """Adam steps for the canvas, and for each inset, in each of the four rounds of joint optimization."""
    projection_steps_per_phase: int = 40
    """Adam steps in each of the four phases of projecting a photo into a generator's latent space."""

    def __post_init__(self) -> None:
        check_at_least_one("steps_per_round", self.steps_per_round)
        check_at_least_one("projection_steps_per_phase", self.projection_steps_per_phase)


@dataclass(frozen=True)
class FaceInsetSettings:
    """Step counts and target views of `splatkin.inset_face`."""

    depth_step_count: int = 80
    """Adam steps that refine the depth map of each photo."""
    bake_step_count: int = 320
    """Adam steps that fit the new splats, on one target view each."""
    view_yaws_deg: tuple[float, ...] = (-100, -65, -40, -20, 0, 20, 40, 65, 100)
    """Yaws of the target views. Positive values are to the person's left."""
    view_pitches_deg: tuple[float, ...] = (-25, 0, 25)
    """Pitches of the target views, each combined with every yaw. Positive values look up from below."""

    def __post_init__(self) -> None:
        check_at_least_one("depth_step_count", self.depth_step_count)
        check_at_least_one("bake_step_count", self.bake_step_count)
        check_at_least_one("the length of view_yaws_deg", len(self.view_yaws_deg))
        check_at_least_one("the length of view_pitches_deg", len(self.view_pitches_deg))
