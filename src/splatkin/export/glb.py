"""Write binary glTF with a skin and animations, for either splats or a textured mesh."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pygltflib as gl
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import pad

from splatkin.arrays import Array
from splatkin.avatar import Avatar
from splatkin.body import JOINT_NAMES, Skeleton
from splatkin.export.bake import apply_mean_lighting, require_finite
from splatkin.motion import Motion
from splatkin.motion.gltf import COMPONENT_COUNTS, COMPONENT_TYPES
from splatkin.splat import SkinWeights

if TYPE_CHECKING:
    from splatkin.export.mesh.texture import TexturedMesh

_SPLAT_EXTENSION = "KHR_gaussian_splatting"
_SH_ATTRIBUTES = [f"SH_DEGREE_{degree}_COEF_{index}" for degree in (1, 2) for index in range(2 * degree + 1)]
_JPEG_QUALITY = 93
_MATERIAL_ROUGHNESS = 0.9


class _GlbBuilder:
    """Accumulates a glTF document and its binary buffer. Each `add_` method returns the new item's index."""

    def __init__(self) -> None:
        self.gltf = gl.GLTF2(asset=gl.Asset(generator="splatkin"))
        self._buffer = bytearray()

    def add_buffer_view(self, data: bytes, target: int | None = None) -> int:
        self.gltf.bufferViews.append(
            gl.BufferView(buffer=0, byteOffset=len(self._buffer), byteLength=len(data), target=target)
        )
        self._buffer += data + bytes(-len(data) % 4)
        return len(self.gltf.bufferViews) - 1

    def add_accessor(self, values: Array | Tensor, target: int | None = None, with_bounds: bool = False) -> int:
        rows = np.asarray(require_finite(values)).reshape(len(values), -1)
        component_type = next(code for code, dtype in COMPONENT_TYPES.items() if rows.dtype == dtype)
        accessor_type = next(name for name, count in COMPONENT_COUNTS.items() if count == rows.shape[1])
        buffer_view = self.add_buffer_view(rows.tobytes(), target)
        accessor = gl.Accessor(
            bufferView=buffer_view, componentType=component_type, count=len(rows), type=accessor_type
        )
        if with_bounds:
            accessor.min = rows.min(0).tolist()
            accessor.max = rows.max(0).tolist()
        self.gltf.accessors.append(accessor)
        return len(self.gltf.accessors) - 1

    def build_attributes(self, skin: SkinWeights, attributes: Mapping[str, Tensor]) -> gl.Attributes:
        """Add an accessor for each of `attributes`, and for the joints and weights of `skin`."""
        attributes = {
            **attributes,
            "JOINTS_0": (skin.joints * (skin.weights > 0)).byte(),  # The validator requires 0 where the weight is 0.
            "WEIGHTS_0": skin.weights / skin.weights.sum(1, keepdim=True),
        }
        accessors = {
            name: self.add_accessor(values, gl.ARRAY_BUFFER, with_bounds=name == "POSITION")
            for name, values in attributes.items()
        }
        return gl.Attributes(**accessors)

    def save(self, path: Path, primitive: gl.Primitive, skeleton: Skeleton, clips: Mapping[str, Motion]) -> None:
        """Write `primitive` to `path`, skinned to `skeleton`, with one animation per entry of `clips`."""
        gltf = self.gltf
        joint_count = len(skeleton.parents)
        for joint, parent in enumerate(skeleton.parents):
            offset = skeleton.joints[joint] - (skeleton.joints[parent] if joint else 0)
            children = [child for child in range(joint_count) if skeleton.parents[child] == joint]
            gltf.nodes.append(gl.Node(name=JOINT_NAMES[joint], translation=offset.tolist(), children=children))
        inverse_bind_matrices = torch.eye(4).repeat(joint_count, 1, 1)
        inverse_bind_matrices[:, 3, :3] = -skeleton.joints  # glTF matrices are column-major.
        gltf.skins = [
            gl.Skin(
                name="skeleton",
                joints=list(range(joint_count)),
                inverseBindMatrices=self.add_accessor(inverse_bind_matrices),
                skeleton=0,
            )
        ]
        gltf.meshes = [gl.Mesh(name="avatar", primitives=[primitive])]
        gltf.nodes.append(gl.Node(name="avatar", mesh=0, skin=0))
        gltf.scene = 0
        gltf.scenes = [gl.Scene(nodes=[0, joint_count])]
        gltf.animations = [self._build_animation(name, motion) for name, motion in clips.items()]
        gltf.buffers = [gl.Buffer(byteLength=len(self._buffer))]
        gltf.set_binary_blob(bytes(self._buffer))
        path.write_bytes(b"".join(gltf.save_to_bytes()))

    def _build_animation(self, name: str, motion: Motion) -> gl.Animation:
        time_accessor = self.add_accessor(torch.arange(len(motion)) / motion.fps, with_bounds=True)
        quats_xyzw = compute_continuous_quats(motion.poses.rotations)
        tracks = [(0, "translation", motion.poses.pelvis)]
        tracks += [(joint, "rotation", joint_quats) for joint, joint_quats in enumerate(quats_xyzw.unbind(1))]
        samplers = []
        channels = []
        for index, (joint, target_path, values) in enumerate(tracks):
            samplers.append(gl.AnimationSampler(input=time_accessor, output=self.add_accessor(values)))
            target = gl.AnimationChannelTarget(node=joint, path=target_path)
            channels.append(gl.AnimationChannel(sampler=index, target=target))
        return gl.Animation(name=name, samplers=samplers, channels=channels)


def compute_continuous_quats(rotations: Tensor) -> Tensor:
    """Convert (F, J, 3) rotation vectors to (F, J, 4) xyzw quaternions.

    Each is in the same hemisphere as the previous frame's, so linear interpolation takes the shortest arc.
    """
    quats = torch.from_numpy(Rotation.from_rotvec(rotations.reshape(-1, 3).numpy()).as_quat()).float()
    quats = quats.unflatten(0, rotations.shape[:2])
    flip_counts = pad((quats[1:] * quats[:-1]).sum(2) < 0, (0, 0, 1, 0)).cumsum(0)
    return quats * (1 - 2 * (flip_counts[:, :, None] % 2))


def write_splat_glb(path: Path, avatar: Avatar, clips: Mapping[str, Motion], view_dependent: bool) -> None:
    """Write `avatar` as a skinned point primitive with KHR_gaussian_splatting, with SH if `view_dependent`."""
    baked = apply_mean_lighting(avatar.get_canonical_splats())
    splats = baked.splats
    splat_attributes = {
        "ROTATION": splats.unit_quats_wxyz.roll(-1, 1),
        "SCALE": splats.scales,
        "OPACITY": splats.opacities,
        "SH_DEGREE_0_COEF_0": baked.sh_dc,
    }
    if view_dependent:
        splat_attributes |= zip(_SH_ATTRIBUTES, baked.sh_coefficients.unbind(1), strict=False)
    attributes = {"POSITION": splats.means, "COLOR_0": _convert_srgb_to_linear(splats.colors).clamp(0, 1)}
    attributes |= {f"{_SPLAT_EXTENSION}:{name}": values for name, values in splat_attributes.items()}

    builder = _GlbBuilder()
    builder.gltf.extensionsUsed = [_SPLAT_EXTENSION]
    primitive = gl.Primitive(
        attributes=builder.build_attributes(avatar.skin, attributes),
        mode=gl.POINTS,
        extensions={_SPLAT_EXTENSION: {"kernel": "ellipse", "colorSpace": "srgb_rec709_display"}},
    )
    builder.save(path, primitive, avatar.skeleton, clips)


def write_mesh_glb(path: Path, mesh: "TexturedMesh", skeleton: Skeleton, clips: Mapping[str, Motion]) -> None:
    """Write `mesh` as skinned triangles with an embedded JPEG texture, and its soles on y = 0 in the rest pose."""
    # The clips set the pelvis in world coordinates, so translating the mesh with its skeleton does not change them.
    floor_offset = mesh.vertices[:, 1].min() * torch.tensor([0, 1, 0])
    mesh = replace(mesh, vertices=mesh.vertices - floor_offset)
    skeleton = replace(skeleton, joints=skeleton.joints - floor_offset)
    jpeg = io.BytesIO()
    Image.fromarray(mesh.texture).save(jpeg, "JPEG", quality=_JPEG_QUALITY, subsampling=0)

    builder = _GlbBuilder()
    image_view = builder.add_buffer_view(jpeg.getvalue())
    builder.gltf.images = [gl.Image(name="colour", bufferView=image_view, mimeType="image/jpeg")]
    builder.gltf.textures = [gl.Texture(source=0)]
    pbr = gl.PbrMetallicRoughness(
        baseColorTexture=gl.TextureInfo(index=0), metallicFactor=0, roughnessFactor=_MATERIAL_ROUGHNESS
    )
    builder.gltf.materials = [gl.Material(name="avatar", pbrMetallicRoughness=pbr, alphaCutoff=None)]
    indices = builder.add_accessor(mesh.triangles.flatten().numpy().astype("<u4"), gl.ELEMENT_ARRAY_BUFFER)
    attributes = {"POSITION": mesh.vertices, "NORMAL": mesh.normals, "TEXCOORD_0": mesh.uvs}
    primitive = gl.Primitive(attributes=builder.build_attributes(mesh.skin, attributes), indices=indices, material=0)
    builder.save(path, primitive, skeleton, clips)


def _convert_srgb_to_linear(colors: Tensor) -> Tensor:
    return torch.where(colors < 0.04045, colors / 12.92, ((colors + 0.055) / 1.055) ** 2.4)
