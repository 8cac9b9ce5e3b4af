"""Integer products in ONNX models are exact, for all values and zero points."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import stagec.onnx
from stagec import DType
from stagec.compiler import driver
from stagec.compiler.passes.dots import instruction_for
from stagec.errors import WeightError
from stagec.graph.access import program_of
from stagec.runtime.target import host_target, named_target
from tests.kernels.assembly import inner_loops
from tests.kernels.emulated_dots import emulate
from tests.kernels.test_dots import extremes
from tests.onnx.quantized_models import RANDOM, floats, model_of, run
from tests.onnx.texts import by_onnx_runtime, op_counts, parsed

sweep = pytest.mark.sweep


def summed_windows(x, w, group=1, strides=(), dilations=(), pads=()):
    """A convolution of integers in NumPy."""
    rank = x.ndim - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    axes = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    groups = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in groups], -1), -1, 1)


@pytest.mark.parametrize(
    ("left", "right", "a_shape", "b_shape", "a_zeros", "b_zeros"),
    [
        ("uint8", "uint8", (2, 9, 70), (70, 130), (), (130,)),
        pytest.param("int8", "int8", (2, 5, 33), (2, 33, 7), (2, 5, 1), (2, 1, 7), marks=sweep),
        pytest.param("uint8", "int8", (33,), (2, 33, 7), (1,), (7,), marks=sweep),
        pytest.param("int8", "uint8", (2, 5, 33), (33,), (), (), marks=sweep),
        pytest.param("uint8", "uint8", (3, 0), (0, 4), (), (), marks=sweep),
    ],
)
def test_matmuls_are_exact_with_any_zero_points(left, right, a_shape, b_shape, a_zeros, b_zeros):
    x, w = extremes(left, *a_shape), extremes(right, *b_shape)
    xz, wz = RANDOM.integers(1, 99, a_zeros, left), RANDOM.integers(1, 99, b_zeros, right)
    inputs = {"x": x, "xz": xz}
    model = model_of("y = MatMulInteger(x, w, xz, wz)", inputs, w=w, wz=wz)
    if x.ndim == 3 and w.ndim == 3:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(x)
    np.testing.assert_array_equal(
        run(model, inputs)[1][0], (x - xz.astype(int)) @ (w - wz.astype(int))
    )


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 128)])
def test_zero_points_that_vanish_leave_no_sums(dtype, zero):
    inputs = {"x": extremes("uint8", 3, 8)}
    weights = {"w": extremes(dtype, 8, 200), "wz": np.full(200, zero, dtype), "xz": np.uint8(0)}
    graph = stagec.onnx.load(model_of("y = MatMulInteger(x, w, xz, wz)", inputs, **weights))
    assert not op_counts(graph).keys() & {"Reduce", "Subtract"}


CONVOLUTIONS = [
    ((2, 3, 11, 12), (20, 3, 5, 5), {"strides": [2, 2], "pads": [2, 1, 2, 0]}),
    ((1, 16, 6, 7), (24, 8, 3, 3), {"group": 2, "pads": [1, 1, 1, 1]}),
    ((1, 40, 6, 7), (6, 20, 3, 2), {"group": 2, "pads": [1, 1, 0, 2], "dilations": [1, 2]}),
    ((1, 9, 7, 7), (9, 1, 3, 3), {"group": 9, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    ((1, 2, 20, 20), (2, 1, 17, 17), {"group": 2}),
    ((2, 1, 30), (8, 1, 3), {"strides": [3], "pads": [4, 0]}),
    ((1, 3, 9, 9), (8, 3, 3, 3), {"dilations": [2, 2], "pads": [2, 2, 2, 2]}),
    ((1, 10, 5, 5), (1, 10, 1, 1), {"strides": [2, 2]}),
    ((1, 6, 4, 5, 6), (8, 6, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    ((1, 2, 3, 3, 3, 3), (4, 2, 2, 2, 2, 2), {}),
    ((0, 12, 4, 4), (8, 12, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((1, 0, 4, 4), (3, 0, 2, 2), {}),
]


def check_convolution(x_shape, w_shape, attributes, left="uint8", right="uint8"):
    x, w = extremes(left, *x_shape), extremes(right, *w_shape)
    xz, wz = np.array(77, left), RANDOM.integers(0, 127, len(w), right)
    written = ", ".join(f"{name} = {value}" for name, value in {"group": 1, **attributes}.items())
    inputs = {"x": x, "xz": xz}
    model = model_of(f"y = ConvInteger<{written}>(x, w, xz, wz)", inputs, w=w, wz=wz)
    expected = summed_windows(x - xz.astype(int), (w.T - wz.astype(int)).T, **attributes)
    graph, (y,) = run(model, inputs)
    np.testing.assert_array_equal(y, expected)
    return graph, inputs, expected


@pytest.mark.parametrize("case", [CONVOLUTIONS[0], pytest.param(CONVOLUTIONS[2], marks=sweep)])
def test_convolutions_are_exact_and_export(case):
    graph, inputs, expected = check_convolution(*case)
    np.testing.assert_array_equal(by_onnx_runtime(stagec.onnx.to_model(graph), inputs)[0], expected)


@sweep
@pytest.mark.parametrize("threads", [2, 64])
@pytest.mark.parametrize("channels", [3, 16])
def test_images_of_any_size_are_convolved_with_weights_of_7_bits(channels, threads, monkeypatch):
    monkeypatch.setattr("stagec.support.config.threads_for_a_run", lambda: threads)
    w = np.clip(extremes("int8", 40, channels, 3, 3), -64, 64)
    text = f"""g (float[n, {channels}, h, w] x) => (q, zero, y) {{
        q, scale, zero = DynamicQuantizeLinear(x)
        y = ConvInteger<strides = [1, 2], pads = [1, 1, 1, 1]>(q, weight, zero) }}"""
    graph = stagec.onnx.load(parsed(text, weight=w))
    exported = stagec.onnx.to_model(graph)
    graph.finalize()
    for n, height, width in [(1, 1, 1), (2, 5, 4), (1, 57, 61)]:
        inputs = {"x": floats(n, channels, height, width)}
        q, zero, y = map(np.asarray, graph.run(inputs))
        expected = summed_windows(q - zero.astype(int), w, strides=[1, 2], pads=[1] * 4)
        np.testing.assert_array_equal(y, expected)
        np.testing.assert_array_equal(by_onnx_runtime(exported, inputs)[2], expected)


def test_all_operands_of_a_convolution_may_be_inputs():
    x, w = extremes("uint8", 1, 4, 5), extremes("uint8", 3, 4, 2)
    inputs = {"x": x, "w": w, "xz": np.array(5, np.uint8), "wz": np.array([200], np.uint8)}
    _, (y,) = run(model_of("y = ConvInteger(x, w, xz, wz)", inputs), inputs)
    np.testing.assert_array_equal(y, summed_windows(x.astype(int) - 5, w.astype(int) - 200))


@sweep
@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("instruction", "left", "right"),
    [
        (None, "int8", "uint8"),
        pytest.param("vpdpbusd", "int8", "int8", marks=pytest.mark.cpu_only),
        pytest.param("sdot", "uint8", "int8", marks=pytest.mark.cpu_only),
    ],
)
def test_convolutions_of_every_kind_are_exact(case, instruction, left, right, monkeypatch):
    if instruction:
        emulate(monkeypatch, instruction)
    check_convolution(*case, left, right)


def test_a_zero_point_that_has_become_a_constant_cannot_be_rebound():
    weights = {"w": extremes("int8", 4, 130), "zero": np.zeros(130, np.int8)}
    model = model_of('y = MatMulInteger(x, w, "", zero)', {"x": extremes("uint8", 1, 4)}, **weights)
    graph = stagec.onnx.load(model).copy()
    graph.bind_weights(weights)
    with pytest.raises(WeightError, match="the zero point 'zero' was 0 throughout"):
        graph.bind_weights(weights | {"zero": np.arange(130).astype(np.int8)})


@pytest.mark.cpu_only
@pytest.mark.parametrize("columns", [70, *(pytest.param(n, marks=sweep) for n in (5, 24))])
def test_weights_of_7_bits_are_exact_and_cannot_be_replaced_by_wider_ones(columns):
    w = np.clip(extremes("int8", 1602, columns), -64, 64)
    model = model_of("y = MatMulInteger(x, w)", {"x": extremes("uint8", 1, 1602)}, w=w)
    graph = stagec.onnx.load(model)
    graph.finalize()
    for rows in (1, 2, 3, 53):
        x = extremes("uint8", rows, 1602)
        np.testing.assert_array_equal(graph.run([x])[0], x.astype(int) @ w)
    wider = extremes("int8", *w.shape)
    if instruction_for(host_target(), DType.uint8, DType.int8) == "pmaddwd":
        with pytest.raises(WeightError, match="'w' has numbers beyond 7 bits"):
            graph.bind_weights({"w": wider})
    else:
        graph.bind_weights({"w": wider})
        np.testing.assert_array_equal(graph.run([x])[0], x.astype(int) @ wider)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("level", "columns"),
    [
        ("x86-64-v3", 96),
        *(
            pytest.param(f"x86-64-v{v}", n, marks=sweep)
            for v in (2, 3, 4)
            for n in (8, 24, 48, 256)
        ),
    ],
)
def test_weights_of_7_bits_are_multiplied_in_pairs_within_registers(level, columns):
    w = np.clip(extremes("int8", 256, columns), -64, 64)
    graph = stagec.onnx.load(
        model_of("y = MatMulInteger(x, w)", {"x": extremes("uint8", 1, 256)}, w=w)
    )
    module = program_of(graph, "test").staged()._program
    loops = inner_loops(driver.lower_to(module, "assembly", named_target(level)))
    paired = [loop for loop in loops if any("pmaddubsw" in line for line in loop.instructions)]
    assert paired
    assert not any(loop.stack_accesses for loop in paired)


def test_dynamic_quantization_is_that_of_the_reference():
    outputs = "y", "scale", "zero"
    model = model_of("y, scale, zero = DynamicQuantizeLinear(x)", {"x": floats(1, 300)}, outputs)
    graph, _ = run(model, {"x": floats(0, 300)})
    for x in (floats(70, 300), abs(floats(1, 300)), -abs(floats(2, 300))):
        expected = ReferenceEvaluator(model).run(None, {"x": x})
        for ours, theirs in zip(graph.run([x]), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    # Older references give zeros another scale than ONNX Runtime does.
    codes, scale, zero = map(np.asarray, graph.run([0 * floats(2, 300)]))
    assert (codes.any(), scale, zero) == (False, 1, 0)
    assert np.isnan(graph.run([np.full((1, 300), np.nan, np.float32)])[1])
