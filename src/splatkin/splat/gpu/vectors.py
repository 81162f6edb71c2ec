"""3D vector math in structure-of-arrays form: a vector is a tuple of three Triton blocks."""

import triton
import triton.language as tl


@triton.jit
def load_vector(pointer, mask):
    return tl.load(pointer, mask, 0.0), tl.load(pointer + 1, mask, 0.0), tl.load(pointer + 2, mask, 0.0)


@triton.jit
def store_vector(pointer, a, mask):
    for component in tl.static_range(3):
        tl.store(pointer + component, a[component], mask)


@triton.jit
def dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def multiply(a, b):
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def scale(a, factor):
    return a[0] * factor, a[1] * factor, a[2] * factor


@triton.jit
def add(a, b):
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@triton.jit
def combine(a, s, b, t):
    """Return the linear combination `a * s + b * t`."""
    return add(scale(a, s), scale(b, t))


@triton.jit
def mask_vector(visible, a):
    """Zero `a` where not `visible`. It selects instead of multiplying, because culled values may be infinite."""
    return tl.where(visible, a[0], 0.0), tl.where(visible, a[1], 0.0), tl.where(visible, a[2], 0.0)


@triton.jit
def rotate(quat_w, quat_xyz, a):
    """Rotate `a` by the unit quaternion (`quat_w`, `quat_xyz`)."""
    double_cross = cross(add(quat_xyz, quat_xyz), a)
    return add(add(a, scale(double_cross, quat_w)), cross(quat_xyz, double_cross))
