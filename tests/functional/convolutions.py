"""Convolutions and their transposes in NumPy, tap by tap, for any number of spatial axes."""

import numpy as np


def _taps(window, counts, stride, dilation):
    """Each tap of a window, with the elements that it meets in `counts` positions."""
    steps, gaps = (np.broadcast_to(setting, len(window)) for setting in (stride, dilation))
    for tap in np.ndindex(*window):
        starts = tap * gaps
        yield (..., *tap), (..., *map(slice, starts, starts + counts * steps - steps + 1, steps))


def _with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def convolution(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    window = np.array(weight.shape[2:])
    widths = [(width, width) for width in np.broadcast_to(padding, len(window))]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *widths])
    counts = (padded.shape[2:] - (window - 1) * dilation - 1) // stride + 1
    images = padded.reshape(len(x), groups, weight.shape[1], *padded.shape[2:])
    filters = weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    y = sum(
        np.einsum("ngc...,goc->ngo...", images[met], filters[tap])
        for tap, met in _taps(window, counts, stride, dilation)
    )
    return _with_bias(y.reshape(len(x), len(weight), *counts), bias)


def transposed(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    window, counts = np.array(weight.shape[2:]), np.array(x.shape[2:])
    whole = (counts - 1) * stride + (window - 1) * dilation + 1 + output_padding
    images = x.astype(float).reshape(len(x), groups, len(weight) // groups, *counts)
    filters = weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    y = np.zeros((len(x), groups, weight.shape[1], *whole))
    with np.errstate(invalid="ignore"):
        for tap, met in _taps(window, counts, stride, dilation):
            y[met] += np.einsum("ngc...,gco->ngo...", images, filters[tap])
    starts = np.broadcast_to(padding, len(window))
    y = y.reshape(len(x), groups * weight.shape[1], *whole)
    return _with_bias(y[(..., *map(slice, starts, whole - starts))], bias)
