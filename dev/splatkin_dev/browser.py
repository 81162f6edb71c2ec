"""Drive the web player in headless Chromium."""

import io
import shutil
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

from splatkin import Camera

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("google-chrome")
_CHROMIUM_FLAGS = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader", "--disable-quic"]
_DRAG_START_PX = 150


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=_CHROMIUM_FLAGS)


class Player:
    """An open player page. Reading its state fails if the page has logged an error or made a network request."""

    def __init__(self, browser, url, width, height, **page_options):
        self.errors = []
        self._url = url
        self.page = browser.new_page(viewport={"width": width, "height": height}, **page_options)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", self._record_console_error)
        self.page.on("request", self._record_unexpected_request)
        self.page.add_init_script("addEventListener('drawn', (event) => window.playerState = event.detail, true)")
        self.page.goto(url)
        self.page.locator("footer").wait_for()

    def _record_console_error(self, message):
        if message.type == "error" or "INVALID" in message.text:  # WebGL reports its errors as warnings.
            self.errors.append(message.text)

    def _record_unexpected_request(self, request):
        if request.url != self._url:
            self.errors.append(request.url)

    def get_state(self):
        """Wait for pending rendering, and return the latest `drawn` event's `camera`, `frame` and `clip`."""
        state = self.page.evaluate(
            "new Promise((resolve) => "
            "requestAnimationFrame(() => requestAnimationFrame(() => resolve(window.playerState))))"
        )
        assert not self.errors
        return state

    def get_camera(self):
        camera = self.get_state()["camera"]
        focal_px = camera["focalPx"]
        center_x, center_y = camera["centrePx"]
        intrinsic = [[focal_px, 0, center_x], [0, focal_px, center_y], [0, 0, 1]]
        camera_from_world = torch.tensor([*camera["view"], 0, 0, 0, 1.0]).view(4, 4)
        return Camera(intrinsic, camera_from_world, camera["width"], camera["height"])

    def set_frame(self, frame):
        self.page.locator("#timeline").fill(str(frame))

    def set_white_background(self):
        """Hide the floor and select white, to match the default background of `Avatar.render`."""
        self.page.click("#floor")
        self.page.click("[title=White]")

    def drag_mouse(self, delta_x_px, delta_y_px):
        self.page.mouse.move(_DRAG_START_PX, _DRAG_START_PX)
        self.page.mouse.down()
        self.page.mouse.move(_DRAG_START_PX + delta_x_px, _DRAG_START_PX + delta_y_px)
        self.page.mouse.up()

    def read_canvas(self):
        """Return an (H, W, 3) screenshot without the controls, with values from 0 to 1."""
        self.get_state()
        png = self.page.screenshot(style="header, footer { visibility: hidden }")
        return torch.from_numpy(np.array(Image.open(io.BytesIO(png)).convert("RGB"))) / 255
