"""One safetensors file, whose tensors are mapped into memory one at a time."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import numpy as np
import safetensors

from stagec.errors import WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.weights.mapped_file import MappedFile
from stagec.runtime.weights.stored import StoredArray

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
        self.metadata = self._header.pop("__metadata__", None) or {}

    def tensors(self) -> dict[str, StoredArray]:
        """Every tensor in the file, by name."""
        return {
            name: StoredArray(
                self,
                name,
                _DTYPES.get(entry["dtype"], entry["dtype"]),
                tuple(entry["shape"]),
                partial(self._load, *entry["data_offsets"]),
            )
            for name, entry in self._header.items()
        }

    def _load(self, start: int, end: int) -> Array:
        """A view of the file. Its pages are released when it is dropped."""
        return np.frombuffer(self.view(self._data_start + start, end - start), np.uint8)
