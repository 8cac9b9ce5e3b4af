"""Finalizing, running, moving and timing a graph."""

import json

import numpy as np
import pytest

from stagec import (
    CPU,
    Accelerator,
    BufferType,
    DeviceError,
    Dim,
    ShapeError,
    Tensor,
    TensorType,
    WeightError,
)
from stagec import functional as F
from stagec.graph import (
    BenchOptions,
    DimDomain,
    DimKind,
    FeedFill,
    InputShape,
    NotFoundError,
    trace,
)
from tests.graph.editing import VECTOR, X, codes, refused
from tests.helpers import assert_close, sample

A, B, W = sample(3, 4), sample(3, 5), sample(4, 5)


def model(a, b):
    F.sin(a)
    return {"sum": a @ F.constant_external("w", TensorType("float32", [4, 5])) + b, "same": b}


def traced(weights={"w": W}):  # noqa: B006
    rows = Dim("rows", min=1, max=8)
    specs = TensorType("float32", [rows, 4]), TensorType("float32", [rows, "columns"])
    return trace(model, *specs, weights=weights)


@pytest.fixture(scope="module")
def final():
    graph = traced()
    graph.finalize()
    return graph


def test_a_run_takes_inputs_by_position_or_name(final):
    for inputs in ([A, B], {"b": B, "a": A}):
        total, same = final.run(inputs)
        assert_close(total, A @ W + B)
        assert_close(same, B)
    with refused(final, "the input 'b' is missing; no input is named 'c'"):
        final.run({"a": A, "c": B})
    with refused(final, "has 2 inputs"):
        final.run([A])
    with refused(final, "a list or a dict", TypeError):
        final.run(A)


@pytest.mark.parametrize(
    ("b", "match", "error"),
    [
        (B[:2], "axis 0 has size 2", ShapeError),
        (B[:, :3], "columns", ShapeError),
        (B.astype(np.float64), "the dtypes differ", TypeError),
    ],
)
def test_a_bad_input_is_an_invalid_argument_too(final, b, match, error):
    with refused(final, match, error):
        final.run([A, b])
    for method in (final.run, final.bench):
        with refused(final, match):
            method({"a": A, "b": b})


@pytest.mark.parametrize("make", [np.copy, Tensor])
def test_changing_a_weight_after_binding_changes_nothing(make):
    given = {"w": make(W)}
    early, late = traced(given), traced(None)
    late.finalize()
    late.bind_weights(given)
    weight = given.pop("w")
    weight[...] = 0
    early.finalize()
    for graph in (early, late):
        assert_close(graph.run([A, B])[0], A @ W + B)
        assert_close(graph.constants()["w"], W)


def test_finalizing_ends_the_edits_and_starts_the_runs():
    graph = traced()
    with refused(graph, r"call finalize\(\) first", code_name="FAILED_PRECONDITION"):
        graph.run([A, B])
    graph.finalize()
    compiled = graph.compiled
    graph.finalize()
    assert graph.is_finalized() and graph.compiled is compiled and "Sin" not in codes(graph)
    for change in (graph.optimize, lambda: graph.rename_input("a", "x")):
        with refused(graph, "a finalized graph", code_name="FAILED_PRECONDITION"):
            change()


def test_a_failed_finalize_changes_nothing():
    graph = traced()
    with refused(graph, "int3", ValueError):
        graph.finalize(quantize="int3")
    assert not graph.is_finalized()


def test_weights_can_be_bound_after_finalizing():
    graph = traced(None)
    graph.finalize()
    with pytest.raises(WeightError, match="not bound"):
        graph.run([A, B])
    graph.bind_weights({"w": 2 * W})
    assert_close(graph.run([A, B])[0], A @ (2 * W) + B)


def test_a_buffer_is_written_in_place():
    graph = trace(lambda x, y: F.buffer_store(x, x + y), BufferType("float32", [4]), VECTOR)
    graph.finalize()
    total = X.copy()
    assert graph.run([total, X]) == []
    assert_close(total, 2 * X)


def test_a_device_that_cannot_serve_is_refused(final):
    graph = traced()
    graph.to("cuda:0:sm_90")
    assert graph.device == Accelerator(0, "sm_90")
    with refused(graph, "'tpu'"):
        graph.to("tpu")
    for each in (traced(), final):
        with refused(each, "GPU|CUDA|cuda", DeviceError):
            each.to(Accelerator(99))
        assert each.device == CPU()


def test_shape_domains(final):
    first, second = final.shape_domains()
    assert first.dims == (DimDomain(DimKind.Range, 1, 8, "rows"), DimDomain(DimKind.Fixed, 4, 4))
    assert second.dims[1] == DimDomain(DimKind.Free, 0, None, "columns")
    assert final.input_shape_domain("b") == second
    with pytest.raises(NotFoundError, match="'c'"):
        final.input_shape_domain("c")


@pytest.mark.parametrize(
    ("shapes", "fault"),
    [
        ([[9, 4], [9, 5]], "argument a .* rows is 9, above its maximum of 8"),
        ({"a": [2, 4], "b": [3, 5]}, "argument b .* axis 0 has size 3, not 2"),
        ([[2, 4], [2, 6]], "columns = 6"),
        ([[2], [2, 5]], "its rank is 1, not 2"),
        ([[-1, 4], [2, 5]], "dim 0 of the input 'a'"),
        ([InputShape("a", [2, 4])] * 2, "'a' is given twice"),
        ([InputShape("a", [2, 4])], "'b' is missing"),
    ],
)
def test_shapes_that_a_run_would_refuse(final, shapes, fault):
    final.validate_shapes([InputShape("b", [2, 5]), InputShape("a", (2, 4))])
    for check in (final.validate_shapes, final.bench):
        with refused(final, fault):
            check(shapes)


def test_bench_reports_each_run(final, tmp_path):
    options = BenchOptions(1, 5, FeedFill.Random, batch_axis=0, profile_dir=tmp_path / "new")
    report = final.bench([[3, 4], [3, 5]], options)
    assert len(report.times_ms) == 5 and 0 < report.min_ms <= report.median_ms <= report.max_ms
    assert report.stddev_ms == pytest.approx(np.std(report.times_ms))
    assert report.percentile_ms(100) == report.max_ms
    with refused(final, "from 0 to 100"):
        report.percentile_ms(101)
    assert report.throughput == pytest.approx(3000 / np.mean(report.times_ms))
    assert 0 < report.peak_rss_bytes < report.device_memory.total_bytes
    assert json.loads((tmp_path / "new/trace.json").read_text())["traceEvents"]
    with refused(final, "iterations must be at least 1"):
        final.bench([[3, 4], [3, 5]], BenchOptions(iterations=0))


def test_bench_feeds_tensors_as_they_are():
    graph = trace(lambda count: F.buffer_store(count, count + 1), BufferType("int32", [1]))
    graph.finalize()
    count = np.zeros(1, np.int32)
    assert graph.bench({"count": count}).iterations == 20 and count[0] == 23
