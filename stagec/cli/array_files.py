"""Arrays in `.npy` and `.npz` files. No pickle in them is ever read."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stagec.errors import InvalidValueError, OutOfMemoryError
from stagec.frontend.programs.files import write_atomically
from stagec.ir.dtypes import Array, DType


def read(path: Path) -> Array | dict[str, Array]:
    """The array of a `.npy` file, or those of a `.npz` file by name."""
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _typed(loaded)
            return {name: _typed(np.asarray(array)) for name, array in loaded.items()}
        except MemoryError as error:
            raise OutOfMemoryError(f"{str(path)!r} cannot be read: {error}") from error
        except Exception as error:  # Damage shows in NumPy, zipfile, any codec, or the tokenizer.
            raise InvalidValueError(f"{str(path)!r} is no .npy or .npz file of numbers") from error


def read_archive(path: Path) -> dict[str, Array]:
    arrays = read(path)
    if not isinstance(arrays, dict):
        raise InvalidValueError(f"{str(path)!r} holds one array without a name")
    return arrays


def _typed(array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(DType.bfloat16.dtype) if array.dtype == np.dtype("V2") else array


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    data = io.BytesIO()
    if path.suffix == ".npz":
        _write_archive(data, arrays)
    elif path.suffix != ".npy":
        raise InvalidValueError(f"the output must be a .npy or .npz file, not {str(path)!r}")
    elif len(arrays) == 1:
        np.save(data, next(iter(arrays.values())))
    else:
        raise InvalidValueError(f"there are {len(arrays)} outputs, so they need a .npz file")
    write_atomically(path, data.getbuffer())


def _write_archive(file: io.BytesIO, arrays: Mapping[str, Array]) -> None:
    """`np.savez` would take an array named `file` or `allow_pickle` for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
