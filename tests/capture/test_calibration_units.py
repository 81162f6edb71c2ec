"""A calibration's translations are converted to meters."""

import numpy as np
import pytest

from splatkin.capture.calibration_files import read_calibrations


@pytest.mark.parametrize("units_per_meter", [1, 100, 1000])
@pytest.mark.parametrize("distance_m", [2, 8])
def test_read_calibrations_converts_unit(tmp_path, units_per_meter, distance_m):
    path = tmp_path / "calibration.toml"
    path.write_text(
        "".join(
            f'[cam_{index}]\nname = "{index}"\nmatrix = [[500, 0, 320], [0, 500, 240], [0, 0, 1]]\n'
            f"distortions = [0, 0, 0, 0]\nrotation = [0, {index}, 0]\n"
            f"translation = [0, 0, {units_per_meter * distance_m}]\n"
            for index in range(3)
        )
    )
    for calibration in read_calibrations([path]):
        assert np.linalg.norm(calibration.position) == pytest.approx(distance_m)
