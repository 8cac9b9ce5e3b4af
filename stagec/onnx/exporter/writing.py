"""Puts a model and its weights together, reading one weight at a time.

Protobuf serializes only whole messages, which would take two copies of all the weights. So the
three fields that enclose a weight's bytes are framed here, from sizes that the types tell.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from stagec.graph.errors import InvalidArgumentError
from stagec.onnx.exporter import protos
from stagec.onnx.exporter.model import Draft, Initializer
from stagec.runtime.arrays.host import dense
from stagec.support.files import replacing

#: Protobuf reads no message of more bytes.
LARGEST_MESSAGE = 2**31 - 1
#: A weight of this size or more starts at a multiple of it, so that any system can map it.
_MAPPING_GRAIN = 2**16
_ALIGNMENT = 64


def in_memory(draft: Draft) -> ModelProto:
    _check_fits(draft, "write it with export_onnx()")
    for item in draft.initializers:
        stored = protos.tensor(item.type, name=item.name, raw_data=item.read().tobytes())
        draft.model.graph.initializer.append(stored)
    return draft.model


def write(draft: Draft, path: Path, is_external: bool | None) -> None:
    """Writes the model, and maybe its data file. Unless both are complete, nothing changes."""
    if is_external is None:
        is_external = _size(draft) > LARGEST_MESSAGE
    if not (is_external and draft.initializers):
        _check_fits(draft, "leave save_as_external_data at None, or set it to True")
        with replacing(path) as file:
            _write_whole(draft, file)
        return
    data_path = path.parent / f"{path.name}.data"
    if path.is_symlink() and not data_path.is_symlink():
        raise InvalidArgumentError(
            f"{str(path)!r} is a link; give the path of the file itself, so that its data lies "
            "beside it"
        )
    with replacing(path) as file, replacing(data_path) as data:
        for item in draft.initializers:
            draft.model.graph.initializer.append(_write_external(item, data, data_path.name))
        file.write(draft.model.SerializeToString())
        file.flush()


def _check_fits(draft: Draft, remedy: str) -> None:
    if (size := _size(draft)) > LARGEST_MESSAGE:
        raise InvalidArgumentError(
            f"the model takes {size} bytes, but one ONNX message holds at most 2 GiB; {remedy}"
        )


def _size(draft: Draft) -> int:
    """The bytes of the model with its weights inside, or up to ten more."""
    return int(draft.model.ByteSize()) + _stored_size(draft.initializers) + 10


def _stored_size(initializers: Sequence[Initializer]) -> int:
    return sum(len(_header(item)) + int(item.type.nbytes) for item in initializers)


def _write_whole(draft: Draft, file: BinaryIO) -> None:
    graph = draft.model.graph.SerializeToString()
    draft.model.ClearField("graph")
    length = len(graph) + _stored_size(draft.initializers)
    file.write(draft.model.SerializeToString())
    file.write(_field(ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
    for item in draft.initializers:
        file.write(_header(item))
        _write_data(item, file)


def _header(item: Initializer) -> bytes:
    """All of an initializer of a graph that comes before its data."""
    length = int(item.type.nbytes)
    fields: bytes = protos.tensor(item.type, name=item.name).SerializeToString()
    fields += _field(TensorProto.RAW_DATA_FIELD_NUMBER, length)
    return _field(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + length) + fields


def _field(number: int, length: int) -> bytes:
    """What precedes a field of `length` bytes."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(number: int) -> bytes:
    rest = number >> 7
    return bytes([number & 0x7F | 0x80]) + _varint(rest) if rest else bytes([number])


def _write_external(item: Initializer, file: BinaryIO, location: str) -> TensorProto:
    stored, length = protos.tensor(item.type, name=item.name), int(item.type.nbytes)
    if length:
        file.write(
            bytes(-file.tell() % (_MAPPING_GRAIN if length >= _MAPPING_GRAIN else _ALIGNMENT))
        )
        stored.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": file.tell(), "length": length}.items():
            stored.external_data.add(key=key, value=str(value))
        _write_data(item, file)
    return stored


def _write_data(item: Initializer, file: BinaryIO) -> None:
    file.write(dense(item.read()).reshape(-1).view(np.uint8).data)
