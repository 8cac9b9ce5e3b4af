"""A reader for each format of weight files. Each describes its arrays before it reads any."""

from __future__ import annotations

import json
import math
import mmap
import os
import pickle
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy

from stagec.errors import MissingPackageError, StagecError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays.host import array_of_bytes, dense
from stagec.runtime.arrays.memory import allocating
from stagec.runtime.weights.block_array import BlockArray
from stagec.support.process import importing

# One system call maps all the pages, which is much faster than a fault for each.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class MappedFile:
    """An open file, which stays readable after it is renamed, replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_version = self._version()
        self.size = self._opened_version[0]

    def check_unchanged(self) -> None:
        """Touching a mapped page past the end of a file that has shrunk would kill the process."""
        if self._version() != self._opened_version:
            raise WeightError(f"{self.path} has changed since it was opened; load it again")

    def view(self, offset: int, length: int) -> memoryview:
        """Bytes of the file, over a mapping of their own."""
        self.check_unchanged()
        if length < mmap.PAGESIZE:
            return self._copy(offset, length)
        padding = offset % mmap.ALLOCATIONGRANULARITY
        try:
            pages = mmap.mmap(
                self._descriptor,
                padding + length,
                flags=_MAP_FLAGS,
                prot=mmap.PROT_READ,
                offset=offset - padding,
            )
        except OSError:
            # Each live mapping holds a descriptor, and a process has only so many.
            return self._copy(offset, length)
        return memoryview(pages)[padding:]

    def _copy(self, offset: int, length: int) -> memoryview:
        with allocating(length, f"a part of {self.path}"):
            data = memoryview(bytearray(length))
        done = 0
        while done < length:
            count = os.preadv(self._descriptor, [data[done:]], offset + done)
            if not count:
                raise WeightError(f"{self.path} was cut short while it was being read")
            done += count
        return data.toreadonly()

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class StoredArray(NamedTuple):
    """What a file says of an array. `load` gives its bits, with any strides and dtype."""

    file: MappedFile
    name: str
    dtype: DType | str
    shape: tuple[int, ...]
    load: Callable[[], Array]
    #: The name of its format in GGUF, if its bits are blocks of codes.
    block_format: str | None = None

    def __repr__(self) -> str:
        return f"<stored {self.dtype}{list(self.shape)}>"

    def read(self) -> Array | BlockArray:
        """A read-only array, which may be a view of the file."""
        weight = f"weight {self.name!r} in {self.file.path}"
        if isinstance(self.dtype, str):
            raise WeightError(f"{weight} has the unsupported dtype {self.dtype}")
        self.file.check_unchanged()
        data = dense(self.load()).reshape(-1).view(np.uint8).data
        if self.block_format is not None:
            row_bytes = data.nbytes // max(math.prod(self.shape[:-1]), 1)
            blocks = np.frombuffer(data, np.uint8).reshape(*self.shape[:-1], row_bytes)
            return BlockArray(self.block_format, blocks, self.shape[-1])
        try:
            return array_of_bytes(data, self.dtype, self.shape)
        except ValueError as error:
            raise WeightError(f"{weight} has an unusable shape: {error}") from None


class WeightFile(NamedTuple):
    """The arrays of a file by name, and the notes that it keeps beside them."""

    arrays: dict[str, StoredArray]
    metadata: dict[str, str]


def _dtype_named(name: str) -> DType | str:
    """A dtype that stagec lacks keeps its name."""
    return DType.__members__.get(name, name)


_SAFETENSORS_DTYPES = {
    "BOOL": DType.bool,
    "BF16": DType.bfloat16,
    **{f"F{bits}": DType[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DType[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DType[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


def open_safetensors(path: Path) -> WeightFile:
    """Each array is read as a view of the file, whose pages are released when it is dropped."""
    try:
        # The library checks the header against the file's length, but keeps offsets private.
        with safetensors.safe_open(path, framework="numpy"):
            file = MappedFile(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise WeightError(f"{path} is not a readable safetensors file: {error}") from None
    header_length = int.from_bytes(file.view(0, _LENGTH_BYTES), "little")
    header = json.loads(bytes(file.view(_LENGTH_BYTES, header_length)))
    metadata = header.pop("__metadata__", None) or {}

    def load(start: int, end: int) -> Array:
        data = file.view(_LENGTH_BYTES + header_length + start, end - start)
        return np.frombuffer(data, np.uint8)

    arrays = {}
    for name, entry in header.items():
        dtype = _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])
        shape, offsets = tuple(entry["shape"]), entry["data_offsets"]
        arrays[name] = StoredArray(file, name, dtype, shape, partial(load, *offsets))
    return WeightFile(arrays, metadata)


#: The notes in which each file of a split GGUF model counts the files and the tensors of all.
SPLIT_COUNT, SPLIT_TENSORS = "split.count", "split.tensors.count"


def open_gguf(path: Path) -> WeightFile:
    try:
        with importing:
            from stagec.runtime.weights import gguf_files
    except ImportError as error:
        raise MissingPackageError(
            f"{path} is a GGUF file, and reading one needs the package gguf; install stagec[gguf]"
        ) from error
    return gguf_files.open_gguf(path)


def with_bfloat16(array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(_dtype_meant(array.dtype))


def _dtype_meant(saved: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return DType.bfloat16.dtype if saved == np.dtype("V2") else saved


def open_npz(path: Path) -> WeightFile:
    """Only arrays of numbers count. Texts, objects and notes are left out."""
    with _reading(path):
        file, archive = MappedFile(path), zipfile.ZipFile(path)

    def load(member: str, nbytes: int) -> Array:
        room = allocating(nbytes, f"{member!r} of {path}")
        with _reading(path), room, archive.open(member) as stream:
            return with_bfloat16(npy.read_array(stream, allow_pickle=False))

    arrays = {}
    for member in (member for member in archive.namelist() if member.endswith(".npy")):
        with _reading(path), archive.open(member) as stream:
            is_version_1 = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            shape, _, saved_dtype = read_header(stream)
        name, dtype = member.removesuffix(".npy"), _dtype_meant(saved_dtype)
        if dtype.kind in "biufc" or dtype == DType.bfloat16.dtype:
            read = partial(load, member, math.prod(shape) * dtype.itemsize)
            arrays[name] = StoredArray(file, name, _dtype_named(dtype.name), shape, read)
    return WeightFile(arrays, {})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except StagecError:
        raise
    except Exception as error:  # Damage shows in NumPy, zipfile, any codec, or the tokenizer.
        raise WeightError(f"{path} is not a readable .npz file: {error}") from error


#: Before this version, a pickle could run code in spite of `weights_only`.
_OLDEST_TORCH = "2.6"
#: Where a checkpoint of training keeps the model's weights, beside the optimizer's state.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model")


def open_torch(path: Path) -> WeightFile:
    """The tensors are mapped, unless the file has the format of PyTorch before 1.6."""
    torch = _import_torch(path)
    try:
        file = MappedFile(path)
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise WeightError(
            f"{path} is damaged, or its pickle holds objects that could run code when loaded; "
            "save only the tensors, as torch.save(model.state_dict(), path) does"
        ) from error
    except Exception as error:  # Damage shows in the archive, the pickle, or a storage.
        raise WeightError(f"{path} is not a readable PyTorch checkpoint: {error}") from error
    if not isinstance(saved, Mapping):
        raise WeightError(
            f"{path} holds a {type(saved).__name__}, not tensors by name; "
            "save a dict of them, such as model.state_dict()"
        )

    def load(tensor: Any) -> Any:
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        return tensor.detach().resolve_neg().view(torch.int16).numpy()  # NumPy has no bfloat16.

    for model in (*map(saved.get, _MODEL_KEYS), saved):
        if tensors := dict(_tensors_in(model, torch.Tensor)):
            break
    arrays = {}
    for name, tensor in tensors.items():
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        if tensor.is_meta or tensor.layout != torch.strided:
            dtype = f"{'meta' if tensor.is_meta else 'sparse'} {dtype}"
        arrays[name] = StoredArray(file, name, _dtype_named(dtype), shape, partial(load, tensor))
    return WeightFile(arrays, {})


def _tensors_in(saved: object, tensor_class: type, *outer: object) -> Iterator[tuple[str, Any]]:
    """The tensors in nested dicts, by their keys joined with dots. The dicts may form a cycle."""
    if isinstance(saved, Mapping) and not any(saved is holder for holder in outer):
        for key, value in saved.items():
            if isinstance(value, tensor_class):
                yield str(key), value
            for name, tensor in _tensors_in(value, tensor_class, saved, *outer):
                yield f"{key}.{name}", tensor


def _import_torch(path: Path) -> Any:
    message = (
        f"{path} is a PyTorch checkpoint, and reading one safely needs torch {_OLDEST_TORCH} or "
        "later; install that, or get the weights as a safetensors file"
    )
    try:
        with importing:
            import torch
    except ImportError as error:
        raise MissingPackageError(message) from error
    if torch.__version__ < _OLDEST_TORCH:  # It compares as a version, not as a text.
        raise MissingPackageError(message)
    return torch
