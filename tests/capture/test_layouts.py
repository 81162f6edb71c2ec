"""Readers of calibrated layouts and datasets, tested on files written without using the readers' code.

Each image has a dot at OpenCV's projection of the pelvis. The loaded camera must project the pelvis onto that dot.
"""

import codecs
import pickle

import cv2
import h5py
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatkin import SplatkinError
from splatkin.body.skeleton import rotvec_to_rotmat
from splatkin.capture import open_capture
from splatkin_dev.samples import write_video

INTRINSIC = np.array([[110.0, 0, 50], [0, 105, 44], [0, 0, 1]])
DISTORTION = np.array([-0.3, 0.05, 0.01, -0.01, 0])
SMPL_PELVIS_M = np.array([0, -0.23, 0.025])
POINT_M = np.array([0.9, 0.5, 0.2])


def make_extrinsics(camera_index):
    """Return a rotation vector and a translation that vary with `camera_index`."""
    return np.array([0.1, 0.04 * camera_index, 0.05]), np.array([0.1, 0.1 - 0.02 * camera_index, 3.0])


def draw_dot(point, rotation, translation, distortion=DISTORTION, camera_model=cv2):
    """Return a grayscale image with a disk at the projection of `point`."""
    projected, _ = camera_model.projectPoints(
        np.reshape(point, (1, 1, 3)), rotation, translation, INTRINSIC, distortion
    )
    center_x, center_y = projected.flatten()
    rows, columns = np.indices((96, 112))
    return np.uint8(255 * (4.5 - np.hypot(columns - center_x, rows - center_y)).clip(0, 1))


def to_rgb(gray):
    return np.dstack([gray] * 3)


def assert_projects_onto_dot(stream, frame_index, point=None, tolerance_px=0.3):
    """Check `point`, by default the pelvis, against the centroid of the dot in the frame and in its mask."""
    [frame] = stream.read([frame_index])
    point = stream.motion[frame_index].pelvis if point is None else torch.tensor(point).float()
    images = [frame.image[:, :, 1]]
    if stream.has_masks:
        images.append(frame.mask)
    for image in images:
        moments = cv2.moments(image * (image > 30))
        centroid_px = torch.tensor([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
        assert (stream.camera.project(point) - centroid_px).norm() < tolerance_px


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)


def format_toml_calibration(names, size=(112, 96), scale=1, units_per_meter=1, fisheye=False):
    """Return a Pose2Sim calibration of the cameras `names`, for images `scale` times the size of the frames."""
    intrinsic = np.diag([scale, scale, 1]) @ INTRINSIC
    intrinsic[:2, 2] += (scale - 1) / 2
    tables = []
    for index, name in enumerate(names):
        rotation, translation = make_extrinsics(3 * index)
        tables.append(
            f'[cam_{index}]\nname = "{name}"\nsize = {list(size)}\nmatrix = {intrinsic.tolist()}\n'
            f"fisheye = {str(fisheye).lower()}\n"
            f"distortions = {DISTORTION[:4].tolist()}\nrotation = {rotation.tolist()}\n"
            f"translation = {(units_per_meter * translation).tolist()}\n"
        )
    return "\n".join([*tables, "[metadata]\nerror = 0.0\n"])


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["cam_02", "cam_10"], {}),
        (["right", "left"], {"units_per_meter": 1000}),
        (["cam2", "cam10"], {"size": (120, 96)}),
        (["cam2", "cam10"], {"size": (224, 192), "scale": 2}),
        (["cam2", "cam10"], {"fisheye": True}),
    ],
)
def test_open_capture_reads_pose2sim_and_anipose(tmp_path, names, options):
    (tmp_path / "videos").mkdir()
    (tmp_path / "calibration").mkdir()
    camera_model = cv2.fisheye if "fisheye" in options else cv2
    for index, name in enumerate(["cam2.mp4", "cam10.MOV"]):
        image = draw_dot(POINT_M, *make_extrinsics(3 * index), DISTORTION[:4], camera_model)
        write_video(tmp_path / "videos" / name, [to_rgb(image)] * (3 + index))
    (tmp_path / "Config.toml").write_text("[project]\n")
    text = format_toml_calibration(names, **options)
    text = text.replace("\n", "\r\n").replace(" = ", "\t=\t").replace("matrix", "Matrix")
    (tmp_path / "calibration/Calib.TOML").write_bytes(codecs.BOM_UTF8 + text.encode())
    streams = open_capture(tmp_path).streams
    assert [len(stream) for stream in streams] == [3, 3]
    assert len({name for stream in streams for name in stream.names}) == 6
    for stream in streams:
        assert_projects_onto_dot(stream, 2, POINT_M)


# Case name to (calibration text, frame rate of the second video, expected message).
INVALID_MULTIVIEW_CASES = {
    "missing camera": (format_toml_calibration(["a"]), 25, "has the cameras a, and the inputs are 1.mp4, 2.mp4"),
    "no calibration": ("", 25, "footage of 2 cameras, but no calibration"),
    "resized without size": (
        format_toml_calibration(["1", "2"], scale=2).replace("size", "other"),
        25,
        "another calibrated size",
    ),
    "invalid offset": (format_toml_calibration(["1", "2"]).replace("size", "offset = 3\nsize"), 25, "offset must be"),
    "rotated size": (format_toml_calibration(["1", "2"], size=(96, 112)), 25, "calibrated at 96x112"),
    "different frame rates": (format_toml_calibration(["1", "2"]), 50, "drift apart"),
    "nan": (format_toml_calibration(["1", "2"]).replace("110.0", "nan"), 25, "must be finite"),
    "missing key": (format_toml_calibration(["1", "2"]).replace("rotation", "other"), 25, "no entry 'rotation'"),
    "syntax error": ("matrix = [[[", 25, "Cannot read"),
    "duplicate names": (format_toml_calibration(["1", "1"]), 25, "Name each video after its camera"),
    "zero size": (format_toml_calibration(["1", "2"], size=(0, 0)), 25, "is 0x0"),
}


@pytest.mark.parametrize("case", INVALID_MULTIVIEW_CASES)
def test_open_capture_rejects_invalid_multiview_directory(tmp_path, case):
    text, second_fps, message = INVALID_MULTIVIEW_CASES[case]
    directory = tmp_path / "project/session"  # Two parents are searched, which must not be shared with other tests.
    directory.mkdir(parents=True)
    for name, fps in (("1.mp4", 25), ("2.mp4", second_fps)):
        write_video(directory / name, [to_rgb(draw_dot(POINT_M, *make_extrinsics(0)))] * 10, fps)
    (directory / "calibration.toml").write_text(text)
    with pytest.raises(SplatkinError, match=message):
        open_capture(directory)


def write_dot_videos(directory, names, distortion=DISTORTION[:4], offset_px=(0, 0)):
    """Write a video for each camera of `format_toml_calibration`, without `offset_px` columns and rows."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        image = draw_dot(POINT_M, *make_extrinsics(3 * index), distortion)
        write_video(directory / name, [to_rgb(image[offset_px[1] :, offset_px[0] :])] * 2)


def format_caliscope_calibration():
    """Return the cameras 0 and 1 in nested tables without names, and a camera that has no extrinsics."""
    text = format_toml_calibration(["", ""]).replace("[cam_", "[cameras.").replace('name = ""', "ignore = false")
    return f"{text}[cameras.2]\nsize = [112, 96]\nmatrix = {INTRINSIC.tolist()}\n"


TWO_CAMERAS = format_toml_calibration(["cam_0", "cam_1"])
# Case name to (input directory, directory of the videos, calibration texts by path).
PROJECT_LAYOUTS = {
    "FreeMoCap": ("take", "take/synchronized_videos", {"take/take_camera_calibration.toml": TWO_CAMERAS}),
    "Anipose without size": (
        "session",
        "session/videos-raw",
        {"session/calibration/calibration.toml": TWO_CAMERAS.replace("size = [112, 96]", "")},
    ),
    "Pose2Sim batch": ("Trial_1", "Trial_1/videos", {"S00_Calibration/Calib.toml": TWO_CAMERAS, "Config.toml": ""}),
    "Caliscope": (
        "recordings/walk",
        "recordings/walk",
        {
            "camera_array.toml": format_caliscope_calibration(),
            "config.toml": format_toml_calibration(["a", "b"], scale=2),
        },
    ),
}


@pytest.mark.parametrize("case", PROJECT_LAYOUTS)
def test_open_capture_reads_project_layouts(tmp_path, case):
    input_directory, video_directory, texts_by_path = PROJECT_LAYOUTS[case]
    write_dot_videos(tmp_path / video_directory, ["cam_0.mp4", "cam_1.mp4"])
    for name, text in texts_by_path.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    first, second = open_capture(tmp_path / input_directory).streams
    assert first.names[0] == "cam_0_frame_000000"
    assert_projects_onto_dot(first, 0, POINT_M)
    assert_projects_onto_dot(second, 0, POINT_M)


def test_open_capture_applies_anipose_offset_and_short_distortion(tmp_path):
    write_dot_videos(tmp_path, ["a.mp4", "b.mp4"], DISTORTION[:4] * [1, 1, 0, 0], offset_px=(20, 10))
    text = format_toml_calibration(["a", "b"], size=(92, 86)).replace("size", "offset = [20, 10]\nsize")
    (tmp_path / "calibration.toml").write_text(text.replace(", 0.01, -0.01]", "]"))
    for stream in open_capture(tmp_path).streams:
        assert_projects_onto_dot(stream, 0, POINT_M)


def test_open_capture_matches_frames_by_caliscope_timestamps(tmp_path):
    # The second camera starts two frames late, and drops a frame.
    ticks_by_camera = {0: [0, 1, 2, 3, 4, 5, 6], 1: [2, 3, 5, 6, 7]}
    rows = ["Cam_ID,Frame_Time"]
    for camera_id, ticks in ticks_by_camera.items():
        write_video(tmp_path / f"cam_{camera_id}.mp4", [np.full((96, 112, 3), 30 * tick, np.uint8) for tick in ticks])
        rows += [f"{camera_id},{5000 + tick / 8 + camera_id / 100}" for tick in ticks]
    (tmp_path / "timestamps.csv").write_text("\n".join(rows))
    (tmp_path / "camera_array.toml").write_text(format_caliscope_calibration())
    for stream in open_capture(tmp_path).streams:
        assert [round(frame.image.mean() / 30) for frame in stream.read(range(len(stream)))] == [2, 3, 5, 6]
        assert np.allclose(stream.times_s, np.array([0, 1, 3, 4]) / 8)
    (tmp_path / "timestamps.csv").write_text("\n".join(["Title", *rows]))
    with pytest.raises(SplatkinError, match="no entry 'cam_id'"):
        open_capture(tmp_path)


def test_open_capture_matches_names_in_any_unicode_normalization(tmp_path):
    write_dot_videos(tmp_path, ["zoe\u0308.mp4", "a.mp4"])
    (tmp_path / "calibration.toml").write_text(format_toml_calibration(["zo\u00eb", "a"]), encoding="utf-8")
    for stream in open_capture(tmp_path).streams:
        assert_projects_onto_dot(stream, 0, POINT_M)


def test_open_capture_undistorts_normal_and_depth_maps(tmp_path):
    rotation, translation = make_extrinsics(0)
    dot = draw_dot(POINT_M, rotation, translation, DISTORTION[:4])
    rows, columns = np.indices(dot.shape)
    x = (columns - np.average(columns, weights=dot)) / 4.6
    y = (rows - np.average(rows, weights=dot)) / 4.6
    normals = np.dstack([x, y, -np.sqrt((1 - x * x - y * y).clip(0))]) * (dot > 0)[:, :, None]
    for name, values in (("images", dot), ("masks", dot), ("depths", np.uint16(3 * columns) * (dot > 0))):
        write_image(tmp_path / f"images/a/{name}/0.png", values)
    write_image(tmp_path / "images/a/normals/0.png", np.uint8(127.5 * (normals[:, :, ::-1] + 1)))
    (tmp_path / "calibration.toml").write_text(format_toml_calibration(["a"]))
    stream = open_capture(tmp_path).primary.select_frames([0])
    maps = stream.maps.read(0, np.uint8(255) * (next(stream.read([0])).mask > 0))
    expected_px = stream.camera.project(torch.tensor(POINT_M).float()).numpy() - 0.5
    for channel in (0, 3):
        assert np.abs(np.argwhere(np.isfinite(maps[:, :, channel])).mean(0)[::-1] - expected_px).max() < 0.3


def test_open_capture_reads_easymocap_d_keys_and_size(tmp_path):
    write_dot_videos(tmp_path, ["01.mp4", "02.mp4"], DISTORTION)
    intrinsic = np.diag([2, 2, 1]) @ INTRINSIC + [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    for file_name, prefixes in (("intri.yml", "KDWH"), ("extri.yml", "RT")):
        file = cv2.FileStorage(str(tmp_path / file_name), cv2.FILE_STORAGE_WRITE)
        for index in (0, 1):
            rotation, translation = make_extrinsics(3 * index)
            values = {
                "K": intrinsic,
                "D": DISTORTION[None],
                "W": 224,
                "H": 192,
                "R": rotation[None],
                "T": translation[None],
            }
            for prefix in prefixes:
                file.write(f"{prefix}_0{index + 1}", values[prefix])
        file.release()
    for stream in open_capture(tmp_path).streams:
        assert_projects_onto_dot(stream, 0, POINT_M)


@pytest.mark.parametrize(
    "extra_files", ["pyproject.toml a.mp4 b.mp4", "camera.pkl", "camera/a pose/a", "sparse/0/a segmentations/a"]
)
def test_open_capture_detects_frame_directory_despite_extra_files(tmp_path, extra_files):
    write_image(tmp_path / "images/0.png", draw_dot(POINT_M, *make_extrinsics(0)))
    for name in extra_files.split():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("[project]")
    assert open_capture(tmp_path).primary.names == ["0"]


def test_open_capture_reads_easymocap_and_detects_missing_frame(tmp_path):
    intrinsics_file = cv2.FileStorage(str(tmp_path / "intri.yml"), cv2.FILE_STORAGE_WRITE)
    for index in (2, 0, 1):
        intrinsics_file.write(f"K_Camera_B{index}", INTRINSIC)
        intrinsics_file.write(f"dist_Camera_B{index}", DISTORTION[None])
    intrinsics_file.release()
    extrinsics_file = cv2.FileStorage(str(tmp_path / "extri.yml"), cv2.FILE_STORAGE_WRITE)
    for index in (0, 1, 2):
        rotation, translation = make_extrinsics(index)
        extrinsics_file.write(f"R_Camera_B{index}", rotation[:, None])
        extrinsics_file.write(f"T_Camera_B{index}", translation[:, None])
    extrinsics_file.release()
    images = {index: draw_dot(POINT_M, *make_extrinsics(index)) for index in (0, 2)}  # Camera 1 has no frames.
    for index, image in images.items():
        write_image(tmp_path / f"images/Camera_B{index}/000000.png", image)
    first, second = open_capture(tmp_path).streams
    assert_projects_onto_dot(first, 0, POINT_M)
    assert_projects_onto_dot(second, 0, POINT_M)

    for index, image in images.items():
        write_image(tmp_path / f"images/Camera_B{index}/{index + 1:06d}.png", image)
    with pytest.raises(SplatkinError, match="frame missing"):
        open_capture(tmp_path)


@pytest.mark.parametrize("leading_pose_count", [0, 1])
def test_open_capture_reads_raw_people_snapshot(tmp_path, leading_pose_count):
    root = tmp_path / "female-4-casual"
    root.mkdir()
    camera_rotation, camera_translation = make_extrinsics(1)
    translations = POINT_M * np.linspace(0.5, 1, 530)[:, None]
    images = np.stack(
        [draw_dot(pelvis, camera_rotation, camera_translation) for pelvis in translations + SMPL_PELVIS_M]
    )
    write_video(root / "female-4-casual.mp4", [to_rgb(image) for image in images])
    camera = {
        "camera_f": INTRINSIC.diagonal()[:2],
        "camera_c": INTRINSIC[:2, 2],
        "camera_k": DISTORTION,
        "height": 96,
        "width": 112,
        "camera_rt": camera_rotation,
        "camera_t": camera_translation,
    }
    (root / "camera.pkl").write_bytes(pickle.dumps(camera, protocol=2))
    with h5py.File(root / "masks.hdf5", "w") as file:
        file["masks"] = np.int8(images > 127)
    with h5py.File(root / "reconstructed_poses.hdf5", "w") as file:
        file["trans"] = np.pad(translations, ((leading_pose_count, 0), (0, 0)))
        file["pose"] = np.zeros((530 + leading_pose_count, 72))
    train, test, full = (open_capture(root, split).primary for split in ("train", "test", "all"))
    assert (len(train), len(test), len(full)) == (84, 48, 530)
    assert test.names[0] == "frame_000335"
    assert set(train.names).isdisjoint(test.names)
    assert test.fps == pytest.approx(25 / 4)
    assert np.allclose(full.motion.poses.pelvis, translations + SMPL_PELVIS_M, atol=1e-5)
    assert_projects_onto_dot(train, 83, tolerance_px=0.5)
    assert_projects_onto_dot(test, 40, tolerance_px=0.5)


def test_open_capture_uses_refined_poses_of_preprocessed_people_snapshot(tmp_path):
    root = tmp_path / "female-4-casual"
    (root / "poses").mkdir(parents=True)
    for index in range(524):
        write_image(root / f"images/image_{index:04d}.png", np.full((4, 4), index // 4, np.uint8))
    np.savez(root / "poses.npz", thetas=np.zeros((524, 72)), transl=np.zeros((524, 3)))
    np.savez(
        root / "poses/anim_nerf_test.npz",
        global_orient=np.ones((48, 3)),
        body_pose=np.zeros((48, 69)),
        transl=np.ones((48, 3)),
    )
    train, test = (open_capture(root, split).primary for split in ("train", "test"))
    assert [frame.image[0, 0, 0] for frame in test.read([0, 47])] == [83, 130]
    assert (test.motion.poses.rotations[:, 0] == 1).all()
    assert not train.motion.poses.rotations.any()


@pytest.mark.parametrize(
    ("subject", "name_format", "first_number"),
    [("377", "{:06d}", 0), ("313", "CoreView_313_Camera_(01)_{:04d}_2019-08-23", 1)],
)
def test_open_capture_reads_zju_mocap(tmp_path, subject, name_format, first_number):
    root = tmp_path / f"CoreView_{subject}"
    (root / "new_params").mkdir(parents=True)
    global_rotation = np.array([1.2, 0.4, -0.8])
    extrinsics = [make_extrinsics(camera_index) for camera_index in range(8)]
    frames = []
    for frame_index in range(31):
        number = first_number + frame_index
        global_translation = POINT_M * frame_index / 31
        pose = {"poses": np.zeros((1, 72)), "Rh": global_rotation[None], "Th": global_translation[None]}
        np.save(root / f"new_params/{number}.npy", pose)
        stems = [f"Camera_B{camera_index}/{name_format.format(number)}" for camera_index in range(8)]
        frames.append({"ims": [f"{stem}.jpg" for stem in stems], "kpts2d": np.zeros((8, 25, 3))})
        pelvis = Rotation.from_rotvec(global_rotation).apply(SMPL_PELVIS_M) + global_translation
        for stem, (rotation, translation) in zip(stems, extrinsics, strict=True):
            image = draw_dot(pelvis, rotation, translation)
            write_image(root / f"{stem}.jpg", image)
            write_image(root / "mask_cihp" / f"{stem}.png", np.uint8(5) * (image > 127))
    cameras = {
        "K": [INTRINSIC.tolist()] * 8,
        "D": [DISTORTION[:, None]] * 8,
        "R": [cv2.Rodrigues(rotation)[0] for rotation, _ in extrinsics],
        "T": [1000 * translation[:, None] for _, translation in extrinsics],
    }
    np.save(root / "annots.npy", {"cams": cameras, "ims": frames})
    train, test = (open_capture(root, split) for split in ("train", "test"))
    assert [len(stream) for stream in train.streams] == [31] * 2
    assert [len(stream) for stream in test.streams] == [2] * 6
    assert np.allclose(test.primary.motion[1].rotations[0], global_rotation, atol=1e-5)
    for stream in (*train.streams, *test.streams):
        assert_projects_onto_dot(stream, len(stream) - 1, tolerance_px=0.5)


def test_open_capture_reads_zju_mocap_396_with_nested_keypoint_lists(tmp_path, monkeypatch):
    # The keypoints alone take 245,000 opcodes.
    monkeypatch.setattr("splatkin.io.pickle_parser.MAX_PICKLE_OPCODES", 100_000)
    root = tmp_path / "CoreView_396"
    (root / "new_params").mkdir(parents=True)
    for number in range(810, 1350):
        np.save(root / f"new_params/{number}.npy", {"poses": np.zeros(72), "Rh": np.zeros(3), "Th": POINT_M})
    write_image(root / "a/810.png", draw_dot(POINT_M, *make_extrinsics(0)))
    frames = [{"ims": [f"a/{number}.png"], "kpts2d": np.ones((1, 25, 3)).tolist()} for number in range(1400)]
    cameras = {"K": [INTRINSIC.tolist()], "D": [[0.0] * 5], "R": [np.eye(3).tolist()], "T": [[0.0, 0.0, 3000.0]]}
    np.save(root / "annots.npy", {"ims": frames, "cams": cameras})
    assert open_capture(root, "train").primary.names == [f"camera_00_{number}" for number in range(810, 1350)]


def test_open_capture_does_not_execute_pickled_annotations(tmp_path):
    marker_path = tmp_path / "marker"

    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    np.save(tmp_path / "annots.npy", {"cams": CreatesFileWhenUnpickled()})
    with pytest.raises(SplatkinError, match="could run code"):
        open_capture(tmp_path)
    assert not marker_path.exists()


@pytest.mark.parametrize("has_hugs_files", [False, True])
def test_open_capture_reads_neuman(tmp_path, has_hugs_files):
    scale = 2.5  # COLMAP units per meter.
    root_rotation = Rotation.from_rotvec([2.0, 0.5, 0])
    lines = ["# Image list"]
    for index in reversed(range(21)):
        rotation, translation = make_extrinsics(index / 3)
        image = draw_dot(scale * SMPL_PELVIS_M + POINT_M, rotation, scale * translation, np.zeros(4))
        write_image(tmp_path / f"images/{index:05d}.png", image)
        write_image(tmp_path / f"segmentations/{index:05d}.png", 255 - image)
        if has_hugs_files:
            write_image(tmp_path / f"4d_humans/sam_segmentations/mask_{index:04d}.png", image)
        values = [*Rotation.from_rotvec(rotation).as_quat(scalar_first=True), *(scale * translation)]
        lines.append(f"{index} {' '.join(map(str, values))} 1 {index:05d}.png")
        lines.append("3.5 4.5 -1" if index % 2 else "")  # The image's 2D points.
    (tmp_path / "sparse").mkdir()
    (tmp_path / "sparse/images.txt").write_text("\n".join(lines))
    (tmp_path / "sparse/cameras.txt").write_text("# Camera list\n1 PINHOLE 112 96 110 105 50.5 44.5\n")
    if has_hugs_files:
        pose = {
            "global_orient": root_rotation.as_rotvec(),
            "body_pose": np.zeros(69),
            "transl": POINT_M,
            "scale": scale,
        }
        arrays = {key: np.array([value] * 21) for key, value in pose.items()}
        np.savez(tmp_path / "4d_humans/smpl_optimized_aligned_scale.npz", **arrays)
    train, test = (open_capture(tmp_path, split).primary for split in ("train", "test"))
    assert test.names == ["00002", "00007"]
    assert len(train) == 17
    assert "00012" not in train.names

    rotation, translation = make_extrinsics(7 / 3)
    camera_rotation = Rotation.from_rotvec(rotation)
    if has_hugs_files:
        assert_projects_onto_dot(test, 1)
        expected_rotation = (camera_rotation * root_rotation).as_matrix()
        assert np.allclose(rotvec_to_rotmat(test.motion[1].rotations[0]), expected_rotation, atol=1e-5)
    else:
        assert_projects_onto_dot(test, 1, camera_rotation.apply(SMPL_PELVIS_M + POINT_M / scale) + translation)
