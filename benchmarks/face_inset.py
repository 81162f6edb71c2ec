"""Score an avatar's face before and after `inset face`, from angles that differ from those of the photos."""

import time
from pathlib import Path

import cv2
import torch
import tyro

from splatkin import LPIPS, Avatar, Camera, Pose, create, inset_face
from splatkin.metrics.scores import Scores
from splatkin.render import write_images
from splatkin.train import PRESETS, fit_pose
from splatkin.train.views import TrainingView
from splatkin_dev.timing import measure_yardstick_ms
from splatkin_dev.tracked_views import build_tracked_views

PHOTO_SETS = {"one photo": ("front",), "three photos": ("front", "left", "right")}
MAX_TEST_FRAMES = 100
WHITE = torch.ones(3)


def load_test_views(scene_directory: Path, avatar: Avatar) -> list[tuple[TrainingView, Pose]]:
    """Return each ground-truth close-up, with the pose that fits `avatar` to the full-body frame of the same moment."""
    test_set = build_tracked_views(scene_directory / "test", MAX_TEST_FRAMES, PRESETS["standard"], avatar.shape)
    test_views = []
    for index, body_view in enumerate(test_set.views):
        bgra = cv2.imread(str(scene_directory / f"close/{index}.png"), cv2.IMREAD_UNCHANGED)
        assert bgra is not None, f"cannot read close/{index}.png in {scene_directory}"
        premultiplied_rgba = cv2.cvtColor(cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGBA), cv2.COLOR_RGBA2mRGBA)
        camera = Camera.load(scene_directory / f"close/{index}.npz")
        pose = fit_pose(avatar, test_set.poses[index], [body_view.to_coarse()])
        test_views.append((TrainingView(torch.from_numpy(premultiplied_rgba), camera), pose))
    return test_views


def score_avatar(name: str, avatar: Avatar, test_views: list[tuple[TrainingView, Pose]], metric: LPIPS) -> torch.Tensor:
    """Print a table row of the scores of `avatar`, and return its renders side by side."""
    renders = []
    face_scores = []
    head_scores = []
    for view, initial_pose in test_views:
        pose = fit_pose(avatar, initial_pose, [view.downscale(2)])
        rendered = avatar.render(view.camera, pose).color
        target = view.composite_over(WHITE)
        # The central half, 17 cm across, is the face. The whole image includes the hair, the neck and the collar.
        center = slice(len(rendered) // 4, -len(rendered) // 4)
        face_scores.append(Scores.from_images(rendered[center, center], target[center, center], metric))
        head_scores.append(Scores.from_images(rendered, target, metric))
        renders.append(rendered)
    cells = [f"{scores.psnr:.1f} / {scores.lpips:.3f}" for scores in map(Scores.average, (face_scores, head_scores))]
    print(f"| {name} | {' | '.join(cells)} | {len(avatar.splats.means):,} |", flush=True)
    return torch.cat(renders, 1)


def main(data_directory: Path, scene_directory: Path, /) -> None:
    """Score the avatar of a scene with no photo, with one and with three.

    Args:
        data_directory: The directory that contains bench/.
        scene_directory: The output of face_scenes.py. The avatars and an image of their faces are written there.
    """
    original_path = scene_directory / "standard.avatar"
    if not original_path.exists():
        create(scene_directory / "train", original_path)
    original = Avatar.load(original_path)
    test_views = load_test_views(scene_directory, original)
    metric = LPIPS()
    image_rows = [score_avatar("before", original, test_views, metric)]
    for name, photo_names in PHOTO_SETS.items():
        output_path = scene_directory / f"{name}.avatar"
        start_time = time.perf_counter()
        inset_face(original_path, [scene_directory / f"{photo_name}.jpg" for photo_name in photo_names], output_path)
        duration_s = time.perf_counter() - start_time
        yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
        image_rows.append(score_avatar(name, Avatar.load(output_path), test_views, metric))
        size_mb = output_path.stat().st_size / 1e6
        print(f"{duration_s:.0f} s, {1e3 * duration_s / yardstick_ms:.0f} yardsticks, {size_mb:.1f} MB")
    image_rows.append(torch.cat([view.composite_over(WHITE) for view, _ in test_views], 1))
    write_images(scene_directory / "faces.png", [torch.cat(image_rows)])


if __name__ == "__main__":
    tyro.cli(main)
