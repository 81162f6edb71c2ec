"""Open an export in Blender. Run this with a Python that has `bpy`:

blender_script.py read INPUT OUTPUT.npz FRAME...    Save the joints at each frame, and the mesh at the last.
blender_script.py convert-via-fbx INPUT OUTPUT.glb  Convert to FBX with Mixamo bone names, and from that to GLB.
"""

import re
import sys

import bpy
import numpy as np

MIXAMO_NAMES = {
    "hip": "UpLeg",
    "knee": "Leg",
    "ankle": "Foot",
    "foot": "ToeBase",
    "collar": "Shoulder",
    "shoulder": "Arm",
    "elbow": "ForeArm",
    "wrist": "Hand",
}


def reset_scene():
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.context.scene.render.fps = 30


def to_y_up(points):
    return np.array(points)[..., [0, 2, 1]] * (1, 1, -1)


def import_armature(path):
    reset_scene()
    if path.endswith(".bvh"):
        bpy.ops.import_anim.bvh(filepath=path, global_scale=0.01, update_scene_duration=True)
    else:
        bpy.ops.import_scene.gltf(filepath=path)
    [armature] = (scene_object for scene_object in bpy.context.scene.objects if scene_object.type == "ARMATURE")
    return armature


def to_mixamo_name(joint_name):
    side, _, part = joint_name.rpartition("_")
    is_finger = side and re.search(r"\d", part)
    default_name = f"Hand{part.title()}" if is_finger else part.title()
    return f"mixamorig:{side.title()}{MIXAMO_NAMES.get(part, default_name)}"


def convert_via_fbx(input_path, output_path):
    armature = import_armature(input_path)
    for bone in armature.data.bones:
        bone.name = to_mixamo_name(bone.name)
    scene = bpy.context.scene
    scene.frame_start, scene.frame_end = map(round, armature.animation_data.action.frame_range)
    fbx_path = f"{output_path}.fbx"
    bpy.ops.export_scene.fbx(filepath=fbx_path, bake_anim_use_all_actions=False, bake_anim_use_nla_strips=False)
    reset_scene()
    bpy.ops.import_scene.fbx(filepath=fbx_path)
    bpy.ops.export_scene.gltf(filepath=output_path)


def read_mesh(mesh_object):
    """Return the skinned vertices at the current frame, the signed volume, and the texture color at each vertex."""
    mesh = mesh_object.evaluated_get(bpy.context.evaluated_depsgraph_get()).data
    vertices = to_y_up([mesh_object.matrix_world @ vertex.co for vertex in mesh.vertices])
    volume_m3 = np.linalg.det(vertices[[face.vertices for face in mesh.polygons]]).sum() / 6
    uvs = np.zeros((len(mesh.vertices), 2))
    uvs[[loop.vertex_index for loop in mesh.loops]] = [loop.uv for loop in mesh.uv_layers[0].data]
    [image] = bpy.data.images
    pixels = np.empty(len(image.pixels), np.float32)
    image.pixels.foreach_get(pixels)
    columns, rows = (uvs * image.size).astype(int).T
    return {"vertices": vertices, "volume_m3": volume_m3, "colors": pixels.reshape(*image.size, 4)[rows, columns, :3]}


def save_scene_arrays(input_path, output_path, *frames):
    armature = import_armature(input_path)
    first_frame = 1 if input_path.endswith(".bvh") else 0
    arrays = {"names": [bone.name for bone in armature.pose.bones], "joints": []}
    for frame in frames:
        bpy.context.scene.frame_set(first_frame + int(frame))
        arrays["joints"].append(to_y_up([armature.matrix_world @ bone.head for bone in armature.pose.bones]))
    for mesh_object in armature.children:
        arrays |= read_mesh(mesh_object)
    np.savez(output_path, **arrays)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    {"read": save_scene_arrays, "convert-via-fbx": convert_via_fbx}[command](*arguments)
