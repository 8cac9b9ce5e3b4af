"""ONNX's types of 2 to 8 bits for which stagec has no dtype.

A tensor of such a type is held in a wider dtype that has all of its values. That is sound as long
as the tensor is only moved, cast or dequantized, so any other use is refused. Each node that needs
to know the true type gets a mark with it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from stagec.errors import UnsupportedError
from stagec.ir.dtypes import DType
from stagec.onnx.importer.ordering import sorted_nodes, subgraphs_of
from stagec.onnx.importer.precision import MOVING
from stagec.onnx.protos import node_name, text_of

_MARK = "stagec.narrow_type"
#: These take narrow tensors, and give others.
_READING = {"Cast", "DequantizeLinear", "GatherBlockQuantized", "Shape", "Size"}


class NarrowType(NamedTuple):
    code: int
    bits: int
    held_as: DType

    @property
    def name(self) -> str:
        return str(TensorProto.DataType.Name(self.code)).lower()

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(self.code)
        return dtype


_KINDS = {
    **{f"INT{bits}": (bits, DType.int8) for bits in (2, 4)},
    **{f"UINT{bits}": (bits, DType.uint8) for bits in (2, 4)},
    **{
        f"FLOAT8{x}": (8, DType.bfloat16)
        for x in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ", "E8M0")
    },
    "FLOAT4E2M1": (4, DType.bfloat16),
}
#: By their values of `TensorProto.DataType`.
NARROW_TYPES = {
    code: NarrowType(code, *_KINDS[name])
    for name, code in TensorProto.DataType.items()
    if name in _KINDS
}


def narrow_type_of(node: NodeProto) -> NarrowType | None:
    """The type of the codes that a node takes first, or that a `QuantizeLinear` gives."""
    marks = (int(entry.value) for entry in node.metadata_props if entry.key == _MARK)
    return NARROW_TYPES.get(next(marks, 0))


def mark_narrow_types(model: Any) -> None:
    """Follows the narrow tensors through a model's graphs and functions."""

    def follow(graph: Any, outputs: Sequence[str], outer: ChainMap[str, int]) -> None:
        stored = getattr(graph, "initializer", ())
        types = outer.new_child(
            {x.name: x.data_type for x in stored if x.data_type in NARROW_TYPES}
        )
        for _, node in sorted_nodes(graph.node):
            for inner in subgraphs_of(node):
                follow(inner, [entry.name for entry in inner.output], types)
            if code := _mark(node, [types.get(name, 0) for name in node.input]):
                types.update(dict.fromkeys(node.output, code))
        for name in filter(types.__contains__, outputs):
            kind = NARROW_TYPES[types[name]].name
            raise UnsupportedError(f"stagec has no dtype {kind} for the output {text_of(name)!r}")

    follow(model.graph, [entry.name for entry in model.graph.output], ChainMap())
    for function in model.functions:
        follow(function, function.output, ChainMap())


def _mark(node: NodeProto, inputs: Sequence[int]) -> int:
    """Marks a node whose `inputs` have these narrow types, or 0. Gives that of its outputs."""
    op_type, first, declared = node.op_type, next(filter(None, inputs), 0), _declared_type(node)
    if not first and not declared:
        return 0
    if op_type == "QuantizeLinear":
        own = given = declared or (inputs[2] if len(inputs) > 2 else 0)
    elif op_type in _READING:
        own, given = inputs[0], declared
    elif op_type in MOVING or op_type in ("Constant", "ConstantOfShape"):
        return first or declared
    else:
        kind = NARROW_TYPES[first or declared].name
        raise UnsupportedError(
            f"the {text_of(op_type)} node {node_name(node)!r} has a tensor of {kind}, "
            "which stagec can only move, cast and dequantize"
        )
    node.metadata_props.add(key=_MARK, value=str(own))
    return given


def _declared_type(node: NodeProto) -> int:
    """The narrow type that an attribute of the node asks for or has, or else 0."""
    for attribute in node.attribute:
        code = attribute.i if attribute.name in ("to", "output_dtype") else attribute.t.data_type
        if code in NARROW_TYPES:
            return int(code)
    return 0
