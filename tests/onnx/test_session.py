"""`InferenceSession` acts as that of ONNX Runtime does."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime
import pytest

import stagec
from stagec.errors import InvalidArgumentError, InvalidTypeError
from stagec.onnx import InferenceSession, SessionOptions
from stagec.support import config
from tests.helpers import assert_close, sample
from tests.onnx.texts import ints, parsed

TEXT = """scale (float[n, ?, 2] x, float[2] w) => (float[n, ?, 2] y, int64[3] size) {
    y = Mul(x, w)
    size = Shape(x)
}"""


@pytest.fixture(scope="module")
def model():
    model = parsed(TEXT, w=np.float32([2, 3]))
    model.producer_name, model.doc_string, model.model_version = "hand", "It scales.", 7
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    return model.SerializeToString()


def test_it_describes_the_model_as_onnx_runtime_does(model):
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        expected = [(x.name, x.type, x.shape) for x in getattr(theirs, method)()]
        assert [(x.name, x.type, x.shape) for x in getattr(ours, method)()] == expected
    for name, value in asdict(ours.get_modelmeta()).items():
        assert getattr(theirs.get_modelmeta(), name) == value
    assert ours.get_providers() == ["CPUExecutionProvider"]


def test_it_takes_the_keywords_of_onnx_runtime(model):
    session = InferenceSession(model, disabled_optimizers=["ConstantFolding"], enable_fallback=0)
    assert session.run(["y"], {"x": [[[1, 1]]]})[0].tolist() == [[[2, 3]]]


def test_providers_in_the_place_of_the_options_are_refused(model):
    with pytest.raises(InvalidTypeError, match="sess_options must be SessionOptions"):
        InferenceSession(model, ["CPUExecutionProvider"])


def test_a_size_of_minus_one_is_open_and_a_vector_may_stand_for_a_scalar():
    model = parsed("g (float[-1] x, float rate) => (float[-1] y) { y = Mul(x, rate) }")
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model.SerializeToString())
    assert [x.shape for x in ours.get_inputs()] == [x.shape for x in theirs.get_inputs()]
    feed = {"x": np.float32([1, 2]), "rate": np.float32([3])}
    assert_close(ours.run(None, feed)[0], theirs.run(None, feed)[0])


def test_it_gives_the_named_outputs_as_arrays_of_the_callers_own(model):
    session, x = InferenceSession(model, providers=["CPUExecutionProvider"]), sample(3, 1, 2)
    size, y = session.run(["size", "y"], {"x": x})
    assert size.tolist() == [3, 1, 2]
    assert_close(y, x * np.float32([2, 3]))
    y += 1
    assert session.run(None, {"x": [[[1, 1]]]})[0].tolist() == [[[2, 3]]]
    assert session.run(["y"], {"x": [[[1, 1]]], "w": [5, 6]})[0].tolist() == [[[5, 6]]]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {}, "'x' is missing"),
        (None, {"x": sample(1, 1, 2), "z": 1}, "no input 'z'"),
        (["z"], {"x": sample(1, 1, 2)}, "no output 'z'"),
        (None, {"x": np.ones((1, 1, 2))}, "float64"),
        (None, {"x": sample(1, 1, 3)}, "3"),
    ],
)
def test_a_wrong_call_names_its_fault(model, names, feed, message):
    with pytest.raises(InvalidArgumentError, match=message):
        InferenceSession(model).run(names, feed)


def test_threads_share_a_session_whose_axis_is_an_input():
    text = (
        "g (float[a, b] x, int64[1] axis) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axis) }"
    )
    session, x = InferenceSession(parsed(text)), sample(3, 4)

    def total(turn):
        assert_close(session.run(None, {"x": x, "axis": ints(turn % 2)})[0], x.sum(turn % 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(total, range(40)))


@pytest.mark.parametrize("kind", [SessionOptions, onnxruntime.SessionOptions])
def test_its_thread_count_holds_for_its_own_runs_alone(kind, model, monkeypatch):
    options, seen = kind(), []
    options.intra_op_num_threads = 1
    session, before = InferenceSession(model, options), config.threads_for_a_run()
    run = stagec.graph.ModelGraph.run
    monkeypatch.setattr(
        stagec.graph.ModelGraph,
        "run",
        lambda *x: seen.append(config.threads_for_a_run()) or run(*x),
    )
    session.run(None, {"x": sample(1, 1, 2)})
    assert (seen, config.threads_for_a_run()) == ([1], before)
