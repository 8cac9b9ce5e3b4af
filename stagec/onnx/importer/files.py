"""Reads a model's file, and checks the tensors that it stores. Their data is read on demand."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from stagec.errors import InvalidTypeError, StagecError
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.schemas import dtype_of
from stagec.runtime.arrays.host import array_of_bytes
from stagec.runtime.arrays.memory import read_whole
from stagec.runtime.weights.readers import MappedFile
from stagec.support.files import as_path, reason_of
from stagec.support.formats import Format, check_input, format_by_content

#: Protocol buffers hold no more than this.
_MOST_BYTES = 2**31


class ModelSource(NamedTuple):
    """A model that has been read, and where it came from."""

    #: Our own copy, which the user cannot change.
    model: onnx.ModelProto
    #: What locations call the model.
    label: str
    files: DataFiles
    path: Path | None


def read_model(source: object, data_folder: str | os.PathLike[str] | None = None) -> ModelSource:
    """The model that a path, a `ModelProto` or its bytes give. External data is not read."""
    folders: tuple[Path, ...] = () if data_folder is None else (as_path(data_folder).absolute(),)
    path = None
    if isinstance(source, onnx.ModelProto):
        model, label = copy.deepcopy(source), "the model"  # Its weights are read later.
    elif isinstance(source, bytes | bytearray | memoryview):
        model, label = _parse(bytes(source), "the model"), "the model"
    elif isinstance(source, str | os.PathLike):
        path = as_path(source)
        model, label = _parse(_read(path), repr(str(path))), path.name
        folders = folders or (path.absolute().parent, path.resolve().parent)
    else:
        raise InvalidTypeError(f"a path or a ModelProto is needed, not a {type(source).__name__}")
    if not model.HasField("graph") or not model.opset_import:
        raise InvalidModelError(f"{label} is no whole ONNX model: it lacks a graph or an opset")
    return ModelSource(model, label, DataFiles(folders), path)


def _read(path: Path) -> bytes:
    check_input(path, "an ONNX model", InvalidModelError, Format.ONNX)
    try:
        if path.exists() and not path.is_file():
            raise InvalidModelError(f"{str(path)!r} is not a file")
        if path.stat().st_size > _MOST_BYTES:
            raise InvalidModelError(f"{str(path)!r} is over 2 GB, which no ONNX file can be")
        return read_whole(path)
    except InvalidModelError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidModelError(f"{str(path)!r} cannot be read: {reason_of(error)}") from error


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


class DataFiles:
    """Opens the files of external data, each once. None may lie outside `folders`.

    Locations are relative to the first folder. If the model is a link, the second holds its target.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._open: dict[str, MappedFile] = {}

    @property
    def paths(self) -> list[Path]:
        """The files that have been opened."""
        return [file.path for file in self._open.values()]

    def open(self, location: str) -> MappedFile:
        if location not in self._open:
            try:
                self._open[location] = MappedFile(self._find(location))
            except StagecError:
                raise
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                message = f"its data file {location!r} cannot be read: {reason_of(error)}"
                raise InvalidModelError(message) from error
        return self._open[location]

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


class StoredTensor:
    """A `TensorProto` whose place and size have been checked."""

    def __init__(self, proto: onnx.TensorProto, name: str, files: DataFiles) -> None:
        self.name, self._proto = name, proto
        self._place: tuple[MappedFile, int] | None = None
        try:
            self.dtype, self.shape = dtype_of(proto.data_type), tuple(proto.dims)
            self.type = TensorType(self.dtype, self.shape)
            self._nbytes = math.prod(self.shape) * self.dtype.itemsize
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                self._place = self._locate({e.key: e.value for e in proto.external_data}, files)
            elif not proto.HasField("raw_data") or len(proto.raw_data) != self._nbytes:
                self.read()  # Only reading tells whether the data fits the type.
        except StagecError as error:
            raise type(error)(f"the tensor {name!r}: {error.message}") from None

    def _locate(self, entries: dict[str, str], files: DataFiles) -> tuple[MappedFile, int]:
        file = files.open(entries.get("location", ""))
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
            if self._place is None:
                data = onnx.numpy_helper.to_array(self._proto).ravel().view(np.uint8).data
            else:
                data = self._place[0].view(self._place[1], self._nbytes)
            return array_of_bytes(data, self.dtype, self.shape)
        except StagecError:
            raise
        except (ValueError, TypeError):
            raise InvalidModelError(f"its data does not fill {self.type}") from None
