"""Opens a model's file."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from stagec.errors import InvalidTypeError
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.tensors import DataFiles
from stagec.runtime.memory import read_whole
from stagec.support.files import as_path, reason_of
from stagec.support.formats import Format, check_input

#: Protocol buffers hold no more than this.
_MOST_BYTES = 2**31


class Source(NamedTuple):
    """A `ModelProto` of our own, what messages call it, its external data and its file."""

    model: Any
    label: str
    files: DataFiles
    path: Path | None


def read_model(source: object, data_folder: str | os.PathLike[str] | None = None) -> Source:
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
    return Source(model, label, DataFiles(folders), path)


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


def _parse(data: bytes, label: str) -> Any:
    try:
        return onnx.ModelProto.FromString(data)
    except (DecodeError, ValueError):
        raise InvalidModelError(f"{label} is no ONNX model, or is truncated or damaged") from None


def text_of(name: str | bytes) -> str:
    """Protocol buffers give a name that is no valid UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def node_name(node: Any) -> str:
    """A node without a name goes by that of its first output."""
    return text_of(node.name or next(iter(node.output), ""))
