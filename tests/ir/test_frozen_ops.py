"""Graphs share their ops and key caches by them, so an op never changes."""

from dataclasses import FrozenInstanceError

import pytest

from stagec.ir import ops


@pytest.mark.parametrize("name", ["axis", "mnemonic", "unknown"])
def test_an_op_refuses_an_assignment(name):
    op = ops.Softmax(axis=1)
    with pytest.raises(FrozenInstanceError, match=name):
        setattr(op, name, 0)
    assert op.attributes == {"axis": 1} and op.replace(axis=0).axis == 0
