"""The training stage: optimize the avatars, and give each the motion of the whole capture."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import normalize

from splatkin.arrays import Array
from splatkin.body import Pose
from splatkin.body.skeleton import apply_pose_delta, compute_pose_delta
from splatkin.compute.devices import CPU, map_tensors, to_device
from splatkin.io.stage_cache import NO_CACHE, StageCache
from splatkin.motion import Motion
from splatkin.motion.model import interpolate_poses
from splatkin.track import PersonTrack, SceneTrack
from splatkin.train.dataset import TrainingSet
from splatkin.train.poses import fit_retarget
from splatkin.train.settings import Settings
from splatkin.train.trainer import TrainingResult, fit_avatars


def train_avatars(
    datasets: Sequence[TrainingSet],
    scene: SceneTrack,
    settings: Settings,
    device: torch.device,
    cache: StageCache = NO_CACHE,
) -> list[TrainingResult]:
    """Train one avatar for each of `datasets`. If its given poses are another body's, it also gets a `Retarget`."""
    results = []
    fitted = fit_avatars(scene.body, datasets, settings, device, cache)
    for dataset, track, result in zip(datasets, scene.people, fitted, strict=True):
        inliers = list(result.view_metrics)
        frame_indices = [dataset.view_keys[view_index][1] for view_index in inliers]
        refined = result.view_poses[inliers]
        deltas = compute_pose_delta(dataset.poses[inliers], refined)
        deltas = _interpolate_pose_deltas(deltas, scene.times_s[frame_indices], scene.times_s[track.frame_indices])
        track = replace(track, poses=apply_pose_delta(track.poses, deltas), shape=result.avatar.shape)
        given = dataset.given_motion
        if given and len(track.frame_indices) < len(scene.times_s):
            track = _fill_from_given_poses(track, given, scene.times_s)
        avatar = replace(result.avatar, motion=scene.to_motion(track))
        if given and given.body != avatar.body:
            views = [dataset.views[index].unoccluded_view or dataset.views[index].to_coarse() for index in inliers]
            source_poses = replace(given.poses[frame_indices], expression=None)
            arguments = to_device((avatar, given.body, source_poses, refined, views), device)
            avatar = replace(avatar, retarget=to_device(fit_retarget(*arguments, settings.retarget), CPU))
        results.append(replace(result, avatar=avatar))
    return results


def _interpolate_pose_deltas(deltas: Pose, times_s: Array, new_times_s: Array) -> Pose:
    """Average the views' `deltas` that have equal `times_s`, and interpolate the averages to `new_times_s`."""
    unique_times_s = np.unique(times_s)
    weights = normalize(torch.from_numpy(unique_times_s[:, None] == times_s).float(), p=1, dim=1)
    means = map_tensors(deltas, lambda tensor: torch.tensordot(weights, tensor, 1))
    return interpolate_poses(means, unique_times_s, new_times_s)


def _fill_from_given_poses(track: PersonTrack, given: Motion, times_s: Array) -> PersonTrack:
    """Extend `track` to every frame by interpolating its difference from `given`, which keeps the motion in between."""
    given_poses = replace(given.poses, expression=None)
    deltas = compute_pose_delta(given_poses[track.frame_indices], track.poses)
    poses = apply_pose_delta(given_poses, interpolate_poses(deltas, times_s[track.frame_indices], times_s))
    all_frames = list(range(len(times_s)))
    return PersonTrack(all_frames, poses, track.shape, all_frames)
