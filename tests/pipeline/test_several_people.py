"""Captures of two people."""

import numpy as np
import pytest
import torch
from PIL import Image

import splatkin
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.cli import main
from splatkin.train import Settings
from splatkin_dev.crowds import composite_people, detect_frames, extract_sample_sprites, recolor_clothes
from splatkin_dev.samples import compute_psnr, make_front_camera, write_video

STATIC_PERSON_X = 480
MOVING_PERSON_X = np.linspace(270, 690, 10)


@pytest.fixture(scope="module")
def sprites():
    return extract_sample_sprites(len(MOVING_PERSON_X))


def test_create_all_keeps_identities_and_colors_of_crossing_people(sprites, tmp_path):
    frames = [
        composite_people((sprite, STATIC_PERSON_X, 0.8), (recolor_clothes(sprites[0]), x, 0.86))
        for sprite, x in zip(sprites, MOVING_PERSON_X, strict=True)
    ]
    settings = Settings(tracked_frames=10, views=10, splats=4000, steps=200, fine_share=0)
    avatars = splatkin.create_all(write_video(tmp_path / "in.mp4", frames), tmp_path / "team.avatar", quality=settings)
    assert len(avatars) == 2

    def project_pelvis_x(avatar):
        return avatar.motion.camera.project(avatar.motion.poses.pelvis)[:, 0].numpy()

    static_avatar, moving_avatar = sorted(avatars, key=lambda avatar: project_pelvis_x(avatar).std())
    assert np.abs(project_pelvis_x(static_avatar) - STATIC_PERSON_X).max() < 40
    assert np.abs(project_pelvis_x(moving_avatar) - MOVING_PERSON_X).max() < 40

    camera = make_front_camera(200)
    for avatar, expected_shirt_gray in ((static_avatar, 0.35), (moving_avatar, 0.65)):
        x, y = camera.project(avatar.skeleton.joints[JOINT["spine2"]]).int()
        shirt_grays = avatar.render(camera).color[y - 8 : y + 8, x - 8 : x + 8].mean(2)
        assert (shirt_grays - expected_shirt_gray).abs().max() < 0.15

    avatar_paths = [str(tmp_path / f"team-{number}.avatar") for number in (1, 2)]
    image_path = tmp_path / "a.png"
    main(["render", *avatar_paths, "--motion", "own", "--frame", "2", "--background", "#969696", "-o", str(image_path)])
    rendered = torch.tensor(np.array(Image.open(image_path))) / 255
    assert compute_psnr(rendered, torch.tensor(frames[2]) / 255) > 30


def test_identically_dressed_people_get_separate_tracks(sprites, tmp_path):
    frames = [composite_people((sprite, 250, 0.8), (sprite, 700, 0.8)) for sprite in sprites[:3]]
    people = detect_frames(open_capture(write_video(tmp_path / "in.mp4", frames)), range(3), "all")
    centers_x = [[detection.box.center_px[0] for detection in detections.values()] for [detections] in people]
    np.testing.assert_allclose(sorted(centers_x), [[250] * 3, [700] * 3], atol=25)
