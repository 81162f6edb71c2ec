"""The command line: argument parsing, and user errors, which give one message and status 2 and change no file."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image

import splatkin
from splatkin.cli import main
from splatkin.metrics.scores import Scores
from splatkin_dev.samples import SAMPLE_VIDEO, make_toy_avatar, write_video

# Each invalid command line, and a fragment of its error message.
EXPECTED_ERRORS = {
    "create missing.mp4 -o me.avatar": "missing.mp4 does not exist",
    "create notes.txt -o me.avatar": "Cannot read notes.txt as a video",
    "create empty.mp4 -o me.avatar": "Nobody was found in empty.mp4",
    "create empty.mp4 -o empty.mp4": "also an input",
    "create empty.mp4 -o notes.txt/me.avatar": "Cannot write",
    "render notes.txt -o a.png": "Cannot read notes.txt as an avatar",
    "render me.avatar -o a.avi": "must end in .mp4 or .gif or .png",
    "render me.avatar -o a.png --downscale 0": "Cannot downscale",
    "render me.avatar -o a.png --camera notes.txt": "as a camera file",
    "render me.avatar -o a.png --motion missing.npz": "missing.npz does not exist",
    "evaluate me.avatar frames --renders frames": "also an input",
    "evaluate me.avatar frames --save-motion notes.txt": "must end in .npz",
    "evaluate me.avatar frames --body notes.txt --save-motion notes.txt": "also an input",
    "create frames -o empty.mp4": "must end in .avatar",
    "render me.avatar --motion frames -o frames/0.png": "also an input",
    "render me.avatar --motion frames -o frames": "also an input",
    "render frames -o a.png": "Cannot read frames as an avatar",
    "render me.avatar -o a.mp4 --background transparent": "cannot hold soft transparency",
    "render me.avatar -o a.png --background blu": "a CSS color, an image file",
    "render me.avatar -o frames/0.png --background frames/0.png": "also an input",
    "render me.avatar -o a.png --size 0x5": "is not a size",
    "render me.avatar -o a.png --motion walk --frame 66": "Choose from 0 to 65",
    "render me.avatar -o a.mp4 --fps 0": "not a usable frame rate",
    "render me.avatar -o a.mp4 --motion a.fbx": "Import it into Blender",
    "export me.avatar -o a.obj": "must end in .html or .ply",
    "export me.avatar -o a.ply --mesh": "--mesh goes only with .glb",
    "export me.avatar -o a.ply --motion walk dance": "Several motions",
    "export me.avatar -o a.ply --motion walk --motion dance": "Several motions",
    "export me.avatar -o a.ply --motion run": "walk, dance, punch",
    "export me.avatar -o a.spz --frame 3": "Choose from 0 to 2",
    "export me.avatar -o a.ply --ply-axes": "--ply-axes goes only with .spz",
    "export team-*.avatar -o a.html": "team-*.avatar does not exist",
    "view me.avatar --port 70000": "Cannot listen on port 70000",
    f"create {'long' * 80}.mp4 -o me.avatar": "Cannot read",
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_toy_avatar().save("me.avatar")
    (tmp_path / "notes.txt").write_text("plain text")
    write_video("empty.mp4", np.full((5, 120, 160, 3), 90, np.uint8))
    (tmp_path / "frames").mkdir()
    Image.new("RGB", (32, 32)).save("frames/0.png")
    return tmp_path


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_invalid_command_exits_with_one_message_and_changes_no_file(working_directory, capfd, command):
    files_before = read_all_files(working_directory)
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    captured = capfd.readouterr()
    assert exit_info.value.code == 2
    assert not captured.out
    assert "INFO" not in captured.err
    assert EXPECTED_ERRORS[command] in captured.err.splitlines()[-1]
    assert read_all_files(working_directory) == files_before


@pytest.mark.parametrize("command", ["render me.avatar -o a.png", "export me.avatar -o a.ply", "view me.avatar"])
def test_joint_map_reaches_motion_reader(working_directory, monkeypatch, command):
    read_motion = MagicMock(side_effect=splatkin.SplatkinError)
    monkeypatch.setattr("splatkin.pipeline.motions.read_motion", read_motion)
    with pytest.raises(SystemExit):
        main([*command.split(), "--motion", "rig.bvh", "--joint-map", "map.json"])
    assert Path("map.json") in read_motion.call_args.args


def test_create_rejects_unavailable_cuda(working_directory, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit) as exit_info:
        main(["create", "empty.mp4", "-o", "me.avatar", "--device", "cuda"])
    assert exit_info.value.code == 2
    assert "CUDA cannot be used" in capsys.readouterr().err


def test_create_reports_failed_model_download(working_directory, capsys, monkeypatch):
    monkeypatch.setenv("SPLATKIN_CACHE", str(working_directory / "cache"))
    monkeypatch.setenv("SPLATKIN_MODELS", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(SystemExit) as exit_info:
        main(["create", str(SAMPLE_VIDEO), "-o", "me.avatar"])
    assert exit_info.value.code == 2
    assert "Could not download mediapipe" in capsys.readouterr().err


def test_render_places_two_avatars_side_by_side(working_directory):
    main(["render", "me.avatar", "me.avatar", "-o", "two.png", "--downscale", "4"])
    foreground = np.asarray(Image.open("two.png")).min(2) < 200
    left_area, right_area = (half.sum() for half in np.array_split(foreground, 2, 1))
    assert left_area > 1000
    assert left_area == pytest.approx(right_area, rel=0.2)


@pytest.mark.parametrize("motion_arguments", [[], ["--motion", "me.avatar"]])
def test_render_shows_avatar_with_intrinsics_only_camera(working_directory, motion_arguments):
    np.savez("intrinsics.npz", intrinsic=[[140, 0, 47.5], [0, 140, 47.5], [0, 0, 1]])
    main(["render", "me.avatar", "-o", "take.2/", "--camera", "intrinsics.npz", *motion_arguments])
    image = np.asarray(Image.open("take.2/render_000000.png"))
    assert image.shape == (96, 96, 3)
    assert (image.min(2) < 200).mean() > 0.05


@pytest.mark.parametrize(
    ("command", "function_name", "expected"),
    [
        ("create a.mp4 -o a.avatar --quality draft", "create", {"footage": Path("a.mp4"), "quality": "draft"}),
        ("create a.mp4 -o a.avatar --people all --seed 3", "create_all", {"output": "a.avatar", "seed": 3}),
        ("render a b -o out/", "render_avatars", {"avatars": [Path("a"), Path("b")], "output": "out/"}),
        ("render a -o a.png --motion ./walk", "render_avatars", {"motion": "./walk", "background": "white"}),
        (
            "export a -o a.glb --motion x y --motion z --mesh",
            "export_avatar",
            {"motion": ("x", "y", "z"), "mesh": True},
        ),
        ("view a --motion-fps 24", "view", {"motion": (), "motion_fps": 24.0, "port": 0}),
        ("inset face a b c -o d", "inset_face", {"avatar": Path("a"), "photos": [Path("b"), Path("c")]}),
        ("inset refine 0 -o a.png --hand-generator h.pt", "InsetGAN", {"generators": {"hand": Path("h.pt")}}),
    ],
)
def test_command_passes_parsed_options_to_library(monkeypatch, command, function_name, expected):
    function = MagicMock()
    monkeypatch.setattr(splatkin, function_name, function)
    main(command.split())
    assert {name: function.call_args.kwargs[name] for name in expected} == expected


def test_wildcards_are_expanded_unless_path_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("team-2.avatar", "team-1.avatar", "team-[1].avatar", "b.bvh", "a.bvh"):
        Path(name).touch()
    export_avatar = MagicMock()
    monkeypatch.setattr(splatkin, "export_avatar", export_avatar)
    main(["export", "team-?.avatar", "team-[1].avatar", "-o", "a.html", "--motion", "walk", "*.bvh"])
    options = export_avatar.call_args.kwargs
    assert options["avatars"] == [Path("team-1.avatar"), Path("team-2.avatar"), Path("team-[1].avatar")]
    assert options["motion"] == ("walk", "a.bvh", "b.bvh")


@pytest.mark.parametrize("allocate", [bytearray, np.ones, torch.ones])
def test_failed_allocation_exits_with_one_message(monkeypatch, capsys, allocate):
    monkeypatch.setattr(splatkin, "compare", lambda **_: allocate(2**58))
    with pytest.raises(SystemExit) as exit_info:
        main(["compare", "a.png", "b.png"])
    [message] = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2
    assert message.startswith("splatkin: Out of memory")


def test_render_rejects_size_that_exceeds_available_memory(working_directory, monkeypatch, capsys):
    monkeypatch.setattr("splatkin.compute.memory.measure_available_bytes", lambda: 3e9)
    with pytest.raises(SystemExit):
        main(["render", "me.avatar", "-o", "a.png", "--size", "16384"])
    assert "GB of memory, and 3.0 GB is available. Choose a smaller --size" in capsys.readouterr().err


def test_inset_parses_digits_as_seed_and_other_text_as_path(monkeypatch):
    inset_gan = MagicMock()
    monkeypatch.setattr(splatkin, "InsetGAN", lambda **_: inset_gan)
    main(["inset", "montage", "7", "7.png", "-o", "a.png"])
    inset_gan.montage.assert_called_once_with(face=7, body=Path("7.png"), output="a.png")


def test_evaluate_prints_documented_json_keys(monkeypatch, capsys):
    monkeypatch.setattr(splatkin, "evaluate", lambda **_: Scores(3, 30.0, 0.9, 0.1, "vgg", "standard"))
    main(["evaluate", "me.avatar", "a.mp4", "--json"])
    expected = {"frames": 3, "psnr": 30.0, "ssim": 0.9, "lpips": 0.1, "lpips_net": "vgg", "lpips_variant": "standard"}
    assert json.loads(capsys.readouterr().out) == expected


def test_help_does_not_import_pytorch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "splatkin", "--help"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0
    assert "evaluate" in process.stdout
    assert "torch" not in process.stderr
    assert "numpy" not in process.stderr.split()
