"""The `track` command: footage to a motion."""

from dataclasses import replace
from pathlib import Path

from splatkin.body import load_body
from splatkin.capture import open_capture
from splatkin.capture.people import select_person
from splatkin.errors import SplatkinError
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.io.write import check_output_file
from splatkin.motion import Motion
from splatkin.motion.bvh import write_bvh
from splatkin.perception import Selection, detect_people, pair_cameras
from splatkin.pipeline.live import LiveTracker
from splatkin.pipeline.models import load_models
from splatkin.pipeline.options import TrackOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.pipeline.stages import estimate_motion
from splatkin.progress import track_progress
from splatkin.render.capture_overlay import iter_overlay_frames
from splatkin.render.output import write_frames
from splatkin.track import get_method


@expand_options(TrackOptions)
def track_motion(options: TrackOptions) -> Motion:
    """Track one person. The motion has a pose for each frame, and is not `valid` where the person was not seen."""
    method = get_method(options.adapt)
    capture = select_person(open_capture(Path(options.footage)).trim(options.start, options.end), options.person)
    person = None if capture.primary.people else options.person  # The masks then show only that person.
    capture = capture.map_streams(lambda stream: replace(stream, motion=None, people=()))
    input_files = [*capture.primary.files, *(Path(path) for path in (options.camera, options.body) if path is not None)]
    for path, suffixes in ((options.output, [".npz", ".bvh"]), (options.overlay, [".mp4", ".gif"])):
        if path is not None:
            check_output_file(Path(path), input_files, suffixes)
    if options.online and options.body is not None:
        raise SplatkinError("Online tracking supports only the default body. Leave out --body or --online.")
    if options.online and len(capture.streams) > 1:
        raise SplatkinError(
            f"Online tracking supports one camera, got {len(capture.streams)}. Leave out --online, or give one video."
        )
    if options.camera is not None:
        capture = capture.load_calibration(Path(options.camera))

    models = options.models or load_models()
    capture = pair_cameras(capture, models.detector)
    stream = capture.primary
    cache = NO_CACHE
    if options.online:
        motion = LiveTracker(stream.camera, person=person, adapt=method, models=models).track_stream(stream)
    else:
        body = None if options.body is None else load_body(options.body)
        if not options.models:  # The cache key cannot identify a caller's models.
            cache = StageCache.from_inputs(
                input_files, stream.names, options.start, options.end, options.person, method, options.refinement
            )
        detections = detect_people(capture, Selection(person), models.detector, cache)
        motion = estimate_motion(capture, detections, body, models, stream.times_s, method, options.refinement, cache)

    if options.output is not None and Path(options.output).suffix.lower() == ".bvh":
        _save_bvh(Path(options.output), motion)
    elif options.output is not None:
        motion.save(options.output)
    if options.overlay is not None:
        frames = track_progress(iter_overlay_frames(capture, motion), "Drawing the overlay", len(capture))
        write_frames(options.overlay, frames, stream.fps)
    cache.clear()
    return motion


def _save_bvh(path: Path, motion: Motion) -> None:
    """BVH needs a constant frame rate, so `motion` is resampled to its mean rate."""
    assert motion.skeleton
    write_bvh(path, motion.skeleton, motion.resampled(motion.fps).compute_ground_poses(), motion.fps)
