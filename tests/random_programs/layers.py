"""Convolution, pooling and attention for random programs, on F and on NumPy.

Each layer takes the namespace, two tensors of one shape, an axis and a number from 0 to 3.
"""

import numpy as np

from stagec import Tensor, TensorType
from tests.helpers import sample
from tests.kernels import harness


def weight_values(dtype, shape):
    return (sample(*shape, dtype="int8") // 4).astype(dtype)


def weights_of(staged):
    """A value for each weight that a staged program declares."""
    return {name: weight_values(w.dtype.dtype, w.shape) for name, w in staged.weights.items()}


def weight(xp, dtype, shape):
    """The weight of this type. Its name is the same wherever it is used."""
    if xp is np:
        return weight_values(dtype, shape)
    return xp.constant_external(f"{dtype}{list(shape)}", TensorType(dtype, shape))


def softmax(xp, x, axis):
    return harness.softmax(x, axis) if xp is np else xp.softmax(x, axis)


def layer_norm(xp, x, y, axis, n):
    """Its large epsilon keeps the roundings of a level row small."""
    if xp is not np:
        return xp.layer_norm(x, eps=1.0)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1)


def _images(xp, x, y):
    """Both tensors as the channels, or the heads, of a batch."""
    both = xp.stack([x, y], axis=x.ndim - 2)
    return xp.reshape(both, (-1, *both.shape[-3:]))


def _windows(images, size, stride, padding, fill):
    padded = np.pad(images, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))
    return windows[:, :, ::stride, ::stride]


def convolve(xp, x, y, axis, n):
    images, size, stride, padding = _images(xp, x, y), 1 + n, 1 + axis % 2, n // 2
    filters = weight_values("float32", (3 + 6 * n, 2, size, size))
    if xp is np:
        return np.einsum("nchwij,ocij->nohw", _windows(images, size, stride, padding, 0), filters)
    return xp.conv2d(images, Tensor(filters, x.dtype), stride=stride, padding=padding)


def max_pool(xp, x, y, axis, n):
    images, geometry = _images(xp, x, y), (2 + n % 2, 1 + axis % 2, n // 2)
    if xp is np:
        return _windows(images, *geometry, -np.inf).max((-2, -1))
    return xp.max_pool2d(images, *geometry)


def average_pool(xp, x, y, axis, n):
    images, geometry = _images(xp, x, y), (2 + n % 2, 1 + axis % 2, n // 2)
    if xp is np:
        return _windows(images, *geometry, 0).mean((-2, -1))
    return xp.avg_pool2d(images, *geometry)


def composed_attention(xp, x, y, axis, n):
    scores = xp.tanh(x / 64) @ xp.matrix_transpose(xp.tanh(y / 8)) / 4
    if n % 2:
        scores = xp.where(xp.tril(xp.ones(scores.shape[-2:], dtype="bool")), scores, -np.inf)
    return softmax(xp, scores, -1) @ y


def attention(xp, x, y, axis, n):
    first, second = _images(xp, x, y), _images(xp, y, x)
    if xp is np:
        return composed_attention(np, first, second, axis, n)
    q, k = xp.tanh(first / 64), xp.tanh(second / 8)
    return xp.attention(q, k, second, causal=n % 2 == 1, scale=0.25)
