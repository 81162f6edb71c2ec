"""`inset_face` on a portrait-textured ellipsoid: as a blurred avatar, and ray cast as photo and ground truth."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

import splatkin
from splatkin import LPIPS, Avatar, Camera, Pose, SplatkinError, inset_face
from splatkin.avatar.interpolation import Interpolation
from splatkin.body import JOINT
from splatkin.capture import open_capture
from splatkin.cli import main
from splatkin.inset import FaceInsetSettings
from splatkin.splat import Shading, SkinWeights, Splats
from splatkin_dev.samples import SAMPLE_VIDEO, compute_psnr, make_capsule_avatar, make_full_toy_avatar

HEAD_CENTER_M = np.array([0, 1.95, 0])
HEAD_RADII_M = np.array([0.085, 0.12, 0.075])
HEAD_SPLAT_COUNT = 9000
BODY_SPLAT_COUNT = 2000
PORTRAIT = skimage.data.astronaut() / 255
PORTRAIT_NOSE_PX = (224, 115)
PORTRAIT_PX_PER_M = 570
FAST_SETTINGS = FaceInsetSettings(bake_step_count=40, view_pitches_deg=(0,))


def sample_portrait(points_m, blur_px=0):
    """Return the colors of the portrait, projected along z onto `points_m`."""
    x, y, _ = np.moveaxis(points_m - HEAD_CENTER_M, -1, 0) * PORTRAIT_PX_PER_M
    coordinates = [PORTRAIT_NOSE_PX[1] - y, PORTRAIT_NOSE_PX[0] + x]
    image = gaussian_filter(PORTRAIT, blur_px, axes=(0, 1))
    return np.stack([map_coordinates(channel, coordinates) for channel in image.transpose(2, 0, 1)], -1)


def make_camera(yaw_deg, size_px):
    camera_from_world = np.eye(4)
    camera_from_world[:3, :3] = np.diag([1, -1, -1]) @ Rotation.from_euler("y", -yaw_deg, degrees=True).as_matrix()
    camera_from_world[:3, 3] = (0, 0, 0.8) - camera_from_world[:3, :3] @ HEAD_CENTER_M
    camera = Camera.from_focal_length(2.2 * size_px, size_px, size_px)
    return replace(camera, camera_from_world=torch.tensor(camera_from_world).float())


def trace_ellipsoid(camera, background=1.0):
    world_from_camera = np.linalg.inv(camera.camera_from_world.numpy())
    origin_m = world_from_camera[:3, 3]
    pixels = np.stack([*np.meshgrid(*[np.arange(camera.width) + 0.5] * 2), np.ones((camera.width,) * 2)], 2)
    rays = pixels @ np.linalg.inv(camera.intrinsic.numpy()).T @ world_from_camera[:3, :3].T
    # In these coordinates the ellipsoid is the unit sphere.
    scaled_origin = (origin_m - HEAD_CENTER_M) / HEAD_RADII_M
    scaled_rays = rays / HEAD_RADII_M
    a = (scaled_rays**2).sum(2, keepdims=True)
    half_b = scaled_rays @ scaled_origin[:, None]
    discriminant = half_b**2 - a * (scaled_origin @ scaled_origin - 1)
    hits_m = origin_m + rays * (-half_b - np.sqrt(discriminant.clip(0))) / a
    return np.where(discriminant > 0, sample_portrait(hits_m).clip(0, 1), background)


def save_image(path, image):
    Image.fromarray(np.uint8(255 * image.clip(0, 1))).save(path)
    return path


def make_head_splats():
    """Return slightly blurred splats on a Fibonacci lattice just under the ellipsoid's surface."""
    indices = np.arange(HEAD_SPLAT_COUNT) + 0.5
    heights = 1 - 2 * indices / HEAD_SPLAT_COUNT
    radii = np.sqrt(1 - heights**2)
    angles = np.pi * (3 - 5**0.5) * indices
    directions = np.stack([radii * np.cos(angles), heights, radii * np.sin(angles)], 1)
    means = HEAD_CENTER_M + (HEAD_RADII_M - 0.002) * directions
    return Splats(
        means=torch.tensor(means).float(),
        quats_wxyz=torch.tensor([1.0, 0, 0, 0]).repeat(HEAD_SPLAT_COUNT, 1),
        scales=torch.full((HEAD_SPLAT_COUNT, 3), 0.0022),
        opacities=torch.full((HEAD_SPLAT_COUNT,), 0.9),
        colors=torch.tensor(sample_portrait(means, blur_px=1.2)).float(),
    )


def make_avatar():
    """Return an avatar with every optional part: a uniform view-dependent color, inert cloth and one expression."""
    body = make_capsule_avatar(BODY_SPLAT_COUNT)
    splats = Splats.concatenate([make_head_splats(), body.splats])
    head_skin = SkinWeights.from_dense(torch.eye(55)[[JOINT["head"]] * HEAD_SPLAT_COUNT])
    skin = SkinWeights(
        torch.cat([head_skin.joints, body.skin.joints]), torch.cat([head_skin.weights, body.skin.weights])
    )
    count = len(splats.means)
    shading = Shading(torch.ones(count, 3), torch.zeros(3, count, 3), torch.zeros(8, 3), torch.ones(count))
    shading.sh_coefficients[2, :, 0] = 0.04
    correctives = make_full_toy_avatar().correctives
    correctives = replace(
        correctives,
        to_splats=Interpolation.from_nearest_nodes(correctives.nodes.positions, splats.means),
        pose_basis=0 * correctives.pose_basis,
        occlusion_strength=torch.tensor(0.0),
    )
    basis = torch.tensor([[0], [0.02], [0]]).repeat(HEAD_SPLAT_COUNT, 1, 1)  # Raises the whole head.
    return replace(body, splats=splats, skin=skin, shading=shading, correctives=correctives, expression_basis=basis)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("face")
    make_avatar().save(directory / "me.avatar")
    side_light = np.linspace(1.1, 0.6, 560)[:, None] * (1, 0.85, 0.7)
    save_image(directory / "close up.png", trace_ellipsoid(make_camera(5, 560), (0.2, 0.3, 0.7)) * side_light)
    return directory


@pytest.fixture(scope="module")
def original(input_directory):
    return Avatar.load(input_directory / "me.avatar")


@pytest.fixture(scope="module")
def sharpened(input_directory):
    output_path = input_directory / "new.avatar"
    arguments = [input_directory / "me.avatar", input_directory / "close up.png", "-o", output_path]

    def run_with_fast_settings(*args, **kwargs):
        return inset_face(*args, **kwargs | {"settings": FAST_SETTINGS})

    # The command has no flag for the settings, so they are bound to the function that it calls.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splatkin, "inset_face", run_with_fast_settings)
        main(["inset", "face", *map(str, arguments)])
    return Avatar.load(output_path)


@pytest.mark.parametrize("yaw_deg", [-20, 30])
def test_inset_face_sharpens_novel_views_and_preserves_colors(original, sharpened, yaw_deg):
    camera = make_camera(yaw_deg, 256)
    face_window = (slice(88, 184), slice(88, 168))
    metric = LPIPS()
    ground_truth = torch.tensor(trace_ellipsoid(camera)[face_window]).float()
    before = original.render(camera).color[face_window]
    after = sharpened.render(camera).color[face_window]
    assert metric(after, ground_truth) < 0.6 * metric(before, ground_truth)
    assert (after - ground_truth).mean((0, 1)).abs().max() < 0.02


def test_inset_face_preserves_body_and_back_of_head(original, sharpened):
    def select_back_colors(avatar):
        return avatar.splats.colors[avatar.splats.means[:, 2] < -0.02]

    def select_body_tensors(avatar):
        tensors = vars(avatar.splats) | vars(avatar.skin)
        return {name: tensor[-BODY_SPLAT_COUNT:] for name, tensor in tensors.items()}

    assert select_back_colors(sharpened).equal(select_back_colors(original))
    assert (sharpened.shading.sh_coefficients == original.shading.sh_coefficients[:, :1]).all()
    torch.testing.assert_close(select_body_tensors(sharpened), select_body_tensors(original), atol=1e-4, rtol=0)
    assert len(sharpened.splats.means) > 1.5 * len(original.splats.means)


def test_new_splats_follow_head_pose_and_expression(original, sharpened):
    camera = make_camera(0, 64)
    rotations = torch.zeros(55, 3)
    rotations[JOINT["head"], 2] = 0.15
    pose = Pose(rotations, original.skeleton.joints[0], torch.ones(1))
    posed = sharpened.render(camera, pose).color
    assert compute_psnr(original.render(camera, pose).color, posed) > 28
    assert compute_psnr(sharpened.render(camera).color, posed) < 18


PHOTO_DEFECTS = {
    "no face": lambda photo: skimage.data.coffee() / 255,
    "pixels high": lambda photo: cv2.resize(photo, (200, 200), interpolation=cv2.INTER_AREA),
    "several faces": lambda photo: np.hstack([photo, photo]),
    "black and white": lambda photo: photo.mean(2),
    "more blurred": lambda photo: gaussian_filter(photo, 6, axes=(0, 1)),
}


@pytest.mark.parametrize("cause", PHOTO_DEFECTS)
def test_inset_face_rejects_unusable_photo_by_name(input_directory, tmp_path, cause):
    photo = PHOTO_DEFECTS[cause](trace_ellipsoid(make_camera(0, 480), 0.5))
    with pytest.raises(SplatkinError, match=f"bad.png .*{cause}"):
        inset_face(input_directory / "me.avatar", save_image(tmp_path / "bad.png", photo), tmp_path / "out.avatar")
    assert not (tmp_path / "out.avatar").exists()


def test_inset_face_rejects_photo_of_another_person(input_directory, tmp_path):
    [frame] = open_capture(SAMPLE_VIDEO).primary.read([0])
    photo = cv2.resize(frame.image[60:240, 270:450], None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC) / 255
    with pytest.raises(SplatkinError, match="does not match"):
        inset_face(input_directory / "me.avatar", save_image(tmp_path / "other.png", photo))


def test_inset_face_rejects_input_avatar_as_output(input_directory):
    with pytest.raises(SplatkinError, match="also an input"):
        inset_face(input_directory / "me.avatar", input_directory / "close up.png", input_directory / "me.avatar")
