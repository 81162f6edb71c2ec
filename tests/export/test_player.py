"""In headless Chromium, the player's controls work and its images match the Python renderer's."""

import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
import torch

from splatkin import Avatar, Motion, export_avatar
from splatkin.avatar.model import concatenate_posed
from splatkin.render.sequence import retarget_motions
from splatkin_dev.browser import CHROMIUM_PATH, Player, launch_chromium
from splatkin_dev.samples import compute_psnr, make_full_toy_avatar, make_toy_avatar

pytestmark = pytest.mark.skipif(not (CHROMIUM_PATH or os.environ.get("CI")), reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_player(browser, tmp_path):
    def export_and_open(avatar=None, name="me", motion=None, size=(480, 400), **page_options):
        (avatar or make_full_toy_avatar()).save(tmp_path / f"{name}.avatar")
        export_avatar(tmp_path / f"{name}.avatar", tmp_path / "me.html", motion=motion)
        return Player(browser, (tmp_path / "me.html").as_uri(), *size, **{"reduced_motion": "reduce"} | page_options)

    yield export_and_open
    for context in browser.contexts:
        context.close()


@pytest.mark.parametrize(
    ("make_avatar", "clip_name", "frame"),
    [(make_full_toy_avatar, "dance", 95), (make_full_toy_avatar, "as filmed", 1), (make_toy_avatar, "punch", 40)],
)
def test_player_matches_renderer_for_posed_avatar(open_player, tmp_path, make_avatar, clip_name, frame):
    player = open_player(make_avatar())
    player.page.select_option("#motion", label=clip_name)
    player.set_white_background()
    player.set_frame(frame)
    player.drag_mouse(110, 40)

    avatar = Avatar.load(tmp_path / "me.avatar")
    is_replay = clip_name == "as filmed"
    motion = avatar.staged(avatar.motion if is_replay else Motion.load(clip_name))
    expected = avatar.pose(motion[frame], 0.5 if is_replay else None).render(player.get_camera()).color
    assert (expected < 0.9).any(2).float().mean() > 0.05
    assert compute_psnr(player.read_canvas(), expected) > 50


def test_player_matches_renderer_for_overlapping_avatars(browser, tmp_path):
    paths = [tmp_path / "a.avatar", tmp_path / "b.avatar"]
    make_toy_avatar(seed=1, count=300).save(paths[0])
    make_full_toy_avatar().save(paths[1])
    export_avatar(paths, tmp_path / "both.html")
    player = Player(browser, (tmp_path / "both.html").as_uri(), 480, 400, reduced_motion="reduce")
    player.set_white_background()
    player.set_frame(1)

    avatars = [Avatar.load(path) for path in paths]
    motions = retarget_motions(avatars, [avatar.motion for avatar in avatars])
    posed_avatars = [avatar.pose(motion[1], 0.5) for avatar, motion in zip(avatars, motions, strict=True)]
    camera = player.get_camera()
    expected = concatenate_posed(posed_avatars, camera).render(camera).color
    assert player.get_state()["clip"] == "as filmed"
    assert compute_psnr(player.read_canvas(), expected) > 50


def test_player_pauses_and_plays_at_selected_speed(open_player):
    player = open_player(reduced_motion="no-preference")
    page = player.page
    page.wait_for_function("() => window.playerState?.frame > 3")
    page.click("#play")
    assert player.get_state()["frame"] == player.get_state()["frame"]

    # Mock the animation clock, so that the result does not depend on the rendering speed.
    page.evaluate("() => { window.requestAnimationFrame = (callback) => (window.renderAt = callback); }")
    player.set_frame(0)
    page.select_option("#speed", "0.5")
    page.keyboard.press("Tab")
    page.locator("#canvas").press("Space")
    frame = page.evaluate("() => { renderAt(1000); renderAt(1400); return playerState.frame; }")
    assert frame == pytest.approx(0.4 * 30 * 0.5)
    assert page.inner_text("#time") == "0.2 / 2.2 s"


def test_player_handles_zoom_reset_background_and_face_controls(open_player):
    player = open_player()
    initial_transform = player.get_camera().camera_from_world
    initial_image = player.read_canvas()
    player.page.mouse.move(200, 150)
    player.page.mouse.wheel(0, -400)
    player.page.wait_for_function(f"() => playerState.camera.view[11] < {float(initial_transform[2, 3]) - 0.5}")
    player.page.click("#reset")
    assert player.get_camera().camera_from_world.equal(initial_transform)

    player.page.click("[title=Dark]")
    assert initial_image[0, 0].min() > 0.8
    assert player.read_canvas()[0, 0].max() < 0.2
    player.page.locator("#color").fill("#00ff00")
    assert player.read_canvas()[0, 0].tolist() == [0, 1, 0]

    player.page.goto("about:blank")
    player.page.go_back()
    player.page.click("#face")
    assert not player.get_camera().camera_from_world.equal(initial_transform)


def test_player_handles_touch_and_fits_phone_screen(open_player):
    player = open_player(size=(340, 600), has_touch=True, is_mobile=True)
    session = player.page.context.new_cdp_session(player.page)
    initial_transform = player.get_camera().camera_from_world

    def send_gesture(start_xs, end_xs):
        for event_type, xs in (("touchStart", start_xs), ("touchMove", end_xs), ("touchEnd", [])):
            points = [{"x": x, "y": 250, "id": index} for index, x in enumerate(xs)]
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
        return player.get_camera().camera_from_world

    zoomed_transform = send_gesture([140, 200], [110, 230])
    assert torch.allclose(zoomed_transform[:3, :3], initial_transform[:3, :3])
    assert zoomed_transform[2, 3] < initial_transform[2, 3] - 1
    assert send_gesture([100], [200])[0, 2] > 0.5
    for control in player.page.locator("button, input, select").all():
        box = control.bounding_box()
        assert box["x"] >= 0
        assert box["x"] + box["width"] <= 340
        assert min(box["width"], box["height"]) >= 28


def test_player_escapes_markup_in_names(open_player, tmp_path):
    name = "<img src=x onerror=alert(1)> $script {{ script }} & <!--<script> é"
    Motion.load("walk").save(tmp_path / f"{name}.npz")
    player = open_player(name=name, motion=[tmp_path / f"{name}.npz"] * 2)
    assert player.page.inner_text("h1") == player.page.title() == player.get_state()["clip"] == name
    assert player.page.locator("#motion option").all_text_contents() == [name, f"{name} 2", "standing"]


def test_view_serves_page_on_loopback_at_secret_path(browser, tmp_path):
    make_toy_avatar().save(tmp_path / "me.avatar")
    with subprocess.Popen(
        [sys.executable, "-m", "splatkin", "view", tmp_path / "me.avatar"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"BROWSER": "true"},
        # A shell's background job ignores SIGINT, and the subprocess would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            url = process.stderr.readline().split()[1]
            assert url.startswith("http://127.0.0.1:")
            assert Player(browser, url, 200, 200, reduced_motion="reduce").get_state()["clip"] == "walk"
            with pytest.raises(urllib.error.HTTPError, match="404"):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url.rpartition("/")[0])
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
