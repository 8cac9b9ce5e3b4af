"""Dense convolutions read their windows in place, through tables of addresses."""

import numpy as np
import pytest

from stagec import functional as F
from tests.kernels.harness import Compiled, assert_close, normal
from tests.kernels.test_contractions import levels, weight

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def check(filters, shapes, level=None, stride=1, padding=0, dilation=1, groups=1):
    w, axes = normal(*filters), len(filters) - 2

    def convolve(x):
        return CONVOLUTIONS[axes](x, weight("w", w), None, stride, padding, dilation, groups)

    spec = ["n", filters[1] * groups, *"dhw"[:axes]]
    run = Compiled(convolve, spec, level=level, weights={"w": w})
    for batch, *sizes in shapes:
        x = normal(batch, spec[1], *sizes)
        padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(padding, padding)] * axes)
        spans = [(size - 1) * dilation + 1 for size in filters[2:]]
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, x.ndim))
        windows = windows[..., *[np.s_[::stride]] * axes, *[np.s_[::dilation]] * axes]
        summed = (1, *range(x.ndim, windows.ndim)), range(1, w.ndim)
        pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
        expected = np.concatenate([np.tensordot(*pair, summed) for pair in pairs], -1)
        assert_close(run(x)[0], np.moveaxis(expected, -1, 1))


@levels
def test_runs_of_channels_with_padding_on_every_side(level):
    check(
        (19, 9, 5, 3), [(2, 9, 7), (1, 3, 1), (1, 23, 30)], level, stride=2, padding=3, dilation=2
    )


@levels
def test_few_channels(level):
    check((20, 3, 3, 5), [(2, 6, 7), (1, 1, 3), (1, 40, 33)], level, padding=1)


@pytest.mark.parametrize(
    ("filters", "sizes", "groups"),
    [
        ((24, 8, 37), (50,), 1),  # More runs than a block of the depth has.
        ((3, 770, 2), (9,), 1),  # A tap that is longer than such a block.
        ((34, 17, 2, 3, 2), (3, 4, 5), 2),
    ],
)
def test_windows_across_blocks_of_the_depth(filters, sizes, groups):
    check(filters, [(2, *sizes)], padding=1, groups=groups)


@pytest.mark.cpu_only
def test_the_transposes_around_a_large_convolution_are_kernels_of_their_own():
    w = normal(32, 16, 1, 1)
    run = Compiled(lambda x: F.conv2d(x, weight("w", w)), [1, 16, 40, 32], weights={"w": w})
    assert run.executable.stats.kernels == 3
    x = normal(1, 16, 40, 32)
    assert_close(run(x)[0], np.einsum("nchw,oc->nohw", x.astype(float), w[..., 0, 0]))
