"""Train on six cameras of a scene from court.py, and score the seventh: on the same frames, and on novel poses."""

import resource
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
import tyro

from splatkin import Avatar, Motion, create_all
from splatkin.capture import Capture, open_capture
from splatkin.capture.people import select_person
from splatkin.render import build_motion_sequence, write_images
from splatkin.train import PRESETS
from splatkin_dev.timing import measure_best_ms, measure_yardstick_ms

SETTINGS = replace(PRESETS["draft"], views=84, splats=15_000, steps=1200, close_ups=False, expressions=False)


def measure_box_psnr(
    avatars: list[Avatar], motions: Sequence[Motion], capture: Capture, image_path: Path, is_training_motion: bool
) -> float:
    """Return the mean PSNR over the frames and players of `capture`, each in the bounding box of the player's mask.

    The last frame is written to `image_path`, with its render below it.
    """
    stream = capture.primary
    assert stream.camera
    sequence = build_motion_sequence(avatars, motions, stream.camera, None)
    sequence = replace(sequence, replay_indices=tuple(range(len(avatars))) if is_training_motion else ())
    frame_indices = range(len(stream))
    player_readers = [select_person(capture, index + 1).primary.read(frame_indices) for index in range(len(avatars))]
    psnrs = []
    for frame, *player_frames in zip(stream.read(frame_indices), *player_readers, strict=True):
        target = torch.from_numpy(frame.image) / 255
        rendered = sequence.render_frame(frame.index, target[0, 0])  # The court has a uniform color.
        for player_frame in player_frames:
            assert player_frame.mask is not None
            if player_frame.mask.any():
                left, top, width, height = cv2.boundingRect(player_frame.mask)
                errors = (rendered - target)[top : top + height, left : left + width]
                psnrs.append(-10 * errors.square().mean().log10())
    write_images(image_path, [torch.cat([target, rendered])])
    return float(np.mean(psnrs))


def main(data_directory: Path, scenes_directory: Path, player_count: int, /, occlusion: bool = True) -> None:
    """Print one table row: PSNR on the novel view and on novel poses, training time, memory and rendering time.

    Args:
        data_directory: The directory that contains bench/.
        scenes_directory: The output of court.py. The avatars and images are also written there.
        player_count: Selects the scene with this many players.
        occlusion: Learn the time-varying occlusion factor.
    """
    scene_directory = scenes_directory / f"players-{player_count}"
    stem = f"{player_count}-{occlusion}"
    settings = replace(SETTINGS, time_occlusion=occlusion)
    start_time = time.process_time()
    create_all(scene_directory, scenes_directory / f"{stem}.avatar", quality=settings)
    duration_s = time.process_time() - start_time
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    avatars = [Avatar.load(scenes_directory / f"{stem}-{index + 1}.avatar") for index in range(player_count)]
    training_motions = [avatar.motion for avatar in avatars]
    novel_view = open_capture(scene_directory, "test")
    novel_poses = open_capture(scenes_directory / f"novel-{player_count}", "all")
    view_psnr = measure_box_psnr(
        avatars, training_motions, novel_view, scenes_directory / f"{stem}-view.png", is_training_motion=True
    )
    pose_psnr = measure_box_psnr(
        avatars,
        novel_poses.primary.people,
        novel_poses,
        scenes_directory / f"{stem}-pose.png",
        is_training_motion=False,
    )

    camera = novel_view.primary.camera
    assert camera
    sequence = build_motion_sequence(avatars, training_motions, camera.resize_to_fit(1920, 1080), None)
    frame_ms = measure_best_ms(lambda: sequence.render_frame(0), run_count=10)
    yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
    print(
        f"| {player_count} | {occlusion} | {view_psnr:.1f} | {pose_psnr:.1f} | {duration_s:.0f} | {peak_gb:.1f} "
        f"| {frame_ms:.0f} ({frame_ms / yardstick_ms:.1f}) |"
    )


if __name__ == "__main__":
    tyro.cli(main)
