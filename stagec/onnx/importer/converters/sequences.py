"""Converters of sequences and optionals.

Neither is in the traced graph. A sequence has a fixed length, and is a Python list of tensors.
"""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.onnx.importer.converters.common import converts, part_count
from stagec.onnx.importer.converters.layout import split_into
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode

#: A converter's one output, which is a list.
_Sequence = tuple[list[Tensor]]


@converts("SequenceConstruct", "SequenceEmpty")
def sequence_construct(node: OnnxNode, *tensors: Tensor) -> _Sequence:
    return ([*tensors],)


@converts("SequenceAt")
def sequence_at(node: OnnxNode, sequence: list[Tensor], position: Tensor) -> Tensor:
    return sequence[int(node.number(position, "position"))]


@converts("SequenceLength")
def sequence_length(node: OnnxNode, sequence: list[Tensor]) -> Tensor:
    return F.full((), len(sequence), dtype=DType.int64)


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
def concat_from_sequence(node: OnnxNode, sequence: list[Tensor]) -> Tensor:
    return (F.stack if node["new_axis"] else F.concat)(sequence, axis=node["axis"])


@converts("SplitToSequence")
def split_to_sequence(node: OnnxNode, x: Tensor, parts: Tensor | None = None) -> _Sequence:
    axis = as_axis(node["axis"], x.ndim)
    if parts is not None and parts.ndim:
        return (split_into(x, axis, node.sizes(parts, "split")),)
    size, each = x.shape[axis], 1 if parts is None else node.number(parts, "split")
    count = part_count(node, dims.ceil_divide(size, each), "parts")
    pieces = split_into(x, axis, [dims.minimum(each, size - i * each) for i in range(count)])
    if parts is None and not node["keepdims"]:
        pieces = [F.squeeze(piece, axis) for piece in pieces]
    return (pieces,)


@converts("SequenceMap")
def sequence_map(
    node: OnnxNode, sequence: list[Tensor], *others: Tensor | list[Tensor]
) -> tuple[list[Tensor], ...]:
    columns = (x if isinstance(x, list) else [x] * len(sequence) for x in others)
    rows = [node["body"](*row) for row in zip(sequence, *columns, strict=True)]
    return tuple([row[output] for row in rows] for output in range(node.output_count))


class _Nothing(list[Tensor]):
    """An empty optional. Any other is just its element."""


_Optional = Tensor | list[Tensor] | None


def _is_present(x: _Optional) -> bool:
    return x is not None and not isinstance(x, _Nothing)


@converts("Optional")
def optional(node: OnnxNode, x: _Optional = None) -> tuple[_Optional]:
    return (_Nothing() if x is None else x,)


@converts("OptionalHasElement")
def has_element(node: OnnxNode, x: _Optional = None) -> Tensor:
    return F.full((), _is_present(x), dtype=DType.bool)


@converts("OptionalGetElement")
def get_element(node: OnnxNode, x: _Optional) -> tuple[_Optional]:
    if not _is_present(x):
        raise InvalidModelError("its input is empty")
    return (x,)
