"""Measure how well a pairing of footage with calibrated cameras triangulates, and search for the best one.

Axes: S sources, C cameras, F frames, P people per frame, K body keypoints. Errors are fractions of the person's height.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.capture.multiview import CameraRig, Pairing
from splatkin.perception.detection import Detection
from splatkin.perception.triangulation import build_ray_equations, solve_ray_equations

MAX_ERROR = 0.1  # Errors are truncated here, so that a false detection or a bystander has a bounded cost.
_INLIER_ERROR = 0.05
_DEPTH_ORDER_WEIGHT = 0.02  # The error added for depths that are uncorrelated with the detector's.
_SEED_SOURCE_COUNT = 4  # People are triangulated from each pair among this many sources.
_MAX_REASSIGNMENTS = 3
_MAX_PEOPLE = 4
_FORBIDDEN_COST = 1e6


@dataclass(frozen=True, eq=False)
class PairingFit:
    points_world: Array  # (F, K, 3): the person that most sources agree on.
    errors: Array  # (S,): the mean reprojection error of each source, or `MAX_ERROR` if it shows nobody.
    costs: Array  # (S,): `errors` plus the penalty for reversed depths.


class PairingSearch:
    """`detections[source][frame]` lists the people in a few simultaneous frames of `rig`, the most salient first."""

    def __init__(self, rig: CameraRig, detections: Sequence[Sequence[Sequence[Detection]]]) -> None:
        person_count = min(max(1, *(len(people) for frames in detections for people in frames)), _MAX_PEOPLE)
        shape = (len(rig.sources), len(detections[0]), person_count)
        keypoints_px = np.zeros((*shape, landmarks.BODY.stop, 2))
        sizes_px = np.ones(shape)
        self._weights = np.zeros((*shape, landmarks.BODY.stop))
        self._depths_m = np.zeros_like(self._weights)
        self._is_present = np.zeros(shape, bool)
        for source, frame, person in np.ndindex(shape):
            if person < len(detections[source][frame]):
                detection = detections[source][frame][person]
                keypoints_px[source, frame, person] = detection.keypoints_px[landmarks.BODY]
                sizes_px[source, frame, person] = detection.size_px
                self._weights[source, frame, person] = detection.confidence[landmarks.BODY] + 0.01
                self._depths_m[source, frame, person] = detection.body_keypoints_m[:, 2]
                self._is_present[source, frame, person] = True

        self._origins = np.stack([calibration.position for calibration in rig.calibrations])
        self._is_compatible = np.zeros((len(rig.sources), len(rig.calibrations)), bool)
        self._directions = np.zeros((*self._is_compatible.shape, *self._weights.shape[1:], 3), np.float32)
        self._angular_sizes = np.ones((*self._is_compatible.shape, *shape[1:]))
        for source, camera in np.ndindex(self._is_compatible.shape):
            if calibration := rig.fit_calibration(source, camera):
                self._is_compatible[source, camera] = True
                self._directions[source, camera] = calibration.compute_ray_directions(keypoints_px[source])
                self._angular_sizes[source, camera] = sizes_px[source] / calibration.intrinsic[1, 1]
        confidences = self._weights[:, :, 0].sum((1, 2))
        self._seed_pairs = list(combinations(np.argsort(-confidences)[:_SEED_SOURCE_COUNT].tolist(), 2))
        self._fits: dict[Pairing, PairingFit] = {}

    def is_compatible(self, pairing: Pairing) -> bool:
        """Whether each source has an image size that its camera allows."""
        return bool(self._is_compatible[range(len(pairing)), pairing].all())

    def fit_pairing(self, pairing: Pairing) -> PairingFit:
        if pairing not in self._fits:
            self._fits[pairing] = self._fit_sources(dict(enumerate(pairing)))
        return self._fits[pairing]

    def rank_pairings(self, guesses: Sequence[Pairing]) -> list[Pairing]:
        """Return the best pairing followed by its competitors, which include `guesses`, by ascending cost.

        Two sources and two cameras determine the person in 3D. Projecting the person into every camera then turns the
        other sources into a linear assignment problem, so the search is polynomial in the number of cameras.
        """
        pending = set(guesses)
        for seed_pair in self._seed_pairs:
            pending.update(self._assign_cameras(points_world) for points_world in self._list_seeds(*seed_pair))
        pairings: set[Pairing] = set()
        for _ in range(_MAX_REASSIGNMENTS):
            pairings |= pending
            promising = self._sort_by_cost(pending)[: len(self._origins)]
            pending = {self._assign_cameras(self.fit_pairing(pairing).points_world) for pairing in promising} - pairings
        best = self._sort_by_cost(pairings | pending)[0]
        # The nearest competitors each deny one source its camera.
        costs = self._compute_assignment_costs(self.fit_pairing(best).points_world)
        for source, camera in enumerate(best):
            restricted_costs = costs.copy()
            restricted_costs[source, camera] = _FORBIDDEN_COST
            pending.add(_solve_assignment(restricted_costs))
        return self._sort_by_cost(pairings | pending)

    def _sort_by_cost(self, pairings: set[Pairing]) -> list[Pairing]:
        return sorted(sorted(filter(self.is_compatible, pairings)), key=lambda item: self.fit_pairing(item).costs.sum())

    def _list_seeds(self, first_source: int, second_source: int) -> list[Array]:
        """Return the (F, K, 3) person for the C best choices of two cameras for the two sources."""
        sources = np.array([first_source, second_source])
        seeds = []
        for first_camera, second_camera in np.argwhere(np.outer(*self._is_compatible[sources])).tolist():
            if first_camera != second_camera:
                seeds.append(self._fit_sources({first_source: first_camera, second_source: second_camera}))
        return [seed.points_world for seed in sorted(seeds, key=lambda seed: seed.costs.sum())[: len(self._origins)]]

    def _assign_cameras(self, points_world: Array) -> Pairing:
        return _solve_assignment(self._compute_assignment_costs(points_world))

    def _compute_assignment_costs(self, points_world: Array) -> Array:
        """Return the (S, C) error of the (F, K, 3) `points_world` in each source if it were from each camera."""
        sources, cameras = np.indices(self._is_compatible.shape).reshape(2, -1)
        errors = self._compute_errors(points_world, sources, cameras).min(-1)
        errors = _average_frames(errors, self._is_present[sources, :, 0]).reshape(self._is_compatible.shape)
        return np.where(self._is_compatible, errors, _FORBIDDEN_COST)

    def _compute_errors(self, points_world: Array, sources: Array, cameras: Array) -> Array:
        """Return the (..., N, F, P) error of (..., F, K, 3) `points_world` in N `sources` with N `cameras`."""
        directions = points_world[..., None, :, :, :] - self._origins[cameras, None, None]
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True) + 1e-12
        cosines = np.einsum("...nfki,nfpki->...nfpk", directions, self._directions[sources, cameras])
        angles = np.sqrt((2 - 2 * cosines).clip(0))
        errors = (angles / self._angular_sizes[sources, cameras, :, :, None]).clip(max=MAX_ERROR)
        weights = self._weights[sources]
        mean_errors = (errors * weights).sum(-1) / (weights.sum(-1) + 1e-12)
        return np.where(self._is_present[sources], mean_errors, MAX_ERROR)

    def _fit_sources(self, cameras_by_source: Mapping[int, int]) -> PairingFit:
        """Triangulate one person per frame from the given sources, which must include a seed pair."""
        sources = np.array(list(cameras_by_source))
        cameras = np.array(list(cameras_by_source.values()))
        frames = np.arange(self._weights.shape[1])
        matrices, vectors = build_ray_equations(
            self._origins[cameras, None, None, None], self._directions[sources, cameras], self._weights[sources]
        )
        # In each frame, find the two detections whose triangulation agrees with the most sources.
        people = range(self._weights.shape[2])
        rows = {source: row for row, source in enumerate(cameras_by_source)}
        first_rows, first_people, second_rows, second_people = np.transpose(
            [
                (rows[first], first_person, rows[second], second_person)
                for first, second in self._seed_pairs
                if first in rows and second in rows
                for first_person in people
                for second_person in people
            ]
        )
        proposals = solve_ray_equations(
            matrices[first_rows, :, first_people] + matrices[second_rows, :, second_people],
            vectors[first_rows, :, first_people] + vectors[second_rows, :, second_people],
        )
        proposal_errors = self._compute_errors(proposals, sources, cameras)
        best_proposals = proposal_errors.min(-1).sum(1).argmin(0)
        points_world = proposals[best_proposals, frames]
        errors = proposal_errors[best_proposals, :, frames].swapaxes(0, 1)

        nearest = (np.arange(len(sources))[:, None], frames, errors.argmin(-1))
        is_inlier = errors[nearest] < _INLIER_ERROR
        if len(sources) > 2:
            refined = solve_ray_equations(
                np.einsum("nf,nfkij->fkij", is_inlier, matrices[nearest]),
                np.einsum("nf,nfki->fki", is_inlier, vectors[nearest]),
            )
            points_world = np.where((is_inlier.sum(0) > 1)[:, None, None], refined, points_world)
            errors = self._compute_errors(points_world, sources, cameras)

        # Swapping two cameras reverses the person's depths and barely changes the reprojection error. The detector's
        # own estimate of the depths distinguishes the two.
        distances = np.linalg.norm(points_world - self._origins[cameras, None, None], axis=-1)
        correlations = _compute_correlations(distances, self._depths_m[sources][nearest])
        costs = errors[nearest] + _DEPTH_ORDER_WEIGHT * (1 - correlations)
        is_present = self._is_present[sources, :, 0]
        is_shared = is_present & (is_present.sum(0) > 1)
        return PairingFit(points_world, _average_frames(errors[nearest], is_shared), _average_frames(costs, is_shared))


def _compute_correlations(first: Array, second: Array) -> Array:
    """Return the correlation coefficients along the last axis, or 0 where either input is constant."""
    first = first - first.mean(-1, keepdims=True)
    second = second - second.mean(-1, keepdims=True)
    return (first * second).sum(-1) / (np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1) + 1e-12)


def _average_frames(errors: Array, is_valid: Array) -> Array:
    """Return the (N,) mean of (N, F) `errors` where `is_valid`, or `MAX_ERROR` for a row without valid frames."""
    return np.where(is_valid.any(1), (errors * is_valid).sum(1) / is_valid.sum(1).clip(1), MAX_ERROR)


def _solve_assignment(costs: Array) -> Pairing:
    return tuple(linear_sum_assignment(costs)[1].tolist())
