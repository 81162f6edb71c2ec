"""Footage that no single avatar can match is refused, however long it is trained."""

from dataclasses import replace

import numpy as np
import pytest

import splatkin
from splatkin.capture import open_capture
from splatkin.track import RefinementSettings
from splatkin.train import PRESETS
from splatkin_dev.samples import SAMPLE_VIDEO, write_video


def test_create_rejects_gradual_outfit_change_at_preset_step_count(tmp_path):
    """The shirt fades from gray to red between two turns, so there is no cut to detect."""
    stream = open_capture(SAMPLE_VIDEO).primary.downscale(4)
    turn = [frame.image for frame in stream.read(range(0, 150, 10))]
    frames = []
    for index, image in enumerate(2 * turn):
        image = image.astype(float)
        torso = image[55:115]
        is_shirt = (torso.max(2) < 120) & (np.ptp(torso, axis=2) < 25)
        torso[is_shirt] += np.clip((index - 12) / 6, 0, 1) * np.array([130, -20, -20])
        frames.append(image.clip(0, 255).astype(np.uint8))
    settings = replace(PRESETS["draft"], splats=2000, close_ups=False, tracking=RefinementSettings(80, 30))
    with pytest.raises(splatkin.SplatkinError, match=r"The fit failed: in \d+% of the frames.*--start and --end"):
        splatkin.create(write_video(tmp_path / "in.mp4", frames, fps=5), tmp_path / "me.avatar", quality=settings)
    assert not (tmp_path / "me.avatar").exists()
