"""The generator of scatters."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.sizes import count_of, index_along
from stagec.compiler.codegen.cpu.kernel import Kernel
from stagec.compiler.codegen.math import conversions
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.ir import ops
from stagec.ir.dims import Shape
from stagec.ir.graph import Node
from stagec.ir.indices import Index, flatten_index


def emit_scatter(kernel: Kernel, node: Node) -> None:
    """Copies, then updates. It is one task, so that equal indices combine in their order."""
    op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
    assert isinstance(op, ops.Scatter)
    (x, updates, *indices), axis, combiner = node.inputs, op.axis, op.combiner
    elements, result = kernel.elements, node.output if node.outputs else x

    def copy(index: Index, mask: Mask | None) -> None:
        kernel.store(result, index, elements.at(x, index, mask), mask)

    def update(index: Index, mask: Mask | None) -> None:
        place = elements.picked(axis, x, indices, index, mask)
        value = elements.at(updates, index, mask)
        if combiner != "replace":
            offset = flatten_index(place, x.shape)
            old = kernel.indexer.load(kernel.memory[result], offset, mask, constant=False)
            value = apply_rounded(combiner, [conversions.from_storage(old), value], x.dtype)
        kernel.store(result, place, value, mask)

    if result is not x:
        # In a loop the result may be the operand's own memory: see `updated_in_place`.
        source, target = kernel.memory.get(x), kernel.memory[result]
        is_apart = None if source is None else source.to_integer().ne(target.to_integer())
        with nullcontext() if is_apart is None else kernel.builder.when(is_apart):
            _visit_in_order(kernel, x.shape, bool(x.shape), copy)
    _visit_in_order(kernel, updates.shape, axis + len(indices) < len(x.shape), update)


def _visit_in_order(
    kernel: Kernel, shape: Shape, with_vectors: bool, body: Callable[[Index, Mask | None], None]
) -> None:
    rows = range(len(shape) - with_vectors)
    with kernel.each(count_of(shape, rows)) as row:
        index = index_along(shape, rows, row)
        if with_vectors:
            outer = index[:-1]
            kernel.sweep(shape[-1], kernel.width, lambda at: body((*outer, at.position), at.mask))
        else:
            body(index, None)
