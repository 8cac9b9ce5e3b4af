"""Converters of sequences and optionals.

A sequence of a fixed length is a Python list of tensors, and is not in the traced graph. It becomes
`Packed` once its length or a position in it depends on the run.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import as_axis
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.indices import replace_axis
from stagec.onnx.importer.cases import current_case
from stagec.onnx.importer.converters.common import converts, part_count
from stagec.onnx.importer.converters.layout import split_into
from stagec.onnx.importer.converters.loops import scan
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.forms import Form, NoCommonForm
from stagec.onnx.importer.node import OnnxNode
from stagec.onnx.importer.packed import Packed

_Sequence = list[Tensor] | Packed


def _for_position(node: OnnxNode, sequence: _Sequence, position: Tensor | None) -> _Sequence:
    """Packs a list if the position is not fixed, unless its tensors differ in rank."""
    if isinstance(sequence, list) and sequence and position is not None:
        with suppress(NoCommonForm):
            if node.known(position) is None:
                (part,) = Form.of(sequence).joined(Form.of([])).parts
                return Packed.of(sequence, *part)
    return sequence


@converts("SequenceConstruct", "SequenceEmpty")
def sequence_construct(node: OnnxNode, *tensors: Tensor) -> tuple[_Sequence]:
    return ([*tensors],)


@converts("SequenceAt")
def sequence_at(node: OnnxNode, sequence: _Sequence, position: Tensor) -> Tensor:
    sequence = _for_position(node, sequence, position)
    if isinstance(sequence, Packed):
        return sequence.at(position)
    return sequence[int(node.number(position, "position"))]


@converts("SequenceLength")
def sequence_length(node: OnnxNode, sequence: _Sequence) -> Tensor:
    length = sequence.length if isinstance(sequence, Packed) else len(sequence)
    return F.asarray(length, dtype=DType.int64)


@converts("SequenceInsert")
def insert(
    node: OnnxNode, sequence: _Sequence, x: Tensor, position: Tensor | None = None
) -> tuple[_Sequence]:
    sequence = _for_position(node, sequence, position)
    if isinstance(sequence, Packed):
        return (sequence.inserted(x, position),)
    at = len(sequence) if position is None else node.number(position, "position")
    return ([*sequence[:at], x, *sequence[at:]],)


@converts("SequenceErase")
def erase(node: OnnxNode, sequence: _Sequence, position: Tensor | None = None) -> tuple[_Sequence]:
    sequence = _for_position(node, sequence, position)
    if isinstance(sequence, Packed):
        return (sequence.erased(position),)
    rest = [*sequence]
    del rest[-1 if position is None else node.number(position, "position")]
    return (rest,)


@converts("ConcatFromSequence")
def concat_from_sequence(node: OnnxNode, sequence: _Sequence) -> Tensor:
    if isinstance(sequence, Packed):
        return sequence.joined(node["axis"], bool(node["new_axis"]))
    return (F.stack if node["new_axis"] else F.concat)(sequence, axis=node["axis"])


@converts("SplitToSequence")
def split_to_sequence(node: OnnxNode, x: Tensor, parts: Tensor | None = None) -> tuple[_Sequence]:
    axis = as_axis(node["axis"], x.ndim)
    if parts is not None and parts.ndim:
        return (split_into(x, axis, node.sizes(parts, "split")),)
    size, each = x.shape[axis], 1 if parts is None else node.size(parts, "split")
    keeps_axis = parts is not None or node["keepdims"]
    if each == 1 and not isinstance(size, int):
        shape = replace_axis(x.shape, axis, 1) if keeps_axis else replace_axis(x.shape, axis)
        return (Packed.of_rows(views.reshaped(F.moveaxis(x, axis, 0), (size, *shape))),)
    count = part_count(node, dims.ceil_divide(size, each), "parts")
    pieces = split_into(x, axis, [dims.minimum(each, size - i * each) for i in range(count)])
    return (pieces if keeps_axis else [F.squeeze(piece, axis) for piece in pieces],)


@converts("SequenceMap")
def sequence_map(node: OnnxNode, *inputs: Tensor | _Sequence) -> tuple[_Sequence, ...]:
    def mapped(number: Tensor, *done: _Sequence) -> list[_Sequence]:
        row = (x if isinstance(x, Tensor) else sequence_at(node, x, number) for x in inputs)
        return [insert(node, *pair)[0] for pair in zip(done, node["body"](*row), strict=False)]

    results: list[Any] = [[] for _ in range(node.output_count)]
    if isinstance(inputs[0], Packed):
        return tuple(scan(node, mapped, results, inputs[0].length))
    for number in range(len(inputs[0])):
        with current_case().within(number):
            results = mapped(F.asarray(number), *results)
    return tuple(results)


class _Nothing(list[Tensor]):
    """An empty optional. Any other is just its element."""


_Optional = Tensor | _Sequence | None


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
