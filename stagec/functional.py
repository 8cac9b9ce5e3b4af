"""`F`: the functions of the Python Array API standard, and those that neural networks add.

Inside a capture each adds nodes to the graph. Outside one it is compiled and run at once.
"""

from math import e, inf, nan, pi
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING

from stagec.frontend import habits as _habits
from stagec.frontend.functions import buffers, promotion, subscripting
from stagec.frontend.functions.buffers import buffer_load, buffer_store, buffer_store_slice
from stagec.frontend.functions.conveniences import flatten, split, swapaxes, transpose
from stagec.frontend.functions.convolution import avg_pool2d, conv2d, max_pool2d
from stagec.frontend.functions.creation import (
    asarray,
    empty,
    empty_like,
    from_dlpack,
    full,
    full_like,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from stagec.frontend.functions.data_types import (
    astype,
    can_cast,
    finfo,
    iinfo,
    isdtype,
    result_type,
)
from stagec.frontend.functions.diagonals import eye, tril, triu
from stagec.frontend.functions.einstein import einsum
from stagec.frontend.functions.elementwise import (
    abs,
    add,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    divide,
    floor,
    floor_divide,
    maximum,
    minimum,
    multiply,
    negative,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    square,
    subtract,
    trunc,
)
from stagec.frontend.functions.indexing import dynamic_slice, scatter, take, take_along_axis
from stagec.frontend.functions.inspection import Info as _Info
from stagec.frontend.functions.linalg import matmul, matrix_transpose, tensordot, vecdot
from stagec.frontend.functions.manipulation import (
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    moveaxis,
    permute_dims,
    repeat,
    reshape,
    roll,
    squeeze,
    stack,
    tile,
    unstack,
)
from stagec.frontend.functions.neural import (
    attention,
    gelu,
    layer_norm,
    log_softmax,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
)
from stagec.frontend.functions.padding import pad
from stagec.frontend.functions.predicates import (
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    signbit,
)
from stagec.frontend.functions.ranges import arange, linspace, meshgrid
from stagec.frontend.functions.searching import argmax, argmin, searchsorted, where
from stagec.frontend.functions.sorting import argsort, sort, top_k
from stagec.frontend.functions.statistics import (
    all,
    any,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from stagec.frontend.functions.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    nextafter,
    rsqrt,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from stagec.frontend.tracing.control import cond, while_loop
from stagec.frontend.tracing.emit import constant_external
from stagec.ir.dtypes import DType

#: What the front end looks up here on use, since F is built on it.
_buffers, _promotion, _subscripting = buffers, promotion, subscripting

newaxis = None
__array_api_version__ = "2024.12"
__array_namespace_info__ = _Info

bool = DType.bool
int8 = DType.int8
int16 = DType.int16
int32 = DType.int32
int64 = DType.int64
uint8 = DType.uint8
uint16 = DType.uint16
uint32 = DType.uint32
uint64 = DType.uint64
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool2d",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_to",
    "buffer_load",
    "buffer_store",
    "buffer_store_slice",
    "can_cast",
    "ceil",
    "clip",
    "concat",
    "cond",
    "conj",
    "constant_external",
    "conv2d",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "divide",
    "dynamic_slice",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "gelu",
    "greater",
    "greater_equal",
    "hypot",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "less",
    "less_equal",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool2d",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nextafter",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "real",
    "reciprocal",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "rms_norm",
    "roll",
    "round",
    "rsqrt",
    "scatter",
    "searchsorted",
    "sigmoid",
    "sign",
    "signbit",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unstack",
    "var",
    "vecdot",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]  # fmt: skip

if not _TYPE_CHECKING:  # A type checker would take it that F has every attribute.

    def __getattr__(name: str) -> object:
        raise _habits.unknown_name("F", name, _habits.way_to_function(name, ()))

    _habits.explain_calls_in(globals())
    # An import binds each module here, where `linalg` would pass for the standard's extension.
    for _name, _value in list(globals().items()):
        if isinstance(_value, _ModuleType) and not _name.startswith("_"):
            del globals()[_name]
    del _name, _value
