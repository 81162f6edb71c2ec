"""No command overwrites or deletes one of its inputs, under any name."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import splatkin
from splatkin.cli import main
from splatkin_dev.samples import make_front_camera, make_toy_avatar, write_video

# Each command line, a link that it would write or delete, and the input that the link refers to.
LINK_CASES = [
    ("export me.avatar -o a.glb", "a.glb", "me.avatar"),
    ("export me.avatar -o out/", "out/pose_000001.ply", "me.avatar"),
    ("export me.avatar -o a.bvh --motion motion.npz", "a.bvh", "motion.npz"),
    ("render me.avatar -o a.png", "a.png", "me.avatar"),
    ("render me.avatar -o a.png --camera camera.npz", "a.png", "camera.npz"),
    ("render me.avatar -o out --background room.png", "out/render_000000.png", "room.png"),
    ("render me.avatar -o out --motion frames", "out/render_999999.png", "frames/0.png"),
    ("create a.mp4 -o a.avatar --body weights.bin", "a.avatar", "weights.bin"),
    ("create a.mp4 -o a.avatar", "a.failed.html", "a.mp4"),
    ("create a.mp4 -o a.avatar", "a.last-good.avatar", "a.mp4"),
    ("track a.mp4 -o a.npz --camera camera.npz --overlay b.mp4", "b.mp4", "camera.npz"),
    ("evaluate me.avatar frames --save-motion a.npz", "a.npz", "me.avatar"),
    ("evaluate me.avatar frames --renders out", "out/0.png", "frames/0.png"),
    ("compare room.png room.png --weights weights.bin --heat-map a.png", "a.png", "weights.bin"),
    ("inset face me.avatar room.png -o a.avatar", "a.preview.png", "room.png"),
    ("inset project room.png -o a.png", "a.sheet.png", "room.png"),
    ("inset refine 0 -o a.png --face-generator face.safetensors", "a.safetensors", "face.safetensors"),
    ("bapps train . -o a.safetensors", "a.safetensors", "2afc/train/set/ref/0.png"),
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    avatar = make_toy_avatar()
    avatar.save("me.avatar")
    avatar.motion.save("motion.npz")
    np.savez("camera.npz", **make_front_camera().to_arrays())
    write_video("a.mp4", np.zeros((3, 96, 96, 3), np.uint8))
    Path("weights.bin").write_bytes(b"weights")
    shutil.copy(Path(splatkin.__file__).parent / "inset/demonstration/face.safetensors", ".")
    for name in ("room.png", "frames/0.png", "out/render_000100.png", "2afc/train/set/ref/0.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32)).save(name)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_rejected(command, expected_message, capsys):
    files_before = read_all_files()
    with pytest.raises(SystemExit) as exit_info:
        main(shlex.split(command))
    assert exit_info.value.code == 2
    assert expected_message in capsys.readouterr().err
    assert read_all_files() == files_before


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
@pytest.mark.parametrize(("command", "link_name", "input_name"), LINK_CASES)
def test_output_linked_to_input_is_rejected(capsys, make_link, command, link_name, input_name):
    make_link(Path(input_name).absolute(), link_name)
    assert_rejected(command, f"also an input: it is the same file as {Path(input_name)}", capsys)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("render me.avatar -o out --background out/render_000100.png", "also an input"),
        ("render me.avatar -o missing/../room.png --background room.png", "also an input"),
        ("render me.avatar -o missing/../frames --motion frames", "also an input"),
        ("render me.avatar -o ''", "output is an empty path"),
        ("export me.avatar -o ''", "output is an empty path"),
        ("batch . -o ''", "output is an empty path"),
        ("evaluate me.avatar frames --renders ''", "renders is an empty path"),
    ],
)
def test_harmful_output_path_is_rejected(capsys, command, expected_message):
    assert_rejected(command, expected_message, capsys)


def test_output_directory_may_contain_inputs_and_be_named_like_motion():
    Path("walk").mkdir()
    shutil.copy("room.png", "walk")
    splatkin.render_avatars("me.avatar", "walk", motion="walk", fps=1, size="16", background="walk/room.png")
    assert sorted(os.listdir("walk")) == ["render_000000.png", "render_000001.png", "room.png"]


def test_input_of_finished_command_may_be_replaced():
    splatkin.render_avatars("me.avatar", "a.png", size="16", background="room.png")
    splatkin.render_avatars("me.avatar", "room.png", size="16")
    assert Image.open("room.png").size == (16, 16)
