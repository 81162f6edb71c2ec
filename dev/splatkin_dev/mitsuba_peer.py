"""Mitsuba's Gaussian splat ray tracer, configured to render the same scene as splatkin, as a timing baseline.

Mitsuba compiles its CPU kernels with the system's LLVM. With LLVM 15 it aborts ("Cannot select: fmaximum"); set
DRJIT_LIBLLVM_PATH to a newer libLLVM, such as version 19.
"""

from collections.abc import Callable

import drjit as dr
import mitsuba as mi
import numpy as np

_SH_DC = 0.5 / np.sqrt(np.pi)  # The degree-0 spherical harmonic.
# Relative to the default of 64, a limit of 16 saves 20% of the time at a PSNR of 43 dB; 8 gives only 27 dB.
_MAX_SPLATS_PER_RAY = 16
# "data" packs each splat's mean, scales and rotation.
_SPLAT_PARAMETERS = ("splats.data", "splats.opacities", "splats.sh_coeffs")


def make_mitsuba_calls(scene: dict[str, np.ndarray]) -> tuple[Callable[[], np.ndarray], Callable[[], None]]:
    """Return (run_forward, run_with_backward) for `scene`. Both are synchronous.

    `scene` holds `means`, `quats` (wxyz), `scales`, `opacities` and `colors`, all activated; an OpenCV camera as
    `viewmat` (camera from world), `K`, `width` and `height`; and a `target` image. `run_forward` returns the
    (height, width, 3) image over black. `run_with_backward` takes the gradient of the mean absolute difference
    from the target with respect to every splat attribute.

    The first call of each compiles its kernels. The acceleration structure is built once, here, although training would
    have to rebuild it after each step; this favors Mitsuba.
    """
    mi.set_variant("llvm_ad_rgb")
    # Without sRGB decoding the colors are blended and returned as they are given, as in a splat rasterizer.
    integrator = {"type": "volprim_rf_basic", "srgb_primitives": False, "max_depth": _MAX_SPLATS_PER_RAY}
    mitsuba_scene = mi.load_dict(
        {"type": "scene", "integrator": integrator, "sensor": _make_sensor(scene), "splats": _make_ellipsoids(scene)}
    )
    target = mi.TensorXf(scene["target"])
    parameters = mi.traverse(mitsuba_scene)
    parameters.keep(list(_SPLAT_PARAMETERS))
    for name in _SPLAT_PARAMETERS:
        dr.enable_grad(parameters[name])
    parameters.update()

    def run_forward() -> np.ndarray:
        with dr.suspend_grad():
            return mi.render(mitsuba_scene, spp=1).numpy()

    def run_with_backward() -> None:
        for name in _SPLAT_PARAMETERS:
            dr.clear_grad(parameters[name])
        image = mi.render(mitsuba_scene, parameters, spp=1)
        dr.backward(dr.mean(dr.abs(image - target), axis=None))
        dr.eval([dr.grad(parameters[name]) for name in _SPLAT_PARAMETERS])
        dr.sync_thread()

    return run_forward, run_with_backward


def _make_ellipsoids(scene: dict[str, np.ndarray]) -> dict[str, object]:
    arrays = {
        "centers": scene["means"],
        "scales": scene["scales"],
        "quaternions": np.roll(scene["quats"], -1, axis=1),  # Mitsuba's order is xyzw
        "opacities": scene["opacities"][:, None],
        "sh_coeffs": (scene["colors"] - 0.5) / _SH_DC,
    }
    tensors = {name: mi.TensorXf(np.ascontiguousarray(array, np.float32)) for name, array in arrays.items()}
    return {"type": "ellipsoids", **tensors}


def _make_sensor(scene: dict[str, np.ndarray]) -> dict[str, object]:
    """Describe the camera of `scene`, assuming square pixels. Mitsuba's camera axes are x left, y up, z forward."""
    width_px, height_px = int(scene["width"]), int(scene["height"])
    focal_px = float(scene["K"][0, 0])
    center_x_px, center_y_px = scene["K"][:2, 2].tolist()
    world_from_camera = np.linalg.inv(scene["viewmat"]) @ np.diag([-1.0, -1.0, 1.0, 1.0])
    return {
        "type": "perspective",
        "to_world": mi.ScalarTransform4f(world_from_camera.tolist()),
        "fov_axis": "x",
        "fov": float(np.degrees(2 * np.arctan(width_px / (2 * focal_px)))),
        "principal_point_offset_x": 0.5 - center_x_px / width_px,
        "principal_point_offset_y": 0.5 - center_y_px / height_px,
        # The box filter is the cheapest: each ray contributes to one pixel.
        "film": {"type": "hdrfilm", "width": width_px, "height": height_px, "rfilter": {"type": "box"}},
    }
