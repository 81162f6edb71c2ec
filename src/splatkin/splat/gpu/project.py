"""Fused skinning and projection, and their gradients. See `cpu.project` for the formulas and the notation."""

import triton
import triton.language as tl

from splatkin.splat.gpu.tiles import TILE_PX
from splatkin.splat.gpu.vectors import (
    add,
    combine,
    cross,
    dot,
    load_vector,
    mask_vector,
    multiply,
    rotate,
    scale,
    store_vector,
)
from splatkin.splat.model import BLUR_PX2, GUARD_BAND, JOINTS_PER_SPLAT, MIN_ALPHA, NEAR_PLANE_M

BLOCK_SIZE = tl.constexpr(128)  # Splats per program.
RECORD_SIZE = tl.constexpr(9)
"""A projected splat's record is (x, y, opacity), the Cholesky factor (xx, xy, yy), and its color. Its row of `moments`
is the moments (1, u, v) and (uu, uv, vv) of the gradient of log alpha, and its color gradient."""

_BLUR_PX2 = tl.constexpr(BLUR_PX2)
_NEAR_PLANE_M = tl.constexpr(NEAR_PLANE_M)
_GUARD_BAND = tl.constexpr(GUARD_BAND)
_MIN_ALPHA = tl.constexpr(MIN_ALPHA)
_JOINTS_PER_SPLAT = tl.constexpr(JOINTS_PER_SPLAT)
_JOINT_BLOCK_SIZE = tl.constexpr(16)
_MAX_FLOAT = tl.constexpr(3e38)  # Slightly below the float32 maximum.
_SIZE_PARAMETERS = ["splat_count", "joint_count", "width", "height"]


@triton.jit
def _load_influence(joints, weights, splat, in_range, joint_count, influence):
    """Return a joint index and its weight. An invalid joint gets weight 0: checking on the host would synchronize."""
    joint = tl.load(joints + splat * _JOINTS_PER_SPLAT + influence, in_range, 0)
    valid = in_range & (joint >= 0) & (joint < joint_count)
    return tl.where(valid, joint, 0), tl.load(weights + splat * _JOINTS_PER_SPLAT + influence, valid, 0.0)


@triton.jit
def _load_transform(transforms, joint):
    """Return the three rows of the linear part of `transforms[joint]`, and its translation."""
    matrix = transforms + joint * 16
    translation = tl.load(matrix + 3), tl.load(matrix + 7), tl.load(matrix + 11)
    valid = joint >= 0
    return load_vector(matrix, valid), load_vector(matrix + 4, valid), load_vector(matrix + 8, valid), translation


@triton.jit
def _blend_transforms(joints, weights, transforms, splat, in_range, joint_count, SKINNED: tl.constexpr):
    if SKINNED:
        zero = tl.zeros([BLOCK_SIZE], tl.float32)
        x_row = zero, zero, zero
        y_row = zero, zero, zero
        depth_row = zero, zero, zero
        translation = zero, zero, zero
        for influence in tl.static_range(_JOINTS_PER_SPLAT):
            joint, weight = _load_influence(joints, weights, splat, in_range, joint_count, influence)
            row0, row1, row2, joint_translation = _load_transform(transforms, joint)
            x_row = add(x_row, scale(row0, weight))
            y_row = add(y_row, scale(row1, weight))
            depth_row = add(depth_row, scale(row2, weight))
            translation = add(translation, scale(joint_translation, weight))
    else:
        x_row, y_row, depth_row, translation = _load_transform(transforms, tl.zeros([BLOCK_SIZE], tl.int32))
    return x_row, y_row, depth_row, translation


@triton.jit
def _project_axis(row, translation, mean, depth_row, depth, size):
    """For one image axis, return the center, the center clamped to the guard band, and the Jacobian's row there."""
    center = (dot(row, mean) + translation) / depth
    clamped_center = tl.minimum(tl.maximum(center, -_GUARD_BAND * size), (1 + _GUARD_BAND) * size)
    return center, clamped_center, combine(row, 1 / depth, depth_row, -clamped_center / depth)


@triton.jit
def _load_unit_quat(quats, splat, in_range):
    """Return the normalized quaternion's w and xyz, and the inverse of its original norm."""
    quat_w = tl.load(quats + splat * 4, in_range, 1.0)
    quat_xyz = load_vector(quats + splat * 4 + 1, in_range)
    inverse_norm = 1 / tl.sqrt(quat_w * quat_w + dot(quat_xyz, quat_xyz) + 1e-24)
    return quat_w * inverse_norm, scale(quat_xyz, inverse_norm), inverse_norm


@triton.jit
def _compute_ellipse(factor_x, factor_y):
    """Return the two variances, the inverse covariance's Cholesky factor, and the antialiasing compensation."""
    variance_x = dot(factor_x, factor_x) + _BLUR_PX2
    variance_y = dot(factor_y, factor_y) + _BLUR_PX2
    normal = cross(factor_x, factor_y)
    unblurred_determinant = dot(normal, normal)
    inverse_area = 1 / tl.sqrt(unblurred_determinant + _BLUR_PX2 * (variance_x + variance_y - _BLUR_PX2))
    yy = 1 / tl.sqrt(variance_y)
    cholesky = variance_y * yy * inverse_area, -dot(factor_x, factor_y) * yy * inverse_area, yy
    return variance_x, variance_y, cholesky, tl.sqrt(unblurred_determinant) * inverse_area


@triton.jit
def _project_block(
    joints, means, quats, scales, weights, transforms, splat_count, joint_count, width, height, SKINNED: tl.constexpr
):
    """Return this program's splat indices and mask, inputs, projection, and Jacobian rows in the local frame."""
    splat = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    in_range = splat < splat_count
    x_row, y_row, depth_row, translation = _blend_transforms(
        joints, weights, transforms, splat, in_range, joint_count, SKINNED
    )
    mean = load_vector(means + splat * 3, in_range)
    sigma = load_vector(scales + splat * 3, in_range)
    depth = dot(depth_row, mean) + translation[2]
    x_projection = _project_axis(x_row, translation[0], mean, depth_row, depth, width)
    y_projection = _project_axis(y_row, translation[1], mean, depth_row, depth, height)
    quat_w, quat_xyz, inverse_quat_norm = _load_unit_quat(quats, splat, in_range)
    inputs = mean, sigma, (quat_w, quat_xyz, inverse_quat_norm), (x_row, y_row, depth_row)
    local_x = rotate(-quat_w, quat_xyz, x_projection[2])
    local_y = rotate(-quat_w, quat_xyz, y_projection[2])
    return splat, in_range, inputs, (x_projection, y_projection, depth), local_x, local_y


@triton.jit
def _compute_pixel_range(center, radius, size):
    return tl.maximum(tl.floor(center - radius + 0.5), 0.0), tl.minimum(tl.floor(center + radius - 0.5), size - 1.0)


@triton.jit
def _to_tile_index(pixel, visible, culled_value):
    return tl.where(visible, pixel / TILE_PX, culled_value).to(tl.int32)


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def project_forward(
    joints, means, quats, scales, opacities, colors, weights, transforms, records, depths, bounds,
    splat_count, joint_count, width, height, SKINNED: tl.constexpr, ANTIALIAS: tl.constexpr,
):  # fmt: skip
    """Fill `records`, `depths` and the tile `bounds`. A culled splat gets the maximum depth and empty bounds."""
    splat, in_range, inputs, projection, local_x, local_y = _project_block(
        joints, means, quats, scales, weights, transforms, splat_count, joint_count, width, height, SKINNED
    )
    x_projection, y_projection, depth = projection
    x, y = x_projection[0], y_projection[0]
    sigma = inputs[1]
    variance_x, variance_y, cholesky, compensation = _compute_ellipse(
        multiply(local_x, sigma), multiply(local_y, sigma)
    )
    opacity = tl.load(opacities + splat, in_range, 0.0)
    opacity = tl.where(opacity > 1, 1.0, opacity)
    if ANTIALIAS:
        opacity *= compensation

    squared_radius = 2 * tl.log(opacity / _MIN_ALPHA) + 1e-3
    left, right = _compute_pixel_range(x, tl.sqrt(squared_radius * variance_x), width)
    top, bottom = _compute_pixel_range(y, tl.sqrt(squared_radius * variance_y), height)
    finite = (tl.abs(x) + tl.abs(y) + tl.abs(cholesky[1]) < _MAX_FLOAT) & (cholesky[0] > 0)
    visible = finite & (depth > _NEAR_PLANE_M) & (opacity >= _MIN_ALPHA) & (left <= right) & (top <= bottom)

    record = records + splat * RECORD_SIZE
    store_vector(record, (x, y, opacity), in_range)
    store_vector(record + 3, cholesky, in_range)
    store_vector(record + 6, load_vector(colors + splat * 3, in_range), in_range)
    tl.store(depths + splat, tl.where(visible, depth, _MAX_FLOAT), in_range)
    box = bounds + splat * 4
    tile_left = _to_tile_index(left, visible, 0)
    tile_right = _to_tile_index(right, visible, -1)
    tile_top = _to_tile_index(top, visible, 0)
    store_vector(box, (tile_left, tile_right, tile_top), in_range)
    tl.store(box + 3, _to_tile_index(bottom, visible, -1), in_range)


@triton.jit
def _compute_factor_gradients(factor_x, factor_y, cholesky, m0, second_moments, ANTIALIAS: tl.constexpr):
    xx, xy, yy = cholesky
    m_uu, m_uv, m_vv = second_moments
    if ANTIALIAS:
        m_uu -= m0
        m_vv -= m0
    u = combine(factor_x, xx, factor_y, xy)
    v = scale(factor_y, yy)
    d_u = combine(u, m_uu, v, m_uv)
    d_v = combine(u, m_uv, v, m_vv)
    d_factor_x = scale(d_u, xx)
    d_factor_y = combine(d_u, xy, d_v, yy)
    if ANTIALIAS:
        normal = cross(factor_x, factor_y)
        d_normal = scale(normal, m0 / dot(normal, normal))
        d_factor_x = add(d_factor_x, cross(factor_y, d_normal))
        d_factor_y = add(d_factor_y, cross(d_normal, factor_x))
    return d_factor_x, d_factor_y


@triton.jit
def _pack_matrices(rows, translation):
    """Return the (BLOCK_SIZE, 16) flattened 4x4 matrices with the given linear `rows` and `translation`."""
    element = tl.arange(0, 16)[None, :]
    matrices = tl.zeros([BLOCK_SIZE, 16], tl.float32)
    for row in tl.static_range(3):
        matrices = tl.where(element == 4 * row + 3, translation[row][:, None], matrices)
        for column in tl.static_range(3):
            matrices = tl.where(element == 4 * row + column, rows[row][column][:, None], matrices)
    return matrices


@triton.jit
def _scatter_to_joints(
    joints, weights, transforms, d_weights, d_transforms, splat, in_range, joint_count, d_rows, d_translation
):
    """Backpropagate through the skinning into `d_weights` and `d_transforms`.

    It multiplies by the block's dense weight matrix, because per-splat atomics would contend for a few dozen joints.
    """
    first_joint = joint_count
    last_joint = joint_count * 0
    for influence in tl.static_range(_JOINTS_PER_SPLAT):
        joint, weight = _load_influence(joints, weights, splat, in_range, joint_count, influence)
        row0, row1, row2, translation = _load_transform(transforms, joint)
        d_weight = dot(row0, d_rows[0]) + dot(row1, d_rows[1]) + dot(row2, d_rows[2]) + dot(translation, d_translation)
        tl.store(d_weights + splat * _JOINTS_PER_SPLAT + influence, d_weight, in_range)
        first_joint = tl.minimum(first_joint, tl.min(tl.where(weight != 0, joint, joint_count)))
        last_joint = tl.maximum(last_joint, tl.max(tl.where(weight != 0, joint, 0)))
    d_matrices = _pack_matrices(d_rows, d_translation)
    while first_joint <= last_joint:
        joint_block = first_joint + tl.arange(0, _JOINT_BLOCK_SIZE)[:, None]
        dense_weights = tl.zeros([_JOINT_BLOCK_SIZE, BLOCK_SIZE], tl.float32)
        for influence in tl.static_range(_JOINTS_PER_SPLAT):
            joint, weight = _load_influence(joints, weights, splat, in_range, joint_count, influence)
            dense_weights += tl.where(joint_block == joint[None, :], weight[None, :], 0.0)
        sums = tl.dot(dense_weights, d_matrices, input_precision="ieee")
        pointers = d_transforms + joint_block * 16 + tl.arange(0, 16)[None, :]
        tl.atomic_add(pointers, sums, (joint_block < joint_count) & (sums != 0), sem="relaxed")
        first_joint += _JOINT_BLOCK_SIZE


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def project_backward(
    joints, means, quats, scales, opacities, colors, weights, transforms, moments,
    d_means, d_quats, d_scales, d_opacities, d_colors, d_weights, d_transforms,
    splat_count, joint_count, width, height, SKINNED: tl.constexpr, ANTIALIAS: tl.constexpr,
):  # fmt: skip
    """Compute the `d_*` gradients from the `moments` of `blend_backward`. `d_transforms` must start as zeros."""
    splat, in_range, inputs, projection, local_x, local_y = _project_block(
        joints, means, quats, scales, weights, transforms, splat_count, joint_count, width, height, SKINNED
    )
    mean, sigma, rotation, linear = inputs
    quat_w, quat_xyz, inverse_quat_norm = rotation
    x_row, y_row, depth_row = linear
    x, clamped_x, jacobian_x = projection[0]
    y, clamped_y, jacobian_y = projection[1]
    depth = projection[2]
    factor_x = multiply(local_x, sigma)
    factor_y = multiply(local_y, sigma)
    cholesky = _compute_ellipse(factor_x, factor_y)[2]
    xx, xy, yy = cholesky

    splat_moments = moments + splat * RECORD_SIZE
    m0, m_u, m_v = load_vector(splat_moments, in_range)
    second_moments = load_vector(splat_moments + 3, in_range)
    visible = tl.abs(m0) + tl.abs(m_u) + tl.abs(m_v) + tl.abs(second_moments[0]) + tl.abs(second_moments[2]) > 0
    store_vector(d_colors + splat * 3, load_vector(splat_moments + 6, in_range), in_range)
    opacity = tl.load(opacities + splat, in_range, 1.0)
    tl.store(d_opacities + splat, tl.where(visible & (opacity <= 1), m0 / opacity, 0.0), in_range)
    d_factor_x, d_factor_y = _compute_factor_gradients(factor_x, factor_y, cholesky, m0, second_moments, ANTIALIAS)
    d_sigma = add(multiply(d_factor_x, local_x), multiply(d_factor_y, local_y))
    store_vector(d_scales + splat * 3, mask_vector(visible, d_sigma), in_range)

    d_local_x = multiply(d_factor_x, sigma)
    d_local_y = multiply(d_factor_y, sigma)
    d_rotation = scale(add(cross(d_local_x, local_x), cross(d_local_y, local_y)), 2 * inverse_quat_norm)
    tl.store(d_quats + splat * 4, tl.where(visible, -dot(quat_xyz, d_rotation), 0.0), in_range)
    d_xyz = add(scale(d_rotation, quat_w), cross(quat_xyz, d_rotation))
    store_vector(d_quats + splat * 4 + 1, mask_vector(visible, d_xyz), in_range)

    d_x_row = scale(rotate(quat_w, quat_xyz, d_local_x), 1 / depth)
    d_y_row = scale(rotate(quat_w, quat_xyz, d_local_y), 1 / depth)
    d_x = (m_u * xx - tl.where(x == clamped_x, dot(d_x_row, depth_row), 0.0)) / depth
    d_y = (m_u * xy + m_v * yy - tl.where(y == clamped_y, dot(d_y_row, depth_row), 0.0)) / depth
    d_depth = -(d_x * x + d_y * y + dot(d_x_row, jacobian_x) + dot(d_y_row, jacobian_y))
    d_mean = add(combine(x_row, d_x, y_row, d_y), scale(depth_row, d_depth))
    store_vector(d_means + splat * 3, mask_vector(visible, d_mean), in_range)

    d_rows = (
        mask_vector(visible, add(d_x_row, scale(mean, d_x))),
        mask_vector(visible, add(d_y_row, scale(mean, d_y))),
        mask_vector(visible, add(combine(d_x_row, -clamped_x, d_y_row, -clamped_y), scale(mean, d_depth))),
    )
    d_translation = mask_vector(visible, (d_x, d_y, d_depth))
    if SKINNED:
        _scatter_to_joints(
            joints, weights, transforms, d_weights, d_transforms, splat, in_range, joint_count, d_rows, d_translation
        )
    else:
        tl.atomic_add(d_transforms + tl.arange(0, 16), tl.sum(_pack_matrices(d_rows, d_translation), 0), sem="relaxed")
