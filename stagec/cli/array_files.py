"""Arrays in `.npy` and `.npz` files. No pickle in them is ever read."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from stagec.errors import InvalidValueError, OutOfMemoryError
from stagec.ir.dtypes import Array
from stagec.runtime.weights.readers import NpzFile, typed
from stagec.support.files import write_atomically
from stagec.support.formats import Format, check_input, format_by_name


def read(path: Path) -> Array | dict[str, Array]:
    """The array of a `.npy` file, or the arrays of numbers of a `.npz` file by name."""
    check_input(path, "a .npy or .npz file", InvalidValueError, Format.NPY, Format.NPZ)
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
        except MemoryError as error:
            raise OutOfMemoryError(f"{str(path)!r} cannot be read: {error}") from error
        except Exception as error:  # Damage shows in NumPy, zipfile, or the tokenizer.
            raise InvalidValueError(f"{str(path)!r} is no .npy or .npz file of numbers") from error
    if isinstance(loaded, np.ndarray):
        return typed(loaded)
    # The program may write to one that is a buffer.
    return {name: stored.read().copy() for name, stored in NpzFile(path).tensors().items()}


def check_name(path: Path) -> None:
    if format_by_name(path) not in (Format.NPY, Format.NPZ):
        raise InvalidValueError(f"the output must be a .npy or .npz file, not {str(path)!r}")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    data = io.BytesIO()
    if format_by_name(path) is Format.NPZ:
        _write_archive(data, arrays)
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
