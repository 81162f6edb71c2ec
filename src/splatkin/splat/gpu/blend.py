"""Front-to-back alpha blending and its gradients. One warp processes one tile, so there are no barriers.

Splats are loaded in batches before any of them is blended, so that their memory latencies overlap.
"""

import triton
import triton.language as tl

from splatkin.splat.gpu.project import RECORD_SIZE
from splatkin.splat.gpu.tiles import NO_SPLAT, TILE_PX, WORDS_PER_SCAN, load_tile_mask, pop_nearest
from splatkin.splat.gpu.vectors import add, dot, load_vector, scale, store_vector
from splatkin.splat.model import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE

_BATCH_SIZE = tl.constexpr(4)
_MIN_ALPHA = tl.constexpr(MIN_ALPHA)
_MAX_ALPHA = tl.constexpr(MAX_ALPHA)
_MIN_TRANSMITTANCE = tl.constexpr(MIN_TRANSMITTANCE)
_SIZE_PARAMETERS = ["word_count", "width", "height"]


@triton.jit
def _get_tile_pixels(width, height):
    """Return the centers (x, y) of this program's pixels, their flat indices, and whether they are in the image."""
    lane = tl.arange(0, TILE_PX * TILE_PX)
    x = tl.program_id(0) * TILE_PX + lane % TILE_PX
    y = tl.program_id(1) * TILE_PX + lane // TILE_PX
    return x + 0.5, y + 0.5, y * width + x, (x < width) & (y < height)


@triton.jit
def _load_batch(records, depth_order, bits, first_word):
    """Pop _BATCH_SIZE splats from `bits`. Return their indices, their records and the remaining bits.

    If `bits` has too few splats, the batch is padded with transparent ones.
    """
    indices = ()
    batch = ()
    for _ in tl.static_range(_BATCH_SIZE):
        rank, bits = pop_nearest(bits, first_word)
        valid = rank != NO_SPLAT
        index = tl.load(depth_order + rank, valid, 0)
        record = records + index * RECORD_SIZE
        indices += (index,)
        batch += ((load_vector(record, valid), load_vector(record + 3, valid), load_vector(record + 6, valid)),)
    return indices, batch, bits


@triton.jit
def _evaluate_splat(record, x, y, transmittance):
    """Return the offset (u, v) of each pixel from the splat's center in standard deviations, and the splat's alpha."""
    center_x, center_y, opacity = record[0]
    xx, xy, yy = record[1]
    u = xx * (x - center_x) + xy * (y - center_y)
    v = yy * (y - center_y)
    alpha = tl.minimum(opacity * tl.exp(-0.5 * (u * u + v * v)), _MAX_ALPHA)
    return u, v, tl.where((alpha >= _MIN_ALPHA) & (transmittance >= _MIN_TRANSMITTANCE), alpha, 0.0)


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def blend_forward(
    records, depth_order, masks, background, color, alpha, word_count, width, height, BACKGROUND_IMAGE: tl.constexpr
):
    """Fill `color` and `alpha`. `background` is three values, or three per pixel if BACKGROUND_IMAGE."""
    x, y, pixel, in_image = _get_tile_pixels(width, height)
    transmittance = tl.where(in_image, 1.0, 0.0)
    blended = 0 * transmittance, 0 * transmittance, 0 * transmittance
    first_word = word_count * 0
    while (first_word < word_count) & (tl.max(transmittance) >= _MIN_TRANSMITTANCE):
        bits = load_tile_mask(masks, word_count, first_word)
        while tl.max((bits != 0).to(tl.int32)) > 0:
            _indices, batch, bits = _load_batch(records, depth_order, bits, first_word)
            for index in tl.static_range(_BATCH_SIZE):
                weight = _evaluate_splat(batch[index], x, y, transmittance)[2] * transmittance
                blended = add(blended, scale(batch[index][2], weight))
                transmittance -= weight
        first_word += WORDS_PER_SCAN
    background_color = load_vector(background + pixel * (3 if BACKGROUND_IMAGE else 0), in_image)
    store_vector(color + pixel * 3, add(blended, scale(background_color, transmittance)), in_image)
    tl.store(alpha + pixel, 1 - transmittance, in_image)


@triton.jit
def _accumulate_moments(pointer, values):
    """Add the sum of `values[k]` over the tile's pixels to `pointer[k]`, for all k in one atomic operation."""
    lane = tl.arange(0, 32)
    sums = tl.zeros([32], tl.float32)
    for index in tl.static_range(RECORD_SIZE):
        sums = tl.where(lane == index, tl.sum(values[index]), sums)
    tl.atomic_add(pointer + lane, sums, sums != 0, sem="relaxed")


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)
def blend_backward(records, depth_order, masks, color, alpha, d_color, d_alpha, moments, word_count, width, height):
    """Traverse the splats front to back again, and accumulate their `moments`.

    `suffix_sum` is the dot product of a pixel's gradient with everything not yet blended, including the background.
    """
    x, y, pixel, in_image = _get_tile_pixels(width, height)
    transmittance = tl.where(in_image, 1.0, 0.0)
    d_pixel = load_vector(d_color + pixel * 3, in_image)
    suffix_sum = dot(load_vector(color + pixel * 3, in_image), d_pixel)
    suffix_sum -= (1 - tl.load(alpha + pixel, in_image, 0.0)) * tl.load(d_alpha + pixel, in_image, 0.0)
    first_word = word_count * 0
    while (first_word < word_count) & (tl.max(transmittance) >= _MIN_TRANSMITTANCE):
        bits = load_tile_mask(masks, word_count, first_word)
        while tl.max((bits != 0).to(tl.int32)) > 0:
            indices, batch, bits = _load_batch(records, depth_order, bits, first_word)
            for index in tl.static_range(_BATCH_SIZE):
                u, v, splat_alpha = _evaluate_splat(batch[index], x, y, transmittance)
                weight = splat_alpha * transmittance
                contribution = weight * dot(batch[index][2], d_pixel)
                suffix_sum -= contribution
                transmittance -= weight
                unclamped = (splat_alpha > 0) & (splat_alpha < _MAX_ALPHA)
                m0 = tl.where(unclamped, contribution - suffix_sum * splat_alpha / (1 - splat_alpha), 0.0)
                m_u = m0 * u
                m_v = m0 * v
                d_red, d_green, d_blue = scale(d_pixel, weight)
                values = m0, m_u, m_v, m_u * u, m_u * v, m_v * v, d_red, d_green, d_blue
                _accumulate_moments(moments + indices[index] * RECORD_SIZE, values)
        first_word += WORDS_PER_SCAN
