"""`==` on dims is never taken for False while the call could make it True."""

import functools
import operator

import numpy as np
import pytest

import stagec
from stagec import Dim, TensorType, compilation, nn
from stagec import functional as F

SPEC = TensorType("float32", [Dim("n", min=1)])


@pytest.mark.parametrize("test", [lambda s: s[0] == 1, lambda s: s[0] != 2.0, lambda s: s == (3,)])
def test_an_open_equality_is_no_bool(test):
    with pytest.raises(stagec.CaptureError, match="known only at the call"):
        compilation.stage(lambda x: x if test(x.shape) else -x)(SPEC)


def test_an_open_equality_is_a_scalar():
    def scaled(x):
        assert x.shape[0] != 0
        assert x.shape == ("n",)
        return x * (x.shape[0] == 3), F.where(x.shape[0] != 3, x, 7.0)

    run = compilation.compile(scaled)(SPEC)
    assert [y.tolist() for y in run(np.ones(3, np.float32))] == [[1, 1, 1], [7, 7, 7]]
    assert [y.tolist() for y in run(np.ones(2, np.float32))] == [[0, 0], [1, 1]]


def test_conditions_combine_and_sizes_have_a_magnitude():
    def answers(x):
        n = x.shape[0]
        assert (n > 0) | (n > 9)
        within, other = (n > 1) & (n < 5), n != 3
        conditions = [within, ~(n > 1), ~other, within | other, within ^ other, True & within]
        conditions += [(n / 2 > 1) & within, within | ~(n / 2 > 1), within & (x[0] > 0)]
        return F.asarray(conditions), F.ones(abs(n - 4))

    run = compilation.compile(answers)(SPEC)
    for n in range(1, 7):
        within, other = 1 < n < 5, n != 3
        expected = [within, n <= 1, not other, within | other, within ^ other, within]
        expected += [n > 2 and within, within or n <= 2, within]
        conditions, ones = run(np.ones(n, np.float32))
        assert (conditions.tolist(), ones.shape) == (expected, (abs(n - 4),))


PAIR = SPEC, TensorType("float32", ["m"])
QUESTIONS = {
    "equal": lambda a, b: a.shape[0] == b.shape[0],
    "unequal": lambda a, b: a.shape[0] != b.shape[0],
    "derived": lambda a, b: operator.eq(a.size + 1, 2 * b.size),
    "shapes": lambda a, b: a.shape == b.shape,
    "types": lambda a, b: a.type == b.type,
    "in a shape": lambda a, b: a.shape[0] in b.shape,
    "in a range": lambda a, b: a.shape[0] in range(3),
    "in a set": lambda a, b: a.shape[0] in {2, 4},
    "counted": lambda a, b: [a.size].count(b.size),
    "distinct": lambda a, b: len({a.shape, b.shape}) == 1,
    "looked up": lambda a, b: {2: True}.get(a.shape[0]),
    "cached": lambda a, b: functools.cache(id)(a.size),
    "an array": lambda a, b: a.shape[0] == np.array(2),
    "conditions": lambda a, b: (a.size > 1) == (b.size > 1),
    "a condition as a key": lambda a, b: {True: 1}.get(a.size > 1),
}


class Layer(nn.Module):
    def __init__(self, fn):
        self.fn = fn

    def forward(self, pair):
        return self.fn(*pair)


PLACES = {
    "body": lambda fn, a, b: compilation.as_subgraph(fn)(a, b),
    "branch": lambda fn, a, b: F.cond(a[0] > 0, fn, fn, a, b),
    "loop": lambda fn, a, b: F.while_loop(lambda x: x[0] > 0, lambda x: fn(x, b), a),
    "vmap": lambda fn, a, b: stagec.vmap(fn)(a[None], b[None]),
    "jit": lambda fn, a, b: stagec.jit(fn)(a, b),
    "layer": lambda fn, a, b: nn.Sequential(Layer(fn))((a, b)),
    "expansion": lambda fn, a, b: stagec.extension.apply_expanded([a, b], [a.type], fn),
}


@pytest.mark.parametrize("question", QUESTIONS.values(), ids=QUESTIONS)
def test_no_open_question_takes_a_branch(question):
    with pytest.raises(stagec.CaptureError, match=r"until the compiled|only at the call") as caught:
        compilation.stage(lambda a, b: a if question(a, b) else -a)(*PAIR)
    assert caught.value.location.file == __file__


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_nor_in_a_nested_function(place):
    def choose(a, b):
        return a if a.shape == b.shape else -a

    with pytest.raises(stagec.CaptureError, match="`n == m` depends"):
        compilation.stage(functools.partial(place, choose))(*PAIR)
    assert Dim("n") != Dim("m")


def test_what_every_call_agrees_on_is_a_bool():
    def check(a, b):
        (n,), (m,) = a.shape, b.shape
        assert (a + b).shape == a.shape == (Dim("n"),)
        assert (n // 4 * 4 + n % 4 == n, n + m != m, n == 1.5, n in (None, "all")) == (1, 1, 0, 0)

    compilation.stage(check)(*PAIR)


def test_equal_dims_choose_a_branch_at_the_call():
    def choose(a, b):
        n, m = a.size, b.size
        return F.cond(n == m, lambda: a, lambda: -a), F.asarray([n != m, (n > 1) == (m > 2)])

    run = compilation.compile(choose)(*PAIR)
    a, b = np.ones(2, np.float32), np.ones(3, np.float32)
    assert [y.tolist() for y in run(a, a)] == [[1, 1], [False, False]]
    assert [y.tolist() for y in run(a, b)] == [[-1, -1], [True, True]]


def test_a_traced_function_may_compile_another():
    def outer(a, b):
        inner = compilation.compile(lambda x, y: F.concat([x, y]) @ F.concat([y, x]))(*PAIR)
        return a * inner(np.ones(2, np.float32), np.ones(1, np.float32))

    x = np.ones(2, np.float32)
    assert compilation.compile(outer)(*PAIR)(x, x).tolist() == [3, 3]


def test_jit_compares_marked_axes_by_value():
    def choose(a, b):
        return a if a.shape == b.shape else -a

    x = np.ones(2, np.float32)
    assert stagec.jit(choose, dims={"a": {0: "n"}, "b": {0: "n"}})(x, x).tolist() == [1, 1]
    with pytest.raises(stagec.CaptureError, match="`n == m` depends"):
        stagec.jit(choose, dims={"a": {0: "n"}, "b": {0: "m"}})(x, x)
