"""An op never computes with what its code came to read after it was applied."""

import numpy as np
import pytest

from stagec import InvalidValueError, Tensor, compilation
from stagec.extension import apply
from tests.extension.ops import Unary

X = np.ones(2, np.float32)
GAIN = 2.0


class Gain(Unary):
    family_id = "tests.late_gain.v1"

    def expand(self, x):
        return [x * GAIN]


def test_a_pending_op_refuses_a_changed_global(monkeypatch):
    (y,) = apply(Gain(), [Tensor(X)])
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(InvalidValueError, match=r"GAIN.*a field of the op"):
        y.tolist()
    monkeypatch.undo()
    assert y.tolist() == [2, 2]


def test_two_uses_with_different_globals_are_not_merged(monkeypatch):
    def twice(x):
        first = apply(Gain(), [x])
        monkeypatch.setitem(globals(), "GAIN", 5.0)
        return first, apply(Gain(), [x])

    with pytest.raises(InvalidValueError, match="GAIN"):
        compilation.compile(twice)(X)


def test_an_op_that_reads_an_array_has_the_value_of_its_line():
    table = np.float32([2, 3])

    class Table(Unary):
        family_id = "tests.late_table.v1"

        def expand(self, x):
            return [x * table]

    (y,) = apply(Table(), [Tensor(X)])
    table[:] = 0
    assert y.tolist() == [2, 3]


def test_filling_a_memo_is_no_change():
    memo = {}

    class Memo(Unary):
        family_id = "tests.late_memo.v1"

        def expand(self, x):
            return [x * memo.setdefault(x.shape, 2.0)]

    staged = compilation.stage(lambda x: apply(Memo(), [x])[0])(X)
    assert [staged.compile()(X).tolist() for _ in range(2)] == [[2, 2]] * 2
