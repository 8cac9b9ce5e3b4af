"""An array in a file of weights, which is described at once and read on demand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stagec.errors import WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays import array_of_bytes, dense
from stagec.runtime.weights.mapped_file import MappedFile


def dtype_named(name: str) -> DType | str:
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
