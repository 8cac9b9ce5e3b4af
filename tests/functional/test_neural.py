"""Activations, norms, attention, convolution and pooling, against their definitions."""

import itertools
import math

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from tests.helpers import case, check_all, sample


def against(oracle, function, *arrays, **options):
    return case(
        lambda xp, *xs: function(*xs, **options), *arrays, oracle=lambda *xs: oracle(*xs, **options)
    )


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations_and_norms(dtype):
    x, weight, bias = sample(3, 9, dtype=dtype), sample(9, dtype=dtype), sample(1, 9, dtype=dtype)
    cases = [
        against(lambda x: 1 / (1 + np.exp(-x)), F.sigmoid, x),
        against(lambda x: x / (1 + np.exp(-x)), F.silu, x),
        against(lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, F.gelu, x),
        against(softmax, F.softmax, x, axis=0),
        against(lambda x: np.log(softmax(x, -1)), F.log_softmax, x),
        against(rms_norm, F.rms_norm, x, weight, eps=0.1),
        against(layer_norm, F.layer_norm, x, weight, bias, eps=0.1),
    ]
    check_all(cases, symbolic=True)


def attention(q, k, v, mask=True, causal=False, scale=None, kv_length=None):
    result = np.zeros((*q.shape[:3], v.shape[3]))
    lengths = np.broadcast_to(k.shape[2] if kv_length is None else kv_length, len(q))
    mask = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    for row, head, query in np.ndindex(q.shape[:3]):
        seen = max(lengths[row] - (q.shape[2] - 1 - query if causal else 0), 0)
        keys, values = (x[row, head * k.shape[1] // q.shape[1], :seen] for x in (k, v))
        scores = keys @ q[row, head, query] * (scale or q.shape[3] ** -0.5)
        scores += bias[row, head, query, :seen]
        if np.isfinite(scores).any():
            result[row, head, query] = softmax(scores, 0) @ values
    return result


def test_attention(symbolic):
    q, k, v = sample(2, 4, 3, 8), sample(2, 2, 7, 8), sample(2, 2, 7, 5)
    unfilled = [np.where(np.arange(7)[:, None] < 5, x, np.float32("nan")) for x in (k, v)]
    cases = [
        against(attention, F.attention, q, k, v, causal=True, scale=0.3),
        against(attention, F.attention, q, k, v, np.tri(3, 7, -1, dtype=bool)),
        against(attention, F.attention, q, k, v, sample(2, 1, 1, 7)),
        against(attention, F.attention, q, *unfilled, causal=True, kv_length=np.array([5, 2])),
    ]
    check_all(cases, symbolic)


def conv2d(x, weight, bias, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    if padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilation, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(width, width) for width in padding]
    spans = (np.array(weight.shape[2:]) - 1) * dilation + 1
    padded = np.pad(x, [(0, 0), (0, 0), *widths])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concat([np.einsum("nchwij,ocij->nohw", *p) for p in pairs], 1) + bias[:, None, None]


def test_convolution():
    x, bias = sample(2, 4, 7, 9), sample(4)
    cases = [
        against(conv2d, F.conv2d, x, sample(4, 4, 3, 3), bias, stride=(2, 1), padding=(1, 2)),
        against(conv2d, F.conv2d, x, sample(4, 2, 2, 3), bias, padding="same", groups=2),
        against(conv2d, F.conv2d, x, sample(4, 1, 3, 2), bias, dilation=(2, 3), groups=4),
    ]
    check_all(cases)


def pool(x, kernel_size, stride, padding, ceil_mode, count_include_pad=None):
    """The maximum of each window, or the mean if `count_include_pad` is given."""

    def starts(extent):
        end = extent + padding - kernel_size + (stride if ceil_mode else 1)
        return range(-padding, min(end, extent), stride)

    def fold(top, left):
        window = x[..., max(top, 0) : top + kernel_size, max(left, 0) : left + kernel_size]
        if not count_include_pad:
            return window.max((-2, -1)) if count_include_pad is None else window.mean((-2, -1))
        padded = np.minimum(kernel_size, np.array(x.shape[-2:]) + padding - (top, left))
        return window.sum((-2, -1)) / padded.prod()

    rows = [[fold(top, left) for left in starts(x.shape[-1])] for top in starts(x.shape[-2])]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def test_pooling(symbolic):
    x, cases = sample(2, 5, 8), []
    for (size, stride, padding), ceil_mode in itertools.product([(2, 2, 1), (3, 2, 0)], [0, 1]):
        options = {"kernel_size": size, "stride": stride, "padding": padding}
        options["ceil_mode"] = ceil_mode
        cases.append(against(pool, F.max_pool2d, x, **options))
        cases += [against(pool, F.avg_pool2d, x, **options, count_include_pad=c) for c in (0, 1)]
    check_all(cases, symbolic)


def test_composites_stay_single_nodes():
    def program(x):
        return F.softmax(F.gelu(F.layer_norm(F.attention(x, x, x).reshape(x.shape))))

    graph = compilation.stage(program)(TensorType("float32", [1, 2, "seq", 4]))._program.entry
    assert [node.op.name for node in graph.nodes] == ["attention", "layer_norm", "gelu", "softmax"]
