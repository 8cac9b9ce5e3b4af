"""A traced function may load, edit and write other programs, whose dims are not its own."""

import pickle

import numpy as np

import stagec
from stagec import TensorType, compilation
from stagec import functional as F
from stagec.graph import ModelGraph

X = np.float32([1, 2])


def shifted(x):
    return F.concat([x, x])[1:]


def test_programs_with_dims_are_handled_as_outside(tmp_path):
    results = []

    def outer(x):
        staged = compilation.stage(shifted)(TensorType("float32", ["n"]))
        staged.save(tmp_path / "m.mlir")
        assert "func.func" in str(staged)
        run = compilation.parse(tmp_path / "m.mlir").compile()
        run.export(tmp_path / "m.stagec")
        results.extend([stagec.load(tmp_path / "m.stagec")(X), pickle.loads(pickle.dumps(run))(X)])
        ModelGraph.from_staged(staged).export_onnx(tmp_path / "m.onnx")
        for graph in (staged.graph.copy(), stagec.onnx.load(tmp_path / "m.onnx")):
            graph.optimize()
            graph.finalize()
            results.extend(graph.run([X]))
        return x

    compilation.stage(outer)(X)
    assert [result.tolist() for result in results] == [[2, 1, 2]] * 4
