"""Types and tensors as ONNX spells them, and the pruning of its nodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from stagec.ir.dims import Size
from stagec.ir.types import ShapedType
from stagec.onnx.importer.files import code_of


def value_info(name: str, type: ShapedType) -> ValueInfoProto:
    """A named dim keeps its name, and a derived one is named by its formula."""
    shape = [_dimension(size) for size in type.shape]
    return helper.make_tensor_value_info(name, code_of(type.dtype), shape)


def _dimension(size: Size) -> int | str:
    return size if isinstance(size, int) else size.name or str(size)


def tensor(type: ShapedType, **fields: object) -> TensorProto:
    return TensorProto(data_type=code_of(type.dtype), dims=map(int, type.shape), **fields)


def reads(node: NodeProto) -> Iterator[str]:
    """The names that a node reads, itself or in the graphs that it holds."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def live(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(reads(node))
    return kept[::-1]
