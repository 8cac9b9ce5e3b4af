"""From the kernel builder to linked code."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

from stagec.compiler.codegen.builder.pointers import PointerTo
from stagec.compiler.lowering.cpu import compile_thread_pool, kernel_context, translate
from stagec.compiler.lowering.machine import emit_assembly, emit_object
from stagec.errors import InternalError, UnsupportedError
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.target import describe_cpu, host_target
from tests.lowering.kernels import library_of, llvm_ir_of, thread_pool_code
from tests.processes import run_alone

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

FLOATS = [PointerTo(DType.float32)]
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def call(library, array):
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("kernel"))(array.ctypes.data)
    return array


def square_and_add(b, x):
    with b.loop(0, 64, 16) as i:
        value = (x + i).load(16)
        (x + i).store(b.fma(value, value, value))


def test_threads_compile_at_once():
    def scale(factor):
        library = library_of(FLOATS, lambda b, x: x.store(x.load(4) * factor))
        return call(library, np.ones(4, np.float32))[3]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(scale, range(24))) == list(range(24))


def test_code_calls_the_c_library():
    def remainder(b, x):
        x[0] = b.pure("arith.remf", [x[0], x[1]], DType.float32, 1)

    assert call(library_of(FLOATS, remainder), np.float32([7.5, 2]))[0] == 1.5


def test_there_is_no_fast_math():
    library = library_of(FLOATS, lambda b, x: x.store(x.load(4) * 0.0 + 0.0))
    result = call(library, np.float32([np.inf, np.nan, -1, 1]))
    assert np.isnan(result).tolist() == [True, True, False, False]
    assert not np.signbit(result[2])


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "expected"),
    [
        (X86, "x86-64", "", ["mulps", "%xmm"]),
        (X86, "haswell", "+avx2,+fma", ["vfmadd", "%ymm"]),
        (X86, "skylake-avx512", "+avx512bw,+fma", ["vfmadd", "%zmm"]),
        (ARM, "generic", "", ["fmla", ".4s"]),
    ],
)
def test_vectors_have_the_targets_full_width(triple, cpu, features, expected):
    target = describe_cpu(triple, cpu, features)
    assembly = emit_assembly(llvm_ir_of(FLOATS, square_and_add, target), target)
    assert all(text in assembly for text in expected)


def test_the_thread_pool_compiles_for_other_systems():
    assert compile_thread_pool(ARM).startswith(b"\x7fELF")
    assert b"_stagec_parallel" in compile_thread_pool("arm64-apple-darwin23")
    with pytest.raises(UnsupportedError, match="riscv64"):
        compile_thread_pool("riscv64-unknown-linux-gnu")


def test_invalid_code_is_an_error():
    with pytest.raises(InternalError, match=r"arith\.addi"):
        llvm_ir_of(FLOATS, lambda b, x: b.pure("arith.addi", [x[0], x[1]], DType.float32, 1))
    with pytest.raises(InternalError, match="LLVM rejects"):
        emit_object("no IR", host_target())
    with pytest.raises(UnsupportedError, match="abacus"):
        emit_object("", describe_cpu("abacus", "", ""))


def test_a_missing_symbol_is_an_error():
    llvm_ir = "declare void @absent() define void @kernel() { call void @absent() ret void }"
    with pytest.raises(InternalError, match="cannot be linked"):
        Library(emit_object(llvm_ir, host_target()), ["kernel"])
    with pytest.raises(InternalError, match="unheard_of"):
        Library(thread_pool_code(), ["unheard_of"])
    with pytest.raises(InternalError, match="cannot be linked"):
        Library(b"no object", ["kernel"])


def test_linking_does_not_import_mlir():
    script = "import sys, stagec.runtime.cpu.thread_pool; sys.exit('mlir' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def compile_and_drop(count):
    """Gives the bytes that are resident afterwards, and the number of mappings."""
    for number in range(count):
        library_of(FLOATS, lambda b, x, number=number: x.store(x.load() + number))
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), Path("/proc/self/maps").read_text().count("\n")


def check_memory_stays_level():
    resident, mappings = compile_and_drop(100)
    resident_after, mappings_after = compile_and_drop(250)
    assert resident_after - resident < 4 << 20
    assert mappings_after - mappings < 10
    assert "mlir.dialects.llvm" not in sys.modules


@linux_only
def test_memory_stays_level():
    run_alone(check_memory_stays_level)


@linux_only
def test_the_text_of_a_translation_is_freed():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    with kernel_context():
        module = ir.Module.parse(f'llvm.mlir.global constant @text("{"x" * 2**18}")')
        before = resident_bytes()
        assert all(len(translate(module)) > 2**18 for _ in range(40))
    assert resident_bytes() - before < 5 << 20
