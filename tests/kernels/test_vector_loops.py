"""Pieces under pads and concats, short last axes, gathers by lanes, and the check of indices."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.runtime.target import VECTOR_LEVELS
from tests.kernels.harness import Compiled, normal

#: One level is in the quick tests, and the others are a sweep.
levels = pytest.mark.parametrize(
    "level",
    [pytest.param(x, marks=() if x == "avx2" else pytest.mark.sweep) for x in VECTOR_LEVELS],
)


def margins(xp, x):
    return (
        xp.roll(x, 5),
        xp.roll(x, (2, -3), (0, 1)),
        xp.pad(x, ((1, 2), (3, 1)))[1:, 2:] + 1,
        xp.pad(x, 2, "reflect"),
        xp.concat([x[:, :1], -x, x[:, ::-2]], axis=1)
        * xp.pad(xp.concat([x, x[:, ::2]], axis=1), ((0, 0), (0, 1))),
    )


def short_axes(xp, x):
    triples = xp.reshape(x[:, : x.shape[1] // 3 * 3], (x.shape[0], x.shape[1] // 3, 3))
    return (
        xp.stack([x, -x], axis=-1),
        xp.pad(triples[..., ::-1], ((0, 0), (1, 2), (0, 0))) * x[0, :3],
        xp.permute_dims(xp.stack([x, x * 2, -x, x + 1]), (1, 2, 0)),
        xp.repeat(x, 2, axis=1)[:, 1:] + 1,
        xp.permute_dims(triples, (1, 0, 2)),
        xp.reshape(xp.stack([-x, x], axis=-1), (x.shape[0], 2 * x.shape[1])) + xp.tile(x, (1, 2)),
        xp.repeat(x, 3, axis=1) * xp.tile(x, (1, 3)),
        xp.pad(x > 0, 1),
    )


def compare(program, level, declared, shapes):
    run = Compiled(lambda x: program(F, x), declared, level=level)
    for shape in shapes:
        x = normal(*shape)
        for actual, expected in zip(run(x), program(np, x), strict=True):
            np.testing.assert_array_equal(actual, expected)


@levels
@pytest.mark.parametrize("program", [margins, short_axes])
def test_fixed_sizes(program, level):
    compare(program, level, [3, 20_003], [(3, 20_003)])


@pytest.mark.sweep
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("program", [margins, short_axes])
def test_other_sizes(program, level):
    shapes = [(3, 3), (4, 17), (260, 131), (3, 70_001), (9001, 6)]
    compare(program, level, ["m", "n"], shapes)
    for shape in shapes:
        compare(program, level, shape, [shape])


def test_a_transpose_between_powers_of_two():
    compare(lambda xp, x: [x.T], None, [512, 512], [(512, 512)])


def test_a_transpose_under_a_pad_has_a_kernel_of_its_own():
    for shape, kernels in (([200, 200], 2), (["m", "n"], 2), ([3, 20_000], 1)):
        staged = compilation.stage(lambda x: F.pad(x.T, ((1, 1), (0, 0))))(
            TensorType("float32", shape)
        )
        assert lower_to(staged._program, "fuse").count("func.func private") == kernels


def test_short_runs_are_read_together():
    def runs(xp, x):
        return [xp.permute_dims(x, (1, 0, 2)) + 1]

    compare(runs, None, ["m", "n", 12], [(5, 1, 12), (300, 47, 12)])


@pytest.mark.parametrize(
    "function", [lambda x: F.roll(x, 5), lambda x: F.pad(x, 8, "reflect") * 2], ids=["roll", "pad"]
)
def test_pieces_of_whole_vectors_need_no_masks(function):
    staged = compilation.stage(function)(TensorType("float32", [320, 320]))
    assert staged.compile().stats.kernels == 1
    # Only the last, partial vector of each piece may be masked.
    assert lower_to(staged._program, "codegen").count("masked.load") <= 2


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_the_first_bad_index_is_found_wherever_it_lies(dtype):
    types = TensorType("float32", [100]), TensorType(dtype, ["n"])
    run, x = compilation.stage(F.take)(*types).compile(), normal(100)
    for count in (1, 8, 9, 17, 50_001):
        indices = (np.arange(count) % 200 - (0 if dtype == "uint32" else 100)).clip(None, 99)
        np.testing.assert_array_equal(run(x, indices.astype(dtype)), x[indices])
        for place in (count - 1, count // 2, 0):
            indices[place] = 100 + place % 7
            with pytest.raises(IndexError, match=f"index {indices[place]} "):
                run(x, indices.astype(dtype))


def test_broadcast_indices_of_a_dynamic_size_are_checked_unless_there_are_none():
    def picked(x, indices):
        return F.take_along_axis(x, F.broadcast_to(indices, (x.shape[0], 3)), axis=1)

    run = Compiled(picked, ("rows", 5), TensorType("int64", (3,)))
    x, good, bad = normal(4, 5), np.array([4, -5, 2]), np.array([0, 5, 1])
    np.testing.assert_array_equal(run(x, good)[0], x[:, good])
    assert run(x[:0], bad)[0].shape == (0, 3)
    with pytest.raises(IndexError, match="index 5 "):
        run(x, bad)
