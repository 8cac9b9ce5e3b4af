"""Each op under `vmap`, for every mix of batched and shared operands."""

import numpy as np
import pytest

from stagec import Dim, TensorType, UnsupportedError, compilation, vmap
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.compiler.transforms.vmap.rules import CUSTOM_RULES
from stagec.frontend.tracing.emit import emit
from stagec.ir import ops
from stagec.ir.op import Batching, Composite, Op
from tests.batching.helpers import check, every_mix, op_names, specs_of
from tests.helpers import assert_close, sample
from tests.reference import interpret

B = 3


def floats(*shape, seed=0):
    return sample(B, *shape, seed=seed)


def indices(extent, *shape, dtype="int64", low=None):
    generator = np.random.default_rng([extent, *shape])
    return generator.integers(-extent if low is None else low, extent, (B, *shape)).astype(dtype)


def elementwise(x, y, z):
    activations = F.relu(x) + F.sigmoid(y), F.silu(z) * F.gelu(emit(ops.MayRound(), x))
    return x * y + z, F.where(x > z, y, x), x.astype("int32"), *activations


def layouts(x, y):
    windows = emit(ops.Windows((1,), (2,), (2,), (1,)), x)
    views = x.T, x.reshape(-1), x[1:, ::-2], F.broadcast_to(y, (2, 2, 5)), x[None, -1]
    return *views, F.concat([x, y]), F.stack([x[0], y[0]], axis=1), F.tril(x), windows


def reductions(x):
    folds = F.sum(x), F.prod(x, axis=0), F.max(x, axis=1), F.mean(x, axis=0), F.var(x), F.any(x > 1)
    orders = F.argmax(x, axis=0), F.argmin(x), F.sort(x, axis=0), F.argsort(x), *F.top_k(x, 2)
    return *folds, *orders, F.cumulative_sum(x, axis=0), F.softmax(x, 0), F.log_softmax(x)


def gathers(x, i, j):
    along = F.take_along_axis(x[0], i[None], axis=1)
    return x[i], x[:, i], x[..., i], x[i, j], x[:, j, i], x[i, :, j], along


def scatters(x, i, updates):
    vector = F.scatter(x[0], i[0], updates[0], reduce="max")
    rows = emit(ops.Scatter(1, "add"), x, updates, i[0])
    return *(F.scatter(x, i, updates, 1, reduce) for reduce in (None, "add")), vector, rows


def dynamic_slices(x, i, j):
    return F.dynamic_slice(x, [i, j], [2, 19]), x[i], x[:, j], x[::2, j : j + 3]


def matmuls(x, y):
    vectors = x[0, 0] @ y, x[0] @ y[:, 0], x[0, 0] @ y[:, 0], x @ y[:, 0]
    return x @ y, y.T @ x.mT, x @ x.mT, *vectors


def norms(x, weight, bias):
    return F.layer_norm(x, weight, bias), F.rms_norm(x, weight), F.layer_norm(x, weight, axis=0)


def convolutions(x, weight, bias):
    return (
        F.conv2d(x, weight, bias, stride=2, padding=1, groups=2),
        F.conv2d(x[0, :2], weight, dilation=(1, 2)),
        F.conv2d(x, weight[:, :1], groups=4),
        F.conv1d(x[:, :, 0], weight[:, :, 0], groups=2),
        F.conv_transpose2d(x, weight, bias, stride=2, padding=1, groups=2),
    )


def pools(x):
    return (
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1),
        F.max_pool2d(x[0], 3, 1),
        F.max_pool3d(x, 2),
    )


def attentions(q, k, v, mask, length):
    return (
        F.attention(q, k, v, mask > -1, causal=True, kv_length=length),
        F.attention(q, k[:1], v[:1], mask[0, 0], kv_length=length[0]),
    )


CASES = {
    elementwise: (floats(2, 5), floats(5), floats()),
    layouts: (floats(4, 5), floats(1, 5)),
    reductions: (floats(4, 5),),
    gathers: (floats(4, 5, 6), indices(4, 7), indices(4, dtype="int8")),
    scatters: (floats(2, 5), indices(5, 2, 7, dtype="int32"), floats(2, 7)),
    dynamic_slices: (floats(5, 40), np.array([-2, 0, 3]), indices(21, dtype="uint8", low=0)),
    matmuls: (floats(B, 4, 5), floats(5, 6)),
    norms: (floats(4, 5), floats(5), floats(5, seed=1)),
    convolutions: (floats(2, 4, 6, 7), floats(4, 2, 3, 3), floats(4)),
    pools: (floats(2, 2, 6, 7),),
    attentions: (
        floats(2, 4, 3, 8),
        floats(2, 2, 6, 8),
        floats(2, 2, 6, 5),
        floats(2, 1, 3, 6),
        indices(7, 2, low=0),
    ),
}
each_case = pytest.mark.parametrize("fn", CASES, ids=lambda fn: fn.__name__)


@each_case
@pytest.mark.parametrize("symbolic", [False, True])
def test_every_mix_of_batched_operands(fn, symbolic):
    mixes = list(every_mix(CASES[fn]))
    compiled = mixes[0 if symbolic else -1]
    for mix in mixes:
        check(fn, *mix[0], axes=mix[1], symbolic=symbolic, compiled=mix is compiled)


@pytest.mark.sweep
@each_case
def test_nested_batches_of_any_size(fn):
    """The outer batch is the last axis, and its size is symbolic."""
    arrays = CASES[fn]
    expected = interpret(compilation.stage(vmap(fn))(*arrays)._program, arrays)
    stacks = [np.stack([x, x[::-1]], axis=-1) for x in arrays]
    specs = specs_of(stacks, axes=[-1] * len(stacks))
    run = compilation.compile(vmap(vmap(fn), -1, -1))(*specs)
    for size in (2, 1, 0):
        for actual, wanted in zip(run(*(x[..., :size] for x in stacks)), expected, strict=True):
            assert_close(actual, np.stack([wanted, wanted[::-1]], axis=-1)[..., :size])


@each_case
def test_static_batches_of_one_and_none(fn):
    one = check(fn, *(x[:1] for x in CASES[fn]), compiled=False)._program.entry.results
    empty = [x[:0] for x in CASES[fn]]
    results = compilation.compile(vmap(fn))(*empty)(*empty)
    assert [x.shape for x in results] == [(0, *value.shape[1:]) for value in one]


def test_each_example_may_pad_with_its_own_value():
    for arrays, axes in every_mix([floats(2, 3), floats()]):
        check(lambda x, fill: emit(ops.Pad((1, 0), (0, 2)), x, fill), *arrays, axes=axes)


def test_every_op_that_users_make_has_a_rule():
    sources = {ops.Constant, ops.Weight, ops.DimValue, ops.Iota}  # They have no operand to batch.
    classes = set(ops.CLASSES.values())
    assert {cls for cls in classes if cls.batching is Batching.CUSTOM} == set(CUSTOM_RULES)
    assert all(cls.is_internal for cls in classes - sources if cls.batching is Batching.NONE)


def test_the_cases_use_every_rule():
    graphs = [compilation.stage(fn)(*(x[0, ...] for x in CASES[fn]))._program.entry for fn in CASES]
    used = {type(node.op) for graph in graphs for node in graph.nodes}
    tested_apart = {ops.Pad, ops.BufferLoad, ops.BufferScatter, ops.BufferStore, ops.Extension}
    tested_apart |= {ops.Call, ops.Cond, ops.ReadSize, ops.Recurrence, ops.While}
    assert used | tested_apart >= set(CUSTOM_RULES)
    assert {cls.batching for cls in used} | {Batching.DECOMPOSED} == set(Batching)


def test_a_new_composite_is_batched_by_its_definition_and_another_op_is_refused():
    class Opaque(Op):
        mnemonic = "opaque"

        def infer(self, rules, x):
            return x

    class Centered(Opaque, Composite):
        mnemonic = "centered"

        def decompose(self, x):
            return x - x.mean(0)

    check(lambda x: emit(Centered(), x), floats(4, 5))
    with pytest.raises(UnsupportedError, match="no rule for the op 'opaque'"):
        vmap(lambda x: emit(Opaque(), x))(floats(4))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("other_shape", [(3, 3), (3,)])
def test_a_new_composite_along_an_axis_may_broadcast_and_count_from_the_end(axis, other_shape):
    class Overlap(Composite):
        mnemonic = "overlap"
        batching = Batching.NAMED_AXES
        axis: int

        def infer(self, rules, x, y):
            product = TensorType(x.dtype, rules.broadcast(x.shape, y.shape))
            return ops.Reduce("sum", (self.axis % product.rank,)).infer(rules, product)

        def decompose(self, x, y):
            return 1 + 2 * (x * y).reduce("sum", self.axis)

    for arrays, axes in every_mix([floats(3, 3), floats(*other_shape)]):
        check(lambda x, y: emit(Overlap(axis), x, y), *arrays, axes=axes, compiled=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: F.take(x, i[None]),
        lambda x, i: x[i : i + 1],
        lambda x, i: F.scatter(x, i[None], 0.0),
        lambda x, i: F.attention(*[x.reshape(1, 1, 4, 1)] * 3, kv_length=i + 1),
    ],
)
def test_an_index_cannot_reach_into_the_next_example(fn):
    run = compilation.compile(vmap(fn))(floats(4), indices(4))
    for bad in (4, -5):
        with pytest.raises(IndexError):
            run(floats(4), np.array([0, bad, 0]))


def test_attention_stays_one_op():
    for arrays, axes in every_mix(CASES[attentions]):
        names = op_names(compilation.stage(vmap(attentions, axes))(*arrays))
        assert names.count("attention") == 2
        assert "matmul" not in names


@pytest.mark.parametrize("fn", [lambda x, w: x @ w, lambda x, w: w @ x], ids=["right", "left"])
def test_a_shared_weight_is_packed_and_the_examples_are_rows(fn):
    def layer(x):
        return F.relu(fn(x, F.constant_external("w", TensorType("float32", [32, 32]))))

    staged = check(layer, floats(32), weights={"w": sample(32, 32)}, symbolic=True)
    assert "stage.packed_matmul" in lower_to(staged._program, "prepare")
    by_hand = compilation.compile(layer)
    assert staged.compile().stats.kernels == by_hand(sample(32, 32)).stats.kernels


def test_the_kernels_do_not_grow_with_the_batch():
    def example(x, y):
        return F.softmax(F.tanh(x @ y) + 1)

    single = compilation.compile(example)(sample(4, 5), sample(5, 6)).stats.kernels
    for size in (2, 1000, Dim("batch")):
        specs = TensorType("float32", [size, 4, 5]), TensorType("float32", [size, 5, 6])
        staged = compilation.stage(vmap(example))(*specs)
        assert "while" not in op_names(staged)
        assert staged.compile().stats.kernels == single
