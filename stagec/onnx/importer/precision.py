"""Decides where 16-bit floats are rounded.

Ops on them compute in float32. A float16 result stays in float32 for the next op, as it does in
ONNX Runtime on a CPU, with which models are checked: the squares of a norm would overflow float16.
A bfloat16 result is rounded after each node, as in PyTorch. On a GPU, ONNX Runtime gives its
matmuls float16, so their operands are marked with `MayRound`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.dtypes import DType

T = TypeVar("T")

#: These may append to a KV cache. `attach_kv_cache` needs the cache that the graph returns to be
#: the tensor that attention reads, so no cast may lie between the two.
_APPENDING = frozenset({"Concat", "TensorScatter"})
#: These lose nothing in 16 bits, so a weight or a cache that passes through them stays small.
MOVING = _APPENDING | {
    "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "Pad", "Reshape", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND",
    "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
}  # fmt: skip
#: These multiply their first two inputs as matrices.
_CONTRACTING = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})


@dataclass(frozen=True)
class Unrounded(Generic[T]):
    """A value that the model calls float16, while it is still in float32."""

    wide: T


def rounded(x: Any) -> Any:
    """`x` in the dtype that the model gives it."""
    return convert(x.wide, DType.float16) if isinstance(x, Unrounded) else x


def unrounded(x: Any) -> Any:
    """`x` in the dtype that it has been computed in."""
    return x.wide if isinstance(x, Unrounded) else x


def dtype_in_model(x: object) -> DType | None:
    if isinstance(x, Unrounded):
        return DType.float16
    return x.dtype if isinstance(x, Tensor) else None


def as_outputs(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def convert_with_precision(
    converter: Callable[..., Any], schema: Any, inputs: Sequence[Any], is_returned: bool
) -> list[Any]:
    """The outputs of a built-in converter. `is_returned` says that the graph gives one of them."""
    op_type, is_wide = schema.name, any(isinstance(x, Unrounded) for x in inputs)
    if op_type in ("Cast", "CastLike"):
        y = converter(unrounded(inputs[0]), *map(rounded, inputs[1:]))
        return [inputs[0] if y.dtype is dtype_in_model(inputs[0]) else y]
    stays_narrow = (op_type in MOVING and not is_wide) or (op_type in _APPENDING and is_returned)
    # Attention computes in float32 by itself, and ONNX Runtime gives it float16 on a CPU too.
    if stays_narrow or op_type == "Attention" or not can_widen(schema, inputs):
        return as_outputs(converter(*map(rounded, inputs)))
    if op_type in _CONTRACTING and len(inputs) > 1:
        inputs = [*map(_as_factor, inputs[:2]), *inputs[2:]]
    return in_float32(converter, schema, inputs)


def _as_factor(x: Any) -> Any:
    return Unrounded(emit(ops.MayRound(), x.wide)) if isinstance(x, Unrounded) else x


def can_widen(schema: Any, inputs: Sequence[Any]) -> bool:
    """Whether an input has 16-bit floats, and each output that may have them follows an input."""
    dtypes = _dtypes(schema, inputs)
    return any(dtype.is_half for dtype in dtypes.values()) and all(
        formal.is_homogeneous
        and (formal.type_str in dtypes or not any("(float16" in type for type in formal.types))
        for formal in schema.outputs
    )


def in_float32(function: Callable[..., Any], schema: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of `function`, which gets float32 in place of 16-bit floats."""
    dtypes, outputs = _dtypes(schema, inputs), as_outputs(function(*map(_widened, inputs)))
    pairs = zip(outputs, _type_names(schema.outputs), strict=False)
    return [_narrowed(y, dtypes.get(name)) for y, name in pairs]


def _widened(x: Any) -> Any:
    return convert(x, x.dtype.widened) if isinstance(x, Tensor) else unrounded(x)


def _narrowed(y: Tensor | None, dtype: DType | None) -> Any:
    if y is None or dtype is None or not dtype.is_half:
        return y
    return Unrounded(y) if dtype is DType.float16 else convert(y, dtype)


def _dtypes(schema: Any, inputs: Sequence[Any]) -> dict[str, DType]:
    """The dtype that the inputs give to each type variable of an op, such as `T`."""
    pairs = zip(_type_names(schema.inputs), map(dtype_in_model, inputs), strict=False)
    return {name: dtype for name, dtype in pairs if dtype is not None}


def _type_names(formals: Sequence[Any]) -> Iterator[str]:
    """The type variable of each parameter. The last repeats, as it may be variadic."""
    names = [formal.type_str for formal in formals]
    return itertools.chain(names, itertools.cycle(names[-1:]))
