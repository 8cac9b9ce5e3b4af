"""Sequences whose length is fixed. They are Python lists, and leave nothing in the graph."""

from __future__ import annotations

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.tensor import Tensor
from stagec.functional.arguments import as_axis
from stagec.onnx.converters.creation import as_vector
from stagec.onnx.converters.layout import split_into
from stagec.onnx.converters.table import Table
from stagec.onnx.node import OnnxNode

converts = Table()

#: A converter's one output, which is a list.
_Sequence = tuple[list[Tensor]]


@converts("SequenceConstruct", "SequenceEmpty")
def construct(node: OnnxNode, *tensors: Tensor) -> _Sequence:
    return ([*tensors],)


@converts("SequenceAt")
def entry(node: OnnxNode, sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[int(node.number(position, "position"))]


@converts("SequenceLength")
def length(node: OnnxNode, sequence: list[Tensor]) -> Tensor:
    return F.reshape(as_vector([len(sequence)]), ())


@converts("SequenceInsert")
def insert(
    node: OnnxNode, sequence: list[Tensor], x: Tensor, position: Tensor | None = None
) -> _Sequence:
    at = len(sequence) if position is None else node.number(position, "position")
    return ([*sequence[:at], x, *sequence[at:]],)


@converts("SequenceErase")
def erase(node: OnnxNode, sequence: list[Tensor], position: Tensor | None = None) -> _Sequence:
    rest = [*sequence]
    del rest[-1 if position is None else node.number(position, "position")]
    return (rest,)


@converts("ConcatFromSequence")
def join(node: OnnxNode, sequence: list[Tensor]) -> Tensor:
    return (F.stack if node["new_axis"] else F.concat)(sequence, axis=node["axis"])


@converts("SplitToSequence")
def split(node: OnnxNode, x: Tensor, parts: Tensor | None = None) -> _Sequence:
    axis = as_axis(node["axis"], x.ndim)
    if parts is not None and parts.ndim:
        return (split_into(x, axis, node.sizes(parts, "split")),)
    size, each = x.shape[axis], 1 if parts is None else node.number(parts, "split")
    if not isinstance(size, int):
        raise UnsupportedError("the number of its parts is dynamic; fix it with dims=")
    pieces = split_into(x, axis, [min(each, size - start) for start in range(0, size, each)])
    return (
        [F.squeeze(x, axis) for x in pieces] if parts is None and not node["keepdims"] else pieces,
    )
