"""Convolutions and pools of one and three axes, and transposed convolutions."""

import numpy as np
import pytest

from stagec import StagecError, TensorType, compilation
from stagec import functional as F
from tests.functional.convolutions import convolution, transposed
from tests.functional.test_neural import against
from tests.helpers import case, check_all, sample

LINE, IMAGE, VOLUME = sample(2, 4, 7), sample(2, 4, 5, 3), sample(1, 4, 3, 5, 6)


def test_convolutions_of_one_and_three_axes():
    bias = sample(6)
    cases = [
        against(convolution, F.conv1d, LINE, sample(6, 4, 3), bias, stride=2, padding=2),
        against(convolution, F.conv1d, LINE, sample(4, 1, 2), dilation=3, groups=4),
        against(convolution, F.conv3d, VOLUME, sample(6, 2, 2, 3, 1), bias, groups=2, padding=1),
        case(
            lambda xp, x, w: F.conv1d(x[0], w, padding="same"),
            LINE,
            sample(6, 4, 3),
            oracle=lambda x, w: convolution(x, w, padding=1)[0],
        ),
    ]
    check_all(cases)


def test_pools_of_one_and_three_axes():
    def blocks(x):
        return x[:, :, :2, :4].reshape(1, 4, 1, 2, 2, 2, 3, 2)

    cases = [
        case(
            lambda xp, x: F.max_pool1d(x, 2, 1),
            LINE,
            oracle=lambda x: np.maximum(x[..., 1:], x[..., :-1]),
        ),
        case(lambda xp, x: F.avg_pool1d(x[0], 7), LINE, oracle=lambda x: x[0].mean(1)[:, None]),
        case(lambda xp, x: F.max_pool3d(x, 2), VOLUME, oracle=lambda x: blocks(x).max((3, 5, 7))),
        case(lambda xp, x: F.avg_pool3d(x, 2), VOLUME, oracle=lambda x: blocks(x).mean((3, 5, 7))),
    ]
    check_all(cases, symbolic=True)


def transposed_case(x, weight, **options):
    """The weight is a constant, whose sizes stay fixed when those of `x` are dims."""
    function = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}[x.ndim]
    return case(
        lambda xp, x: function(x, weight, **options),
        x,
        oracle=lambda x: transposed(x, weight, **options),
    )


def test_transposed_convolutions(symbolic):
    cases = [
        transposed_case(LINE, sample(4, 3, 5), bias=sample(3), stride=2, padding=3),
        transposed_case(LINE, sample(4, 1, 2), stride=3, output_padding=2, groups=4),
        transposed_case(LINE, sample(4, 2, 3), dilation=3, output_padding=2, groups=2),
        transposed_case(IMAGE, sample(4, 2, 3, 2), stride=(2, 4), dilation=(1, 6), padding=(1, 0)),
        transposed_case(IMAGE[..., :1, :1], sample(4, 2, 3, 2), dilation=(1, 2), padding=(1, 0)),
        transposed_case(VOLUME, sample(4, 2, 2, 2, 3), stride=2),
    ]
    check_all(cases, symbolic)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_transposed_convolutions_in_other_dtypes(dtype):
    x, weight = sample(2, 4, 7, dtype=dtype), sample(4, 3, 5, dtype=dtype)
    check_all([against(transposed, F.conv_transpose1d, x, weight, stride=2)])


def test_empty_transposed_convolutions():
    cases = [
        transposed_case(LINE[:0], sample(4, 3, 5), stride=2),
        against(
            lambda x, w: np.zeros((2, 3, 11)), F.conv_transpose1d, LINE[:, :0], sample(0, 3, 5)
        ),
    ]
    check_all(cases)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_leaky_relu(dtype):
    x = np.array([-np.inf, -3, -0.0, 0, 2, np.inf, np.nan]).astype(sample(1, dtype=dtype).dtype)
    cases = [
        against(lambda x: np.maximum(x, x * 0.01), F.leaky_relu, x),
        case(lambda xp, x: F.leaky_relu(x, -1), x, oracle=np.abs),
    ]
    check_all(cases)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("batch, channels, length", lambda x, w: F.conv1d(x[0, 0], w)),
        ("in, out / groups, height, width", lambda x, w: F.conv_transpose2d(x, w)),
        ("stride must be an int,", lambda x, w: F.conv_transpose1d(x, w, stride=(1, 2))),
        ("channels do not fit", lambda x, w: F.conv_transpose1d(x, w[:2])),
        ("do not split into 3 groups", lambda x, w: F.conv_transpose1d(x, w, groups=3)),
        ("from 0 to 1", lambda x, w: F.conv_transpose1d(x, w, None, 2, output_padding=2)),
        ("cannot be negative", lambda x, w: F.conv_transpose1d(x, w, padding=-1)),
        ("leaves nothing", lambda x, w: F.conv_transpose1d(x, w, padding=5)),
        ("is empty", lambda x, w: F.conv_transpose1d(x[..., :0], w)),
        ("negative_slope must be a number", lambda x, w: F.leaky_relu(x, "0.1")),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(StagecError, match=message):
        compilation.stage(call)(TensorType("float32", LINE.shape), sample(4, 4, 3))
