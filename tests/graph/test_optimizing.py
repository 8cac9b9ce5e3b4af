"""The built-in transforms, users' own, and the loop around them."""

import numpy as np
import pytest

from stagec import Dim, TensorType
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.graph import DefaultsOptions, OpCode, Transform, trace, transforms
from tests.graph.editing import VECTOR, X, codes, refused, results, state
from tests.helpers import assert_close, sample

MATRIX = TensorType("float32", [8, 8])


def wasteful(x):
    F.cos(x)
    return F.sin(x * 1) + F.sin(x * 1)


def weight(name):
    return F.constant_external(name, MATRIX, is_placeholder=True)


def flat_layers(x):
    for i in range(12):
        x = x + F.gelu(F.layer_norm(x) @ weight(f"{i}.up") + sample(8, seed=i)) @ weight(
            f"{i}.down"
        )
    return x


LAYERS = {
    f"{i}.{n}": sample(8, 8, seed=i) / (8 + len(n)) for i in range(12) for n in ("up", "down")
}


def nodes_of(graph, code):
    return [node for node in graph.nodes() if node.op_code is code]


def swap_relu(graph):
    for node in nodes_of(graph, OpCode.Relu):
        graph.replace(node.outputs, F.tanh, node.inputs)


@pytest.mark.parametrize(
    ("steps", "left"),
    [
        (None, ["Input", "Sin", "Add"]),
        ([], ["Input", "Mul", "Sin", "Mul", "Sin", "Add"]),
        ([transforms.fold_constants], ["Input", "Sin", "Sin", "Add"]),
        ([transforms.eliminate_common_subexpressions], ["Input", "Mul", "Sin", "Add"]),
    ],
)
def test_each_transform_does_its_own_job(steps, left):
    graph = trace(wasteful, VECTOR)
    last = graph.nodes()[-1]
    report = graph.optimize(steps)
    assert codes(graph) == left and graph.nodes()[-1] == last
    assert (report.nodes_before, report.nodes_after) == (7, len(left))
    assert report.changed and report.converged
    assert_close(results(graph, X)[0], 2 * np.sin(X))
    again = graph.optimize(steps)
    assert (again.changed, again.iterations) == (False, 1)


def test_the_report_has_one_entry_for_each_place_in_the_list():
    fold = transforms.fold_constants
    report = trace(wasteful, VECTOR).optimize([transforms.eliminate_dead_code, fold, fold])
    found = [
        (entry.name, entry.runs, entry.changes, entry.node_delta) for entry in report.transforms
    ]
    assert found == [
        ("eliminate_dead_code", 2, 1, -1),
        ("fold_constants", 2, 1, -2),
        ("fold_constants", 2, 0, 0),
    ]
    assert str(report).startswith("7 -> 4 nodes; a fixed point after 2 iterations")


def test_composed_attention_becomes_one_node():
    def attend(q):
        scores = q @ q.T
        powers = F.exp(scores - F.max(scores, axis=-1, keepdims=True))
        return powers / F.sum(powers, axis=-1, keepdims=True) @ q

    graph, x = trace(attend, MATRIX), sample(8, 8)
    (expected,) = results(graph, x)
    graph.optimize()
    assert codes(graph) == ["Input", "Permute", "StreamedAttention"]
    graph.finalize()
    assert_close(graph.run([x])[0], expected)


def test_flat_layers_are_outlined_and_can_be_inlined_again():
    graph, x = trace(flat_layers, MATRIX, weights=LAYERS), sample(8, 8)
    (expected,) = results(graph, x)
    assert graph.optimize().converged
    assert len(nodes_of(graph, OpCode.Call)) == 12 and len(graph.bodies()) == 1
    assert graph.weights().keys() == LAYERS.keys()
    flat = graph.copy()
    flat.optimize([transforms.inline_calls])
    assert not flat.bodies() and len(nodes_of(flat, OpCode.MatMul)) == 24
    for each in (graph, flat):
        each.finalize()
        assert_close(each.run([x])[0], expected)


def test_fusion_can_be_seen_and_the_result_still_runs():
    def layer(x):
        return F.relu(x @ weight("0.up") + 1)

    graph, x = trace(layer, MATRIX, weights=LAYERS), sample(8, 8)
    assert graph.optimize([transforms.decompose, transforms.fuse_kernels]).converged
    assert codes(graph) == ["Input", "Kernel"]
    graph.finalize()
    assert_close(graph.run([x])[0], np.maximum(x @ LAYERS["0.up"] + 1, 0))


def test_only_integers_from_sizes_are_in_the_shape_lane():
    graph = trace(lambda x: x + (F.arange(x.shape[0]) + 1), TensorType("float32", [Dim("n")]))
    graph.optimize()
    marked = {value.node.code for value in graph._store.shape_lane}
    assert marked == {OpCode.Iota, OpCode.Add} and len(graph._store.shape_lane) == 2


@pytest.mark.parametrize("each_body", [False, True])
def test_a_users_transform_reaches_bodies_on_request(each_body):
    graph = trace(lambda x: F.relu(as_subgraph(F.relu)(x) - 1), VECTOR)
    report = graph.optimize([Transform(swap_relu, each_body=each_body)])
    inner = np.tanh(X) if each_body else np.maximum(X, 0)
    assert_close(results(graph, X)[0], np.tanh(inner - 1))
    assert (report.transforms[0].name, report.iterations) == ("swap_relu", 2)


def test_a_transform_that_never_settles_is_cut_off():
    def grow(graph):
        (old,) = graph.output_values()
        graph.remove_output("output_0")
        graph.add_output(graph.insert(F.sin, [old])[0], "output_0")

    graph = trace(F.cos, VECTOR)
    report = graph.optimize([Transform(grow)], 3)
    assert (report.converged, report.iterations, len(graph.nodes())) == (False, 3, 5)


def test_an_exception_undoes_the_whole_run():
    error = ZeroDivisionError("mine")

    def fail(graph):
        graph.rename_output("output_0", "y")
        raise error

    graph = trace(lambda x: F.relu(flat_layers(x * 1)), MATRIX, weights=LAYERS)
    before = state(graph)
    with pytest.raises(ZeroDivisionError) as caught:
        graph.optimize([*graph.default_transforms(), Transform(swap_relu), Transform(fail)])
    assert caught.value is error and state(graph) == before


def test_bad_lists_are_refused_before_anything_runs():
    graph, fold = trace(wasteful, VECTOR), transforms.fold_constants
    with refused(graph, r"transforms\[1\], recognize_attention, must follow recognize_formulas"):
        graph.optimize(graph.default_transforms()[::-1])
    with refused(graph, r"transforms\[0\], swap_relu, must follow fold_constants"):
        graph.optimize([Transform(swap_relu, after=[fold]), fold])
    with refused(graph, r"transforms\[0\], fold_constants, must follow mine"):
        graph.optimize([fold, Transform(swap_relu, "mine", before="fold_constants")])
    with refused(graph, "set fold_constants=True"):
        graph.optimize([fold], defaults=DefaultsOptions(fold_constants=False))
    with refused(graph, "wrap a function", TypeError):
        graph.optimize([swap_relu])
    for count in (0, 2**31):
        with refused(graph, "max_num_iterations must be from 1 to 2147483647"):
            graph.optimize(max_num_iterations=count)


def test_the_default_list_follows_how_the_graph_was_built():
    flat = trace(wasteful, VECTOR, allow_subgraphs=False)
    assert trace(wasteful, VECTOR).default_transforms() == transforms.defaults()
    assert set(transforms.defaults()) - set(flat.default_transforms()) == {
        transforms.outline_repeats
    }
    with refused(flat, "allow_subgraphs=True"):
        flat.optimize(transforms.defaults())


@pytest.mark.parametrize("action", ["optimize", "finalize"])
def test_a_transform_cannot_start_another_operation(action):
    graph = trace(wasteful, VECTOR)
    with refused(graph, r"while optimize\(\) is in flight", code_name="FAILED_PRECONDITION"):
        graph.optimize([Transform(lambda graph: getattr(graph, action)())])
