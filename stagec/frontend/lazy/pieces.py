"""Turns pending cells into a program, which serves again for all cells of the same form.

Every computed operand is a parameter, scalars too, so no value is a part of the form.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from stagec.frontend.lazy.cells import Cell
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tracing.capture import tracing
from stagec.ir.graph import Graph, Module
from stagec.ir.op import Op
from stagec.ir.ops import Foreign
from stagec.ir.types import BufferType, DeviceRef, TensorType
from stagec.runtime.arrays.placement import Memory, check_ops_can_run
from stagec.runtime.calling.signature import Signature
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.frontend.programs.compiled import CompiledFunction

_programs: ProgramTable[CompiledFunction] = ProgramTable()


def run_piece(piece: Sequence[Cell], outputs: Sequence[Cell], device: DeviceRef) -> list[Memory]:
    """The values of `outputs`. Each operand in `piece` is computed, or comes earlier in it."""
    check_ops_can_run(device)
    numbers = {cell: number for number, cell in enumerate(piece)}
    inputs: list[Cell] = []
    form: list[object] = []
    for cell in piece:
        form.append(_key_of(cell.op))
        for operand in cell.operands:
            if operand not in numbers:
                numbers[operand] = len(numbers)
                inputs.append(operand)
            form.append(numbers[operand])
    layouts = tuple([cell.layout for cell in inputs])
    key = tuple(form), layouts, tuple([numbers[cell] for cell in outputs]), device
    run = _programs.find(key)
    if run is None:
        run = _compile(key, _graph_of(piece, inputs, outputs), device)
    return _arrays_of(run(*[cell.array for cell in inputs]))


def _key_of(op: Op) -> Hashable:
    return op.identity if isinstance(op, Foreign) else op.key


def _graph_of(piece: Sequence[Cell], inputs: Sequence[Cell], outputs: Sequence[Cell]) -> Graph:
    graph = Graph("lazy", [cell.type for cell in inputs])
    values = dict(zip(inputs, graph.parameters, strict=True))
    for cell in piece:
        values[cell] = graph.add(cell.op, [values[operand] for operand in cell.operands]).output
    graph.results = tuple(values[cell] for cell in outputs)
    return graph


def run_op(op: Op, arrays: Sequence[Memory], device: DeviceRef) -> list[Memory]:
    """The outputs of one op, which may write some of `arrays` in place."""
    check_ops_can_run(device)
    key = _key_of(op), device, *[(array.dtype, array.shape) for array in arrays]
    run = _programs.find(key)
    if run is None:
        graph = Graph(op.name)
        for position, array in enumerate(arrays):
            kind = BufferType if position in op.written_operands else TensorType
            graph.add_parameter(kind(array.dtype, array.shape))
        graph.results = graph.add(op, graph.parameters).outputs
        run = _compile(key, graph, device)
    return _arrays_of(run(*arrays))


def _compile(key: Hashable, graph: Graph, device: DeviceRef) -> CompiledFunction:
    """The nodes have no locations, so that an error names the line of each later use."""
    # `StagedGraph` is built on `Tensor`, which needs this module.
    with importing:
        from stagec.frontend.programs.staged import StagedGraph

    with tracing(None):
        run = StagedGraph(Module(graph, device=device), Signature.flat(graph)).compile()
    # The key does not describe an extension op whose code has changed since it was applied.
    definitions = [node.op.definition for node in graph.nodes if isinstance(node.op, Foreign)]
    is_as_keyed = all(each.digest == each.present_digest() for each in definitions)
    return _programs.add(key, run) if is_as_keyed else run


def _arrays_of(returned: Any) -> list[Memory]:
    tensors = returned if isinstance(returned, tuple) else (returned,)
    return [tensor._memory() for tensor in tensors]
