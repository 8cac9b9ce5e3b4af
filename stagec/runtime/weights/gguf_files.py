"""Reads GGUF files through the `gguf` package. Importing this module imports that."""

from __future__ import annotations

import struct
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from stagec.errors import WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.weights.readers import (
    SPLIT_COUNT,
    SPLIT_TENSORS,
    MappedFile,
    StoredArray,
    WeightFile,
)

_DTYPES = {
    "BF16": DType.bfloat16,
    **{f"F{bits}": DType[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DType[f"int{bits}"] for bits in (8, 16, 32, 64)},
}
_LENGTH = struct.Struct("<Q")
_LIST_START = struct.Struct("<IQ")


class _Header(gguf.GGUFReader):  # type: ignore[misc, unused-ignore]
    """The package's reader, which here stops at the end of the file, and skips lists.

    By itself it would follow a damaged count forever, and take seconds over a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_reaches(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _check_reaches(self, end: int) -> None:
        if end > self.data.size:
            raise ValueError(
                f"it is cut short or damaged: it needs {end} bytes, of {self.data.size}"
            )

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian; convert it with gguf-convert-endian")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + _LIST_START.size
        self._check_reaches(end)
        kind, count = _LIST_START.unpack_from(data, orig_offs)
        if kind in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        elif kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                self._check_reaches(end + _LENGTH.size)
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        else:
            for _ in range(count):
                end += self._get_field_parts(end, kind)[0]
        self._check_reaches(end)
        return end - orig_offs, [], [], []


def open_gguf(path: Path) -> WeightFile:
    """A tensor in a block format counts as float32, if the package knows its numbers."""
    try:
        file = MappedFile(path)
        with np.errstate(all="raise"):
            header = _Header(path)
        splits = (key for key in (SPLIT_COUNT, SPLIT_TENSORS) if key in header.fields)
        notes = {key: str(int(header.fields[key].contents())) for key in splits}
    except Exception as error:  # Damage shows in NumPy, in an enum, or in the decoding of a name.
        raise WeightError(f"{path} is not a readable GGUF file: {error}") from error

    def load(offset: int, length: int) -> Array:
        return np.frombuffer(file.view(offset, length), np.uint8)

    arrays, end = {}, header.data_offset
    for tensor in sorted(header.tensors, key=lambda tensor: (tensor.data_offset, tensor.n_bytes)):
        if tensor.data_offset < end:
            raise WeightError(f"{path} is damaged: the data of {tensor.name!r} overlaps other data")
        end = tensor.data_offset + tensor.n_bytes
    for tensor in header.tensors:
        kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
        read = partial(load, tensor.data_offset, tensor.n_bytes)
        stored = StoredArray(file, tensor.name, _DTYPES.get(kind, kind), shape, read)
        if kind not in _DTYPES and _can_dequantize(tensor.tensor_type):
            stored = stored._replace(dtype=DType.float32, block_format=kind)
        arrays[tensor.name] = stored
    return WeightFile(arrays, notes)


@cache
def _can_dequantize(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
