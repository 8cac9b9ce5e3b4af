"""The index rules of views against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagec.ir import dims
from stagec.ir.dims import Atom
from stagec.ir.ops.views import Broadcast, Permute, Reshape, Slice, Windows

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


def positions(rule, shape, source):
    """Each index of `shape`, and where `rule` sends it when it is applied to symbols."""
    names = [f"i{axis}" for axis in range(len(shape))]
    variables = [
        dims.from_atom(Atom("symbol", (), (0, size - 1), name, size))
        for name, size in zip(names, shape, strict=True)
    ]
    mapped = rule(tuple(variables), source)
    for index in np.ndindex(shape):
        values = dict(zip(names, index, strict=True))
        yield index, tuple(dims.evaluate(entry, values) for entry in mapped)


def check(view, source):
    x = np.arange(np.prod(source, dtype=int)).reshape(source)
    y = view.evaluate(x)
    for index, origin in positions(view.source_index, y.shape, source):
        assert min(origin, default=0) >= 0
        assert y[index] == x[origin]
    if view.is_rearrangement:
        for index, destination in positions(view.result_index, source, source):
            assert x[index] == y[destination]


@st.composite
def regrouped(draw, factors):
    """A shape whose sizes are products of `factors`, each used once."""
    shape = [1]
    for factor in draw(st.permutations(factors)):
        if draw(st.booleans()):
            shape.append(1)
        shape[-1] *= factor
    return tuple(shape)


@settings(seeded, max_examples=100)
@given(shapes, st.data())
def test_reshape(factors, data):
    check(Reshape(data.draw(regrouped(factors))), data.draw(regrouped(factors)))


@seeded
@given(shapes, st.data())
def test_permute(shape, data):
    check(Permute(tuple(data.draw(st.permutations(range(len(shape)))))), shape)


@seeded
@given(shapes, st.data())
def test_broadcast(shape, data):
    kept = shape[data.draw(st.integers(0, len(shape))) :]
    check(Broadcast(shape), tuple(data.draw(st.sampled_from([1, size])) for size in kept))


@seeded
@given(shapes, st.data())
def test_slice(shape, data):
    picks = [range(size)[data.draw(st.slices(size))] or range(size) for size in shape]
    starts, steps = tuple(pick.start for pick in picks), tuple(pick.step for pick in picks)
    check(Slice(starts, tuple(map(len, picks)), steps), shape)


@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
@pytest.mark.parametrize("dilations", [(1, 1), (3, 2)])
def test_windows(strides, dilations):
    check(Windows((0, 2), (2, 3), strides, dilations), (7, 2, 9))
