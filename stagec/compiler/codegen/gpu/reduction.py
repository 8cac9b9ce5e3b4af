"""The generator of kernels with reductions: sums over any axes, pooling, softmax and norms.

A group of threads takes a row, or a vector of columns. It runs the reductions one after another,
and then writes the row. Where that would leave most of the GPU idle, each row is split among
several blocks: every reduction is then a launch, which leaves partial totals for the later ones.
The order of a sum thus follows from the shape and the target alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Combine, Val
from stagec.compiler.codegen.common.indexer import Mask
from stagec.compiler.codegen.common.reads import Reads, RowAxes, passes_of
from stagec.compiler.codegen.common.sizes import count_of, multiple_of, power_of_two, with_axes
from stagec.compiler.codegen.gpu.builder import WARP, warp_reduce
from stagec.compiler.codegen.gpu.elementwise import load_ahead, vector_width
from stagec.compiler.codegen.gpu.kernel import MOST_COST, GpuKernel, Scratch
from stagec.compiler.codegen.math import conversions, elementwise
from stagec.compiler.codegen.math.reductions import MOST_NARROW_STEPS
from stagec.compiler.passes.accesses import cost_of
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index
from stagec.ir.ops.reductions import FOLDS, identity_of

#: The threads of a block. With the larger number each has only half of the registers.
_THREADS, _MOST_THREADS = 256, 512
#: An op of up to this cost takes few registers.
_LIGHT_COST = 10
#: The vectors that a thread should have in flight, which hides the latency of memory.
_LOADS_IN_FLIGHT = 4
#: The registers of a thread that may hold its part of a row.
_ROW_REGISTERS = 64
#: A row in this many registers of each thread leaves room for the operands of the last pass.
_MODEST_ROW_REGISTERS = 16
#: Up to this many terms, as in pooling, a thread reduces its columns alone.
_FEW_TERMS = 16
#: A row shorter than this is read whole by one thread.
_SHORTEST_ROW = 4
#: A warp takes a row of symbolic length up to this, and a block a longer one.
_SHORT_ROW = 2048
#: A split has at least this many elements, and fewer splits than this do not repay their launches.
_SPLIT_ELEMENTS, _FEWEST_SPLITS = 1 << 14, 4
#: The blocks that keep a multiprocessor busy, and the partial totals that a thread may add.
_RESIDENT_BLOCKS, _MOST_PARTIALS = 4, 32


class _Sweep:
    """Vectors along the `inner` axes of `shape`, for each index of the `outer` ones.

    They have up to `most` lanes, and divide the `inner` axes evenly, so none needs a mask.
    """

    def __init__(self, shape: Shape, outer: Sequence[int], inner: Sequence[int], most: int) -> None:
        self.shape, self.outer, self.inner = shape, outer, inner
        self.rows, self.length = count_of(shape, outer), count_of(shape, inner)
        self.width = multiple_of(self.length, most)
        self.vectors_per_row = self.length // self.width
        self.vectors = self.rows * self.vectors_per_row


class _Config(NamedTuple):
    """One way to launch the kernel: a block is `groups` groups of `size` threads each."""

    size: int
    groups: int
    #: Whether neighboring threads are of different groups, as when they reduce down columns.
    is_interleaved: bool
    #: A thread with up to this many vectors needs no loop, and keeps their values in registers.
    most_unrolled: int
    #: The vectors in each iteration of a loop, whose loads are in flight together.
    unroll: int
    #: The blocks that share each group's work.
    splits: Size = 1
    gate: Size = 1
    #: The registers in which a thread keeps its part of the row.
    row_registers: int = 0


#: The number of a vector that a thread takes. With a false mask it is a repeat, and must not count.
_Item = tuple[Size, Mask | None]


def emit_reductions(kernel: GpuKernel, reads: Reads, reductions: list[Node]) -> None:
    rows = _Rows(kernel, reads, reductions)
    for config in _choose_configs(kernel, reads, rows.tasks, [*rows.sweeps.values(), rows.written]):
        if config.splits == 1:
            rows.emit_whole(config)
        else:
            rows.emit_split(config)


class _Rows(RowAxes):
    def __init__(self, kernel: GpuKernel, reads: Reads, reductions: list[Node]) -> None:
        super().__init__(reads, reductions, _SHORTEST_ROW)
        self.kernel, width = kernel, vector_width(kernel, reads)
        rows = [axis for axis in self.shared if axis not in self.columns]
        #: Each of its vectors is the work of one group: a row, or several columns.
        self.tasks = _Sweep(self.shape, rows, self.columns, width)
        along = 1 if self.columns else width
        #: What a group reads for each reduction.
        self.sweeps = {}
        for node in reductions:
            assert isinstance(node.op, ops.Reduce)
            inner = reads.inner_axes(node)
            outer = [axis for axis in node.op.axes if axis not in inner]
            self.sweeps[node] = _Sweep(node.inputs[0].shape, outer, inner, along)
        inner = reads.inner_run(self.serial)
        outer = [axis for axis in self.serial if axis not in inner]
        self.written = _Sweep(self.shape, outer, inner, along)

    def emit_whole(self, config: _Config) -> None:
        self._begin_launch(config)
        if 0 < config.row_registers <= _MODEST_ROW_REGISTERS:
            # A norm's weights then arrive with its row, and not after the reductions.
            for number, _ in self.group.unrolled_items(self.written.vectors) or ():
                load_ahead(self.kernel, self.reads, self._point(self.index, self.written, number))
        for node in self.reductions:
            self._set_result(node, self._reduce(node))
        self._write()

    def emit_split(self, config: _Config) -> None:
        """A launch for each reduction, and one that writes."""
        kernel, splits = self.kernel, config.splits
        partials: dict[Node, Scratch] = {}

        def begin(launch: _Config) -> None:
            self._begin_launch(launch)
            for earlier, array in partials.items():
                self._set_result(earlier, self._combine_partials(earlier, array, splits))

        for node in self.reductions:
            begin(config)
            total = self._reduce(node)
            count = config.gate * splits * self.tasks.vectors * self.tasks.width
            partials[node] = kernel.reserve(total.dtype, count)
            with kernel.within(self.group.rank, 1), kernel.masked(self.group.mask):
                self._partial(partials[node], self.group.split, splits).store(total)
        begin(config if self.serial else config._replace(splits=1))
        self._write()

    def _begin_launch(self, config: _Config) -> None:
        self.kernel.new_launch(config.gate)
        self.group = _ThreadGroup(self.kernel, config, self.tasks.vectors)
        self._places: dict[tuple[Size, Size, Size, int], tuple[Size, Size]] = {}
        self.index = self._point((0,) * len(self.shape), self.tasks, self.group.task)

    def _partial(self, array: Scratch, split: Size, splits: Size) -> Ptr:
        """Where the running group's total of `split` lies. Neighboring threads read neighbors."""
        task = self.group.task
        position = split * self.tasks.vectors + task if self.columns else task * splits + split
        return self.kernel.scratch(array, position * self.tasks.width)

    def _combine_partials(self, node: Node, array: Scratch, splits: Size) -> Val:
        def partial_total(split: Size) -> Val:
            return self._partial(array, split, splits).load(self.tasks.width, constant=True)

        return self._fold(node, array.dtype, splits, partial_total, is_split=False)

    def _reduce(self, node: Node) -> Val:
        """The total of a reduction, or of the running block's split of it."""
        (operand,), sweep, config = node.inputs, self.sweeps[node], self.group.config
        assert isinstance(node.op, ops.Reduce)
        corner, dtype = self.reads.index_at(node.output, self.index), operand.dtype.widened
        most = config.size * config.unroll * MOST_NARROW_STEPS
        is_long_sum = node.op.reducer == "sum" and dims.bounds(sweep.vectors)[1] > most
        if dtype.is_float and (is_long_sum or node.op.reducer == "prod"):
            dtype = DType.float64

        def element(number: Size) -> Val:
            value = self.kernel.elements.at(operand, self._point(corner, sweep, number))
            # A long sum adds a few terms before it widens. A product widens first, as a few of its
            # factors might overflow where the whole does not.
            value = value if is_long_sum else value.to(dtype)
            return value.spread(sweep.width * self.tasks.width)

        return self._fold(node, dtype, sweep.vectors, element, is_split=True)

    def _fold(
        self, node: Node, dtype: DType, count: Size, element: Callable[[Size], Val], is_split: bool
    ) -> Val:
        """The group's total, in `dtype`, of `count` elements."""
        assert isinstance(node.op, ops.Reduce)
        identity, lanes = identity_of(node.op.reducer, node.output.dtype), self.tasks.width
        combine: Combine = partial(elementwise.apply, FOLDS[node.op.reducer])

        def add(items: Sequence[_Item], totals: list[Val]) -> list[Val]:
            values = []
            for number, mask in items:
                value = element(number).fold(combine, lanes)
                values.append(value if mask is None else mask.lanes.select(value, identity))
            return [combine(totals[0], _fold_pairwise(values, combine).to(dtype))]

        start = self.kernel.builder.constant(identity, dtype, lanes)
        (total,) = self.group.stride_loop(count, [start], add, is_split)
        return self.group.all_reduce(total, combine)

    def _set_result(self, node: Node, total: Val) -> None:
        elements = self.kernel.elements
        elements.given[node.output] = conversions.convert(total, total.dtype, node.output.dtype)
        self.derive_statistics(elements, self.index)

    def _write(self) -> None:
        kernel = self.kernel

        def write(items: Sequence[_Item], _: list[Val]) -> list[Val]:
            points = [(self._point(self.index, self.written, n), mask) for n, mask in items]
            for point, _mask in points:  # Ahead of any branch, so that the loads overlap.
                kernel.elements.at(kernel.written, point)
            for point, mask in points:
                with kernel.masked(mask):
                    kernel.write(point, None)
            return []

        with kernel.masked(self.group.mask):
            self.group.stride_loop(self.written.vectors, [], write, is_split=True)

    def _point(self, index: Index, sweep: _Sweep, number: Size) -> Index:
        """`index`, with the axes of `sweep` set to its vector of that `number`."""
        key = number, sweep.rows, sweep.length, sweep.width
        if key not in self._places:
            row, in_row = self.kernel.unflatten(number, (sweep.rows, sweep.vectors_per_row))
            lanes = self.kernel.indexer.vector_variable(sweep.length, in_row, sweep.width)
            self._places[key] = row, lanes
        row, lanes = self._places[key]
        index = with_axes(index, sweep.shape, sweep.outer, row)
        return with_axes(index, sweep.shape, sweep.inner, lanes)


class _ThreadGroup:
    """The running thread's group, in a new grid that has a group for each of `tasks`."""

    def __init__(self, kernel: GpuKernel, config: _Config, tasks: Size) -> None:
        self.kernel, self.config = kernel, config
        size, groups = config.size, config.groups
        block, self.split = kernel.grid(
            size * groups, dims.ceil_divide(tasks, groups), config.splits
        )
        if config.is_interleaved:
            self.rank, self._number = kernel.unflatten(kernel.thread, (size, groups))
        else:
            self._number, self.rank = kernel.unflatten(kernel.thread, (groups, size))
        #: A group past the end repeats the last task, and is masked.
        self.task, self.mask = kernel.clamp(block * groups + self._number, tasks)
        self._unrolled: dict[Size, list[_Item]] = {}

    def unrolled_items(self, count: Size) -> list[_Item] | None:
        """The running thread's share of `count` items, unless that needs a loop."""
        size = self.config.size
        if not isinstance(count, int) or count > size * self.config.most_unrolled:
            return None
        if count not in self._unrolled:  # Equal indices let a later pass reuse what was loaded.
            numbers = [first + self.rank for first in range(0, count, size)]
            self._unrolled[count] = [self.kernel.clamp(number, count) for number in numbers]
        return self._unrolled[count]

    def stride_loop(
        self,
        count: Size,
        carried: list[Val],
        body: Callable[[Sequence[_Item], list[Val]], list[Val]],
        is_split: bool,
    ) -> list[Val]:
        """Runs `body` on the thread's share of `count` items, a few at a time.

        The items are dealt to the group's threads, and if `is_split` to those of all splits.
        """
        kernel, size, unroll = self.kernel, self.config.size, self.config.unroll
        split, splits = (self.split, self.config.splits) if is_split else (0, 1)
        if splits == 1 and (items := self.unrolled_items(count)) is not None:
            return body(items, carried) if items else carried
        b, value = kernel.builder, kernel.value
        first, stride = value(split * size + self.rank), value(splits * size)

        def take(several: int, start: Val, values: list[Val]) -> list[Val]:
            numbers = [kernel.variable(count, start + stride * i) for i in range(several)]
            return body([(number, None) for number in numbers], values)

        if unroll > 1 and dims.bounds(count)[1] > size * (unroll - 1):
            first, *carried = b.repeat(
                [first, *carried],
                lambda state: state[0] + stride * (unroll - 1) < value(count),
                lambda state: [state[0] + stride * unroll, *take(unroll, state[0], state[1:])],
            )
        return b.fold(first, value(count), carried, partial(take, 1), stride)

    def all_reduce(self, total: Val, combine: Combine) -> Val:
        """Folds the totals of the group's threads in a fixed order. Each gets the result."""
        kernel, size, groups = self.kernel, self.config.size, self.config.groups
        if not self.config.is_interleaved:
            return kernel.block_reduce(total, combine, size)
        in_warp = min(size, max(WARP // groups, 1))
        total = warp_reduce(total, combine, in_warp, groups)
        if in_warp == size:
            return total
        warps, lanes, pitch = size // in_warp, total.lanes, groups * total.lanes
        totals = kernel.pointer(kernel.shared(total.dtype, warps * pitch), self._number * lanes)
        with kernel.within(self.rank % in_warp, 1):
            kernel.pointer(totals, self.rank // in_warp * pitch).store(total)
        kernel.barrier()
        return _fold_pairwise([(totals + i * pitch).load(lanes) for i in range(warps)], combine)


def _fold_pairwise(values: Sequence[Val], combine: Combine) -> Val:
    """Folds `values` as a tree, which is quicker and more accurate than a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(_fold_pairwise(values[:half], combine), _fold_pairwise(values[half:], combine))


# The choice of launches


def _choose_configs(
    kernel: GpuKernel, reads: Reads, tasks: _Sweep, sweeps: Sequence[_Sweep]
) -> list[_Config]:
    """Up to three launches: for short rows, for long ones, and for long ones that are few."""
    vectors = max((sweep.vectors for sweep in sweeps), key=lambda size: dims.bounds(size)[1])
    width = tasks.width * max(sweep.width for sweep in sweeps)
    registers = width * _registers_kept(kernel.graph, reads)
    usual = _usual_config(kernel, reads, tasks, dims.bounds(vectors)[1], width, registers)

    blocks = dims.maximum(dims.ceil_divide(tasks.vectors, usual.groups), 1)
    wanted = dims.ceil_divide(kernel.target.multiprocessors * _RESIDENT_BLOCKS, blocks)
    worthwhile = vectors // max(_SPLIT_ELEMENTS // (width * usual.groups), 1)
    splits = dims.minimum(dims.minimum(wanted, usual.size * _MOST_PARTIALS), worthwhile)
    is_split = _reaches(wanted, _FEWEST_SPLITS) * _reaches(worthwhile, _FEWEST_SPLITS)

    small, short = (1, _FEW_TERMS) if tasks.inner else (WARP, _SHORT_ROW // width)
    is_short: Size = 0
    if not isinstance(vectors, int) and usual.size > _LOADS_IN_FLIGHT * small:
        is_short = 1 - _reaches(vectors, short)
    is_unrolled = isinstance(vectors, int) and vectors <= usual.size * usual.most_unrolled
    row_registers = registers * int(dims.ceil_divide(vectors, usual.size)) if is_unrolled else 0
    configs = [
        usual._replace(size=small, groups=_THREADS // small, gate=is_short),
        usual._replace(gate=1 - is_short - is_split, row_registers=row_registers),
        usual._replace(splits=splits, gate=is_split),
    ]
    return [config for config in configs if config.gate != 0]


def _usual_config(
    kernel: GpuKernel, reads: Reads, tasks: _Sweep, vectors: float, width: int, registers: int
) -> _Config:
    """The launch for rows of up to `vectors` vectors. Keeping one vector takes `registers`."""
    affordable = max(MOST_COST // (reads.cost * width), 1)
    most_unrolled = min(affordable, max(_ROW_REGISTERS // registers, 1), _FEW_TERMS)
    unroll = min(affordable, max(min(_FEW_TERMS // width, 2 * _LOADS_IN_FLIGHT), 2))
    if tasks.inner:  # Down columns, it is the groups that read side by side.
        side_by_side = power_of_two(dims.bounds(tasks.vectors_per_row)[1], WARP)
        size = power_of_two(vectors / _LOADS_IN_FLIGHT, _THREADS // side_by_side)
        size = 1 if vectors <= _FEW_TERMS else size
        return _Config(size, _THREADS // size, True, most_unrolled, unroll)
    threads = _MOST_THREADS if all(map(_is_light, kernel.graph.nodes)) else _THREADS
    per_thread = min(most_unrolled, _LOADS_IN_FLIGHT if width > 1 else 2 * _LOADS_IN_FLIGHT)
    side_by_side = power_of_two(vectors / 2, max(WARP // width, 2 * _LOADS_IN_FLIGHT))
    size = max(power_of_two(vectors / per_thread, threads), side_by_side)
    return _Config(size, max(_THREADS // 2 // size, 1), False, most_unrolled, unroll)


def _is_light(node: Node) -> bool:
    """Whether it takes few registers. Most mathematical functions take many."""
    return cost_of(node) <= _LIGHT_COST or node.op == ops.Elementwise("exp")


def _reaches(size: Size, limit: int) -> Size:
    """1 if `size >= limit`, and else 0."""
    return dims.minimum(size, limit) // limit


def _registers_kept(graph: Graph, reads: Reads) -> int:
    """The most registers per element of a row that hold values from one pass for a later one."""
    passes, readers = passes_of(graph), graph.readers()
    ends = [node for node in graph.nodes if isinstance(node.op, ops.Reduce) or node is reads.root]

    def first_pass(value: Value) -> int:
        return min(map(ends.index, passes[value]))

    kept = [0] * len(ends)
    for value in passes:
        if value.type.size != 1 and value not in reads.statistics:
            uses = [ends.index(n) if n in ends else first_pass(n.output) for n in readers[value]]
            for number in range(first_pass(value), max(uses)):
                kept[number] += max(value.dtype.itemsize // 4, 1)
    return max(*kept, 1)
