"""Reads a model's file, and checks the tensors that it stores. Their data is read on demand."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from stagec.errors import InvalidTypeError, StagecError
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.onnx.importer.errors import InvalidModelError, naming_in_errors
from stagec.onnx.importer.narrow_types import NARROW_TYPES
from stagec.onnx.importer.schemas import dtype_of
from stagec.runtime.arrays.host import array_of_bytes
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.weights.readers import MappedFile
from stagec.support.files import as_path, reason_of
from stagec.support.formats import Format, check_input, format_by_content

#: Protocol buffers hold no more than this.
_MOST_BYTES = 2**31


class ModelSource:
    """A model from a path, a `ModelProto` or its bytes, and the files of its external data."""

    def __init__(self, source: object, data_folder: str | os.PathLike[str] | None = None) -> None:
        #: External data may lie only in these folders, and its locations are relative to the first.
        self._folders = [] if data_folder is None else [as_path(data_folder).absolute()]
        self._data_files: dict[str, MappedFile] = {}
        #: What errors and the locations of nodes call the model.
        self.label = "the model"
        #: The files that have been opened so far.
        self.paths: list[Path] = []
        if isinstance(source, onnx.ModelProto):
            self.model = copy.deepcopy(source)  # The user may change it before we read its weights.
        elif isinstance(source, bytes | bytearray | memoryview):
            self.model = _parse(bytes(source), self.label)
        elif isinstance(source, str | os.PathLike):
            path = as_path(source)
            self.model = _parse(_read(path), repr(str(path)))
            self.label, self.paths = path.name, [path]
            # If the path is a link, the data may also lie beside its target.
            self._folders = self._folders or [path.absolute().parent, path.resolve().parent]
        else:
            kind = type(source).__name__
            raise InvalidTypeError(f"a path or a ModelProto is needed, not a {kind}")
        if not self.model.HasField("graph") or not self.model.opset_import:
            raise InvalidModelError(
                f"{self.label} is no whole ONNX model: it lacks a graph or an opset"
            )

    def data_file(self, location: str) -> MappedFile:
        """A file of external data, which is opened only once."""
        if location not in self._data_files:
            with _reading(f"its data file {location!r}"):
                file = self._data_files[location] = MappedFile(self._find(location))
            self.paths.append(file.path)
        return self._data_files[location]

    def _find(self, location: str) -> Path:
        if not self._folders:
            raise InvalidModelError(
                f"its data is in the file {location!r}; load the model by its path, or pass "
                "data_folder="
            )
        relative, link = PurePosixPath(location), self._folders[0] / location
        path = link.resolve()
        is_inside = any(_belongs_to(path, folder.resolve()) for folder in self._folders)
        if relative.is_absolute() or ".." in relative.parts or not is_inside:
            raise InvalidModelError(f"its data path {location!r} leaves the model's folder")
        if not path.exists() or format_by_content(path) is Format.LFS_POINTER:
            check_input(link, "its data file", InvalidModelError)  # Data may look like any format.
        if not path.is_file():
            raise InvalidModelError(f"its data file {str(path)!r} is missing, or is no plain file")
        return path


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    """Turns the errors of the file system, and of a path that is malformed, into ours."""
    try:
        yield
    except StagecError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InvalidModelError(f"{subject} cannot be read: {reason_of(error)}") from error


def _read(path: Path) -> bytes:
    check_input(path, "an ONNX model", InvalidModelError, Format.ONNX)
    with _reading(repr(str(path))):
        if path.exists() and not path.is_file():
            raise InvalidModelError(f"{str(path)!r} is not a file")
        if path.stat().st_size > _MOST_BYTES:
            raise InvalidModelError(f"{str(path)!r} is over 2 GB, which no ONNX file can be")
        return read_whole(path)


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except (DecodeError, ValueError):
        raise InvalidModelError(f"{label} is no ONNX model, or is truncated or damaged") from None


def _belongs_to(file: Path, folder: Path) -> bool:
    """Whether `file` lies in `folder`, or in the store of a cache that holds `folder`.

    The files of a hub's cache are links into `blobs/` or `blobs/xx/`.
    """
    caches = (store.parent for store in file.parents[:2] if store.name == "blobs")
    return file.is_relative_to(folder) or any(map(folder.is_relative_to, caches))


class StoredTensor:
    """A `TensorProto` whose place and size have been checked."""

    def __init__(self, proto: onnx.TensorProto, name: str, source: ModelSource) -> None:
        self.name, self._proto = name, proto
        self._place: tuple[MappedFile, int] | None = None
        with naming_in_errors(f"the tensor {name!r}"):
            narrow = self._narrow = NARROW_TYPES.get(proto.data_type)
            self.dtype = narrow.held_as if narrow else dtype_of(proto.data_type)
            self.shape = tuple(proto.dims)
            self.type = TensorType(self.dtype, self.shape)
            bits = narrow.bits if narrow else 8 * self.dtype.itemsize
            self._nbytes = -(-math.prod(self.shape) * bits // 8)
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                self._place = self._locate({e.key: e.value for e in proto.external_data}, source)
            elif not proto.HasField("raw_data") or len(proto.raw_data) != self._nbytes:
                self.read()  # Only reading tells whether the data fits the type.

    def _locate(self, entries: dict[str, str], source: ModelSource) -> tuple[MappedFile, int]:
        file = source.data_file(entries.get("location", ""))
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", self._nbytes))
        except ValueError:
            raise InvalidModelError("its offset or its length is no number") from None
        if length != self._nbytes:
            raise InvalidModelError(f"its data has {length} bytes, which do not fit {self.type}")
        if not 0 <= offset <= file.size - length:
            raise InvalidModelError(
                f"its {length} bytes from {offset} on lie outside {str(file.path)!r}, "
                f"which has {file.size}; the file may be truncated"
            )
        return file, offset

    def read(self) -> Array:
        """A read-only array, which this object does not keep."""
        try:
            if self._narrow:
                data = self._widened().ravel().view(np.uint8).data
            elif self._place is None:
                data = onnx.numpy_helper.to_array(self._proto).ravel().view(np.uint8).data
            else:
                data = self._place[0].view(self._place[1], self._nbytes)
            return array_of_bytes(data, self.dtype, self.shape)
        except StagecError:
            raise
        except (ValueError, TypeError):
            raise InvalidModelError(f"its data does not fill {self.type}") from None

    def _widened(self) -> Array:
        """The elements of a narrow type, in the dtype that they are held as."""
        proto = self._proto
        if self._place is not None:
            data = bytes(self._place[0].view(self._place[1], self._nbytes))
            proto = onnx.TensorProto(data_type=proto.data_type, dims=self.shape, raw_data=data)
        elements: Array = onnx.numpy_helper.to_array(proto).astype(self.dtype.dtype)
        return elements
