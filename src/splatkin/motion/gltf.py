"""Read binary glTF files, including VRM animations, and one of their animations as a `Rig`.

External URIs are never opened.
"""

import json
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pygltflib import GLTF2, Animation
from scipy.spatial.transform import Rotation, Slerp

from splatkin.arrays import Array, check_shapes
from splatkin.errors import SplatkinError
from splatkin.io.read import check_unpacked_size
from splatkin.limits import MAX_GLTF_JSON_BYTES, MAX_UNPACKED_BYTES, check_limit
from splatkin.motion.rig import Rig, check_rig_size, make_transforms

COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}

_MAGIC_AND_VERSION = b"glTF\2\0\0\0"
_JSON_LENGTH_OFFSET = 12
_JSON_OFFSET = 20
_VRM_ANIMATION_EXTENSION = "VRMC_vrm_animation"
_DEFAULT_TRS = {"translation": (0, 0, 0), "rotation": (0, 0, 0, 1), "scale": (1, 1, 1)}

# Keyframes define the frame rate if they are this dense and regular. Otherwise they are sampled at the fallback rate.
_MAX_KEYFRAME_INTERVAL_S = 0.1
_MAX_RELATIVE_JITTER = 0.1
_FALLBACK_FPS = 30.0


@dataclass(frozen=True, eq=False)
class _Curve:
    """The keyframes of one animation sampler."""

    times_s: Array  # (K,)
    values: Array  # (K, C). A cubic spline has three rows per keyframe: in-tangent, value and out-tangent.
    interpolation: str

    def sample(self, times_s: Array) -> Array:
        """Return the (F, C) values at (F,) `times_s`, which are clamped to the keyframes' range."""
        is_spline = self.interpolation == "CUBICSPLINE"
        values = self.values[1::3] if is_spline else self.values
        check_shapes(times=(self.times_s, "K"), values=(values, "K C"))
        keyframe_count = len(self.times_s)
        fractional_indices = np.interp(times_s, self.times_s, np.arange(keyframe_count))
        if self.interpolation == "STEP" or keyframe_count == 1:
            return values[(fractional_indices + 1e-3).astype(int)]
        if not is_spline and values.shape[1] == 4:
            return Slerp(np.arange(keyframe_count), Rotation.from_quat(values))(fractional_indices).as_quat()
        indices = fractional_indices.astype(int).clip(max=keyframe_count - 2)
        t = (fractional_indices - indices)[:, None]
        deltas = values[indices + 1] - values[indices]
        if not is_spline:
            return values[indices] + t * deltas
        intervals_s = np.diff(self.times_s)[indices, None]
        out_tangents = intervals_s * self.values[3 * indices + 2]
        in_tangents = intervals_s * self.values[3 * indices + 3]
        return values[indices] + t * t * (3 - 2 * t) * deltas + t * (1 - t) * ((1 - t) * out_tangents - t * in_tangents)


type _Curves = dict[tuple[int, str], _Curve]  # Keyed by (node index, animated property).


def load_glb(path: Path) -> GLTF2:
    """Parse the .glb file at `path`, after checking its size limits."""
    check_limit(path.stat().st_size, MAX_UNPACKED_BYTES, "bytes")
    content = path.read_bytes()
    if not content.startswith(_MAGIC_AND_VERSION):
        raise ValueError(f"it is not binary glTF of version 2: its header is {content[: len(_MAGIC_AND_VERSION)]!r}")
    # Count the nodes first: pygltflib takes far longer per node than a JSON parser does.
    [json_length] = struct.unpack_from("<I", content, _JSON_LENGTH_OFFSET)
    check_limit(json_length, MAX_GLTF_JSON_BYTES, "bytes of JSON")
    node_count = len(json.loads(content[_JSON_OFFSET : _JSON_OFFSET + json_length]).get("nodes", []))
    check_rig_size(node_count, 1)
    with warnings.catch_warnings(action="ignore"):
        return GLTF2.load_from_bytes(content)


def read_accessor(gltf: GLTF2, index: int) -> Array:
    """Return a read-only (count, components) view of the accessor at `index`, in its stored dtype."""
    accessor = gltf.accessors[index]
    view = None if accessor.bufferView is None else gltf.bufferViews[accessor.bufferView]
    if view is None or accessor.sparse or view.extensions or gltf.buffers[view.buffer].uri:
        raise ValueError(f"accessor {index} is compressed, sparse or in another file")
    dtype = np.dtype(COMPONENT_TYPES[accessor.componentType])
    component_count = COMPONENT_COUNTS[accessor.type]
    element_size = component_count * dtype.itemsize
    offset = (view.byteOffset or 0) + (accessor.byteOffset or 0)
    stride = max(view.byteStride or 0, element_size)
    buffer = gltf.binary_blob() or b""
    # NumPy's bounds check overflows, and accepts any view of an empty buffer.
    if not 0 <= offset <= offset + (accessor.count - 1) * stride <= len(buffer) - element_size:
        raise ValueError(f"it is truncated, or accessor {index} reaches outside its buffer of {len(buffer):,} bytes")
    return np.ndarray((accessor.count, component_count), dtype, buffer, offset, (stride, dtype.itemsize))


def read_glb(path: Path, clip: str | None) -> Rig:
    """Read the animation named `clip` from the .glb or .vrma file at `path`; with None, its only animation."""
    gltf = load_glb(path)
    return _build_rig(gltf, _select_animation(gltf, path, clip))


def _select_animation(gltf: GLTF2, path: Path, clip: str | None) -> Animation:
    """Return the animation named `clip`. Animations without a unique name are numbered from 1."""
    animations: dict[str, Animation] = {}
    for number, animation in enumerate(gltf.animations, 1):
        has_unique_name = animation.name and animation.name not in animations
        animations[animation.name if has_unique_name else str(number)] = animation
    if not animations:
        raise SplatkinError(f"{path} has no animation. Export it again with one.")
    # Exporters often add a clip that only holds a static pose.
    dynamic_animations = [
        animation
        for animation in animations.values()
        if any(gltf.accessors[sampler.input].count > 2 for sampler in animation.samplers)
    ]
    if clip:
        candidates = [animations[clip]] if clip in animations else []
    elif _VRM_ANIMATION_EXTENSION in (gltf.extensions or {}):
        candidates = gltf.animations[:1]  # As its specification says.
    else:
        candidates = dynamic_animations or list(animations.values())
    if len(candidates) != 1:
        clip_names = ", ".join(map(repr, animations))
        raise SplatkinError(f"{path} has the clips {clip_names}. Name one, as in {path.name}#NAME.")
    return candidates[0]


def _build_rig(gltf: GLTF2, animation: Animation) -> Rig:
    """Convert `animation` to a rig in which every node is a joint."""
    curves = _read_curves(gltf, animation)
    times_s, fps = _compute_frame_times([curve.times_s for curve in curves.values()])
    node_indices, parents = _sort_nodes(gltf)

    def get_local_transforms(joint: int) -> Array:
        return _sample_node_transforms(gltf, node_indices[joint], curves, times_s)

    world_transforms = np.concatenate([_sample_node_transforms(gltf, index, {}, np.zeros(1)) for index in node_indices])
    for joint, parent in enumerate(parents):
        if parent >= 0:
            world_transforms[joint] = world_transforms[parent] @ world_transforms[joint]
    names = _get_joint_names(gltf)
    bind_transforms = _compute_bind_pose(gltf, node_indices, parents, world_transforms)
    return Rig([names.get(index, "") for index in node_indices], parents, bind_transforms, get_local_transforms, fps)


def _get_joint_names(gltf: GLTF2) -> dict[int, str]:
    """Return the names of the nodes that may be joints, by node index. A VRM animation declares its humanoid bones."""
    humanoid = (gltf.extensions or {}).get(_VRM_ANIMATION_EXTENSION, {}).get("humanoid")
    if humanoid:
        return {bone["node"]: name for name, bone in humanoid["humanBones"].items() if bone}
    # Unnamed nodes are numbered, so that a joint map can refer to them.
    return {index: node.name or f"node {index}" for index, node in enumerate(gltf.nodes) if node.mesh is None}


def _read_curves(gltf: GLTF2, animation: Animation) -> _Curves:
    samplers = {
        (channel.target.node, channel.target.path): animation.samplers[channel.sampler]
        for channel in animation.channels
        if channel.target.path in _DEFAULT_TRS
    }
    if not samplers:
        raise ValueError("its animation has no translation, rotation or scale channel")
    # Any number of curves may share the same bytes, so the file's size does not bound theirs.
    accessors = [gltf.accessors[index] for sampler in samplers.values() for index in (sampler.input, sampler.output)]
    check_unpacked_size([(int(accessor.count), COMPONENT_COUNTS[accessor.type]) for accessor in accessors], 8)
    return {
        target: _Curve(
            _read_floats(gltf, sampler.input)[:, 0], _read_floats(gltf, sampler.output), sampler.interpolation
        )
        for target, sampler in samplers.items()
    }


def _sort_nodes(gltf: GLTF2) -> tuple[list[int], list[int]]:
    """Return the node indices in breadth-first order, and each node's parent as an index into that list, or -1."""
    parent_by_node = {child: index for index, node in enumerate(gltf.nodes) for child in node.children or []}
    node_indices = [index for index in range(len(gltf.nodes)) if index not in parent_by_node]
    for index in node_indices:  # The list is also the queue. Nodes in a cycle are never reached.
        children = dict.fromkeys(gltf.nodes[index].children or [])
        node_indices += [child for child in children if parent_by_node[child] == index]
    parents = [node_indices.index(parent_by_node[index]) if index in parent_by_node else -1 for index in node_indices]
    return node_indices, parents


def _sample_node_transforms(gltf: GLTF2, node_index: int, curves: _Curves, times_s: Array) -> Array:
    """Return a node's (F, 4, 4) local transforms at `times_s`. Properties without a curve keep the node's value."""
    node = gltf.nodes[node_index]
    if node.matrix:
        return np.tile(np.array(node.matrix, np.float32).reshape(4, 4).T, (len(times_s), 1, 1))

    def sample_property(name: str) -> Array:
        if (node_index, name) in curves:
            return curves[node_index, name].sample(times_s)
        return np.tile(getattr(node, name) or _DEFAULT_TRS[name], (len(times_s), 1))

    translations = sample_property("translation")
    quats_xyzw = sample_property("rotation")
    scales = sample_property("scale")
    return make_transforms(Rotation.from_quat(quats_xyzw).as_matrix() * scales[:, None], translations)


def _compute_bind_pose(gltf: GLTF2, node_indices: list[int], parents: list[int], world_transforms: Array) -> Array:
    """Return (J, 4, 4) world transforms in the largest skin's bind pose, since the nodes may be saved in any pose."""
    skin = max(gltf.skins, key=lambda skin: len(skin.joints), default=None)
    if skin is None or skin.inverseBindMatrices is None:
        return world_transforms
    bind_matrices = np.linalg.inv(_read_floats(gltf, skin.inverseBindMatrices).reshape(-1, 4, 4).mT)
    bind_matrix_by_node = dict(zip(skin.joints, bind_matrices, strict=False))
    bind_pose = world_transforms.copy()
    for joint, (node_index, parent) in enumerate(zip(node_indices, parents, strict=True)):
        if node_index in bind_matrix_by_node:
            bind_pose[joint] = bind_matrix_by_node[node_index]
        elif parent >= 0:
            bind_pose[joint] = bind_pose[parent] @ np.linalg.pinv(world_transforms[parent]) @ world_transforms[joint]
    return bind_pose


def _compute_frame_times(keyframe_times_s: Sequence[Array]) -> tuple[Array, float]:
    """Return frame times that span all curves, and their frame rate: the keyframes' own, if they are regular."""
    if not all(len(times_s) and (np.diff(times_s) > 0).all() for times_s in keyframe_times_s):
        raise ValueError("the keyframe times of each sampler must be strictly increasing")
    start_s = min(times_s[0] for times_s in keyframe_times_s)
    end_s = max(times_s[-1] for times_s in keyframe_times_s)
    intervals_s = np.diff(max(keyframe_times_s, key=len))
    is_regular = (
        len(intervals_s) > 1
        and np.ptp(intervals_s) < _MAX_RELATIVE_JITTER * intervals_s.mean()
        and intervals_s.mean() < _MAX_KEYFRAME_INTERVAL_S
    )
    fps = round(float(1 / intervals_s.mean()), 3) if is_regular else _FALLBACK_FPS
    frame_count = round((end_s - start_s) * fps) + 1
    check_rig_size(1, frame_count)
    return start_s + np.arange(frame_count) / fps, fps


def _read_floats(gltf: GLTF2, index: int) -> Array:
    """Return the accessor at `index` as floats, with normalized integers scaled to [-1, 1] or [0, 1]."""
    values = read_accessor(gltf, index)
    if not np.isfinite(values).all():
        raise ValueError(f"accessor {index} holds values that are not finite")
    return values / (np.iinfo(values.dtype).max if gltf.accessors[index].normalized else np.float64(1))
