// The user interface and the render loop. A frame is rendered only when something has changed.

const MAX_PIXEL_COUNT = 4e6;
const MAX_TIME_STEP_MS = 1000; // A tab that was hidden resumes near the frame where it stopped.
const FACE_SPAN_M = 0.42;
const FLOOR_RADIUS_M = 2.6;
const FOOTER_CLEARANCE_FRACTION = 0.8; // Of the footer's height, which the framing leaves free.
const MAX_DARK_LUMINANCE = 0.4; // Darker backgrounds select the dark theme.
const HEAD_JOINT = 15;
const LEFT_EYE_JOINT = 23;
const RIGHT_EYE_JOINT = 24;

const getElement = (id) => document.getElementById(id);
const isPressed = (id) => getElement(id).getAttribute("aria-pressed") === "true";
const setPressed = (id, value) => getElement(id).setAttribute("aria-pressed", value);

function showStatus(message) {
  Object.assign(getElement("status"), { textContent: message, hidden: !message });
}

async function startPlayer() {
  const canvas = getElement("canvas");
  const footer = document.querySelector("footer");
  const timeline = getElement("timeline");
  const swatches = document.getElementsByName("background");
  const gl = canvas.getContext("webgl2", { alpha: false, antialias: false, depth: false });
  if (!gl) return showStatus("This browser cannot use WebGL 2. Try another, or turn on its hardware acceleration.");

  const { avatarTensors, clips } = await loadSceneData(getElement("data").textContent);
  const scene = new Scene(avatarTensors);
  const [firstAvatar] = scene.avatars;
  const controls = new OrbitControls(canvas, requestRender);
  let renderer = new Renderer(gl, scene);
  let clip;
  let frame; // Fractional during playback.
  let background;
  let previousTimeMs = null;
  let isRenderPending = false;

  function requestRender() {
    if (!isRenderPending) requestAnimationFrame(renderFrame);
    isRenderPending = true;
  }

  function advancePlayback(timeMs) {
    const lastFrame = clip.frameCount - 1;
    if (isPressed("play")) {
      const elapsedS = Math.min(timeMs - (previousTimeMs ?? timeMs), MAX_TIME_STEP_MS) / 1000;
      frame = (frame + elapsedS * clip.fps * getElement("speed").value) % lastFrame;
      requestRender();
    }
    previousTimeMs = isPressed("play") ? timeMs : null;
    timeline.value = frame;
    getElement("time").textContent = `${(frame / clip.fps).toFixed(1)} / ${(lastFrame / clip.fps).toFixed(1)} s`;
  }

  // Returns the point to look at, and the height in meters to frame around it.
  function computeFraming(groupCenter) {
    if (!isPressed("face")) return [groupCenter, Math.max(1.35 * scene.heightM, 1.2 + 2.2 * clip.groupRadiusM)];
    const { joints } = firstAvatar;
    const faceCenter = joints[HEAD_JOINT].map(
      (value, axis) => (value + joints[LEFT_EYE_JOINT][axis] + joints[RIGHT_EYE_JOINT][axis]) / 3,
    );
    return [faceCenter, FACE_SPAN_M];
  }

  function renderFrame(timeMs) {
    isRenderPending = false;
    advancePlayback(timeMs);
    scene.setPose(clip, frame);
    const { clientWidth, clientHeight } = canvas;
    if (!(clientWidth && clientHeight) || gl.isContextLost()) return;

    const pixelRatio = Math.min(devicePixelRatio, Math.sqrt(MAX_PIXEL_COUNT / (clientWidth * clientHeight)));
    const footerClearance = FOOTER_CLEARANCE_FRACTION * (clientHeight - footer.offsetTop);
    const [width, height, footerPx] = [clientWidth, clientHeight, footerClearance].map(
      (cssPx) => Math.max(1, Math.round(pixelRatio * cssPx)),
    );
    const groupCenter = interpolateFrames(clip.cameraTargets, clip, frame);
    const [target, spanM] = computeFraming(groupCenter);
    const camera = controls.computeCamera(target, spanM, width, height, footerPx);
    const floorRadiusM = isPressed("floor") ? FLOOR_RADIUS_M + clip.groupRadiusM : 0;
    renderer.render(camera, background, [groupCenter[0], groupCenter[2], floorRadiusM]);
    canvas.dispatchEvent(new CustomEvent("drawn", { detail: { camera, frame, clip: clip.name } }));
  }

  function setPlaying(isPlaying) {
    setPressed("play", isPlaying && clip.frameCount > 1);
    requestRender();
  }

  function seekFrame(index) {
    frame = index;
    setPlaying(false);
  }

  function selectClip(index) {
    clip = clips[index];
    frame = 0;
    timeline.max = clip.frameCount - 1;
    for (const id of ["play", "timeline", "speed"]) getElement(id).disabled = clip.frameCount < 2;
    setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  }

  // `hexColor` has the form #rrggbb.
  function setBackground(hexColor) {
    background = [1, 3, 5].map((start) => parseInt(hexColor.slice(start, start + 2), 16) / 255);
    const luminance = 0.3 * background[0] + 0.6 * background[1] + 0.1 * background[2];
    document.documentElement.classList.toggle("dark", luminance < MAX_DARK_LUMINANCE);
    document.body.style.background = hexColor;
    for (const swatch of swatches) swatch.checked = swatch.value === hexColor;
    requestRender();
  }

  function resetCamera(isCloseUp) {
    const [forwardX, , forwardZ] = transformVector(firstAvatar.worldFromRest[HEAD_JOINT], [0, 0, 1]);
    setPressed("face", isCloseUp);
    controls.reset(isCloseUp ? Math.atan2(forwardX, forwardZ) : 0);
    requestRender();
  }

  getElement("motion").append(...clips.map(({ name }, index) => new Option(name, index)));
  getElement("motion").onchange = ({ target }) => selectClip(target.value);
  getElement("play").onclick = () => setPlaying(!isPressed("play"));
  getElement("floor").onclick = () => {
    setPressed("floor", !isPressed("floor"));
    requestRender();
  };
  getElement("face").onclick = () => resetCamera(!isPressed("face"));
  getElement("reset").onclick = () => resetCamera(false);
  getElement("backgrounds").oninput = ({ target }) => setBackground(target.value);
  for (const swatch of swatches) swatch.style.background = swatch.value;
  timeline.onpointerdown = () => setPlaying(false);
  timeline.oninput = () => seekFrame(Math.round(timeline.value));
  timeline.onkeydown = (event) => {
    const step = (event.key === "ArrowRight") - (event.key === "ArrowLeft");
    if (!step) return;
    event.preventDefault();
    seekFrame(clamp(Math.round(frame) + step, 0, clip.frameCount - 1));
  };
  window.onkeydown = ({ key, target }) => {
    if (key === " " && [document.body, canvas, timeline].includes(target)) setPlaying(!isPressed("play"));
  };
  // The browser restores a lost context only if the default action is prevented.
  canvas.addEventListener("webglcontextlost", (event) => event.preventDefault());
  canvas.addEventListener("webglcontextrestored", () => {
    renderer = new Renderer(gl, scene);
    requestRender();
  });
  new ResizeObserver(requestRender).observe(canvas);

  // Browsers restore form controls on reload, so the initial background is read from them.
  setBackground((document.querySelector("[name=background]:checked") ?? getElement("color")).value);
  selectClip(0);
  scene.setPose(clip, frame);
  footer.hidden = false;
  showStatus("");
}

startPlayer().catch((error) => showStatus(`The avatar cannot be shown: ${error.message}`));
