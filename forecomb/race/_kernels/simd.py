"""Fixed-width vectors for Numba kernels, which LLVM maps to the CPU's SIMD registers.

Numba's loop vectorizer needs long loops and keeps no accumulators in registers across them, whereas a race
has short loops. A vector supports `+ - * / > ==` and `abs`, with another vector or with a scalar.

Each operation has two implementations. Compiled kernels use the LLVM emitter that its decorator names. With
`NUMBA_DISABLE_JIT=1`, the function's own body runs, and a vector is a one-dimensional NumPy array.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model
from numpy.typing import NDArray

type Float32s = NDArray[np.float32]
type Vector = Any

FLOAT64_LANES = 8
FLOAT32_LANES = 32
LANE_INDICES = np.arange(float(FLOAT64_LANES))
CACHE_LINE_BYTES = 64

_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, FLOAT32_LANES)
_FLOAT32_FRACTION_BITS = 23
_FLOAT32_ONE_BITS = 127 << _FLOAT32_FRACTION_BITS


class _VectorType(types.Type):
    """The Numba type of a vector."""

    def __init__(self, dtype: types.Type, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def pack_blocks(rows: Iterable[NDArray], shape: tuple[int, int]) -> Float32s:
    """Pack `rows` of `shape` (n_rows, n_columns) into an array (n_blocks, n_rows, FLOAT32_LANES).

    The result is aligned to a cache line, because a load that spans two lines costs twice as much.
    """
    row_count, column_count = shape
    byte_count = row_count * column_count * np.dtype(np.float32).itemsize
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    aligned = buffer[start : start + byte_count].view(np.float32)
    blocks = aligned.reshape(column_count // FLOAT32_LANES, row_count, FLOAT32_LANES)
    for index, row in enumerate(rows):
        blocks[:, index] = row.reshape(-1, FLOAT32_LANES)
    return blocks


def _get_lane_count(values: Any) -> int:
    return FLOAT32_LANES if np.asarray(values).dtype == np.float32 else FLOAT64_LANES


def _make_vector_type(dtype: types.Type) -> _VectorType:
    return _VectorType(dtype, FLOAT64_LANES if dtype == types.float64 else FLOAT32_LANES)


def _find_vector_type(*operand_types: types.Type) -> Any:
    """Return the last vector type in `operand_types`, or None."""
    return next((each for each in reversed(operand_types) if isinstance(each, _VectorType)), None)


def _infer_mask_type(*operand_types: types.Type) -> Any:
    vector_type = _find_vector_type(*operand_types)
    return None if vector_type is None else _VectorType(types.boolean, vector_type.lane_count)


def _register(
    function: Any,
    infer_signature: Callable[..., Any],
    lower: Callable[..., Any],
    operand_patterns: Iterable[tuple[Any, ...]] = ((types.VarArg(types.Any),),),
) -> None:
    """Register the typing rule and the lowering of calls to `function` with Numba."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, operand_types: Any, keywords: Any) -> Any:
            return infer_signature(*operand_types)

    infer_global(function, types.Function(Template))
    for pattern in operand_patterns:
        lower_builtin(function, *pattern)(lower)


def _compile_as_vector_operation(
    emit: Callable[..., Any], infer_result_type: Callable[..., Any] = _find_vector_type, **options: Any
) -> Callable[[Any], Any]:
    """Return a decorator that compiles calls as `emit(builder, *vectors)`, broadcasting scalar operands."""

    def infer_signature(*operand_types: types.Type) -> Any:
        result_type = infer_result_type(*operand_types)
        return None if result_type is None else result_type(*operand_types)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector_type = _find_vector_type(signature.return_type, *signature.args)
        vectors = [
            _emit_broadcast(context, builder, value, value_type, vector_type)
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    def decorate(function: Any) -> Any:
        _register(function, infer_signature, lower, **options)
        return function

    return decorate


def _compile_as_memory_access(emit: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator for `function(array, index)`, a load, or `function(array, index, vector)`, a store.

    Calls compile as `emit(context, builder, vector_type, element_pointer, *vectors)`.
    """

    def infer_signature(array_type: Any, index_type: Any, *stored_types: Any) -> Any:
        result_type = types.void if stored_types else _make_vector_type(array_type.dtype)
        return result_type(array_type, types.intp, *stored_types)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, index, *vectors = values
        array_type = signature.args[0]
        pointer = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
        return emit(context, builder, _make_vector_type(array_type.dtype), pointer, *vectors)

    def decorate(function: Any) -> Any:
        _register(function, infer_signature, lower)
        return function

    return decorate


def _emit_broadcast(
    context: Any, builder: Any, value: Any, value_type: types.Type, vector_type: _VectorType
) -> Any:
    """Convert a scalar `value` to a vector, and a tuple of scalars to a list of vectors."""
    if isinstance(value_type, _VectorType):
        return value
    if isinstance(value_type, types.UniTuple):
        items = cgutils.unpack_tuple(builder, value)
        return [_emit_broadcast(context, builder, item, value_type.dtype, vector_type) for item in items]
    undefined = ir.Constant(context.get_value_type(vector_type), ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    in_first_lane = builder.insert_element(undefined, scalar, _INT32(0))
    zero_indices = ir.VectorType(_INT32, vector_type.lane_count)(None)
    return builder.shuffle_vector(in_first_lane, undefined, zero_indices)


def _emit_llvm_intrinsic(builder: Any, name: str, *vectors: Any) -> Any:
    llvm_type = vectors[0].type
    suffix = f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    signature = ir.FunctionType(llvm_type, [llvm_type] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, vectors)


def _overload_operator(
    function: Any, emit: Callable[..., Any], infer_result_type: Callable[..., Any] = _find_vector_type
) -> None:
    patterns = [
        (_VectorType,),
        (_VectorType, _VectorType),
        (_VectorType, types.Number),
        (types.Number, _VectorType),
    ]
    _compile_as_vector_operation(emit, infer_result_type, operand_patterns=patterns)(function)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)
_overload_operator(abs, lambda builder, vector: _emit_llvm_intrinsic(builder, "fabs", vector))
_overload_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _infer_mask_type)
_overload_operator(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), _infer_mask_type)


def _emit_load(context: Any, builder: Any, vector_type: _VectorType, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=4)


@_compile_as_memory_access(_emit_load)
def load(array: NDArray, start: int) -> Vector:
    """Load the vector at the flat index `start` of a C-contiguous `array`, without a bounds check."""
    return array.reshape(-1)[start : start + _get_lane_count(array)].copy()


def _emit_load_broadcast(context: Any, builder: Any, vector_type: _VectorType, pointer: Any) -> Any:
    return _emit_broadcast(context, builder, builder.load(pointer), vector_type.dtype, vector_type)


@_compile_as_memory_access(_emit_load_broadcast)
def load_broadcast(array: NDArray, index: int) -> Vector:
    """Load the scalar at the flat `index` into every lane, without the wraparound of negative indices."""
    return broadcast(array.flat[index])


def _emit_store(context: Any, builder: Any, vector_type: _VectorType, pointer: Any, vector: Any) -> Any:
    builder.store(vector, builder.bitcast(pointer, context.get_value_type(vector_type).as_pointer()), align=4)
    return context.get_dummy_value()


@_compile_as_memory_access(_emit_store)
def store(array: NDArray, start: int, vector: Vector) -> None:
    """Store `vector` at the flat index `start` of a C-contiguous `array`, without a bounds check."""
    array.reshape(-1)[start : start + len(vector)] = vector


@_compile_as_vector_operation(lambda builder, vector: vector, _make_vector_type)
def broadcast(scalar: float) -> Vector:
    """Return a vector with the float32 or float64 `scalar` in every lane."""
    return np.full(_get_lane_count(scalar), scalar)


def _emit_multiply_add(builder: Any, a: Vector, b: Vector, c: Vector) -> Any:
    return _emit_llvm_intrinsic(builder, "fmuladd", a, b, c)


@_compile_as_vector_operation(_emit_multiply_add)
def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    """Return a·b + c, as one fused instruction if the CPU has it."""
    return a * b + c


def _emit_polynomial(builder: Any, coefficients: list[Vector], x: Vector) -> Any:
    return reduce(lambda value, coefficient: _emit_multiply_add(builder, value, x, coefficient), coefficients)


@_compile_as_vector_operation(_emit_polynomial)
def evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` start with the highest degree."""
    return np.polyval(np.array(coefficients, x.dtype), x)


@_compile_as_vector_operation(ir.IRBuilder.select)
def select(mask: Vector, if_true: Vector, if_false: Vector) -> Vector:
    """Return `if_true` where `mask` is set, else `if_false`. At least one of the two must be a vector."""
    return np.where(mask, if_true, if_false)


def _emit_sum_lanes(builder: Any, vector: Vector) -> Any:
    while half := vector.type.count // 2:
        indices = [ir.VectorType(_INT32, half)(list(range(start, start + half))) for start in (0, half)]
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, each) for each in indices))
    return builder.extract_element(vector, _INT32(0))


@_compile_as_vector_operation(_emit_sum_lanes, lambda vector_type: vector_type.dtype)
def sum_lanes(vector: Vector) -> float:
    """Sum the lanes of `vector`, in the same order on every CPU."""
    return vector.sum()


def _emit_last_lane(builder: Any, vector: Vector) -> Any:
    return builder.extract_element(vector, _INT32(vector.type.count - 1))


@_compile_as_vector_operation(_emit_last_lane, lambda vector_type: vector_type.dtype)
def get_last_lane(vector: Vector) -> float:
    return vector[-1]


def _emit_count_true(builder: Any, mask: Vector) -> Any:
    bits = builder.bitcast(mask, ir.IntType(mask.type.count))
    return builder.zext(builder.ctpop(bits), ir.IntType(64))


@_compile_as_vector_operation(_emit_count_true, lambda mask_type: types.int64)
def count_true(mask: Vector) -> int:
    return int(np.count_nonzero(mask))


def _emit_shift_into_exponent(builder: Any, vector: Vector) -> Any:
    float_info = np.finfo(np.float64 if vector.type.element == ir.DoubleType() else np.float32)
    integer_type = ir.VectorType(ir.IntType(float_info.bits), vector.type.count)
    shifted = builder.shl(builder.bitcast(vector, integer_type), integer_type(float_info.nmant))
    return builder.bitcast(shifted, vector.type)


@_compile_as_vector_operation(_emit_shift_into_exponent)
def shift_into_exponent(vector: Vector) -> Vector:
    """Return the floats whose exponent fields are the low mantissa bits of `vector`."""
    bits = vector.view(f"u{vector.itemsize}")
    return (bits << np.finfo(vector.dtype).nmant).view(vector.dtype)


def _emit_exponent(builder: Any, vector: Vector) -> Any:
    unbiased = builder.sub(builder.bitcast(vector, _INT32_VECTOR), _INT32_VECTOR(_FLOAT32_ONE_BITS))
    return builder.sitofp(builder.ashr(unbiased, _INT32_VECTOR(_FLOAT32_FRACTION_BITS)), vector.type)


@_compile_as_vector_operation(_emit_exponent)
def get_exponent(vector: Vector) -> Vector:
    """Return ⌊log₂ x⌋ for a vector x of positive float32 values."""
    return (np.frexp(vector)[1] - 1).astype(np.float32)


def _emit_mantissa(builder: Any, vector: Vector) -> Any:
    fraction_mask = _INT32_VECTOR(2**_FLOAT32_FRACTION_BITS - 1)
    fraction = builder.and_(builder.bitcast(vector, _INT32_VECTOR), fraction_mask)
    return builder.bitcast(builder.or_(fraction, _INT32_VECTOR(_FLOAT32_ONE_BITS)), vector.type)


@_compile_as_vector_operation(_emit_mantissa)
def get_mantissa(vector: Vector) -> Vector:
    """Return x / 2^⌊log₂ x⌋ for a vector x of positive float32 values."""
    return 2 * np.frexp(vector)[0]
