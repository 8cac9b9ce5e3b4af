"""Tensors as `tensor` types and buffers as `memref` types, with their symbolic sizes spelled out.

tensor<?x4xf32, ["batch", 4]>    memref<?x4xf32, {shape = ["batch", 4]}>
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from mlir import ir

from stagec.errors import ParseError
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.graph import Value
from stagec.ir.mlir.attributes import (
    named_attributes,
    read_attribute,
    read_dtype,
    write_attribute,
    write_dtype,
)
from stagec.ir.mlir.sizes import SizeWriter
from stagec.ir.op import SHAPE
from stagec.ir.types import BufferType, ShapedType, TensorType


def _mlir_shape(type: ShapedType) -> list[int]:
    dynamic = ir.ShapedType.get_dynamic_size()
    return [size if isinstance(size, int) else dynamic for size in type.shape]


def write_type(type: ShapedType, sizes: SizeWriter) -> Any:
    """The MLIR type of a tensor or a buffer."""
    element = write_dtype(type.dtype)
    spelled = None if type.is_static else write_attribute(type.shape, SHAPE, sizes)
    if isinstance(type, TensorType):
        return ir.RankedTensorType.get(_mlir_shape(type), element, spelled)
    space = None if spelled is None else ir.DictAttr.get({"shape": spelled})
    return ir.MemRefType.get(_mlir_shape(type), element, memory_space=space)


def read_type(mlir_type: Any, bounded: Mapping[str, Dim]) -> ShapedType:
    """The inverse of `write_type`."""
    cls: type[ShapedType]
    if isinstance(mlir_type, ir.RankedTensorType):
        cls, spelled = TensorType, mlir_type.encoding
    elif isinstance(mlir_type, ir.MemRefType):
        cls, spelled = BufferType, _buffer_shape(mlir_type)
    else:
        raise ParseError(f"{mlir_type} is neither a ranked tensor nor a memref")
    if spelled is None and not mlir_type.has_static_shape:
        raise ParseError(
            f'a `?` in {mlir_type} has no name; spell it out, as in tensor<?x4xf32, ["n", 4]>'
            ' or memref<?x4xf32, {shape = ["n", 4]}>'
        )
    shape = mlir_type.shape if spelled is None else read_attribute(spelled, SHAPE, bounded)
    result = cls(read_dtype(mlir_type.element_type), shape)
    if _mlir_shape(result) != mlir_type.shape:
        raise ParseError(f"the two shapes in {mlir_type} differ")
    return result


def _buffer_shape(memref: Any) -> Any:
    row_major = ir.AffineMapAttr.get(ir.AffineMap.get_identity(memref.rank))
    if memref.layout != row_major:
        raise ParseError(f"a buffer is row-major, so {memref} cannot have a layout")
    space = memref.memory_space
    if space is None:
        return None
    if not isinstance(space, ir.DictAttr) or list(named_attributes(space)) != ["shape"]:
        raise ParseError(f"the memory space of {memref} may only be {{shape = [...]}}")
    return space["shape"]


class TypeReader:
    """Reads the types of one module, each only once, and checks them against the inferred ones."""

    def __init__(self, bounded: Mapping[str, Dim]) -> None:
        self.read = cache(partial(read_type, bounded=bounded))

    def check_restated(self, operation: Any) -> None:
        """Demands that a capture or a retype changes no more than sizes."""
        old, new = self.read(operation.operands[0].type), self.read(operation.result.type)
        if not _differ_only_in_sizes(old, new):
            raise ParseError(f"{operation.name} may change only sizes, not {old!r} to {new!r}")

    def compare(self, subject: str, values: Sequence[Value], types: list[Any]) -> None:
        """Demands that `values` have the MLIR `types`."""
        actual = [value.type for value in values]
        declared = [self.read(type) for type in types]
        if len(actual) != len(declared) or not all(map(_agree, actual, declared)):
            actual_text, declared_text = (", ".join(map(str, each)) for each in (actual, declared))
            raise ParseError(f"{subject} ({actual_text}), not the declared ({declared_text})")


def _agree(actual: ShapedType, declared: ShapedType) -> bool:
    """A size has many spellings, and a module's writer may have simplified it otherwise."""
    is_alike = _differ_only_in_sizes(actual, declared)
    return is_alike and all(map(dims.probably_equal, actual.shape, declared.shape))


def _differ_only_in_sizes(first: ShapedType, second: ShapedType) -> bool:
    return (type(first), first.dtype, first.rank) == (type(second), second.dtype, second.rank)
