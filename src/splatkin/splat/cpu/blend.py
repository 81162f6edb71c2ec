"""Front-to-back alpha blending, one tile at a time, and its gradients.

A tile's pixels are held in a scratch array, block by block. Each block has one SIMD vector per plane.
(u, v) is a pixel's offset from a splat's center in standard deviations; see `layout`.
"""

import numpy as np
from numba import prange

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import (
    LANE_COUNT,
    Lanes,
    absolute,
    allocate_aligned,
    broadcast,
    encode_int32,
    fetch_and_increment,
    find_bit_range,
    floor,
    get_lane_indices,
    load,
    load_columns,
    load_quads,
    maximum,
    minimum,
    prefetch,
    reduce_any,
    reduce_sums,
    select,
    sqrt,
    store,
    store_columns,
    store_quads,
)
from splatkin.splat.cpu.layout import (
    BLOCK_PX,
    BLUE,
    BOTTOM,
    CENTER_X,
    CENTER_Y,
    CHOLESKY_XX,
    CHOLESKY_XY,
    CHOLESKY_YY,
    FIRST_SLOT,
    GREEN,
    LEFT,
    OPACITY,
    RED,
    RIGHT,
    TILE_BLOCKS,
    TILE_PX,
    TOP,
    TileBins,
    count_tiles,
    get_tile_bounds,
)
from splatkin.splat.cpu.tiles import sort_by_depth
from splatkin.splat.model import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE

# Offsets of the planes in a block. In the backward pass, the color planes hold the color gradient, and the suffix sum
# is the dot product of the pixel's gradient with everything not yet blended, including the background.
_RED_PLANE, _GREEN_PLANE, _BLUE_PLANE, _TRANSMITTANCE_PLANE, _SUFFIX_SUM_PLANE = range(0, 5 * LANE_COUNT, LANE_COUNT)
_FORWARD_STRIDE = 4 * LANE_COUNT
_BACKWARD_STRIDE = 5 * LANE_COUNT
# Offsets of the three sections of `spans`, each of which has one value per row of blocks.
_SPAN_START, _SPAN_STOP, _ACTIVE_MASK = range(0, 3 * LANE_COUNT, LANE_COUNT)
_SPLAT_INDEX_MASK = 2**32 - 1
_PREFETCH_DISTANCE = 6  # Entries.
_MIN_CULLING_WIDTH = 6  # Blocks. For a narrower splat, culling blocks costs more than blending them.
_ACTIVE_MASK_INTERVAL = 2048  # Blended blocks between updates of the active masks.

# Beyond this squared distance, even an opaque splat is below MIN_ALPHA. Within it, the eighth power of a polynomial
# with the coefficients _P0 to _P5 approximates exp(-d²/2) to 2e-6.
_MAX_SQUARED_DISTANCE = 11.2
_P0, _P1, _P2, _P3, _P4, _P5 = (
    np.polynomial.Chebyshev.interpolate(lambda d2: np.exp(-d2 / 16), 5, (0, _MAX_SQUARED_DISTANCE))
    .convert(kind=np.polynomial.Polynomial)
    .coef
)


@njit_inline
def _compute_alpha(opacity: Lanes, squared_distance: Lanes, transmittance: Lanes) -> Lanes:
    """Return a splat's alpha, or zero where it is below MIN_ALPHA or `transmittance` is below MIN_TRANSMITTANCE."""
    d2 = minimum(squared_distance, _MAX_SQUARED_DISTANCE)
    root = _P0 + d2 * (_P1 + d2 * (_P2 + d2 * (_P3 + d2 * (_P4 + d2 * _P5))))
    root *= root
    root *= root
    alpha = opacity * root * root
    return select((alpha >= MIN_ALPHA) & (transmittance >= MIN_TRANSMITTANCE), minimum(alpha, MAX_ALPHA), 0.0)


@njit_inline
def _pop_tile(bins: TileBins, job_counter: Array) -> int:
    """Return the index of the next unprocessed tile, or -1 if there is none."""
    job = fetch_and_increment(job_counter)
    return bins.tile_order[job] if job < len(bins.tile_order) else -1


@njit_inline
def _get_pixel_offset(x: int, y: int, stride: int) -> int:
    """Return the scratch offset of the 16 horizontally adjacent pixels that start at (`x`, `y`) in the tile."""
    return (y // BLOCK_PX * TILE_BLOCKS + x // BLOCK_PX) * stride + y % BLOCK_PX * BLOCK_PX


@njit_inline
def _compute_footprint(records: Array, int_records: Array, splat: int, tile_x: int, tile_y: int) -> tuple[Lanes, ...]:
    """Return the half-open block bounds (x0, x1, y0, y1) of `splat` in the tile, and (u, v) in block (x0, y0)."""
    left, top = tile_x * TILE_BLOCKS, tile_y * TILE_BLOCKS
    x0 = max(int_records[splat, LEFT], left)
    x1 = min(int_records[splat, RIGHT] + 1, left + TILE_BLOCKS)
    y0 = max(int_records[splat, TOP], top)
    y1 = min(int_records[splat, BOTTOM] + 1, top + TILE_BLOCKS)
    lane_y = floor(get_lane_indices() * (1 / BLOCK_PX))
    dx = (get_lane_indices() - lane_y * BLOCK_PX + 0.5) + (np.float32(x0 * BLOCK_PX) - records[splat, CENTER_X])
    dy = (lane_y + 0.5) + (np.float32(y0 * BLOCK_PX) - records[splat, CENTER_Y])
    u = dx * records[splat, CHOLESKY_XX] + dy * records[splat, CHOLESKY_XY]
    v = dy * records[splat, CHOLESKY_YY]
    return x0 - left, x1 - left, y0 - top, y1 - top, u, v


@njit_inline
def _update_active_masks(pixels: Array, stride: int, spans: Array) -> None:
    """Store in `spans`, per row of blocks, a bit mask of the blocks with a pixel at or above MIN_TRANSMITTANCE."""
    for y in range(TILE_BLOCKS):
        mask = 0
        for x in range(TILE_BLOCKS):
            transmittance = load(pixels, (y * TILE_BLOCKS + x) * stride + _TRANSMITTANCE_PLANE)
            mask |= reduce_any(transmittance >= MIN_TRANSMITTANCE) << x
        spans[_ACTIVE_MASK + y] = mask


@njit_inline
def _update_spans(records: Array, splat: int, tile_x: int, tile_y: int, spans: Array) -> None:
    """Store in `spans`, per row of blocks, the half-open range of blocks that the ellipse of `splat` may overlap."""
    xx, xy = records[splat, CHOLESKY_XX], records[splat, CHOLESKY_XY]
    block_radius_px = (BLOCK_PX - 1) / 2
    dy = (get_lane_indices() + (tile_y * TILE_BLOCKS + 0.5)) * BLOCK_PX - records[splat, CENTER_Y]
    min_v = maximum(absolute(dy) - block_radius_px, 0.0) * records[splat, CHOLESKY_YY]
    blocks_per_u = broadcast(1 / BLOCK_PX) / xx
    radius = (sqrt(maximum(_MAX_SQUARED_DISTANCE - min_v * min_v, 0.0)) + block_radius_px * abs(xy)) * blocks_per_u
    center = ((records[splat, CENTER_X] - 0.5) / BLOCK_PX - tile_x * TILE_BLOCKS) - dy * xy * blocks_per_u
    store(spans, _SPAN_START, encode_int32(minimum(maximum(center - radius, 0.0), TILE_BLOCKS)))
    store(spans, _SPAN_STOP, encode_int32(maximum(minimum(center + radius + 1.0, TILE_BLOCKS), 0.0)))


@njit_inline
def _clip_row_span(spans: Array, y: int, x0: int, x1: int) -> tuple[int, int]:
    """Clip the block range [`x0`, `x1`) to the span and the active blocks of row `y`."""
    start = max(x0, spans[_SPAN_START + y])
    stop = min(x1, spans[_SPAN_STOP + y])
    return find_bit_range(spans[_ACTIVE_MASK + y] & -(1 << start) & ((1 << stop) - 1))


@njit_inline
def _compute_block_steps(records: Array, splat: int) -> tuple[Lanes, Lanes, Lanes]:
    """Return the change of u per block in x, and the changes of u and v per block in y."""
    step = broadcast(BLOCK_PX)
    return step * records[splat, CHOLESKY_XX], step * records[splat, CHOLESKY_XY], step * records[splat, CHOLESKY_YY]


@njit_inline
def _load_appearance(records: Array, splat: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return the opacity, red, green and blue of `splat`, each broadcast to all lanes."""
    return (
        broadcast(records[splat, OPACITY]),
        broadcast(records[splat, RED]),
        broadcast(records[splat, GREEN]),
        broadcast(records[splat, BLUE]),
    )


@njit_inline
def _load_background(background: Array, pixel: int, count: int) -> tuple[Lanes, Lanes, Lanes]:
    if len(background) == 3:
        return broadcast(background[0]), broadcast(background[1]), broadcast(background[2])
    return load_columns(background, pixel * 3, count, 3)


@njit_inline
def _blend_tile(
    records: Array, int_records: Array, entries: Array, tile_x: int, tile_y: int, spans: Array, pixels: Array
) -> None:
    """Blend the depth-sorted `entries` of one tile into `pixels`."""
    blended_count = 0
    for y in range(TILE_BLOCKS):
        spans[_ACTIVE_MASK + y] = -1
    for offset in range(0, TILE_BLOCKS * TILE_BLOCKS * _FORWARD_STRIDE, _FORWARD_STRIDE):
        for plane in (_RED_PLANE, _GREEN_PLANE, _BLUE_PLANE):
            store(pixels, offset + plane, broadcast(0.0))
        store(pixels, offset + _TRANSMITTANCE_PLANE, broadcast(1.0))
    for index in range(len(entries)):
        prefetch(records, (entries[min(index + _PREFETCH_DISTANCE, len(entries) - 1)] & _SPLAT_INDEX_MASK) * LANE_COUNT)
        splat = entries[index] & _SPLAT_INDEX_MASK
        x0, x1, y0, y1, row_start_u, v = _compute_footprint(records, int_records, splat, tile_x, tile_y)
        u_step_x, u_step_y, v_step_y = _compute_block_steps(records, splat)
        opacity, red, green, blue = _load_appearance(records, splat)
        is_wide = x1 - x0 >= _MIN_CULLING_WIDTH
        if is_wide:
            _update_spans(records, splat, tile_x, tile_y, spans)
        for y in range(y0, y1):
            start, stop = x0, x1
            u = row_start_u
            v_squared = v * v
            if is_wide:
                start, stop = _clip_row_span(spans, y, x0, x1)
                u += u_step_x * (start - x0)
                blended_count += max(stop - start, 0)
            for x in range(start, stop):
                offset = (y * TILE_BLOCKS + x) * _FORWARD_STRIDE
                transmittance = load(pixels, offset + _TRANSMITTANCE_PLANE)
                weight = _compute_alpha(opacity, u * u + v_squared, transmittance) * transmittance
                store(pixels, offset + _RED_PLANE, load(pixels, offset + _RED_PLANE) + weight * red)
                store(pixels, offset + _GREEN_PLANE, load(pixels, offset + _GREEN_PLANE) + weight * green)
                store(pixels, offset + _BLUE_PLANE, load(pixels, offset + _BLUE_PLANE) + weight * blue)
                store(pixels, offset + _TRANSMITTANCE_PLANE, transmittance - weight)
                u += u_step_x
            row_start_u += u_step_y
            v += v_step_y
        if blended_count > _ACTIVE_MASK_INTERVAL:
            _update_active_masks(pixels, _FORWARD_STRIDE, spans)
            blended_count = 0


@njit_loop_body
def _run_forward_worker(bins: TileBins, background: Array, color: Array, alpha: Array, job_counter: Array) -> None:
    """Sort, blend and write out tiles until none remain."""
    height, width = alpha.shape
    pixels = allocate_aligned(TILE_BLOCKS**2 * _FORWARD_STRIDE)
    int_records = bins.records.view(np.int32)
    spans = np.empty(3 * LANE_COUNT, np.int32)
    while True:
        tile = _pop_tile(bins, job_counter)
        if tile < 0:
            return
        tile_y, tile_x = divmod(tile, count_tiles(width))
        entries = bins.entries[bins.offsets[tile] : bins.offsets[tile + 1]]
        if len(entries):
            sort_by_depth(entries)
            _blend_tile(bins.records, int_records, entries, tile_x, tile_y, spans, pixels)
        left, top = tile_x * TILE_PX, tile_y * TILE_PX
        for y in range(min(TILE_PX, height - top)):
            for x in range(0, min(TILE_PX, width - left), LANE_COUNT):
                pixel = (top + y) * width + left + x
                count = min(LANE_COUNT, width - left - x)
                red, green, blue = _load_background(background, pixel, count)
                transmittance = broadcast(1.0)
                if len(entries):
                    offset = _get_pixel_offset(x, y, _FORWARD_STRIDE)
                    transmittance = load_quads(pixels, offset + _TRANSMITTANCE_PLANE, _FORWARD_STRIDE)
                    red = load_quads(pixels, offset + _RED_PLANE, _FORWARD_STRIDE) + transmittance * red
                    green = load_quads(pixels, offset + _GREEN_PLANE, _FORWARD_STRIDE) + transmittance * green
                    blue = load_quads(pixels, offset + _BLUE_PLANE, _FORWARD_STRIDE) + transmittance * blue
                store_columns(color, pixel * 3, count, (red, green, blue))
                store_columns(alpha, pixel, count, (1.0 - transmittance,))


@njit_parallel
def blend_forward(bins: TileBins, background: Array, color: Array, alpha: Array, thread_count: int) -> None:
    """Fill `color` and `alpha`. `background` is flat: three values, or three per pixel."""
    job_counter = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        _run_forward_worker(bins, background, color, alpha, job_counter)


@njit_inline
def _load_tile_gradients(images: tuple[Array, ...], left: int, top: int, pixels: Array) -> None:
    """Initialize `pixels` for the backward pass of the tile whose first pixel is (`left`, `top`)."""
    color, alpha, d_color, d_alpha = images
    height, width = alpha.shape
    for y in range(TILE_PX):
        for x in range(0, TILE_PX, LANE_COUNT):
            pixel = (top + y) * width + left + x
            count = min(LANE_COUNT, max(width - left - x, 0)) if top + y < height else 0
            red, green, blue = load_columns(color, pixel * 3, count, 3)
            d_red, d_green, d_blue = load_columns(d_color, pixel * 3, count, 3)
            final_transmittance = 1.0 - load_columns(alpha, pixel, count, 1)[0]
            suffix_sum = red * d_red + green * d_green + blue * d_blue
            suffix_sum -= final_transmittance * load_columns(d_alpha, pixel, count, 1)[0]
            offset = _get_pixel_offset(x, y, _BACKWARD_STRIDE)
            store_quads(pixels, offset + _RED_PLANE, _BACKWARD_STRIDE, d_red)
            store_quads(pixels, offset + _GREEN_PLANE, _BACKWARD_STRIDE, d_green)
            store_quads(pixels, offset + _BLUE_PLANE, _BACKWARD_STRIDE, d_blue)
            store_quads(pixels, offset + _TRANSMITTANCE_PLANE, _BACKWARD_STRIDE, broadcast(1.0))
            store_quads(pixels, offset + _SUFFIX_SUM_PLANE, _BACKWARD_STRIDE, suffix_sum)


@njit_inline
def _blend_tile_backward(
    records: Array,
    int_records: Array,
    entries: Array,
    tile_x: int,
    tile_y: int,
    spans: Array,
    pixels: Array,
    moments: Array,
) -> None:
    """Traverse the tile's `entries` front to back again, and fill each one's slot in `moments`.

    A slot holds the moments (1, u, v, uu, uv, vv) of the gradient of log alpha, then the splat's color gradient.
    """
    blended_count = 0
    for y in range(TILE_BLOCKS):
        spans[_ACTIVE_MASK + y] = -1
    for index in range(len(entries)):
        prefetch(records, (entries[min(index + _PREFETCH_DISTANCE, len(entries) - 1)] & _SPLAT_INDEX_MASK) * LANE_COUNT)
        splat = entries[index] & _SPLAT_INDEX_MASK
        x0, x1, y0, y1, row_start_u, v = _compute_footprint(records, int_records, splat, tile_x, tile_y)
        u_step_x, u_step_y, v_step_y = _compute_block_steps(records, splat)
        opacity, red, green, blue = _load_appearance(records, splat)
        is_wide = x1 - x0 >= _MIN_CULLING_WIDTH
        if is_wide:
            _update_spans(records, splat, tile_x, tile_y, spans)
        m0 = m_u = m_v = m_uu = m_uv = m_vv = d_splat_red = d_splat_green = d_splat_blue = broadcast(0.0)
        for y in range(y0, y1):
            start, stop = x0, x1
            u = row_start_u
            v_squared = v * v
            if is_wide:
                start, stop = _clip_row_span(spans, y, x0, x1)
                u += u_step_x * (start - x0)
                blended_count += max(stop - start, 0)
            row_m0 = row_m_u = broadcast(0.0)
            for x in range(start, stop):
                offset = (y * TILE_BLOCKS + x) * _BACKWARD_STRIDE
                transmittance = load(pixels, offset + _TRANSMITTANCE_PLANE)
                alpha = _compute_alpha(opacity, u * u + v_squared, transmittance)
                weight = alpha * transmittance
                d_red = load(pixels, offset + _RED_PLANE)
                d_green = load(pixels, offset + _GREEN_PLANE)
                d_blue = load(pixels, offset + _BLUE_PLANE)
                contribution = weight * (d_red * red + d_green * green + d_blue * blue)
                suffix_sum = load(pixels, offset + _SUFFIX_SUM_PLANE) - contribution
                store(pixels, offset + _SUFFIX_SUM_PLANE, suffix_sum)
                store(pixels, offset + _TRANSMITTANCE_PLANE, transmittance - weight)
                d_log_alpha = select(alpha < MAX_ALPHA, contribution - suffix_sum * (alpha / (1.0 - alpha)), 0.0)
                d_splat_red += weight * d_red
                d_splat_green += weight * d_green
                d_splat_blue += weight * d_blue
                weighted_u = d_log_alpha * u
                row_m0 += d_log_alpha
                row_m_u += weighted_u
                m_uu += weighted_u * u
                u += u_step_x
            m0 += row_m0
            m_u += row_m_u
            m_v += row_m0 * v
            m_uv += row_m_u * v
            m_vv += row_m0 * v_squared
            row_start_u += u_step_y
            v += v_step_y
        if blended_count > _ACTIVE_MASK_INTERVAL:
            _update_active_masks(pixels, _BACKWARD_STRIDE, spans)
            blended_count = 0
        left, right, top, _ = get_tile_bounds(int_records, splat)
        slot = int_records[splat, FIRST_SLOT] + (tile_y - top) * (right - left) + tile_x - left
        sums = reduce_sums((m0, m_u, m_v, m_uu, m_uv, m_vv, d_splat_red, d_splat_green, d_splat_blue))
        store(moments, slot * LANE_COUNT, sums)


@njit_loop_body
def _run_backward_worker(bins: TileBins, images: tuple[Array, ...], moments: Array, job_counter: Array) -> None:
    """Backpropagate through tiles until none remain."""
    pixels = allocate_aligned(TILE_BLOCKS**2 * _BACKWARD_STRIDE)
    int_records = bins.records.view(np.int32)
    spans = np.empty(3 * LANE_COUNT, np.int32)
    while True:
        tile = _pop_tile(bins, job_counter)
        if tile < 0:
            return
        tile_y, tile_x = divmod(tile, count_tiles(images[0].shape[1]))
        entries = bins.entries[bins.offsets[tile] : bins.offsets[tile + 1]]
        if len(entries):
            _load_tile_gradients(images, tile_x * TILE_PX, tile_y * TILE_PX, pixels)
            _blend_tile_backward(bins.records, int_records, entries, tile_x, tile_y, spans, pixels, moments)


@njit_parallel
def blend_backward(bins: TileBins, images: tuple[Array, ...], moments: Array, thread_count: int) -> None:
    """Fill one slot of `moments` per (splat, tile) pair. `images` are color, alpha and their gradients."""
    job_counter = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        _run_backward_worker(bins, images, moments, job_counter)
