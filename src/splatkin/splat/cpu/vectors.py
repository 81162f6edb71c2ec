"""3D vector math in structure-of-arrays form: each component is a SIMD vector that holds 16 splats."""

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline
from splatkin.compute.simd import LANE_COUNT, Lanes, broadcast, load, store
from splatkin.splat.model import JOINTS_PER_SPLAT

type Vector = tuple[Lanes, Lanes, Lanes]


@njit_inline
def dot(a: Vector, b: Vector) -> Lanes:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@njit_inline
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@njit_inline
def multiply(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@njit_inline
def scale(a: Vector, factor: Lanes) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@njit_inline
def combine(a: Vector, s: Lanes, b: Vector, t: Lanes) -> Vector:
    """Return the linear combination `a * s + b * t`."""
    return a[0] * s + b[0] * t, a[1] * s + b[1] * t, a[2] * s + b[2] * t


@njit_inline
def add(a: Vector, b: Vector) -> Vector:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@njit_inline
def rotate(quat_w: Lanes, quat_xyz: Vector, a: Vector) -> Vector:
    """Rotate `a` by the unit quaternion (`quat_w`, `quat_xyz`)."""
    double_cross = cross(add(quat_xyz, quat_xyz), a)
    return add(add(a, scale(double_cross, quat_w)), cross(quat_xyz, double_cross))


@njit_inline
def blend_transforms(joints: Array, weights: Array, transforms: Array, first: int, count: int, matrices: Array) -> None:
    """Write to `matrices` the skinning transforms of the `count` splats that start at index `first`.

    A 4x4 matrix is one SIMD vector, so each splat takes four multiply-adds.
    """
    for lane in range(count):
        blended = broadcast(0.0)
        for influence in range(JOINTS_PER_SPLAT):
            blended += weights[first + lane, influence] * load(transforms, joints[first + lane, influence] * LANE_COUNT)
        store(matrices, lane * LANE_COUNT, blended)
