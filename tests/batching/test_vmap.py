"""The arguments and results of `vmap`, and how it combines with the rest of the frontend."""

from collections import namedtuple
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import stagec
from stagec import Dim, Tensor, TensorType, compilation, nn, vmap
from stagec import functional as F
from tests.batching.helpers import check, op_names
from tests.helpers import assert_close, sample
from tests.reference import interpret

Pair = namedtuple("Pair", "left right")
X = sample(3, 4)


def nested(first, second):
    total = first["a"] * first["b"][0] + second.left
    return {"sum": total, "rest": [first["b"][1], second.right, None]}, 2.0


@pytest.mark.parametrize(
    ("in_axes", "out_axes"),
    [
        (0, 0),
        (-1, -1),
        ([1, None], ({"sum": 2, "rest": [-2, None, None]}, 0)),
        (({"b": [None, 2], "a": 1}, Pair(0, None)), ({"rest": 1, "sum": -3}, None)),
        ((None, Pair(None, -2)), ({"sum": None, "rest": 0}, -1)),
    ],
)
def test_axes_mean_what_they_do_in_jax(in_axes, out_axes):
    a, b, c, d, e = (sample(3, 3, 3, seed=seed) for seed in range(5))
    args = {"a": a, "b": [b, c]}, Pair(d, e)
    expected = jax.vmap(nested, in_axes, out_axes)(*args)
    actual = vmap(nested, in_axes, out_axes)(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, 1e-6, 1e-6)


def test_keywords_statics_dataclasses_and_methods():
    @dataclass
    class Scaled:
        x: object
        by: float

        def plus(self, y, *, z):
            return self.x * self.by + y + z, "label"

        plus = vmap(plus, (None, 1), (0, None))

    result, label = Scaled(X[0], 2).plus(X.T, z=Tensor(X))
    assert_close(result, X[0] * 2 + X + X)
    assert label == "label"
    assert_close(vmap(lambda s: s.x * s.by, (Scaled(1, None),))(Scaled(X, 3)), X.T * 3)


def test_axis_size():
    assert vmap(lambda: F.arange(2), axis_size=3)().tolist() == [[0, 1]] * 3
    repeat = compilation.compile(lambda x: vmap(F.sum, None, axis_size=x.shape[0] + 1)(x))
    assert repeat(TensorType("int64", ["n"]))(np.array([1, 2])).tolist() == [3, 3, 3]


def test_nested_maps_close_over_each_other():
    table = sample(4, 300)
    distances = vmap(lambda a: vmap(lambda b: F.sum(abs(a - b) @ table))(X[:2]))(X)
    assert_close(distances, (abs(X[:, None] - X[:2]) @ table).sum(-1))


def test_a_result_is_not_its_argument():
    x = Tensor(X)
    first, second = vmap(lambda x: (x, x))(x)
    first[0] = 9
    assert_close(x, X)
    assert_close(second, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: vmap(F.add)(X, X.T),
            stagec.ShapeError,
            r"axis 0 of x1 and axis 0 of x2 \(3 and 4",
        ),
        (lambda: vmap(lambda a, b: a)(X[:1], {"k": X}), stagec.ShapeError, r"of a and .* b\['k'\]"),
        (lambda: vmap(F.sum, axis_size=2)(X), stagec.ShapeError, "and axis_size"),
        (lambda: vmap(F.sum, None, axis_size=-1)(X), stagec.ShapeError, "negative"),
        (lambda: vmap(F.sum, None)(X), ValueError, "or an axis_size"),
        (lambda: vmap(F.sum, 2)(X), stagec.AxisError, "gives x the axis 2, but it has 2 axes"),
        (lambda: vmap(F.sum, 0, -2)(X), stagec.AxisError, "gives result the axis -2"),
        (lambda: vmap(lambda x: [x], 0, None)(X), ValueError, r"None for result\[0\]"),
        (lambda: vmap(F.sum, (0, 0))(X), ValueError, "each of the 1 positional"),
        (lambda: vmap(F.sum, ({"a": 0},))({"b": X}), ValueError, "must be a prefix"),
        (lambda: vmap(F.sum, 0, (0, 0))(X), ValueError, "must be a prefix"),
        (lambda: vmap(F.sum)(X, axis=0), TypeError, "but axis is 0"),
        (lambda: vmap(F.sum, True), TypeError, "ints and None, not True"),
        (lambda: vmap(F.sum, 0, ["0"]), TypeError, "ints and None"),
        (lambda: vmap(3), TypeError, "callable"),
        (lambda: vmap(lambda: 0)(X), TypeError, "1 positional"),
        (lambda: vmap(lambda x: x.item())(X), stagec.CaptureError, "has no value"),
        (lambda: vmap(nn.Linear(4, 2))(X), stagec.CaptureError, "no data outside a capture"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, stagec.StagecError)
    assert caught.value.location.file == __file__


def test_the_call_compares_symbolic_batch_sizes():
    specs = TensorType("float32", ["n", 4]), TensorType("float32", ["m", 4])
    run = compilation.compile(vmap(lambda a, b: a * b))(*specs)
    assert_close(run(X, X), X * X)
    with pytest.raises(stagec.ShapeError, match=r"axis 0 of a and axis 0 of b.*n = 3, m = 1"):
        run(X, X[:1])


def test_numbers_that_are_computed_from_dims_are_results():
    halves = compilation.compile(vmap(lambda x: (x.shape[0], x.shape[0] * 0.5)))
    sizes, halved = halves(TensorType("float32", ["batch", "n"]))(X)
    assert (sizes.tolist(), halved.tolist()) == ([4] * 3, [2] * 3)


def test_it_closes_over_traced_values_and_dims():
    def program(xs, shift):
        scale = F.sum(shift)
        return vmap(lambda x: (x * scale + shift) / x.shape[0] + xs.shape[0], 1)(xs)

    specs = TensorType("float32", ["n", Dim("batch")]), TensorType("float32", ["n"])
    shift = X[:, 0]
    expected = (X.T * shift.sum() + shift) / 3 + 3
    assert_close(compilation.compile(program)(*specs)(X, shift), expected)


def block(x, bias):
    return F.tanh(x @ F.constant_external("w", TensorType("float32", [4, 4]), True) + bias)


def stack(x, bias):
    for layer in range(5):
        x = compilation.as_subgraph(block, prefix=f"{layer}.")(x, bias)
    return x


WEIGHTS = {f"{layer}.w": sample(4, 4, seed=layer) for layer in range(5)}


@pytest.mark.parametrize(("x", "axes", "bodies"), [(X, (0, 0), 1), (X[0], (None, 0), 2)])
def test_a_body_is_batched_once_for_each_pattern(x, axes, bodies):
    staged = check(stack, x, -X, axes=axes, weights=WEIGHTS)
    assert set(staged.weights) == set(WEIGHTS)
    assert op_names(staged).count("call") == 5
    assert op_names(staged).count("matmul") == bodies


@pytest.mark.parametrize("allow_subgraphs", [True, False])
def test_maps_inside_and_around_shared_bodies(allow_subgraphs):
    def program(x, bias):
        inside = compilation.as_subgraph(vmap(block), prefix="0.")(x, bias)
        return inside, vmap(stack)(x, bias), vmap(stack)(bias, x)

    def by_hand(x, bias):
        return compilation.as_subgraph(block, prefix="0.")(x, bias), stack(x, bias), stack(bias, x)

    staged = compilation.stage(program, allow_subgraphs=allow_subgraphs)(X, X)
    expected = interpret(compilation.stage(by_hand)(X, X)._program, [X, -X], WEIGHTS)
    for actual, wanted in zip(staged.compile(WEIGHTS)(X, -X), expected, strict=True):
        assert_close(actual, wanted)
    assert op_names(staged).count("matmul") == (2 if allow_subgraphs else 11)


def test_sites_of_a_mapped_function_see_its_changing_state():
    state = {"scale": 1.0}
    scaled = compilation.as_subgraph(vmap(lambda x: x * state["scale"]))

    def program(x):
        first = scaled(x)
        state["scale"] = 2.0
        return first + scaled(x)

    assert_close(compilation.compile(program)(X)(X), X * 3)


def test_shared_bodies_work_outside_a_capture():
    double = compilation.as_subgraph(lambda x: x * 2)
    assert_close(vmap(lambda x: double(double(x)))(X), X * 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block() for _ in range(3)])

    def forward(self, x):
        for layer in self.blocks:
            x = compilation.as_subgraph(layer)(x)
        return x


@pytest.mark.parametrize("allow_subgraphs", [True, False])
def test_modules_keep_their_weights_and_kernels(allow_subgraphs):
    model = Model()
    plain, mapped = (
        compilation.stage(fn, allow_subgraphs=allow_subgraphs)(X) for fn in (model, vmap(model))
    )
    assert mapped.weights == plain.weights
    weights = {name: sample(*w.shape, seed=i) for i, (name, w) in enumerate(plain.weights.items())}
    expected, run = plain.compile(weights), mapped.compile(weights)
    assert_close(run(X), expected(X))
    assert run.stats.kernels == expected.stats.kernels
    assert op_names(mapped).count("matmul") == (1 if allow_subgraphs else 3)
