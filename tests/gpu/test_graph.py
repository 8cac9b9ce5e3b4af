"""A `ModelGraph` that moves between devices."""

import pytest

from stagec import CPU, Accelerator, TensorType
from stagec import functional as F
from stagec.graph import BenchOptions, trace
from tests.helpers import assert_close, sample


@pytest.mark.quick
def test_a_finalized_graph_moves_with_the_weights_that_it_packed():
    x, w = sample(4, 16), sample(16, 16)
    source = w.copy()
    type = TensorType("float32", [16, 16])
    graph = trace(lambda x: x @ F.constant_external("w", type), x, weights={"w": source})
    graph.finalize()
    source[...] = 0
    report = graph.bench([x.shape], BenchOptions(0, 1, device="gpu"))
    assert (report.device, graph.device) == (Accelerator(0), CPU())
    for device in (Accelerator(1), CPU()):
        graph.to(device)
        (y,) = graph.run([x])
        assert y.device == graph.device == device
        assert_close(y.to_numpy(), x @ w)
