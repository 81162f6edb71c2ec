"""Binning of projected splats into tiles, and the per-tile depth sort."""

import numpy as np
from numba import prange

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_loop_body, njit_parallel
from splatkin.splat.cpu.layout import (
    DEPTH,
    FIRST_SLOT,
    SLOT_COUNT,
    TileBins,
    count_tiles,
    get_chunk_range,
    get_tile_bounds,
)

_RADIX_BITS = 8
_MAX_ENTRY_COUNT = 2**31 - 1  # Slot indices are stored as int32.


def bin_splats(records: Array, splat_counts: Array, width: int) -> TileBins:
    """List the splats that overlap each tile. `splat_counts` is the (chunks, tiles) result of `project_forward`."""
    tile_totals = splat_counts.sum(0)
    chunk_totals = splat_counts.sum(1)
    offsets = np.concatenate([[0], tile_totals.cumsum()])
    entry_count = offsets[-1]
    if entry_count > _MAX_ENTRY_COUNT:
        raise ValueError(f"the number of (splat, tile) pairs must be at most {_MAX_ENTRY_COUNT:,}, got {entry_count:,}")
    entries = np.empty(entry_count, np.int64)
    cursors = splat_counts.cumsum(0) - splat_counts + offsets[:-1]
    first_slots = chunk_totals.cumsum() - chunk_totals
    _fill_entries(records.view(np.int32), cursors, first_slots, width, entries)
    return TileBins(records, offsets, entries, np.argsort(-tile_totals))


@njit_loop_body
def _fill_chunk_entries(int_records: Array, chunk: int, cursors: Array, slot: int, width: int, entries: Array) -> None:
    """Append the splats of `chunk` to `entries` at the per-tile `cursors`, and assign their slots from `slot` on."""
    start, stop = get_chunk_range(chunk, len(int_records))
    for splat in range(start, stop):
        left, right, top, bottom = get_tile_bounds(int_records, splat)
        slot_count = (right - left) * (bottom - top)
        int_records[splat, FIRST_SLOT] = slot
        int_records[splat, SLOT_COUNT] = slot_count
        slot += slot_count
        entry = np.int64(int_records[splat, DEPTH]) << 32 | splat
        for tile_y in range(top, bottom):
            row_start = tile_y * count_tiles(width)
            for tile in range(row_start + left, row_start + right):
                entries[cursors[tile]] = entry
                cursors[tile] += 1


@njit_parallel
def _fill_entries(int_records: Array, cursors: Array, first_slots: Array, width: int, entries: Array) -> None:
    for chunk in prange(len(cursors)):
        _fill_chunk_entries(int_records, np.int64(chunk), cursors[chunk], first_slots[chunk], width, entries)


@njit_loop_body
def sort_by_depth(entries: Array) -> None:
    """Sort the non-empty `entries` in place, with a stable radix sort on the depth bits.

    Positive floats have the same order as their bit patterns, and the depths in one tile differ in few bits.
    """
    min_key = max_key = entries[0] >> 32
    for entry in entries:
        min_key = min(min_key, entry >> 32)
        max_key = max(max_key, entry >> 32)
    source = entries
    destination = np.empty_like(entries)
    cursors = np.empty(1 << _RADIX_BITS, np.uint32)
    digit_mask = len(cursors) - 1
    shift = 0
    while (max_key - min_key) >> shift:
        cursors[:] = 0
        for entry in source:
            cursors[(((entry >> 32) - min_key) >> shift) & digit_mask] += 1
        prefix_sum = 0
        for digit in range(len(cursors)):
            digit_count = cursors[digit]
            cursors[digit] = prefix_sum
            prefix_sum += digit_count
        for entry in source:
            digit = (((entry >> 32) - min_key) >> shift) & digit_mask
            destination[cursors[digit]] = entry
            cursors[digit] += 1
        source, destination = destination, source
        shift += _RADIX_BITS
    if shift // _RADIX_BITS % 2:  # After an odd number of passes, the result is in the temporary buffer.
        for index in range(len(source)):
            entries[index] = source[index]
