"""Puts a model and its weights together, reading one weight at a time.

Protobuf serializes only whole messages, which would take two copies of all the weights. So the
headers of the three fields that enclose a weight's bytes (graph, initializer and raw data) are
encoded here, from the sizes that the types give.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from stagec.errors import InvalidArgumentError
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.onnx.protos import tensor_proto
from stagec.runtime.arrays.host import dense
from stagec.support.files import replacing

#: Protobuf reads no message of more bytes.
LARGEST_MESSAGE = 2**31 - 1
#: A weight of this size or more starts at a multiple of it, so that any system can map it.
_MAPPING_GRAIN = 2**16
_ALIGNMENT = 64
#: Protobuf's wire type for a field of bytes, or for a nested message.
_LENGTH_DELIMITED = 2
_LONGEST_VARINT = 10


class Initializer(NamedTuple):
    """A weight or a constant whose data has not been read yet."""

    name: str
    type: TensorType
    read: Callable[[], Array]

    def header(self) -> bytes:
        """The bytes that come before its data in a serialized graph."""
        length = int(self.type.nbytes)
        fields: bytes = tensor_proto(self.type, name=self.name).SerializeToString()
        fields += _field_header(TensorProto.RAW_DATA_FIELD_NUMBER, length)
        return _field_header(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + length) + fields

    def write_data(self, file: BinaryIO) -> None:
        file.write(dense(self.read()).reshape(-1).view(np.uint8).data)

    def write_external(self, file: BinaryIO, location: str) -> TensorProto:
        """Appends the data to a data file, and gives the tensor that refers to it."""
        tensor, length = tensor_proto(self.type, name=self.name), int(self.type.nbytes)
        if length:
            alignment = _MAPPING_GRAIN if length >= _MAPPING_GRAIN else _ALIGNMENT
            file.write(bytes(-file.tell() % alignment))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", location), ("offset", file.tell()), ("length", length):
                tensor.external_data.add(key=key, value=str(value))
            self.write_data(file)
        return tensor


class ExportedModel(NamedTuple):
    """A model that still lacks its initializers. It can be converted or written only once."""

    proto: ModelProto
    initializers: list[Initializer]

    def to_proto(self) -> ModelProto:
        """The whole model in memory."""
        self._check_fits("write it with export_onnx()")
        for name, type, read in self.initializers:
            tensor = tensor_proto(type, name=name, raw_data=read().tobytes())
            self.proto.graph.initializer.append(tensor)
        return self.proto

    def write(self, path: Path, is_external: bool | None) -> None:
        """Writes the model, and maybe its data file. Unless both are complete, nothing changes."""
        if is_external is None:
            is_external = self._size() > LARGEST_MESSAGE
        if is_external and self.initializers:
            self._write_two_files(path)
        else:
            self._write_one_file(path)

    def _write_one_file(self, path: Path) -> None:
        self._check_fits("leave save_as_external_data at None, or set it to True")
        graph = self.proto.graph.SerializeToString()
        self.proto.ClearField("graph")
        length = len(graph) + self._size_of_initializers()
        with replacing(path) as file:
            file.write(self.proto.SerializeToString())
            file.write(_field_header(ModelProto.GRAPH_FIELD_NUMBER, length) + graph)
            for initializer in self.initializers:
                file.write(initializer.header())
                initializer.write_data(file)

    def _write_two_files(self, path: Path) -> None:
        data_path = path.parent / f"{path.name}.data"
        if path.is_symlink() and not data_path.is_symlink():
            raise InvalidArgumentError(
                f"{str(path)!r} is a link; give the path of the file itself, so that its data lies "
                "beside it"
            )
        with replacing(path) as file, replacing(data_path) as data_file:
            for initializer in self.initializers:
                tensor = initializer.write_external(data_file, data_path.name)
                self.proto.graph.initializer.append(tensor)
            file.write(self.proto.SerializeToString())
            file.flush()

    def _check_fits(self, remedy: str) -> None:
        if (size := self._size()) > LARGEST_MESSAGE:
            raise InvalidArgumentError(
                f"the model takes {size} bytes, but one ONNX message holds at most 2 GiB; {remedy}"
            )

    def _size(self) -> int:
        """A bound on the bytes with the weights inside, which also lengthen the graph's header."""
        return int(self.proto.ByteSize()) + self._size_of_initializers() + _LONGEST_VARINT

    def _size_of_initializers(self) -> int:
        return sum(len(x.header()) + int(x.type.nbytes) for x in self.initializers)


def _field_header(number: int, length: int) -> bytes:
    """The tag and the length that precede a field of `length` bytes."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first. A byte's top bit says that another follows."""
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
