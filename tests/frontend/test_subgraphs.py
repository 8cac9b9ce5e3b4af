"""Shared bodies compute what their inlined code does: weights, captures, buffers and effects."""

from dataclasses import dataclass

import numpy as np
import pytest

from stagec import CaptureError, StagecError, Tensor
from stagec import functional as F
from stagec.compilation import as_subgraph, compile, stage
from tests.frontend.helpers import assert_equal, body_names, both_ways, buffer, calls, floats, spec

ONE = spec(1)


def scaled(x):
    return x * F.constant_external("w", ONE, is_placeholder=True)


def test_prefixes_give_each_site_its_weights():
    def model(x):
        for layer in ("layers.0.", "layers.1."):
            x = as_subgraph(scaled, prefix=layer)(x)
        return x

    one = Tensor.ones([1])
    run = compile(model, weights={"layers.0.w": one * 2, "layers.1.w": one * 10})(ONE)
    assert_equal(run(one), [20])


def test_prefixes_nest_and_other_weights_are_tied():
    def layer(x):
        x = F.cond(x[0] > 0, as_subgraph(scaled, prefix="a."), scaled, x)
        return x + F.constant_external("bias", ONE)

    def model(x):
        return as_subgraph(layer, prefix="L1.")(as_subgraph(layer, prefix="L0.")(scaled(x)))

    values = {"w": 1, "L0.a.w": 2, "L0.w": 3, "L1.a.w": 5, "L1.w": 7, "bias": 1}
    weights = {name: floats(value) for name, value in values.items()}
    shared, inlined = (stage(model, allow_subgraphs=allow)(ONE) for allow in (True, False))
    assert body_names(shared) == ["scaled", "if_true", "if_false", "layer"]
    assert not {"scaled", "layer"} & set(body_names(inlined))
    for staged in (shared, inlined):
        assert staged.weights == dict.fromkeys(values, ONE)
        run = staged.compile(weights)
        assert (run(floats(1)).item(), run(floats(-1)).item()) == (16, -13)


def test_methods_share_a_body():
    class Layer:
        def __init__(self, scale):
            self.scale = scale

        @as_subgraph
        def forward(self, x):
            """Scales."""
            return x * self.scale

    def model(x):
        return Layer.forward(Layer(2), Layer(3).forward(Layer(2).forward(x)))

    assert body_names(stage(model)(ONE)) == ["forward", "forward_1"]
    assert Layer(2).forward.__doc__ == "Scales."


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="outside a capture"):
        as_subgraph(scaled)(Tensor([1.0]))
    for options in ({"name": ""}, {"prefix": 1}, {"key": 1}, {"prefix": "#snapshot."}):
        with pytest.raises(StagecError):
            as_subgraph(scaled, **options)
    with pytest.raises(StagecError, match="callable"):
        as_subgraph("scaled")


@pytest.mark.parametrize("allow_subgraphs", [True, False])
def test_a_value_leaves_a_body_only_as_a_result(allow_subgraphs):
    kept = []

    def model(x):
        as_subgraph(lambda x: kept.append(-x), name="block")(x)
        return kept[0]

    with pytest.raises(CaptureError, match=r"outside the capture of 'block'.*return it"):
        stage(model, allow_subgraphs=allow_subgraphs)(ONE)


def test_outer_values_and_dims_become_operands(traces):
    def model(x, sequence):
        offset, n = x + 1, sequence.shape[0]
        inner = as_subgraph(lambda y: y * n + offset, name="inner", key="k")
        outer = as_subgraph(lambda y: inner(inner(y)), name="outer", key="k")
        return outer(outer(x)), as_subgraph(lambda s: s * n)(sequence)

    staged = stage(model)(ONE, spec("n"))
    assert [len(call.inputs) for call in calls(staged)] == [3, 3, 1]
    assert traces == ["outer", "inner", "lambda"]
    for run in both_ways(model, ONE, spec("n")):
        first, second = run(floats(1), floats(1, 1))
        assert (first.item(), second.tolist()) == (46, [2, 2])


def test_a_keyed_body_follows_the_variables_that_it_captured():
    def layer(x):
        return as_subgraph(lambda y: y + x, name="add", key="add")(x * 10)

    def model(x):
        x = layer(layer(x))
        return as_subgraph(layer, key=None)(as_subgraph(layer, key=None)(x))

    assert body_names(stage(model)(ONE)) == ["add", "layer"]
    for run in both_ways(model, ONE):
        assert run(floats(1)).item() == 11**4


def test_layers_over_different_arrays_share_a_body():
    tables = [np.full(1000, value, np.float32) for value in (2, 3, 2)]

    def model(x):
        for table in tables:
            x = as_subgraph(lambda x, table=table: x * F.sum(F.asarray(table)[:1]))(x)
        return as_subgraph(F.add)(x, floats(1))

    assert body_names(stage(model)(ONE)) == ["lambda", "add"]
    for run in both_ways(model, ONE):
        assert run(floats(1)).item() == 13


def test_writes_keep_their_order_across_bodies():
    @as_subgraph
    def add_into(total, amount):
        total += amount
        return total

    def model(total):
        before = Tensor(total)
        same = add_into(total, F.asarray(1.0))
        between = Tensor(total)
        add_into(same, F.asarray(2.0))
        return before, between, same

    for run in both_ways(model, buffer(1)):
        total = floats(10)
        assert [result.item() for result in run(total)] == [10, 11, 13]
        assert total.item() == 13


@pytest.mark.parametrize("options", [{"key": "k"}, {"key": None}])
def test_one_buffer_may_arrive_by_several_routes(options):
    def update(a, b, share=lambda fn: as_subgraph(fn, **options)):
        @share
        def step(first, second):
            first[...] = first + 1
            second[...] = second * 2 + a

        for first, second in [(a, b), (a, a), (b, b), (b, a), (b, b), (a, b)]:
            step(first, second)

    expected = floats(1), floats(5)
    update(*expected, share=lambda fn: fn)
    for run in both_ways(update, buffer(1), buffer(1)):
        buffers = floats(1), floats(5)
        run(*buffers)
        assert buffers == expected


@dataclass
class State:
    history: list
    steps: int = 0


def test_changes_to_arguments_reach_the_caller():
    @as_subgraph(key="k")
    def record(state, log, x):
        state.history.append(x * 2)
        state.steps += 1
        log["count"] = len(log.pop("history"))
        return state.history

    def model(x):
        results = []
        for value in (x, x + 1):
            state = State([x])
            log = {"history": state.history}
            assert record(state, log, value) is state.history
            assert (state.steps, log) == (1, {"count": 2})
            results += state.history
        return results

    for run in both_ways(model, ONE):
        assert [result.item() for result in run(floats(1))] == [1, 2, 1, 4]


def test_static_results_belong_to_their_site():
    block = as_subgraph(lambda x, label: (x, label, x.shape[0]), key=None)

    def model(x):
        assert block(x, "a")[1:] == ("a", x.shape[0])
        assert block(x, "b")[1] == "b"

    assert len(body_names(stage(model)(spec("n")))) == 1
