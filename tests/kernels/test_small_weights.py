"""Weights of 16, 8 and 4 bits: what is computed with them, and how many bytes they take."""

import numpy as np
import pytest

from stagec import (
    Dim,
    DType,
    InvalidTypeError,
    InvalidValueError,
    Quantization,
    TensorType,
    compilation,
    nn,
)
from stagec import functional as F
from stagec.ir import ops
from stagec.runtime.arrays.memory import ALIGNMENT, aligned
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, assert_close, normal

FORMATS = ["float16", "bfloat16", "int8", "int4"]
#: The bytes of a 128 by 128 matrix in each format.
BYTES = {None: 65536, "float16": 32768, "bfloat16": 32768, "int8": 16384 + 512, "int4": 10240}


def weight(name, *shape, dtype="float32", is_placeholder=False):
    return F.constant_external(name, TensorType(dtype, shape), is_placeholder)


def evenly(format, **options):
    """The request under which every matrix gets `format`."""
    return format and Quantization(format, 32 if format == "int4" else None, **options)


def stored_bytes(compiled):
    return sum(aligned(item.nbytes) for item in compiled.executable.program.stored)


def dequantized(w, format, group_size=32):
    """What the matrices `w` stand for once they are quantized."""
    if format == "int8":
        scales = np.abs(w).max(-2, keepdims=True) / np.float32(127)
        return np.rint(w / scales) * scales
    if format == "int4":
        words = ops.QuantizeInt4(group_size, 4).evaluate(w)
        identity = np.eye(w.shape[-2], dtype=np.float32)
        return ops.Int4MatMul(w.shape[-1], group_size).evaluate(identity, words)
    return w.astype(DType[format].dtype).astype(np.float32)


def assert_quantized(seen, w, format, group_size=32):
    """Two nearly equal fits of a group may swap places, so a few int4 weights may differ."""
    expected = dequantized(w, format, group_size)
    assert np.mean(np.abs(seen - expected) > 1e-5) <= (0.005 if format == "int4" else 0)
    assert np.linalg.norm(seen - w) <= 1.001 * np.linalg.norm(expected - w)


@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("format", FORMATS)
def test_ragged_batched_and_transposed_weights_for_any_rows(format, level):
    weights = {"linear": normal(141, 421), "batched": normal(2, 421, 37)}
    run = Compiled(
        lambda x: (x @ weight("linear", 141, 421).T, F.relu(x @ weight("batched", 2, 421, 37))),
        (Dim("rows"), 421),
        level=level,
        weights=weights,
        quantize=evenly(format),
    )
    identity = np.eye(421, dtype=np.float32)
    linear, positive = run(identity)
    batched = positive - run(-identity)[1]
    assert_quantized(linear, weights["linear"].T, format)
    assert_quantized(batched, weights["batched"], format)
    for rows in (0, 1, 2, 3, 4, 5, 7, 13, 150):
        x = normal(rows, 421)
        first, second = run(x)
        assert_close(first, x.astype(np.float64) @ linear)
        assert_close(second, np.maximum(x.astype(np.float64) @ batched, 0))


@pytest.mark.parametrize("group_size", [16, 64, 128])
def test_int4_beats_plain_rounding_for_every_group_size(group_size):
    w, request = normal(512, 128), Quantization("int4", group_size)
    run = Compiled(
        lambda x: x @ weight("w", 512, 128), (Dim("rows"), 512), weights={"w": w}, quantize=request
    )
    (seen,) = run(np.eye(512, dtype=np.float32))
    assert_quantized(seen, w, "int4", group_size)
    assert_close(run(normal(1, 512))[0], normal(1, 512).astype(np.float64) @ seen)
    assert stored_bytes(run) == w.size // 2 + w.size // group_size * 4
    groups = w.reshape(-1, group_size, 128)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / 15
    rounded = np.rint((groups - low) / step) * step + low
    assert np.linalg.norm(seen - w) < 0.96 * np.linalg.norm(rounded - groups)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_odd_values_stay_in_their_columns(format):
    w = normal(64, 40)
    w[:, 0], w[:, 1] = 0, 0.75
    w[:, 4:6] *= np.float32([1e-25, 1e25])
    run = Compiled(
        lambda x: x @ weight("w", 64, 40),
        (Dim("rows"), 64),
        weights={"w": w},
        quantize=evenly(format),
    )
    for rows in (1, 9):
        x = normal(rows, 64)
        (y,) = run(x)
        assert (y[:, 0] == 0).all()
        assert_close(y[:, 1], x.sum(1) * 0.75, 1e-5)
        for column in (4, 5, 6):
            assert_close(y[:, column], x @ dequantized(w[:, [column]], format)[:, 0], 1e-4)


@pytest.mark.parametrize("format", FORMATS)
def test_weights_shrink_as_operands_in_branches_and_in_convolutions(format):
    def model(x, images):
        multiply = compilation.as_subgraph(lambda x, w: x @ w)
        y = multiply(multiply(x, weight("a", 128, 128)), weight("b", 128, 128))
        c = weight("c", 128, 128)

        def step(state):
            count, x = state
            return count + 1, F.cond(count > 0, lambda x: multiply(x, c), lambda x: x, x)

        _, z = F.while_loop(lambda state: state[0] < 2, step, (F.asarray(0), x))
        return y, z, F.conv2d(images, weight("filters", 128, 32, 2, 2))

    w, x, images = normal(128, 128), normal(2, 128), normal(1, 32, 2, 2)
    weights = {"a": w, "b": w, "c": w, "filters": w.T.reshape(128, 2, 2, 32).transpose(0, 3, 1, 2)}
    run = Compiled(model, x.shape, images.shape, weights=weights, quantize=evenly(format))
    y, z, filtered = run(x, images)
    small = dequantized(w, format)
    assert_close(y, x @ small @ small, 1e-5)
    assert_close(z, x @ small, 1e-5)
    assert_close(filtered.ravel(), images.transpose(0, 2, 3, 1).ravel() @ small, 1e-5)
    assert stored_bytes(run) == 4 * BYTES[format] + ALIGNMENT  # The loop's first count.


@pytest.mark.parametrize("activations", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_a_tied_table_stays_16_bit_beside_the_head(format, activations):
    def model(tokens):
        table = weight("table", 128, 128, dtype="bfloat16")
        return F.astype(F.astype(table[tokens], activations) @ table.T, "float32")

    # Every group of 32 has the 16 levels that int4 holds exactly.
    levels = np.random.default_rng(0).permuted(np.tile(np.arange(-8, 8), (1024, 1)), axis=1)
    table = levels.reshape(128, 128).astype(DType.bfloat16.dtype)
    run = Compiled(
        model, TensorType("int64", [2]), weights={"table": table}, quantize=evenly(format)
    )
    wide = table.astype(np.float32)
    expected = wide[[3, 7]] @ dequantized(wide.T, format or "bfloat16")
    assert_close(run(np.array([3, 7]))[0], expected, 1e-5 if activations == "float32" else 2**-8)
    assert stored_bytes(run) == BYTES["bfloat16"] + BYTES[format or "bfloat16"]


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_joining_the_weights_of_one_operand_changes_no_result(format):
    weights = {
        "q": normal(75, 96),
        "k": normal(34, 96),
        "v": normal(40, 96),
        "kept": normal(64, 96),
    }
    request = evenly(format, skip=["kept"])

    def model(*xs):
        pairs = zip(xs * 4, weights.items(), strict=False)
        return [F.relu(x @ weight(name, *w.shape).T) for x, (name, w) in pairs]

    shape = Dim("rows"), 96
    joined = Compiled(model, shape, weights=weights, quantize=request)
    apart = Compiled(model, *[shape] * 4, weights=weights, quantize=request)
    assert stored_bytes(joined) < stored_bytes(apart)  # Only one last panel is filled up.
    for x in (normal(1, 96), normal(20, 96)):
        for actual, expected in zip(joined(x), apart(x, x, x, x), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_narrow_matrices_and_other_dtypes_stay_exact():
    def model(x):
        return x @ weight("narrow", 64, 8), F.astype(x, "float64") @ weight("wide", 64, 64, **f64)

    f64, x = {"dtype": "float64"}, normal(3, 64)
    weights = {"narrow": normal(64, 8), "wide": normal(64, 64, dtype=np.float64)}
    results = Compiled(model, x.shape, weights=weights, quantize="int4")(x)
    for result, w in zip(results, weights.values(), strict=True):
        assert_close(result, x.astype(np.float64) @ w)


class Block(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.down(self.up(x))


class Stack(nn.Module):
    def __init__(self):
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_sites_of_one_body_skip_different_weights():
    names = [f"layers.{i}.{part}.weight" for i in range(3) for part in ("up", "down")]
    weights, x = dict(zip(names, normal(6, 64, 64), strict=True)), normal(2, 64)
    request = Quantization("int8", skip=["layers.0.*", "*.2.down.weight"])
    run = compilation.compile(Stack(), weights, quantize=request)(x)
    expected = x.astype(np.float64)
    for position, w in enumerate(weights.values()):
        expected = expected @ (w.T if position in (0, 1, 5) else dequantized(w.T, "int8"))
    assert_close(run(x).to_numpy(), expected)


@pytest.mark.parametrize(
    ("request_of", "error", "message"),
    [
        (lambda: "int3", InvalidValueError, "no format"),
        (lambda: 8, InvalidTypeError, "not int"),
        (lambda: Quantization("int8", 32), InvalidValueError, "only int4"),
        (lambda: Quantization("int4", 48), InvalidValueError, "not 48"),
        (lambda: Quantization("int4", skip="layers.*"), InvalidTypeError, "list of glob"),
        (lambda: Quantization("int4", skip=["layer.*"]), InvalidValueError, "matches no weight"),
    ],
)
def test_bad_requests_are_refused(request_of, error, message):
    with pytest.raises(error, match=message):
        compilation.stage(Stack())(normal(2, 64)).compile(quantize=request_of())
