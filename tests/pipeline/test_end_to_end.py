"""`create` on the sample clip at a low quality, and `render` and `evaluate` on its result."""

import json
import shutil
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
import torch

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.cli import main
from splatkin.train import PRESETS, Settings
from splatkin.train.settings import RetargetConfig
from splatkin_dev.crowds import matte_frames
from splatkin_dev.samples import SAMPLE_FOCAL_PX, SAMPLE_VIDEO, make_front_camera
from splatkin_dev.smpl_files import write_model

FAST_SETTINGS = Settings(tracked_frames=30, views=24, splats=12_000, steps=500, fine_share=0.1)
FAST_RETARGET = RetargetConfig(step_count=60)
TEST_FRAMES = [18, 70, 121]  # Between the tracked frames.


@pytest.fixture(scope="module")
def avatar_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("avatar") / "me.avatar"
    splatkin.create(SAMPLE_VIDEO, path, quality=FAST_SETTINGS)
    return path


def write_split(directory, avatar_path, frame_indices):
    """Write frames of the sample in the PeopleSnapshot layout, with poses offset as for another body model."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)
    for frame, matte in matte_frames(open_capture(SAMPLE_VIDEO).primary, frame_indices):
        mask = np.zeros(frame.image.shape[:2], np.uint8)
        mask[matte.window] = matte.rgba[:, :, 3] > 127
        cv2.imwrite(str(directory / f"images/image_{frame.index:04d}.png"), frame.image[:, :, ::-1])
        np.save(directory / f"masks/mask_{frame.index:04d}.npy", mask)
    motion = splatkin.Avatar.load(avatar_path).motion
    poses = motion.poses[frame_indices]
    poses.rotations[:, JOINT["left_shoulder"], 2] += 0.1
    translations = poses.pelvis + torch.tensor([0, 0.25, 0])
    np.savez(directory / "poses.npz", thetas=poses.rotations[:, :24].flatten(1), transl=translations)
    np.savez(directory / "cameras.npz", **motion.camera.to_arrays())
    return directory


@pytest.fixture(scope="module")
def held_out_split(avatar_path, tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("test"), avatar_path, TEST_FRAMES)


def run_command(*arguments):
    main(list(map(str, arguments)))


def run_json_command(capsys, *arguments):
    run_command(*arguments, "--json")
    return json.loads(capsys.readouterr().out)


def test_create_recovers_whole_body_and_full_rotation(avatar_path):
    avatar = splatkin.Avatar.load(avatar_path)
    assert cv2.imread(str(avatar_path.with_name("me.preview.png"))).std() > 20
    assert (len(avatar.motion), avatar.motion.fps) == (150, 25)
    assert avatar.motion.valid.all()
    assert avatar.motion.camera.intrinsic[0, 0] == pytest.approx(SAMPLE_FOCAL_PX, rel=0.25)
    forward = avatar.skeleton.compute_world_from_rest(avatar.motion.poses)[:, 0, :3, 2].numpy()
    headings = np.unwrap(np.arctan2(forward[:, 0], forward[:, 2]))
    assert abs(np.ptp(headings) - 2 * np.pi) < 0.4

    # In the T-pose, which the clip never shows, the limbs are opaque and the space below the arms is empty.
    camera = make_front_camera(200)
    alpha = avatar.render(camera).alpha
    for name in ("head", "spine2", "left_elbow", "right_wrist", "left_knee", "right_ankle"):
        x, y = camera.project(avatar.skeleton.joints[JOINT[name]]).int()
        assert alpha[y, x] > 0.9, name
    assert alpha[80:, :65].max() < 0.05
    assert alpha[80:, 135:].max() < 0.05


def test_render_defaults_to_turntable(avatar_path, tmp_path):
    run_command("render", avatar_path, "-o", tmp_path / "turntable.mp4", "--downscale", 4)
    with av.open(str(tmp_path / "turntable.mp4")) as container:
        frames = [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]
    widths_px = [(frame < 200).any(0).sum() for frame in frames]
    assert len(frames) == 120
    assert widths_px[30] < 0.5 * widths_px[0]
    assert all(frame[[0, -1]].min() > 245 for frame in frames)


def test_render_of_training_motion_matches_capture(avatar_path, tmp_path):
    run_command("render", avatar_path, "-o", tmp_path / "replay.png", "--motion", avatar_path)
    rendered = cv2.imread(str(tmp_path / "replay.png"))[:, :, ::-1]
    target = next(open_capture(SAMPLE_VIDEO).primary.read([0])).image
    foreground = cv2.erode((rendered.min(2) < 250).astype(np.uint8), np.ones((7, 7))) > 0
    assert foreground.mean() > 0.1
    assert np.abs(rendered[foreground] - target[foreground].astype(int)).mean() < 10


def test_evaluate_scores_match_render_of_saved_motion(avatar_path, held_out_split, tmp_path, capsys):
    command = ["evaluate", avatar_path, held_out_split, "--downscale", 2]
    baseline = run_json_command(capsys, *command)
    options = ["--fit-poses", "--renders", tmp_path / "scored", "--save-motion", tmp_path / "m.npz"]
    fitted = run_json_command(capsys, *command, *options)
    assert fitted["psnr"] > max(27, baseline["psnr"] + 3)
    assert fitted["ssim"] > 0.95
    assert fitted["frames"] == 3
    assert 0 < fitted["lpips"] < baseline["lpips"]
    assert (baseline["lpips_net"], baseline["lpips_variant"]) == ("vgg", "standard")

    options = ["--motion", tmp_path / "m.npz", "--camera", held_out_split / "cameras.npz", "--downscale", 2]
    run_command("render", avatar_path, "-o", tmp_path / "rendered", *options)
    scored_paths = sorted((tmp_path / "scored").iterdir())
    rendered_paths = sorted((tmp_path / "rendered").iterdir())
    assert [path.name for path in scored_paths] == [f"image_{index:04d}.png" for index in TEST_FRAMES]
    assert [path.read_bytes() for path in scored_paths] == [path.read_bytes() for path in rendered_paths]

    expected_psnrs = []
    for index, path in zip(TEST_FRAMES, scored_paths, strict=True):
        image = cv2.resize(cv2.imread(str(held_out_split / "images" / path.name)), None, fx=0.5, fy=0.5)
        mask = cv2.resize(np.load(held_out_split / f"masks/mask_{index:04d}.npy"), None, fx=0.5, fy=0.5)
        expected_psnrs.append(cv2.PSNR(np.where(mask[:, :, None], image, 255), cv2.imread(str(path))))
    assert fitted["psnr"] == pytest.approx(np.mean(expected_psnrs), abs=0.01)


def test_evaluate_omits_lpips_if_weights_are_missing(avatar_path, held_out_split, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATKIN_MODELS", str(tmp_path))
    with pytest.warns(UserWarning, match="No LPIPS"):
        scores = splatkin.evaluate(avatar_path, held_out_split, downscale=2)
    assert scores.lpips is None
    assert scores.psnr > 20
    with pytest.raises(splatkin.SplatkinError, match=r"vgg\.pth is missing"):
        splatkin.evaluate(avatar_path, held_out_split, net="vgg")


def test_evaluate_estimates_missing_masks_poses_and_camera(avatar_path, held_out_split, tmp_path):
    image_directory = shutil.copytree(held_out_split / "images", tmp_path / "unannotated")
    scores = splatkin.evaluate(avatar_path, image_directory, downscale=4, fit_poses=True)
    assert scores.frames == 3
    assert scores.psnr > 25


def test_create_uses_given_camera_and_poses(avatar_path, held_out_split, tmp_path):
    train_split = write_split(tmp_path / "train", avatar_path, [0, *range(25, 135, 8)])
    settings = Settings(tracked_frames=15, views=15, splats=8000, steps=200, fine_share=0, retarget=FAST_RETARGET)
    avatar = splatkin.create(train_split, tmp_path / "a.avatar", quality=settings)
    assert torch.equal(avatar.motion.camera.intrinsic, splatkin.Camera.load(train_split / "cameras.npz").intrinsic)
    # The avatar's `Retarget` corrects the offset of the given poses, so new poses need no fitting.
    assert splatkin.evaluate(tmp_path / "a.avatar", held_out_split, downscale=4).psnr > 24


def test_create_with_paper_preset_and_smplx_body(avatar_path, held_out_split, tmp_path):
    train_split = write_split(tmp_path / "train", avatar_path, list(range(0, 135, 15)))
    settings = replace(PRESETS["paper"], splats=4000, steps=100, retarget=FAST_RETARGET)
    body_path = write_model(tmp_path / "SMPLX_NEUTRAL.pkl")
    output_path = tmp_path / "a.avatar"
    avatar = splatkin.create(train_split, output_path, quality=settings, body=body_path)
    assert avatar.body.startswith("smplx-")
    assert avatar.correctives.time_basis.any()
    assert splatkin.evaluate(output_path, held_out_split, downscale=4).psnr > 22
    with pytest.raises(splatkin.SplatkinError, match="same --body"):
        splatkin.evaluate(output_path, shutil.copytree(held_out_split / "images", tmp_path / "unannotated"))
