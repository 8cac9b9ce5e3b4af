"""Outlining as `compile` uses it, and what it leaves alone."""

import pickle

import numpy as np
import pytest

import stagec
from stagec import Dim, compilation
from stagec import functional as F
from stagec.compiler.passes.outline import outline
from stagec.errors import ShapeError
from stagec.frontend.staged import StagedGraph
from stagec.ir import ops
from stagec.runtime.calling.signature import Signature
from tests.helpers import assert_close, sample
from tests.outlining import models
from tests.outlining.harness import (
    arguments_for,
    checked_outline,
    f32,
    flat,
    outcome,
    site_counts,
    weight,
    weights_for,
)
from tests.outlining.models import WIDTH, feed_forward

ROWS = f32(3, WIDTH)


def layers(x, count=4):
    for i in range(count):
        x = feed_forward(x, str(i), F.relu) * (i + 2)
    return x


def bodies_of(run):
    return {launch.body for launch in run._program.executable.linkage.launches} - {"prepare"}


def test_compile_shares_what_stage_shows_flat_unless_told_not_to():
    staged = compilation.stage(layers)(ROWS)
    weights, x = weights_for(staged._program), sample(3, WIDTH)
    shared = staged.compile(weights)
    inlined = compilation.compile(layers, weights, allow_subgraphs=False)(ROWS)
    assert str(staged).count("func.func") == 1
    assert (bodies_of(shared), bodies_of(inlined)) == ({"block"}, {"layers"})
    assert_close(shared(x), inlined(x))
    others = {name: -array for name, array in weights.items()}
    assert_close(shared.bind(others)(x), inlined.bind(others)(x))


def test_constants_of_sites_travel_with_the_code(tmp_path):
    def scaled(base):
        def model(x):
            for i in range(6):
                x = F.relu(x @ np.eye(WIDTH, dtype=np.float32)) * (base + i)
            return x

        return compilation.compile(model)(ROWS)

    x = abs(sample(3, WIDTH))
    first, second = scaled(1), scaled(2)
    first.export(tmp_path / "first.stagec")
    assert_close(stagec.load(tmp_path / "first.stagec")(x), x * 720)
    assert_close(pickle.loads(pickle.dumps(second))(x), x * 5040)


def test_compiled_layers_write_their_own_caches():
    module = outline(models.gpt2())
    weights, arrays = weights_for(module), arguments_for(module)
    run = StagedGraph(module, Signature.flat(module.entry)).compile(weights)
    for ours, theirs in zip([run(*arrays), *arrays], outcome(module, weights), strict=True):
        assert_close(ours, theirs)


def test_a_body_may_use_a_dim_that_its_operands_lack():
    def model(x, other):
        for i in range(4):
            x = feed_forward(x, str(i), F.relu) / other.shape[0]
        return x

    staged = compilation.stage(model)(ROWS, f32("n"))
    weights, arrays = weights_for(staged._program), arguments_for(staged._program)
    run = staged.compile(weights)
    assert bodies_of(run) == {"block"}
    assert_close(run(*arrays), outcome(staged._program, weights)[0])


def test_the_check_of_an_unused_value_stays():
    def model(x, y):
        x + y
        return layers(x)

    module = checked_outline(flat(model, f32(Dim("m"), WIDTH), f32(Dim("n"), WIDTH)))
    assert site_counts(module.entry) == [4]
    with pytest.raises(ShapeError, match="sizes do not broadcast"):
        outcome(module, weights_for(module), [sample(3, WIDTH), sample(2, WIDTH)])


def test_repeats_are_found_inside_bodies_and_loops():
    def placeholders(x):
        for i in range(6):
            x = F.tanh(x @ F.constant_external(f"w{i}", f32(WIDTH, WIDTH), True) + 1)
        return x

    def model(x):
        for prefix in "ab":
            x = compilation.as_subgraph(placeholders, prefix=prefix)(x)
        state = F.asarray(0), x
        return F.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layers(s[1])), state)[1]

    module = checked_outline(compilation.stage(model)(ROWS)._program)
    counts = [site_counts(graph) for graph in module.entry.reachable()]
    assert [found for found in counts if found] == [[6], [4], [2]]


def test_flat_parts_between_calls_are_shared():
    def model(x):
        for i in range(4):
            x = compilation.as_subgraph(F.sin, prefix=f"{i}.")(feed_forward(x, str(i)))
        return x

    assert site_counts(checked_outline(compilation.stage(model)(ROWS)._program).entry) == [4, 4]


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda x, i: F.tanh(x * weight(f"w{i}", WIDTH) + 1), 11),
        (lambda x, i: F.layer_norm(x, weight(f"w{i}", WIDTH)), 11),
        (lambda x, i: F.tanh(x * (i + 2)), 50),
        (lambda x, i: F.relu(models.linear(x, str(i))), 3),
        (lambda x, i: F.relu(models.linear(x, str(i), WIDTH + i + 1)), 20),
    ],
    ids=["elementwise", "norms", "no weights", "tiny", "unlike"],
)
def test_what_gains_nothing_is_left_alone(step, count):
    def model(x):
        for i in range(count):
            x = step(x, i)
        return x

    module = flat(model, ROWS)
    assert outline(module) is module


@pytest.mark.parametrize("apply", [F.layer_norm, lambda x, w: F.tanh(x * w + 1)])
def test_a_long_run_of_layers_needs_no_contraction(apply):
    def model(x):
        for i in range(50):
            x = apply(x, weight(f"w{i}", WIDTH))
        return x

    assert max(site_counts(checked_outline(flat(model, ROWS)).entry)) >= 49


def test_exponents_stay_constants():
    def model(x):
        for i in range(8):
            x = F.sigmoid(feed_forward(x, str(i))) ** (1.5 + i // 4)
        return x

    module = checked_outline(flat(model, ROWS))
    nodes = [node for graph in module.entry.reachable() for node in graph.nodes]
    powers = [node for node in nodes if node.op == ops.Elementwise("pow")]
    assert [node.inputs[1].op.evaluate() for node in powers] == [1.5, 2.5]


def test_depth_needs_no_recursion():
    def model(x):
        for _ in range(1200):
            x = F.sin(x)
        for i in range(1200):
            x = x @ weight(str(i), WIDTH, WIDTH)
        return x

    assert site_counts(outline(flat(model, ROWS)).entry) == [1200]
