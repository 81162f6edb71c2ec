"""Select one person of a capture that lists every person's poses and has one mask for all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch

from splatkin.arrays import Array
from splatkin.body import JOINT, JOINT_NAMES, PARENTS
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import get_part_name
from splatkin.camera import Camera
from splatkin.capture.model import Capture, Frame, Stream
from splatkin.errors import SplatkinError

# The radius of the capsule around the bone that ends at each joint.
_RADII_M = {
    "spine1": 0.12,
    "spine2": 0.12,
    "spine3": 0.12,
    "neck": 0.09,
    "jaw": 0.09,
    "hip": 0.09,
    "knee": 0.07,
    "middle1": 0.03,
}
_DEFAULT_RADIUS_M = 0.045
_BONES = [*range(1, JOINT["left_eye"]), JOINT["left_middle1"], JOINT["right_middle1"]]
_DIAMETERS_M = np.array([2 * _RADII_M.get(get_part_name(JOINT_NAMES[joint]), _DEFAULT_RADIUS_M) for joint in _BONES])
_NEAR_PLANE_M = 0.3


def resolve_person_index(capture: Capture, person: int | None) -> int:
    """Return the index into the capture's listed people for `person`, which counts from 1."""
    count = len(capture.primary.people)
    if person is None and count > 1:
        raise SplatkinError(f"{capture.primary.path} has {count} people. Pick one with --person.")
    if person is not None and not 1 <= person <= count:
        raise SplatkinError(f"There is no person {person}. Choose from 1 to {count}.")
    return (person or 1) - 1


def select_person(capture: Capture, person: int | None) -> Capture:
    """Restrict the masks and the motion to `person`, from 1. A capture that lists no people is returned as it is."""
    people = capture.primary.people
    if not people:
        return capture
    person_index = resolve_person_index(capture, person)
    joints = torch.stack([(motion.skeleton or MEAN_SKELETON).posed_joints(motion.poses) for motion in people], 1)

    def select_in_stream(stream: Stream) -> Stream:
        def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
            for frame in stream.read(indices):
                assert frame.mask is not None and stream.camera
                labels = _render_person_labels(joints[frame.index], stream.camera)
                yield replace(frame, mask=frame.mask * (labels == person_index + 1))

        return replace(stream, motion=people[person_index], read=read_frames if len(people) > 1 else stream.read)

    return capture.map_streams(select_in_stream)


def _render_person_labels(joints: torch.Tensor, camera: Camera) -> Array:
    """Draw (people, J, 3) `joints` as capsules. Return the (H, W) label, from 1, of the frontmost or nearest person."""
    endpoints = torch.stack([joints[:, _BONES], joints[:, [PARENTS[joint] for joint in _BONES]]], 2)
    endpoints_px = camera.project(endpoints).clamp(-3e4, 3e4).int().numpy()
    depths_m = camera.compute_depths(endpoints).mean(2).numpy()
    labels = np.zeros((camera.height, camera.width), np.uint8)
    for person, bone in zip(*np.unravel_index(np.argsort(-depths_m, None), depths_m.shape), strict=True):
        if depths_m[person, bone] > _NEAR_PLANE_M:
            diameter_px = _DIAMETERS_M[bone] * float(camera.intrinsic[0, 0]) / depths_m[person, bone]
            start, end = endpoints_px[person, bone].tolist()
            cv2.line(labels, start, end, (int(person) + 1,), int(diameter_px) + 1)
    # OpenCV numbers the drawn pixels in row-major order, from 1.
    _, nearest_pixel_numbers = cv2.distanceTransformWithLabels(
        (labels == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.append(np.uint8(0), labels[labels > 0])[nearest_pixel_numbers]
