"""Element types and dense attributes, which keep every bit of an array."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from mlir import ir

from stagec.errors import ParseError
from stagec.ir.dtypes import Array, DType, as_dtype

_SPELLINGS = {
    DType.bool: "i1",
    DType.bfloat16: "bf16",
    **{dtype: f"i{dtype.bits}" for dtype in DType if dtype.kind == "signed"},
    **{dtype: f"ui{dtype.bits}" for dtype in DType if dtype.kind == "unsigned"},
    **{dtype: f"f{dtype.bits}" for dtype in (DType.float16, DType.float32, DType.float64)},
}
_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}


def write_dtype(dtype: DType) -> Any:
    """The MLIR type of one element."""
    return ir.Type.parse(_SPELLINGS[dtype])


def read_dtype(element_type: Any) -> DType:
    """The inverse of `write_dtype`."""
    if str(element_type) not in _DTYPES:
        raise ParseError(f"{element_type} is no element type; use one of {', '.join(_DTYPES)}")
    return _DTYPES[str(element_type)]


def _bits_of(dtype: DType) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def write_dense(array: Array) -> Any:
    """A dense attribute with the elements of `array`."""
    dtype = as_dtype(array.dtype)
    flat = np.ascontiguousarray(array, dtype.dtype).reshape(-1)
    raw = np.packbits(flat, bitorder="little") if dtype.is_bool else flat.view(_bits_of(dtype))
    tensor = ir.RankedTensorType.get(array.shape, write_dtype(dtype))
    if dtype.is_bool and flat.size == 1:
        return ir.DenseElementsAttr.get_splat(tensor, ir.BoolAttr.get(bool(flat[0])))
    return ir.DenseElementsAttr.get(raw, type=tensor)


def read_dense(attribute: Any) -> Array:
    """The elements of a dense attribute.

    They are read from its text, which is exact: the bindings give no buffer for every dtype.
    """
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise ParseError("dense elements are needed")
    dtype, shape = read_dtype(attribute.type.element_type), attribute.type.shape
    literal = str(attribute).removeprefix("dense<").partition(">")[0]
    if literal.startswith('"0x'):
        raw = np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)
        if dtype.is_bool:
            raw = np.unpackbits(raw, count=math.prod(shape), bitorder="little")
        return raw.view(dtype.dtype).reshape(shape)
    bits = [_element_bits(word, dtype) for word in re.findall(r"[^\[\], ]+", literal)]
    flat = np.array(bits, _bits_of(dtype)).view(dtype.dtype)
    return np.broadcast_to(flat.reshape(()), shape) if len(flat) == 1 else flat.reshape(shape)


def _element_bits(word: str, dtype: DType) -> int:
    if dtype.is_bool:
        return int(word == "true")
    if word.startswith("0x"):
        return int(word, 16)
    number = float(word) if dtype.is_float else int(word)
    return int(np.array(number, dtype.dtype).view(_bits_of(dtype)))
