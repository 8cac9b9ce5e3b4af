"""Every op of the `stage` dialect."""

from stagec.ir.op import Pointwise
from stagec.ir.ops.activations import Gelu, Relu, Sigmoid, Silu
from stagec.ir.ops.attention import Attention, ScoreStep, StreamedAttention
from stagec.ir.ops.buffers import BufferLoad, BufferScatter, BufferStore, BufferWrite
from stagec.ir.ops.control import Call, Cond, Nested, Tie, While
from stagec.ir.ops.convolution import Conv2d, Pool2d
from stagec.ir.ops.elementwise import FUNCTIONS, Cast, Elementwise
from stagec.ir.ops.extensions import Extension, ExtensionMap, Foreign
from stagec.ir.ops.indexing import Concat, DynamicSlice, Gather, Indexed, Pad, Scatter
from stagec.ir.ops.int4 import Int4MatMul, QuantizeInt4
from stagec.ir.ops.linalg import MatMul, MayRound
from stagec.ir.ops.reductions import ArgSort, Extremum, PartialReduce, Reduce, Scan
from stagec.ir.ops.scheduled import (
    CheckIndices,
    CheckSizes,
    Kernel,
    Packed,
    PackedMatMul,
    Prepare,
    RunCheck,
    WinogradConv,
)
from stagec.ir.ops.sources import SNAPSHOT_PREFIX, Constant, DimValue, Iota, Weight
from stagec.ir.ops.statistics import ArgExtremum, LayerNorm, LogSoftmax, Mean, RmsNorm, Softmax
from stagec.ir.ops.views import Broadcast, Permute, Reshape, Slice, Windows

__all__ = [
    "FUNCTIONS",
    "SNAPSHOT_PREFIX",
    "ArgExtremum",
    "ArgSort",
    "Attention",
    "Broadcast",
    "BufferLoad",
    "BufferScatter",
    "BufferStore",
    "BufferWrite",
    "Call",
    "Cast",
    "CheckIndices",
    "CheckSizes",
    "Concat",
    "Cond",
    "Constant",
    "Conv2d",
    "DimValue",
    "DynamicSlice",
    "Elementwise",
    "Extension",
    "ExtensionMap",
    "Extremum",
    "Foreign",
    "Gather",
    "Gelu",
    "Indexed",
    "Int4MatMul",
    "Iota",
    "Kernel",
    "LayerNorm",
    "LogSoftmax",
    "MatMul",
    "MayRound",
    "Mean",
    "Nested",
    "Packed",
    "PackedMatMul",
    "Pad",
    "PartialReduce",
    "Permute",
    "Pointwise",
    "Pool2d",
    "Prepare",
    "QuantizeInt4",
    "Reduce",
    "Relu",
    "Reshape",
    "RmsNorm",
    "RunCheck",
    "Scan",
    "Scatter",
    "ScoreStep",
    "Sigmoid",
    "Silu",
    "Slice",
    "Softmax",
    "StreamedAttention",
    "Tie",
    "Weight",
    "While",
    "Windows",
    "WinogradConv",
]
