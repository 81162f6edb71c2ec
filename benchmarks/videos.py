"""Time `splatkin create` on videos with no camera, masks or poses. Keeps the avatars and previews for inspection."""

import json
import tempfile
from pathlib import Path

import tyro

from splatkin import Avatar
from splatkin_dev.timing import measure_yardstick_ms, run_splatkin


def main(
    data_directory: Path, output_directory: Path, videos: list[Path], /, quality: str = "standard", cold: bool = False
) -> None:
    """Print one JSON object of measurements for each video.

    Args:
        data_directory: The directory that contains bench/ and data/.
        output_directory: The directory for the avatars.
        videos: The input videos.
        quality: The preset for create.
        cold: Start with empty caches, as a first run does.
    """
    for video_path in videos:
        avatar_path = output_directory / f"{video_path.stem}.avatar"
        # The minimum of a measurement before and after, so that a brief load on the machine cannot improve the ratio.
        yardstick_ms = sum(measure_yardstick_ms(data_directory).values())
        with tempfile.TemporaryDirectory() as empty_directory:
            environment = {"SPLATKIN_CACHE": empty_directory, "NUMBA_CACHE_DIR": empty_directory} if cold else {}
            seconds, peak_gb = run_splatkin(
                "create", video_path, "-o", avatar_path, "--quality", quality, **environment
            )
        yardstick_ms = min(yardstick_ms, sum(measure_yardstick_ms(data_directory).values()))
        camera = Avatar.load(avatar_path).motion.camera
        assert camera
        measurements = {
            "seconds": seconds,
            "yardstick_ms": yardstick_ms,
            "yardsticks": 1e3 * seconds / yardstick_ms,
            "peak_gb": peak_gb,
            "focal_px": float(camera.intrinsic[0, 0]),
            "file_mb": avatar_path.stat().st_size / 1e6,
        }
        row = {"video": video_path.name} | {key: round(value, 2) for key, value in measurements.items()}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
