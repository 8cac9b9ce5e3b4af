"""Ops outside a capture: each is compiled as a program of one node, and run at once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from stagec.errors import InvalidValueError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tensor import Tensor, concrete
from stagec.ir.graph import Graph, Module
from stagec.ir.op import Op
from stagec.ir.ops import BufferLoad, Constant
from stagec.ir.types import BufferType, ShapedType, TensorType
from stagec.runtime.arrays import dense_copy, overlap
from stagec.runtime.signature import Signature

_PROGRAMS_KEPT = 512


def compute(op: Op, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The outputs of `op` on concrete tensors. Those that it writes change in place."""
    if isinstance(op, Constant):
        return (concrete(op.evaluate()),)
    if isinstance(op, BufferLoad):
        return (Tensor(operands[0]),)
    arrays = [operand.memory() for operand in operands]
    types: list[ShapedType] = [TensorType(array.dtype, array.shape) for array in arrays]
    for position in op.written_operands:
        buffer = operands[position].writable_memory()
        if not buffer.flags.writeable:
            raise InvalidValueError("the tensor shares read-only memory; write to a copy of it")
        arrays = [
            buffer if i == position else dense_copy(array) if overlap(buffer, array) else array
            for i, array in enumerate(arrays)
        ]
        types[position] = BufferType(buffer.dtype, buffer.shape)
    outputs = _compile(op, tuple(types))(*arrays)
    return outputs if isinstance(outputs, tuple) else (outputs,)


@lru_cache(maxsize=_PROGRAMS_KEPT)
def _compile(op: Op, types: tuple[ShapedType, ...]) -> CompiledFunction:
    """The node has no location, so that its errors name the line of each later use."""
    graph = Graph(op.name, types)
    graph.results = graph.add(op, graph.parameters).outputs
    return StagedGraph(Module(graph), Signature.flat(graph)).compile()
