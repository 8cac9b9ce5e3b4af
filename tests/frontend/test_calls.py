"""Calling compiled functions: structures, static values, shapes, layouts, buffers and weights."""

import enum
import gc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import stagec
from stagec import (
    Dim,
    InvalidTypeError,
    InvalidValueError,
    ShapeError,
    StagecError,
    Tensor,
    WeightError,
)
from stagec import functional as F
from stagec.compilation import compile, parse, stage
from stagec.runtime.calling.signature import Signature
from tests.frontend.helpers import assert_equal, buffer, floats, spec


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Batch:
    data: object
    scale: float


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def nested(batch, pair, *, mode):
    total = batch.data["a"] * batch.scale + batch.data["b"][0] - pair.left
    return {"batch": Batch(total, 0.5), 7: Pair([pair.left], (total.shape[0], "text", None))}


def nested_arguments(x, scale=2.0):
    return Batch({"a": x, "b": [x]}, scale), Pair(x, None)


@pytest.fixture(scope="module", params=["staged", "parsed"])
def run_nested(request):
    staged = stage(nested)(*nested_arguments(spec("n")), mode=Mode.FAST)
    return (staged if request.param == "staged" else parse(str(staged))).compile()


def test_arguments_and_results_nest(run_nested):
    batch = Batch(OrderedDict(b=[floats(10, 20)], a=Tensor([1.0, 2.0])), 2.0)
    result = run_nested(batch, mode=Mode.FAST, pair=Pair(jnp.ones(2), None))
    assert_equal(result["batch"].data, [11, 23])
    assert_equal(result[7].left[0], [1, 1])
    assert (result["batch"].scale, result[7].right) == (0.5, (2, "text", None))
    assert type(result[7].right[0]) is int


X = floats(1, 2)
BATCH, PAIR = nested_arguments(X)


@pytest.mark.parametrize(
    ("batch", "pair", "error", "message"),
    [
        (X, PAIR, TypeError, "batch was staged as a Batch, but the call passes a ndarray"),
        (BATCH, (X, None), TypeError, "pair was staged as a Pair, .* a tuple"),
        (Batch({"a": X}, 2.0), PAIR, TypeError, r"batch.data .* \['a', 'b'\], .* \['a'\]"),
        (Batch({"a": X, "b": []}, 2.0), PAIR, TypeError, r"batch.data\['b'\] .* 1 entries, .* 0"),
        (replace(BATCH, scale=2), PAIR, ValueError, "batch.scale is static.* 2.0, .* passes 2;"),
        (BATCH, Pair(X, X), ValueError, "pair.right is static.* None, .* an array"),
        (BATCH, Pair([1.0, 2.0], None), TypeError, "pair.left must be a tensor.* not list"),
        (BATCH, Pair(np.ones(2), None), TypeError, r"pair.left .* float32\[n\], .* float64\[2\]"),
        (BATCH, Pair(X[None], None), ValueError, "pair.left .* rank is 2, not 1"),
        (BATCH, Pair(X[:1], None), ValueError, r"pair.left .* 1, not 2; .*\['a'\] makes n 2"),
    ],
)
def test_a_wrong_argument_is_named(run_nested, batch, pair, error, message):
    with pytest.raises(error, match=message) as caught:
        run_nested(batch, pair, mode=Mode.FAST)
    assert caught.value.location.file == __file__


def test_each_call_repeats_the_static_arguments(run_nested):
    with pytest.raises(InvalidValueError, match=r"Mode\.EXACT"):
        run_nested(BATCH, PAIR, mode=Mode.EXACT)
    for args, kwargs in [((), {}), ((Mode.FAST,), {}), ((), {"mode": Mode.FAST, "pair": PAIR})]:
        with pytest.raises(InvalidTypeError, match=r"staged with 3 arguments \(batch, pair, \*"):
            run_nested(BATCH, PAIR, *args, **kwargs)


def test_a_static_object_must_be_the_same_and_unchanged():
    options = SimpleNamespace(scale=2.0, axes=[0])
    run = compile(lambda x, f, options: f(x) * options.scale)(spec(2), F.negative, options)
    assert_equal(run(X, F.negative, SimpleNamespace(scale=2.0, axes=[0])), [-2, -4])
    with pytest.raises(InvalidValueError, match="f is static"):
        run(X, F.positive, options)
    options.axes.append(1)
    with pytest.raises(InvalidValueError, match="changed since staging"):
        run(X, F.negative, options)


def test_subclasses_of_dict_nest_and_other_objects_do_not():
    class Inputs(dict):
        pass

    result = compile(lambda inputs: inputs)(Inputs(x=spec(2)))(Inputs(x=X))
    assert type(result) is Inputs
    assert_equal(result["x"], X)
    with pytest.raises(InvalidTypeError, match="inside a SimpleNamespace"):
        stage(lambda x: SimpleNamespace(x=x))(spec(2))


def test_a_tensor_may_have_more_than_2_to_the_31_elements():
    array = np.zeros(2**31 + 5, np.int8)  # Its pages are never touched.
    array[-1] = 7
    assert_equal(compile(lambda x: x[-2:])(spec("n", dtype="int8"))(array), [0, 7])


def test_sizes_are_solved_and_checked():
    n, k = Dim("n", min=1, max=4), Dim("k")
    run = compile(lambda a, b, c: (n, k))(spec(2 * n + 1), spec(n * k), spec(k // 2))

    def call(*sizes):
        return run(*(np.zeros(size, np.float32) for size in sizes))

    assert (call(7, 15, 2), call(3, 0, 0)) == ((3, 5), (1, 0))
    for sizes, message in [
        ((6, 15, 2), "no single value of n"),
        ((1, 0, 0), "n is 0, below its minimum of 1"),
        ((11, 5, 0), "n is 5, above its maximum of 4"),
        ((7, 16, 2), "no single value of k"),
        ((7, 15, 3), "argument c .* size 3, not 2"),
    ]:
        with pytest.raises(ShapeError, match=message):
            call(*sizes)


def test_an_undecided_equality_is_checked_at_the_call():
    run = compile(F.add)(spec("a"), spec("b"))
    assert_equal(run(X, X), [2, 4])
    with pytest.raises(ShapeError, match="a = 2, b = 1"):
        run(X, X[:1])


@pytest.fixture(scope="module")
def increment():
    return compile(lambda x: (x + 1, x))(spec("rows", "columns"))


def test_any_layout_and_size_is_accepted(increment):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    unaligned = np.frombuffer(b"\0" + a.tobytes(), np.float32, offset=1).reshape(3, 4)
    stretched = np.broadcast_to(a[0], (3, 4))
    for array in (a.T, a[:, ::-1], a.astype(">f4"), unaligned, stretched, a[:0], a[:1, :1]):
        assert_equal(increment(array)[0], array + 1)


def test_results_keep_their_values(increment):
    array = np.ones((1, 1), np.float32)
    first, returned_input = increment(array)
    array[...] = 5
    second, _ = increment(array)
    assert (first.item(), returned_input.item(), second.item()) == (2, 1, 6)


def test_threads_call_at_once(increment):
    arrays = [np.full((size, 50), size, np.float32) for size in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for array, (result, _) in zip(arrays, pool.map(increment, arrays), strict=True):
            assert_equal(result, array + 1)


@pytest.fixture(scope="module")
def accumulate():
    def update(total, x, index):
        total += x
        total[0] = F.take(x, index)[0]

    run = compile(update)(buffer(2), spec(2), spec(1, dtype="int64"))
    return lambda total, x, index=0: run(total, x, np.array([index]))


def test_the_callers_buffer_changes(accumulate):
    tensor, array = Tensor([10.0, 20.0]), floats(10, 0, 20, 5)
    snapshot = stage(lambda: tensor)()
    assert accumulate(tensor, X) is None
    accumulate(array[::2], array[1::2])
    assert (tensor.tolist(), array.tolist()) == ([1, 22], [0, 0, 25, 5])
    assert_equal(snapshot.compile()(), [10, 20])


def test_a_failed_call_makes_no_later_write(accumulate):
    array = floats(10, 0, 20, 0)
    with pytest.raises(IndexError):
        accumulate(array[::2], X, index=2)
    assert array.tolist() in ([11, 0, 22, 0], [10, 0, 20, 0])


def test_unusable_buffers_are_refused(accumulate):
    array, tensor = floats(1, 2, 3), Tensor([1.0, 2.0])
    for total, x, message in [
        (np.frombuffer(bytes(8), np.float32), X, "read-only"),
        (jnp.ones(2), X, "read-only"),
        (array[1:], array[:2], "total is a buffer, but it overlaps argument x"),
        (tensor, tensor, "overlaps"),
        (np.lib.stride_tricks.as_strided(array, (2,), (0,)), X, "its elements overlap"),
    ]:
        with pytest.raises(InvalidValueError, match=message):
            accumulate(total, x)


def weighted(x):
    return x * F.constant_external("w", spec(2))


def test_weights_are_bound_and_rebound():
    unbound = compile(weighted)(spec(2))
    with pytest.raises(WeightError, match=r"'w'.*bind"):
        unbound(X)
    source = floats(2, 3)
    first, second = unbound.bind({"w": source, "extra": X}), unbound.bind({"w": Tensor(X)})
    source[...] = 0
    assert_equal(first(X), [2, 6])
    assert_equal(second(X), [1, 4])
    assert first.stats is second.stats
    assert first.stats.kernels == 1
    assert "ret" in first.assembly()


@pytest.mark.parametrize("weights", [{}, {"w": np.int32([1, 2])}, {"w": floats(1)}])
def test_weights_are_checked_before_compiling(weights, monkeypatch):
    monkeypatch.setattr("stagec.compiler.driver.compile_module", None)
    with pytest.raises(WeightError, match="w"):
        compile(weighted, weights)(spec(2))


def test_a_weight_needs_a_capture_and_one_type():
    with pytest.raises(stagec.CaptureError, match="outside a capture"):
        weighted(X)
    with pytest.raises(WeightError, match="declared as"):
        stage(lambda x: weighted(x) + F.constant_external("w", spec(1)))(spec(2))


def test_an_edited_module_compiles_as_edited():
    large = np.arange(600, dtype=np.float32).reshape(300, 2)
    text = str(stage(lambda x: large + x)(spec(2)))
    gc.collect()
    assert_equal(parse(text.replace("stage.add", "stage.subtract")).compile()(X), large - X)


def test_a_module_without_a_signature_takes_flat_arguments():
    program = stage(lambda pair: {"sum": pair.left + pair.right})(Pair(spec(2), spec(2)))._program
    bare = replace(program, signature=None)
    text = str(stagec.compilation.StagedGraph(bare, Signature.read(bare)))
    assert_equal(parse(text).compile()(X, X), [2, 4])


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"arguments":{},"positional":0,"result":"tensor","numbers":[]}',
        '{"arguments":{"x":"tensor"},"positional":1,"result":"tensor","numbers":[0]}',
        '{"arguments":{"x":"tensor"},"positional":1,"result":["pickle",""],"numbers":[]}',
        '{"arguments":{"x":{"dataclass":["tensor"],"name":"A","fields":["a=1"]}},'
        '"positional":1,"result":"tensor","numbers":[]}',
    ],
)
def test_a_signature_that_does_not_fit_is_refused(text):
    with pytest.raises(stagec.ParseError, match="signature"):
        Signature.read(replace(stage(F.relu)(spec(2))._program, signature=text))


def test_a_call_that_only_resembles_the_last_one_is_checked_in_full():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    run = compile(lambda x: x + 1)(spec("n", 3))
    for like_it in (x, x, x[:, ::-1], x.astype(">f4"), x[:1], Tensor(x), x):
        np.testing.assert_array_equal(run(like_it), np.asarray(like_it) + 1)
    for wrong in ((x.view(np.int32),), (x.reshape(3, 2),), (x, x), ()):
        with pytest.raises(StagecError):
            run(*wrong)
