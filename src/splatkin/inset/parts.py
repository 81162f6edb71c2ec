"""Locate the region of a face, a hand or a pair of shoes in an image of a whole person."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import cv2
import numpy as np
import torch
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body.landmarks import LANDMARK
from splatkin.inset.face_mesh import CHIN_INDEX, FOREHEAD_INDEX, LANDMARK_INDEX_BY_KEYPOINT
from splatkin.inset.regions import Box, Region, resize_image
from splatkin.option_types import InsetShape
from splatkin.perception import Detection, RotatedBox
from splatkin.perception.detector import KeypointDetector
from splatkin.render import to_uint8

PartName = Literal["face", "left_hand", "right_hand", "shoes"]

# Images of hands and shoes have no landmarks, so their generators must use a fixed framing: centered on the mean of
# these keypoints, with this width as a fraction of the body length (from the shoulders to the ankles).
_FRAMINGS = {
    "left_hand": (("left_wrist", "left_index", "left_pinky"), 0.215),
    "right_hand": (("right_wrist", "right_index", "right_pinky"), 0.215),
    "shoes": (("left_ankle", "right_ankle", "left_heel", "right_heel"), 0.46),
}
_OUTLINE_MARGIN_FRACTION = 0.06  # Of the box's width.
_SEARCH_RADIUS_FRACTION = 0.1  # Of the box's width.
_HAIR_HEIGHT_FRACTION = 0.2  # Of the distance from the chin to the forehead.
_FACE_HEIGHT_FRACTION = 0.128  # From the chin to the forehead, as a fraction of the body length.
_FACE_BOX_FRACTION = 0.13  # The size of the face's detector box relative to the body's.


@dataclass(frozen=True, eq=False)
class PartLocator:
    """Runs `detector` on (H, W, 3) float images, such as a generator's."""

    detector: KeypointDetector

    def detect_person(self, image: Tensor) -> Detection | None:
        pixels = _convert_to_pixels(image)
        for box in self.detector.detect_boxes(pixels, tiled=True):
            person = self.detector.detect_body(pixels, box)
            if person is not None:
                return person
        return None

    def detect_face(self, image: Tensor) -> Array | None:
        """Return the (468, 2) landmarks of the face in a close-up, in pixels."""
        faces = self.detector.detect_faces(_convert_to_pixels(image))
        return faces[0] if faces else None

    def locate_region(self, part: PartName, shape: InsetShape, canvas: Tensor, inset: Tensor) -> Region | None:
        """Return the region of `canvas` in which `inset` shows `part`, or None if it is not detected.

        The region is the inset's whole box or, if `shape` is "outline", the part of the box that the person covers.
        """
        person = self.detect_person(canvas)
        if person is None:
            return None
        inset_size_px = np.array(inset.shape[1::-1])
        if part == "face":
            landmarks_px = self.detect_face(inset)
            if landmarks_px is None:
                return None
            scale, top_left_px = self._align_face(person, landmarks_px, canvas, inset)
            core = _build_head_mask(top_left_px + scale * landmarks_px, canvas)
        else:
            keypoint_names, width_fraction = _FRAMINGS[part]
            scale = width_fraction * _measure_body_length_px(person) / inset_size_px[0]
            top_left_px = _average_keypoints(person, *keypoint_names) - scale * inset_size_px / 2
            top_left_px = _refine_position(top_left_px, scale, canvas, inset)
            core = None
        box = _round_box(top_left_px, scale * inset_size_px)
        try:
            segmentation = _build_outline_mask(person, canvas, box) if shape == "outline" else None
            region = Region.from_box(box, canvas, segmentation)
        except ValueError:  # The part is outside the canvas.
            return None
        return replace(region, core=core)

    def _align_face(self, person: Detection, landmarks_px: Array, canvas: Tensor, inset: Tensor) -> tuple[float, Array]:
        """Return the scale and the top left corner that put the `landmarks_px` of `inset` on the face of `person`."""
        # The face is too small for the face detector, so its box comes from the body's keypoints.
        center_px = _average_keypoints(person, *LANDMARK_INDEX_BY_KEYPOINT)
        face_box = RotatedBox(center_px, _FACE_BOX_FRACTION * person.next_box.up_px)
        canvas_landmarks_px = self.detector.detect_face(_convert_to_pixels(canvas), face_box)
        if canvas_landmarks_px is not None:
            scale = float(canvas_landmarks_px.std(0).sum() / landmarks_px.std(0).sum())
            return scale, canvas_landmarks_px.mean(0) - scale * landmarks_px.mean(0)
        # The face is too blurred for the landmark model, which is a reason to replace it: use the body's keypoints.
        face_height_px = math.dist(landmarks_px[CHIN_INDEX], landmarks_px[FOREHEAD_INDEX])
        scale = _FACE_HEIGHT_FRACTION * _measure_body_length_px(person) / face_height_px
        top_left_px = center_px - scale * landmarks_px[list(LANDMARK_INDEX_BY_KEYPOINT.values())].mean(0)
        return scale, _refine_position(top_left_px, scale, canvas, inset)


def _convert_to_pixels(image: Tensor) -> Array:
    return to_uint8(image.clamp(0, 1).contiguous())


def _average_keypoints(person: Detection, *names: str) -> Array:
    return person.keypoints_px[[LANDMARK[name] for name in names]].mean(0)


def _measure_body_length_px(person: Detection) -> float:
    shoulders_px = _average_keypoints(person, "left_shoulder", "right_shoulder")
    ankles_px = _average_keypoints(person, "left_ankle", "right_ankle")
    return math.dist(shoulders_px, ankles_px)


def _round_box(top_left_px: Array, size_px: Array) -> Box:
    """Round a rectangle to whole pixels about its center."""
    rounded_size_px = np.maximum(size_px, 1).round()
    left, top = (top_left_px + (size_px - rounded_size_px) / 2).round()
    width, height = rounded_size_px
    return Box(int(left), int(top), int(width), int(height))


def _refine_position(top_left_px: Array, scale: float, canvas: Tensor, inset: Tensor) -> Array:
    """Correct the keypoints' error of a few pixels by template matching on edges, which ignores color differences."""
    width, height = (max(round(scale * size), 1) for size in inset.shape[1::-1])
    template = _convert_to_pixels(resize_image(inset, width, height))
    radius_px = round(_SEARCH_RADIUS_FRACTION * width)
    center_px = top_left_px.round() + (np.array([width, height]) - 1) / 2
    search_size_px = (width + 2 * radius_px, height + 2 * radius_px)
    search_area = cv2.getRectSubPix(_convert_to_pixels(canvas), search_size_px, center_px.tolist())
    scores = cv2.matchTemplate(_compute_edge_map(search_area), _compute_edge_map(template), cv2.TM_CCOEFF_NORMED)
    _, _, _, best_offset_px = cv2.minMaxLoc(scores)
    return top_left_px.round() - radius_px + best_offset_px


def _compute_edge_map(pixels: Array) -> Array:
    gradients = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return np.sqrt(gradients.max(2), dtype=np.float32)


def _build_head_mask(landmarks_px: Array, canvas: Tensor) -> Tensor:
    """Return the (H, W) mask of the face and of some hair above it."""
    hair_offset_px = _HAIR_HEIGHT_FRACTION * (landmarks_px[FOREHEAD_INDEX] - landmarks_px[CHIN_INDEX])
    hull_px = cv2.convexHull(np.vstack([landmarks_px, landmarks_px + hair_offset_px]).astype(np.int32))
    mask = cv2.fillConvexPoly(np.zeros(canvas.shape[:2], np.uint8), hull_px, [1])
    return torch.from_numpy(mask > 0).to(canvas.device)


def _build_outline_mask(person: Detection, canvas: Tensor, box: Box) -> Tensor:
    """Return the (H, W) silhouette of `person`, dilated by a margin in proportion to `box`."""
    height, width = canvas.shape[:2]
    mask = person.warp_mask(width, height)
    distances_px = cv2.distanceTransform((mask <= 127).view(np.uint8), cv2.DIST_L2, 3)
    return torch.from_numpy(distances_px <= _OUTLINE_MARGIN_FRACTION * box.width)
