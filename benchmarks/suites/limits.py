"""What the machine can do, by two loops that share no kernel with stagec's operators."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from benchmarks import settings
from benchmarks.results import Result
from benchmarks.suite import Case, Suite, Turn
from benchmarks.timing import fastest, repeated
from stagec import DType
from stagec.runtime.target import host_target

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder
    from stagec.compiler.codegen.builder.pointers import Ptr
    from stagec.compiler.codegen.builder.values import Val

ARITHMETIC = Case("float32 multiply-adds in registers", flops=4 * 10**9)
READS = Case("reads of 512 MiB", bytes_read=2**29)


def best_rates(result: Result) -> tuple[float, float]:
    """FLOP/s and bytes a second, each of its best round."""
    arithmetic, reads = (min(result.seconds[case.name]["machine"]) for case in (ARITHMETIC, READS))
    return ARITHMETIC.flops / arithmetic, READS.bytes_read / reads


def _multiply_add(b: Builder, data: Ptr, flops: Val) -> None:
    """Enough independent chains to hide the instruction's latency."""
    lanes, chains = b.target.lanes(DType.float32), host_target().vector_registers - 4
    factor, *initial = [(data + index * lanes).load(lanes) for index in range(chains + 1)]

    def step(_: Val, sums: list[Val]) -> list[Val]:
        return [b.fma(factor, factor, total) for total in sums]

    data.store(reduce(lambda x, y: x + y, b.fold(0, flops, initial, step, 2 * lanes * chains)))


def _reader(streams: int) -> Callable[[Builder, Ptr, Val], None]:
    """Sums `streams` parts of the data side by side, 64 bytes of each at a time."""

    def read(b: Builder, data: Ptr, count: Val) -> None:
        lanes = 16
        length = count // (streams * lanes) * lanes

        def step(index: Val, sums: list[Val]) -> list[Val]:
            starts = [data + length * stream for stream in range(streams)]
            return [x + (start + index).load(lanes) for x, start in zip(sums, starts, strict=True)]

        zeros = [b.constant(0, DType.float32, lanes)] * streams
        data.store(reduce(lambda x, y: x + y, b.fold(0, length, zeros, step, lanes)))

    return read


def _on_every_thread(
    kernel: Callable[[Builder, Ptr, Val], None], data: list[np.ndarray], count: int
) -> Turn:
    """Runs `kernel(part, count)` on a thread for each part of the data."""
    from stagec.compiler.codegen.builder.builder import Unit
    from stagec.compiler.codegen.builder.pointers import PointerTo
    from stagec.compiler.lowering import cpu, machine
    from stagec.runtime.cpu.machine_code import Library

    with cpu.kernel_context():
        unit = Unit(host_target())
        unit.routine("loop", [PointerTo(DType.float32), DType.int64], kernel, exported=True)
        cpu.lower_to_llvm_dialect(unit.module)
        library = Library(machine.emit_object(cpu.translate(unit.module), host_target()), ["loop"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    def run() -> None:
        loop = signature(library.address("loop"))
        threads = [threading.Thread(target=loop, args=(x.ctypes.data, count)) for x in data]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return repeated(run, seconds=0)


def machine(case: str) -> Turn:
    threads = settings.threads()
    if case == ARITHMETIC.name:
        data = [np.full(1024, 1e-6, np.float32) for _ in range(threads)]
        return _on_every_thread(_multiply_add, data, ARITHMETIC.flops // threads)
    count = READS.bytes_read // 4 // threads
    # No two pages are alike, so a hypervisor cannot merge them.
    data = [np.random.default_rng(seed).random(count, np.float32) for seed in range(threads)]
    return fastest(*(_on_every_thread(_reader(streams), data, count) for streams in (3, 5, 7)))


SUITE = Suite("The machine's limits", [ARITHMETIC, READS], {"machine": machine}, rounds=9)
