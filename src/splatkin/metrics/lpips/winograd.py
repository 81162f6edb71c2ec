"""Winograd convolution with fixed weights on the CPU, in float32.

For an r x r filter, a tile of m x m outputs takes (m + r - 1)² multiplications per channel pair instead of m² r²: a
quarter as many for m = 4 and r = 3. The input transform, the products and the output transform all use one small matrix
multiplication kernel. The m + r - 1 interpolation points per axis give a transformed tile (m + r - 1)² positions.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn.functional import pad

from splatkin.arrays import Array
from splatkin.compute.numba_config import njit_inline, njit_loop_body, njit_parallel
from splatkin.compute.simd import (
    LANE_COUNT,
    allocate_aligned,
    broadcast,
    fetch_and_increment,
    load,
    maximum,
    select,
    store,
)

_MATMUL_ROWS = 6  # Rows per call of the matrix kernel. Also the maximum number of interpolation points.
_PANEL_WIDTH = 4 * LANE_COUNT  # Output channels that are computed together.
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)  # Plus infinity. Of the common sets, this has the least rounding error.
_MIN_COMPUTE_BOUND_TILES = 18  # With fewer tiles, reading the weights dominates the time.
_MAX_TILES_PER_BLOCK = 48


class WinogradConv:
    """A convolution of stride 1. The transformed weights for each tile size are cached on first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, padding: int) -> None:
        """`weight` is (out, in, r, r). If `bias` (out,) is given, a ReLU follows it."""
        self._weight = weight
        self._padding = padding
        self._min_output = -np.inf if bias is None else 0.0
        self._bias = pad(torch.zeros(len(weight)) if bias is None else bias, (0, -len(weight) % LANE_COUNT)).numpy()
        self._packed_weights: dict[int, Array] = {}

    def transpose(self) -> "WinogradConv":
        """Return the convolution that maps the gradient of this one's output to the gradient of its input."""
        kernel_size = self._weight.shape[-1]
        return WinogradConv(self._weight.transpose(0, 1).flip(2, 3), None, kernel_size - 1 - self._padding)

    def __call__(self, inputs: Array, relu_outputs: Array | None = None) -> Array:
        """Convolve `inputs` (N, H, W, C). Input and output channels are padded to a multiple of `LANE_COUNT`.

        For the backward pass of a ReLU, `inputs` is treated as zero where `relu_outputs` (N, H, W, C) is zero.
        """
        kernel_size = self._weight.shape[-1]
        image_count = len(inputs)
        height, width = (size + 2 * self._padding - kernel_size + 1 for size in inputs.shape[1:3])
        tile_size = _choose_tile_size(image_count, height, width, kernel_size)
        if tile_size not in self._packed_weights:
            self._packed_weights[tile_size] = _pack_weights(self._weight, tile_size)
        outputs = allocate_aligned(image_count * height * width * len(self._bias))
        outputs = outputs.reshape(image_count, height, width, -1)
        input_transform, _, output_transform = _compute_transforms(tile_size, kernel_size)
        matrices = (self._packed_weights[tile_size], self._bias, input_transform, output_transform)
        options = (tile_size, self._padding, relu_outputs is not None, self._min_output)
        mask = inputs if relu_outputs is None else relu_outputs
        _convolve(inputs, mask, outputs, matrices, options, numba.get_num_threads())
        return outputs


@cache
def _choose_tile_size(image_count: int, height: int, width: int, kernel_size: int) -> int:
    """Return the tile size m with the lowest estimated cost for outputs of `height` x `width`."""

    def estimate_cost(tile_size: int) -> int:
        tile_count = image_count * -(-height // tile_size) * -(-width // tile_size)
        return (tile_size + kernel_size - 1) ** 2 * max(tile_count, _MIN_COMPUTE_BOUND_TILES)

    if kernel_size == 1:
        return 1
    return min((size for size in (1, 2, 4) if size + kernel_size - 1 <= _MATMUL_ROWS), key=estimate_cost)


@cache
def _compute_transforms(tile_size: int, kernel_size: int) -> tuple[Array, Tensor, Array]:
    """Return the Toom-Cook input, weight and output transforms. The first and last are padded to `_MATMUL_ROWS`."""
    point_count = tile_size + kernel_size - 1

    def make_vandermonde(column_count: int) -> Array:
        finite_rows = np.vander(_INTERPOLATION_POINTS[: point_count - 1], column_count, increasing=True)
        return np.vstack([finite_rows, np.eye(column_count)[-1]])

    def pad_rows(matrix: Array) -> Array:
        return np.pad(matrix, ((0, _MATMUL_ROWS - len(matrix)), (0, 0))).astype(np.float32, order="C")

    input_transform = pad_rows(np.linalg.inv(make_vandermonde(point_count)).T)
    weight_transform = torch.from_numpy(make_vandermonde(kernel_size)).float()
    output_transform = pad_rows(make_vandermonde(tile_size).T)
    return input_transform, weight_transform, output_transform


def _pack_weights(weight: Tensor, tile_size: int) -> Array:
    """Return the transformed `weight` as (panels, positions, in, `_PANEL_WIDTH`), the order in which it is read."""
    out_channels, in_channels, kernel_size, _ = weight.shape
    transform = _compute_transforms(tile_size, kernel_size)[1]
    panels = pad(weight.flatten(2), (0, 0, 0, 0, 0, -out_channels % _PANEL_WIDTH)).unflatten(0, (-1, _PANEL_WIDTH))
    packed = allocate_aligned(len(panels) * len(transform) ** 2 * in_channels * _PANEL_WIDTH)
    packed = packed.reshape(len(panels), -1, in_channels, _PANEL_WIDTH)
    for panel, packed_panel in zip(panels, torch.from_numpy(packed), strict=True):
        torch.mm(torch.kron(transform, transform), panel.permute(2, 1, 0).flatten(1), out=packed_panel.flatten(1))
    return packed


@intrinsic
def _multiply_block(_: Any, result: Any, left: Any, right: Any, inner_size: Any, rows: Any, columns: Any) -> Any:
    """Write `rows` x `columns` (both literals) of `left @ right` to `result`, accumulating in registers.

    Each matrix is a tuple (array, offset, row stride).
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # Four vectors per row need the registers of AVX-512. Other CPUs compute them one after another.
        has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2]
        vector_width = columns.literal_value if has_avx512 else LANE_COUNT
        vector_type = ir.VectorType(ir.FloatType(), vector_width)
        index_type = arguments[3].type

        def get_pointer(argument_index: int, row: Any, column: Any) -> Any:
            array, offset, stride = cgutils.unpack_tuple(builder, arguments[argument_index])
            data = context.make_array(signature.args[argument_index][0])(context, builder, array).data
            return builder.gep(data, [builder.add(builder.add(offset, builder.mul(row, stride)), column)])

        accumulators = [cgutils.alloca_once(builder, vector_type) for _ in range(rows.literal_value)]
        broadcast_mask = ir.Constant(ir.VectorType(ir.IntType(32), vector_width), None)
        for column in map(index_type, range(0, columns.literal_value, vector_width)):
            for accumulator in accumulators:
                builder.store(ir.Constant(vector_type, None), accumulator)
            with cgutils.for_range(builder, arguments[3]) as loop:
                right_pointer = builder.bitcast(get_pointer(2, loop.index, column), vector_type.as_pointer())
                right_vector = builder.load(right_pointer, align=4)
                for row, accumulator in enumerate(accumulators):
                    left_scalar = builder.load(get_pointer(1, index_type(row), loop.index))
                    left_vector = builder.insert_element(ir.Constant(vector_type, None), left_scalar, index_type(0))
                    left_vector = builder.shuffle_vector(left_vector, left_vector, broadcast_mask)
                    product = builder.fmul(left_vector, right_vector, flags=("contract",))
                    builder.store(builder.fadd(builder.load(accumulator), product, flags=("contract",)), accumulator)
            for row, accumulator in enumerate(accumulators):
                result_pointer = builder.bitcast(get_pointer(0, index_type(row), column), vector_type.as_pointer())
                builder.store(builder.load(accumulator), result_pointer, align=4)

    if not isinstance(rows, types.IntegerLiteral) or not isinstance(columns, types.IntegerLiteral):
        return None
    return types.void(result, left, right, types.intp, rows, columns), generate_code


def _make_matmul(row_count: int) -> Any:
    """Return a function that writes the first `row_count` rows of `left @ right` to `result`."""

    @njit_inline
    def multiply_matrices(result: tuple, left: tuple, right: tuple, inner_size: int, column_count: int) -> None:
        column = 0
        while column < column_count:
            result_block = (result[0], result[1] + column, result[2])
            right_block = (right[0], right[1] + column, right[2])
            if column_count - column >= _PANEL_WIDTH:
                _multiply_block(result_block, left, right_block, inner_size, row_count, _PANEL_WIDTH)
                column += _PANEL_WIDTH
            else:
                _multiply_block(result_block, left, right_block, inner_size, row_count, LANE_COUNT)
                column += LANE_COUNT

    return multiply_matrices


_multiply_matrices = _make_matmul(_MATMUL_ROWS)
_multiply_four_rows = _make_matmul(4)  # For the output transform: a tile has at most 4 rows.


@njit_parallel
def _convolve(inputs: Array, mask: Array, outputs: Array, matrices: tuple, options: tuple, thread_count: int) -> None:
    job_counter = np.zeros(1, np.int64)
    for _ in prange(thread_count):
        _run_jobs(inputs, mask, outputs, matrices, options, thread_count, job_counter)


@njit_loop_body
def _run_jobs(
    inputs: Array, mask: Array, outputs: Array, matrices: tuple, options: tuple, thread_count: int, job_counter: Array
) -> None:
    """Take jobs from `job_counter` until none remain. A job is one block of tiles with one group of panels."""
    packed_weights, bias, input_transform, output_transform = matrices
    tile_size, padding, is_masked, min_output = options
    panel_count, position_count, weight_in_channels, _ = packed_weights.shape
    image_count, height, width, out_channels = outputs.shape
    in_channels = inputs.shape[3]
    point_count = input_transform.shape[1]
    tile_rows = -(-height // tile_size)
    tile_columns = -(-width // tile_size)
    tile_count = image_count * tile_rows * tile_columns

    # With few tiles, the threads divide the panels of weights instead of the tiles.
    group_count = min(thread_count, panel_count) if tile_count <= 2 * _MAX_TILES_PER_BLOCK else 1
    block_count = -(-tile_count // _MAX_TILES_PER_BLOCK) if group_count == 1 else 1
    block_count += -block_count % (thread_count // group_count)
    block_size = -(-tile_count // (block_count * _MATMUL_ROWS)) * _MATMUL_ROWS

    position_stride = block_size * in_channels + LANE_COUNT  # The extra vector avoids cache set conflicts.
    input_stride = point_count * in_channels
    transformed = allocate_aligned((position_count + _MATMUL_ROWS) * position_stride)
    products = allocate_aligned(block_size * position_count * _PANEL_WIDTH)
    patch = allocate_aligned(_MATMUL_ROWS * max(input_stride, _PANEL_WIDTH))
    # A tile that is transformed along y but not yet along x.
    partial = allocate_aligned(_MATMUL_ROWS * max(input_stride, point_count * _PANEL_WIDTH))

    while True:
        job = fetch_and_increment(job_counter)
        if job >= block_count * group_count:
            return
        first_tile = job // group_count * block_size
        valid_count = min(block_size, tile_count - first_tile)

        # The input transform.
        for slot in range(-(-valid_count // _MATMUL_ROWS) * _MATMUL_ROWS):
            # Padding slots repeat the last tile, because uninitialized memory could contain slow denormals.
            tile = first_tile + min(slot, valid_count - 1)
            image = tile // (tile_rows * tile_columns)
            top = tile // tile_columns % tile_rows * tile_size
            left = tile % tile_columns * tile_size
            if point_count == 1:
                _gather_patch(inputs, mask, is_masked, image, top, left, 1, transformed, slot * in_channels)
                continue
            _gather_patch(inputs, mask, is_masked, image, top - padding, left - padding, point_count, patch, 0)
            transform = (input_transform, 0, point_count)
            _multiply_matrices(
                (partial, 0, input_stride), transform, (patch, 0, input_stride), point_count, input_stride
            )
            for row in range(point_count):
                target = (transformed, row * point_count * position_stride + slot * in_channels, position_stride)
                source = (partial, row * input_stride, in_channels)
                _multiply_matrices(target, transform, source, point_count, in_channels)

        for panel in range(job % group_count, panel_count, group_count):
            first_channel = panel * _PANEL_WIDTH
            panel_width = min(_PANEL_WIDTH, out_channels - first_channel)

            # The products with the weights, one matrix multiplication per position.
            for position in range(position_count):
                weight_offset = (panel * position_count + position) * weight_in_channels * _PANEL_WIDTH
                weights = (packed_weights, weight_offset, _PANEL_WIDTH)
                for slot in range(0, valid_count, _MATMUL_ROWS):
                    target = (products, (slot * position_count + position) * panel_width, position_count * panel_width)
                    source = (transformed, position * position_stride + slot * in_channels, in_channels)
                    _multiply_matrices(target, source, weights, weight_in_channels, panel_width)

            # The output transform, the bias and the ReLU.
            output_stride = point_count * panel_width
            transform = (output_transform, 0, point_count)
            for slot in range(valid_count):
                tile = first_tile + slot
                image = tile // (tile_rows * tile_columns)
                top = tile // tile_columns % tile_rows * tile_size
                left = tile % tile_columns * tile_size
                if point_count > 1:
                    source = (products, slot * point_count * output_stride, output_stride)
                    _multiply_four_rows((partial, 0, output_stride), transform, source, point_count, output_stride)
                for row in range(min(tile_size, height - top)):
                    if point_count > 1:
                        source = (partial, row * output_stride, panel_width)
                        _multiply_four_rows((patch, 0, panel_width), transform, source, point_count, panel_width)
                    for column in range(min(tile_size, width - left)):
                        offset = ((image * height + top + row) * width + left + column) * out_channels + first_channel
                        for channel in range(0, panel_width, LANE_COUNT):
                            if point_count > 1:
                                value = load(patch, column * panel_width + channel)
                            else:
                                value = load(products, slot * panel_width + channel)
                            value += load(bias, first_channel + channel)
                            store(outputs, offset + channel, maximum(value, min_output))


@njit_inline
def _gather_patch(
    inputs: Array, mask: Array, is_masked: bool, image: int, top: int, left: int, size: int, target: Array, offset: int
) -> None:
    """Copy a `size`² patch of `inputs[image]` to `target` at `offset`.

    Values outside the image are zero. If `is_masked`, so are those where `mask` is not positive.
    """
    _, height, width, channels = inputs.shape
    for y in range(top, top + size):
        for x in range(left, left + size):
            is_inside = 0 <= y < height and 0 <= x < width
            pixel_offset = ((image * height + y) * width + x) * channels
            for channel in range(0, channels, LANE_COUNT):
                value = load(inputs, pixel_offset + channel) if is_inside else broadcast(0.0)
                if is_masked and is_inside:
                    value = select(load(mask, pixel_offset + channel) > 0, value, 0.0)
                store(target, offset + channel, value)
            offset += channels
