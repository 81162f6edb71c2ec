"""Reading a directory of frames, with its masks, camera and poses."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from splatkin import SplatkinError
from splatkin.capture import open_capture
from splatkin.capture.directory import read_mask

MASK = np.zeros((12, 16), bool)
MASK[3:9, 4:8] = True
MASK_UINT8 = MASK * np.uint8(255)


def save_frames(directory, names):
    """Save one image per name, with its index in `names` as the red value."""
    directory.mkdir(exist_ok=True)
    for index, name in enumerate(names):
        Image.new("RGB", (16, 12), (index, 100, 200)).save(directory / name)


def test_open_capture_sorts_naturally_and_ignores_other_files(tmp_path):
    save_frames(tmp_path, ["f1.png", "f2.PNG", "f10.png", "._f1.png"])
    (tmp_path / "notes.txt").write_text("take 2")
    stream = open_capture(tmp_path).primary
    assert stream.names == ["f1", "f2", "f10"]
    assert not (stream.has_masks or stream.camera or stream.motion)
    assert [frame.image[0, 0].tolist() for frame in stream.read([0, 2])] == [[0, 100, 200], [2, 100, 200]]


def test_open_capture_ignores_thumbnails_copies_and_subdirectories(tmp_path):
    root = tmp_path / "mes vidéos"
    names = [f"Prise été {number}.JPG" for number in range(1, 12)]
    save_frames(root, [*names, "Folder.jpg", "Prise été 3 copy.JPG", "me.preview.png"])
    (root / "Prise été 12.png").mkdir()
    assert open_capture(root).primary.names == [name.removesuffix(".JPG") for name in names]


def test_open_capture_keeps_all_images_without_common_name_pattern(tmp_path):
    save_frames(tmp_path, ["back.png", "front 1.png", "front 2.png", "left.png"])
    assert len(open_capture(tmp_path)) == 4


@pytest.mark.parametrize("mask_has_exif", [False, True])
def test_open_capture_applies_exif_orientation_to_frames_and_masks(tmp_path, mask_has_exif):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate clockwise for display.
    for subdirectory, has_exif in (("images", True), ("masks", mask_has_exif)):
        (tmp_path / subdirectory).mkdir()
        path = tmp_path / subdirectory / "1.png"
        if has_exif:
            Image.fromarray(np.rot90(MASK_UINT8)).save(path, exif=exif)
        else:
            Image.fromarray(MASK_UINT8).save(path)
    [frame] = open_capture(tmp_path).primary.read([0])
    assert np.array_equal(frame.image[:, :, 0], MASK_UINT8)
    assert np.array_equal(frame.mask, MASK_UINT8)


def test_open_capture_uses_alpha_channel_as_mask(tmp_path):
    for name, alpha in (("1.png", MASK_UINT8), ("2.png", np.zeros_like(MASK_UINT8))):
        Image.fromarray(np.dstack([np.full((12, 16, 3), 90, np.uint8), alpha])).save(tmp_path / name)
    first, second = open_capture(tmp_path).primary.read([0, 1])
    assert np.array_equal(first.mask, MASK_UINT8)
    assert not second.mask.any()
    assert (first.image == 90).all()


def test_open_capture_rejects_oversized_image_from_header(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "1.png")
    with pytest.raises(SplatkinError, match="over 150,000,000 pixels"):
        open_capture(tmp_path)


@pytest.fixture
def snapshot_directory(tmp_path):
    """Two frames in PeopleSnapshot's preprocessed layout."""
    save_frames(tmp_path / "images", ["image_0000.png", "image_0004.png"])
    (tmp_path / "masks").mkdir()
    for index in (0, 4):
        np.save(tmp_path / f"masks/mask_{index:04d}.npy", MASK.astype(np.uint8))
    np.savez(
        tmp_path / "cameras.npz",
        intrinsic=[[20, 0, 7], [0, 20, 5], [0, 0, 1]],
        extrinsic=np.eye(4),
        width=16,
        height=12,
    )
    np.savez(tmp_path / "poses.npz", betas=np.zeros(10), thetas=np.ones((2, 72)), transl=np.ones((2, 3)))
    return tmp_path


def test_open_capture_reads_preprocessed_people_snapshot(snapshot_directory):
    stream = open_capture(snapshot_directory).primary
    assert stream.camera.intrinsic[0].tolist() == [20, 0, 7.5]
    assert len(stream.motion) == 2
    assert stream.fps == 25 / 4
    assert np.array_equal(next(stream.read([1])).mask, MASK_UINT8)


WHITE = np.full_like(MASK_UINT8, 255)
MASK_ENCODINGS = {
    "bool": MASK,
    "0/1": MASK_UINT8 // 255,
    "0/255": MASK_UINT8,
    "16 bit": MASK * np.uint16(65535),
    "rgb": np.dstack([MASK_UINT8] * 3),
    "alpha": np.dstack([WHITE] * 3 + [MASK_UINT8]),
    "gray alpha": np.dstack([WHITE, MASK_UINT8]),
    "opaque": np.dstack([MASK_UINT8] * 3 + [WHITE]),
}


@pytest.mark.parametrize("encoding", MASK_ENCODINGS)
def test_open_capture_reads_every_mask_encoding(snapshot_directory, encoding):
    (snapshot_directory / "masks/mask_0000.npy").unlink()
    Image.fromarray(MASK_ENCODINGS[encoding]).save(snapshot_directory / "masks/mask_0000.png")
    assert np.array_equal(next(open_capture(snapshot_directory).primary.read([0])).mask, MASK_UINT8)


# Expected message to a function that makes the directory invalid.
CORRUPTIONS = {
    "2 images but 1 masks": lambda root: (root / "masks/mask_0004.npy").unlink(),
    "2 images but 3 poses": lambda root: np.savez(root / "poses.npz", thetas=np.ones((3, 72)), transl=np.ones((3, 3))),
    "is for 32x24 images": lambda root: np.savez(root / "cameras.npz", intrinsic=np.eye(3), width=32, height=24),
    "must have the same size": lambda root: Image.new("RGB", (8, 8)).save(root / "images/image_0004.png"),
    "image_0004.png as an image": lambda root: (root / "images/image_0004.png").write_bytes(b""),
    "pickle": lambda root: np.save(root / "masks/mask_0004.npy", np.array([print])),
    "behind the camera": lambda root: np.savez(root / "poses.npz", thetas=np.ones((2, 72)), transl=-np.ones((2, 3))),
    "white border": lambda root: np.save(root / "masks/mask_0004.npy", ~MASK),
    "holds no images": lambda root: [path.unlink() for path in root.glob("images/*")],
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_open_capture_rejects_invalid_directory(snapshot_directory, message):
    CORRUPTIONS[message](snapshot_directory)
    with pytest.raises(SplatkinError, match=message):
        list(open_capture(snapshot_directory).primary.read([0, 1]))


def test_read_mask_does_not_normalize_dark_soft_mask(tmp_path):
    np.save(tmp_path / "mask.npy", np.random.default_rng(0).integers(0, 4, (20, 20), np.uint8))
    assert read_mask(tmp_path / "mask.npy").max() == 3


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 40, 200, 255, 200], [0, 0, 1, 1, 1]), ([0, 40, 255, 255, 255], [0, 40, 255, 255, 255])],
)
def test_read_mask_scales_16_bit_mask_by_its_value_range(tmp_path, values, expected):
    Image.fromarray(np.pad(np.uint16([values]), 1)).save(tmp_path / "mask.png")
    assert read_mask(tmp_path / "mask.png")[1, 1:-1].tolist() == expected


@pytest.mark.parametrize("name", ["IMG_5.DNG", "depths/1.exr"])
def test_open_capture_rejects_frames_in_unsupported_format(tmp_path, name):
    save_frames(tmp_path, [f"IMG_{number}.png" for number in range(1, 5)])
    (tmp_path / "depths").mkdir()
    (tmp_path / name).write_bytes(b"unsupported")
    with pytest.raises(SplatkinError, match=f"unsupported format, such as {name.removeprefix('depths/')}"):
        open_capture(tmp_path)


def test_open_capture_ignores_raw_copies_and_previews(tmp_path):
    save_frames(tmp_path, [f"IMG_{number}.jpg" for number in range(1, 5)])
    for name in ("IMG_1.DNG", "IMG_2.DNG", "preview.gif"):
        (tmp_path / name).write_bytes(b"unsupported")
    assert len(open_capture(tmp_path)) == 4


def test_open_capture_drops_first_pose_of_instant_avatar_directory(tmp_path):
    save_frames(tmp_path / "images", ["image_0000.png", "image_0001.png"])
    np.savez(tmp_path / "poses.npz", thetas=np.zeros((3, 72)), transl=[[0, 0, 5], [1, 0, 5], [2, 0, 5]])
    assert open_capture(tmp_path).primary.motion.poses.pelvis[:, 0].tolist() == [1, 2]
