"""Render varied people for the demonstration generators, by blending, recoloring and posing rigged characters.

The characters must share their triangles and UV layout, as those of the VALID library do. Each person is generated from
one normally distributed code. OUT/body, face, hand and shoes each get one image per person, and codes.npy.
The camera is orthographic and the lighting is simple, because many small images are needed.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numba
import numpy as np
import tyro
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from scipy.special import ndtr, softmax

from splatkin.progress import showing_progress, track_progress
from splatkin_dev.character import Character, load_character, normalize_vectors

# The number of values in a code that control each attribute, in order.
ATTRIBUTE_SIZES = {
    "head": 3,
    "outfit": 3,
    "skin": 2,
    "hair": 2,
    "top": 3,
    "bottom": 3,
    "shoes": 3,
    "background": 3,
    "proportions": 2,
    "body_yaw": 1,
    "head_rotation": 2,
    "arms": 2,
    "elbows": 2,
    "stance": 1,
    "light": 1,
    "framing": 3,
}
TEXTURE_SIZE = 512
SUPERSAMPLING_FACTOR = 3
BODY_TRIANGLE_COUNT = 41792  # The triangles of the eyes and the teeth follow.
STANDARD_HEIGHT_M = 1.78
# For each material: a point of the shared UV layout that shows it clearly, and its range as fractions of the height.
SWATCH_UVS = {"skin": (0.22, 0.33), "hair": (0.33, 0.05), "top": (0.8, 0.62), "bottom": (0.6, 0.62)}
HEIGHT_RANGES = {"skin": (0.07, 1), "hair": (0.875, 1), "top": (0.5, 0.875), "bottom": (0.07, 0.62)}
MAX_VERTEX_MATCH_DISTANCE = 0.002  # The mean distance between matched vertices, in UV units.

BODY_CENTER_M = np.array([0, 0.92])
BODY_WIDTH_M = 1.0
BODY_SIZE_PX = (128, 256)


@dataclass(frozen=True)
class PartFraming:
    joint_names: tuple[str, ...]  # The image is centered on the mean of these joints.
    vertical_offset_m: float
    width_m: float
    size_px: tuple[int, int]


PART_FRAMINGS = {
    "face": PartFraming(("LeftEye", "RightEye"), -0.04, 0.38, (64, 64)),
    "hand": PartFraming(("LeftHand", "LeftHandMiddle2"), 0.0, 0.28, (32, 32)),
    "shoes": PartFraming(("LeftFoot", "RightFoot"), 0.02, 0.6, (64, 32)),
}


@dataclass(frozen=True)
class CharacterBasis:
    """The characters between which people are blended."""

    characters: list[Character]  # All with the vertex order of the first.
    # (characters, TEXTURE_SIZE, TEXTURE_SIZE, 10): the skin's RGB relative to its median, the RGB that is not
    # recolored, and the brightness of the hair, top, bottom and shoes relative to their means.
    material_layers: np.ndarray
    skin_colors: np.ndarray  # (characters, 3)
    head_weights: np.ndarray  # (vertices, 1), 0 to 1


@numba.njit(cache=True)
def rasterize_attributes(
    points_px: np.ndarray, faces: np.ndarray, attributes: np.ndarray, width: int, height: int
) -> np.ndarray:
    """Interpolate the (V, C) `attributes` on the triangle of greatest z at each pixel. Append a coverage channel."""
    image = np.zeros((height, width, attributes.shape[1] + 1), np.float32)
    z_buffer = np.full((height, width), -np.inf)
    for a, b, c in faces:
        ax, ay, az = points_px[a]
        bx, by, bz = points_px[b]
        cx, cy, cz = points_px[c]
        area = (bx - ax) * (cy - ay) - (by - ay) * (cx - ax)
        if area == 0:
            continue
        for row in range(max(int(min(ay, by, cy)), 0), min(int(max(ay, by, cy)) + 1, height)):
            for column in range(max(int(min(ax, bx, cx)), 0), min(int(max(ax, bx, cx)) + 1, width)):
                x, y = column + 0.5 - ax, row + 0.5 - ay
                u = (x * (cy - ay) - y * (cx - ax)) / area
                v = ((bx - ax) * y - (by - ay) * x) / area
                z = az + u * (bz - az) + v * (cz - az)
                if min(u, v, 1 - u - v) >= 0 and z > z_buffer[row, column]:
                    z_buffer[row, column] = z
                    image[row, column, -1] = 1
                    for channel in range(attributes.shape[1]):
                        image[row, column, channel] = (
                            (1 - u - v) * attributes[a, channel]
                            + u * attributes[b, channel]
                            + v * attributes[c, channel]
                        )
    return image


def extract_material_layers(character: Character) -> tuple[np.ndarray, np.ndarray]:
    """Return the 10 material layers and the skin color of `character`.

    Each texel gets the material whose swatch is nearest in color, among those that its height allows, or else shoes.
    """
    texture = cv2.resize(character.texture_srgb, (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_AREA)
    texture = texture / np.float32(255)
    uv_points_px = np.c_[character.uvs * TEXTURE_SIZE, np.zeros(len(character.uvs))]
    vertex_heights = character.vertices_m[:, 1:2] / character.height_m
    body_faces = character.faces[:BODY_TRIANGLE_COUNT]
    height_map = rasterize_attributes(uv_points_px, body_faces, vertex_heights, TEXTURE_SIZE, TEXTURE_SIZE)
    height_map = np.where(height_map[:, :, 1:], height_map, cv2.dilate(height_map, np.ones((5, 5))))
    heights, coverage = np.moveaxis(height_map, 2, 0)

    lab = cv2.cvtColor(cv2.GaussianBlur(texture, (0, 0), 0.8), cv2.COLOR_RGB2Lab) * (0.5, 1, 1)
    blurred_lab = cv2.blur(lab, (15, 15))
    costs = []
    for material, (u, v) in SWATCH_UVS.items():
        min_height, max_height = HEIGHT_RANGES[material]
        swatch_lab = blurred_lab[int(v * TEXTURE_SIZE), int(u * TEXTURE_SIZE)]
        is_out_of_range = (heights < min_height) | (heights > max_height)
        costs.append(np.linalg.norm(lab - swatch_lab, axis=2) + 1e3 * is_out_of_range)
    costs.append(np.full_like(heights, 500))  # Shoes.
    labels = np.where(coverage > 0, np.argmin(costs, 0), -1)

    skin_color = np.median(texture[labels == 0], 0)
    # A dark skin texture has more relative contrast, which would be exaggerated when it is lightened.
    relative_skin = (texture / skin_color) ** (0.5 + 0.7 * skin_color.mean())
    gray = texture.mean(2) + 0.08
    brightness_layers = [(labels == label) * (gray / gray[labels == label].mean()) ** 0.8 for label in range(1, 5)]
    layers = np.dstack(
        [(labels == 0)[..., None] * relative_skin, (labels < 0)[..., None] * texture, *brightness_layers]
    )
    return layers.astype(np.float32), skin_color


def match_vertex_order(character: Character, reference: Character) -> Character:
    """Return `reference` with the geometry of `character`, whose file orders the same vertices differently."""

    def compute_match_keys(source: Character) -> np.ndarray:
        # Left and right limbs share texels, so the position is part of the key.
        return np.c_[source.uvs, 0.05 * source.vertices_m / source.height_m]

    distances, indices = KDTree(compute_match_keys(character)).query(compute_match_keys(reference))
    if distances.mean() > MAX_VERTEX_MATCH_DISTANCE:
        raise SystemExit(
            "The characters must share their triangles and UV layout "
            f"(mean vertex distance {distances.mean():.4f}, tolerance {MAX_VERTEX_MATCH_DISTANCE})."
        )
    joints_m = np.stack([character.get_joint_position(name.partition("_end")[0]) for name in reference.joint_names])
    return replace(
        reference, vertices_m=character.vertices_m[indices], normals=character.normals[indices], joints_m=joints_m
    )


def build_character_basis(characters: list[Character]) -> CharacterBasis:
    reference = characters[0]
    matched_characters = [match_vertex_order(character, reference) for character in characters]
    material_layers, skin_colors = zip(*map(extract_material_layers, characters), strict=True)
    is_head_joint = reference.skin_joints == reference.joint_names.index("Head")
    head_weights = (reference.skin_weights * is_head_joint).sum(1, keepdims=True)
    head_weights[reference.faces[BODY_TRIANGLE_COUNT:]] = 1
    return CharacterBasis(matched_characters, np.stack(material_layers), np.stack(skin_colors), head_weights)


def blend_characters(
    basis: CharacterBasis, head_blend: np.ndarray, outfit_blend: np.ndarray, proportions: np.ndarray
) -> Character:
    """Put the head of `head_blend` on the body of `outfit_blend`. `proportions` vary its width and its leg length."""
    reference = basis.characters[0]
    height_scales = np.array([STANDARD_HEIGHT_M / character.height_m for character in basis.characters])
    all_joints_m = [character.joints_m for character in basis.characters]
    all_vertices_m = [character.vertices_m for character in basis.characters]
    all_normals = [character.normals for character in basis.characters]

    def blend_arrays(weights: np.ndarray, arrays: list[np.ndarray]) -> np.ndarray:
        return sum(weight * array for weight, array in zip(weights, arrays, strict=True))

    head_index = reference.joint_names.index("Head")
    joints_m = blend_arrays(outfit_blend * height_scales, all_joints_m)
    head_offset_m = joints_m[head_index] - blend_arrays(head_blend * height_scales, all_joints_m)[head_index]
    head_vertices_m = blend_arrays(head_blend * height_scales, all_vertices_m) + head_offset_m
    vertices_m = blend_arrays(outfit_blend * height_scales, all_vertices_m)
    vertices_m += basis.head_weights * (head_vertices_m - vertices_m)
    head_normals = blend_arrays(head_blend, all_normals)
    body_normals = blend_arrays(outfit_blend, all_normals)
    normals = normalize_vectors(basis.head_weights * head_normals + (1 - basis.head_weights) * body_normals)
    for points_m in (vertices_m, joints_m):
        points_m[:, 0] *= 1 + 0.1 * proportions[0] * np.clip((1.6 - points_m[:, 1]) / 0.15, 0.3, 1)
        points_m[:, 1] += 0.04 * proportions[1] * np.minimum(points_m[:, 1], 0.9)
    return replace(reference, vertices_m=vertices_m, normals=normals, joints_m=joints_m)


def build_pose(person: Character, attributes: dict[str, np.ndarray]) -> dict[str, Rotation]:
    """Return a standing pose, by joint name. `attributes` are uniform from -1 to 1."""

    def make_rotation(x: float = 0, y: float = 0, z: float = 0) -> Rotation:
        return Rotation.from_rotvec([x, y, z], degrees=True)

    head_yaw, head_roll = attributes["head_rotation"]
    pose = {
        "Hips": make_rotation(y=18 * attributes["body_yaw"][0]),
        "Head": make_rotation(y=14 * head_yaw, z=5 * head_roll),
    }
    for index, (side, sign) in enumerate({"Left": 1, "Right": -1}.items()):
        rest_direction = person.get_bone_direction(f"{side}Arm", f"{side}ForeArm")
        rest_abduction_deg = np.degrees(np.arctan2(abs(rest_direction[0]), -rest_direction[1]))
        arm_abduction_deg = 26 + 5 * attributes["arms"][index] - rest_abduction_deg
        leg_abduction_deg = sign * (1.5 + 2 * attributes["stance"][0])
        pose |= {
            f"{side}Shoulder": make_rotation(z=-sign * 11),
            f"{side}Arm": make_rotation(z=sign * arm_abduction_deg),
            f"{side}ForeArm": make_rotation(y=-sign * (12 + 10 * attributes["elbows"][index]), z=-sign * 3),
            f"{side}UpLeg": make_rotation(z=leg_abduction_deg),
            f"{side}Foot": make_rotation(y=sign * 10, z=-leg_abduction_deg),
        }
    return pose


def build_color_matrix(attributes: dict[str, np.ndarray], skin_colors: np.ndarray) -> np.ndarray:
    """Return the (10, 3) matrix that maps a texel's material layers to RGB."""

    def compute_garment_color(garment: str, lightness: float, saturation: float) -> np.ndarray:
        tone, red, blue = attributes[garment]
        tint = 1 + saturation * np.array([red, -0.4 * (red + blue), blue])
        return np.clip(lightness * (1 + 0.7 * tone) * tint, 0.03, 0.92)

    darkest_skin = skin_colors[skin_colors.sum(1).argmin()]
    lightest_skin = skin_colors[skin_colors.sum(1).argmax()]
    skin_tone, skin_tint = attributes["skin"]
    skin_color = darkest_skin + (lightest_skin - darkest_skin) * (0.5 + 0.5 * skin_tone)
    skin_color = skin_color * (1 + skin_tint * np.r_[0, 0.02, 0.07])
    hair_tone, hair_tint = attributes["hair"]
    hair_color = 0.06 + (0.5 + 0.5 * hair_tone) ** 2 * ([0.6, 0.44, 0.26] + hair_tint * np.r_[0, 0.1, 0.1])
    return np.vstack(
        [
            np.diag(skin_color),
            np.eye(3),
            hair_color,
            compute_garment_color("top", lightness=0.48, saturation=0.45),
            compute_garment_color("bottom", lightness=0.33, saturation=0.3),
            compute_garment_color("shoes", lightness=0.3, saturation=0.3),
        ]
    )


def render_portraits(basis: CharacterBasis, code: np.ndarray) -> dict[str, np.ndarray]:
    """Return the uint8 RGB images of the body and of each part of the person that `code` specifies."""
    segments = np.split(code, np.cumsum(list(ATTRIBUTE_SIZES.values()))[:-1])
    normal_attributes = dict(zip(ATTRIBUTE_SIZES, segments, strict=True))
    attributes = {name: 2 * ndtr(values) - 1 for name, values in normal_attributes.items()}  # Uniform, -1 to 1.
    character_count = len(basis.characters)
    # Faces blend well, but shorts and trousers do not, so one outfit usually dominates.
    head_blend = softmax(1.5 * normal_attributes["head"][:character_count])
    outfit_blend = softmax(8 * normal_attributes["outfit"][:character_count])
    person = blend_characters(basis, head_blend, outfit_blend, attributes["proportions"])
    pose = build_pose(person, attributes)
    vertices_m, normals = person.pose_mesh(pose)
    transforms = person.compute_posed_from_rest(pose)
    joints_m = np.einsum("jab,jb->ja", transforms[:, :3, :3], person.joints_m) + transforms[:, :3, 3]
    light_direction = normalize_vectors(np.array([0.6 * attributes["light"][0], 0.5, 0.8]))
    vertex_shading = 0.5 + 0.6 * np.maximum(normals @ light_direction, 0)
    vertex_attributes = np.c_[person.uvs * TEXTURE_SIZE, vertex_shading, basis.head_weights]
    color_matrix = build_color_matrix(attributes, basis.skin_colors).astype(np.float32)
    background_tone, background_red, background_blue = attributes["background"]
    background = 0.84 + 0.08 * background_tone + 0.04 * np.array([background_red, 0, background_blue])

    def render_image(center_m: np.ndarray, width_m: float, size_px: tuple[int, int]) -> np.ndarray:
        width, height = (SUPERSAMPLING_FACTOR * length for length in size_px)
        points_px = (vertices_m - [*center_m, 0]) * (1, -1, 1) * (width / width_m) + (width / 2, height / 2, 0)
        fragments = rasterize_attributes(points_px, person.faces, vertex_attributes, width, height)
        is_covered = fragments[:, :, -1] > 0
        u, v, shading, head_weights, _ = fragments[is_covered].T
        texels = basis.material_layers[:, v.astype(int) % TEXTURE_SIZE, u.astype(int) % TEXTURE_SIZE] @ color_matrix
        character_weights = outfit_blend + np.outer(head_weights, head_blend - outfit_blend)
        colors = np.tile(background.astype(np.float32), (height, width, 1))
        colors[is_covered] = np.einsum("cp,cpk->pk", shading * character_weights.T, texels)
        return cv2.resize(255 * colors.clip(0, 1), size_px, interpolation=cv2.INTER_AREA).round().astype(np.uint8)

    images = {"body": render_image(BODY_CENTER_M, BODY_WIDTH_M, BODY_SIZE_PX)}
    # A detector's box is slightly off, so the framing is jittered to let the part's generator follow it.
    position_jitter = attributes["framing"][:2]
    zoom_jitter = attributes["framing"][2]
    for part, framing in PART_FRAMINGS.items():
        joint_indices = [person.joint_names.index(name) for name in framing.joint_names]
        center_m = joints_m[joint_indices, :2].mean(0) + np.array([0, framing.vertical_offset_m])
        width_m = framing.width_m * (1 + 0.05 * zoom_jitter)
        images[part] = render_image(center_m + 0.012 * position_jitter, width_m, framing.size_px)
    return images


def main(characters: list[Path], /, out: Path, count: int = 8000, seed: int = 0) -> None:
    """Render varied people, and their faces, left hands and shoes.

    Args:
        characters: Up to three characters from the VALID library, as binary glTF.
        out: The output directory.
        count: The number of people.
        seed: The seed of their codes.
    """
    basis = build_character_basis([load_character(path) for path in characters])
    codes = np.random.default_rng(seed).normal(size=(count, sum(ATTRIBUTE_SIZES.values())))
    codes /= np.sqrt(np.square(codes).mean(1, keepdims=True))  # As StyleGAN2's mapping network does.
    for part in ("body", *PART_FRAMINGS):
        (out / part).mkdir(parents=True, exist_ok=True)
        np.save(out / part / "codes.npy", codes.astype(np.float32))
    with showing_progress():
        for index, code in enumerate(track_progress(codes, "Rendering")):
            for part, image in render_portraits(basis, code).items():
                cv2.imwrite(str(out / part / f"{index:06d}.png"), image[:, :, ::-1])


if __name__ == "__main__":
    tyro.cli(main)
