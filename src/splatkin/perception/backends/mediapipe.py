"""A `KeypointDetector` made of MediaPipe's body, hand and face networks."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import expit

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.body.landmarks import LANDMARK
from splatkin.perception.backends.litert import LiteRTNetwork
from splatkin.perception.box import RotatedBox
from splatkin.perception.detection import Detection

# MediaPipe's index of the left keypoint of each pair. The right one follows it.
_LEFT_INDICES = {
    "ear": 7, "shoulder": 11, "elbow": 13, "wrist": 15, "pinky": 17, "index": 19, "hip": 23, "knee": 25, "ankle": 27,
    "heel": 29, "big_toe": 31,
}  # fmt: skip
_INDEX = {"nose": 0, "left_eye": 2, "right_eye": 5}
_INDEX |= {f"left_{part}": index for part, index in _LEFT_INDICES.items()}
_INDEX |= {f"right_{part}": index + 1 for part, index in _LEFT_INDICES.items()}
_BODY_INDICES = [_INDEX[name] for name in landmarks.BODY_NAMES]
_BODY_KEYPOINT_COUNT = 33  # The body network's next two points are the center and the top of the next box.
# Landmark indices in the face mesh.
_NOSE_TIP = 4
_FOREHEAD = 10
_CHIN = 152

_MIN_SCORE = 0.5
_MIN_WRIST_VISIBILITY = 0.3
_TILE_FRACTION = 0.6  # Of the image's longer side.
_MAX_BOX_ITERATIONS = 3
_BOX_TOLERANCE = 0.03
_HAND_RADIUS_M = 0.22  # Half the side of the search box.
_FACE_RADIUS_M = 0.15
_MAX_WRIST_ERROR_M = 0.08  # Between the body network and the hand network.
_MAX_NOSE_ERROR_M = 0.05


def _build_anchors(*grids: tuple[int, int]) -> Array:
    """Return SSD anchor centers from 0 to 1. Each of `grids` is (cells per side, anchors per cell)."""
    return np.array(
        [((x + 0.5) / size, (y + 0.5) / size) for size, count in grids for y, x, _ in np.ndindex(size, size, count)]
    )


_BODY_ANCHORS = _build_anchors((28, 2), (14, 2), (7, 6))
_FACE_ANCHORS = _build_anchors((16, 2), (8, 6))


class MediaPipeDetector:
    """Each network loads on first use. An instance is not thread-safe."""

    @cached_property
    def _body_detector(self) -> LiteRTNetwork:
        return LiteRTNetwork("pose_detection", min_input=-1)

    @cached_property
    def _body_network(self) -> LiteRTNetwork:
        return LiteRTNetwork("pose_landmark_full")

    @cached_property
    def _hand_box_network(self) -> LiteRTNetwork:
        return LiteRTNetwork("hand_recrop")

    @cached_property
    def _hand_network(self) -> LiteRTNetwork:
        return LiteRTNetwork("hand_landmark_full")

    @cached_property
    def _face_detector(self) -> LiteRTNetwork:
        return LiteRTNetwork("face_detection_short_range", min_input=-1)

    @cached_property
    def _face_network(self) -> LiteRTNetwork:
        return LiteRTNetwork("face_landmark")

    def detect_boxes(self, image: Array, tiled: bool) -> list[RotatedBox]:
        proposals = []
        for tile in _list_tiles(image, tiled):
            regressions, logits = self._body_detector(image, tile)
            is_confident = expit(logits[:, 0]) > _MIN_SCORE
            offsets = regressions[is_confident, 4:8].reshape(-1, 2, 2) / self._body_detector.side_px
            proposals.append(tile.to_image(offsets + _BODY_ANCHORS[is_confident, None]))
        hips_px, tops_px = np.concatenate(proposals).swapaxes(0, 1)
        # Non-maximum suppression: average the proposals near the largest, and repeat with the rest.
        boxes = []
        while len(hips_px):
            sizes_px = np.linalg.norm(tops_px - hips_px, axis=1)
            is_near = np.linalg.norm(hips_px - hips_px[sizes_px.argmax()], axis=1) <= 0.25 * sizes_px.max()
            boxes.append(_make_body_box(hips_px[is_near].mean(0), tops_px[is_near].mean(0)))
            hips_px, tops_px = hips_px[~is_near], tops_px[~is_near]
        return boxes

    def detect_body(self, image: Array, box: RotatedBox, max_iterations: int = _MAX_BOX_ITERATIONS) -> Detection | None:
        """The network is accurate only in the box that it predicts, so it runs again while that differs from `box`."""
        for _ in range(max_iterations):
            detection = self._run_body_network(image, box)
            if detection is None or detection.next_box.compute_distance(box) < _BOX_TOLERANCE:
                break
            box = detection.next_box
        return detection

    def detect_hands_and_face(self, image: Array, detection: Detection) -> Detection:
        keypoints_px = detection.keypoints_px.astype(np.float32)
        confidence = detection.confidence.copy()
        for side, rows in (("left", landmarks.LEFT_HAND), ("right", landmarks.RIGHT_HAND)):
            box = detection.part_boxes.get(f"{side}_hand")
            if box and (hand_px := self._detect_hand(image, box)) is not None:
                error_px = math.dist(hand_px[0], detection.keypoints_px[LANDMARK[f"{side}_wrist"]])
                if error_px < _MAX_WRIST_ERROR_M / (2 * _HAND_RADIUS_M) * box.side_px:
                    keypoints_px[rows] = hand_px
                    confidence[rows] = 1
        box = detection.part_boxes.get("face")
        if box and (face_px := self.detect_face(image, box)) is not None:
            error_px = math.dist(face_px[_NOSE_TIP], detection.keypoints_px[LANDMARK["nose"]])
            if error_px <= _MAX_NOSE_ERROR_M / (2 * _FACE_RADIUS_M) * box.side_px:
                keypoints_px[landmarks.FACE] = face_px[list(landmarks.FACE_VERTICES)]
                confidence[landmarks.FACE] = 1
        confidence *= _is_inside_image(keypoints_px, image)
        return replace(detection, keypoints_px=keypoints_px, confidence=confidence, part_boxes={})

    def detect_faces(self, image: Array) -> list[Array]:
        """A face must span at least a tenth of `image`."""
        faces: list[Array] = []
        for tile in _list_tiles(image, tiled=True):
            regressions, logits = self._face_detector(image, tile)
            regressions = regressions / self._face_detector.side_px
            for anchor in np.argsort(-logits[:, 0])[: (expit(logits) > _MIN_SCORE).sum()]:
                points = regressions[anchor, :8].reshape(4, 2) + _FACE_ANCHORS[anchor]
                center_px, _, right_eye_px, left_eye_px = tile.to_image(points)
                x, y = (left_eye_px - right_eye_px) / max(math.dist(left_eye_px, right_eye_px), 1e-6)
                box = RotatedBox(center_px, 0.75 * regressions[anchor, 2] * tile.side_px * np.array([y, -x]))
                is_duplicate = any((abs(face.mean(0) - center_px) < np.ptp(face, axis=0) / 2).all() for face in faces)
                if not is_duplicate and (face_px := self.detect_face(image, box)) is not None:
                    faces.append(face_px)
        return sorted(faces, key=lambda face_px: -np.ptp(face_px, axis=0).max())

    def detect_face(self, image: Array, box: RotatedBox) -> Array | None:
        """The network runs twice: its first result gives a tighter box."""
        for _ in range(2):
            outputs, logit = self._face_network(image, box)
            face_px = box.to_image(outputs.reshape(468, 3)[:, :2] / self._face_network.side_px)
            low_px, high_px = face_px.min(0), face_px.max(0)
            up_px = face_px[_FOREHEAD] - face_px[_CHIN]
            up_px = up_px * 0.75 * (high_px - low_px).max() / max(math.hypot(*up_px), 1e-6)
            box = RotatedBox((low_px + high_px) / 2, up_px)
        return face_px if expit(logit.item()) > _MIN_SCORE else None

    def _run_body_network(self, image: Array, box: RotatedBox) -> Detection | None:
        outputs, presence, mask_logits, heatmap_logits, metric_outputs = self._body_network(image, box)
        if presence[0] < _MIN_SCORE:
            return None
        outputs = outputs.reshape(39, 5)
        points_px = box.to_image(_refine_with_heatmaps(outputs[:, :2] / self._body_network.side_px, heatmap_logits))
        points_px, (hips_px, top_px, *_) = np.split(points_px, [_BODY_KEYPOINT_COUNT])
        x, y = box.up_px / (box.side_px / 2)
        points_m = metric_outputs.reshape(39, 3)[:_BODY_KEYPOINT_COUNT] @ np.array([[-y, x, 0], [-x, -y, 0], [0, 0, 1]])
        visibility = expit(outputs[:_BODY_KEYPOINT_COUNT, 3]) * expit(outputs[:_BODY_KEYPOINT_COUNT, 4])

        keypoints_px = np.zeros((landmarks.COUNT, 2))
        keypoints_px[landmarks.BODY] = points_px[_BODY_INDICES]
        confidence = np.zeros(landmarks.COUNT, np.float32)
        confidence[landmarks.BODY] = visibility[_BODY_INDICES]
        return Detection(
            keypoints_px,
            confidence * _is_inside_image(keypoints_px, image),
            body_keypoints_m=points_m[_BODY_INDICES].astype(np.float32),
            mask=(255 * expit(mask_logits[:, :, 0])).round().astype(np.uint8),
            box=box,
            predicted_box=_make_body_box(hips_px, top_px),
            part_boxes=_make_part_boxes(points_px, points_m, visibility, box),
        )

    def _detect_hand(self, image: Array, search_box: RotatedBox) -> Array | None:
        """Return (21, 2) pixels. `search_box` is loose, with the fingers upwards."""
        points = self._hand_box_network(image, search_box)[0].reshape(2, 2) / self._hand_box_network.side_px
        center_px, bottom_px = search_box.to_image(points)
        box = RotatedBox(center_px + 0.2 * (center_px - bottom_px), center_px - bottom_px)
        outputs, presence, *_ = self._hand_network(image, box)
        if not presence[0] > _MIN_SCORE:
            return None
        return box.to_image(outputs.reshape(21, 3)[:, :2] / self._hand_network.side_px)


def _list_tiles(image: Array, tiled: bool) -> list[RotatedBox]:
    """Return a box around the whole `image`, and with `tiled` also overlapping boxes that cover it."""
    height, width = image.shape[:2]
    whole = RotatedBox(np.array([width, height]) / 2, np.array([0, -max(width, height) / 2]))
    if not tiled:
        return [whole]
    radius_px = _TILE_FRACTION * max(width, height) / 2
    centers = ({radius_px, size - radius_px} if size > 2 * radius_px else {size / 2} for size in (width, height))
    return [whole, *(RotatedBox(np.array(center), np.array([0, -radius_px])) for center in product(*centers))]


def _make_body_box(hips_px: Array, top_px: Array) -> RotatedBox:
    return RotatedBox(hips_px, 1.25 * (top_px - hips_px))


def _make_part_boxes(
    points_px: Array, points_m: Array, visibility: Array, body_box: RotatedBox
) -> dict[str, RotatedBox]:
    """Return search boxes for the visible hands and face, from the body network's keypoints in MediaPipe's order."""
    # The scale comes from the whole body, since foreshortening draws a part's own keypoints together.
    extent_px, extent_m = (np.linalg.norm(points - points.mean(0)) for points in (points_px, points_m[:, :2]))
    px_per_m = float(extent_px / extent_m)
    boxes = {}
    for side in ("left", "right"):
        if visibility[_INDEX[f"{side}_wrist"]] >= _MIN_WRIST_VISIBILITY:
            wrist_px, index_px, pinky_px = (points_px[_INDEX[f"{side}_{part}"]] for part in ("wrist", "index", "pinky"))
            knuckles_px = (2 * index_px + pinky_px) / 3
            up_px = _normalize_vector(knuckles_px - wrist_px) * _HAND_RADIUS_M * px_per_m
            boxes[f"{side}_hand"] = RotatedBox(knuckles_px, up_px)
    nose = _INDEX["nose"]
    ears = [_INDEX["left_ear"], _INDEX["right_ear"]]
    # Seen from behind, the face network would find a face in the hair.
    if _normalize_vector(points_m[nose] - points_m[ears].mean(0))[2] <= -0.3:
        center_px = points_px[[nose, *ears, _INDEX["left_eye"], _INDEX["right_eye"]]].mean(0)
        boxes["face"] = RotatedBox(center_px, _normalize_vector(body_box.up_px) * _FACE_RADIUS_M * px_per_m)
    return boxes


def _refine_with_heatmaps(points: Array, heatmap_logits: Array) -> Array:
    """Move each of (P, 2) `points`, from 0 to 1, to the centroid of its heatmap nearby, where that is confident."""
    side = len(heatmap_logits)
    refined = points.copy()
    for index, (column, row) in enumerate((points * side).astype(int)):
        if 0 <= column < side and 0 <= row < side:
            top, left = max(row - 3, 0), max(column - 3, 0)
            heatmap = expit(heatmap_logits[top : row + 4, left : column + 4, index])
            if heatmap.max() > _MIN_SCORE:
                x, y = (mass @ np.arange(len(mass)) / heatmap.sum() for mass in (heatmap.sum(0), heatmap.sum(1)))
                refined[index] = (left + x) / side, (top + y) / side
    return refined


def _is_inside_image(points_px: Array, image: Array) -> Array:
    return ((points_px > 0) & (points_px < image.shape[1::-1])).all(1)


def _normalize_vector(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-9)
