"""Calls that repeat take a native shortcut, which must act just as the first call does."""

import gc
import sys
import threading
import weakref
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from stagec import (
    BufferType,
    CaptureError,
    InvalidTypeError,
    InvalidValueError,
    OutOfRangeError,
    ShapeError,
    Tensor,
    TensorType,
    compilation,
)
from stagec import functional as F
from stagec.frontend.storage import TensorStorage
from stagec.runtime.cpu import shortcut
from tests.helpers import sample
from tests.processes import WITHOUT_MLIR, run_python

X, Y = sample(4, 4), sample(4, 4, seed=1)


def warmed_up(run, *arguments):
    """`run`, once the shortcut serves calls like this one."""
    if run._function.is_on_gpu:
        pytest.skip("only the CPU has shortcuts")
    for _ in range(shortcut.calls_before_a_shortcut()):
        run(*arguments)
    assert run._function.shortcut(tuple(run._program.signature.leaves(arguments, {}))) is not None
    return run


@pytest.fixture
def subtract():
    return warmed_up(compilation.compile(F.subtract)(X, Y), X, Y)


def test_a_result_is_a_new_tensor_like_any_other(subtract):
    first, second = subtract(X, Tensor(Y)), subtract(Tensor(Y), X)
    usual = compilation.compile(F.subtract)(X, Y)(X, Y)
    for name in set(TensorStorage.__slots__) - {"_array", "__weakref__"}:
        assert getattr(first, name, "unset") == getattr(usual, name, "unset")
    np.testing.assert_array_equal(first, X - Y)
    np.testing.assert_array_equal(second, Y - X)


def test_arguments_that_kernels_cannot_read_in_place_are_still_read_right(subtract):
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 4)
    written = Tensor(Y)
    written[...] = X
    others = [np.asfortranarray(X), X.astype(">f4"), misaligned, X.view(np.recarray)]
    for x in [*others, Tensor(X) * 1, Tensor(X.T).T, written]:
        np.testing.assert_array_equal(subtract(x, Y), X - Y)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((X,), InvalidTypeError),
        ((X, Y, Y), InvalidTypeError),
        ((X, None), InvalidTypeError),
        ((X, Y.view(np.int32)), InvalidTypeError),
        ((X, np.ma.masked_array(Y)), InvalidTypeError),
        ((X, Y.reshape(2, 8)), ShapeError),
        ((X, Y.reshape(4, 4, 1)), ShapeError),
        ((X, Tensor(Y[:3])), ShapeError),
    ],
)
def test_wrong_arguments_are_refused(subtract, arguments, error):
    with pytest.raises(error):
        subtract(*arguments)


def test_a_tensor_that_has_become_traced_is_refused(subtract):
    def write_and_call(x):
        total = Tensor(X)
        total += x
        return subtract(total, Y)

    with pytest.raises(CaptureError):
        compilation.stage(write_and_call)(X)


def test_a_failed_check_raises_and_leaves_the_function_usable():
    good, bad = np.array([3, 0]), np.array([0, 4])
    take = warmed_up(compilation.compile(lambda x, i: F.take(x, i, axis=0))(X, good), X, good)
    with pytest.raises(OutOfRangeError, match="index 4"):
        take(X, bad)
    np.testing.assert_array_equal(take(X, good), X[good])


def test_it_follows_the_sizes_and_nests_the_results():
    spec = TensorType("float32", ["n", 4])
    run = compilation.compile(lambda x: {"sum": x.sum(), "parts": [x[:0], -x]})(spec)
    for x in (X, X[:0], sample(70_000, 4)):
        results = warmed_up(run, x)(x)
        np.testing.assert_allclose(results["sum"], x.sum(dtype=np.float64), rtol=1e-4)
        np.testing.assert_array_equal(results["parts"][1], -x)
        assert results["parts"][0].shape == (0, 4)


class Pair(NamedTuple):
    buffer: object
    note: object


@pytest.fixture(scope="module")
def accumulate():
    """Adds `x` to the first buffer, and then the element at `i` to the second."""

    def step(x, pairs, i):
        pairs[0].buffer[...] += x
        pairs[1].buffer[...] += pairs[0].buffer[i, 0]
        return -x

    spec, index = BufferType("float32", [4, 4]), np.array(0)
    run = compilation.compile(step)(X, [Pair(spec, None), Pair(spec, 1)], index)
    return warmed_up(run, X, [Pair(X.copy(), None), Pair(X.copy(), 1)], index)


def test_nested_buffers_are_written_once_whatever_holds_them(accumulate):
    block = np.zeros((2, 4, 4), np.float32)
    zeros = partial(np.zeros, (4, 4), np.float32)
    for first, second in [block[::-1], (Tensor(zeros()), zeros()), (zeros().T, zeros())]:
        result = accumulate(X, [Pair(first, None), Pair(second, 1)], np.array(2))
        np.testing.assert_array_equal(result, -X)
        np.testing.assert_array_equal(first, X)
        np.testing.assert_array_equal(second, np.full((4, 4), X[2, 0]))


def test_buffers_that_overlap_or_are_read_only_are_refused(accumulate):
    block, frozen = np.zeros(31, np.float32), X.copy()
    frozen.flags.writeable = False
    low, high = block[:16].reshape(4, 4), block[15:].reshape(4, 4)
    for x, first, second in [
        (X, low, high),
        (X, high, low),
        (low, X.copy(), low),
        (X, low, frozen),
    ]:
        with pytest.raises(InvalidValueError, match="is a buffer, but"):
            accumulate(x, [Pair(first, None), Pair(second, 1)], np.array(0))
    assert not block.any()


def test_another_nesting_or_static_value_is_refused(accumulate):
    first, second, index = X.copy(), X.copy(), np.array(0)
    for arguments in [
        (X, first, second, index),
        (X, (Pair(first, None), Pair(second, 1)), index),
        (X, [Pair(first, None), (second, 1)], index),
        (X, [Pair(first, None)], index),
        (X, [Pair(first, None), Pair(second, True)], index),
    ]:
        with pytest.raises((InvalidTypeError, InvalidValueError), match="staged"):
            accumulate(*arguments)


def test_results_may_have_sizes_that_depend_on_data():
    def select(x, i):
        kept = x[x > 0]
        return kept, -x, F.nonzero(x[:, 0] > 9)[0], kept[i]

    run = warmed_up(compilation.compile(select)(X, np.array(0)), X, np.array(0))
    with pytest.raises(OutOfRangeError):
        run(X, np.array(16))
    for x in (X, Y, np.abs(X)):
        results = run(x, np.array(1))
        for result, wanted in zip(results, (x[x > 0], -x, [], x[x > 0][1]), strict=True):
            assert isinstance(result, Tensor)
            np.testing.assert_array_equal(result, wanted)


def test_calls_leave_no_reference_behind(subtract):
    tensor, wrong = Tensor(Y), X[:2]
    watched = [X, tensor, tensor._array, Tensor, X.dtype]
    gc.collect()
    before = [sys.getrefcount(each) for each in watched]
    for _ in range(20):
        assert subtract._function.shortcut((tensor, wrong)) is None
        result = subtract(X, tensor)
    references = weakref.ref(result), weakref.ref(result._array)
    del result
    assert [sys.getrefcount(each) for each in watched] == before
    assert [reference() for reference in references] == [None, None]


def test_a_dropped_function_frees_its_weights_without_the_collector():
    run = warmed_up(compilation.compile(lambda x: x @ Y)(X), X)
    block = weakref.ref(run._function.packed.block)
    del run
    assert block() is None


def test_threads_share_a_function_that_has_working_memory():
    x = sample(16, 16)
    run = warmed_up(compilation.compile(lambda x: (x @ x) @ x)(x), x)
    inputs = [sample(16, 16, seed=seed) for seed in range(4)]
    expected, differences = [np.asarray(run(each)) for each in inputs], []

    def call_often(x, wanted):
        results = [run(x) for _ in range(500)]
        differences.append(sum(not np.array_equal(result, wanted) for result in results))

    threads = [
        threading.Thread(target=call_often, args=x) for x in zip(inputs, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert differences == [0] * 4


def test_an_artifact_takes_it_without_mlir_across_a_fork_and_an_exit(subtract, tmp_path):
    subtract.export(tmp_path / "subtract.stagec")
    script = """
        import os, threading, warnings
        import numpy as np, stagec

        run, x = stagec.load(sys.argv[1]), np.ones((4, 4), np.float32)
        for _ in range(1000):
            run(x, x)

        def call_for_ever():
            while True:
                run(x, x)

        threading.Thread(target=call_for_ever, daemon=True).start()
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            print(run(x, -x).to_numpy().sum(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(WITHOUT_MLIR, script, arguments=[tmp_path / "subtract.stagec"]) == "32.0"
