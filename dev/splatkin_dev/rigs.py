"""Encode known poses as other programs' BVH and glTF files. This test oracle shares no code with the readers."""

import json
import struct
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from splatkin.body import JOINT, JOINT_NAMES, PARENTS
from splatkin.body.mean_skeleton import MEAN_SKELETON

_JOINT_COUNT = len(JOINT_NAMES)
_MIXAMO_NAMES = {
    "pelvis": "Hips", "spine1": "Spine", "spine2": "Spine1", "spine3": "Spine2", "hip": "UpLeg", "knee": "Leg",
    "ankle": "Foot", "foot": "ToeBase", "collar": "Shoulder", "shoulder": "Arm", "elbow": "ForeArm", "wrist": "Hand",
}  # fmt: skip
_CHARACTER_CREATOR_NAMES = {
    "pelvis": "Hip", "spine1": "Waist", "spine2": "Spine01", "spine3": "Spine02", "neck": "NeckTwist01", "hip": "Thigh",
    "knee": "Calf", "ankle": "Foot", "foot": "ToeBase", "collar": "Clavicle", "shoulder": "Upperarm",
    "elbow": "Forearm", "wrist": "Hand",
}  # fmt: skip
_ARM_LOWERING_RAD = {"T": 0, "A": 0.8, "I": 1.5}
_ACCESSOR_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
_GLTF_FLOAT = 5126


def to_mixamo_name(name):
    side, _, part = name.rpartition("_")
    finger_prefix = "Hand" if part[-1].isdigit() else ""
    return f"mixamorig:{side.title()}" + _MIXAMO_NAMES.get(part, finger_prefix + part.title())


def to_character_creator_name(name):
    side, _, part = name.rpartition("_")
    side_prefix = f"{side[0].upper()}_" if side else ""
    return f"CC_Base_{side_prefix}" + _CHARACTER_CREATOR_NAMES.get(part, part.title().replace("Middle", "Mid"))


@dataclass
class SyntheticRig:
    """An animated skeleton whose first joints are SMPL-X's. Offsets and rotations are relative to the parent joint."""

    names: list
    offsets: np.ndarray  # (J, 3)
    rest_rotations: Rotation  # (J,)
    rotations: list  # For each joint, (F,) rotations
    root_positions: np.ndarray  # (F, 3)
    parents: tuple = PARENTS


def build_rig(poses, rename_joint, rest_pose="T", units_per_meter=100, z_up=False, random_axes=False):
    """Express `poses` on a rig with other conventions.

    In the `rest_pose` the arms are horizontal (T), half lowered (A) or hanging (I). With `random_axes`, each joint has
    a random local frame.
    """
    file_from_world = Rotation.from_euler("x", 90 * z_up, degrees=True).as_matrix()
    rest_vectors = np.zeros((1, _JOINT_COUNT, 3))
    shoulders = [JOINT["left_shoulder"], JOINT["right_shoulder"]]
    rest_vectors[0, shoulders, 2] = np.array([-1, 1]) * _ARM_LOWERING_RAD[rest_pose]

    def compute_world_rotations(rotation_vectors):
        """Convert (F, J, 3) local `rotation_vectors` to (J, F, 3, 3) rotations in the file's axes."""
        matrices = Rotation.from_rotvec(np.reshape(rotation_vectors, (-1, 3))).as_matrix()
        rotations = list(matrices.reshape(-1, _JOINT_COUNT, 3, 3).swapaxes(0, 1))
        for joint, parent in enumerate(PARENTS):
            rotations[joint] = (rotations[parent] if joint else file_from_world) @ rotations[joint]
        return np.stack(rotations)

    rest_world_rotations = compute_world_rotations(rest_vectors)
    joint_axes = Rotation.random(_JOINT_COUNT, 1).as_matrix() if random_axes else rest_world_rotations[:, 0].mT

    def compute_local_rotations(world_rotations):
        bases = world_rotations @ joint_axes[:, None]
        return [
            Rotation.from_matrix(bases[parent].mT @ bases[joint] if joint else bases[joint])
            for joint, parent in enumerate(PARENTS)
        ]

    joints = MEAN_SKELETON.joints.double().numpy()
    offsets_m = [
        joint_axes[parent].T @ (joints[joint] - joints[parent]) if joint else file_from_world @ joints[0]
        for joint, parent in enumerate(PARENTS)
    ]
    return SyntheticRig(
        names=[rename_joint(name) for name in JOINT_NAMES],
        offsets=units_per_meter * np.array(offsets_m),
        rest_rotations=Rotation.concatenate(compute_local_rotations(rest_world_rotations)),
        rotations=compute_local_rotations(compute_world_rotations(poses.rotations.numpy())),
        root_positions=units_per_meter * poses.pelvis.numpy() @ file_from_world.T,
    )


def add_joint(rig, name, parent, offset):
    """Return `rig` with a new last joint, a child of `parent` that does not rotate relative to it."""
    return replace(
        rig,
        names=[*rig.names, name],
        offsets=np.vstack([rig.offsets, offset]),
        rest_rotations=Rotation.concatenate([rig.rest_rotations, Rotation.identity(1)]),
        rotations=[*rig.rotations, Rotation.identity(len(rig.root_positions))],
        parents=(*rig.parents, parent),
    )


def split_bone(rig, name, child, fraction):
    """Return `rig` with a new last joint at `fraction` of the bone that ends at `child`. The motion is unchanged."""
    rig = add_joint(rig, name, rig.parents[child], fraction * rig.offsets[child])
    rig.offsets[child] *= 1 - fraction
    return replace(rig, parents=(*rig.parents[:child], len(rig.names) - 1, *rig.parents[child + 1 :]))


def encode_bvh(rig, fps=30, euler_order="ZXY", all_joints_have_positions=False):
    """Return `rig` as the text of a BVH file."""
    frame_count = len(rig.root_positions)
    lines = ["HIERARCHY"]
    columns = []

    def append_joint(joint):
        channels = []
        if all_joints_have_positions or joint == 0:
            channels += ["Xposition", "Yposition", "Zposition"]
            columns.append(np.tile(rig.offsets[joint], (frame_count, 1)) if joint else rig.root_positions)
        channels += [f"{axis}rotation" for axis in euler_order]
        columns.append(rig.rotations[joint].as_euler(euler_order, degrees=True))
        lines.extend([f"{'JOINT' if joint else 'ROOT'} {rig.names[joint]}", "{"])
        lines.append(f"  OFFSET {' '.join(map(str, rig.offsets[joint]))}")
        lines.append(f"  CHANNELS {len(channels)} {' '.join(channels)}")
        children = _list_children(rig, joint)
        for child in children:
            append_joint(child)
        if not children:
            lines.extend(["End Site", "{", "OFFSET 0 1 0", "}"])
        lines.append("}")

    append_joint(0)
    lines += ["MOTION", f"Frames: {frame_count}", f"Frame Time: {1 / fps:.7f}"]
    lines += [" ".join(f"{value:.5f}" for value in row) for row in np.hstack(columns)]
    return "\n".join(lines) + "\n"


def encode_glb(rig, fps=30, clips=("mixamo.com",), interpolation="LINEAR", vrm_bones=None):
    """Return `rig` as the bytes of a .glb file, with the same animation under each name in `clips`.

    The layout is that of Blender's conversion from FBX: centimeters and z up, under a root node that converts both,
    with the nodes saved in the last frame's pose. With `vrm_bones`, which maps humanoid bone names to joints, it is a
    .vrma file: the nodes are in the rest pose, and there is no skin.
    """
    buffer = bytearray()
    accessors = []

    def add_accessor(values):
        values = np.asarray(values, "<f4").reshape(len(values), -1)
        accessors.append(
            {
                "bufferView": 0,
                "byteOffset": len(buffer),
                "componentType": _GLTF_FLOAT,
                "count": len(values),
                "type": _ACCESSOR_TYPES[values.shape[1]],
            }
        )
        buffer.extend(values.tobytes())
        return len(accessors) - 1

    def add_keyframes(values):
        if interpolation == "CUBICSPLINE":
            tangents = np.gradient(values, 1 / fps, axis=0)
            values = np.stack([tangents, values, tangents], 1).reshape(-1, values.shape[1])
        return add_accessor(values)

    nodes = [
        {
            "name": name,
            "translation": rig.offsets[joint].tolist(),
            "rotation": (rig.rest_rotations[joint] if vrm_bones else rig.rotations[joint][-1]).as_quat().tolist(),
            "children": _list_children(rig, joint),
        }
        for joint, name in enumerate(rig.names)
    ]
    nodes.append({"name": "Armature", "rotation": [-(0.5**0.5), 0, 0, 0.5**0.5], "scale": [0.01] * 3, "children": [0]})

    times_accessor = add_accessor((1 + np.arange(len(rig.root_positions))) / fps)
    tracks = [(0, "translation", rig.root_positions)]
    tracks += [(joint, "rotation", rotations.as_quat()) for joint, rotations in enumerate(rig.rotations)]
    animation = {"samplers": [], "channels": []}
    for index, (node, path, values) in enumerate(tracks):
        sampler = {"input": times_accessor, "output": add_keyframes(values), "interpolation": interpolation}
        animation["samplers"].append(sampler)
        animation["channels"].append({"sampler": index, "target": {"node": node, "path": path}})

    bind_matrices = np.tile(np.eye(4), (_JOINT_COUNT, 1, 1))
    bind_matrices[:, :3, :3] = rig.rest_rotations.as_matrix()
    bind_matrices[:, :3, 3] = rig.offsets
    for joint in range(1, _JOINT_COUNT):
        bind_matrices[joint] = bind_matrices[PARENTS[joint]] @ bind_matrices[joint]
    skin = {"joints": list(range(_JOINT_COUNT)), "inverseBindMatrices": add_accessor(np.linalg.inv(bind_matrices).mT)}

    document = {
        "asset": {"version": "2.0"},
        "nodes": nodes,
        "skins": [skin],
        "accessors": accessors,
        "animations": [animation | {"name": name} for name in clips],
        "buffers": [{"byteLength": len(buffer)}],
        "bufferViews": [{"buffer": 0, "byteLength": len(buffer)}],
    }
    if vrm_bones:
        del document["skins"]
        humanoid = {"humanBones": {name: {"node": joint} for name, joint in vrm_bones.items()}}
        document["extensions"] = {"VRMC_vrm_animation": {"specVersion": "1.0", "humanoid": humanoid}}
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(buffer), b"BIN") + buffer
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _list_children(rig, joint):
    return [child for child, parent in enumerate(rig.parents) if parent == joint]
