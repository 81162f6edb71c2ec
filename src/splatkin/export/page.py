"""Build a self-contained web page that embeds avatars, their clips and the player."""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
import numpy as np
import safetensors.numpy
import torch

from splatkin.arrays import Array
from splatkin.avatar import Avatar
from splatkin.avatar.file import encode_avatar
from splatkin.body import Pose
from splatkin.export.bake import require_finite
from splatkin.export.glb import compute_continuous_quats
from splatkin.motion import Motion
from splatkin.render.cameras import compute_follow_targets

# Concatenated in this order into one module script, so they share one scope.
_SCRIPT_NAMES = ("algebra", "tensors", "avatar", "scene", "shaders", "renderer", "orbit", "app")
_MAX_FPS = 60
_UNUSED_KEY_PREFIXES = ("motion.", "retarget.", "shape")  # Tensors of the .avatar file that the player does not read.
_INT16_MAX = 32767
_GZIP_LEVEL = 6


@dataclass(frozen=True, eq=False)
class Clip:
    """A named animation. Both lists have one entry per avatar."""

    name: str
    motions: list[Motion]  # Retargeted to each avatar.
    is_replay: list[bool]  # Whether the motion is that avatar's training motion.


def build_page(avatars: Sequence[Avatar], title: str, clips: Sequence[Clip], credit: str) -> str:
    """Return the HTML of a player for `avatars` and `clips`. `title` and `credit` are plain text."""
    data = gzip.compress(_serialize_scene(avatars, clips), _GZIP_LEVEL, mtime=0)
    template = jinja2.Template(
        _read_player_file("page.html"), autoescape=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return template.render(
        title=title,
        credit=credit,
        style=_read_player_file("style.css"),
        script="\n".join(_read_player_file(f"{name}.js") for name in _SCRIPT_NAMES),
        data=base64.b64encode(data).decode(),
    )


def _read_player_file(name: str) -> str:
    return files("splatkin.export").joinpath("player", name).read_text("utf-8")


def _serialize_scene(avatars: Sequence[Avatar], clips: Sequence[Clip]) -> bytes:
    """Return the safetensors file that player/tensors.js reads. Its keys are:

    AVATAR/KEY               A tensor of the .avatar file.
    AVATAR/clips.CLIP.KEY    A tensor of `_encode_poses`.
    focus.CLIP               (F, 3) camera targets.

    AVATAR and CLIP are indices. The metadata entry "clips" is a JSON list with one object per clip.
    """
    arrays = {
        f"{avatar_index}/{key}": array
        for avatar_index, avatar in enumerate(avatars)
        for key, array in encode_avatar(require_finite(avatar)).items()
        if not key.startswith(_UNUSED_KEY_PREFIXES)
    }
    clip_metadata = []
    for clip_index, clip in enumerate(clips):
        motions = [motion.limit_fps(_MAX_FPS) for motion in clip.motions]
        for avatar_index, motion in enumerate(motions):
            for key, array in _encode_poses(motion.poses).items():
                arrays[f"{avatar_index}/clips.{clip_index}.{key}"] = array
        fps = motions[0].fps
        pelvis_positions = torch.stack([motion.poses.pelvis for motion in motions])
        group_centers = pelvis_positions.mean(0)
        arrays[f"focus.{clip_index}"] = require_finite(compute_follow_targets(group_centers, fps)).numpy()
        group_radius_m = float(require_finite((pelvis_positions - group_centers).norm(dim=2).max()))
        clip_metadata.append({"name": clip.name, "fps": fps, "replays": clip.is_replay, "apartM": group_radius_m})
    arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    return safetensors.numpy.save(arrays, {"clips": json.dumps(clip_metadata)})


def _encode_poses(poses: Pose) -> dict[str, Array]:
    tensors = {
        "quats": (_INT16_MAX * compute_continuous_quats(poses.rotations)).round().short(),
        "pelvis": poses.pelvis,
    }
    if poses.expression is not None:
        tensors["expression"] = poses.expression.half()
    return {key: require_finite(tensor).numpy() for key, tensor in tensors.items()}
