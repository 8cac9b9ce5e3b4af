"""The IRDL file and the ops' classes describe the same ops."""

import re

import pytest

from stagec.ir import ops
from stagec.ir.mlir import dialect
from stagec.ir.mlir.attributes import attribute_kinds
from stagec.ir.op import Op
from stagec.support import resources
from tests.dialect.programs import PROGRAMS

IRDL = resources.read_text("dialects/stage.irdl.mlir")
DEFINITIONS = {
    f"stage.{name}": body
    for name, body in re.findall(r"irdl\.operation @(\w+) \{\n(.*?)\n  \}", IRDL, re.DOTALL)
}


def test_the_dialect_has_every_op_and_no_other():
    glue = {dialect.CAPTURE, dialect.RETYPE, dialect.PREDICATE}
    assert set(DEFINITIONS) == set(dialect.OP_CLASSES) | glue


def test_every_exported_op_class_has_a_form():
    exported = [getattr(ops, name) for name in ops.__all__]
    classes = [cls for cls in exported if isinstance(cls, type) and issubclass(cls, Op)]
    forms = {*dialect.OP_CLASSES.values(), *dialect.CALL_CLASSES.values(), ops.Cond, ops.While}
    assert {cls for cls in classes if hasattr(cls, "mnemonic")} <= forms


@pytest.mark.parametrize(
    "name", [n for n, cls in dialect.OP_CLASSES.items() if attribute_kinds(cls)]
)
def test_each_field_is_a_declared_attribute(name):
    declared = re.findall(r'"(\w+)" = %', DEFINITIONS[name])
    assert declared == list(attribute_kinds(dialect.OP_CLASSES[name]))


def test_the_round_trip_programs_use_every_op():
    used = {node.op.name for program in PROGRAMS for node in program().entry.all_nodes()}
    wanted = {name.removeprefix("stage.") for name in dialect.OP_CLASSES}
    assert used == wanted | set(dialect.CALL_CLASSES) | {"cond", "while"}
