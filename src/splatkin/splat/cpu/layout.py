"""The memory layouts that the CPU kernels share."""

from typing import NamedTuple

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline
from splatkin.compute.simd import LANE_COUNT

# One SIMD vector holds a block of 4x4 pixels, and one job is a tile of 16x16 blocks.
BLOCK_PX = 4
TILE_SHIFT = 4
TILE_BLOCKS = 1 << TILE_SHIFT
TILE_PX = TILE_BLOCKS * BLOCK_PX

# A projected splat is a record of 16 fields, one cache line. Its inverse covariance is stored as a Cholesky factor,
# which maps a pixel offset (dx, dy) to (u, v) = (xx * dx + xy * dy, yy * dy) in standard deviations. Unlike the conic
# of 3DGS, this form cannot cancel to a negative squared distance for very elongated splats.
CENTER_X, CENTER_Y, CHOLESKY_XX, CHOLESKY_XY, CHOLESKY_YY, OPACITY, RED, GREEN, BLUE = range(9)
# The other fields are read through an int32 view, `int_records`: the depth's bit pattern, the inclusive bounding box in
# blocks (empty if LEFT > RIGHT), and the splat's slots. A slot is a row of the moments buffer, one per overlapped tile.
DEPTH, LEFT, RIGHT, TOP, BOTTOM, SLOT_COUNT, FIRST_SLOT = range(9, 16)


class SceneArrays(NamedTuple):
    joints: Array  # (N, 4) int32, or (0, 4) if a single transform applies to every splat
    means: Array
    quats_wxyz: Array
    scales: Array
    opacities: Array
    colors: Array  # (N, 3)
    weights: Array  # The same shape as `joints`.
    pixel_from_rest: Array  # (J, 4, 4); each matrix's last row is unused


class SceneGradients(NamedTuple):
    means: Array
    quats_wxyz: Array
    scales: Array
    opacities: Array
    colors: Array
    weights: Array


class Viewport(NamedTuple):
    width: int
    height: int
    antialias: bool


class TileBins(NamedTuple):
    records: Array  # (N, 16) projected splats
    offsets: Array  # (tiles + 1,): the index of each tile's first entry
    entries: Array  # int64 (depth bits << 32 | splat index). The forward blend sorts each tile's entries in place.
    tile_order: Array  # (tiles,) tile indices by descending entry count, for load balancing


@njit_inline
def count_tiles(size_px: int) -> int:
    """Return the number of tiles along an image axis of `size_px` pixels."""
    return (size_px + TILE_PX - 1) // TILE_PX


@njit_inline
def count_chunks(splat_count: int) -> int:
    """Return the number of parallel chunks. It depends on `splat_count` only, not on the thread count."""
    return 2 * min(1 + splat_count // 4096, 32)


@njit_inline
def get_chunk_range(chunk: int, splat_count: int) -> tuple[int, int]:
    """Return the start and stop splat indices of `chunk`."""
    chunk_size = (splat_count // (count_chunks(splat_count) * LANE_COUNT) + 1) * LANE_COUNT
    return min(chunk * chunk_size, splat_count), min((chunk + 1) * chunk_size, splat_count)


@njit_inline
def get_tile_bounds(int_records: Array, splat: int) -> tuple[int, int, int, int]:
    """Return the (left, right, top, bottom) tile bounds of `splat`. Right and bottom are exclusive."""
    left = int_records[splat, LEFT] >> TILE_SHIFT
    right = int_records[splat, RIGHT] >> TILE_SHIFT
    top = int_records[splat, TOP] >> TILE_SHIFT
    bottom = int_records[splat, BOTTOM] >> TILE_SHIFT
    return left, right + 1, top, bottom + 1
