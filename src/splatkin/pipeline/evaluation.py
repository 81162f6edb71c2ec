"""The `evaluate` command: score a saved avatar against footage."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from splatkin.avatar import Avatar
from splatkin.body import Pose, load_body
from splatkin.capture import Capture, open_capture
from splatkin.capture.people import select_person
from splatkin.errors import SplatkinError
from splatkin.io.write import check_output_directory, check_output_file
from splatkin.metrics.lpips import LPIPS
from splatkin.metrics.pixelwise import SSIM_WINDOW
from splatkin.metrics.scores import Scores
from splatkin.option_types import Net, Variant
from splatkin.perception import Detections, Selection, detect_people, pair_cameras
from splatkin.perception.observations import make_no_person_error
from splatkin.perception.underexposure import apply_gain
from splatkin.pipeline.models import load_models
from splatkin.pipeline.options import EvaluateOptions
from splatkin.pipeline.render import downscale_camera
from splatkin.pipeline.signatures import expand_options
from splatkin.pipeline.stages import estimate_motion, get_given_motion
from splatkin.render.output import write_named_frames
from splatkin.splat.device import choose_device
from splatkin.train.evaluation import Evaluator


@expand_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Scores:
    """Render the avatar in the person's pose in each frame, and compare whole frames on white."""
    device = choose_device(options.device)
    avatar = Avatar.load(options.avatar)
    unselected = open_capture(Path(options.footage), options.split)
    capture = select_person(unselected, options.person)
    if options.renders is not None:
        check_output_directory(Path(options.renders), capture.primary.frame_files)
    if options.save_motion is not None:
        input_files = [*capture.primary.files, *([] if options.body is None else [Path(options.body)])]
        check_output_file(Path(options.save_motion), input_files, [".npz"])
    metric = _load_lpips(options.net, options.variant)
    body = None if options.body is None else load_body(options.body)
    models = options.models or load_models()
    capture = pair_cameras(capture, models.detector)
    primary = capture.primary

    motion = get_given_motion(capture)
    person_detections: Sequence[Detections] = [{} for _ in capture.streams]
    if not (motion and primary.has_masks):
        selection = Selection(options.person, keep_all_masks=not primary.has_masks)
        detections = detect_people(capture, selection, models.detector)
        person_detections = detections.people[0]
        motion = motion or estimate_motion(capture, detections, body, models, primary.times_s, avatar=avatar)
        capture = Capture(tuple(map(apply_gain, capture.streams, detections.gains)))  # As it was for training.
    motion = avatar.adopt(motion)
    assert motion.camera
    cameras = [stream.camera or motion.camera for stream in capture.streams]
    downscaled = [downscale_camera(camera, options.downscale, min_side_px=len(SSIM_WINDOW)) for camera in cameras]
    min_side_px = min(min(camera.width, camera.height) for camera in downscaled)
    if metric and min_side_px < metric.min_size_px:
        message = f"No LPIPS: it needs images of at least {metric.min_size_px} pixels a side, got {min_side_px}."
        warnings.warn(message, stacklevel=3)
        metric = None

    evaluator = Evaluator(avatar, motion, cameras, options.downscale, device)
    all_people = unselected if len(primary.people) > 1 else None
    scores = evaluator.score_frames(capture, person_detections, models.matting, metric, options.fit_poses, all_people)
    if not scores:
        raise make_no_person_error(primary)
    if options.renders is not None:
        named_frames = (
            (name, evaluator.render_frame(stream_index, frame_index))
            for stream_index, stream in enumerate(capture.streams)
            for frame_index, name in enumerate(stream.names)
        )
        write_named_frames(Path(options.renders), named_frames)
    if options.save_motion is not None:
        valid = torch.tensor([index in scores for index in range(len(capture))])
        replace(motion, poses=Pose.stack(evaluator.poses), valid=valid).save(options.save_motion)
    return Scores.average([stream_scores for frame_scores in scores.values() for stream_scores in frame_scores])


def _load_lpips(net: Net | None, variant: Variant) -> LPIPS | None:
    """With the default `net`, missing weights give a warning, so that an offline machine still gets PSNR and SSIM."""
    try:
        return LPIPS(net, variant)
    except SplatkinError as error:
        if net:
            raise
        warnings.warn(f"No LPIPS. {error}", stacklevel=4)
        return None
