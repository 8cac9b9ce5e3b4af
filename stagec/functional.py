"""`F`: the functions of the Python Array API standard, and those that neural networks add.

They follow the standard (2024.12) in names and signatures, and NumPy in values. Tensors, arrays,
DLPack objects, lists and numbers are all operands, and `axis` may also be passed by position.
Inside a capture a function adds nodes to the graph. Outside one, it is computed when it is read.

`F` also has the dtypes `bool`, `int8` to `int64`, `uint8` to `uint64`, `float16`, `bfloat16`,
`float32` and `float64`, and the constants `e`, `inf`, `nan`, `newaxis` and `pi`.
"""

import math as _math
import sys as _sys
import typing as _typing

from stagec.frontend import hints as _hints
from stagec.frontend.functions import *
from stagec.frontend.functions.data_types import Info as _Info
from stagec.frontend.tensor import Tensor as _Tensor
from stagec.ir.dtypes import DType as _DType

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
newaxis = None

bool = _DType.bool
int8 = _DType.int8
int16 = _DType.int16
int32 = _DType.int32
int64 = _DType.int64
uint8 = _DType.uint8
uint16 = _DType.uint16
uint32 = _DType.uint32
uint64 = _DType.uint64
float16 = _DType.float16
bfloat16 = _DType.bfloat16
float32 = _DType.float32
float64 = _DType.float64

__array_api_version__ = "2024.12"
__array_namespace_info__ = _Info
# The standard finds this module from a tensor, by `x.__array_namespace__()`.
_Tensor._namespace = _sys.modules[__name__]

if not _typing.TYPE_CHECKING:  # A type checker would take it that F has every attribute.
    __all__ = sorted(name for name in globals() if not name.startswith("_"))

    def __getattr__(name: str) -> object:
        raise _hints.unknown_name("F", name, _hints.FUNCTION_HINTS.get(name))
