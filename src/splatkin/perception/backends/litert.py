"""Run one of MediaPipe's networks with LiteRT on a rotated box of an image."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import cv2
import numpy as np
from ai_edge_litert.interpreter import Interpreter

from splatkin.arrays import Array
from splatkin.io.images import downscale_image
from splatkin.io.model_files import MEDIAPIPE, read_model_file
from splatkin.perception.box import RotatedBox

# Without it, a second thread would save the null device as the original descriptor, and restore that.
_STDERR_LOCK = Lock()


class LiteRTNetwork:
    def __init__(self, name: str, min_input: float = 0) -> None:
        """Load `name`.tflite, whose square input ranges from `min_input` to 1."""
        # One thread: LiteRT's idle workers spin, and would starve the video decoder and PyTorch.
        self._interpreter = Interpreter(model_content=read_model_file(MEDIAPIPE, f"{name}.tflite"), num_threads=1)
        with _STDERR_LOCK, _suppress_native_stderr():
            self._interpreter.allocate_tensors()
        self._min_input = min_input
        self._input = self._interpreter.get_input_details()[0]
        self._output_indices = [output["index"] for output in self._interpreter.get_output_details()]
        self.side_px = int(self._input["shape"][1])

    def __call__(self, image: Array, box: RotatedBox) -> list[Array]:
        # Bilinear sampling of a large box would alias, so the image is downscaled first.
        factor = max(1, min(int(box.side_px / self.side_px / 2), *image.shape[:2]))
        pixels = cv2.warpAffine(
            downscale_image(image, factor),
            box.compute_affine(self.side_px, factor),
            (self.side_px, self.side_px),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        )
        inputs = pixels[None] * np.float32((1 - self._min_input) / 255) + self._min_input
        self._interpreter.set_tensor(self._input["index"], inputs)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index)[0] for index in self._output_indices]


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """LiteRT logs its delegate to file descriptor 2, and has no setting to turn that off."""
    try:
        saved_descriptor = os.dup(2)
    except OSError:  # It is closed, so there is nothing to suppress.
        saved_descriptor = None
    if saved_descriptor is None:
        yield
        return
    try:
        with open(os.devnull, "w") as null_file:
            os.dup2(null_file.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
