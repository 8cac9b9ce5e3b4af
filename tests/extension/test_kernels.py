"""Expansions, elemental rules and whole kernels on the CPU."""

import numpy as np
import pytest

from stagec import Dim, ShapeError, StagecError, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.extension import MismatchError, apply, apply_expanded, check
from tests.extension.ops import Best, Compare, Fft, Fir, Snake, Unary, fft, fir, snake
from tests.helpers import assert_close, sample


def spec(*shape, dtype="float32"):
    return TensorType(dtype, shape)


@pytest.mark.parametrize("way", ["elemental", "expand"])
def test_an_activation_adds_no_kernel_after_a_matmul(way):
    def layer(x):
        w = F.constant_external("w", spec(16, 24))
        return apply(Snake(0.5), [x @ w + 1], using=way)[0] * 2

    x, w = sample(5, 16), sample(16, 24)
    run = compilation.compile(layer, {"w": w})(spec("batch", 16))
    assert run.stats.kernels == 1
    y = x.astype(np.float64) @ w + 1
    assert_close(run(x), 2 * (y + 2 * np.sin(y / 2) ** 2), "float32")


def test_an_elemental_rule_broadcasts_and_fuses_into_a_reduction():
    def model(a, b):
        difference, is_less = apply(Compare(), [a.T, b])
        return F.sum(F.where(is_less, difference, 0), axis=1)

    a, b = sample(19, 3), sample(19)
    run = compilation.compile(model)(a, b)
    assert run.stats.kernels == 1
    assert_close(run(a, b), np.minimum(a.T - b, 0).sum(1))
    with pytest.raises(ShapeError, match=r"compare\.v1.*broadcast to"):
        compilation.compile(lambda a, b: apply(Compare(), [b, a.T]))(a, b)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_the_operators_of_a_rule_are_those_of_tensors(dtype):
    def formulas(f, x, y):
        chosen = f.where(x == y, 5, x), f.where(x != 7, x, y)
        return [*chosen, x // y, x % y, 9 // y, abs(-x) ** 2, np.int8(2) * x]

    class Operators(Compare):
        family_id = "tests.operators.v1"
        output_count = 8

        def infer_output_meta(self, dtypes, shapes):
            return [(dtypes[0], shapes[0])] * 7 + [("float32", shapes[0])]

        def elemental(self, b, x, y):
            return [*formulas(b, x, y), b.where(x > 0, 0.5, 0)]

        def expand(self, x, y):
            return [*formulas(F, x, y), F.where(x > 0, 0.5, 0)]

    x, y = np.array([[7, -7, 3, 4, 0], [0, 3, 3, -3, 1]], dtype)
    assert check(Operators(), x, y) == ["expand", "elemental"]


def test_the_examples_agree_with_their_references():
    assert check(Snake(3.0), spec("n", 3, dtype="float16")) == ["expand", "elemental"]
    assert check(Fft(), spec("n"), spec("m")) == ["host_reference", "batch"]
    for dtype in ("float32", "bfloat16"):
        signals, taps = spec("rows", Dim("n", min=4), dtype=dtype), spec(4, dtype=dtype)
        assert check(Fir(), signals, taps) == ["host_reference", "cpu_kernel"]
    assert len(check(Best(), spec("a", "b"), spec("c", "b"))) == 3


def test_the_fft_is_numpys_and_plans_each_size_once():
    run = compilation.compile(lambda x: [*fft(x), fft(*fft(x), inverse=True)[0]])(spec(2, "n"))
    for size in (12, 7, 1, 12):
        x = sample(2, size)
        expected = np.fft.fft(x.astype(np.float64))
        for pair in zip(run(x), (expected.real, expected.imag, x), strict=True):
            assert_close(*pair, "float32")
    stats = run.extension_cache.stats(Fft.family_id)
    assert (stats.misses, stats.hits) == (6, 2)


def test_a_whole_kernel_runs_on_the_pool_and_checks_its_sizes():
    run = compilation.compile(lambda x, t: snake(fir(x + 1, t)))(spec("rows", "n"), spec("k"))
    assert run._program.executable.linkage.is_parallel
    x, taps = sample(3, 9001), sample(5)
    y = Fir().host_reference(x + 1, taps)[0]
    assert_close(run(x, taps), y + np.sin(y) ** 2)
    assert run(x[:0], taps).shape == (0, 8997)
    with pytest.raises(ShapeError, match="negative"):
        run(x[:, :2], taps)


@pytest.mark.parametrize("way", ["cpu_kernel", "expand", "host_reference", None])
def test_required_dims_are_checked_at_the_call(way):
    def model(a, b):
        return apply(Best(), [a, b], using=way) if way else apply_expanded(Best(), [a, b])

    run = compilation.compile(model)(spec("a", 4), spec("b", 4))
    assert run(sample(2, 4), sample(2, 4))[1].tolist() == sample(2, 4).argmax(1).tolist()
    with pytest.raises(ShapeError, match=r"terms differ in 'tests\.best\.v1'.*a = 2, b = 3"):
        run(sample(2, 4), sample(3, 4))
    with pytest.raises(ShapeError, match=r"terms differ.*4 and 5"):
        compilation.stage(model)(spec(2, 4), spec(2, 5))


def test_an_expansion_may_hold_arrays_dims_branches_and_other_ops():
    table = sample(5000)

    class Rich(Unary):
        family_id = "tests.rich.v1"

        def expand(self, x):
            picked = F.cond(F.sum(x) > 0, lambda x: F.take(table, x), lambda x: x * 0.0, x)
            return [F.astype(snake(picked) + x.shape[0] > 2, x.dtype)]

    run = compilation.compile(lambda x: apply(Rich(), [x])[0])(spec("n", dtype="int32"))
    indices = np.array([7, 4999], np.int32)
    assert run(indices).tolist() == (table[indices] + np.sin(table[indices]) ** 2 > 0).tolist()
    with pytest.raises(IndexError):
        run(indices + 1)


def test_apply_expanded_leaves_no_extension_op():
    def double(x):
        return apply_expanded([x], [(x.dtype, x.shape)], lambda x: [x + x])[0]

    staged = compilation.stage(lambda x: apply_expanded(Snake(), [double(x)]))(spec("n"))
    assert "stage.extension" not in str(staged) and staged.compile().stats.kernels == 1
    assert double(Tensor([1, 2])).tolist() == [2, 4]
    with pytest.raises(ValueError, match="2 outputs, but declares 1"):
        apply_expanded([sample(2)], [("float32", [2])], lambda x: [x, x])


def test_check_finds_a_disagreement():
    class Wrong(Unary):
        family_id = "tests.wrong.v1"

        def host_reference(self, x):
            return [np.abs(x)]

        def elemental(self, b, x):
            return [b.where(x < -1, x, b.abs(x))]

    with pytest.raises(MismatchError, match=r"elemental and host_reference of 'tests\.wrong\.v1'"):
        check(Wrong(), spec("n"))
    assert check(Wrong(), np.ones(3, np.float32)) == ["host_reference", "elemental"]


STASH = []


def leak_from_loop(k, x, y):
    with k.loop(0, 3) as i:
        value = x[i]
    y[0] = value


def keep_a_value(k, x, y):
    STASH[:] = [x[0], x]
    with k.loop(0, 3), k.when(x[0] > 0):
        raise LookupError("midway")


def tasks_in_loop(k, x, y):
    with k.loop(0, 3):
        k.tasks(2)


def open_loop(k, x, y):
    STASH[:] = [loop := k.loop(0, 3)]
    loop.__enter__()


def branch_on_vector(k, x, y):
    with k.when(x.load(0, 2) > 0):
        y[0] = 1


BAD_KERNELS = [
    ("cpu_kernel", leak_from_loop, "after the loop"),
    ("cpu_kernel", keep_a_value, "LookupError: midway"),
    ("cpu_kernel", tasks_in_loop, "outside any loop"),
    ("cpu_kernel", open_loop, "never ended"),
    ("cpu_kernel", branch_on_vector, "takes a scalar"),
    ("cpu_kernel", lambda k, x, y: x.store(0, 1), "cannot write its inputs"),
    ("cpu_kernel", lambda k, x, y: y.store(0, k.index(1)), "int64 cannot be stored as float32"),
    ("cpu_kernel", lambda k, x, y: y.store(3, 1), "index 3 is out of range"),
    ("cpu_kernel", lambda k, x, y: x[0, 0], "2 indices are given for 1 axes"),
    ("cpu_kernel", lambda k, x, y: x[x[0]], "an index is an integer"),
    ("cpu_kernel", lambda k, x, y: x.load(0, 3), "power of two"),
    ("cpu_kernel", lambda k, x, y: x.load(0, 2, k.arange(4) < 1), "a mask of 2"),
    ("cpu_kernel", lambda k, x, y: x.reshape(2, 2), "cannot be reshaped"),
    ("cpu_kernel", lambda k, x, y: k.loop(0, 3, 0), "step must be positive"),
    ("cpu_kernel", lambda k, x, y: k.fold(0, 3, [x[0]], lambda i, a: [i]), "its body returns"),
    ("cpu_kernel", lambda k, x, y: [x[0]], "returns nothing"),
    ("elemental", lambda b, x: x, "a list of values"),
    ("elemental", lambda b, x: [x, x], "2 outputs, but declares 1"),
    ("elemental", lambda b, x: [x > 0], "bool, but float32 was inferred"),
    ("elemental", lambda b, x: [x if x > 0 else -x], "no Python bool"),
    ("elemental", lambda b, x: [x + b.cast(x, "int32")], "float32 and int32 meet"),
    ("elemental", lambda b, x: [b.exp(b.cast(x, "int32"))], "not defined for int32"),
    ("elemental", lambda b, x: [b.gamma(x)], "no function 'gamma'"),
    ("elemental", lambda b, x: [b.where(x, x, x)], "a condition is a bool"),
    ("elemental", lambda b, x: [b.cast(x, "int32") * 2.5], "2.5 is no int32"),
    ("elemental", lambda b, x: [b.cast(x, "int8") + 200], "200 is out of range for int8"),
    ("elemental", lambda b, x: [(x > 0) + (x > 1)], "add is not defined for bool"),
    ("elemental", lambda b, x: [x * "2"], "a number is needed, not a str"),
    ("cpu_kernel", lambda k, x, y: k.index(0) < Dim("n"), "with index"),
]


def compile_with(name, method, build):
    members = {"family_id": f"tests.{name}.v1", method: staticmethod(build)}
    op = type("Bad", (Unary,), members)()
    return compilation.compile(lambda x: apply(op, [x]))(spec(3))


@pytest.mark.parametrize("number", range(len(BAD_KERNELS)))
def test_a_bad_kernel_is_an_error_that_names_its_family(number):
    method, build, pattern = BAD_KERNELS[number]
    with pytest.raises(StagecError, match=rf"(?s)tests\.bad{number}\.v1.*{pattern}"):
        compile_with(f"bad{number}", method, build)


def test_a_value_cannot_be_used_in_another_kernel():
    compile_with("keeper", "cpu_kernel", lambda k, x, y: STASH.__setitem__(slice(None), [x[0], x]))
    uses = [lambda b, x: [STASH[0]], lambda b, x: [STASH[0] + 5], lambda b, x: [x + STASH[1][1]]]
    for use in uses:
        with pytest.raises(StagecError, match="outside the kernel that made it"):
            compile_with("taker", "elemental", use)
