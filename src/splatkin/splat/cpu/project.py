"""Fused skinning and projection, 16 splats at a time, and their gradients.

The transforms include the intrinsics, so a transformed point is (x * depth, y * depth, depth). A splat's 2D covariance
is F Fᵀ + blur, where the 2x3 factor F = Jacobian · rotation · scale has the rows `factor_x` and `factor_y`.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import (
    LANE_COUNT,
    Lanes,
    absolute,
    broadcast,
    decode_int32,
    encode_int32,
    floor,
    load,
    load_columns,
    maximum,
    minimum,
    reduce_sums,
    select,
    sqrt,
    store,
    store_columns,
)
from splatkin.splat.cpu.layout import (
    BLOCK_PX,
    FIRST_SLOT,
    SLOT_COUNT,
    SceneArrays,
    SceneGradients,
    Viewport,
    count_chunks,
    count_tiles,
    get_chunk_range,
    get_tile_bounds,
)
from splatkin.splat.cpu.vectors import Vector, add, blend_transforms, combine, cross, dot, multiply, rotate, scale
from splatkin.splat.model import BLUR_PX2, GUARD_BAND, JOINTS_PER_SPLAT, MIN_ALPHA, NEAR_PLANE_M

_LN2 = math.log(2)


class _ProjectedBatch(NamedTuple):
    """16 projected splats, with the intermediate values that the backward pass needs."""

    mean: Vector
    sigma: Vector  # The standard deviations, from `scales`.
    quat_w: Lanes  # Normalized.
    quat_xyz: Vector
    inverse_quat_norm: Lanes
    depth_row: Vector  # The third row of the transform's linear part.
    depth: Lanes
    x: Lanes
    y: Lanes
    clamped_x: Lanes  # The center, clamped to the guard band. The projection is linearized there.
    clamped_y: Lanes
    jacobian_x: Vector
    jacobian_y: Vector
    local_x: Vector  # The Jacobian's rows in the splat's local frame.
    local_y: Vector
    variance_x: Lanes
    variance_y: Lanes
    xx: Lanes  # The Cholesky factor of the inverse covariance.
    xy: Lanes
    yy: Lanes
    input_opacity: Lanes
    opacity: Lanes  # After clamping and antialiasing compensation.


@njit_loop_body
def _allocate_matrices(scene: SceneArrays) -> Array:
    """Return a buffer of one 4x4 matrix per lane, each set to the first transform, which unskinned splats use."""
    matrices = np.empty(LANE_COUNT * LANE_COUNT, np.float32)
    for lane in range(LANE_COUNT):
        store(matrices, lane * LANE_COUNT, load(scene.pixel_from_rest, 0))
    return matrices


@njit_inline
def _project_batch(scene: SceneArrays, viewport: Viewport, first: int, count: int, matrices: Array) -> _ProjectedBatch:
    """Project the `count` splats that start at index `first`. Their blended transforms remain in `matrices`."""
    if len(scene.joints):
        blend_transforms(scene.joints, scene.weights, scene.pixel_from_rest, first, count, matrices)
    matrix = load_columns(matrices, 0, LANE_COUNT, 16)
    x_row, y_row, depth_row = matrix[0:3], matrix[4:7], matrix[8:11]
    mean = load_columns(scene.means, first * 3, count, 3)
    sigma = load_columns(scene.scales, first * 3, count, 3)
    quat = load_columns(scene.quats_wxyz, first * 4, count, 4)
    input_opacity = load_columns(scene.opacities, first, count, 1)[0]

    depth = dot(depth_row, mean) + matrix[11]
    inverse_depth = 1.0 / depth
    x = (dot(x_row, mean) + matrix[3]) * inverse_depth
    y = (dot(y_row, mean) + matrix[7]) * inverse_depth
    clamped_x = minimum(maximum(x, -GUARD_BAND * viewport.width), (1 + GUARD_BAND) * viewport.width)
    clamped_y = minimum(maximum(y, -GUARD_BAND * viewport.height), (1 + GUARD_BAND) * viewport.height)
    jacobian_x = combine(x_row, inverse_depth, depth_row, 0.0 - clamped_x * inverse_depth)
    jacobian_y = combine(y_row, inverse_depth, depth_row, 0.0 - clamped_y * inverse_depth)

    inverse_quat_norm = 1.0 / sqrt(quat[0] * quat[0] + dot(quat[1:], quat[1:]) + 1e-24)
    quat_w = quat[0] * inverse_quat_norm
    quat_xyz = scale(quat[1:], inverse_quat_norm)
    local_x = rotate(0.0 - quat_w, quat_xyz, jacobian_x)
    local_y = rotate(0.0 - quat_w, quat_xyz, jacobian_y)
    factor_x = multiply(local_x, sigma)
    factor_y = multiply(local_y, sigma)

    variance_x = dot(factor_x, factor_x) + BLUR_PX2
    variance_y = dot(factor_y, factor_y) + BLUR_PX2
    normal = cross(factor_x, factor_y)
    # A sum of squares, because the usual difference of products cancels for flat splats viewed edge-on.
    unblurred_determinant = dot(normal, normal)
    inverse_area = 1.0 / sqrt(unblurred_determinant + BLUR_PX2 * (variance_x + variance_y - BLUR_PX2))
    yy = 1.0 / sqrt(variance_y)
    xx = variance_y * yy * inverse_area
    xy = (0.0 - dot(factor_x, factor_y)) * yy * inverse_area
    opacity = select(input_opacity > 1.0, 1.0, input_opacity)
    if viewport.antialias:
        opacity *= sqrt(unblurred_determinant) * inverse_area
    return _ProjectedBatch(
        mean, sigma, quat_w, quat_xyz, inverse_quat_norm, depth_row, depth, x, y, clamped_x, clamped_y,
        jacobian_x, jacobian_y, local_x, local_y, variance_x, variance_y, xx, xy, yy, input_opacity, opacity,
    )  # fmt: skip


@njit_inline
def _compute_pixel_range(center: Lanes, radius: Lanes, size: int) -> tuple[Lanes, Lanes]:
    """Return the first and last pixel, on an axis of `size` pixels, whose center is within `radius` of `center`."""
    return maximum(floor(center - radius + 0.5), 0.0), minimum(floor(center + radius - 0.5), size - 1)


@njit_inline
def _encode_block_index(pixel: Lanes, visible: Lanes, culled_value: float) -> Lanes:
    return encode_int32(select(visible, pixel * (1 / BLOCK_PX), culled_value))


@njit_loop_body
def _project_chunk(scene: SceneArrays, viewport: Viewport, chunk: int, records: Array, splat_counts: Array) -> None:
    matrices = _allocate_matrices(scene)
    int_records = records.view(np.int32)
    tiles_per_row = count_tiles(viewport.width)
    start, stop = get_chunk_range(chunk, len(records))
    for first in range(start, stop, LANE_COUNT):
        count = min(LANE_COUNT, stop - first)
        batch = _project_batch(scene, viewport, first, count, matrices)
        # A float's bit pattern gives its base-2 logarithm to within 0.087, which is enough for a bounding box.
        log2_ratio = decode_int32(batch.opacity * (1 / MIN_ALPHA)) * 2.0**-23 - (127 - 0.087)
        squared_radius = log2_ratio * (2 * _LN2)
        left, right = _compute_pixel_range(batch.x, sqrt(squared_radius * batch.variance_x), viewport.width)
        top, bottom = _compute_pixel_range(batch.y, sqrt(squared_radius * batch.variance_y), viewport.height)
        finite = (absolute(batch.x) + absolute(batch.y) + absolute(batch.xy) < math.inf) & (batch.xx > 0.0)
        visible = finite & (batch.depth > NEAR_PLANE_M) & (batch.opacity >= MIN_ALPHA)
        visible = visible & (left <= right) & (top <= bottom)

        red, green, blue = load_columns(scene.colors, first * 3, count, 3)
        store_columns(records, first * LANE_COUNT, count, (
            batch.x, batch.y, batch.xx, batch.xy, batch.yy, batch.opacity, red, green, blue, batch.depth,
            _encode_block_index(left, visible, 0.0), _encode_block_index(right, visible, -1.0),
            _encode_block_index(top, visible, 0.0), _encode_block_index(bottom, visible, -1.0),
            broadcast(0.0), broadcast(0.0),
        ))  # fmt: skip
        for splat in range(first, first + count):
            tile_left, tile_right, tile_top, tile_bottom = get_tile_bounds(int_records, splat)
            for tile_y in range(tile_top, tile_bottom):
                for tile_x in range(tile_left, tile_right):
                    splat_counts[chunk, tile_y * tiles_per_row + tile_x] += 1


@njit_parallel
def project_forward(scene: SceneArrays, viewport: Viewport, records: Array) -> Array:
    """Fill `records`. Return the (chunks, tiles) number of splats in each chunk that overlap each tile."""
    chunk_count = count_chunks(len(records))
    splat_counts = np.zeros((chunk_count, count_tiles(viewport.width) * count_tiles(viewport.height)), np.int64)
    for chunk in prange(chunk_count):
        _project_chunk(scene, viewport, np.int64(chunk), records, splat_counts)
    return splat_counts


@njit_inline
def _mask_vector(visible: Lanes, a: Vector) -> Vector:
    """Zero `a` where not `visible`. It selects instead of multiplying, because culled values may be infinite."""
    return select(visible, a[0], 0.0), select(visible, a[1], 0.0), select(visible, a[2], 0.0)


@njit_inline
def _compute_factor_gradients(
    batch: _ProjectedBatch, moments: tuple[Lanes, ...], antialias: bool
) -> tuple[Vector, Vector]:
    """Return the gradients of the rows of F. With U the Cholesky factor, dF = Uᵀ · second `moments` · U · F."""
    m0, _, _, m_uu, m_uv, m_vv = moments[:6]
    factor_x = multiply(batch.local_x, batch.sigma)
    factor_y = multiply(batch.local_y, batch.sigma)
    if antialias:
        m_uu -= m0
        m_vv -= m0
    u = combine(factor_x, batch.xx, factor_y, batch.xy)
    v = scale(factor_y, batch.yy)
    d_u = combine(u, m_uu, v, m_uv)
    d_v = combine(u, m_uv, v, m_vv)
    d_factor_x, d_factor_y = scale(d_u, batch.xx), combine(d_u, batch.xy, d_v, batch.yy)
    if antialias:
        normal = cross(factor_x, factor_y)
        d_normal = scale(normal, m0 / dot(normal, normal))
        d_factor_x, d_factor_y = add(d_factor_x, cross(factor_y, d_normal)), add(d_factor_y, cross(d_normal, factor_x))
    return d_factor_x, d_factor_y


@njit_inline
def _scatter_to_joints(
    scene: SceneArrays, first: int, count: int, d_matrices: Array, d_weights: Array, d_transforms: Array
) -> None:
    """Backpropagate `d_matrices` through the skinning into `d_weights` and `d_transforms`. Overwrites `d_matrices`."""
    joints = scene.joints
    weights = scene.weights
    transforms = scene.pixel_from_rest
    for splat in range(first, first + count):
        matrix_offset = (splat - first) * LANE_COUNT
        d_blended = load(d_matrices, matrix_offset)
        for influence in range(JOINTS_PER_SPLAT):
            offset = joints[splat, influence] * LANE_COUNT
            store(d_transforms, offset, load(d_transforms, offset) + weights[splat, influence] * d_blended)
        inner_products = reduce_sums((
            d_blended * load(transforms, joints[splat, 0] * LANE_COUNT),
            d_blended * load(transforms, joints[splat, 1] * LANE_COUNT),
            d_blended * load(transforms, joints[splat, 2] * LANE_COUNT),
            d_blended * load(transforms, joints[splat, 3] * LANE_COUNT),
        ))  # fmt: skip
        store(d_matrices, matrix_offset, inner_products)
        for influence in range(JOINTS_PER_SPLAT):
            d_weights[splat, influence] = d_matrices[matrix_offset + influence]


@njit_loop_body
def _project_chunk_backward(
    scene: SceneArrays,
    viewport: Viewport,
    chunk: int,
    records: Array,
    slot_moments: Array,
    gradients: SceneGradients,
    d_transforms: Array,
) -> None:
    matrices = _allocate_matrices(scene)
    scratch = np.zeros(LANE_COUNT * LANE_COUNT, np.float32)
    int_records = records.view(np.int32)
    start, stop = get_chunk_range(chunk, len(records))
    for first in range(start, stop, LANE_COUNT):
        count = min(LANE_COUNT, stop - first)
        for lane in range(count):
            moment_sum = broadcast(0.0)
            first_slot = int_records[first + lane, FIRST_SLOT]
            for index in range(int_records[first + lane, SLOT_COUNT]):
                moment_sum += load(slot_moments, (first_slot + index) * LANE_COUNT)
            store(scratch, lane * LANE_COUNT, moment_sum)
        moments = load_columns(scratch, 0, count, 16)
        store_columns(gradients.colors, first * 3, count, moments[6:9])
        m0, m_u, m_v = moments[0:3]
        visible = absolute(m0) + absolute(m_u) + absolute(m_v) + absolute(moments[3]) + absolute(moments[5]) > 0.0

        batch = _project_batch(scene, viewport, first, count, matrices)
        d_opacity = select(visible & (batch.input_opacity <= 1.0), m0 / batch.input_opacity, 0.0)
        store_columns(gradients.opacities, first, count, (d_opacity,))
        d_factor_x, d_factor_y = _compute_factor_gradients(batch, moments, viewport.antialias)
        d_sigma = add(multiply(d_factor_x, batch.local_x), multiply(d_factor_y, batch.local_y))
        store_columns(gradients.scales, first * 3, count, _mask_vector(visible, d_sigma))

        # With g the gradient for a small rotation in the splat's local frame, the quaternion's is 2 q (0, g) / |q|.
        d_local_x = multiply(d_factor_x, batch.sigma)
        d_local_y = multiply(d_factor_y, batch.sigma)
        quat_w, quat_xyz = batch.quat_w, batch.quat_xyz
        d_rotation = add(cross(d_local_x, batch.local_x), cross(d_local_y, batch.local_y))
        d_rotation = scale(d_rotation, 2.0 * batch.inverse_quat_norm)
        d_xyz = _mask_vector(visible, add(scale(d_rotation, quat_w), cross(quat_xyz, d_rotation)))
        d_w = select(visible, 0.0 - dot(quat_xyz, d_rotation), 0.0)
        store_columns(gradients.quats_wxyz, first * 4, count, (d_w, d_xyz[0], d_xyz[1], d_xyz[2]))

        inverse_depth = 1.0 / batch.depth
        d_x_row = scale(rotate(quat_w, quat_xyz, d_local_x), inverse_depth)
        d_y_row = scale(rotate(quat_w, quat_xyz, d_local_y), inverse_depth)
        d_x = m_u * batch.xx - select(absolute(batch.x - batch.clamped_x) > 0.0, 0.0, dot(d_x_row, batch.depth_row))
        d_y = m_u * batch.xy + m_v * batch.yy
        d_y -= select(absolute(batch.y - batch.clamped_y) > 0.0, 0.0, dot(d_y_row, batch.depth_row))
        d_x *= inverse_depth
        d_y *= inverse_depth
        d_depth = 0.0 - (
            d_x * batch.x + d_y * batch.y + dot(d_x_row, batch.jacobian_x) + dot(d_y_row, batch.jacobian_y)
        )
        d_depth_row = combine(d_x_row, 0.0 - batch.clamped_x, d_y_row, 0.0 - batch.clamped_y)

        matrix = load_columns(matrices, 0, LANE_COUNT, 16)
        d_mean = add(combine(matrix[0:3], d_x, matrix[4:7], d_y), scale(batch.depth_row, d_depth))
        store_columns(gradients.means, first * 3, count, _mask_vector(visible, d_mean))
        d_row0 = _mask_vector(visible, add(d_x_row, scale(batch.mean, d_x)))
        d_row1 = _mask_vector(visible, add(d_y_row, scale(batch.mean, d_y)))
        d_row2 = _mask_vector(visible, add(d_depth_row, scale(batch.mean, d_depth)))
        d_translation = _mask_vector(visible, (d_x, d_y, d_depth))
        zero = broadcast(0.0)
        d_matrix = (
            d_row0[0], d_row0[1], d_row0[2], d_translation[0],
            d_row1[0], d_row1[1], d_row1[2], d_translation[1],
            d_row2[0], d_row2[1], d_row2[2], d_translation[2],
            zero, zero, zero, zero,
        )  # fmt: skip
        if len(scene.joints):
            store_columns(scratch, 0, LANE_COUNT, d_matrix)
            _scatter_to_joints(scene, first, count, scratch, gradients.weights, d_transforms)
        else:
            store(d_transforms, 0, load(d_transforms, 0) + reduce_sums(d_matrix))


@njit_parallel
def project_backward(
    scene: SceneArrays, viewport: Viewport, records: Array, moments: Array, gradients: SceneGradients
) -> Array:
    """Fill `gradients` from `blend_backward`'s `moments`. Return the transforms' gradient as (chunks, J, 4, 4) sums."""
    chunk_count = count_chunks(len(records))
    d_transforms = np.zeros((chunk_count, len(scene.pixel_from_rest), 4, 4), np.float32)
    for chunk in prange(chunk_count):
        _project_chunk_backward(scene, viewport, np.int64(chunk), records, moments, gradients, d_transforms[chunk])
    return d_transforms
