"""The dialect follows from the classes of the ops, and the tests' programs use all of it."""

import pytest
from mlir import ir

from stagec.ir import ops
from stagec.ir.mlir import dialect
from stagec.ir.op import Composite
from stagec.support import resources
from tests.dialect.programs import PROGRAMS

T, M = "tensor<4xf32>", "memref<4xf32>"


def test_the_irdl_file_is_current():
    is_current = resources.read_text("dialects/stage.irdl.mlir") == dialect.dialect_file()
    assert is_current, "dialects/stage.irdl.mlir is out of date; run `make dialect`"


def test_the_round_trip_programs_use_every_primitive():
    """A composite needs no entry there, since its form in MLIR is like that of the others."""
    used = {node.op.name for program in PROGRAMS for node in program().entry.all_nodes()}
    assert used >= {name for name, cls in ops.CLASSES.items() if not issubclass(cls, Composite)}


def test_a_class_outside_the_package_is_no_op_of_the_dialect():
    class Stranger(Composite):
        mnemonic = "stranger"

    assert Stranger not in ops._find_classes().values()


@pytest.mark.parametrize(
    "line",
    [
        f'"stage.relu"(%x) : ({T}) -> tensor<5xf32>',
        f'"stage.exp"(%x) : ({T}) -> tensor<4xf64>',
        f'"stage.relu"(%m) : ({M}) -> {M}',
        f'"stage.buffer_load"(%x) : ({T}) -> {T}',
        f'"stage.add"(%x) : ({T}) -> {T}',
        f'"stage.gelu"(%x) : ({T}) -> {T}',
        f'"stage.softmax"(%x) {{axis = "0"}} : ({T}) -> {T}',
        f'"stage.extremum"(%x) {{reducer = "sum", axes = [0]}} : ({T}) -> tensor<1xf32>',
        f'"stage.argsort"(%x) {{descending = 1, count = 4}} : ({T}) -> tensor<4xi64>',
        '"stage.dim"() {size = 4} : () -> tensor<i32>',
        f'"stage.buffer_scatter"(%m, %x) {{axis = 0}} : ({M}, {T}) -> {T}',
    ],
)
def test_mlir_itself_refuses_an_op_that_differs_from_its_class(line):
    text = f"func.func @main(%x: {T}, %m: {M}) {{\n%y = {line}\nreturn }}"
    with pytest.raises(ir.MLIRError) as refusal:
        ir.Module.parse(text, dialect.new_context())
    assert refusal.value.error_diagnostics[0].location.start_line == 2
