"""Creation, manipulation and padding."""

import numpy as np
import pytest

from stagec import StagecError, TensorType, compilation
from stagec import functional as F
from tests.helpers import case, check_all, sample

REARRANGEMENTS = [
    lambda xp, x: xp.permute_dims(x, (-1, 0, 1)),
    lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    lambda xp, x: xp.reshape(x, (-1,)),
    lambda xp, x: xp.squeeze(xp.expand_dims(x, axis=(0, -1)), axis=0),
    lambda xp, x: xp.broadcast_to(x, (2, *x.shape)),
    lambda xp, x: xp.broadcast_arrays(x[..., None], xp.ones(2))[0],
    lambda xp, x: xp.concat([x, x * 2, x], axis=1),
    lambda xp, x: xp.concat([x, x], axis=None),
    lambda xp, x: xp.stack([x, -x], axis=-1),
    lambda xp, x: xp.unstack(xp.stack([x, -x]))[1],
    lambda xp, x: xp.flip(x),
    lambda xp, x: xp.roll(x, (1, -7), axis=(1, 2)),
    lambda xp, x: xp.roll(x, 5),
    lambda xp, x: xp.tile(x, (2, 1, 3, 2)),
    lambda xp, x: xp.repeat(x, 2, axis=1),
    lambda xp, x: xp.repeat(x, x.shape[2]),
    lambda xp, x: xp.tril(x, k=1) + 2 * xp.triu(x, k=-1),
    lambda xp, x: xp.diff(x, axis=1, n=2, prepend=0.5, append=x),
    lambda xp, x: xp.diff(x, axis=1),
    lambda xp, x: xp.pad(x, ((0, 0), (1, 2), (3, 0))),
    lambda xp, x: xp.pad(x, 1, constant_values=((1, 2), (3, 4), (5, 6))),
    lambda xp, x: xp.full_like(x, 3),
    lambda xp, x: xp.eye(x.shape[1], x.shape[2], k=1),
    lambda xp, x: xp.arange(x.shape[1], -3, -2),
    lambda xp, x: xp.linspace(-1, 2, x.shape[1]),
]


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 0, 3), (1, 1, 1)], ids=str)
def test_rearrangements(shape, symbolic):
    cases = [case(function, sample(*shape)) for function in REARRANGEMENTS]
    check_all(cases, symbolic, compiled=symbolic != (1 in shape))


def test_creation():
    check_all(
        [
            case(lambda xp: xp.arange(0.5, 2, 0.3)),
            case(lambda xp: xp.arange(3, 100, 7, dtype="uint8")),
            case(lambda xp: xp.arange(5, 2)),
            case(lambda xp: xp.linspace(0, 1, 4, endpoint=False)),
            case(lambda xp: xp.zeros((2, 3), dtype="bool")),
            case(lambda xp: xp.full(3, 7)),
            case(lambda xp, x: xp.asarray([[x[0], 1], [x.shape[0], x[1]]]), sample(2)),
            case(lambda xp, p: xp.arange(p, p + 3), np.int64(4)),
            case(lambda xp, x, p: xp.roll(x, p), sample(5), np.int32(-7)),
            case(lambda xp, x: xp.repeat(x, [2, 0, 1]), sample(3)),
            case(lambda xp, x, y: xp.stack(xp.meshgrid(x, y, x)), sample(2), sample(3)),
        ],
        symbolic=True,
    )


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_modes(mode, symbolic):
    check_all(
        (
            case(lambda xp, x, w=widths: xp.pad(x, w, mode=mode), sample(*shape))
            for shape in [(3, 4), (1, 2)]
            for widths in [2, (0, 9), ((1, 0), (2, 3))]
        ),
        symbolic,
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.reshape(x, (4, -1)), "number of elements"),
        (lambda x: F.reshape(x, (-1, -1)), "positive sizes"),
        (lambda x: F.squeeze(x, 0), "does not have size 1"),
        (lambda x: F.permute_dims(x, (0, 0)), "twice"),
        (lambda x: F.sum(x, axis=2), "axis 2 is out of range"),
        (lambda x: F.concat([]), "at least one"),
        (lambda x: F.pad(x, -1), "negative"),
        (lambda x: F.pad(x, [1, 2, 3]), "for each of 2 axes"),
        (lambda x: F.pad(x, 1, mode="mean"), "mode must be one of"),
        (lambda x: F.arange(200, dtype="int8"), "does not fit in int8"),
        (lambda x: F.repeat(x, [1, 2, 3], axis=0), "one count for each"),
    ],
)
def test_errors(function, message):
    with pytest.raises(StagecError, match=message):
        compilation.stage(function)(TensorType("float32", [2, 3]))


def test_a_range_up_to_a_fraction_of_a_dim_is_refused():
    with pytest.raises(StagecError, match="must follow from"):
        compilation.stage(lambda x: F.arange(x.shape[0] / 2))(TensorType("float32", ["n"]))
