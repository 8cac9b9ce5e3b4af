"""How functions make ops: as nodes of the current capture, or as pending ones outside it."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, user_location
from stagec.frontend.lazy.operations import record
from stagec.frontend.storage import snapshot_of
from stagec.frontend.tensor import (
    Tensor,
    check_device,
    concrete,
    made_in,
    not_writable,
    placeless,
    traced,
)
from stagec.frontend.tracing.capture import Scope, current_scope, unknown_dim
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim, Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node, Value
from stagec.ir.op import Op
from stagec.ir.ops import SNAPSHOT_PREFIX, BufferLoad, Constant, DimValue, Elementwise, Weight
from stagec.ir.types import HOST, BufferType, DeviceRef, TensorType, as_size
from stagec.runtime.arrays.host import is_array
from stagec.runtime.arrays.placement import memory_in


def is_capturing() -> bool:
    """Whether this thread is tracing a function."""
    return current_scope() is not None


def emit(op: Op, *operands: Tensor, device: DeviceRef | None = None) -> Tensor:
    """The only output of `op`."""
    if device is not None:
        check_device(device)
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


def read(tensor: Tensor, scope: Scope) -> Value:
    """The value of `tensor` in the graph of `scope`; for a buffer, what it holds now."""
    value = tensor._value_in(scope)
    if isinstance(value.type, BufferType):
        return scope.graph.add(BufferLoad(), (value,), user_location()).output
    return value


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


def constant(number: float, dtype: DType, device: DeviceRef | None = None) -> Tensor:
    """`number` as a scalar of `dtype`."""
    try:
        op = Constant.scalar(number, dtype)
    except (OverflowError, ValueError):
        raise InvalidValueError(f"{number!r} does not fit in {dtype}") from None
    tensor = emit(op, device=device)
    tensor._is_number = False  # It may be what `zeros(())` gives.
    return tensor


def size_as_tensor(size: Dim | Condition) -> Tensor:
    """A dim as an int64 scalar, or a comparison of dims as a bool scalar."""
    if isinstance(size, Dim):
        return emit(DimValue(resolve_size(size)))
    margin = emit(DimValue(resolve_size(size.margin)))
    return emit(Elementwise("greater_equal"), margin, constant(0, DType.int64))


def resolve_size(size_like: object) -> Size:
    """The size that an int, a name or a `Dim` stands for, with the bounds of the capture's dims."""
    size = as_size(size_like)
    if isinstance(size, int):
        return size
    scope = current_scope()
    if scope is None:
        raise unknown_dim(next(iter(dims.symbols(size))))
    return scope.capture.resolve(size)


def constant_external(name: str, type: TensorType, is_placeholder: bool = False) -> Tensor:
    """A weight, whose data is bound by name when the program is compiled.

    A placeholder's name is appended to the prefixes of all enclosing sites of shared bodies. Any
    other weight keeps its name, and so is the same at every site.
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
        raise CaptureError(
            f"weight {name!r} has no data outside a capture; use it in a function that is given "
            "to compilation.compile(fn, weights=...)"
        )
    full_name = scope.inlined_prefix + name if is_placeholder else name
    if type.device is not HOST:
        check_device(type.device)
    model = _declaration(full_name, type.dtype, type.shape, bool(is_placeholder))
    node = model.repeated(model.op, (), user_location())
    scope.graph.nodes.append(node)
    return traced(node.outputs[0], scope)


@lru_cache(maxsize=1024)
def _declaration(name: str, dtype: DType, shape: Shape, is_placeholder: bool) -> Node:
    """Cached, since a layer that is traced at each site declares the same weights each time."""
    return Node(Weight(name, TensorType(dtype, shape), is_placeholder), ())


def check_not_reserved(text: str) -> None:
    """Refuses a name or a prefix that could be taken for that of an unnamed weight."""
    if text.startswith(SNAPSHOT_PREFIX[0]):
        raise InvalidValueError(
            f"{text!r} starts with {SNAPSHOT_PREFIX[0]!r}, which is reserved for unnamed weights"
        )
