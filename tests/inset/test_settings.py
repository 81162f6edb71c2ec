"""Validation of the settings of `InsetGAN` and `inset_face`."""

import pytest

from splatkin import SplatkinError
from splatkin.inset import FaceInsetSettings, InsetGANSettings


@pytest.mark.parametrize(
    ("settings_class", "name", "value"),
    [
        (InsetGANSettings, "steps_per_round", 0),
        (InsetGANSettings, "projection_steps_per_phase", 0),
        (FaceInsetSettings, "depth_step_count", 0),
        (FaceInsetSettings, "bake_step_count", 0),
        (FaceInsetSettings, "view_yaws_deg", ()),
        (FaceInsetSettings, "view_pitches_deg", ()),
    ],
)
def test_settings_reject_zero_steps_and_views(settings_class, name, value):
    with pytest.raises(SplatkinError, match=f"{name} must be at least 1, got 0"):
        settings_class(**{name: value})
