"""`Evaluator` does not count the parts of a person that other people occlude."""

from pathlib import Path

import numpy as np
import pytest
import torch

from splatkin import Motion, Pose
from splatkin.capture import Capture, Frame, Stream
from splatkin.render import to_uint8
from splatkin.train.evaluation import Evaluator
from splatkin_dev.samples import make_front_camera, make_toy_avatar

SIZE_PX = 128


def make_capture(image, mask):
    frames = [Frame(0, image, 255 * mask.astype(np.uint8))]
    stream = Stream(Path("scene"), ["0"], np.zeros(1), 30, SIZE_PX, SIZE_PX, lambda _: iter(frames), [], has_masks=True)
    return Capture((stream,))


@pytest.mark.parametrize("fit_poses", [False, True])
def test_score_frames_excludes_pixels_of_other_people(fit_poses):
    avatar = make_toy_avatar()
    camera = make_front_camera(SIZE_PX)
    pose = avatar.skeleton.make_rest_pose()
    motion = Motion(Pose.stack([pose]), 30.0, torch.ones(1, dtype=torch.bool), avatar.body)
    rendering = avatar.render(camera, pose)
    image = to_uint8(rendering.color)
    person_mask = rendering.alpha.numpy() > 0.5
    occluder_mask = np.zeros_like(person_mask)
    occluder_mask[SIZE_PX // 3 :, SIZE_PX // 2 :] = True
    occluded_image = np.where(occluder_mask[:, :, None], np.uint8([200, 0, 0]), image)

    def measure_psnr(capture, all_people):
        evaluator = Evaluator(avatar, motion, [camera], 1, torch.device("cpu"))
        [scores] = evaluator.score_frames(capture, [{}], None, None, fit_poses, all_people)[0]
        offsets_px = camera.project(avatar.pose(evaluator.poses[0]).means) - camera.project(avatar.pose(pose).means)
        assert offsets_px.norm(dim=1).mean() < 1
        return scores.psnr

    unoccluded_psnr = measure_psnr(make_capture(image, person_mask), None)
    occluded_psnr = measure_psnr(
        make_capture(occluded_image, person_mask & ~occluder_mask),
        make_capture(occluded_image, person_mask | occluder_mask),
    )
    # The occluder covers less than half of the person, which removes less than half of the squared error.
    assert unoccluded_psnr <= occluded_psnr < unoccluded_psnr + 3
