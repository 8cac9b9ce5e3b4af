"""The edges of sizes from data: special values, refusals, and what is compiled how often."""

from dataclasses import dataclass

import numpy as np
import pytest

import stagec
from stagec import BufferType, Dim, Tensor, TensorType, compilation, nn
from stagec import functional as F
from stagec.compiler.passes.contracts import check_contract
from stagec.compiler.passes.outline import outline
from stagec.errors import (
    CaptureError,
    InternalError,
    InvalidValueError,
    ParseError,
    ShapeError,
    UnsupportedError,
)
from stagec.extension import apply
from stagec.ir import dims, ops
from stagec.ir.graph import Graph
from stagec.ir.scopes import check_scopes
from tests.extension.ops import Best, Times, Unary
from tests.reference import interpret

VECTOR, COUNT = TensorType("float32", ["n"]), TensorType("int64", [])
X = np.float32([3, -1, 0, 2, -5, 1])


def module_of(fn, *specs):
    return compilation.stage(fn)(*specs)._program


def count_of(kind, module):
    return sum(isinstance(node.op, kind) for node in module.entry.all_nodes())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_each_nan_is_distinct_and_the_zeros_are_equal(dtype):
    x = np.array([np.nan, -0.0, 1, 0.0, np.nan, 1, -np.inf]).astype(stagec.DType[dtype].dtype)
    module = module_of(lambda x: (*F.unique_all(x), *F.nonzero(x)), TensorType(dtype, ["n"]))
    values, *others = interpret(module, [x])
    np.testing.assert_array_equal(values.astype(float), [-np.inf, 0, 1, np.nan, np.nan])
    expected = [6, 1, 2, 0, 4], [3, 1, 2, 1, 4, 2, 0], [1, 2, 2, 1, 1], [0, 2, 4, 5, 6]
    assert tuple(array.tolist() for array in others) == expected
    assert [array.shape for array in interpret(module, [x[:0]])] == [(0,)] * 5


def test_masks_that_are_computed_alike_give_one_size():
    def fn(x):
        assert x[x > 0].shape == F.nonzero(x > 0)[0].shape
        return x[x > 0] + (2 * x)[x > 0]

    assert count_of(ops.ReadSize, module_of(fn, VECTOR)) == 1


def test_a_size_that_follows_from_dims_is_not_read():
    module = module_of(lambda x: F.zeros(F.asarray(x.shape[0]) + 1), VECTOR)
    assert count_of(ops.ReadSize, module) == 0


def test_a_mask_is_read_again_after_a_write():
    def fn(buffer):
        before = buffer[buffer > 0]
        buffer[buffer > 1] = -buffer[buffer > 1]
        return before, buffer[buffer > 0]

    results = interpret(module_of(fn, BufferType("float32", ["n"])), [X.copy()])
    assert [x.tolist() for x in results] == [[3, 2, 1], [1]]


def test_one_trace_serves_sites_of_any_late_size():
    traces = []

    def double(v):
        traces.append(1)
        return v[v != 2] * 2

    shared = compilation.as_subgraph(double, key="double")
    module = module_of(lambda x: [shared(x[x > low]) for low in range(3)], VECTOR)
    assert len(list(module.entry.reachable())) == 2
    assert [x.tolist() for x in interpret(module, [X])] == [[6, 2], [6], [6]]


def test_names_do_not_depend_on_what_was_traced_before():
    body = compilation.as_subgraph(lambda v: v[v > 1], key=None)

    def fn(x):
        return body(x[x > 0]), body(x[x < 0])

    assert len(list(module_of(fn, VECTOR).entry.reachable())) == 2
    assert module_of(fn, VECTOR).entry.digest == module_of(fn, VECTOR).entry.digest


def test_layers_on_a_late_size_are_outlined():
    weights = np.random.default_rng(0).normal(size=(12, 32, 32)).astype(np.float32)

    def fn(x):
        x = x[x[:, 0] > 0]
        for weight in weights:
            x = x + F.tanh(x @ weight)
        return x

    module, x = module_of(fn, TensorType("float32", ["n", 32])), weights[0]
    outlined = outline(module)
    check_scopes(outlined.entry)
    assert count_of(ops.Call, outlined) > 1
    np.testing.assert_array_equal(interpret(outlined, [x])[0], interpret(module, [x])[0])


@dataclass(frozen=True)
class SumOfPositives(Unary):
    family_id = "tests.sum_of_positives.v1"

    def expand(self, x):
        return [x + x[x > 1].sum()]


@pytest.mark.sweep
@pytest.mark.cpu_only
def test_extension_ops_take_late_sizes():
    def fn(x):
        kept = x[x > 0]
        (scaled,), (shifted,) = apply(Times(2.0), [kept]), apply(SumOfPositives(), [kept])
        return apply(SumOfPositives(), [scaled])[0], apply(
            Best(), [kept[:, None], shifted[:, None]]
        )[0]

    results = compilation.compile(fn)(VECTOR)(X)
    assert [x.tolist() for x in results] == [[18, 16, 14], [11, 9, 7]]


@pytest.mark.sweep
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_recurrence_takes_a_late_length(decomposed):
    layer, rng = nn.LSTM(4, 8), np.random.default_rng(0)
    staged = compilation.stage(lambda x: layer(x[x[:, 0, 0] > 0])[0])(
        TensorType("float32", [9, 1, 4])
    )
    weights = {k: rng.normal(size=v.shape).astype(np.float32) for k, v in staged.weights.items()}
    x, graph = rng.normal(size=(9, 1, 4)).astype(np.float32), staged.graph
    graph.bind_weights(weights)
    graph.optimize([stagec.graph.transforms.decompose] if decomposed else [])
    graph.finalize()
    expected = interpret(staged._program, [x], weights)[0]
    np.testing.assert_allclose(graph.run([x])[0], expected, atol=1e-5)


def test_a_function_with_weights_is_inlined_on_a_late_size():
    def scale(v):
        return v[v > 1] * F.constant_external("w", TensorType("float32", []))

    jitted = stagec.jit(scale, weights={"w": np.float32(2)})
    module = module_of(lambda x: (jitted(x[x > 0]), jitted(x[x < 3])), VECTOR)
    assert [x.tolist() for x in interpret(module, [X])] == [[6, 4], [4]]


def test_examples_may_choose_between_dims_that_are_equal_in_the_run():
    def example(x, y):
        chosen = F.cond(x[0] > 0, lambda: x, lambda: y)
        return F.while_loop(lambda s: s[0][0] > 0, lambda s: (s[1] - 1, s[0]), (chosen, y))[0]

    module = module_of(stagec.vmap(example), *(TensorType("float32", [2, n]) for n in "ab"))
    x = np.float32([[1, 5], [-1, 7]])
    assert interpret(module, [x, x * 0])[0].tolist() == [[-1, -1], [0, 0]]
    with pytest.raises(ShapeError, match="vmap cannot batch a size"):
        interpret(module, [x, x[:, :1]])


def leaking(x):
    sizes = []
    F.cond(x[0] > 0, lambda: sizes.append(x[x > 0].shape[0]), lambda: None)
    return F.zeros(sizes[0])


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (lambda x: len(x[x > 0]), CaptureError, "depends on data, so it is no Python number"),
        (lambda x: x if x[x > 0].size > 1 else -x, CaptureError, "no Python bool"),
        (leaking, CaptureError, "outside the function, branch or loop that made it"),
        (lambda x: F.nonzero(x[0]), ShapeError, "at least one axis"),
        (lambda x: F.zeros(x[0]), TypeError, "an integer scalar, not float32"),
        (lambda x: F.repeat(x, x), TypeError, "must be integers"),
        (lambda x: Dim("#0"), InvalidValueError, "reserved"),
        (lambda x: stagec.vmap(lambda v: v[v > 0])(x[None]), UnsupportedError, r"x\[mask\]"),
        (
            stagec.vmap(lambda v: F.cond(v > 0, lambda: F.ones(1), lambda: F.ones(2))),
            UnsupportedError,
            "branches of two shapes",
        ),
        (
            stagec.vmap(lambda v: F.while_loop(F.any, lambda s: s[1:], v[None])),
            UnsupportedError,
            "a state that grows",
        ),
    ],
)
def test_staging_refuses(fn, error, words):
    with pytest.raises(error, match=words):
        compilation.stage(fn)(VECTOR)


def test_a_run_refuses_wrong_sizes_and_goes_on():
    def fn(x, size, step, count, width):
        y = x + 0
        y[x > 0] = F.zeros(size)
        return y, F.arange(0, 4, step), F.repeat(x, count + (x > 0)), x.reshape(-1, width)

    run = compilation.compile(fn)(VECTOR, *[COUNT] * 4)
    for numbers, error, words in [
        ((-1, 1, 0, 2), ShapeError, r"a size is negative \(-1 is less than 0\)"),
        ((2, 1, 0, 2), ShapeError, "is needed, but"),
        ((3, 0, 0, 2), ShapeError, "a step that is not zero"),
        ((3, 1, -1, 2), ShapeError, "repeats cannot be negative"),
        ((3, 1, 2**50, 2), MemoryError, "bytes|GB"),
        ((3, 1, 0, 4), ShapeError, "is needed, but"),
        ((3, 1, 0, 0), ShapeError, "zero"),
    ]:
        with pytest.raises(error, match=words):
            run(X, *map(np.int64, numbers))
    assert run(X, *map(np.int64, (3, 3, 0, 2)))[2].tolist() == [3, 2, 1]


def test_counts_whose_sum_wraps_around_are_refused():
    run = compilation.compile(lambda c: F.repeat(F.arange(4), c))(TensorType("int64", [4]))
    for counts in ([2**62] * 4, [2**63 - 1, 2**63 - 1, 3, 1]):
        with pytest.raises(ShapeError, match="add up to more than"):
            run(np.int64(counts))


def test_a_range_whose_span_wraps_around_is_refused_unless_it_is_empty():
    run = compilation.compile(lambda ends: F.arange(*ends))(TensorType("int64", [3]))
    low, high = -(2**63), 2**63 - 1
    for ends in [(low, high, 2**62), (high, low, low), (low, 0, 1), (high, -1, -1)]:
        with pytest.raises(ShapeError, match="finite length"):
            run(np.int64(ends))
    for ends in [(high, -5, 1), (low, 5, -1), (low, 0, 2**62), (high, 0, low), (7, -2, -3)]:
        assert run(np.int64(ends)).tolist() == list(range(*ends))


def test_an_unsigned_end_is_not_taken_for_a_negative_one():
    run = compilation.compile(lambda end: F.arange(end))(TensorType("uint64", []))
    assert run(np.uint64(2)).tolist() == [0, 1]
    with pytest.raises(ShapeError, match=r"below 2\*\*63"):
        run(np.uint64(2**63))


def test_a_size_out_of_its_scope_breaks_the_contract():
    size, graph = dims.late_dim(0), Graph("main", [COUNT])
    graph.results = graph.add(ops.Iota(size)).outputs
    graph.add(ops.ReadSize(size, "it is negative"), graph.parameters)
    with pytest.raises(InternalError, match="iota names the size '#0', which is unknown"):
        check_contract("simplify", graph)


def test_a_module_with_a_size_that_is_never_read_is_refused():
    lines = str(compilation.stage(F.arange)(COUNT)).splitlines()
    with pytest.raises(ParseError, match="unknown there"):
        compilation.parse("\n".join(line for line in lines if "read_size" not in line))


def test_outside_a_capture_new_sizes_compile_nothing():
    x = Tensor(np.arange(50, dtype=np.float32))

    def use(count):
        mask, y = x < count, x + 0
        kept = x[mask]
        y[mask] = kept[::-1]
        total = F.concat([kept * 2, kept[1:]]).sum()
        assert (total.item(), y[0].item()) == (3 * sum(range(count)), count - 1)

    use(5)
    before = stagec.cache.info().misses
    for count in (7, 12, 33):
        use(count)
    assert [x[x < count].shape for count in (0, 1, 50)] == [(0,), (1,), (50,)]
    assert stagec.cache.info().misses == before


@pytest.mark.sweep
def test_outside_a_capture_shapes_from_tensors_compile_once():
    x = Tensor(np.arange(100, dtype=np.float32).reshape(50, 2))

    def use(count):
        n = Tensor(count)
        made = F.arange(n), F.ones((n, 2)), x[:n], F.broadcast_to(x[1], (n, 2)), F.repeat(x[1], n)
        totals = [(tensor * 2).sum().item() // 2 for tensor in made]
        assert totals == [sum(range(count)), 2 * count, sum(range(2 * count)), *[5 * count] * 2]

    use(5)
    before = stagec.cache.info().misses
    for count in (7, 12):
        use(count)
    assert stagec.cache.info().misses == before


def test_under_jit_a_python_int_still_fixes_the_length_of_a_slice():
    window = stagec.jit(lambda x, at, n: x[at : at + n])
    assert window(X, np.array(1), 2).tolist() == [-1, 0]
    with pytest.raises(IndexError):
        window(X, np.array(5), 2)
