"""Loops that scatter into what they carry, which the compiler may do in place."""

import numpy as np
import pytest

from stagec import compilation
from stagec import functional as F
from stagec.passes.rewrite import simplify
from stagec.schedule.fusion import fuse
from stagec.schedule.in_place import updated_in_place
from tests.helpers import assert_close, sample, spec_of
from tests.reference import interpret


def put(rows, i, row, reduce=None):
    return F.scatter(rows, F.broadcast_to(i, (1, 3)), row, reduce=reduce)


STEPS = {
    "fills": (True, lambda i, a, b: (put(a, i, b[:1]), b + 1)),
    "adds": (True, lambda i, a, b: (put(a, i // 2, b[:1], "add"), b)),
    "reads first": (True, lambda i, a, b: (put(a, i, (c := b + F.sin(a))[:1]), c)),
    "reads afterwards": (False, lambda i, a, b: (put(a, i, b[:1]), b + a)),
    "reads its own rows": (
        False,
        lambda i, a, b: (
            F.scatter(a, F.zeros((4, 3), dtype="int64") + F.arange(4)[::-1, None], a),
            b,
        ),
    ),
    "hands the old one on": (False, lambda i, a, b: (put(a, i, b[:1]), a)),
    "swaps": (False, lambda i, a, b: (put(b, i, a[:1]), put(a, i, b[1:2]))),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_scatter_in_a_loop(name):
    is_in_place, step = STEPS[name]

    def program(a, b):
        final = F.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, *step(*s)), (0, a, b))
        return final[1], final[2], a + 0

    a, b = sample(4, 3), sample(4, 3, seed=1)
    staged = compilation.stage(program)(spec_of(a), spec_of(b))
    for actual, expected in zip(
        staged.compile()(a, b), interpret(staged._program, [a, b]), strict=True
    ):
        assert_close(actual, expected)
    np.testing.assert_array_equal(a, sample(4, 3))
    (loop,) = (
        node.op for node in fuse(simplify(staged._program.entry)).nodes if node.op.name == "while"
    )
    assert (1 in updated_in_place(loop.step)) == is_in_place
