"""A reader for each format of weight files. Each describes its arrays before it reads any."""

from __future__ import annotations

import json
import math
import mmap
import os
import pickle
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import safetensors
from numpy.lib import format as npy

from stagec.errors import MissingPackageError, StagecError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays.host import array_of_bytes, dense
from stagec.runtime.arrays.memory import allocating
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


def _dtype_named(name: str) -> DType | str:
    """A dtype that stagec lacks keeps its name."""
    return DType.__members__.get(name, name)


class StoredArray(NamedTuple):
    """What a file says of an array. `load` gives its elements, in any layout."""

    file: MappedFile
    name: str
    dtype: DType | str
    shape: tuple[int, ...]
    load: Callable[[], Array]

    def __repr__(self) -> str:
        return f"<stored {self.dtype}{list(self.shape)}>"

    def read(self) -> Array:
        """A read-only array, which may be a view of the file."""
        weight = f"weight {self.name!r} in {self.file.path}"
        if isinstance(self.dtype, str):
            raise WeightError(f"{weight} has the unsupported dtype {self.dtype}")
        self.file.check_unchanged()
        data = dense(self.load()).reshape(-1).view(np.uint8).data
        try:
            return array_of_bytes(data, self.dtype, self.shape)
        except ValueError as error:
            raise WeightError(f"{weight} has an unusable shape: {error}") from None


class WeightFile(MappedFile, ABC):
    """An open file in one of the formats."""

    #: The notes that the file keeps beside the weights.
    metadata: Mapping[str, str] = MappingProxyType({})

    @abstractmethod
    def tensors(self) -> dict[str, StoredArray]:
        """Every weight in the file, by name."""


_SAFETENSORS_DTYPES = {
    "BOOL": DType.bool,
    "BF16": DType.bfloat16,
    **{f"F{bits}": DType[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DType[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DType[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


class SafetensorsFile(WeightFile):
    """An open file with its header."""

    def __init__(self, path: Path) -> None:
        try:
            # The library checks the header against the file's length, but keeps offsets private.
            with safetensors.safe_open(path, framework="numpy"):
                super().__init__(path)
        except (safetensors.SafetensorError, OSError) as error:
            raise WeightError(f"{path} is not a readable safetensors file: {error}") from None

        header_length = int.from_bytes(self.view(0, _LENGTH_BYTES), "little")
        self._header = json.loads(bytes(self.view(_LENGTH_BYTES, header_length)))
        self._data_start = _LENGTH_BYTES + header_length
        self.metadata = self._header.pop("__metadata__", None) or {}

    def tensors(self) -> dict[str, StoredArray]:
        return {
            name: StoredArray(
                self,
                name,
                _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"]),
                tuple(entry["shape"]),
                partial(self._load, *entry["data_offsets"]),
            )
            for name, entry in self._header.items()
        }

    def _load(self, start: int, end: int) -> Array:
        """A view of the file. Its pages are released when it is dropped."""
        return np.frombuffer(self.view(self._data_start + start, end - start), np.uint8)


def with_bfloat16(array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(_dtype_meant(array.dtype))


def _dtype_meant(saved: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return DType.bfloat16.dtype if saved == np.dtype("V2") else saved


class NpzFile(WeightFile):
    """An open archive."""

    def __init__(self, path: Path) -> None:
        with _reading(path):
            super().__init__(path)
            self._archive = zipfile.ZipFile(path)

    def tensors(self) -> dict[str, StoredArray]:
        """Every array of numbers in the file, by name. Texts, objects and notes are left out."""
        found = {}
        for member in self._archive.namelist():
            if member.endswith(".npy"):
                name, (shape, dtype) = member.removesuffix(".npy"), self._header(member)
                if dtype.kind in "biufc" or dtype == DType.bfloat16.dtype:
                    load = partial(self._load, member, math.prod(shape) * dtype.itemsize)
                    found[name] = StoredArray(self, name, _dtype_named(dtype.name), shape, load)
        return found

    def _header(self, member: str) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        with _reading(self.path), self._archive.open(member) as file:
            is_first = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read(file)
        return shape, _dtype_meant(dtype)

    def _load(self, member: str, nbytes: int) -> Array:
        room = allocating(nbytes, f"{member!r} of {self.path}")
        with _reading(self.path), room, self._archive.open(member) as file:
            return with_bfloat16(npy.read_array(file, allow_pickle=False))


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


class TorchFile(WeightFile):
    """An open file with its tensors, which are mapped unless it has the format before 1.6."""

    def __init__(self, path: Path) -> None:
        self._torch = _import_torch(path)
        try:
            super().__init__(path)
            can_map = zipfile.is_zipfile(path)
            self._saved = self._torch.load(path, "cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError as error:
            raise WeightError(
                f"{path} is damaged, or its pickle holds objects that could run code when loaded; "
                "save only the tensors, as torch.save(model.state_dict(), path) does"
            ) from error
        except Exception as error:  # Damage shows in the archive, the pickle, or a storage.
            raise WeightError(f"{path} is not a readable PyTorch checkpoint: {error}") from error

    def tensors(self) -> dict[str, StoredArray]:
        """Every tensor of the model, by name. The keys of nested dicts are joined by dots."""
        if not isinstance(self._saved, Mapping):
            raise WeightError(
                f"{self.path} holds a {type(self._saved).__name__}, not tensors by name; "
                "save a dict of them, such as model.state_dict()"
            )
        for model in (*map(self._saved.get, _MODEL_KEYS), self._saved):
            if found := dict(self._within(model)):
                break
        return {name: self._stored(name, tensor) for name, tensor in found.items()}

    def _within(self, saved: object, *outer: object) -> Iterator[tuple[str, Any]]:
        """The tensors in nested dicts. `outer` are the dicts around it, which may form a cycle."""
        if isinstance(saved, Mapping) and not any(saved is holder for holder in outer):
            for key, value in saved.items():
                if isinstance(value, self._torch.Tensor):
                    yield str(key), value
                for name, tensor in self._within(value, saved, *outer):
                    yield f"{key}.{name}", tensor

    def _stored(self, name: str, tensor: Any) -> StoredArray:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_meta or tensor.layout != self._torch.strided:
            dtype = f"{'meta' if tensor.is_meta else 'sparse'} {dtype}"
        load = partial(self._load, tensor)
        return StoredArray(self, name, _dtype_named(dtype), tuple(tensor.shape), load)

    def _load(self, tensor: Any) -> Array:
        if tensor.dtype != self._torch.bfloat16:
            array: Array = tensor.numpy(force=True)
            return array
        bits = tensor.detach().resolve_neg().view(self._torch.int16)  # NumPy has no bfloat16.
        return self._load(bits).view(DType.bfloat16.dtype)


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
