"""`ModelGraph`, ONNX export and the command line, on programs with sizes from data."""

import numpy as np
import pytest

import stagec
from stagec import TensorType
from stagec import functional as F
from stagec.cli import main
from stagec.graph import FailedPreconditionError, InvalidArgumentError, OpCode, trace, transforms
from stagec.onnx import to_model
from tests.onnx.exporting import run_onnx
from tests.reference import interpret
from tests.sizes import programs
from tests.sizes.programs import check, quick_for, staged

VECTOR = TensorType("float32", ["n"])
X = np.float32([3, -1, 0, 2, -5, 1])


def meaning(graph):
    module = graph.staged()._program
    return lambda *arrays: interpret(module, arrays)


@quick_for(programs.bodies, programs.branches)
def test_transforms_keep_the_meaning(program):
    graph = staged(program).graph
    graph.optimize()
    assert "<svg" in graph._repr_svg_()
    check(program, meaning(graph.copy()))
    graph.optimize([transforms.inline_calls])
    assert not graph.find_nodes(OpCode.Call)
    check(program, meaning(graph))


@pytest.mark.sweep
def test_a_fused_graph_runs():
    graph = staged(programs.slices).graph
    graph.optimize([transforms.decompose, transforms.fuse_kernels])
    graph.finalize()
    check(programs.slices, lambda *arrays: graph.run(list(arrays)))


def test_an_inserted_function_takes_and_makes_sizes():
    graph = trace(lambda x: x[x > 0], VECTOR)
    (kept,) = graph.output_values()
    (new,) = graph.insert(lambda v: F.concat([v[v > 1], F.zeros(v.shape)]), [kept])
    graph.add_output(new, "new")
    assert [x.tolist() for x in meaning(graph)(X)] == [[3, 2, 1], [3, 2, 0, 0, 0]]


def test_a_size_is_read_before_a_reader_that_is_rewired():
    graph = trace(lambda x: (F.exp(x.sum()), x[x > 0].sum()), VECTOR)
    (exp,) = graph.find_nodes(OpCode.Exp)
    graph.set_input(exp, 0, graph.output_values()[1])
    np.testing.assert_allclose(meaning(graph)(X)[0], np.exp(6), 1e-6)


def test_orders_put_a_size_before_its_uses():
    graph = trace(lambda x: F.arange(x.argmax()), VECTOR)
    for seed in range(5):
        codes = [node.op_code for node in graph.random_topological_order(seed)]
        assert codes.index(OpCode.ReadSize) < codes.index(OpCode.Iota)


def test_a_size_that_is_in_use_cannot_be_removed():
    graph = trace(lambda x: x[x > 0], VECTOR)
    with pytest.raises(InvalidArgumentError, match="depends on data would be missing"):
        graph.remove_node(graph.find_nodes(OpCode.ReadSize)[0])
    assert meaning(graph)(X)[0].tolist() == [3, 2, 1]


def test_merged_graphs_keep_their_sizes_apart():
    graph, second = trace(lambda x: x[x > 0], VECTOR), trace(lambda y: y[y < 3], VECTOR)
    graph.merge(second, [(graph.output_names()[0], "y")])
    assert meaning(graph)(X)[0].tolist() == [2, 1]
    branching = trace(lambda y: F.cond(y.sum() > 0, F.sin, F.cos, y), VECTOR)
    with pytest.raises(FailedPreconditionError, match="cannot feed a dim"):
        graph.merge(branching, [(graph.output_names()[0], "y")])


@quick_for(programs.bodies, programs.branches, programs.loops)
def test_onnx_runtime_agrees(program):
    model = to_model(staged(program).graph)
    check(program, lambda *arrays: run_onnx(model, arrays))


@pytest.mark.sweep
def test_the_command_line_compiles_and_runs_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stagec.compilation.stage(lambda x: x[x > 0])(VECTOR).save("model.mlir")
    np.save("x.npy", X)
    assert main(["compile", "model.mlir", "-o", "model.stagec"]) == 0
    assert main(["inspect", "model.stagec"]) == 0
    assert main(["run", "model.stagec", "x.npy", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == stagec.load("model.stagec")(X).tolist() == [3, 2, 1]
