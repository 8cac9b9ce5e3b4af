"""Makes the object file and the weights file of a C library, from a program's machine code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from stagec.compiler.codegen.c import session
from stagec.compiler.codegen.c.builder import CUnit
from stagec.compiler.codegen.c.checksum import CHECKSUM, STRIPE_BYTES, emit_checksum
from stagec.compiler.codegen.c.weights import CHUNK_BYTES, WeightsFile
from stagec.compiler.lowering import cpu, elf
from stagec.compiler.lowering.machine import emit_object
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.function import UnboundFunction
from stagec.runtime.target import CpuTarget, describe_cpu, host_target
from stagec.runtime.weights.binding import Packed
from stagec.support import resources

_CHECKSUM_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


def library_files(
    program: UnboundFunction, packed: Packed, name: str
) -> tuple[bytes, list[bytes | memoryview]]:
    """The object, whose visible symbols begin with `name`, and the pieces of the weights file."""
    code, table = program.executable.code, program.executable.program.table
    block = _used_part(packed, program)
    padding = bytes(-block.size % STRIPE_BYTES)
    offsets = [packed.offsets[position] for position in table]
    checksums = _checksums(block, padding)
    file = WeightsFile(block.size + len(padding), checksums, offsets, code.object_file)

    # Until a session has checked the CPU, only instructions that every CPU has may run.
    baseline = describe_cpu(code.target.triple, "generic", "")
    parts = [
        code.object_file,
        cpu.compile_thread_pool(baseline.triple),
        _checksum_code(code.target),
        _compile(session.Session(program, file).emit, baseline),
    ]
    if baseline.triple.startswith("x86"):
        parts.append(emit_object(resources.read_text("lowering/cpu/cpuid.ll"), baseline))
    exports = {symbol: f"{name}_{verb}" for verb, symbol in session.SYMBOLS.items()}
    # One long write lets the system cache the weights in huge pages.
    return elf.join(parts, exports), [file.header, block.data, padding]


def _used_part(packed: Packed, program: UnboundFunction) -> Array:
    items = zip(packed.offsets, program.executable.program.stored, strict=True)
    return packed.block[: max((start + item.nbytes for start, item in items), default=0)]


def _checksums(block: Array, padding: bytes) -> list[int]:
    """The checksum of each chunk of `block`, with `padding` after the last."""
    library = Library(_checksum_code(host_target()), [CHECKSUM])
    checksum = _CHECKSUM_TYPE(library.address(CHECKSUM))
    chunks = [block[start : start + CHUNK_BYTES] for start in range(0, block.size, CHUNK_BYTES)]
    if padding:
        chunks[-1] = np.pad(chunks[-1], (0, len(padding)))
    return [checksum(address_of(chunk), chunk.size) for chunk in chunks]


@cache
def _checksum_code(target: CpuTarget) -> bytes:
    return _compile(emit_checksum, target)


def _compile(emit: Callable[[CUnit], None], target: CpuTarget) -> bytes:
    with cpu.kernel_context():
        emit(unit := CUnit(target))
        cpu.lower_to_llvm_dialect(unit.module)
        llvm_ir = cpu.translate(unit.module)
    return emit_object(llvm_ir, target)
