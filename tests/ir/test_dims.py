"""Symbolic sizes against Python's integers."""

import math
import operator
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def index_below(name, limit):
    highest = dims.bounds(limit)[1] - 1
    return dims.from_atom(Atom("symbol", (), (0, highest), name, limit))


n, m, k = Dim("n", min=1), Dim("m"), Dim("k", min=2, max=9)
i, j = index_below("i", n), index_below("j", 4)
SYMBOLS = {"n": n, "m": m, "k": k, "i": i, "j": j}
OPERATIONS = [
    (dims.add, operator.add),
    (dims.subtract, operator.sub),
    (dims.multiply, operator.mul),
    (dims.floor_divide, operator.floordiv),
    (dims.modulo, operator.mod),
    (dims.minimum, min),
    (dims.maximum, max),
]

trees = st.recursive(
    st.sampled_from([*SYMBOLS, *SYMBOLS, -3, -1, 0, 1, 2, 3, 4, 8, 12]),
    lambda subtrees: st.tuples(st.sampled_from(OPERATIONS), subtrees, subtrees),
    max_leaves=8,
)


@st.composite
def assignments(draw):
    ranges = {"n": (1, 20), "m": (0, 20), "k": (2, 9), "j": (0, 3)}
    values = {name: draw(st.integers(*ends)) for name, ends in ranges.items()}
    return {**values, "i": draw(st.integers(0, values["n"] - 1))}


def build(tree, values):
    """The size that `tree` describes, and its value as Python computes it."""
    if not isinstance(tree, tuple):
        return SYMBOLS.get(tree, tree), values.get(tree, tree)
    (symbolic, concrete), *subtrees = tree
    (left, left_value), (right, right_value) = (build(subtree, values) for subtree in subtrees)
    assume(right_value or concrete not in (operator.floordiv, operator.mod))
    return symbolic(left, right), concrete(left_value, right_value)


@settings(seeded, max_examples=600)
@given(trees, assignments())
def test_every_form_of_a_size_has_pythons_value(tree, values):
    size, value = build(tree, values)
    low, high = dims.bounds(size)
    assert low <= value <= high
    assert dims.evaluate(size, values) == value
    assert dims.evaluate(dims.expand_remainders(size), values) == value
    assert eval(str(size), {}, values) == value
    assert pickle.loads(pickle.dumps(size)) == size
    atom = dims.lone_atom(size)
    if atom is not None and atom.limit is not None:
        assert value < dims.evaluate(atom.limit, values)


@seeded
@given(trees, trees, assignments())
def test_what_is_called_certain_is_true(first, second, values):
    (left, left_value), (right, right_value) = build(first, values), build(second, values)
    assert not dims.stays_below(left, right) or left_value < right_value
    assert not dims.always_equal(left, right) or left_value == right_value


@seeded
@given(trees, assignments(), st.sets(st.sampled_from(["m", "k", "i", "j"])))
def test_substituting_in_two_steps(tree, values, names):
    size, value = build(tree, values)
    partial = dims.substitute(size, {name: values[name] for name in names})
    assert not names & dims.symbols(partial).keys()
    assert dims.evaluate(partial, values) == value


@seeded
@given(trees, assignments(), st.integers(1, 9))
def test_rounding_up(tree, values, unit):
    size, value = build(tree, values)
    assert dims.evaluate(dims.ceil_divide(size, unit), values) == -(-value // unit)
    assert dims.evaluate(dims.round_up(size, unit), values) == value + -value % unit


def test_forms_are_canonical():
    assert (n + m) * (n - m) == n**2 - m**2
    assert type(n + 1 - n) is int
    assert n.minimum(m) == m.minimum(n)
    assert (n - 1).maximum(0) == n - 1
    assert ((m * n + i) // n, (m * n + i) % n) == (m, i)
    assert (i * 4 + j) // 8 == i // 2
    assert dims.always_equal(m // 4 * 4 + m % 4, m)
    assert dims.stays_below(i * 4 + j, n * 4)


def test_bounds_of_a_product_of_many_choices():
    size = dims.product(dims.minimum(k * number, m * i + j) for number in range(1, 4))
    low, high = dims.bounds(size.maximum(n))
    assert low <= 1
    assert high == math.inf
    assert dims.bounds(m.minimum(5).maximum(2).minimum(k)) == (2, 5)


def test_a_limit_is_not_mistaken_for_a_term():
    assert index_below("i", n + 1) != index_below("i", n) + 1


def test_a_condition_is_a_bool_only_where_bounds_decide():
    assert k > 1
    assert not k >= 10
    assert (k.min, k.max, m.max, dims.bounds(-m)) == (2, 9, None, (-math.inf, 0))
    with pytest.raises(CaptureError, match="k > 2"):
        bool(k > 2)


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (InvalidTypeError, lambda: Dim("")),
        (InvalidTypeError, lambda: Dim("n", max=1.5)),
        (InvalidValueError, lambda: Dim("n", min=3, max=2)),
        (ShapeError, lambda: n // 0),
        (ShapeError, lambda: dims.evaluate(n + m, {"n": 1})),
        (CaptureError, lambda: range(n)),
    ],
)
def test_mistakes(error, mistake):
    with pytest.raises(error):
        mistake()


def test_a_size_pickled_by_an_earlier_release_is_whole():
    size = pickle.loads(Path(__file__).with_name("derived_dim.0.1.0.pickle").read_bytes())
    assert size == Dim("n") * 2 // 3 + 1
    assert list(dims.symbols(size)) == ["n"]
    assert dims.evaluate(size // 2, {"n": 11}) == 4


def test_a_size_pickled_by_another_process_is_the_same_key():
    script = (
        "import pickle, sys; from stagec.ir.dims import Dim;"
        "sys.stdout.buffer.write(pickle.dumps((Dim('m') * Dim('n', min=1) + 1) // 3))"
    )
    size = pickle.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert size in {(m * n + 1) // 3}
    assert size - (m * n + 1) // 3 == 0


@pytest.mark.parametrize("combine", [operator.add, lambda number, n: n.maximum(number)])
@pytest.mark.parametrize("one", [True, np.int8(1)])
def test_any_integer_is_a_plain_int_in_a_size(combine, one):
    n = Dim(f"first seen with {one!r}")
    size = combine(one, n)
    assert all(type(factor) is int for factor in dims.terms_of(size).values())
    assert 1 + n == n + 1 and size == combine(1, n)


@pytest.mark.parametrize("other", [3.0, 1.5, "m", None])
def test_minimum_and_maximum_take_only_sizes(other):
    n = Dim("n")
    for choose in (n.minimum, n.maximum):
        with pytest.raises(InvalidTypeError, match="an int or a Dim"):
            choose(other)
    assert str(n - 3) == "n - 3"
