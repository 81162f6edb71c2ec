"""Training sets built from observations and tracks."""

from pathlib import Path

import numpy as np

from splatkin import Pose
from splatkin.body import JOINT
from splatkin.camera import CameraTrajectory
from splatkin.capture import Frame, Matte, Stream
from splatkin.io.images import downscale_image
from splatkin.perception import StreamObservations
from splatkin.track import PersonTrack, SceneTrack
from splatkin.train import PRESETS, build_training_sets
from splatkin_dev.samples import make_front_camera


def test_close_ups_keep_full_resolution_when_mattes_are_downscaled(body):
    image = np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)
    camera = make_front_camera(900)
    stream = Stream(Path(), [""], np.zeros(1), 25, 900, 900, lambda _: iter([Frame(0, image)]), [])
    matte = Matte(0, 0, np.dstack([downscale_image(image, 3), np.full((300, 300), 255, np.uint8)]))
    observations = StreamObservations(stream, [0], {}, mattes={0: matte}, downscale_factor=3)
    skeleton = body.build_skeleton(body.get_mean_shape())
    track = PersonTrack([0], Pose.stack([skeleton.make_rest_pose()]), body.get_mean_shape(), [0])
    scene = SceneTrack(body, (track,), (CameraTrajectory.from_camera(camera),), stream.times_s, stream.fps)

    [dataset] = build_training_sets([(observations,)], scene, PRESETS["standard"])

    [view] = dataset.views
    assert view.rgba.shape == (300, 300, 4)
    for close_up, name in zip(view.close_ups, ("left_eye", "right_eye", "left_middle1", "right_middle1"), strict=True):
        position = skeleton.joints[JOINT[name]]
        x, y = camera.project(position).int()
        crop_x, crop_y = close_up.camera.project(position).int()
        actual = close_up.rgba[crop_y - 9 : crop_y + 9, crop_x - 9 : crop_x + 9, :3]
        assert np.array_equal(actual, image[y - 9 : y + 9, x - 9 : x + 9])
