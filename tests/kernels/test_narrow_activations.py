"""`Quantization(..., activations=True)`: what is rounded, and what multiplies it."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import stagec
from stagec import Dim, InvalidTypeError, InvalidValueError, Quantization, Tensor, compilation
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.passes import dots
from stagec.compiler.passes.activations import group_size_for
from stagec.compiler.passes.decompose import decompose
from stagec.compiler.passes.fusion import fuse
from stagec.compiler.passes.prepare import prepare_weights
from stagec.compiler.passes.rewrite import rewrite
from stagec.ir import ops
from stagec.runtime.target import describe_cpu, named_target
from stagec.support import config
from tests.kernels.assembly import inner_loops
from tests.kernels.emulated_dots import emulate
from tests.kernels.harness import Compiled, assert_close, normal, softmax
from tests.kernels.test_small_weights import evenly, stored_bytes, weight
from tests.reference import interpret

INT8, INT4, BFLOAT16 = (evenly(x, activations=True) for x in ("int8", "int4", "bfloat16"))
_SWEEP = pytest.mark.sweep
#: An emulated instruction with the vectors of a level. None stands for this CPU's own.
KINDS = [
    (None, None),
    pytest.param("vpdpbusd", "avx512", marks=_SWEEP),
    pytest.param("sdot", "neon", marks=_SWEEP),
    pytest.param("vpdpbusd", "avx2", marks=_SWEEP),
    pytest.param(None, "avx512", marks=_SWEEP),
    pytest.param(None, "baseline", marks=_SWEEP),
]


def rounded(x, *axes):
    scales = np.abs(x).max(axes, keepdims=True) / np.float32(127)
    return np.rint(x / scales) * scales.astype(np.float64)


def in_groups(x, request):
    size = request.group_size or group_size_for(x.shape[-1])
    groups = np.split(x, range(size, x.shape[-1], size), -1)
    return np.concatenate([rounded(group, -1) for group in groups], -1)


def exactly_stored(format, *shape):
    """A matrix that `format` holds as it is, with codes of both extremes in every 16 rows."""
    low, high = (-127, 127) if format == "int8" else (-5, 10)
    codes = np.random.default_rng(shape).integers(low, high + 1, shape)
    codes[..., ::16, :], codes[..., 1::16, :], codes[..., 0] = low, high, high
    return (codes * 2.0 ** -(np.arange(shape[-1]) % 3)).astype(np.float32)


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def convolved(x, w, groups=1):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], 1)


def prepared(function, x, format):
    """The module after the step `prepare`, for AVX2."""
    module, request = (
        compilation.stage(function)(x)._program,
        evenly(format, activations=True),
    )
    entry = prepare_weights(decompose(module.entry), named_target("x86-64-v3"), request, {})
    return replace(module, entry=entry, quantization=request)


def check_rows(request, level, depth=850):
    w, bias = exactly_stored(request.format, depth, 75), normal(75)
    run = Compiled(
        lambda x: F.relu(x @ weight("w", *w.shape) + weight("bias", 75)),
        (Dim("rows"), depth), level=level, weights={"w": w, "bias": bias}, quantize=request,
    )  # fmt: skip
    for rows in (0, 1, 2, 7, 29):
        x = normal(rows, depth)
        x[:1] = 3  # The largest sums, which must not saturate.
        assert_close(run(x)[0], np.maximum(in_groups(x, request) @ w + bias, 0))


@pytest.mark.parametrize(("instruction", "level"), KINDS)
@pytest.mark.parametrize("request_", [INT8, INT4], ids=["int8", "int4"])
def test_rows_are_rounded_in_groups(request_, instruction, level, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    check_rows(request_, level)


@_SWEEP
@pytest.mark.parametrize(("instruction", "level"), KINDS)
@pytest.mark.parametrize("size", [16, 64, 128])
def test_int4_groups_of_every_size(size, instruction, level, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    check_rows(Quantization("int4", size, activations=True), level)


@_SWEEP
@pytest.mark.cpu_only
@pytest.mark.parametrize("request_", [INT8, INT4], ids=["int8", "int4"])
def test_neither_threads_nor_other_rows_change_a_bit(request_, monkeypatch):
    w, x = normal(1700, 203), normal(131, 1700)
    run = Compiled(
        lambda x: x @ weight("w", *w.shape), ["n", 1700], weights={"w": w}, quantize=request_
    )
    (expected,) = run(x)
    for threads, rows in itertools.product((1, 3, 64), (1, 7, 131)):
        monkeypatch.setattr(config, "threads_for_a_run", lambda count=threads: count)
        np.testing.assert_array_equal(run(x[:rows])[0], expected[:rows])


def test_a_cpu_without_instructions_computes_the_same(monkeypatch):
    monkeypatch.setattr(dots, "instruction_for", lambda *_: None)
    check_rows(INT8, None, depth=210)


@pytest.mark.parametrize("request_", [INT8, INT4], ids=["int8", "int4"])
def test_rows_do_not_affect_each_other(request_):
    w = exactly_stored(request_.format, 2, 160, 40) / 2**14
    run = Compiled(
        lambda x: x @ weight("w", *w.shape), (2, 8, 160), weights={"w": w}, quantize=request_
    )
    x = normal(2, 8, 160)
    (plain,) = run(x)
    assert_close(plain, in_groups(x, request_) @ w)
    x[0, 1, 5], x[0, 2, 159], x[0, 3, 0], x[0, 4, 70], x[0, 5] = np.nan, np.inf, -np.inf, 1e30, 0
    x[0, 6] *= 1e-44
    (y,) = run(x)
    assert np.isnan(y[0, 1:4]).all()
    assert_close(y[0, 4], in_groups(x[0, 4], request_) @ w[0])
    assert not y[0, 5].any()
    assert np.abs(y[0, 6]).max() < 1e-40
    np.testing.assert_array_equal(y[0, [0, 7]], plain[0, [0, 7]])
    np.testing.assert_array_equal(y[1], plain[1])


@pytest.mark.cpu_only
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_one_kernel_computes_and_rounds_for_all_readers(format):
    weights = {"a": normal(256, 64), "b": normal(256, 96), "c": normal(2, 256, 32)}

    def project(x):
        gated = F.silu(x) * x
        return [gated @ weight(name, *w.shape) for name, w in weights.items()]

    fused = fuse(prepared(project, normal(9, 256), format).entry)
    kernels = [node.op.body for node in fused.nodes if isinstance(node.op, ops.Kernel)]
    roundings = [x for x in kernels if isinstance(x.nodes[-1].op, ops.RoundGroups)]
    # Two matmuls are joined into one, whose result two kernels cut apart.
    assert (len(roundings), len(kernels)) == (1, 5)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (F.layer_norm, 2),
        pytest.param(F.rms_norm, 2, marks=_SWEEP),
        pytest.param(lambda x: x - x.max(axis=1, keepdims=True), 2, marks=_SWEEP),
        pytest.param(lambda x: x - x.max(axis=0), 3, marks=_SWEEP),
        pytest.param(lambda x: x - x.max(axis=1, keepdims=True)[::-1], 3, marks=_SWEEP),
        pytest.param(lambda x: x - x.max(axis=1), 3, marks=_SWEEP),
    ],
)
def test_the_kernel_that_rounds_a_row_reduces_it_too(make, kernels):
    w, x = exactly_stored("int8", 75, 40), normal(75, 75)

    def project(x):
        return make(x) @ weight("w", *w.shape)

    fused = fuse(prepared(project, x, "int8").entry)
    assert sum(isinstance(node.op, ops.Kernel) for node in fused.nodes) == kernels
    run = Compiled(project, x.shape, weights={"w": w}, quantize=INT8)
    assert_close(run(x)[0], in_groups(make(Tensor(x)).to_numpy(), INT8) @ w)


@pytest.mark.cpu_only
@pytest.mark.parametrize("format", ["int8", pytest.param("int4", marks=_SWEEP)])
def test_weights_take_no_more_bytes(format):
    staged = compilation.stage(lambda x: x @ weight("w", 576, 128))(normal(1, 576))
    sizes = [
        stored_bytes(staged.compile(quantize=Quantization(format, activations=x))._program)
        for x in (False, True)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("format", "groups", "instruction"),
    [
        ("int8", 1, None),
        pytest.param("int8", 2, "vpdpbusd", marks=_SWEEP),
        pytest.param("int8", 1, "sdot", marks=_SWEEP),
        pytest.param("int4", 2, None, marks=_SWEEP),
    ],
)
def test_each_image_has_a_scale_of_its_own(format, groups, instruction, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    by_tap = exactly_stored(format, 9 * 12, 32 * groups)
    w = by_tap.reshape(3, 3, 12, -1).transpose(3, 2, 0, 1).copy()
    run = Compiled(
        lambda x: F.conv2d(x, weight("w", *w.shape), padding=1, groups=groups),
        (Dim("batch"), 12 * groups, 5, 6),
        weights={"w": w}, quantize=evenly(format, activations=True),
    )  # fmt: skip
    x = normal(4, 12 * groups, 5, 6)
    x[1], x[2, 3, 2, 2], x[3] = x[1] * 1e6, np.nan, 0
    (y,) = run(x)
    for image, result in zip(x[:2], y, strict=False):
        assert_close(result, convolved(rounded(image[None], 1, 2, 3), w, groups)[0])
    assert np.isnan(y[2, :32, 1:4, 1:4]).all()
    assert not y[3].any()


@pytest.mark.parametrize("instruction", [None, pytest.param("vdpbf16ps", marks=_SWEEP)])
def test_bfloat16_rounds_the_operands_of_products_and_nothing_else(instruction, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    weights = {"w": normal(40, 24), "kept": normal(40, 33), "bias": normal(24)}

    def products(x):
        linear = x @ weight("w", 40, 24) + weight("bias", 24)
        return linear, x @ x.T, x @ weight("kept", 40, 33)

    request = Quantization("bfloat16", skip=["kept"], activations=True)
    x = normal(20, 40)
    linear, square, kept = Compiled(products, x.shape, weights=weights, quantize=request)(x)
    assert_close(linear, bfloat16(x) @ bfloat16(weights["w"]) + weights["bias"])
    assert_close(square, bfloat16(x) @ bfloat16(x).T)
    assert_close(kept, x.astype(np.float64) @ weights["kept"])


@pytest.mark.parametrize(
    ("groups", "instruction"),
    [(1, None), (1, "vdpbf16ps"), pytest.param(32, None, marks=_SWEEP)],
)
def test_bfloat16_rounds_images_and_filters(groups, instruction, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    x, w = normal(1, 32, 6, 7), normal(32, 32 // groups, 3, 3)
    run = Compiled(
        lambda x: F.conv2d(x, weight("w", *w.shape), padding=1, groups=groups),
        x.shape, weights={"w": w}, quantize=BFLOAT16,
    )  # fmt: skip
    assert_close(run(x)[0], convolved(bfloat16(x), bfloat16(w), groups))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_bfloat16_packs_a_weight_that_the_program_widens(dtype):
    def project(x):
        return x @ F.astype(weight("w", 48, 40, dtype=dtype), "float32").T

    module = replace(compilation.stage(project)(normal(3, 40))._program, quantization=BFLOAT16)
    assert "packed_matmul" in driver.lower_to(module, "prepare", named_target("x86-64-v3"))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("features", "request_", "op"),
    [
        ("", INT8, "winograd_conv"),
        ("", BFLOAT16, "winograd_conv"),
        (",+avx512vnni", INT8, "dot_matmul"),
        (",+avx512bf16", BFLOAT16, "dot_matmul"),
    ],
)
def test_winograd_gives_way_to_faster_instructions(features, request_, op):
    base = named_target("x86-64-v4")
    target = describe_cpu(base.triple, base.cpu, base.features + features)
    staged = compilation.stage(lambda x: F.conv2d(x, weight("w", 32, 32, 3, 3), padding=1))
    module = replace(staged(normal(1, 32, 8, 8))._program, quantization=request_)
    assert f'"stage.{op}"' in driver.lower_to(module, "prepare", target)


def test_bfloat16_rounds_queries_keys_and_values():
    # So few queries keep their weights in float32 on every CPU.
    q, k, v = normal(1, 2, 3, 16), normal(1, 2, 9, 16), normal(1, 2, 9, 8)
    run = Compiled(F.attention, q.shape, k.shape, v.shape, quantize=BFLOAT16)
    assert_close(run(q, k, v)[0], softmax(bfloat16(q) @ bfloat16(k).mT / 4) @ bfloat16(v))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("level", "features", "request_", "mnemonic"),
    [
        ("x86-64-v4", "+avx512vnni", INT8, "vpdpbusd"),
        *(
            pytest.param(*case, marks=_SWEEP)
            for case in [
                ("x86-64", "", INT8, "pmaddwd"),
                ("x86-64-v2", "", INT4, "pmaddubsw"),
                ("x86-64-v3", "", INT4, "vpmaddubsw"),
                ("x86-64-v3", "", INT8, "vpmaddwd"),
                ("x86-64-v3", "+avxvnni", INT8, "{vex} vpdpbusd"),
                ("x86-64-v3", "+avxvnni", INT4, "{vex} vpdpbusd"),
                ("x86-64-v4", "", INT8, "vpmaddwd"),
                ("x86-64-v4", "", INT4, "vpmaddubsw"),
                ("x86-64-v4", "+avx512vnni", INT4, "vpdpbusd"),
                ("x86-64-v4", "+avx512bf16", BFLOAT16, "vdpbf16ps"),
                ("aarch64", "+dotprod", INT8, "sdot"),
                ("aarch64", "+dotprod", INT4, "sdot"),
                ("aarch64", "+bf16", BFLOAT16, "bfdot"),
            ]
        ),
    ],
)
def test_features_choose_the_instruction_and_it_stays_in_registers(
    level, features, request_, mnemonic
):
    base = named_target(level)
    target = describe_cpu(base.triple, base.cpu, ",".join(filter(None, [base.features, features])))
    staged = compilation.stage(lambda x: x @ weight("w", 256, 128))(normal(71, 256))
    module = replace(staged._program, quantization=request_)
    loops = [
        loop
        for loop in inner_loops(driver.lower_to(module, "assembly", target))
        if any(line.startswith(mnemonic) for line in loop.instructions)
    ]
    assert loops
    assert not any(loop.stack_accesses for loop in loops)


@pytest.mark.cpu_only
def test_the_ops_mean_what_their_kernels_compute():
    w, x = exactly_stored("int8", 70, 40), normal(3, 70)
    module = prepared(lambda x: x @ weight("w", *w.shape), x, "int8")
    assert any(isinstance(node.op, ops.GroupedMatMul) for node in module.entry.nodes)
    unchecked = rewrite(module.entry, lambda _, node: None if node.outputs else [])
    (y,) = interpret(replace(module, entry=unchecked), [x], {"w": w})
    assert_close(y, in_groups(x, module.quantization) @ w)


def test_jit_graphs_and_artifacts_carry_the_request(tmp_path):
    w, x = exactly_stored("int8", 32, 32), normal(2, 32)

    def project(x):
        return x @ weight("w", *w.shape)

    run = stagec.jit(project, weights={"w": w}, quantize=INT8)
    expected = in_groups(x, INT8) @ w
    assert_close(run(x).to_numpy(), expected)
    staged = compilation.stage(project)(x)
    graph = staged.graph
    graph.bind_weights({"w": w})
    graph.finalize(quantize=INT8)
    assert_close(graph.run([x])[0].to_numpy(), expected)
    staged.compile({"w": w}, quantize=INT8).export(tmp_path / "model")
    loaded = stagec.load(tmp_path / "model")
    assert loaded._program.quantization == INT8
    assert_close(loaded(x).to_numpy(), expected)


def test_bad_requests_are_refused():
    with pytest.raises(InvalidValueError, match="float16 is for weights only"):
        Quantization("float16", activations=True)
    with pytest.raises(InvalidTypeError, match="True or False"):
        Quantization("int8", activations="int8")
