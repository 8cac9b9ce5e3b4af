"""A C library gives the bits that its callable gives, and refuses what that would."""

import platform
import re
import threading

import numpy as np
import pytest

import stagec
from stagec import BufferType, Dim, DType, Quantization, TensorType, compilation, nn
from stagec import functional as F
from tests.c_library.harness import CTensor, Failed, Library, assert_same_bits
from tests.compatibility.model import STORED
from tests.deploying import model
from tests.helpers import sample


def step(state, x, cache, position):
    cache[position : position + x.shape[0]] = x
    return F.flip(state, axis=0) * 2 + 1, F.max(x, axis=0), F.reshape(state, (2, -1))


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    state, x = TensorType("float32", ["m"]), TensorType("float32", [Dim("n", max=6), 4])
    specs = state, x, BufferType("float32", [8, 4]), TensorType("int64", [])
    return Library(compilation.compile(step)(*specs), tmp_path_factory.mktemp("step"))


def good_inputs():
    return [sample(6), sample(2, 4), np.zeros((8, 4), np.float32), np.array(1)]


@pytest.mark.parametrize("threads", [0, 1, 64])
def test_one_session_serves_every_size(run, library, threads):
    with library.open(threads=threads) as session:
        for count in (300, 1, 5000, 7, 7):
            tokens = np.arange(count) % 20
            assert_same_bits(session(tokens), model.call(run, tokens))


def test_a_buffer_is_updated_in_place(stepper):
    inputs = good_inputs()
    with stepper.open() as session:
        session(*inputs)
    np.testing.assert_array_equal(inputs[2], np.pad(inputs[1], ((1, 5), (0, 0))))


def test_outputs_may_be_the_next_inputs_even_after_a_failure(stepper):
    state, x, cache, position = good_inputs()
    with stepper.open() as session:
        output = session.run(state, x, cache, position)[0]
        for _ in range(3):
            with pytest.raises(Failed, match="out of range"):
                session.run(output, x, cache, np.array(7))
            output, state = session.run(output, x, cache, position)[0], state[::-1] * 2 + 1
        np.testing.assert_array_equal(output.copy(), state[::-1] * 2 + 1)


def test_an_empty_input_needs_no_data(stepper):
    with stepper.open() as session:
        outputs = session(CTensor.of(sample(0), data=None), *good_inputs()[1:])
    assert [output.shape for output in outputs] == [(0,), (4,), (2, 0)]


MUST_BE = "input 1 (x) must be float32[n, 4], but its"
BAD_INPUTS = [
    (1, {"dtype": 4}, f"{MUST_BE} dtype is int64"),
    (1, {"dtype": 13}, f"{MUST_BE} dtype is 13, which is none"),
    (1, {"dtype": -1}, f"{MUST_BE} dtype is -1, which is none"),
    (1, {"rank": 1}, f"{MUST_BE} rank is 1"),
    (1, {"rank": 2**31 - 1}, f"{MUST_BE} rank is 2147483647"),
    (1, {"rank": -1, "shape": None}, f"{MUST_BE} rank is -1"),
    (1, {"shape": (2, 5)}, f"{MUST_BE} shape is [2, 5]"),
    (1, {"shape": (7, 4)}, f"{MUST_BE} shape is [7, 4]; n is from 0 to 6"),
    (1, {"shape": (-2, 4)}, f"{MUST_BE} shape is [-2, 4]"),
    (1, {"shape": None}, "input 1 (x) has the rank 2, but its shape is NULL"),
    (1, {"data": None}, "input 1 (x) has elements, but its data is NULL"),
    (1, {"data": 4098}, "input 1 (x) is misaligned: its data lies at 0x1002"),
    (1, {"shape": (0, 4)}, "n >= 1 is needed, but n = 0"),
    (0, {"shape": (5,)}, "m = 5"),
    (0, {"shape": (2**62,)}, "too large"),
    (0, {"shape": (2**52,), "data": 2**56}, "there is no memory"),
]


@pytest.mark.parametrize(("position", "changes", "message"), BAD_INPUTS)
def test_a_bad_input_is_named_and_the_session_goes_on(stepper, position, changes, message):
    inputs = good_inputs()
    inputs[position] = CTensor.of(inputs[position], **changes)
    with stepper.open() as session:
        expected = session(*good_inputs())
        for _ in range(2):
            with pytest.raises(Failed, match=re.escape(message)):
                session(*inputs)
        assert_same_bits(session(*good_inputs()), expected)


def test_a_buffer_may_not_overlap_another_input(stepper):
    state, _, cache, position = good_inputs()
    message = r"input 2 \(cache\) is a buffer, but it overlaps input 1 \(x\)"
    with stepper.open() as session, pytest.raises(Failed, match=message):
        session(state, cache[6:], cache, position)


def test_a_bad_index_gets_the_message_that_python_gives(run, library, stepper):
    tokens = np.array([3, 20])
    with pytest.raises(IndexError) as in_python:
        model.call(run, tokens)
    with library.open() as session, pytest.raises(Failed) as in_c:
        session(tokens)
    line = in_python.value.location.line
    assert re.fullmatch(rf"{in_python.value.message}\n  at \S*model.py:{line}", str(in_c.value))
    with stepper.open() as session, pytest.raises(Failed, match="2 elements from index 7 are out"):
        session(*good_inputs()[:3], np.array(7))


def test_null_pointers_and_bad_counts_are_named(library):
    c, tensors = library.c, (CTensor * 2)(CTensor.of(model.TOKENS))
    assert (c.model_open(None, 0), library.error()) == (
        None,
        "the path of the weights file is NULL",
    )
    with pytest.raises(Failed, match="the number of threads is -1"):
        library.open(threads=-1)
    with library.open() as session:
        for position, name in enumerate(["session", "inputs", "outputs"]):
            arguments = [session.handle, tensors, tensors]
            arguments[position] = None
            assert c.model_run(*arguments) != 0
            assert re.match(f"the {name} (is|are) NULL", library.error())
    c.model_close(None)


def test_each_thread_has_its_own_error(library):
    with pytest.raises(Failed):
        library.open(threads=-1)
    found = []
    thread = threading.Thread(target=lambda: found.append(library.error()))
    thread.start()
    thread.join()
    assert found == [""]
    assert "threads" in library.error()


def test_sizes_may_depend_on_the_data(tmp_path):
    def shrink(x, count):
        return x[x > F.mean(x)], F.sum(x), F.zeros([count])

    run = compilation.compile(shrink)(TensorType("float32", ["n"]), TensorType("int64", []))
    x, count = sample(1000), np.array(3)
    with Library(run, tmp_path).open() as session:
        held = CTensor.of(x)
        with pytest.raises(Failed, match=r"a size is negative \(-3 is less than 0\)"):
            session.run(held, np.array(-3))
        for _ in range(12):
            with pytest.raises(Failed, match=r"no memory for float32.*, with #\d = 2\d+\n  at"):
                session.run(held, np.array(2**58))
            outputs, expected = session.run(held, count), run(x, count)
            assert_same_bits([output.copy() for output in outputs], expected)
            held, x = outputs[0], expected[0]
        assert x.shape == (0,)


@pytest.mark.sweep
def test_a_program_may_have_no_inputs_or_no_outputs(tmp_path):
    def clear(buffer):
        buffer[0] = 0

    with Library(compilation.compile(lambda: F.arange(3))(), tmp_path / "a").open() as session:
        assert session()[0].tolist() == [0, 1, 2]
    run, buffer = compilation.compile(clear)(BufferType("int64", [2])), np.array([5, 6])
    with Library(run, tmp_path / "b").open() as session:
        assert (session(buffer), buffer.tolist()) == ([], [0, 6])


@pytest.mark.sweep
def test_every_dtype_passes_through(tmp_path):
    arrays = [np.arange(5).astype(dtype.dtype) for dtype in DType]
    run = compilation.compile(lambda xs: [F.flip(x) for x in xs])(arrays)
    with Library(run, tmp_path).open() as session:
        assert_same_bits(session(*arrays), [x[::-1] for x in arrays])


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["bfloat16", "int4", Quantization("int8", activations=True)])
def test_quantized_weights(format, tmp_path):
    weights, x = {"weight": sample(96, 128), "bias": sample(96)}, sample(9, 128)
    run = compilation.compile(nn.Linear(128, 96), weights, quantize=format)(x)
    with Library(run, tmp_path).open() as session:
        assert_same_bits(session(x), run(x))
    assert (tmp_path / "model.weights").stat().st_size < weights["weight"].nbytes * 0.6


@pytest.mark.sweep
def test_a_loaded_artifact_and_a_jitted_function_export_too(run, tmp_path):
    run.export(tmp_path / "model.stagec")
    with Library(stagec.load(tmp_path / "model.stagec"), tmp_path / "a").open() as session:
        assert_same_bits(session(model.TOKENS), model.call(run))
    double = stagec.jit(lambda x, factor: x * factor, dims={"x": {0: "n"}})
    double(sample(3), 2.0)
    with Library(double, tmp_path / "b").open() as session:
        assert_same_bits(session(sample(5), np.array(3.0)), double(sample(5), 3.0))


@pytest.mark.sweep
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
def test_an_artifact_of_an_older_format_is_compiled_again(tmp_path):
    with Library(stagec.load(STORED / "halving.3.stagec"), tmp_path).open() as session:
        assert session(np.arange(100, dtype=np.float32))[0].tolist() == list(range(0, 76, 2))
