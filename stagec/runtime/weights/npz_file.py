"""One `.npz` file, whose arrays NumPy reads one at a time. No pickle in it is ever read."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from stagec.errors import StagecError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.memory import allocating
from stagec.runtime.weights.mapped_file import MappedFile
from stagec.runtime.weights.stored import StoredArray, dtype_named


def typed(array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(_dtype_meant(array.dtype))


def _dtype_meant(saved: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return DType.bfloat16.dtype if saved == np.dtype("V2") else saved


class NpzFile(MappedFile):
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
                    found[name] = StoredArray(self, name, dtype_named(dtype.name), shape, load)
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
            return typed(npy.read_array(file, allow_pickle=False))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except StagecError:
        raise
    except Exception as error:  # Damage shows in NumPy, zipfile, any codec, or the tokenizer.
        raise WeightError(f"{path} is not a readable .npz file: {error}") from error
