"""A 16-lane float32 SIMD vector type for Numba, with the intrinsics that the CPU kernels use.

Numba's auto-vectorizer fails on loops with as many branches as a rasterizer's, so the kernels vectorize explicitly.
The intrinsics emit portable LLVM IR: on targets with narrower registers (AVX2, NEON), LLVM splits the vectors.
Nothing is bounds-checked. An `offset` is a flat index into a C-contiguous array of 4-byte elements.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

from splatkin.arrays import Array

type Lanes = Any
"""Annotates a SIMD vector, which exists only inside compiled code."""

LANE_COUNT = 16

_IR_INT32 = ir.IntType(32)
_IR_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_IR_INT_VECTOR = ir.VectorType(_IR_INT32, LANE_COUNT)
_IR_MASK_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)
# Allow fused multiply-adds only: culling relies on comparisons with NaN being false.
_FASTMATH_FLAGS = ("contract",)


class _VectorType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


_float_vector = _VectorType("float32x16")
_mask_vector = _VectorType("boolx16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _IR_FLOAT_VECTOR if numba_type == _float_vector else _IR_MASK_VECTOR)


@register_jitable
def allocate_aligned(size: int) -> Array:
    """Return `size` uninitialized float32 values aligned to a 64-byte cache line. Also callable from kernels."""
    buffer = np.empty(size + LANE_COUNT, np.float32)
    padding = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[padding : padding + size]


# Arithmetic. Scalar operands are broadcast to all lanes.


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """Select `indices` from the concatenation of the vectors `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_IR_INT32, len(indices)), list(indices)))


def _emit_broadcast(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if isinstance(numba_type, _VectorType):
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    vector = builder.insert_element(ir.Constant(_IR_FLOAT_VECTOR, None), scalar, _IR_INT32(0))
    return _emit_shuffle(builder, vector, vector, [0] * LANE_COUNT)


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _make_elementwise(emit: Callable[..., Any], return_type: _VectorType = _float_vector) -> Any:
    """Return an intrinsic that calls `emit(builder, *operands)` with one to three vector operands."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            _emit_broadcast(context, builder, value, numba_type)
            for value, numba_type in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    typers_by_arity: dict[int, Callable[..., Any]] = {
        1: lambda _, a: (return_type(a), generate),
        2: lambda _, a, b: (return_type(a, b), generate),
        3: lambda _, a, b, c: (return_type(a, b, c), generate),
    }
    return intrinsic(typers_by_arity[emit.__code__.co_argcount - 1])


def _register_operators(
    operators: Sequence[Any], emit: Callable[..., Any], return_type: _VectorType = _float_vector
) -> None:
    """Overload the binary `operators` with `emit`, for calls in which at least one operand is a vector."""
    operation = _make_elementwise(emit, return_type)

    # Not annotated, because Numba requires the same signature as the returned lambda's.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return (lambda a, b: operation(a, b)) if isinstance(a, _VectorType) or isinstance(b, _VectorType) else None

    for binary_operator in operators:
        overload(binary_operator, jit_options={"forceinline": True})(select_implementation)


_register_operators([operator.add, operator.iadd], lambda builder, a, b: builder.fadd(a, b, flags=_FASTMATH_FLAGS))
_register_operators([operator.sub, operator.isub], lambda builder, a, b: builder.fsub(a, b, flags=_FASTMATH_FLAGS))
_register_operators([operator.mul, operator.imul], lambda builder, a, b: builder.fmul(a, b, flags=_FASTMATH_FLAGS))
_register_operators([operator.truediv], lambda builder, a, b: builder.fdiv(a, b, flags=_FASTMATH_FLAGS))
_register_operators([operator.lt], lambda builder, a, b: builder.fcmp_ordered("<", a, b), _mask_vector)
_register_operators([operator.le], lambda builder, a, b: builder.fcmp_ordered("<=", a, b), _mask_vector)
_register_operators([operator.gt], lambda builder, a, b: builder.fcmp_ordered(">", a, b), _mask_vector)
_register_operators([operator.ge], lambda builder, a, b: builder.fcmp_ordered(">=", a, b), _mask_vector)
_register_operators([operator.and_], lambda builder, a, b: builder.and_(a, b), _mask_vector)

broadcast = _make_elementwise(lambda builder, a: a)
select = _make_elementwise(lambda builder, mask, a, b: builder.select(mask, a, b))
# Both return `limit` in lanes where `a` is NaN.
minimum = _make_elementwise(lambda builder, a, limit: builder.select(builder.fcmp_ordered("<", a, limit), a, limit))
maximum = _make_elementwise(lambda builder, a, limit: builder.select(builder.fcmp_ordered(">", a, limit), a, limit))
sqrt = _make_elementwise(lambda builder, a: _emit_call(builder, "llvm.sqrt.v16f32", _IR_FLOAT_VECTOR, a))
floor = _make_elementwise(lambda builder, a: _emit_call(builder, "llvm.floor.v16f32", _IR_FLOAT_VECTOR, a))
absolute = _make_elementwise(lambda builder, a: _emit_call(builder, "llvm.fabs.v16f32", _IR_FLOAT_VECTOR, a))
encode_int32 = _make_elementwise(
    lambda builder, a: builder.bitcast(builder.fptosi(a, _IR_INT_VECTOR), _IR_FLOAT_VECTOR)
)
"""Truncate each lane to an int32 and keep its bit pattern, to be stored and then read through an int32 view."""
decode_int32 = _make_elementwise(
    lambda builder, a: builder.sitofp(builder.bitcast(a, _IR_INT_VECTOR), _IR_FLOAT_VECTOR)
)
"""Reinterpret each lane's bit pattern as an int32, and convert that to a float."""


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the vector (0, 1, ..., 15)."""
    return _float_vector(), lambda *_: ir.Constant(_IR_FLOAT_VECTOR, [float(lane) for lane in range(LANE_COUNT)])


@intrinsic
def extract_byte(_: Any, packed: Any, index: Any) -> Any:
    """Return byte `index` (a constant) of each lane of `packed`, as a float from 0 to 255."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifts = ir.Constant(_IR_INT_VECTOR, [8 * index.literal_value] * LANE_COUNT)
        shifted = builder.lshr(builder.bitcast(values[0], _IR_INT_VECTOR), shifts)
        return builder.sitofp(builder.and_(shifted, ir.Constant(_IR_INT_VECTOR, [255] * LANE_COUNT)), _IR_FLOAT_VECTOR)

    return (_float_vector(packed, index), generate) if isinstance(index, types.IntegerLiteral) else None


@intrinsic
def find_bit_range(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of the int64 `bits`, and one past the highest. Zero gives (64, 0)."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        trailing_zeros = builder.cttz(values[0], cgutils.false_bit)
        leading_zeros = builder.ctlz(values[0], cgutils.false_bit)
        stop = builder.sub(leading_zeros.type(64), leading_zeros)
        return context.make_tuple(builder, signature.return_type, [trailing_zeros, stop])

    return types.UniTuple(types.int64, 2)(types.int64), generate


# Reductions across lanes.

_EVEN_INDICES = range(0, 2 * LANE_COUNT, 2)
_ODD_INDICES = range(1, 2 * LANE_COUNT, 2)


@intrinsic
def reduce_any(_: Any, mask: Any) -> Any:
    """Return whether any lane of `mask` is true."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), generate


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        partial_sums = values[0]
        size = LANE_COUNT
        while size > 1:
            size //= 2
            low_half = _emit_shuffle(builder, partial_sums, partial_sums, range(size))
            high_half = _emit_shuffle(builder, partial_sums, partial_sums, range(size, 2 * size))
            partial_sums = builder.fadd(low_half, high_half)
        return builder.extract_element(partial_sums, _IR_INT32(0))

    return types.float32(vector), generate


@intrinsic
def reduce_sums(_: Any, vectors: Any) -> Any:
    """Return a vector whose lane k is the sum of `vectors[k]`. Several times faster than separate reductions."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        level = cgutils.unpack_tuple(builder, values[0])
        for _ in range(4):  # log2(LANE_COUNT) levels of pairwise sums.
            level += [ir.Constant(_IR_FLOAT_VECTOR, None)] * (len(level) % 2)
            level = [
                builder.fadd(_emit_shuffle(builder, a, b, _EVEN_INDICES), _emit_shuffle(builder, a, b, _ODD_INDICES))
                for a, b in zip(level[::2], level[1::2], strict=True)
            ]
        return level[0]

    return _float_vector(vectors), generate


# Memory access.


def _emit_address(
    context: Any, builder: Any, signature: Any, values: Any, count: int = LANE_COUNT, displacement: int = 0
) -> Any:
    """Return a pointer to `count` floats at `array[offset + displacement]`, where `values` is (array, offset, ...)."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    offset = context.cast(builder, values[1], signature.args[1], types.intp)
    start = builder.gep(data, [builder.add(offset, offset.type(displacement))])
    return builder.bitcast(start, ir.VectorType(ir.FloatType(), count).as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Return the 16 values of `array` that start at `offset`, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, values), align=4)

    return _float_vector(array, offset), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array` at `offset`, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_address(context, builder, signature, values), align=4)

    return types.void(array, offset, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of `array` at `offset` for reading."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_emit_address(context, builder, signature, values), cgutils.voidptr_t)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _IR_INT32(0), _IR_INT32(3), _IR_INT32(1))

    return types.void(array, offset), generate


@intrinsic
def load_quads(_: Any, array: Any, offset: Any, stride: Any) -> Any:
    """Gather four runs of four values, which start at `offset` and are `stride` (a constant) apart."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        quads = [
            builder.load(_emit_address(context, builder, signature, values, 4, index * stride.literal_value), align=4)
            for index in range(4)
        ]
        low_half = _emit_shuffle(builder, quads[0], quads[1], range(8))
        high_half = _emit_shuffle(builder, quads[2], quads[3], range(8))
        return _emit_shuffle(builder, low_half, high_half, range(LANE_COUNT))

    return (_float_vector(array, offset, stride), generate) if isinstance(stride, types.IntegerLiteral) else None


@intrinsic
def store_quads(_: Any, array: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """Scatter `vector` in the layout that `load_quads` reads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for index in range(4):
            quad = _emit_shuffle(builder, values[3], values[3], range(4 * index, 4 * index + 4))
            address = _emit_address(context, builder, signature, values, 4, index * stride.literal_value)
            builder.store(quad, address, align=4)

    return (types.void(array, offset, stride, vector), generate) if isinstance(stride, types.IntegerLiteral) else None


def _emit_permutation(builder: Any, vectors: list[Any], source_index: Callable[[int], int]) -> list[Any]:
    """Permute the 48 elements of three `vectors`, so that output element i is input element `source_index(i)`."""
    first_pair = _emit_shuffle(builder, vectors[0], vectors[1], range(2 * LANE_COUNT))
    second_pair = _emit_shuffle(builder, vectors[2], vectors[2], range(2 * LANE_COUNT))
    return [
        _emit_shuffle(builder, first_pair, second_pair, [source_index(start + lane) for lane in range(LANE_COUNT)])
        for start in range(0, 3 * LANE_COUNT, LANE_COUNT)
    ]


def _emit_deinterleave(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose `vectors`, which hold a 16-row matrix in row-major order, into one vector per column."""
    if len(vectors) == 3:
        return _emit_permutation(builder, vectors, lambda index: index % LANE_COUNT * 3 + index // LANE_COUNT)
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [_emit_shuffle(builder, a, b, indices) for indices in (_EVEN_INDICES, _ODD_INDICES) for a, b in pairs]
    return vectors


def _emit_interleave(builder: Any, vectors: list[Any]) -> list[Any]:
    """Invert `_emit_deinterleave`."""
    if len(vectors) == 3:
        return _emit_permutation(builder, vectors, lambda index: index % 3 * LANE_COUNT + index // 3)
    half_count = len(vectors) // 2
    low_indices = [lane // 2 + lane % 2 * LANE_COUNT for lane in range(LANE_COUNT)]
    high_indices = [index + LANE_COUNT // 2 for index in low_indices]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = zip(vectors[:half_count], vectors[half_count:], strict=True)
        vectors = [_emit_shuffle(builder, a, b, indices) for a, b in pairs for indices in (low_indices, high_indices)]
    return vectors


@intrinsic
def load_columns(_: Any, array: Any, offset: Any, row_count: Any, column_count: Any) -> Any:
    """Return one vector per column of the row-major matrix at `offset` in `array`.

    `column_count` is a constant: 3 or a power of two. `row_count` is at most 16, and the remaining lanes are zero.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_count = column_count.literal_value
        rows = values[2]
        source = _emit_address(context, builder, signature, values)
        staging = cgutils.alloca_once(builder, _IR_FLOAT_VECTOR, size=vector_count)
        is_partial = builder.icmp_signed("<", rows, rows.type(LANE_COUNT))
        with builder.if_then(is_partial, likely=False):
            cgutils.memset(builder, staging, rows.type(4 * LANE_COUNT * vector_count), 0)
            cgutils.raw_memcpy(builder, staging, source, rows, 4 * vector_count)
        source = builder.select(is_partial, staging, source)
        vectors = [builder.load(builder.gep(source, [_IR_INT32(index)]), align=4) for index in range(vector_count)]
        return context.make_tuple(builder, signature.return_type, _emit_deinterleave(builder, vectors))

    if not isinstance(column_count, types.IntegerLiteral):
        return None
    return_type = types.UniTuple(_float_vector, column_count.literal_value)
    return return_type(array, offset, types.intp, column_count), generate


@intrinsic
def store_columns(_: Any, array: Any, offset: Any, row_count: Any, vectors: Any) -> Any:
    """Write the first `row_count` lanes of `vectors` in the layout that `load_columns` reads."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = values[2]
        target = _emit_address(context, builder, signature, values)
        staging = cgutils.alloca_once(builder, _IR_FLOAT_VECTOR, size=len(vectors))
        is_partial = builder.icmp_signed("<", rows, rows.type(LANE_COUNT))
        destination = builder.select(is_partial, staging, target)
        for index, vector in enumerate(_emit_interleave(builder, cgutils.unpack_tuple(builder, values[3]))):
            builder.store(vector, builder.gep(destination, [_IR_INT32(index)]), align=4)
        with builder.if_then(is_partial, likely=False):
            cgutils.raw_memcpy(builder, target, staging, rows, 4 * len(vectors))

    return types.void(array, offset, types.intp, vectors), generate


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically increment `counter[0]` and return its previous value. Threads use it to balance uneven jobs."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(counter.dtype, 1), "monotonic")

    return counter.dtype(counter), generate
