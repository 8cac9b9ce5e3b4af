"""Compiles functions that tests write with the kernel builder."""

from stagec.compiler.codegen.builder.builder import Unit
from stagec.compiler.lowering.cpu import (
    compile_thread_pool,
    kernel_context,
    lower_to_llvm_dialect,
    translate,
)
from stagec.compiler.lowering.machine import emit_object
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.target import host_target


def llvm_ir_of_all(functions, target):
    """The LLVM IR of a module that exports `functions`: parameters and a body, by name."""
    with kernel_context():
        unit = Unit(target)
        for name, (parameters, body) in functions.items():
            unit.routine(name, parameters, body, exported=True)
        lower_to_llvm_dialect(unit.module)
        return translate(unit.module)


def llvm_ir_of(parameters, body, target=None):
    """The LLVM IR of a module that exports `body` as the function "kernel"."""
    return llvm_ir_of_all({"kernel": (parameters, body)}, target or host_target())


def library_of(parameters, body):
    """`body` as the function "kernel", linked into this process."""
    return Library(emit_object(llvm_ir_of(parameters, body), host_target()), ["kernel"])


def thread_pool_code():
    return compile_thread_pool(host_target().triple)
