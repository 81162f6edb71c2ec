"""Read a rigged glTF character with one texture, and pose it by linear blend skinning.

Everything is in glTF's world frame: meters, y up, the character facing +z with its left hand toward +x.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pygltflib import GLTF2, Node, Primitive, Skin
from scipy.spatial.transform import Rotation

from splatkin.io.read import wrap_read_errors
from splatkin.motion.gltf import load_glb, read_accessor


@dataclass(frozen=True)
class Character:
    """All of a file's meshes, merged, in the rest pose. Every glTF node counts as a joint."""

    vertices_m: np.ndarray  # (V, 3)
    normals: np.ndarray  # (V, 3)
    uvs: np.ndarray  # (V, 2)
    skin_joints: np.ndarray  # (V, 4)
    skin_weights: np.ndarray  # (V, 4)
    faces: np.ndarray  # (T, 3)
    texture_srgb: np.ndarray  # (H, W, 3), uint8
    joint_names: list[str]
    joints_m: np.ndarray  # (J, 3)
    parents: dict[int, int]  # Roots have no entry.

    @property
    def height_m(self) -> float:
        return float(np.ptp(self.vertices_m[:, 1]))

    def get_joint_position(self, name: str) -> np.ndarray:
        """Return the rest position of the joint `name`, in meters."""
        return self.joints_m[self.joint_names.index(name)]

    def get_bone_direction(self, start: str, end: str) -> np.ndarray:
        """Return the unit vector from the joint `start` to the joint `end` in the rest pose."""
        return normalize_vectors(self.get_joint_position(end) - self.get_joint_position(start))

    def compute_posed_from_rest(self, rotations: Mapping[str, Rotation]) -> np.ndarray:
        """Return (J, 4, 4) skinning transforms for local `rotations`, by joint name and in the rest pose's axes."""
        local_transforms = np.tile(np.eye(4), (len(self.joint_names), 1, 1))
        for name, rotation in rotations.items():
            joint = self.joint_names.index(name)
            local_transforms[joint, :3, :3] = rotation.as_matrix()
            local_transforms[joint, :3, 3] = self.joints_m[joint] - rotation.apply(self.joints_m[joint])
        return _compute_world_transforms(local_transforms, self.parents)

    def pose_mesh(self, rotations: Mapping[str, Rotation]) -> tuple[np.ndarray, np.ndarray]:
        """Return the vertices and normals, skinned by `compute_posed_from_rest(rotations)`."""
        transforms = self.compute_posed_from_rest(rotations)[self.skin_joints]
        return _apply_skinning(self.vertices_m, self.normals, transforms, self.skin_weights)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def load_character(path: Path) -> Character:
    """Read the skinned meshes, the skeleton and the base color texture of the .glb file at `path`."""
    with wrap_read_errors(path, "a rigged character"):
        gltf = load_glb(path)
        parents = {child: parent for parent, node in enumerate(gltf.nodes) for child in node.children}
        parent_from_node = np.stack([_compute_parent_from_node(node) for node in gltf.nodes])
        world_from_node = _compute_world_transforms(parent_from_node, parents)
        meshes = [
            _read_primitive(gltf, primitive, gltf.skins[node.skin], world_from_node)
            for node in gltf.nodes
            if node.skin is not None
            for primitive in gltf.meshes[node.mesh].primitives
        ]
        texture_srgb = _read_base_color_texture(gltf)
    vertex_count = 0
    for mesh in meshes:
        mesh["faces"] += vertex_count
        vertex_count += len(mesh["vertices_m"])
    return Character(
        **{field: np.concatenate([mesh[field] for mesh in meshes]) for field in meshes[0]},
        texture_srgb=texture_srgb,
        joint_names=[node.name or "" for node in gltf.nodes],
        joints_m=world_from_node[:, :3, 3],
        parents=parents,
    )


def _read_primitive(
    gltf: GLTF2, primitive: Primitive, skin: Skin, world_from_node: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the mesh fields of `Character` for one `primitive`."""
    attributes = primitive.attributes
    skin_indices = read_accessor(gltf, attributes.JOINTS_0)  # Into skin.joints.
    weights = read_accessor(gltf, attributes.WEIGHTS_0)
    joint_from_mesh = read_accessor(gltf, skin.inverseBindMatrices).reshape(-1, 4, 4).transpose(0, 2, 1)
    # The stored positions are in the modeling tool's units; only skinning converts them to meters.
    world_from_mesh = world_from_node[skin.joints] @ joint_from_mesh
    vertices_m, normals = _apply_skinning(
        read_accessor(gltf, attributes.POSITION),
        read_accessor(gltf, attributes.NORMAL),
        world_from_mesh[skin_indices],
        weights,
    )
    return {
        "vertices_m": vertices_m,
        "normals": normals,
        "uvs": read_accessor(gltf, attributes.TEXCOORD_0),
        "skin_joints": np.array(skin.joints)[skin_indices],
        "skin_weights": weights,
        "faces": read_accessor(gltf, primitive.indices).reshape(-1, 3).astype(np.uint32),
    }


def _read_base_color_texture(gltf: GLTF2) -> np.ndarray:
    """Decode the only material's base color texture to (H, W, 3) sRGB bytes."""
    [material] = gltf.materials
    texture = gltf.textures[material.pbrMetallicRoughness.baseColorTexture.index]
    image_index = texture.extensions.get("EXT_texture_webp", {}).get("source", texture.source)
    view = gltf.bufferViews[gltf.images[image_index].bufferView]
    start = view.byteOffset or 0
    encoded = gltf.binary_blob()[start : start + view.byteLength]
    return np.array(Image.open(io.BytesIO(encoded)).convert("RGB"))


def _compute_parent_from_node(node: Node) -> np.ndarray:
    if node.matrix:
        return np.reshape(node.matrix, (4, 4)).T
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(node.rotation or (0, 0, 0, 1)).as_matrix() * (node.scale or 1)
    matrix[:3, 3] = node.translation or 0
    return matrix


def _compute_world_transforms(local_transforms: np.ndarray, parents: Mapping[int, int]) -> np.ndarray:
    """Compose each of the (J, 4, 4) `local_transforms` with those of its ancestors. The nodes may be in any order."""

    def compute_transform(node: int) -> np.ndarray:
        if node not in parents:
            return local_transforms[node]
        return compute_transform(parents[node]) @ local_transforms[node]

    return np.stack([compute_transform(node) for node in range(len(local_transforms))])


def _apply_skinning(
    points: np.ndarray, normals: np.ndarray, transforms: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Skin (V, 3) `points` and `normals` by (V, K, 4, 4) `transforms` with (V, K) `weights`."""
    blended = np.einsum("vk,vkij->vij", weights, transforms)
    linear = blended[:, :3, :3]
    skinned_points = np.einsum("vij,vj->vi", linear, points) + blended[:, :3, 3]
    return skinned_points, normalize_vectors(np.einsum("vij,vj->vi", linear, normals))
