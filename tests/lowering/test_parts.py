"""Long LLVM IR is compiled in parts, on several threads, into one object file."""

import ctypes
import threading

import pytest

import stagec
from stagec import InternalError
from stagec.compiler.lowering import machine, parts
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.target import host_target, named_target
from stagec.support.llvm import llvm
from stagec.support.threads import map_on_threads

#: Its functions call each other by name and by address, and use constants and the C library.
PROGRAM = """
declare double @fmod(double, double)

define internal double @scale(double %x) {
  %y = fmul double %x, 1.5
  ret double %y
}

define internal double @wrap(double %x) {
  %y = call double @fmod(double %x, double 7.25)
  ret double %y
}

define internal double @apply(ptr %function, double %x) {
  %y = call double %function(double %x)
  %z = fadd double %y, 0.125
  ret double %z
}

define double @entry(double %x) {
  %y = call double @scale(double %x)
  %z = call double @apply(ptr @wrap, double %y)
  ret double %z
}
"""


@pytest.fixture(autouse=True)
def _short_parts(monkeypatch):
    monkeypatch.setattr(parts, "_PART_LENGTH", 1)


def test_each_function_is_defined_in_one_part():
    assert [part.count("define ") for part in parts.split(PROGRAM)] == [1, 1, 1, 1]


def test_the_joined_parts_run():
    library = Library(machine.emit_object(PROGRAM, host_target()), ["entry"])
    entry = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("entry"))
    assert entry(10.0) == 15 % 7.25 + 0.125


@pytest.mark.parametrize("name", ["x86-64", "aarch64"])
def test_the_file_is_the_same_for_any_number_of_threads(name):
    together = machine.emit_object(PROGRAM, named_target(name))
    try:
        stagec.set_num_threads(1)
        assert machine.emit_object(PROGRAM, named_target(name)) == together
    finally:
        stagec.set_num_threads(None)
    sections = llvm.ObjectFileRef.from_data(together).sections()
    assert sum(section.name() == b".text" for section in sections) == 4


def test_an_error_in_one_part_is_raised_once_all_threads_have_ended():
    before = threading.active_count()
    with pytest.raises(InternalError, match="LLVM rejects"):
        machine.emit_object(PROGRAM.replace("fmul", "fmull"), host_target())
    assert threading.active_count() == before


def test_jobs_run_at_once_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=30)

    def negate_when_all_have_begun(number):
        barrier.wait()
        return -number

    assert map_on_threads(negate_when_all_have_begun, [1, 2, 3], threads=8) == [-1, -2, -3]
