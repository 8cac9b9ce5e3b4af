"""Loops that scatter into what they carry, which the compiler may do in place."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.rewrite import simplify
from stagec.compiler.schedule.in_place import updated_in_place
from tests.helpers import assert_close, sample, spec_of
from tests.reference import interpret


def put(rows, i, row, reduce=None):
    return F.scatter(rows, F.broadcast_to(i, (1, 3)), row, reduce=reduce)


@compilation.as_subgraph
def put_sum(i, a):
    return put(a, i, (a[i - 1] + a[0])[None])


@compilation.as_subgraph
def put_and_add(i, a, b):
    changed = put(a, i, b[:1])
    return changed, changed + b


def sometimes(i, update, a):
    return F.cond(i != 1, update, lambda x: x, a)


def twice(update, a):
    return F.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, update(*s)), (0, a))[1]


STEPS = {
    "fills": (True, lambda i, a, b: (put(a, i, b[:1]), b + 1)),
    "adds": (True, lambda i, a, b: (put(a, i // 2, b[:1], "add"), b)),
    "reads first": (True, lambda i, a, b: (put(a, i, (c := b + F.sin(a))[:1]), c)),
    "reads afterwards": (True, lambda i, a, b: (put(a, i, b[:1]), b + a)),
    "reads its own rows": (
        False,
        lambda i, a, b: (
            F.scatter(a, F.zeros((4, 3), dtype="int64") + F.arange(4)[::-1, None], a),
            b,
        ),
    ),
    "hands the old one on": (False, lambda i, a, b: (put(a, i, b[:1]), a)),
    "swaps": (False, lambda i, a, b: (put(b, i, a[:1]), put(a, i, b[1:2]))),
    "in a branch": (True, lambda i, a, b: (sometimes(i, lambda x: put_sum(i, x), a), b)),
}

NESTED_STEPS = {
    "in two bodies": (True, lambda i, a, b: (put_sum(3 - i, put_sum(i, a)), b)),
    "in an inner loop": (True, lambda i, a, b: (twice(put_sum, put(a, i, b[:1])), b)),
    "in a body that needs both": (False, lambda i, a, b: put_and_add(i, a, a)),
    "in a body whose operand is read later": (False, lambda i, a, b: (c := put_sum(i, a), c * a)),
    "in a loop that reads the old one": (
        False,
        lambda i, a, b: (twice(lambda j, x: put(x, j, a[None, j - 1] + x[:1]), a), b),
    ),
    "in a branch that gives another": (
        False,
        lambda i, a, b: (F.cond(i != 1, lambda: put_sum(i, a), lambda: b), b),
    ),
    "in branches that swap": (
        False,
        lambda i, a, b: F.cond(i != 1, lambda: (put_sum(i, a), b), lambda: (b, a)),
    ),
    "in a branch that also gives the old one": (
        True,
        lambda i, a, b: F.cond(i != 1, lambda: (put_sum(i, a), b), lambda: (a, a)),
    ),
}


@pytest.mark.parametrize(
    "name", [*STEPS, *(pytest.param(name, marks=pytest.mark.sweep) for name in NESTED_STEPS)]
)
def test_a_scatter_in_a_loop(name):
    is_in_place, step = (STEPS | NESTED_STEPS)[name]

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


@pytest.mark.parametrize(("dtype", "rows"), [("float32", 100_000), ("float16", "rows")])
def test_wide_totals_of_a_few_places_need_no_copy(dtype, rows):
    def program(table, ids, updates):
        def step(state):
            return state[0] + 1, F.scatter(state[1], ids, updates, reduce="add")

        return F.while_loop(lambda state: state[0] < 2, step, (0, table))[1]

    ids = np.random.default_rng(0).choice([0, 7, -1, 99_999], (300, 2))
    table, updates = np.full((100_000, 2), 2048, dtype), np.full((300, 2), 0.9, dtype)
    staged = compilation.stage(program)(TensorType(dtype, [rows, 2]), ids, updates)
    expected = table
    for _ in range(2):
        totals = expected.astype(np.float64)
        np.add.at(totals, (ids, np.arange(2)), updates)
        expected = totals.astype(dtype)
    run = staged.compile()
    np.testing.assert_array_equal(run(table, ids, updates), expected)
    with pytest.raises(IndexError, match="index 100001 "):
        run(table, ids + 2, updates)
    fused = fuse(decompose(simplify(staged._program.entry)))
    (loop,) = (node.op for node in fused.nodes if node.op.name == "while")
    assert 1 in updated_in_place(loop.step)
