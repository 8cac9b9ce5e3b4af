"""Each op keeps stagec's meaning in ONNX Runtime, also for the operands at its edges."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest

from stagec import DType, UnsupportedError
from stagec import functional as F
from stagec.graph import trace
from stagec.ir import ops
from stagec.ir.graph import Graph
from stagec.ir.op import Composite
from stagec.onnx import to_model
from stagec.onnx.exporter import DEFAULT_OPSET, OLDEST_OPSET
from stagec.onnx.exporter.rules import RULES, elementwise
from tests.helpers import sample, spec_of
from tests.onnx.exporting import (
    check_export,
    check_graph,
    interpreted,
    model_graph_of,
    op_types,
    run_onnx,
)

NAN, INF = np.nan, np.inf
OLD_AND_NEW = pytest.mark.parametrize(
    ("opset_version", "symbolic"), [(OLDEST_OPSET, True), (DEFAULT_OPSET, False)]
)


def edge_values(dtype):
    if dtype.is_bool:
        return np.array([False, True])
    if dtype.is_float:
        facts = ml_dtypes.finfo(dtype.dtype)
        sizes = [0, facts.smallest_subnormal, facts.tiny * 3, 1e-4, 0.5, 1, 1.9, 2.5, 7, 300]
        sizes = [*map(float, sizes), float(facts.max), INF]
        return np.array([*sizes, *(-float(size) for size in sizes), NAN]).astype(dtype.dtype)
    numbers = [0, 1, 2, 3, 7, 39, dtype.bits - 1, dtype.bits, dtype.highest - 1, dtype.highest]
    numbers += [-1, -2, -7, dtype.lowest] if dtype.is_signed else [dtype.highest // 2 + 1]
    return np.array(numbers, dtype.dtype)


def graph_of(uses):
    """A graph with an output for each `(op, *arrays)`, its arguments, and a label for each use."""
    entry = Graph("main")
    for op, *arrays in uses:
        entry.results += entry.add(op, [entry.add_parameter(spec_of(x)) for x in arrays]).outputs
    arrays = [array for _, *own in uses for array in own]
    return model_graph_of(entry), arrays, [op.key for op, *_ in uses]


def check_uses(uses, **options):
    graph, arrays, labels = graph_of(uses)
    check_graph(graph, arrays, labels=labels, **options)


def test_every_primitive_that_a_graph_can_hold_has_a_rule():
    primitives = {cls for cls in ops.CLASSES.values() if not issubclass(cls, Composite)}
    assert {cls for cls in primitives - set(RULES) if not cls.is_internal} == {ops.Constant}
    assert set(elementwise.FUNCTIONS) == set(ops.FUNCTIONS)


def test_a_composite_without_a_rule_is_written_by_its_decomposition(monkeypatch):
    monkeypatch.delitem(RULES, ops.Softmax)
    assert "Softmax" not in op_types(check_export(F.softmax, sample(3, 4)))


def test_a_primitive_without_a_rule_is_refused():
    graph, _, _ = graph_of([(ops.PartialReduce("max", (0, 1), 1, 4), sample(2, 8))])
    with pytest.raises(UnsupportedError, match=r"partial_reduce.*no rule"):
        to_model(graph)


@pytest.mark.parametrize(
    ("dtype", "opset_version"),
    [(dtype, DEFAULT_OPSET) for dtype in DType]
    + [(dtype, OLDEST_OPSET) for dtype in (DType.bool, DType.int8, DType.uint64, DType.float32)],
    ids=str,
)
def test_functions_and_casts_of_edge_values(dtype, opset_version):
    is_old, x = opset_version == OLDEST_OPSET, edge_values(dtype)
    dtypes = [d for d in DType if not (is_old and d is DType.bfloat16)]
    operands = {1: [x], 2: [x[:, None], x], 3: [np.arange(len(x)) % 2 == 0, x[:, None], x]}
    lacking = {f"bitwise_{name}" for name in ("and", "or", "xor", "invert")}
    uses = [
        (ops.Elementwise(name), *operands[facts.arity])
        for name, facts in ops.FUNCTIONS.items()
        if dtype in facts.dtypes and not (is_old and dtype.is_integer and name in lacking)
    ]
    check_uses(uses + [(ops.Cast(d), x) for d in dtypes], opset_version=opset_version)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_exact_functions_of_floats_keep_every_bit(dtype):
    x = edge_values(DType(dtype))[:-1]
    names = ["copysign", "floor_divide", "remainder"]
    uses = [(ops.Elementwise(name), x[:, None], x) for name in names]
    # From one zero towards the other, NumPy's float16 stays where C's other floats move.
    uses += [(ops.Elementwise("nextafter"), x[:, None], x[x != 0]), (ops.Elementwise("trunc"), x)]
    graph, arrays, _ = graph_of(uses)
    for (op, *operands), actual in zip(uses, run_onnx(to_model(graph), arrays), strict=True):
        wanted = op.evaluate(*operands).astype(np.float64)
        np.testing.assert_array_equal(actual.astype(np.float64), wanted, op.name)
        is_zero = wanted == 0
        assert np.array_equal(np.signbit(actual)[is_zero], np.signbit(wanted)[is_zero]), op.name


def test_formulas_are_accurate_relative_to_small_results():
    sizes = np.concatenate([np.geomspace(1e-200, 25, 60), np.linspace(0.1, 6, 60)])
    x = np.concatenate([sizes, -sizes])
    names = "expm1 log1p tan asin acos atan sinh cosh asinh acosh atanh erf erfc log2"
    uses = [(ops.Elementwise(name), x) for name in names.split()]
    graph, arrays, _ = graph_of(uses)
    for (op, _), actual in zip(uses, run_onnx(to_model(graph), arrays), strict=True):
        np.testing.assert_allclose(actual, op.evaluate(x), rtol=1e-12, err_msg=op.name)


def test_a_double_is_rounded_to_16_bits_once():
    x = np.array([1 + 2**-11 + 2**-30, 1 + 3 * 2**-11 - 2**-30, 1 + 2**-8 + 2**-30, 1 + 2**-11])
    uses = [(ops.Cast(DType.float16), x), (ops.Cast(DType.bfloat16), x)]
    graph, arrays, _ = graph_of(uses)
    for (op, _), actual in zip(uses, run_onnx(to_model(graph), arrays), strict=True):
        assert actual.tobytes() == op.evaluate(x).tobytes()


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_orders_and_folds_of_edge_values(dtype):
    values = edge_values(dtype)
    x = np.random.default_rng(0).choice(values, (12, 19))
    folded = sample(5, 7, dtype=dtype) if dtype.is_float else x
    index = np.array([1, -1, 1, 0, 1], np.int8)
    uses = [(ops.ArgSort(*form), x) for form in itertools.product([False, True], [1, 3, 19])]
    for reducer, axis in itertools.product(["max", "min"], [0, 1]):
        kinds = (
            ops.Reduce(reducer, (axis,)),
            ops.Scan(reducer, axis),
            ops.ArgExtremum(reducer, axis),
        )
        uses += [(op, x) for op in kinds]
    uses += [(ops.Scatter(0, how), x, x[:5], index) for how in ("replace", "maximum", "minimum")]
    uses += [(ops.Pad((1, 0), (0, 2)), x, values[-1]), (ops.Broadcast((2, 12, 19)), x)]
    if not dtype.is_bool:
        for reducer in ("sum", "prod"):
            uses += [(ops.Reduce(reducer, (0,)), folded), (ops.Scan(reducer, 1), folded)]
        uses += [(ops.Scatter(0, how), folded, folded[:5], index) for how in ("add", "multiply")]
        uses += [(ops.MatMul(), folded, folded.T), (ops.Relu(), x)]
        uses += [(ops.Pool2d((1, 1), (1, 1), (1, 0), (0, 1), "max", (2, 2)), x[None, None])]
    check_uses(uses)


def test_max_pooling_keeps_minus_infinity():
    check_export(lambda x: F.max_pool2d(x, 3, 2, 1), np.full((1, 16, 9, 9), -INF, np.float32))


def test_long_sums_do_not_drift():
    x = np.full((10**6, 2), 0.1, np.float32)
    check_export(lambda x: (F.sum(x, axis=0), F.mean(x), F.cumulative_sum(x, axis=0)[-1]), x)


@OLD_AND_NEW
@pytest.mark.parametrize("shape", [(5, 4, 6), (0, 4, 6), (5, 0, 6)], ids=str)
def test_layouts_and_reductions(shape, opset_version, symbolic):
    def function(x, whole):
        a, b, c = x.shape
        moved = [x.reshape(c, a, b), x.reshape(b, a * c), x[::-1, 1::2, -2::-3], x[-1:], x.mT]
        made = [F.pad(x, 1), F.concat([x, x[1:]]), F.arange(a + c // 4), x[..., : a % 3]]
        folded = [f(y, axis=1) for f in (F.sum, F.prod, F.any, F.all) for y in (x, whole)]
        along = [
            f(x, axis=1) for f in (F.mean, F.softmax, F.log_softmax, F.sort, F.cumulative_prod)
        ]
        return [*moved, *made, *folded, *along, F.layer_norm(x), x @ x.mT]

    arrays = sample(*shape), sample(*shape, dtype="int16")
    check_export(function, *arrays, symbolic=symbolic, opset_version=opset_version)


@OLD_AND_NEW
def test_run_time_indices(opset_version, symbolic):
    def function(x, i, j, start):
        window = x[:, start : start + 2]
        return (
            x[i],
            x[:, i[:, None], j],
            x[i, :, -1],
            window,
            F.scatter(x, i[:, None, None], x[i] * 2),
        )

    arrays = (
        sample(5, 4, 6),
        np.array([3, -4, 3], np.int8),
        np.array([5, 0], np.uint64),
        np.int32(1),
    )
    check_export(function, *arrays, symbolic=symbolic, opset_version=opset_version)


def test_windows_and_scatters_over_several_axes():
    x, rows = sample(3, 6, 4), np.array([0, -3, 2]).reshape(3, 1, 1)
    i, j = np.array([[1], [-1], [1]]), np.array([0, 3], np.int32)
    check_uses(
        [
            (ops.DynamicSlice((1, 2), (3, 2)), x, rows, np.array(-2)),
            (ops.Scatter(1, "add"), x, sample(3, 3, 2), i, j),
            (ops.Windows((2, 1), (2, 3), (2, 1), (1, 2)), x),
        ]
    )


def test_an_index_out_of_range_is_an_error_on_any_axis():
    x, i = sample(3, 4), np.array([0])
    model = to_model(trace(lambda x, i, j: x[i, j], x, i, i))
    with pytest.raises(Exception, match="out of data bounds"):
        run_onnx(model, [x, i, i + 4])


@OLD_AND_NEW
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_layers(dtype, opset_version, symbolic):
    def function(x, w):
        activations = [F.sigmoid(x), F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh")]
        norms = [F.layer_norm(x, w, w), F.rms_norm(x, w), F.rms_norm(x), F.softmax(x, axis=1)]
        return [
            *activations,
            *norms,
            F.conv2d(
                x, F.asarray(weights), stride=(2, 1), padding=(3, 1), dilation=(1, 2), groups=2
            ),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        ]

    weights = sample(6, 2, 3, 2, dtype=dtype)
    arrays = sample(2, 4, 8, 7, dtype=dtype), sample(7, dtype=dtype)
    check_export(function, *arrays, symbolic=symbolic, opset_version=opset_version)


@OLD_AND_NEW
def test_attention(opset_version, symbolic):
    def function(q, k, cache, mask, bias, lengths):
        return [
            F.attention(q, k, k),
            F.attention(k, k, k, causal=True, scale=0.3),
            F.attention(q, k, k, causal=True, scale=-1.0),
            F.attention(k, q[:, :2], q[:, :2], causal=True),
            F.attention(q, k, k, mask=mask),
            F.attention(q, k, k, mask=bias),
            F.attention(q, cache, cache, kv_length=lengths),
            F.attention(q, cache, cache, kv_length=lengths[0], causal=True),
        ]

    q, k, mask = sample(2, 4, 3, 8), sample(2, 2, 5, 8), sample(3, 5, dtype="bool")
    mask[1] = False
    cache = np.where(np.arange(5)[:, None] < 4, k, np.float32(NAN))
    arrays = q, k, cache, mask, np.where(mask, sample(3, 5), np.float32(-INF)), np.array([4, 0])
    check_export(function, *arrays, symbolic=symbolic, opset_version=opset_version)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: F.relu(x @ x + w), ["MatMul", "Add", "Relu"]),
        (lambda x, w: F.softmax(F.gelu(x)), ["Gelu", "Softmax"]),
        (lambda x, w: F.layer_norm(x, w, w), ["LayerNormalization"]),
        (lambda x, w: F.rms_norm(x, w), ["RMSNormalization"]),
        (lambda x, w: F.attention(x, x, x, causal=True), ["Attention"]),
        (lambda x, w: F.conv2d(x, x, padding=1), ["Conv"]),
    ],
)
def test_layers_are_the_ops_that_people_expect(function, expected):
    assert op_types(check_export(function, sample(2, 2, 4, 4), sample(4))) == expected


def test_every_opset_passes_the_checker():
    def function(x, i):
        y = F.layer_norm(F.gelu(x @ x.mT)) + F.max(x, axis=1) + F.mean(x)
        return F.cumulative_prod(y, axis=0), F.sort(x)[i // 2], F.maximum(i, 3) >> 1, x.reshape(-1)

    graph = trace(function, spec_of(sample(3, 4), True), sample(2, dtype="int16"))
    for opset in range(OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
        model = to_model(graph, opset_version=opset)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_where_keeps_the_sign_of_a_zero(dtype):
    def function(c, x):
        return F.where(c, x, -x), F.where(c, x, 0), F.where(c, -0.0, x), 1 / F.where(c, x, 1)

    x = np.array([-0.0, 0.0, -2, 1e-7, -np.inf] * 2, dtype)
    arrays = np.arange(10) < 5, x
    graph = trace(function, *arrays)
    results = run_onnx(to_model(graph), arrays)
    for actual, wanted in zip(results, interpreted(graph, arrays), strict=True):
        assert actual.tobytes() == wanted.tobytes()


def test_a_mask_before_a_softmax_is_a_plain_where():
    graph = trace(lambda c, x: F.softmax(F.where(c, x, -F.inf) * 2), np.ones(3, bool), sample(3))
    assert op_types(to_model(graph)) == ["Where", "Mul", "Softmax"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sigmoid_keeps_its_small_results(dtype):
    x = np.array([-80, -30, -17, -9, -1, 0, 9, 100, np.inf, np.nan], dtype)
    sigmoid, silu = run_onnx(to_model(trace(lambda x: (F.sigmoid(x), F.silu(x)), x)), [x])
    exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    np.testing.assert_allclose([sigmoid, silu], [exact, x * exact], rtol=8 * np.finfo(dtype).eps)
