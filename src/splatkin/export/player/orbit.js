// Orbit camera controls: one pointer rotates; two fingers, Shift or the right button pan; a pinch or the wheel zooms.

const RELATIVE_FOCAL_LENGTH = 1.7; // In units of the framed height.
const MAX_FRAMED_ASPECT = 1.3; // The framed height is at most this many image widths.
const DEFAULT_ELEVATION_RAD = 0.1;
const MAX_ELEVATION_RAD = 1.45;
const MIN_MAGNIFICATION = 0.3;
const MAX_MAGNIFICATION = 8;
const ROTATION_RAD_PER_PX = 0.007;
const KEY_ROTATION_PX = 20;
const KEY_ZOOM_FACTOR = 1.15;
const WHEEL_ZOOM_PER_PX = 0.0015;
const WHEEL_ZOOM_PER_LINE = 0.04;
const TRACKPAD_ZOOM_PER_PX = 0.01; // Browsers report a trackpad pinch as a wheel event with ctrlKey.

class OrbitControls {
  // Listens to input on `element`, and calls `onChange` after each event.
  constructor(element, onChange) {
    this.reset();
    const pointers = new Map(); // The latest event of each pressed pointer.
    const addListener = (type, handleEvent) => {
      const listener = (event) => {
        handleEvent(event);
        onChange();
      };
      element.addEventListener(type, listener, { passive: false });
    };
    const measurePinchDistance = () => {
      const [a, b] = pointers.values();
      return Math.hypot(a.x - b.x, a.y - b.y) || 1;
    };

    addListener("pointerdown", (event) => {
      pointers.set(event.pointerId, event);
      element.setPointerCapture(event.pointerId);
    });
    for (const type of ["pointerup", "pointercancel"]) addListener(type, (event) => pointers.delete(event.pointerId));
    element.addEventListener("pointermove", (event) => {
      const previousEvent = pointers.get(event.pointerId);
      if (!previousEvent) return;
      const isPinch = pointers.size > 1;
      const previousDistance = isPinch ? measurePinchDistance() : null;
      const deltaX = event.x - previousEvent.x;
      const deltaY = event.y - previousEvent.y;
      pointers.set(event.pointerId, event);
      if (isPinch) this.zoom(measurePinchDistance() / previousDistance);
      if (isPinch || event.shiftKey || event.buttons > 1) {
        this.pan(deltaX, deltaY, element.clientHeight * pointers.size);
      } else {
        this.rotate(deltaX, deltaY);
      }
      onChange();
    });
    addListener("wheel", (event) => {
      event.preventDefault();
      const zoomPerPx = event.ctrlKey ? TRACKPAD_ZOOM_PER_PX : WHEEL_ZOOM_PER_PX;
      this.zoom(Math.exp(-event.deltaY * (event.deltaMode ? WHEEL_ZOOM_PER_LINE : zoomPerPx)));
    });
    addListener("contextmenu", (event) => event.preventDefault());
    addListener("dblclick", () => this.reset());
    addListener("keydown", ({ key }) => {
      const directionX = (key === "ArrowRight") - (key === "ArrowLeft");
      const directionY = (key === "ArrowDown") - (key === "ArrowUp");
      const zoomDirection = (key === "+" || key === "=") - (key === "-");
      this.rotate(KEY_ROTATION_PX * directionX, KEY_ROTATION_PX * directionY);
      this.zoom(KEY_ZOOM_FACTOR ** zoomDirection);
    });
  }

  reset(azimuth = 0) {
    this.azimuth = azimuth;
    this.elevation = DEFAULT_ELEVATION_RAD;
    this.magnification = 1;
    this.panOffset = [0, 0]; // In image heights at a magnification of 1.
  }

  rotate(deltaXPx, deltaYPx) {
    this.azimuth -= ROTATION_RAD_PER_PX * deltaXPx;
    this.elevation = clamp(this.elevation + ROTATION_RAD_PER_PX * deltaYPx, -MAX_ELEVATION_RAD, MAX_ELEVATION_RAD);
  }

  zoom(factor) {
    this.magnification = clamp(this.magnification * factor, MIN_MAGNIFICATION, MAX_MAGNIFICATION);
  }

  pan(deltaXPx, deltaYPx, heightPx) {
    this.panOffset = [deltaXPx, deltaYPx].map(
      (deltaPx, axis) => this.panOffset[axis] + deltaPx / (heightPx * this.magnification),
    );
  }

  // Returns a camera in OpenCV axes that frames `spanM` around `target`, above the bottom `footerPx` of the image.
  // The "drawn" event exposes this object, so its keys are public. `view` is the camera-from-world transform.
  computeCamera(target, spanM, width, height, footerPx) {
    const visibleHeightPx = height - footerPx;
    const framedHeightPx = Math.min(visibleHeightPx, MAX_FRAMED_ASPECT * width);
    const sinAzimuth = Math.sin(this.azimuth);
    const cosAzimuth = Math.cos(this.azimuth);
    const sinElevation = Math.sin(this.elevation);
    const cosElevation = Math.cos(this.elevation);
    const rotation = [
      [cosAzimuth, 0, -sinAzimuth],
      [sinAzimuth * sinElevation, -cosElevation, cosAzimuth * sinElevation],
      [-sinAzimuth * cosElevation, -sinElevation, -cosAzimuth * cosElevation],
    ];
    const targetInCamera = [
      ...this.panOffset.map((offset) => offset * spanM * height / framedHeightPx),
      RELATIVE_FOCAL_LENGTH * spanM / this.magnification,
    ];
    const eye = [0, 1, 2].map(
      (axis) => target[axis] - rotation.reduce((sum, row, index) => sum + row[axis] * targetInCamera[index], 0),
    );
    const view = rotation.flatMap((row) => [...row, -row.reduce((sum, value, axis) => sum + value * eye[axis], 0)]);
    const focalPx = RELATIVE_FOCAL_LENGTH * framedHeightPx;
    return { view, eye, width, height, focalPx, centrePx: [width / 2, visibleHeightPx / 2] };
  }
}
