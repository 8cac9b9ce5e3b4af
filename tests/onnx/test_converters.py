"""Converters on dynamic sizes, which ONNX's own node tests do not have."""

import numpy as np
import pytest

import stagec.onnx
from stagec import UnsupportedError
from stagec.ir import dims
from tests.helpers import assert_close, sample
from tests.onnx.texts import assert_agrees, ints, parsed


@pytest.mark.parametrize("inverse", [0, 1])
def test_a_fourier_transform_of_any_length(inverse):
    model = parsed(f"g (float[b, n, 2] x) => (float[] y) {{ y = DFT<inverse = {inverse}>(x) }}")
    assert_agrees(model, [sample(2, 8, 2)], [sample(1, 5, 2)])


@pytest.mark.sweep
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("length", [1, 37, 400, 2 * 263, 2**17])
def test_a_long_transform_needs_no_table_of_its_squared_length(length, parts):
    text = f"g (double[b, {length}, {parts}] x) => (double[] y) {{ y = DFT(x) }}"
    graph, x = stagec.onnx.load(parsed(text)), sample(2, length, parts).astype(float)
    graph.finalize()
    ours = np.asarray(graph.run([x])[0]) @ [1, 1j]
    np.testing.assert_allclose(ours, np.fft.fft(x @ [1, 1j][:parts]), atol=1e-10)


@pytest.mark.parametrize("length", [4, 7, 12])
def test_a_real_signal_comes_back_from_half_of_its_spectrum(length):
    text = """g (float[n, 3, 1] x) => (float[] y) <int64 axis = {0}> {
        half = DFT<onesided = 1>(x, length, axis)
        y = DFT<onesided = 1, inverse = 1>(half, length, axis)
    }"""
    graph, x = stagec.onnx.load(parsed(text, 20, length=np.array(length))), sample(9, 3, 1)
    graph.finalize()
    assert_close(graph.run([x])[0], np.pad(x, [(0, 3), (0, 0), (0, 0)])[:length])


def test_a_spectrogram_has_as_many_frames_as_fit():
    text = "g (float[b, n, 1] x) => (float[] y) <int64 hop = {3}> { y = STFT(x, hop, window) }"
    assert_agrees(parsed(text, window=sample(8)), [sample(2, 30, 1)], [sample(1, 8, 1)])


def test_windows_are_folded_into_an_image_of_dynamic_size():
    text = """g (float[b, 12, n] x, float[h, w] like) => (float[] y) <int64[2] block = {3, 2}> {
        image = Shape(like)
        y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 1, 1]>(x, image, block)
    }"""
    assert_agrees(parsed(text), [sample(2, 12, 9), sample(5, 4)], [sample(1, 12, 10), sample(4, 6)])


def test_maxima_go_back_to_their_places():
    text = """g (float[b, 2, h, w] x) => (float[] y) {
        peaks, places = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(peaks, places)
    }"""
    assert_agrees(parsed(text), [sample(2, 2, 4, 6)], [sample(1, 2, 2, 2)])


@pytest.mark.parametrize(("opset", "mode"), [(11, "avg"), (16, "avg"), (16, "max")])
def test_regions_are_pooled_also_where_they_leave_the_image(opset, mode):
    text = f"""g (float[b, 3, h, w] x, float[n, 4] boxes, int64[n] images) => (float[] y) {{
        y = RoiAlign<mode = "{mode}", output_height = 2, output_width = 3, sampling_ratio = 2,
            spatial_scale = 0.5>(x, boxes, images)
    }}"""
    boxes = np.array([[1, 2, 9, 7], [-5, -3, 30, 17], [4, 4, 4.5, 4]], np.float32)
    assert_agrees(parsed(text, opset), [sample(2, 3, 6, 7), boxes, ints(1, 0, 1)])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    text = f"""g (float[1, 2, h, w] x) => (float[] y) <float[4] scales = {{1, 1, 2, 1.5}}> {{
        y = Upsample<mode = "{mode}">(x, scales)
    }}"""
    assert_agrees(parsed(text, 9), [sample(1, 2, 3, 4)])


def test_an_if_that_picks_a_shape_by_sizes_serves_all_sizes():
    """This is how PyTorch writes `x[:, -k:].squeeze(1)`."""
    text = """g (float[b, n] x) => (float[] y) <int64[1] one = {1}, int64[1] end = {9999}> {
        last = Slice(x, start, end, one)
        size = Shape<start = 1>(last)
        is_one = Equal(size, one)
        y = If(is_one) <
            then_branch = t () => (float[] a) { a = Squeeze(last, one) },
            else_branch = e () => (float[] b) { b = Identity(last) }
        >
    }"""
    assert_agrees(parsed(text, start=ints(-1)), [sample(2, 5)], [sample(3, 1)])
    assert_agrees(parsed(text, start=ints(-2)), [sample(2, 5)], [sample(2, 1)])


def _scaled_size(rounding, factor):
    text = f"""g (float[n] x) => (float[] y) {{
        size = Shape(x)  real = Cast<to = 1>(size)  scaled = Mul(real, factor)
        rounded = {rounding}(scaled)  shape = Cast<to = 7>(rounded)  y = ConstantOfShape(shape)
    }}"""
    return stagec.onnx.load(parsed(text, factor=np.array(factor, np.float32)))


@pytest.mark.parametrize("rounding", ["Floor", "Ceil", "Identity"])
def test_a_size_times_a_decimal_is_what_floats_give_or_is_left_to_the_run(rounding):
    sizes, late = np.arange(0, 3000, 5), []
    for factor in np.arange(1, 30, dtype=np.float32) / 10:
        (size,) = _scaled_size(rounding, factor).output_values()[0].type.shape
        if dims.is_late(size):
            late.append(factor)
            continue
        expected = (np.ceil if rounding == "Ceil" else np.floor)(sizes.astype(np.float32) * factor)
        assert [dims.evaluate(size, {"n": int(n)}) for n in sizes] == expected.tolist()
    assert len(late) < 8


def test_a_range_of_floats_counts_down_from_a_size():
    text = """g (float[n] x) => (float[] y) <float end = {0}, float step = {-2}> {
        size = Size(x)  start = Cast<to = 1>(size)  y = Range(start, end, step)
    }"""
    assert_agrees(parsed(text), [sample(5)], [sample(4)], [sample(0)])


@pytest.mark.parametrize(
    "body",
    ["y = Slice(x, many, many)", "y = GatherND(x, many)", "y = SplitToSequence(many)"],
)
def test_a_huge_declared_count_is_refused_before_it_is_unrolled(body):
    model = parsed(f"g (float[4] x, int64[1000000000] many) => (float[] y) {{ {body} }}")
    with pytest.raises(UnsupportedError, match="has 1000000000"):
        stagec.onnx.load(model)


def test_an_image_of_very_many_axes_is_not_sampled():
    inputs = f"float[1, 1{', 2' * 14}] x, float[1{', 1' * 14}, 14] grid"
    with pytest.raises(UnsupportedError, match="over 6 axes"):
        stagec.onnx.load(parsed(f"g ({inputs}) => (float[] y) {{ y = GridSample(x, grid) }}", 20))


@pytest.mark.parametrize("step", ["Expand(last, shape)", "Add(last, other)"])
def test_the_last_column_of_a_dynamic_axis_broadcasts(step):
    text = f"""g (float[b, n] x, float[c, b, 7] other) => (float[] y) {{
        last = Slice(x, minus, end, minus)  shape = Shape(other)  y = {step}
    }}"""
    model = parsed(text, minus=ints(-1), end=ints(2**63 - 1))
    assert_agrees(model, [sample(2, 5), sample(3, 2, 7)], [sample(1, 1), sample(1, 1, 7)])


@pytest.mark.parametrize("maybe", ["Optional(x)", "Optional<type = float[n]>()"])
def test_an_optional_chooses_a_branch(maybe):
    text = f"""g (float[n] x) => (float[] y) {{
        maybe = {maybe}  has = OptionalHasElement(maybe)
        y = If(has) <
            then_branch = t () => (float[] a) {{ a = OptionalGetElement(maybe) }},
            else_branch = e () => (float[] b) {{ b = Neg(x) }}
        >
    }}"""
    assert_agrees(parsed(text), [sample(3)])


@pytest.mark.parametrize("step", ["MatMul(first, other)", "PRelu(other, first)"])
def test_the_first_row_of_a_dynamic_batch_broadcasts(step):
    text = f"""g (float[b, 4, 4] x, float[c, 4, 4] other) => (float[] y) {{
        first = Slice(x, zero, one)  y = {step}
    }}"""
    assert_agrees(parsed(text, zero=ints(0), one=ints(1)), [sample(3, 4, 4), sample(5, 4, 4)])


@pytest.mark.parametrize(
    "body",
    [
        " ".join(
            f"a{i} = Sub(n{i}, three)  b{i} = Div(a{i}, two)  n{i + 1} = Add(b{i}, one)"
            for i in range(4)
        ),
        "a = Cast<to = 1>(n0)  b = Neg(a)  c = Min(b, least)  d = Neg(c)  n4 = Cast<to = 7>(d)",
    ],
    ids=["lengths after convolutions", "a minimum of floats"],
)
def test_sizes_are_followed_through(body):
    text = f"g (float[n] x) => (float[] y) {{ n0 = Shape(x)  {body}  y = ConstantOfShape(n4) }}"
    model = parsed(text, one=ints(1), two=ints(2), three=ints(3), least=np.array(-7.5, np.float32))
    assert_agrees(model, *([sample(n)] for n in (0, 2, 9, 300)))


@pytest.mark.parametrize("alpha", [2.0, -3.0])
def test_celu(alpha):
    model = parsed(f"g (float[n] x) => (float[] y) {{ y = Celu<alpha = {alpha}>(x) }}")
    assert_agrees(model, [sample(20)])


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63)])
def test_a_slice_with_the_largest_step_takes_one_element(step):
    text = "g (float[3, n] x) => (float[] y) { y = Slice(x, one, step, one, step) }"
    model = parsed(text, one=ints(1), step=ints(step))
    assert_agrees(model, *([sample(3, n)] for n in (0, 1, 40)))
