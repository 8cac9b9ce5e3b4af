"""The names of dims, and inputs that have an initializer."""

import numpy as np
import onnx
import pytest

import stagec.onnx
from stagec import ShapeError, TensorType
from stagec.cli import main
from stagec.graph import FailedPreconditionError, InvalidArgumentError, trace
from stagec.onnx import Backend
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, by_onnx_runtime, ints, op_counts, parsed


def _dim_names(graph):
    return [[dim.name for dim in domain.dims] for domain in graph.shape_domains()]


@pytest.mark.parametrize("name", ["None", "-1", "*", "size"])
def test_one_name_may_stand_for_several_sizes(name):
    model = parsed("g (float[n, n] a, float[n, n] b) => (float[] y) { y = MatMul(a, b) }")
    for entry in model.graph.input:
        for dim in entry.type.tensor_type.shape.dim:
            dim.dim_param = name
    graph = assert_agrees(model, [sample(2, 3), sample(3, 4)])
    first = "size" if name == "size" else "a_dim0"
    assert _dim_names(graph) == [[first, "a_dim1"], ["a_dim1", "b_dim1"]]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(a, b)",
        "s = Shape(a)  all = ReduceProd<keepdims = 0>(s)  zero = Sub(all, all)"
        "  one = Constant<value_int = 1>()  at = Range(zero, all, one)"
        "  flat = Flatten<axis = 0>(b)  y = Gather<axis = 1>(flat, at)",
        "shape = Shape(b)  y = Reshape(a, shape)",
    ],
)
def test_axes_that_an_op_needs_equal_keep_their_name(nodes):
    model = parsed(f"g (float[n, m] a, float[n, m] b, bool c) => (float[] y) {{ {nodes} }}")
    assert _dim_names(stagec.onnx.load(model)) == [["n", "m"], ["n", "m"], []]


def test_axes_that_have_to_equal_one_fixed_size_keep_their_name():
    text = "g (float[3] x, float[n] a, float[n] b) => (float[] y) { c = Add(x, a)  y = Mul(c, b) }"
    assert _dim_names(stagec.onnx.load(parsed(text)))[1:] == [["n"], ["n"]]


@pytest.mark.parametrize("sizes", [["n=3"], ["n=3", "b_dim0=4"]])
def test_the_command_line_takes_a_name_for_all_its_axes(sizes, tmp_path, capsys):
    model = parsed("g (float[n] a, float[n] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")
    onnx.save(model, path := tmp_path / "model.onnx")
    assert main(["bench", str(path), *(f"--dim={size}" for size in sizes)]) == 0
    assert "median" in capsys.readouterr().out


def test_indices_that_are_data_need_not_be_as_many_as_their_axis():
    model = parsed("g (float[n] x, int64[n] at) => (float[] y) { y = Gather(x, at) }")
    assert_agrees(model, [sample(3), ints(2, 0)])


def test_a_name_that_the_user_gives_stands_for_all_its_axes():
    model = parsed("g (float[n] a, float[n] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")
    assert stagec.onnx.load(model, dims={"n": 3}).output_values()[0].shape == (6,)


def test_our_own_models_keep_their_dims():
    vector = TensorType("float32", ["n"])
    graph = stagec.onnx.load(stagec.onnx.to_model(trace(lambda a, b: (-a, -b), vector, vector)))
    graph.finalize()
    with pytest.raises(ShapeError, match="makes n 2"):
        graph.run([sample(2), sample(3)])


_DEFAULTS = {"w": sample(4, 6), "gain": np.float32([2]), "shape": ints(-1, 2)}


def _with_defaults():
    text = """g (float[n, 4] x, float[4, m] w, float[1] gain, int64[2] shape) => (float[] y) {
        h = MatMul(x, w)  s = Mul(h, gain)  y = Reshape(s, shape) }"""
    return parsed(text, **_DEFAULTS)


def test_a_run_may_replace_an_initializer():
    model, x = _with_defaults(), sample(2, 4)
    graph, prepared = stagec.onnx.load(model), Backend.prepare(model)
    graph.optimize()
    graph.finalize()
    assert graph.input_names() == ["x"]
    replacements = [{"w": sample(4, 3)}, {"gain": sample(1)}, {"gain": sample(1, seed=1)}]
    for fed in [*replacements, {"shape": ints(3, 4)}, {"shape": ints(1, -1)}, {}]:
        (expected,) = by_onnx_runtime(model, {"x": x, **fed})
        assert_close(graph.run({"x": x, **fed})[0], expected)
        assert_close(prepared.run({"x": x, **fed})[0], expected)
    with pytest.raises(InvalidArgumentError, match="'x' is missing"):
        graph.run({"w": sample(4, 6)})


def test_loading_may_replace_an_initializer_or_make_it_an_input():
    graph = stagec.onnx.load(_with_defaults(), shapes={"w": [4, 2]}, values={"gain": [3]})
    graph.finalize()
    x, w = sample(2, 4), sample(4, 2)
    assert_close(graph.run([x, w])[0], 3 * x @ w)


def test_an_edited_graph_does_not_replace_an_initializer():
    graph = stagec.onnx.load(_with_defaults())
    graph.rename_output("y", "z")
    graph = graph.copy()
    graph.finalize()
    with pytest.raises(FailedPreconditionError, match="initializer of 'gain'; make that an input"):
        graph.run({"x": sample(2, 4), "gain": sample(1)})


def test_a_later_change_of_the_proto_does_not_reach_the_graph():
    model, x = _with_defaults(), sample(2, 4)
    graph = stagec.onnx.load(model)
    model.graph.initializer[0].raw_data = bytes(_DEFAULTS["w"].nbytes)
    graph.finalize()
    assert_close(graph.run([x])[0], (2 * x @ _DEFAULTS["w"]).reshape(-1, 2))


def test_a_slice_of_a_known_length_keeps_it_and_yet_clamps():
    text = "g (float[4] x, int64[1] i) => (float[] y) { end = Add(i, two)  y = Slice(x, i, end) }"
    calls = ([sample(4), ints(i)] for i in (2, -3, 3, -2, -1, -9, 9))
    assert assert_agrees(parsed(text, two=ints(2)), *calls).output_values()[0].shape == (2,)


def test_the_backend_refuses_an_option_that_it_would_ignore():
    model = _with_defaults()
    prepared = Backend.prepare(model, rtol=1e-3, atol=1e-5)
    with pytest.raises(TypeError, match="no option 'quantize'"):
        Backend.prepare(model, quantize="int8")
    with pytest.raises(TypeError, match="no option 'output_names'"):
        prepared.run([sample(2, 4)], output_names=["y"])


def test_dims_are_unified_without_a_second_trace():
    calls = []
    model = parsed(
        "g (float[n, m] a, float[n, m] b) => (float[] y) { c = my.Same(a)  y = Add(c, b) }"
    )
    stagec.onnx.register_converter("Same", domain="my")(lambda node, x: calls.append(x) or x)
    try:
        graph = stagec.onnx.load(model)
    finally:
        stagec.onnx.unregister_converter("Same", domain="my")
    assert len(calls) == 1
    assert op_counts(graph) == {"Input": 2, "Add": 1}
