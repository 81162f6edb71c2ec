"""`--start` and `--end` select frames by their time in the file."""

import numpy as np
import pytest

from splatkin import SplatkinError
from splatkin.capture import open_capture
from splatkin_dev.samples import write_video


@pytest.fixture
def capture(tmp_path):
    """Ten frames a second, and frame k has the value 20 k."""
    return open_capture(
        write_video(tmp_path / "in.mp4", [np.full((16, 16, 3), 20 * k, np.uint8) for k in range(10)], 10)
    )


@pytest.mark.parametrize(
    ("start_s", "end_s", "expected"),
    [(0.3, 0.6, [3, 4, 5]), (None, 0.15, [0, 1]), (0.75, None, [8, 9]), (0.9, 99, [9])],
)
def test_trim_selects_frames_by_time(capture, start_s, end_s, expected):
    stream = capture.trim(start_s, end_s).primary
    assert [round(frame.image.mean() / 20) for frame in stream.read(range(len(stream)))] == expected
    assert stream.times_s[0] == 0 and stream.format_frame(0) == f"{expected[0] / 10:.2f} s"


@pytest.mark.parametrize(
    ("start_s", "end_s", "message"),
    [
        (-1, None, "at least 0"),
        (0.5, 0.5, "less than --end"),
        (float("nan"), 1, "got nan"),
        (2, None, "span 0 to 0.90 s"),
    ],
)
def test_trim_rejects_empty_interval(capture, start_s, end_s, message):
    with pytest.raises(SplatkinError, match=message):
        capture.trim(start_s, end_s)
