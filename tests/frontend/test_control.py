"""`F.cond` and `F.while_loop`, compiled and outside a capture."""

import numpy as np
import pytest

from stagec import InvalidTypeError, ShapeError, Tensor
from stagec import functional as F
from stagec.compilation import as_subgraph, compile, stage
from tests.frontend.helpers import assert_equal, buffer, floats, spec


def branching(x, y, log):
    def if_true(value):
        log[0] = 1
        return {"value": value + y, "code": 1}

    def if_false(value):
        return {"code": 2, "value": value * x}

    return F.cond(x[:1] > 0, if_true, if_false, x)


def test_only_the_chosen_branch_runs():
    run = compile(branching)(spec(2), spec(2), buffer(1))
    for x, value, code, logged in [(floats(1, 2), [11, 22], 1, 1), (floats(-1, 2), [1, 4], 2, 0)]:
        for function in (run, branching):
            log = Tensor([0.0])
            result = function(Tensor(x), Tensor([10.0, 20.0]), log)
            assert_equal(result["value"], value)
            assert (result["code"].item(), log.item()) == (code, logged)


def test_a_branch_may_depend_on_a_size():
    run = compile(lambda x: F.cond(x.shape[0] > 1, lambda: x * x.shape[0], lambda: -x))(spec("n"))
    assert (run(floats(1, 2)).tolist(), run(floats(1)).tolist()) == ([2, 4], [-1])


def powers(base, count, out):
    def body(state):
        state["out"][state["i"]] = state["power"]
        return {"power": state["power"] * base, "i": state["i"] + 1, "out": state["out"]}

    return F.while_loop(lambda s: s["i"] < count, body, {"i": 0, "out": out, "power": 1.0})["power"]


def test_a_loop_carries_values_and_writes_buffers():
    run = compile(as_subgraph(powers))(spec(), spec(dtype="int32"), buffer(4))
    for count, written in [(3, [1, 2, 4, 0]), (0, [0, 0, 0, 0])]:
        for function in (run, powers):
            out = Tensor(np.zeros(4, np.float32))
            assert function(Tensor(2.0), Tensor(count, "int32"), out).item() == 2**count
            assert_equal(out, written)


def test_loops_and_branches_nest():
    def collatz_steps(start):
        def step(state):
            n, steps = state
            return F.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return F.while_loop(lambda state: state[0] != 1, step, (start, 0))[1]

    assert compile(collatz_steps)(spec(dtype="int64"))(np.array(27)).item() == 111


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: F.cond(x > 0, F.sin, F.cos, x), InvalidTypeError, r"one bool, not bool\[2\]"),
        (lambda x: F.cond(x[0], F.sin, F.cos, x), InvalidTypeError, "one bool, not float32"),
        (lambda x: F.cond(True, x, x), InvalidTypeError, "if_true must be a function"),
        (lambda x: F.cond(True, lambda: x, lambda: [x]), InvalidTypeError, r"returns \[tensor\]"),
        (lambda x: F.cond(True, lambda: x, lambda: x > 0), InvalidTypeError, "bool"),
        (lambda x: F.cond(True, lambda: x, lambda: x[0]), ShapeError, "ranks 0 and 1"),
        (lambda x: F.while_loop(F.any, lambda s: s[0], x), InvalidTypeError, "dtype and rank"),
        (lambda x: F.while_loop(F.any, lambda s: s / 2, 1), InvalidTypeError, "int64.*float32"),
        (lambda x: F.while_loop(F.any, lambda s: (s,), x), InvalidTypeError, "structures differ"),
    ],
)
def test_mismatches_are_refused(fn, error, message):
    with pytest.raises(error, match=message):
        stage(fn)(spec(2))


def test_a_buffer_in_the_state_stays_in_its_place():
    with pytest.raises(InvalidTypeError, match=r"buffer\[\.\.\.\]"):
        stage(lambda b: F.while_loop(F.any, lambda s: s + 1, b))(buffer(2))


def test_sizes_are_checked_only_in_the_branch_that_runs():
    first = as_subgraph(lambda x: x[0])

    def pick(x, y, join):
        head = F.cond(x.shape[0] > 0, lambda: first(x), lambda: 7.0)
        return head + F.cond(join, lambda: F.sum(x * y), lambda: 0.0)

    run = compile(pick)(spec("n"), spec("m"), np.array(True))
    empty, pair = np.zeros(0, np.float32), np.float32([2, 3])
    assert run(empty, pair, False).item() == 7
    assert run(pair, pair, True).item() == 15
    with pytest.raises(ValueError, match="n = 0, m = 2"):
        run(empty, pair, True)
