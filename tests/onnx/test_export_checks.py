"""An exported model refuses the inputs that its graph refuses."""

import numpy as np
import pytest

from stagec import Dim, StagecError, TensorType
from stagec import functional as F
from stagec.graph import trace
from stagec.onnx import to_model
from tests.helpers import assert_close, sample
from tests.onnx.exporting import run_onnx

_INDEX = TensorType("int64", [])
_HEADS = TensorType("float32", [1, 1, 3, 2])


def _vector(size):
    return TensorType("float32", [size])


def _guarded_sum(on, a, b):
    return F.cond(on, lambda: (a + b).sum(), lambda: a.sum())


@pytest.mark.parametrize(
    ("function", "types", "good", "bad", "reason"),
    [
        (lambda x: x[:4], [_vector(Dim("n", max=4))], [sample(4)], [sample(5)], "at most 4"),
        (lambda x: -x, [_vector(Dim("n", min=2))], [sample(2)], [sample(1)], "at least 2"),
        (lambda x: -x, [_vector(2 * Dim("n"))], [sample(4)], [sample(3)], "the size 2"),
        (F.add, [_vector("n")] * 2, [sample(3)] * 2, [sample(3), sample(1)], "the size n"),
        (F.add, [_vector("n"), _vector("m")], [sample(3)] * 2, [sample(3), sample(1)], "broadcast"),
        (
            _guarded_sum,
            [TensorType("bool", []), _vector("n"), _vector("m")],
            [np.array(False), sample(3), sample(1)],
            [np.array(True), sample(3), sample(1)],
            "broadcast",
        ),
        (
            lambda x, i: x[i : i + 2],
            [_vector(4), _INDEX],
            [sample(4), np.array(-4)],
            [sample(4), np.array(-5)],
            "out of range",
        ),
        (
            lambda x, i: F.take(x, F.astype(i, "uint64")),
            [_vector(4), _INDEX],
            [sample(4), np.array(3)],
            [sample(4), np.array(-1)],
            "out of range",
        ),
        (
            lambda x, n: F.attention(x, x, x, kv_length=n),
            [_HEADS, _INDEX],
            [sample(1, 1, 3, 2), np.array(3)],
            [sample(1, 1, 3, 2), np.array(4)],
            "out of range",
        ),
    ],
)
def test_the_runtime_names_what_is_wrong(function, types, good, bad, reason):
    graph = trace(function, *types)
    model = to_model(graph)
    graph.finalize()
    assert_close(run_onnx(model, good)[0], graph.run(good)[0])
    with pytest.raises(StagecError):
        graph.run(bad)
    with pytest.raises(Exception, match=f"Gather node. Name:'[^']*{reason}"):
        run_onnx(model, bad)
