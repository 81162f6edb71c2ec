"""Measure the time and size of each export, the time to render video, and the PSNR of splat files and the player."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from splatkin import Avatar, Motion, export_avatar, render_avatars
from splatkin.render import build_motion_sequence
from splatkin.render.cameras import compute_camera_path, make_portrait_camera
from splatkin_dev.browser import Player, launch_chromium
from splatkin_dev.samples import compute_psnr
from splatkin_dev.splat_oracle import render_splat_file
from splatkin_dev.timing import measure_best_ms, measure_yardstick_ms

MOTION_NAME = "dance"
FRAME = 70
AZIMUTH_COUNT = 8
POSE_OPTIONS = {"motion": MOTION_NAME, "frame": FRAME}
EXPORT_OPTIONS: dict[str, dict[str, Any]] = {
    "posed.ply": POSE_OPTIONS,
    "flat.ply": POSE_OPTIONS | {"flat_colors": True},
    "posed.spz": POSE_OPTIONS,
    "splats.glb": {"motion": MOTION_NAME},
    "page.html": {},
    "mesh.glb": {"motion": MOTION_NAME, "mesh": True},
}


def main(data_directory: Path, avatar_path: Path, output_directory: Path, /) -> None:
    """Run the export benchmark.

    Args:
        data_directory: The directory that contains bench/.
        avatar_path: An avatar of standard quality.
        output_directory: The directory for the exported files.
    """
    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    avatar = Avatar.load(avatar_path)
    print(f"A yardstick is {yardstick_ms:.1f} ms; the avatar is {avatar_path.stat().st_size / 1e6:.1f} MB")
    for name, options in EXPORT_OPTIONS.items():
        path = output_directory / name
        elapsed_ms = measure_best_ms(partial(export_avatar, avatar_path, path, **options), run_count=1)
        size_mb = path.stat().st_size / 1e6
        print(f"{name}: {elapsed_ms / 1e3:.2f} s, {elapsed_ms / yardstick_ms:.0f} yardsticks, {size_mb:.1f} MB")

    motion = avatar.staged(Motion.load(MOTION_NAME))
    for view in ("follow", "face"):
        render = partial(render_avatars, avatar_path, output_directory / f"{view}.mp4", motion=MOTION_NAME, view=view)
        frame_ms = measure_best_ms(render, run_count=1) / len(motion)
        print(f"{view}.mp4: {frame_ms:.1f} ms, {frame_ms / yardstick_ms:.1f} yardsticks per frame")

    row_sequence = build_motion_sequence([avatar] * 10, [motion], make_portrait_camera(1920, 1080), "fixed")
    frame_ms = measure_best_ms(partial(row_sequence.render_frame, FRAME), run_count=10)
    print(f"ten in a row at 1080p: {frame_ms:.1f} ms, {frame_ms / yardstick_ms:.1f} yardsticks per frame")

    posed = avatar.pose(motion[FRAME])
    joints = avatar.skeleton.posed_joints(motion.poses[[FRAME] * AZIMUTH_COUNT])[None]
    orbit = compute_camera_path("orbit", joints, 1, make_portrait_camera(1080, 1080))
    cameras = [orbit[index] for index in range(AZIMUTH_COUNT)]
    for name in ("posed.ply", "flat.ply", "posed.spz"):
        for antialias in (True, False):
            psnrs = [
                compute_psnr(render_splat_file(output_directory / name, camera, antialias), posed.render(camera).color)
                for camera in cameras
            ]
            print(f"{name}, {antialias=}: {np.mean(psnrs):.1f} dB, minimum {min(psnrs):.1f}")

    with launch_chromium() as browser:
        url = (output_directory / "page.html").absolute().as_uri()
        player = Player(browser, url, 720, 720, reduced_motion="reduce")
        player.page.select_option("#motion", label=MOTION_NAME)
        player.set_white_background()
        player.set_frame(FRAME)
        player.drag_mouse(-90, 20)
        print(f"player: {compute_psnr(player.read_canvas(), posed.render(player.get_camera()).color):.1f} dB")


if __name__ == "__main__":
    tyro.cli(main)
