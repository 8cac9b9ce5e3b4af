"""Resizing and sampling: which elements are read, and how many results there are."""

import numpy as np
import pytest

import stagec.onnx
from stagec import Dim
from stagec.ir import dims
from stagec.onnx.importer.size_arithmetic import floor_of_product
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, by_onnx_runtime, ints, parsed

_TRANSFORMS = [
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "tf_half_pixel_for_nn",
]
_SCALES = [1 / 3, 0.1, 0.2, 0.4, 0.7, 1.1, 1.3, 2.5, 512 / 1777]


def _run(text, *inputs, opset=19, **weights):
    graph = stagec.onnx.load(parsed(text, opset, **weights))
    graph.finalize()
    return [y.to_numpy() for y in graph.run(inputs)]


def test_a_third_is_every_third_element():
    text = """g (float[30] x) => (float[] y) { y = Resize<mode = "nearest",
        nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , scale) }"""
    x = np.arange(30, dtype=np.float32)
    assert_close(_run(text, x, scale=np.float32([1 / 3]))[0], x[::3])


@pytest.mark.sweep
@pytest.mark.parametrize("transform", _TRANSFORMS)
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_picks_what_onnx_runtime_does(transform, rounding):
    resize = f'Resize<nearest_mode = "{rounding}", coordinate_transformation_mode = "{transform}">'
    nodes = " ".join(f"y{i} = {resize}(x, , scale{i})" for i in range(len(_SCALES)))
    outputs = ", ".join(f"float[] y{i}" for i in range(len(_SCALES)))
    text = f"""g (float[n] x, float[m] like) => ({outputs}, float[] z) {{
        {nodes}  size = Shape(like)  z = {resize}(x, , , size) }}"""
    model = parsed(text, 19, **{f"scale{i}": np.float32([x]) for i, x in enumerate(_SCALES)})
    sizes = [(n, 1 + n * 7 % 53) for n in (*range(10, 100), 1777)]
    assert_agrees(model, *([np.arange(n, dtype=np.float32), sample(m)] for n, m in sizes))


@pytest.mark.parametrize("scale", [*_SCALES, 2.1, 10 / 3, 2**0.5])
def test_a_scaled_size_is_that_of_float32_whether_fixed_or_dynamic(scale):
    factor, sizes = np.float32(scale), [*range(0, 1000, 10), 3, 1777, 30_000]
    formula = floor_of_product(Dim("n"), factor)
    expected = [int(np.float32(n) * factor) for n in sizes]
    assert [floor_of_product(n, factor) for n in sizes] == expected
    assert [dims.evaluate(formula, {"n": n}) for n in sizes] == expected


@pytest.mark.parametrize("size", ["90", "n"])
def test_ninety_scaled_linearly_has_one_size(size):
    text = f'g (float[1, {size}] x) => (float[] y) {{ y = Resize<mode = "linear">(x, , scales) }}'
    graph = assert_agrees(parsed(text, scales=np.float32([1, 1.3])), [sample(1, 90)])
    assert graph.run([sample(1, 90)])[0].shape == (1, 116)


def test_a_tap_without_weight_hides_an_infinity():
    text = """g (float[4] x) => (float[] y) {
        y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , size)
    }"""
    (y,) = _run(text, np.float32([1, np.inf, 3, -np.inf]), size=ints(7))
    assert y.tolist() == [1, np.inf, np.inf, np.inf, 3, -np.inf, -np.inf]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_sample_outside_an_infinite_image_is_zero(mode):
    text = f"""g (float[1, 1, 3, 3] x, float[1, 1, 4, 2] grid) => (float[] y) {{
        y = GridSample<mode = "{mode}">(x, grid) }}"""
    grid = np.float32([[[[5, 0], [0, -5], [-9, 9], [np.inf, 0]]]])
    (y,) = _run(text, np.full((1, 1, 3, 3), np.inf, np.float32), grid, opset=20)
    assert y.ravel().tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_outside_an_infinite_image_is_zero(mode):
    text = f"""g (float[1, 1, 3, 3] x, float[1, 4] box) => (float[] y) {{
        y = RoiAlign<mode = "{mode}", sampling_ratio = 2>(x, box, first) }}"""
    image, box = np.full((1, 1, 3, 3), np.inf, np.float32), np.float32([[9, 0, 12, 2]])
    assert _run(text, image, box, first=ints(0))[0].item() == 0


@pytest.mark.parametrize(
    "settings",
    [
        "pads = [1, 0, 2, 1]",
        "dilations = [3, 1], group = 2",
        "strides = [2, 4], dilations = [2, 3], output_padding = [1, 3]",
    ],
)
def test_a_transposed_convolution_multiplies_no_padding(settings):
    text = f"g (float[1, 2, h, w] x) => (float[] y) {{ y = ConvTranspose<{settings}>(x, k) }}"
    k = np.arange(24, dtype=np.float32).reshape(2, 2, 3, 2)
    k[0, 0, 0, 1] = np.inf
    x = np.arange(1, 41, dtype=np.float32).reshape(1, 2, 4, 5)
    assert_agrees(parsed(text, k=k), [x], [x[:, :, :2, :1]])


def test_an_infinite_filter_reaches_only_the_outputs_of_its_tap():
    text = "g (float[1, 2, n] x) => (float[] y) { y = ConvTranspose<strides = [2]>(x, w) }"
    w, x = np.ones((2, 1, 3), np.float32), np.ones((1, 2, 3), np.float32)
    w[0, 0, 1] = np.inf
    assert np.isinf(by_onnx_runtime(parsed(text, w=w), {"x": x})[0]).sum() == 3
    assert_agrees(parsed(text, w=w), [x])


def test_a_size_that_the_model_scales_itself_rounds_as_float32():
    text = """g (float[n] x) => (float[] y) { s = Shape(x)  f = Cast<to = 1>(s)  p = Mul(f, scale)
        w = Floor(p)  size = Cast<to = 7>(w)  y = Resize(x, , , size) }"""
    calls = ([np.arange(n, dtype=np.float32)] for n in (10, 30, 90, 91, 1000))
    assert_agrees(parsed(text, scale=np.float32([1.3])), *calls)
