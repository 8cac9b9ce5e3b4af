"""Emits the function of one kernel. `GENERATORS` says which generator an op calls for."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.extension import verify_extensions
from stagec.compiler.codegen.common.indexer import Indexer
from stagec.compiler.codegen.cpu.extension import emit_cpu_kernel
from stagec.compiler.codegen.cpu.int4 import emit_quantize_int4
from stagec.compiler.codegen.cpu.kernel import THREADS, Extra, Kernel
from stagec.compiler.codegen.cpu.loops import emit_loops
from stagec.compiler.codegen.cpu.matmul import emit_matmul
from stagec.compiler.codegen.cpu.slabs import with_slabs_in_memory
from stagec.compiler.codegen.extensions.memory import CheckNumbers, Guard
from stagec.compiler.schedule.launches import is_extension
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node
from stagec.ir.op import Op
from stagec.runtime.cpu.interface import Context
from stagec.support.process import importing, uninterrupted


def _imported_on_use(module: str, name: str) -> Callable[[Kernel, Node], None]:
    """A generator of this package. A program needs few, and each import delays a first result."""

    def emit(kernel: Kernel, node: Node) -> None:
        # A package whose import was broken off would lack some modules.
        with importing, uninterrupted():
            generator = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        generator(kernel, node)

    return emit


#: The first of these ops that a kernel has chooses. Without any, `emit_loops` generates it.
GENERATORS: dict[type[Op], Callable[[Kernel, Node], None]] = {
    ops.DepthwiseConv: _imported_on_use("depthwise", "emit_depthwise"),
    ops.MatMul: emit_matmul,
    ops.PackedMatMul: emit_matmul,
    ops.DotMatMul: emit_matmul,
    ops.QuantizeInt4: emit_quantize_int4,
    ops.BlockMatMul: _imported_on_use("blocks.matmul", "emit_block_matmul"),
    ops.BlockLookup: _imported_on_use("blocks.lookup", "emit_block_lookup"),
    ops.FitBlocks: _imported_on_use("blocks.fitting", "emit_fit_blocks"),
    ops.PackBlocks: _imported_on_use("blocks.packing", "emit_pack_blocks"),
    ops.PackCodes: _imported_on_use("blocks.coded", "emit_pack_codes"),
    ops.GroupedMatMul: _imported_on_use("grouped_matmul", "emit_grouped_matmul"),
    ops.RoundGroups: _imported_on_use("rounding", "emit_round_groups"),
    ops.WinogradConv: _imported_on_use("winograd", "emit_winograd"),
    ops.IntegerWinogradConv: _imported_on_use("integer_winograd", "emit_integer_winograd"),
    ops.PhasedConv: _imported_on_use("phases", "emit_phases"),
    ops.StreamedAttention: _imported_on_use("attention", "emit_attention"),
    ops.DotAttention: _imported_on_use("attention", "emit_attention"),
    ops.Moments: _imported_on_use("moments", "emit_moments"),
    ops.PackedRecurrence: _imported_on_use("recurrence", "emit_recurrence"),
    ops.Scan: _imported_on_use("scan", "emit_scan"),
    ops.ScanBlocks: _imported_on_use("scan", "emit_scan"),
    ops.Scatter: _imported_on_use("scatter", "emit_scatter"),
    ops.BufferScatter: _imported_on_use("scatter", "emit_scatter"),
    ops.ListRuns: _imported_on_use("compaction", "emit_list_runs"),
    ops.PackMask: _imported_on_use("compaction", "emit_pack_mask"),
    ops.SetBits: _imported_on_use("compaction", "emit_set_bits"),
    ops.ArgSort: _imported_on_use("sorting", "emit_argsort"),
    ops.SortBlocks: _imported_on_use("sorting", "emit_sort_blocks"),
    ops.MergeBlocks: _imported_on_use("sorting", "emit_merge_blocks"),
}


class EmittedKernel(NamedTuple):
    """A kernel's function, the tasks that a launch has, and the scratch bytes of each thread.

    Its arguments are the addresses of the table of sizes, of its operands and of its results.
    The words of `Extra` follow them.
    """

    name: str
    tasks: Size
    scratch_bytes: Size
    rounds: Size | None

    @property
    def counts_threads(self) -> bool:
        return THREADS.name in dims.symbols(self.tasks)


class _LoadedDims(dict[str, Val]):
    """Loads each dim when it is first asked for, where the whole function can use it."""

    def __init__(self, b: Builder, sizes: Ptr, names: Sequence[str], threads: Ptr) -> None:
        self._builder, self._outermost, self._sizes, self._names = b, b.scope, sizes, names
        self._threads = threads

    def __missing__(self, name: str) -> Val:
        with self._builder.back_in(self._outermost):
            if name == THREADS.name:
                self[name] = self._threads.load().maximum(1)
            else:
                self[name] = self._sizes[self._names.index(name)]
        return self[name]


def load_dims(b: Builder, sizes: Ptr, names: Sequence[str], threads: Ptr) -> Indexer:
    """An indexer that knows the dims, from the table of sizes, and the number of threads."""
    return Indexer(b, _LoadedDims(b, sizes, names, threads))


def emit_kernel(
    unit: Unit, name: str, graph: Graph, dim_names: Sequence[str], numbers: CheckNumbers
) -> EmittedKernel:
    """Adds the function of the kernel `graph` to `unit`."""
    built: list[Kernel] = []

    def body(b: Builder, arguments: Ptr, task: Val, scratch: Ptr) -> None:
        memory = {
            value: (arguments + word).load_pointer(value.dtype)
            for word, value in enumerate([*graph.parameters, *graph.results], start=1)
        }
        extras = arguments + (len(memory) + 1)
        sizes = arguments.load_pointer(DType.int64)
        indexer = load_dims(b, sizes, dim_names, extras + Extra.THREADS)
        plain, addresses = with_slabs_in_memory(indexer, graph, memory)
        built.append(kernel := Kernel(indexer, plain, addresses, task, scratch, extras))
        anchor = next((x for op in GENERATORS for x in plain.nodes if type(x.op) is op), None)
        if is_extension(graph):
            context = (extras + Extra.CONTEXT).load_pointer(DType.int64)
            emit_cpu_kernel(kernel, Guard(context + Context.FAILED_CHECK, numbers))
        elif anchor is None:
            emit_loops(kernel)
        else:
            GENERATORS[type(anchor.op)](kernel, anchor)

    unit.routine(name, [PointerTo(DType.int64), DType.int64, PointerTo()], body)
    verify_extensions(unit, graph)
    return EmittedKernel(name, built[0].tasks, built[0].scratch_bytes, built[0].rounds)
