"""One safetensors file, whose tensors are mapped into memory one at a time."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple

import safetensors

from stagec.errors import WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.arrays import array_of_bytes
from stagec.runtime.weights.mapped_file import MappedFile

_DTYPES = {
    "BOOL": DType.bool,
    "I8": DType.int8,
    "I16": DType.int16,
    "I32": DType.int32,
    "I64": DType.int64,
    "U8": DType.uint8,
    "U16": DType.uint16,
    "U32": DType.uint32,
    "U64": DType.uint64,
    "F16": DType.float16,
    "BF16": DType.bfloat16,
    "F32": DType.float32,
    "F64": DType.float64,
}

_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    """What a file's header says of a tensor. A dtype that stagec lacks keeps the file's name."""

    file: SafetensorsFile
    name: str
    dtype: DType | str
    shape: tuple[int, ...]
    offset: int

    def __repr__(self) -> str:
        return f"<stored {self.dtype}{list(self.shape)}>"

    def read(self) -> Array:
        """A read-only view of the file. Its pages are released when it is dropped."""
        if isinstance(self.dtype, str):
            raise WeightError(
                f"weight {self.name!r} in {self.file.path} has the unsupported dtype {self.dtype}"
            )
        data = self.file.view(self.offset, math.prod(self.shape) * self.dtype.itemsize)
        try:
            return array_of_bytes(data, self.dtype, self.shape)
        except ValueError as error:
            raise WeightError(
                f"weight {self.name!r} in {self.file.path} has an unusable shape: {error}"
            ) from None


class SafetensorsFile(MappedFile):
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
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}

    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor in the file, by name."""
        return {
            name: StoredTensor(
                self,
                name,
                _DTYPES.get(entry["dtype"], entry["dtype"]),
                tuple(entry["shape"]),
                self._data_start + entry["data_offsets"][0],
            )
            for name, entry in self._header.items()
        }
