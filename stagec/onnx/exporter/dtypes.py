"""The dtypes in which an ONNX op is both valid and run by ONNX Runtime on a CPU."""

from __future__ import annotations

from functools import cache

import numpy as np
from onnx import defs

from stagec.ir.dtypes import DType
from stagec.ir.ops.elementwise import ALL, INTEGERS

_SINGLE = frozenset({DType.float32})
_FLOATS = _SINGLE | {DType.float64}
_WIDE = _FLOATS | {DType.int32, DType.int64}
_WIDE_AND_BYTES = _WIDE | {DType.int8, DType.uint8}
_NUMBERS = _FLOATS | INTEGERS

#: The ops for which ONNX Runtime has kernels in just these dtypes. Any other only moves data.
_KERNELS: dict[frozenset[DType], str] = {
    _SINGLE: "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Erf Gelu Attention Conv AveragePool "
    "MaxPool InstanceNormalization LayerNormalization RMSNormalization",
    _FLOATS: "Floor Ceil Round Sqrt Reciprocal Exp Log Sin Cos Tanh Pow IsNaN IsInf Sigmoid "
    "Softmax LogSoftmax ReduceSum ReduceProd ReduceMean",
    _FLOATS | {DType.int8, DType.int32}: "Relu",
    _WIDE: "CumSum CumProd MatMul Neg",
    _WIDE_AND_BYTES: "ReduceMax ReduceMin ArgMax ArgMin TopK Where",
    _WIDE_AND_BYTES | {DType.uint32, DType.uint64}: "Max Min Pad",
    _NUMBERS: "Add Sub Mul Div Mod Abs Sign Less LessOrEqual Greater GreaterOrEqual "
    "ScatterElements",
    _NUMBERS | {DType.bool}: "Equal",
    frozenset({DType.uint32, DType.uint64}): "BitShift",
    ALL - {DType.bfloat16}: "Expand",
}
_BY_OP = {op: dtypes for dtypes, ops in _KERNELS.items() for op in ops.split()}
_SPELLINGS = {DType.float32: "float", DType.float64: "double"}


@cache
def supported_dtypes(op_type: str, opset: int) -> frozenset[DType]:
    """The dtypes of an op's data. An op that the opset lacks has none."""
    try:
        schema = defs.get_schema(op_type, opset)
    except defs.SchemaError:
        return frozenset()
    data_input = 1 if op_type == "Where" else 0
    valid = schema.inputs[data_input].types
    kernels = _BY_OP.get(op_type, ALL)
    return frozenset(d for d in kernels if f"tensor({_SPELLINGS.get(d, d)})" in valid)


@cache
def working_dtype(op_type: str, opset: int, dtype: DType) -> DType | None:
    """`dtype` if the op takes it, or else one that it takes and that loses no bit of `dtype`.

    For uint64 that is int64, in which the upper half of the values changes its order.
    """
    if dtype.is_float:
        candidates = [dtype.widened]
    elif np.can_cast(dtype.dtype, np.int32):
        candidates = [DType.int32]
    else:
        candidates = [DType.int64]
    return next((d for d in (dtype, *candidates) if d in supported_dtypes(op_type, opset)), None)
