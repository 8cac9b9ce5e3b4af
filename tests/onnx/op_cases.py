"""Uses of every op, in ONNX's text format. Each holds in the opsets that accept it.

A name in `FED` is an input, and one in `STORED` an initializer. So is a number or a list among a
node's inputs. The names that begin with `y` are the outputs.
"""

import json
import re

import numpy as np
import onnx

from stagec.onnx import InvalidModelError
from stagec.onnx.importer.validation import check_node
from tests.helpers import sample

_LAST, _FIRST = 2**63 - 1, -(2**63)


def _unsigned(*shape):
    return (sample(*shape, dtype="uint8") * 25).astype(np.uint8)


FED = {
    "x": sample(2, 4, 6) * 2,
    "other": sample(2, 4, 6, seed=1),
    "row": sample(6),
    "column": sample(4, 1),
    "matrix": sample(4, 6),
    "unit": np.tanh(sample(2, 4, 6)) * np.float32(0.9),
    "large": np.abs(sample(2, 4, 6)) + 1,
    "image": sample(2, 4, 6, 7),
    "volume": sample(2, 4, 3, 5, 6),
    "grid": sample(2, 3, 5, 2),
    "grid3": sample(2, 3, 2, 2, 3),
    "theta": sample(2, 2, 3),
    "theta3": sample(3, 3, 4),
    "boxes": np.float32([[1, 2, 9, 7], [-5, -3, 30, 17], [4, 4, 4.5, 4]]),
    "squares": sample(2, 3, 3),
    "offsets": sample(2, 12, 4, 6),
    "regions": np.float32([[0, 1, 0, 5, 4], [1, 0, 2, 6, 5]]),
    "corners": np.float32([[[0, 0, 2, 2], [0, 1, 2, 2], [3, 3, 5, 4]]]),
    "scores": np.float32([[[0.5, 0.75, 0.25], [1, 0.5, 0.75]]]),
    "heads": sample(2, 4, 3, 8),
    "keys": sample(2, 2, 5, 8),
    "values": sample(2, 2, 5, 8, seed=1),
    "news": sample(2, 2, 2, 8),
    "square": sample(2, 3, 4, 6),
    "signal": sample(2, 16, 1),
    "steps": sample(5, 2, 3),
    "special": np.float32([np.inf, -np.inf, np.nan, 0, -1.5, 2.5]),
    "truth": sample(2, 4, 6, dtype="bool"),
    "flags": sample(6, dtype="bool"),
    "visible": np.tri(3, 5, 1, dtype=bool),
    "yes": np.array(True),
    "whole": sample(4, 6, dtype="int32"),
    "divisor": np.int32([1, -2, 3, -4, 5, 7]),
    "bytes": _unsigned(4, 6),
    "byte_row": _unsigned(6),
    "byte_image": _unsigned(2, 4, 6, 7),
    "shifts": np.uint8([0, 1, 2, 3, 5, 7]),
    "labels": np.abs(sample(2, 6, dtype="int64")) % 4,
    "places": np.int64([[3, 0, 1, 2, 2, 0], [1, 2, 0, 3, 0, 1]]),
    "lengths": np.int32([3, 0]),
    "pair": np.int64([3, 1]),
}
STORED = {
    "gain": sample(4),
    "bias": sample(4, seed=1),
    "spread": np.abs(sample(4, seed=2)) + 1,
    "per_group": sample(2),
    "per_element": np.abs(sample(4, 6, seed=3)) + 1,
    "weights": sample(6, 5),
    "experts": sample(4, 6, 3),
    "filters": sample(4, 2, 3, 2),
    "filters1": sample(4, 4, 3),
    "filters3": sample(4, 4, 2, 2, 3),
    "depthwise": sample(4, 1, 3),
    "updates": sample(2, 6),
    "angles": sample(2, 3, 4),
    "half": np.float32(0.5),
    "minus": np.float32(-0.25),
    "step": np.float32(1 / 32),
    "zero": np.uint8(120),
    "zeros": np.uint8([120]),
    "byte_weights": _unsigned(6, 5),
    "byte_filters": _unsigned(3, 4, 2, 2),
    "tuples": np.int64([[1, 2], [0, 3]]),
    "true": np.array(True),
    "none": np.zeros(0, np.int64),
    "nothing": np.zeros(0, np.float32),
    **{f"w{n}": sample(2, 4 * n, 3) / 2 for n in (1, 3, 4)},
    **{f"r{n}": sample(2, 4 * n, 4) / 2 for n in (1, 3, 4)},
    **{f"b{n}": sample(2, 8 * n) / 2 for n in (1, 3, 4)},
    "state": sample(2, 2, 4),
    "peepholes": sample(2, 12),
}


def _each(ops, *forms):
    return [form.replace("OP", op) for op in ops.split() for form in forms]


_ELEMENTWISE = [
    *_each(
        "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish "
        "Identity LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
        "Softsign Swish Tanh ThresholdedRelu",
        "y = OP(x)",
    ),
    *_each("Acos Asin Atanh Tan Log1p", "y = OP(unit)"),
    *_each("Acosh Log Reciprocal Sqrt", "y = OP(large)"),
    *_each("Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu", "y = OP<alpha = 0.3>(x)"),
    *_each("Add Sub Mul Div Greater GreaterOrEqual Less LessOrEqual", "y = OP(x, row)"),
    *_each(
        "Add Sub Mul Div Mod Equal Max BitwiseAnd BitwiseOr BitwiseXor", "y = OP(whole, divisor)"
    ),
    *_each("Max Min Mean Sum", "y = OP(x, other, unit)", "y = OP(x)"),
    *_each("And Or Xor", "y = OP(truth, flags)"),
    *_each("IsNaN IsInf", "y = OP(special)"),
    *_each("SwiGLU GeGLU", "y = OP(x, other)"),
    *_each("LEFT RIGHT", 'y = BitShift<direction = "OP">(bytes, shifts)'),
    "y = Shrink<lambd = 1.5, bias = 0.5>(whole)",
    "y = Shrink<lambd = 30.0, bias = 2.0>(bytes)",
    'y = Gelu<approximate = "tanh">(x)',
    "y = IsInf<detect_negative = 0>(special)",
    "y = Not(truth)",
    "y = BitwiseNot(whole)",
    "y = Mod<fmod = 1>(x, large)",
    "y = Mod<fmod = 1>(whole, divisor)",
    "y = Pow(large, row)",
    "y = Pow(x, 3)",
    "y = PRelu(x, column)",
    "y = Where(flags, x, other)",
    "y = Clip<min = -0.5, max = 1.0>(x)",
    "y = Clip(x, minus, half)",
    "y = Clip(x, , half)",
    "y = Clip(half, [-1.0], [0.25])",
    "y = Cast<to = 6>(x)",
    "y = Cast<to = 9>(whole)",
    "y = CastLike(whole, x)",
    "y = Dropout(x)",
]
_REDUCTIONS = [
    *_each(
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum "
        "ReduceSumSquare",
        "y = OP(large)",
        "y = OP<axes = [0, 2], keepdims = 0>(large)",
        "y = OP<keepdims = 0>(large, [-1])",
        "y = OP(large, none)",
    ),
    "y = ReduceProd<axes = [1]>(x)",
    "y = ReduceProd(x, [1])",
    "y = ReduceSum<noop_with_empty_axes = 1>(x, none)",
    "y = ReduceSum<axes: ints = []>(x)",
    *_each("ArgMax ArgMin", "y = OP<axis = 1>(x)", "y = OP<select_last_index = 1>(whole)"),
    *_each("Softmax LogSoftmax Hardmax", "y = OP(x)", "y = OP<axis = 1>(x)"),
    *_each("CumSum CumProd", "y = OP(x, 1)", "y = OP<exclusive = 1, reverse = 1>(x, -1)"),
    "y = LogCumSumExp<axis = 1>(x)",
    "y, y1 = TopK<k = 2, axis = 1>(x)",
    "y, y1 = TopK(x, [3])",
    "y, y1 = TopK<largest = 0, axis = 1>(x, [1])",
    *_each(
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        "y = OP(x, labels)",
        'y = OP<ignore_index = 1, reduction = "none">(x, labels, spread)',
    ),
]
_NORMS = [
    "y = BatchNormalization(image, gain, bias, gain, spread)",
    "y = BatchNormalization<spatial = 0>(x, per_element, per_element, per_element, per_element)",
    "y, y1, y2 = BatchNormalization<training_mode = 1>(x, gain, bias, gain, spread)",
    "y = InstanceNormalization(image, gain, bias)",
    "y = GroupNormalization<num_groups = 4>(image, gain, bias)",
    "y = GroupNormalization<num_groups = 2, stash_type = 1>(image, gain, bias)",
    "y = LayerNormalization(x, row, row)",
    "y, y1, y2 = LayerNormalization<axis = 1>(x, per_element)",
    "y = RMSNormalization(x, row)",
    "y = MeanVarianceNormalization(image)",
    "y = MeanVarianceNormalization<axes = [1, 2]>(x)",
    *_each("1 2", "y = LpNormalization<p = OP, axis = 1>(x)"),
    "y = LRN<size = 3, alpha = 0.1>(image)",
]
_PADDINGS = (
    'auto_pad="" auto_pad="SAME_UPPER" auto_pad="SAME_LOWER" auto_pad="VALID" pads=[1,0,1,1]'
)
_WINDOWS = [
    *_each(
        _PADDINGS,
        "y = Conv<OP, group = 2, strides = [2, 1]>(image, filters, bias)",
        "y = ConvTranspose<OP, group = 2, strides = [2, 2]>(image, filters, bias)",
        "y = ConvInteger<OP>(byte_image, byte_filters, zero, zero)",
        "y = MaxPool<OP, kernel_shape = [3, 2], strides = [2, 2]>(image)",
        "y = AveragePool<OP, kernel_shape = [3, 2], strides = [2, 2]>(image)",
        "y = LpPool<OP, kernel_shape = [3, 2], strides = [2, 2]>(image)",
    ),
    "y = Conv<dilations = [2]>(x, filters1)",
    "y = Conv<pads = [1, 0, 1, 0, 1, 1]>(volume, filters3)",
    "y = ConvTranspose<strides = [3], dilations = [2], output_padding = [1]>(x, filters1)",
    "y = ConvTranspose<strides = [2], output_shape = [12]>(x, filters1)",
    "y = ConvTranspose<strides = [4], dilations = [6]>(x, filters1)",
    "y = ConvTranspose<strides = [2], group = 4>(x, depthwise)",
    "y = ConvTranspose<strides = [4], pads = [2, 1]>(x, filters1)",
    "y = ConvTranspose<strides = [1, 2, 2]>(volume, filters3)",
    "y = QLinearConv(byte_image, step, zero, byte_filters, step, zero, half, zero)",
    "y, y1 = CausalConvWithState(x, depthwise)",
    *_each(
        "MaxPool AveragePool LpPool",
        'y = OP<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1, auto_pad = "">(image)',
        "y = OP<kernel_shape = [2], strides = [2], dilations = [2], ceil_mode = 1>(x)",
        "y = OP<kernel_shape = [2, 2, 3]>(volume)",
    ),
    *_each(
        "dilations=[2] pads=[1,1] pads=[1,0],dilations=[3]",
        "y = AveragePool<OP, kernel_shape = [2], strides = [2], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
    ),
    "y, y1 = MaxPool<kernel_shape = [2, 3], storage_order = 1>(image)",
    "peaks, at = MaxPool<kernel_shape = [2], strides = [2]>(x) "
    "y = MaxUnpool<kernel_shape = [2], strides = [2]>(peaks, at)",
    *_each("GlobalAveragePool GlobalMaxPool GlobalLpPool", "y = OP(image)"),
    "y = Col2Im(x, [3, 4], [2, 2])",
]
_SAMPLING = [
    *_each(
        "nearest linear",
        'y = Upsample<mode = "OP", scales = [1.0, 1.0, 1.5, 2.2]>(image)',
        'y = Upsample<mode = "OP">(image, [1.0, 1.0, 1.5, 2.2])',
        'y = Resize<mode = "OP">(image, [1.0, 1.0, 0.6, 2.2])',
    ),
    *_each(
        "nearest linear cubic",
        'y = Resize<mode = "OP">(image, nothing, [1.0, 1.0, 0.6, 2.2])',
        'y = Resize<mode = "OP">(image, nothing, [1.0, 1.0, 1.1, 1.1])',
        'y = Resize<mode = "OP", axes = [2, 3]>(image, , , [9, 4])',
        'y = Resize<mode = "OP", coordinate_transformation_mode = "tf_crop_and_resize", '
        "extrapolation_value = 7.0>(image, [0.0, 0.0, 0.2, -0.3, 1.0, 1.0, 0.9, 1.2], , "
        "[2, 4, 5, 9])",
    ),
    *_each("linear cubic", 'y = Resize<mode = "OP", antialias = 1>(image, , [1.0, 1.0, 0.5, 0.6])'),
    'y = Resize<mode = "linear", antialias = 1>(image, , [1.0, 1.0, 0.5, 1.1])',
    'y = Resize<axes: ints = [], nearest_mode = "">(image, , [1.0, 1.0, 2.0, 0.6])',
    *_each(
        "zeros border reflection",
        'y = GridSample<padding_mode = "OP">(image, grid)',
        'y = GridSample<padding_mode = "OP", mode = "nearest", align_corners = 1>(image, grid)',
    ),
    "y = GridSample(volume, grid3)",
    *_each(
        "0 1",
        "y = AffineGrid<align_corners = OP>(theta, [2, 1, 42, 7])",
        "y = AffineGrid<align_corners = OP>(theta3, [3, 1, 2, 3, 4])",
    ),
    *_each(
        "avg max",
        'y = RoiAlign<mode = "OP", output_height = 2, output_width = 3, sampling_ratio = 2, '
        "spatial_scale = 0.5>(image, boxes, [1, 0, 1])",
    ),
]
_LAYOUT = [
    "y = Reshape(x, [0, -1, 3])",
    *_each("0 2 3", "y = Flatten<axis = OP>(x)"),
    "y = Squeeze<axes = [1]>(column)",
    "y = Squeeze(column, [-1])",
    "y = Squeeze(column, none)",
    "y = Unsqueeze<axes = [0, 3]>(x)",
    "y = Unsqueeze(x, [-1, 1])",
    "y = Transpose(x)",
    "y = Transpose<perm = [1, 0, 2]>(x)",
    "y = Expand(column, [2, 1, 3])",
    "y = Tile(x, [1, 2, 3])",
    "y = Concat<axis = 1>(x, other, x)",
    "y, y1 = Split<axis = 2>(x)",
    "y, y1 = Split<axis = 2, split = [1, 5]>(x)",
    "y, y1, y2 = Split<axis = 2>(x, [1, 0, 5])",
    "y, y1, y2 = Split<axis = 3, num_outputs = 3>(image)",
    *_each(
        "constant reflect edge",
        'y = Pad<mode = "OP", pads = [0, 1, 2, 0, 2, 1]>(x)',
        'y = Pad<mode = "OP">(x, [0, 1, -1, 0, 2, 1], half)',
    ),
    'y = Pad<mode = "wrap">(x, [2, 1], , [-1])',
    "y = CenterCropPad<axes = [1, 2]>(x, [7, 3])",
    "y = DepthToSpace<blocksize = 2>(image)",
    'y = DepthToSpace<blocksize = 2, mode = "CRD">(image)',
    "y = SpaceToDepth<blocksize = 2>(square)",
    *_each(f"-1 {2**40} {-(2**40)}", "y = Trilu(x, OP)", "y = Trilu<upper = 0>(x, OP)"),
    f"y = Slice<starts = [1, -3], ends = [3, {_LAST}], axes = [1, 2]>(x)",
    "y = Slice(x, [0, 1], [1, -1])",
    *_each(f"2 {2**31} {2**60} {_LAST}", f"y = Slice(x, [1], [{_LAST}], [2], [OP])"),
    *_each(f"-2 {-(2**60)} {_FIRST}", f"y = Slice(x, [{_LAST}], [{_FIRST}], [1], [OP])"),
    f"y = Slice(x, [-1], [{_LAST}], [1], [-1])",
    f"y = Slice(x, [{_FIRST}], [{_FIRST}], [1], [-1])",
    "y = Gather<axis = 1>(x, labels)",
    "y = GatherElements(matrix, places)",
    "y = GatherND(x, tuples)",
    *_each("Scatter ScatterElements", "y = OP(matrix, places, updates)"),
    'y = ScatterElements<reduction = "max">(matrix, labels, updates)',
    "y = ScatterND(x, tuples, updates)",
    'y = ScatterND<reduction = "">(x, tuples, updates)',
    'y = ScatterND<reduction = "add">(x, tuples, updates)',
    "y = TensorScatter(keys, news, pair)",
    "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, pair)",
]
_CREATION = [
    "c = Constant<value = float[2] {1.0, 2.0}>() y = Neg(c)",
    "y = Constant<value_ints = [1, 2]>()",
    "s = Shape(x) y = ConstantOfShape<value = int32[1] {7}>(s)",
    f"y = Shape<start = {_FIRST}, end = -1>(x)",
    "y = Shape(x)",
    "y = Size(x)",
    "y = Range(10, -3, -4)",
    "y = Range(minus, half, step)",
    f"y = Range(1, 9, {2**62})",
    *_each(f"1 {2**40}", "y = EyeLike<k = OP>(matrix)"),
    "y = OneHot<axis = 1>(labels, 3, per_group)",
    "y = OneHot([-1, 2, 9], 3, [0.0, 1.0])",
    *_each("HannWindow HammingWindow BlackmanWindow", "y = OP(9)", "y = OP<periodic = 0>(8)"),
]
_PRODUCTS = [
    "y = MatMul(x, weights)",
    "y = MatMul(row, weights)",
    "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(matrix, per_element, column)",
    "y = Gemm<transA = 1>(matrix, per_element)",
    'y = Einsum<equation = "bij,bkj->bik">(x, other)',
    "y = GroupedMatMul(updates, experts, tuples)",
    "y = MatMulInteger(bytes, byte_weights, zero, zero)",
    "y = MatMulInteger(byte_row, byte_weights, zeros, zeros)",
    "y = MatMulInteger(byte_row, byte_row, zeros, zeros)",
    "y = QLinearMatMul(bytes, step, zero, byte_weights, step, zero, half, zero)",
    "y = QLinearMatMul(byte_row, [0.01], zeros, byte_weights, [0.02], zeros, [0.3], zeros)",
    "y = QuantizeLinear(x, step, zero)",
    "y = DequantizeLinear(bytes, step, zero)",
    "y = DequantizeLinear<axis = 0>(bytes, spread)",
    "y, y1, y2 = DynamicQuantizeLinear(x)",
    "y = Pack<bits = 3>(shifts)",
    "y = Unpack<bits = 4>(bytes, 12)",
    "y = BitCast<to = 12>(whole)",
    "y = Compress<axis = 2>(x, flags)",
    "y = NonZero(truth)",
    "y, y1, y2, y3 = Unique<sorted = 0>(labels)",
    "y = Det(squares)",
    "y = DeformConv<group = 2>(image, filters, offsets)",
    "y = MaxRoiPool<pooled_shape = [2, 3]>(image, regions)",
    "y = NonMaxSuppression(corners, scores, [3], [0.3])",
    "y = MelWeightMatrix(8, 16, 8192, 0.0, 4096.0)",
    'y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2, '
    "max_skip_count = 1, ngram_counts = [0, 2], ngram_indexes = [0, 1, 2], "
    "pool_int64s = [0, 2, 1, 2]>(places)",
    "y = DFT(signal)",
    "y = DFT<onesided = 1>(signal, 12)",
    "y = STFT(signal, 3, row)",
    "y = Attention(heads, keys, values, visible)",
    "y = Attention<is_causal = 1, softcap = 2.0>(heads, keys, values)",
    "y, y1, y2 = Attention(heads, news, news, , keys, values)",
    "y = Attention(heads, keys, values, , , , pair)",
    "y = RotaryEmbedding(heads, angles, angles)",
    'y, y1 = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">'
    "(unit, other, unit)",
]
_BOTH_WAYS = 'hidden_size = 4, direction = "bidirectional"'
_STEP = "(float[] s, float[] r) => (float[] t, float[] u) { t = Add(s, r) u = Neg(t) }"
_CONTROL = [
    f"y, y1 = RNN<{_BOTH_WAYS}>(steps, w1, r1, b1, lengths, state)",
    f"y, y1 = GRU<{_BOTH_WAYS}, linear_before_reset = 1>(steps, w3, r3, b3, lengths, state)",
    f"y, y1 = GRU<{_BOTH_WAYS}>(steps, w3, r3)",
    f"y, y1, y2 = LSTM<{_BOTH_WAYS}>(steps, w4, r4, b4, lengths, state, state, peepholes)",
    "y = If(yes) <then_branch = a () => (float[] t) { t = Neg(x) }, "
    "else_branch = b () => (float[] e) { e = Abs(x) }>",
    *_each(
        "5,true 5, ,true ,",
        "y = Loop(OP, x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t) { "
        "t = Add(s, row) now = Cast<to = 1>(i) again = Less(now, 1.5) }>",
    ),
    "y, y1 = Loop(3, , x) <body = b (int64 i, bool on, float[] s) => "
    "(bool again, float[] t, float[] u) { t = Add(s, row) u = Neg(t) again = Identity(on) }>",
    "y, y1 = Scan(row, matrix) <num_scan_inputs = 1, scan_input_directions = [1], "
    f"body = b {_STEP}>",
    f"y, y1 = Scan(, updates, x) <num_scan_inputs = 1, body = b {_STEP}>",
    f"y, y1 = Scan(pair, updates, x) <num_scan_inputs = 1, directions = [1], body = b {_STEP}>",
    "s = SequenceConstruct(x, other) t = SequenceInsert(s, unit, 1) u = SequenceErase(t, 0) "
    "y = SequenceAt(u, -1) y1 = SequenceLength(u)",
    "s = SequenceEmpty() t = SequenceInsert(s, [1.0, 2.0]) y = ConcatFromSequence<axis = 0>(t)",
    "s = SplitToSequence<axis = 2>(x, [2, 4]) y = ConcatFromSequence<axis = 2>(s)",
    "s = SequenceConstruct(x, other) "
    "t = SequenceMap(s) <body = b (float[] e) => (float[] f) { f = Neg(e) }> y = SequenceAt(t, 1)",
    "o = Optional(x) y = OptionalHasElement(o) y1 = OptionalGetElement(o)",
]
CASES = [
    *_ELEMENTWISE, *_REDUCTIONS, *_NORMS, *_WINDOWS, *_SAMPLING, *_LAYOUT, *_CREATION, *_PRODUCTS,
    *_CONTROL,
]  # fmt: skip

_CALL = re.compile(r"(?<=[\w>])\(([^()]*)\)")
_LITERAL = re.compile(r"\[[^\]]*\]|(?<!\w)-?[\d.]+")
_FLOAT_NAMES = {"float32": "float", "float64": "double"}


def ops_in(case):
    return set(re.findall(r"= ([A-Z]\w*)", case))


def feeds_of(case, dtype):
    """The inputs of a case, with `dtype` for its floats."""
    return _named_in(case, FED, dtype)


def _named_in(case, arrays, dtype):
    names = {name for call in _CALL.findall(case) for name in re.findall(r"\w+", call)}
    chosen = {name: np.asarray(x) for name, x in arrays.items() if name in names}
    return {name: x.astype(dtype) if x.dtype == np.float32 else x for name, x in chosen.items()}


def model_of(case, opset, dtype=np.float32, is_dynamic=False):
    """The model of a case, with the types of its outputs; None if the opset does not have it."""
    stored = _named_in(case, STORED, dtype)

    def store(literal):
        number = np.float32 if "." in literal[0] else np.int64
        stored[name := f"literal{len(stored)}"] = np.array(json.loads(literal[0]), number)
        return name

    nodes = _CALL.sub(lambda call: _LITERAL.sub(store, call[0]), case)
    name = np.dtype(dtype).name
    nodes = nodes.replace("float[]", f"{_FLOAT_NAMES.get(name, name)}[]")
    outputs = ", ".join(re.findall(r"\by\d?\b", case))
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g () => ({outputs}) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for name, x in feeds_of(case, dtype).items():
        shape = [f"n{size}" if is_dynamic and size > 1 else size for size in x.shape]
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in stored.items())
    try:
        for node in model.graph.node:
            schema = onnx.defs.get_schema(node.op_type, opset)
            check_node(schema, node, {attribute.name: attribute for attribute in node.attribute})
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.defs.SchemaError, InvalidModelError, onnx.shape_inference.InferenceError):
        return None
