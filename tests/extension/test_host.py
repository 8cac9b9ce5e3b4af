"""Host references: their calls, their errors and their cache."""

import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from stagec import BufferType, StagecError, Tensor, TensorType, compilation, jit
from stagec import functional as F
from stagec.extension import ExtensionCacheLimits, ExtensionCacheStats, ExtensionError, apply
from tests.extension.ops import CALLS, Best, Positive, Ramp, Times, Unary, times
from tests.helpers import assert_close, sample
from tests.processes import WITHOUT_MLIR, run_python

VECTOR = TensorType("float32", ["n"])


def test_a_call_between_kernels_serves_any_size():
    run = compilation.compile(lambda x: times(x[::-1] + 1, 3.0) - x)(VECTOR)
    for size in (5, 0, 1, 1000, 5):
        x = sample(size)
        assert_close(run(x), (x[::-1] + 1) * 3 - x)
    assert run.stats.kernels == 2
    assert [event.name for event in run.profile(x).events][1] == Times.family_id


def test_scalars_constants_weights_and_repeated_inputs_are_operands():
    def model(x, scalar):
        w = F.constant_external("w", TensorType("float32", [3, 4]))
        best = apply(Best(), [x, x], using="host_reference")
        return times(scalar), times(w), times(np.float32(4)), *best

    x, w = sample(3, 4), sample(3, 4, seed=1)
    results = compilation.compile(model, {"w": w})(x, x[0, 0, ...])(x, x[0, 0])
    expected = 2 * x[0, 0], 2 * w, np.float32(8), 2 * x.max(1), x.argmax(1)
    for pair in zip(results, expected, strict=True):
        assert_close(*pair)


def test_bfloat16_that_numpy_has_widened_is_rounded():
    x = sample(4, dtype="bfloat16")
    assert_close(times(x, 1.1), x.astype(np.float32) * 1.1, "bfloat16")


def test_calls_run_in_bodies_branches_and_loops():
    body = compilation.as_subgraph(lambda x: times(x) + 1)

    def model(x, flag):
        x = F.cond(flag, lambda x: times(x, 10.0), lambda x: x, body(body(x)))
        return F.while_loop(lambda x: F.sum(x) < 100, times, x)

    staged = compilation.stage(model)(VECTOR, TensorType("bool", []))
    assert str(staged).count("func.func") == 2
    run, x = staged.compile(), np.ones(1, np.float32)
    assert [run(x, flag).item() for flag in (True, False)] == [140, 112]


def test_an_exception_names_the_family_and_ends_the_run():
    def model(state, x):
        state[...] = state + 1
        (y,) = apply(Positive(), [x])
        state[...] = times(y)

    run = compilation.compile(model)(BufferType("float32", [2]), TensorType("float32", [2]))
    state = np.zeros(2, np.float32)
    CALLS.clear()
    with pytest.raises(ZeroDivisionError, match=r"tests\.positive\.v1.*a negative input") as raised:
        run(state, -np.ones(2, np.float32))
    error = raised.value
    assert isinstance(error, ExtensionError) and type(error.__cause__) is ZeroDivisionError
    assert error.location == (__file__, model.__code__.co_firstlineno + 2)
    assert isinstance(pickle.loads(pickle.dumps(error)), ZeroDivisionError)
    assert (state.tolist(), CALLS) == ([1, 1], [])
    run(state, np.ones(2, np.float32))
    assert state.tolist() == [2, 2]


def test_an_exception_ends_a_loop():
    def count_down(x):
        return F.while_loop(lambda x: x[0] < 9, lambda x: apply(Positive(), [x - 1])[0], x)

    x = np.full(1, 3, np.float32)
    with pytest.raises(ZeroDivisionError):
        compilation.compile(count_down)(x)(x)


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.first = first


class Frozen(Exception):
    message = property(lambda self: "fixed")


def fail(error):
    raise error


RETURNS = {
    "dtype": (lambda x: [x.astype(np.float64)], TypeError, "float64[3], but float32[3]"),
    "shape": (lambda x: [x[:2]], ValueError, "float32[2], but float32[3]"),
    "count": (lambda x: [x, x], ValueError, "2 outputs, but declares 1"),
    "bare": (lambda x: x, TypeError, "a list of arrays"),
    "none": (lambda x: [None], TypeError, "not an array"),
    "picky": (lambda x: fail(Picky(1, 2)), Picky, "1 and 2"),
    "key": (lambda x: {}["missing"], KeyError, "missing"),
    "stop": (lambda x: next(iter([])), ExtensionError, "StopIteration"),
    "frozen": (lambda x: fail(Frozen(7)), ExtensionError, "Frozen: 7"),
    "os": (lambda x: fail(FileNotFoundError(2, "gone")), FileNotFoundError, "gone"),
}


@dataclass(frozen=True)
class Faulty(Unary):
    fault: str
    family_id = "tests.faulty.v1"

    def host_reference(self, x):
        return fail(KeyboardInterrupt()) if self.fault == "interrupt" else RETURNS[self.fault][0](x)


@pytest.mark.parametrize("fault", RETURNS)
def test_results_are_checked(fault):
    _, kind, text = RETURNS[fault]
    with pytest.raises(kind, match=r"tests\.faulty\.v1.*" + re.escape(text)) as raised:
        apply(Faulty(fault), [Tensor.ones([3])])[0].to_numpy()
    assert isinstance(raised.value, StagecError)


def test_an_interrupt_passes_as_it_is():
    with pytest.raises(KeyboardInterrupt):
        apply(Faulty("interrupt"), [Tensor.ones([3])])[0].to_numpy()


def test_an_op_may_keep_and_change_its_inputs_and_call_stagec():
    kept = []

    class Greedy(Unary):
        family_id = "tests.greedy.v1"

        def host_reference(self, x):
            kept.append(x)
            x += 1
            return [times(Tensor(x)).to_numpy().T]

    x = sample(2, 2)
    run = compilation.compile(lambda x: apply(Greedy(), [x])[0] + x)(x)
    assert_close(run(x), 2 * (x.T + 1) + x)
    run(-x)
    assert_close(kept[0], x + 1)
    (pending,) = apply(Greedy(), [x])
    assert_close(compilation.compile(lambda x: x + pending)(x)(x), 2 * (x.T + 1) + x)


def test_threads_get_their_own_results_and_errors():
    run = compilation.compile(lambda x: apply(Positive(), [x * 2])[0] + 1)(VECTOR)

    def call(number):
        try:
            return run(np.full(abs(number) + 1, number, np.float32)).tolist()
        except ZeroDivisionError:
            return None

    numbers = [n * (-1) ** n for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, numbers))
    assert results == [None if n < 0 else [2 * n + 1] * (n + 1) for n in numbers]


def test_the_cache_is_bounded_and_each_callable_has_its_own():
    run, other = (compilation.compile(lambda x: apply(Ramp(), [x])[0])(VECTOR) for _ in range(2))
    cache = run.extension_cache
    for size in (2, 3, 2):
        assert run(np.zeros(size, np.float32)).tolist() == list(range(size))
    assert cache.stats() == ExtensionCacheStats(entries=2, bytes=20, hits=1, misses=2)
    assert other.extension_cache.stats() == cache.stats("another.v1") == ExtensionCacheStats()
    cache.limits = ExtensionCacheLimits(max_entries=1, max_bytes=100)
    assert cache.stats() == ExtensionCacheStats(1, 8, 1, 2, evictions=1)
    run(np.zeros(26, np.float32))
    cache.clear("another.v1")
    assert cache.stats(Ramp.family_id) == ExtensionCacheStats(1, 8, 1, 3, evictions=1)
    cache.clear()
    assert cache.stats() == ExtensionCacheStats()
    with pytest.raises(ValueError, match="limits"):
        ExtensionCacheLimits(max_bytes=-1)
    assert Ramp().host_reference(np.zeros(2))[0].tolist() == [0, 1]


def test_the_programs_of_a_jit_function_share_one_cache():
    function = jit(lambda x: apply(Ramp(), [x.reshape(-1)])[0])
    for shape in ([6], [2, 3], [4]):
        assert function(np.zeros(shape, np.float32))[3].item() == 3
    assert function.extension_cache.stats() == ExtensionCacheStats(2, 40, hits=1, misses=2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_back():
    run = compilation.compile(lambda x: apply(Ramp(), [x])[0])(VECTOR)
    run(sample(3))
    if (child := os.fork()) == 0:
        try:
            os._exit(int(run(np.ones(3, np.float32)).to_numpy().sum()))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 6


def test_a_pickle_imports_the_family_and_needs_no_mlir(tmp_path):
    (tmp_path / "run").write_bytes(pickle.dumps(compilation.compile(lambda x: times(x))(VECTOR)))
    code = """
        import pickle, numpy
        print(pickle.load(open(sys.argv[1], "rb"))(numpy.ones(2, "float32")).tolist())
    """
    assert run_python(WITHOUT_MLIR, code, arguments=[tmp_path / "run"]) == "[2.0, 2.0]"
