"""`read_pickle` omits `skipped_keys` without parsing their lists, and still resolves every other reference."""

import pickle

import numpy as np
import pytest

from splatkin.io.pickles import read_pickle


@pytest.mark.parametrize("protocol", range(1, 6))
def test_read_pickle_skips_nested_lists(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr("splatkin.io.pickle_parser.MAX_PICKLE_OPCODES", 30_000)  # The keypoints take 175,000.
    rng = np.random.default_rng(0)
    rows = [[[index + 0.5, 1], [2.0, 300]] for index in range(100)]
    frames = [
        {"rows": row, "keypoints": [*rng.normal(size=(10, 25, 3)).tolist(), [[0, 0, 0]] * 25], "same_rows": row}
        for row in rows
    ]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"frames": frames}, protocol))
    actual = read_pickle(tmp_path / "a.pkl", "frames", skipped_keys={"keypoints"})
    assert actual == {"frames": [{"rows": row, "same_rows": row} for row in rows]}


def test_read_pickle_rejects_reference_into_skipped_list(tmp_path):
    rows = [[1.0, 2.0], [3.0, 4.0]]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"keypoints": rows, "first": rows[0]}))
    with pytest.raises(ValueError, match="skipped list"):
        read_pickle(tmp_path / "a.pkl", "first", skipped_keys={"keypoints"})
