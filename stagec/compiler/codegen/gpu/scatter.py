"""The generator of scatters: it copies all but a buffer, sorts the updates, and applies them.

The sort is stable, and one thread takes all the updates of an element. Equal indices thus combine
in their order, and no atomic operation is needed.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.sort import Entries, Sort, position_dtype
from stagec.compiler.codegen.math.elementwise import apply_rounded
from stagec.compiler.codegen.math.reductions import Entry
from stagec.compiler.passes.accesses import picked_index
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.graph import Node, Value
from stagec.ir.indices import flatten_index, unflatten_index

#: Of many updates to one element, so many are read at once.
_UPDATES_AT_ONCE = 8


def emit_scatter(kernel: GpuKernel, node: Node) -> None:
    if node.outputs:
        _copy(kernel, node.inputs[0], node.output)
    if 0 not in node.inputs[1].shape:
        updates = _Updates(kernel, node)
        updates.sort()
        updates.apply()


def _copy(kernel: GpuKernel, x: Value, result: Value) -> None:
    size, width = x.type.size, VECTOR_BYTES // x.dtype.widened.itemsize
    with kernel.thread_per_element((dims.ceil_divide(size, width),)) as (number,):
        position, mask = kernel.vector(size, number, width)
        index = unflatten_index(position, x.shape)
        kernel.store(result, index, kernel.elements.at(x, index, mask), mask)


class _Updates:
    """A pick is one element of the index tensors. Its place is flattened over the indexed axes."""

    def __init__(self, kernel: GpuKernel, node: Node) -> None:
        op = node.op.scatter if isinstance(node.op, ops.BufferScatter) else node.op
        assert isinstance(op, ops.Scatter)
        self.x, self.updates, *self.indices = node.inputs
        self.kernel, self.op, self.result = kernel, op, node.output if node.outputs else self.x
        axis, shape, indexed = op.axis, self.x.shape, len(self.indices)
        self.before, self.after = shape[:axis], shape[axis + indexed :]
        self.places = shape[axis : axis + indexed]
        self.picks = picked_index(axis, self.updates.shape, shape, indexed)
        self.count = dims.product(self.picks)
        extents = dims.product(self.places), self.count
        self.arrays = [kernel.reserve(position_dtype(extent), self.count) for extent in extents]

    def _sorted(self) -> Entries:
        return Entries(*map(self.kernel.scratch, self.arrays))

    def sort(self) -> None:
        kernel, dtype = self.kernel, self.arrays[0].dtype

        def place(_: Size, pick: Size) -> Val:
            among = unflatten_index(pick, self.picks)
            pairs = zip(self.indices, self.places, strict=True)
            chosen = tuple(kernel.elements.position(x, among, size, None) for x, size in pairs)
            return kernel.value(flatten_index(chosen, self.places)).to(dtype)

        def write(_: Size, rank: Size, entry: Entry) -> None:
            self._sorted()[kernel.value(rank)] = entry

        Sort(kernel, 1, self.count, self.count, dtype, place, write).emit()

    def apply(self) -> None:
        kernel = self.kernel
        kernel.new_launch()
        b = kernel.builder
        picks, count, axis = self._sorted(), kernel.value(self.count), self.op.axis
        with kernel.thread_per_element((*self.before, self.count, *self.after)) as index:
            before, rank, after = index[:axis], kernel.value(index[axis]), index[axis + 1 :]
            own = picks.keys[rank]
            place = kernel.variable(dims.product(self.places), b.index(own))
            target = (*before, *unflatten_index(place, self.places), *after)

            def has_own_place(other: Val) -> Val:
                exists = (other >= 0) & (other < count)
                return exists & picks.keys[exists.select(other, rank)].eq(own)

            def update(other: Val) -> Val:
                pick = kernel.variable(self.count, b.index(picks.positions[other]))
                at = (*before, *unflatten_index(pick, self.picks), *after)
                return kernel.elements.at(self.updates, at)

            def combine(total: Val, other: Val) -> Val:
                return apply_rounded(self.op.combiner, [total, update(other)], self.x.dtype)

            def combine_several(state: list[Val]) -> list[Val]:
                first, total = state
                for other in (first + i for i in range(_UPDATES_AT_ONCE)):
                    combined = combine(total, other.minimum(count - 1))
                    total = has_own_place(other).select(combined, total)
                return [first + _UPDATES_AT_ONCE, total]

            if self.op.combiner == "replace":
                with b.when(~has_own_place(rank + 1)):
                    kernel.store(self.result, target, update(rank), None)
            else:
                with b.when(~has_own_place(rank - 1)):
                    start = [rank + 1, combine(kernel.elements.at(self.x, target), rank)]
                    _, total = b.repeat(
                        start, lambda state: has_own_place(state[0]), combine_several
                    )
                    kernel.store(self.result, target, total, None)
