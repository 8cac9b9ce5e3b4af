"""How the functions of F make ops: as nodes of the current capture, or as lazy ones outside it.

A write to a traced tensor that is no buffer makes no op at all. The tensor comes to stand for
another value, and the scope notes that in its journal, which `writes` reads.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, user_location
from stagec.frontend.lazy.operations import record
from stagec.frontend.storage import read, snapshot_of
from stagec.frontend.tensor import (
    Tensor,
    check_device,
    concrete,
    made_in,
    not_writable,
    placeless,
    traced,
)
from stagec.frontend.tracing.capture import Scope, Write, current_scope, escaped, unknown_dim
from stagec.frontend.tracing.sums import as_sum, identity
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.ops import SNAPSHOT_PREFIX, Cast, Constant, DimValue, Elementwise, ReadSize, Weight
from stagec.ir.types import HOST, TensorType, as_size
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import memory_in


def is_capturing() -> bool:
    """Whether this thread is tracing a function."""
    return current_scope() is not None


def emit(op: Op, *operands: Tensor) -> Tensor:
    """The only output of `op`."""
    (output,) = emit_all(op, *operands)
    return output


def emit_all(op: Op, *operands: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `op`. A buffer is loaded first, unless the op takes the buffer itself."""
    scope = current_scope()
    if scope is None:
        return record(op, operands)
    if isinstance(op, DimValue):
        return (traced(scope.lift_size(op.size), scope),)
    for position in op.written_operands:
        if not operands[position].is_buffer:
            raise not_writable(operands[position])
    inputs = [
        operand._value_in(scope) if op.accepts_buffer(position) else read(operand, scope)
        for position, operand in enumerate(operands)
    ]
    node = scope.graph.add(op, inputs, user_location())
    return tuple([traced(output, scope) for output in node.outputs])


def as_tensor(data: object) -> Tensor:
    """A tensor as it is, or a snapshot of an array, a DLPack object or Python numbers.

    What comes from the host goes to the device of the tensors that it meets.
    """
    if isinstance(data, Tensor):
        return data
    if not is_array(data):
        return tensor_of_numbers(data)
    memory = memory_in(data)
    if isinstance(memory, np.ndarray):
        tensor = placeless(snapshot_of(memory))
    else:
        tensor = made_in(current_scope(), concrete(memory.copy()))
    tensor._is_number = False
    return tensor


def tensor_of_numbers(data: object, dtype: DType | None = None) -> Tensor:
    """`Tensor(data, dtype)`, except that it goes to the device of the tensors that it meets."""
    tensor = Tensor(data, dtype)
    tensor._is_number = True
    return tensor if tensor._traced_value is not None else placeless(tensor._host_memory())


def constant(number: float, dtype: DType) -> Tensor:
    """`number` as a scalar of `dtype`."""
    try:
        op = Constant.scalar(number, dtype)
    except (OverflowError, ValueError):
        raise InvalidValueError(f"{number!r} does not fit in {dtype}") from None
    tensor = emit(op)
    tensor._is_number = False  # `zeros(())` comes here too, and `+=` must write that.
    return tensor


def size_as_tensor(size: Dim | Condition) -> Tensor:
    """A dim as an int64 scalar, or a comparison of dims as a bool scalar."""
    if isinstance(size, Dim):
        return emit(DimValue(resolve_size(size)))
    margin = emit(DimValue(resolve_size(size.margin)))
    return emit(Elementwise("greater_equal"), margin, constant(0, DType.int64))


def resolve_size(size_like: object) -> Size:
    """The size that an int, a name, a `Dim` or an integer scalar stands for in this capture."""
    if isinstance(size_like, Tensor) and not size_like._is_concrete:
        return read_size(size_like)
    size = as_size(size_like)
    if isinstance(size, int):
        return size
    scope = current_scope()
    if scope is None:
        raise unknown_dim(next(iter(dims.symbols(size))))
    return scope.capture.resolve(size)


def read_size(scalar: Tensor, reason: str = "a size is negative", most: float = math.inf) -> Size:
    """The value of a traced integer scalar as a size, which is late unless it follows from others.

    A run in which it is negative or exceeds `most` ends with a `ShapeError` that gives `reason`.
    In one graph, scalars that are computed alike give the same size.
    """
    scope = current_scope()
    if scope is None:
        scalar._memory()  # It raises, since the tensor has escaped from its capture.
    assert scope is not None
    if scalar.ndim or not scalar.dtype.is_integer:
        raise InvalidTypeError(f"a size is an integer scalar, not {scalar.type}")
    value = read(scalar, scope)
    known = as_sum(value)
    low, high = dims.bounds(known.offset)
    fits = scalar.dtype.bits == 64 or high <= scalar.dtype.highest
    if not known.factors and low >= 0 and high <= most and fits:
        return known.offset
    key = identity(value), most
    if key not in scope.read_sizes:
        size, location = scope.new_size(0, most), user_location()
        if value.dtype is not DType.int64:
            value = scope.graph.add(Cast(DType.int64), [value], location).output
        scope.graph.add(ReadSize(size, reason), [value], location)
        scope.read_sizes[key] = as_size(size)
    return scope.read_sizes[key]


def constant_external(name: str, type: TensorType, is_placeholder: bool = False) -> Tensor:
    """Declares a weight, whose data is bound by name when the program is compiled.

    The full name of a placeholder is the prefixes of all the enclosing sites of shared bodies,
    outermost first, followed by `name`. Any other weight keeps its name, so all sites read the same
    data. Names that start with `#` are reserved. Outside a capture this raises `CaptureError`.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"a weight's name must be a str, not {name!r}")
    if not isinstance(type, TensorType):
        raise InvalidTypeError(f"the type of weight {name!r} must be a TensorType, not {type!r}")
    if not name:
        raise InvalidValueError("a weight needs a non-empty name")
    check_not_reserved(name)
    scope = current_scope()
    if scope is None:
        raise weight_outside_capture(name)
    # Where bodies are inlined, no calls are left to hold the prefixes.
    if is_placeholder and not scope.capture.allow_subgraphs:
        name = scope.prefix + name
    if type.device is not HOST:
        check_device(type.device)
    template = _declaration(name, type.dtype, type.shape, bool(is_placeholder))
    node = template.repeated(template.op, (), user_location())
    scope.graph.nodes.append(node)
    return traced(node.outputs[0], scope)


@lru_cache(maxsize=1024)
def _declaration(name: str, dtype: DType, shape: Shape, is_placeholder: bool) -> Node:
    """Cached, since a layer that is traced at each site declares the same weights each time."""
    return Node(Weight(name, TensorType(dtype, shape), is_placeholder), ())


def weight_outside_capture(name: str) -> CaptureError:
    return CaptureError(
        f"weight {name!r} has no data outside a capture; use it in a function that is given to "
        "compilation.compile(fn, weights=...)"
    )


def check_not_reserved(text: str) -> None:
    """Refuses a name or a prefix that could be taken for that of an unnamed weight."""
    if text.startswith(SNAPSHOT_PREFIX[0]):
        raise InvalidValueError(
            f"{text!r} starts with {SNAPSHOT_PREFIX[0]!r}, which is reserved for unnamed weights"
        )


def can_assign(base: Tensor, scope: Scope) -> bool:
    """Whether `base` is a value of this capture, and not memory that outlives it."""
    if base._traced_value is None:
        return scope.maker_of(base) is not None
    return not base.is_buffer and not base._is_weight


def assign(base: Tensor, value: Value, scope: Scope, by_subscript: bool) -> None:
    """Lets `base` stand for `value` from now on."""
    if not can_assign(base, scope) or (by_subscript and base._traced_value is None):
        raise not_writable(base)
    _note_write(base, scope, by_subscript)
    base._become(value, scope)


def invalidate(
    target: Tensor,
    reason: str,
    scope: Scope,
    result: Value | None = None,
    by_subscript: bool = False,
) -> None:
    """Makes each later read of `target` and its aliases raise, as they have missed a write.

    `result` is the value that the write has computed. A later check asks whether it was used.
    """
    base = target._base
    if not can_assign(base, scope):
        raise CaptureError(reason)
    _note_write(base, scope, by_subscript)
    base._become(Value(base.type, result.node if result else None), scope.invalid(reason))


def _note_write(base: Tensor, scope: Scope, by_subscript: bool) -> None:
    if earlier := scope.writes.get(base):
        before, by_subscript = earlier.before, by_subscript or earlier.by_subscript
    else:
        value = base._traced_value
        if value is not None and not (base._scope.why_invalid or scope.is_within(base._scope)):
            raise escaped(value, base._scope)
        owner = scope.maker_of(base) if value is None else base._scope
        assert owner is not None
        before = None if owner is scope else (value, owner, base._writes)
    scope.writes[base] = Write(before, by_subscript, user_location())
