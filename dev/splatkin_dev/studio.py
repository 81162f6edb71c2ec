"""Render a posed character in a room, with Mitsuba.

The images are ray traced from a triangle mesh, so they are independent of splatkin's renderer and body model. Light is
gathered at the mesh's vertices and on a coarse grid over the room, then interpolated. That gives soft shadows without
noise, at a fraction of the cost of path tracing every pixel.

The world frame is glTF's: meters, y up, the floor at y = 0. The camera looks along -z.

Mitsuba compiles its CPU kernels with the system's LLVM. With LLVM 15 it aborts ("Cannot select: fmaximum"); set
DRJIT_LIBLLVM_PATH to a newer libLLVM, such as version 19.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import drjit as dr
import mitsuba as mi
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from splatkin_dev.character import Character, normalize_vectors

mi.set_variant("llvm_ad_rgb")

WIDTH_PX = 720
HEIGHT_PX = 960
FOCAL_LENGTH_PX = 1250.0

BODY_HEIGHT_FRACTION = 0.83  # Of the image height.
CAMERA_HEIGHT_FRACTION = 0.72  # Of the body height: the chest.
WALL_Z_M = -1.6

SUBPIXELS_PER_SIDE = 3  # Camera rays along each side of a pixel.
DEFAULT_LIGHT_RAY_COUNT = 256  # For each point where light is gathered.
OCCLUDED_LIGHT_FRACTION = 0.25  # The light that an occluded ray keeps, to approximate the bounce off the body.
RAY_OFFSET_M = 0.002  # Along the normal, so that a light ray does not intersect the surface that it starts on.
SHADOW_GRID_STEP_PX = 6
TEXTURE_SEED = 0


@dataclass(frozen=True, eq=False)
class StudioCamera:
    """A pinhole camera with OpenCV's axes (x right, y down, z forward) and pixel centers at +0.5."""

    position_m: np.ndarray
    world_from_camera: Rotation
    focal_length_px: float = FOCAL_LENGTH_PX
    size_px: tuple[int, int] = WIDTH_PX, HEIGHT_PX
    principal_point_px: tuple[float, float] = WIDTH_PX / 2, HEIGHT_PX / 2

    def compute_ray_directions(self, step_px: float) -> np.ndarray:
        """Return (rows, columns, 3) unit vectors in the world, through the centers of square cells of `step_px`."""
        width, height = self.size_px
        center_x_px, center_y_px = self.principal_point_px
        x_px, y_px = np.meshgrid(
            np.arange(step_px / 2, width, step_px) - center_x_px, np.arange(step_px / 2, height, step_px) - center_y_px
        )
        directions = normalize_vectors(np.stack([x_px, y_px, np.full_like(x_px, self.focal_length_px)], -1))
        return directions @ self.world_from_camera.as_matrix().T

    @cached_property
    def pixel_rays(self) -> "mi.Ray3f":
        return self._create_rays(1)

    @cached_property
    def subpixel_rays(self) -> "mi.Ray3f":
        return self._create_rays(1 / SUBPIXELS_PER_SIDE)

    def crop_around(self, target_m: np.ndarray, width_m: float, side_px: int) -> "StudioCamera":
        """Return a square crop that is centered on `target_m` and `width_m` wide there. Only the intrinsics change."""
        x_m, y_m, depth_m = self.world_from_camera.inv().apply(target_m - self.position_m)
        px_per_m = side_px / width_m
        return replace(
            self,
            focal_length_px=px_per_m * depth_m,
            size_px=(side_px, side_px),
            principal_point_px=(side_px / 2 - px_per_m * x_m, side_px / 2 - px_per_m * y_m),
        )

    def _create_rays(self, step_px: float) -> "mi.Ray3f":
        directions = dr.unravel(mi.Vector3f, _to_flat_floats(self.compute_ray_directions(step_px)))
        return mi.Ray3f(mi.Point3f(self.position_m.tolist()), directions)


@dataclass(frozen=True, eq=False)
class PosedScene:
    """A Mitsuba scene of a posed character on the floor, with the light at its vertices."""

    scene: "mi.Scene"
    albedo: "mi.Texture"
    corner_normals: np.ndarray  # (faces, 3 corners, 3)
    light_ray_count: int


class Room:
    """The room from one camera, whose background is rendered once."""

    def __init__(self, camera: StudioCamera) -> None:
        self.camera = camera
        self._background_linear = _render_empty_room(camera.position_m, camera.compute_ray_directions(1))

    def render(self, posed: PosedScene) -> tuple[np.ndarray, np.ndarray]:
        """Return the (H, W, 3) sRGB image, and the body's (H, W) coverage of each pixel."""
        body_linear, coverage = trace_body(posed, self.camera)
        background_linear = self._background_linear * _compute_room_shadow(posed, self.camera)
        return encode_srgb(body_linear + (1 - coverage) * background_linear), coverage[..., 0]


def make_rotation_deg(x: float = 0.0, y: float = 0.0, z: float = 0.0) -> Rotation:
    """Return the rotation of the rotation vector (`x`, `y`, `z`), in degrees."""
    return Rotation.from_rotvec([x, y, z], degrees=True)


def place_camera(body_height_m: float) -> StudioCamera:
    """Return a camera at chest height that frames a body at the origin."""
    height_m = CAMERA_HEIGHT_FRACTION * body_height_m
    distance_m = FOCAL_LENGTH_PX * body_height_m / (BODY_HEIGHT_FRACTION * HEIGHT_PX)
    # Aiming halfway between the directions of the feet and the top of the head centers the body.
    tilt_deg = np.degrees(np.arctan2([height_m, height_m - body_height_m], distance_m).mean())
    return StudioCamera(np.array([0, height_m, distance_m]), make_rotation_deg(x=180 - tilt_deg))


def build_scene(character: Character, vertices_m: np.ndarray) -> "mi.Scene":
    mesh = mi.Mesh("body")
    mesh.from_fields(
        faces=mi.TensorXu(character.faces.astype(np.uint32)),
        positions=mi.TensorXf(vertices_m.astype(np.float32)),
        texcoords=mi.TensorXf(character.uvs.astype(np.float32)),
    )
    return mi.load_dict({"type": "scene", "body": mesh})


def set_vertex_light(scene: "mi.Scene", vertex_light: np.ndarray) -> None:
    """Store the (V,) `vertex_light` in the mesh of `scene`, for `trace_body`."""
    (mesh,) = scene.shapes()
    mesh.add_attribute("vertex_light", mi.TensorXf(vertex_light[:, None]))


def load_albedo(character: Character) -> "mi.Texture":
    return mi.load_dict({"type": "bitmap", "bitmap": mi.Bitmap(character.texture_srgb)})


def gather_light(
    scene: "mi.Scene", points_m: np.ndarray, normals: np.ndarray, ray_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the radiance of a white diffuse surface at each of `points_m`, with the body's shadow and without it."""
    ray_index, point_index = dr.meshgrid(dr.arange(mi.UInt32, ray_count), dr.arange(mi.UInt32, len(points_m)))
    origin_m = dr.gather(mi.Vector3f, _to_flat_floats(points_m), point_index)
    normal = dr.gather(mi.Vector3f, _to_flat_floats(normals), point_index)
    # Every point uses the same cosine-weighted spiral of directions, so the light does not flicker between frames.
    radius = dr.sqrt((mi.Float(ray_index) + 0.5) / ray_count)
    sin, cos = dr.sincos(mi.Float(ray_index) * dr.pi * (3 - 5**0.5))
    direction = mi.Frame3f(normal).to_world(mi.Vector3f(radius * cos, radius * sin, dr.sqrt(1 - radius**2)))
    window_light = dr.maximum(dr.dot(direction, dr.normalize(mi.Vector3f(-0.4, 0.55, 0.75))), 0) ** 3
    unshadowed = 0.7 + 0.25 * direction.y + 1.3 * window_light
    is_occluded = scene.ray_test(mi.Ray3f(mi.Point3f(origin_m + RAY_OFFSET_M * normal), direction))
    shadowed = unshadowed * dr.select(is_occluded, OCCLUDED_LIGHT_FRACTION, 1.0)
    dr.eval(shadowed, unshadowed)
    return shadowed.numpy().reshape(-1, ray_count).mean(1), unshadowed.numpy().reshape(-1, ray_count).mean(1)


def iter_posed_scenes(
    character: Character, poses: Iterable[Mapping[str, Rotation]], light_ray_count: int = DEFAULT_LIGHT_RAY_COUNT
) -> Iterator[PosedScene]:
    """Yield `character` in each of `poses`, with its lowest vertex on the floor."""
    albedo = load_albedo(character)
    for pose in poses:
        vertices_m, normals = character.pose_mesh(pose)
        vertices_m[:, 1] -= vertices_m[:, 1].min()
        scene = build_scene(character, vertices_m)
        vertex_light, _ = gather_light(scene, vertices_m, normals, light_ray_count)
        set_vertex_light(scene, vertex_light)
        yield PosedScene(scene, albedo, normals[character.faces], light_ray_count)


def trace_body(posed: PosedScene, camera: StudioCamera) -> tuple[np.ndarray, np.ndarray]:
    """Return the body's (H, W, 3) linear color, premultiplied by its coverage, and that (H, W, 1) coverage."""
    (mesh,) = posed.scene.shapes()
    hit = posed.scene.ray_intersect(camera.subpixel_rays, mi.RayFlags.Default, coherent=True)
    is_on_body = hit.is_valid()
    color = posed.albedo.eval(hit, is_on_body) * mesh.eval_attribute_1("vertex_light", hit, is_on_body)
    channels = [dr.select(is_on_body, channel, 0.0) for channel in (*color, mi.Float(1))]
    dr.eval(channels)
    rgba = np.stack([_average_subpixels(channel, camera) for channel in channels], -1)
    return rgba[..., :3], rgba[..., 3:]


def trace_geometry(posed: PosedScene, camera: StudioCamera) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth in meters and the smooth camera-space normal at each pixel's center, or zeros off the body."""
    hit = posed.scene.ray_intersect_preliminary(camera.pixel_rays, coherent=True)
    axis_cosines = dr.dot(camera.pixel_rays.d, mi.Vector3f(camera.world_from_camera.apply([0, 0, 1]).tolist()))
    depths_m = dr.select(hit.is_valid(), hit.t * axis_cosines, 0.0)
    dr.eval(depths_m, hit.prim_index, hit.prim_uv)
    is_on_body = depths_m.numpy() > 0
    u, v = hit.prim_uv.numpy()[:, is_on_body]
    corner_normals = posed.corner_normals[hit.prim_index.numpy()[is_on_body]]
    world_normals = np.einsum("kp,pki->pi", [1 - u - v, u, v], corner_normals)
    normals = np.zeros((len(is_on_body), 3), np.float32)
    normals[is_on_body] = camera.world_from_camera.inv().apply(normalize_vectors(world_normals))
    width, height = camera.size_px
    return depths_m.numpy().reshape(height, width), normals.reshape(height, width, 3)


def encode_srgb(linear: np.ndarray) -> np.ndarray:
    """Convert `linear` colors from 0 to 1 to uint8 sRGB."""
    linear = np.clip(linear, 0, 1).astype(np.float32)
    encoded = np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.round(255 * encoded).astype(np.uint8)


def encode_unpremultiplied_srgb(premultiplied_linear: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """Convert the outputs of `trace_body` to uint8 sRGB with straight alpha."""
    return encode_srgb(premultiplied_linear / np.maximum(coverage, 1e-6))


def render_on_white(posed: PosedScene, camera: StudioCamera) -> np.ndarray:
    """Return the body composited over white in sRGB, as an avatar is."""
    body_linear, coverage = trace_body(posed, camera)
    body_srgb = encode_unpremultiplied_srgb(body_linear, coverage)
    return np.round(coverage * body_srgb + 255 * (1 - coverage)).astype(np.uint8)


def _trace_room(origin_m: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points where rays from `origin_m` hit the floor or the wall, and whether each is on the floor."""
    wall_distances_m = (WALL_Z_M - origin_m[2]) / directions[..., 2]
    floor_distances_m = origin_m[1] / np.maximum(-directions[..., 1], 1e-9)
    points_m = origin_m + np.minimum(wall_distances_m, floor_distances_m)[..., None] * directions
    return points_m, floor_distances_m < wall_distances_m


def _render_empty_room(origin_m: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the lit linear colors of a painted wall with a baseboard and of a plank floor, along `directions`."""
    points_m, is_on_floor = _trace_room(origin_m, directions)
    x_m, y_m, z_m = np.moveaxis(points_m, -1, 0)
    noise = np.random.default_rng(TEXTURE_SEED).normal(size=(64, 64))

    def sample_noise(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(noise, [u, v], mode="grid-wrap")

    plank_index, plank_fraction = np.divmod(x_m / 0.16 + 0.5, 1)
    wood_gain = (
        1 + 0.05 * sample_noise(plank_index, 0 * z_m) + 0.025 * sample_noise(70 * x_m, 2 * z_m + 7 * plank_index)
    )
    floor = (wood_gain * np.where(plank_fraction < 0.025, 0.7, 1))[..., None] * (0.40, 0.31, 0.22)
    paint = (1 + 0.012 * sample_noise(5 * x_m, 5 * y_m))[..., None] * (0.36, 0.45, 0.46)
    wall = np.where(y_m[..., None] < 0.09, (0.60, 0.60, 0.57), paint)
    light_falloff = 0.7 + 0.4 * np.exp(-((x_m + 0.3) ** 2 + (y_m - 1.1) ** 2) / 2.5)
    corner_occlusion = 1 - 0.2 * np.exp(-(y_m + z_m - WALL_Z_M) / 0.25)
    return np.where(is_on_floor[..., None], floor, wall) * (light_falloff * corner_occlusion)[..., None]


def _compute_room_shadow(posed: PosedScene, camera: StudioCamera) -> np.ndarray:
    """Return the (H, W, 1) fraction of the light on the floor and the wall that the body does not occlude."""
    points_m, is_on_floor = _trace_room(camera.position_m, camera.compute_ray_directions(SHADOW_GRID_STEP_PX))
    normals = np.where(is_on_floor[..., None], (0, 1, 0), (0, 0, 1))
    shadowed, unshadowed = gather_light(
        posed.scene, points_m.reshape(-1, 3), normals.reshape(-1, 3), posed.light_ray_count
    )
    # The blur hides the edges of single rays' shadows. It is wider than tall because the floor is foreshortened.
    coarse_shadow = ndimage.gaussian_filter((shadowed / unshadowed).reshape(is_on_floor.shape), (1.0, 2.0))
    return ndimage.zoom(coarse_shadow, SHADOW_GRID_STEP_PX, order=1, mode="nearest", grid_mode=True)[..., None]


def _average_subpixels(subpixels: "mi.Float", camera: StudioCamera) -> np.ndarray:
    width, height = camera.size_px
    return subpixels.numpy().reshape(height, SUBPIXELS_PER_SIDE, width, SUBPIXELS_PER_SIDE).mean(1).mean(2)


def _to_flat_floats(values: np.ndarray) -> "mi.Float":
    return mi.Float(values.astype(np.float32).ravel())
