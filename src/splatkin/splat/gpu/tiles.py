"""Binning of splats into tiles with bit masks, instead of a list of (splat, tile) pairs.

A splat's footprint is a box, so it overlaps a tile if it overlaps both that tile's column and its row. Each line (a
column or a row of tiles) has a mask with one bit per splat, in depth order. A tile's splats are the bits set in both of
its masks, and are already sorted. So the host never synchronizes to read a pair count, and only the splats are sorted.
"""

import triton
import triton.language as tl

TILE_PX = tl.constexpr(8)  # An avatar's splats are about this wide, and one warp can process such a tile.
WORDS_PER_PROGRAM = tl.constexpr(8)  # In `build_masks`. A word is 32 bits.
LINES_PER_PROGRAM = tl.constexpr(32)
WORDS_PER_SCAN = tl.constexpr(128)
NO_SPLAT = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["splat_count", "column_count", "line_count"])
def build_masks(bounds, depth_order, masks, splat_count, column_count, line_count):
    """Fill `masks`, columns first and then rows. `bounds` are inclusive (left, right, top, bottom) tile indices."""
    word_count = tl.cdiv(splat_count, 32)
    bit = tl.arange(0, 32)
    word = tl.program_id(0) * WORDS_PER_PROGRAM + tl.arange(0, WORDS_PER_PROGRAM)
    rank = word[:, None] * 32 + bit[None, :]
    in_range = rank < splat_count
    box = bounds + 4 * tl.load(depth_order + rank, in_range, 0)
    left = tl.load(box, in_range, 0)
    right = tl.load(box + 1, in_range, -1)
    top = column_count + tl.load(box + 2, in_range, 0)
    bottom = column_count + tl.load(box + 3, in_range, -1)
    for index in range(LINES_PER_PROGRAM):
        line = tl.program_id(1) * LINES_PER_PROGRAM + index
        if line < line_count:
            overlaps = ((left <= line) & (line <= right)) | ((top <= line) & (line <= bottom))
            bits = tl.sum(overlaps.to(tl.int32) << bit[None, :], 1)
            tl.store(masks + line.to(tl.int64) * word_count + word, bits, word < word_count)


@triton.jit
def load_tile_mask(masks, word_count, first_word):
    """Return WORDS_PER_SCAN words, from `first_word` on, of the mask of this program's tile."""
    word = first_word + tl.arange(0, WORDS_PER_SCAN)
    column_line = tl.program_id(0).to(tl.int64)
    row_line = (tl.num_programs(0) + tl.program_id(1)).to(tl.int64)
    column_bits = tl.load(masks + column_line * word_count + word, word < word_count, 0)
    row_bits = tl.load(masks + row_line * word_count + word, word < word_count, 0)
    return column_bits & row_bits


@triton.jit
def pop_nearest(bits, first_word):
    """Return the depth rank of the nearest splat in `bits` (NO_SPLAT if it is empty), and `bits` without that splat."""
    # Converted to a float, a power of two has its bit index in the exponent.
    bit_index = (((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
    ranks = tl.where(bits != 0, (first_word + tl.arange(0, WORDS_PER_SCAN)) * 32 + bit_index, NO_SPLAT)
    rank = tl.min(ranks)
    return rank, tl.where(ranks == rank, bits & (bits - 1), bits)
