"""Text readers are insensitive to line endings, whitespace, letter case and byte order marks."""

import numpy as np
import pytest

from splatkin import Motion, SplatkinError
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.capture.calibration_files import find_calibration_files, read_easymocap_calibration, read_toml_calibration
from splatkin.capture.datasets import gala, neuman
from splatkin.motion.bvh import write_bvh

TEXT_STYLES = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(" ", "\t").replace("\n", " \n\n"),
    "uppercase": lambda text: text.upper().replace("\n{", " {").rstrip(),
    "classic mac": lambda text: text.replace("\n", "\r"),
}


def format_opencv_matrix(name, values):
    return f"{name}: !!opencv-matrix\n  dt: d\n  data: [{values}]\n"


# File name to (text, reader). Each camera has a focal length of 20 pixels and its principal point at (7.5, 7.5).
CALIBRATION_FILES = {
    "a.toml": (
        "[a]\nmatrix = [[20, 0, 7.5], [0, 20, 7.5], [0, 0, 1]]\nsize = [16, 16]\ndistortions = [0, 0, 0, 0]\n"
        'rotation = [0, 0, 0]\ntranslation = [0, 0, 3]\nfisheye = "false"\n',
        lambda path: read_toml_calibration(*find_calibration_files(path.parent, False))[0],
    ),
    "a.yml": (
        format_opencv_matrix("K_Left", "20, 0, 7.5, 0, 20, 7.5,\n 0, 0, 1")
        + format_opencv_matrix("dist_left", "0, 0, 0, 0")
        + format_opencv_matrix("R_left", "0, 0, 0")
        + format_opencv_matrix("T_LEFT", "0, 0, 3"),
        lambda path: read_easymocap_calibration(path, path)[0],
    ),
    "cameras.txt": ("# One camera\n  # Indented\n1 Simple_Pinhole 16 16 20 8 8\n", neuman._read_calibration),
    "0.txt": ("4.36028e1, 16, 16\n0, 0, 3\n0, 0, 0, 1\n1, 1, 1\n", gala._read_calibration),
}


@pytest.mark.parametrize("style", TEXT_STYLES)
@pytest.mark.parametrize("file_name", CALIBRATION_FILES)
def test_calibration_readers_accept_text_styles(tmp_path, file_name, style):
    text, read_calibration = CALIBRATION_FILES[file_name]
    path = tmp_path / file_name
    path.write_bytes(TEXT_STYLES[style](text).encode())
    calibration = read_calibration(path)
    assert np.allclose(calibration.intrinsic, [[20, 0, 7.5], [0, 20, 7.5], [0, 0, 1]])
    assert not calibration.fisheye


@pytest.mark.parametrize("style", TEXT_STYLES)
def test_bvh_reader_accepts_text_styles(tmp_path, style):
    expected = Motion.load("walk").poses[:4]
    write_bvh(tmp_path / "clean.bvh", MEAN_SKELETON, expected, 25)
    text = (tmp_path / "clean.bvh").read_text()
    (tmp_path / "a.bvh").write_bytes(TEXT_STYLES[style](text).encode())
    actual = Motion.load(tmp_path / "a.bvh").poses
    assert (actual.rotations - expected.rotations)[:, 1:].abs().max() < 1e-4


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("file_name", [*CALIBRATION_FILES, "a.bvh"])
def test_text_readers_reject_other_encodings(tmp_path, file_name, encoding):
    text, read_file = CALIBRATION_FILES.get(file_name, ("HIERARCHY", Motion.load))
    path = tmp_path / file_name
    path.write_text(f"{text}# Zoë\n", encoding)
    with pytest.raises(SplatkinError, match="not UTF-8"):
        read_file(path)
