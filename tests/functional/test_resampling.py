"""`interpolate` and `grid_sample`, against PyTorch's formulas written out in NumPy."""

import itertools
import math
from functools import partial

import numpy as np
import pytest

from stagec import Dim, InvalidValueError, ShapeError, TensorType, compilation, nn, vmap
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.frontend.functions.resampling import scaled_size
from stagec.ir import dims
from tests.helpers import assert_close, case, check_all, sample, spec_of
from tests.onnx.exporting import check_export, op_types


def cubic(distance, a):
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def matrix_of(old, new, step, mode, align_corners=False, antialias=False):
    """The weight of each old element in each new one."""
    at, places = np.arange(new)[:, None], np.arange(-3, old + 3)
    if mode.startswith("nearest"):
        picked = np.floor(np.float32(at + (mode != "nearest") / 2) * np.float32(step))
        weights = places == picked
    elif mode == "area":
        weights = (places >= at * old // new) & (places < -((at + 1) * old // -new))
    else:
        centers = at * (old - 1) / max(new - 1, 1) if align_corners else (at + 0.5) * step - 0.5
        distances = abs(places - centers) / (max(step, 1) if antialias else 1)
        a = -0.5 if antialias else -0.75
        weights = cubic(distances, a) if mode == "bicubic" else np.maximum(1 - distances, 0)
    owners = places if antialias else places.clip(0, old - 1)
    matrix = weights @ (owners[:, None] == np.arange(old)).astype(float)
    return matrix / matrix.sum(1, keepdims=True)


def interpolated(x, size=None, scale_factor=None, mode="nearest", **options):
    for axis in range(2, x.ndim):
        old = x.shape[axis]
        new = size[axis - 2] if size else math.floor(old * scale_factor)
        step = old / new if size else 1 / scale_factor
        x = np.moveaxis(
            np.tensordot(x, matrix_of(old, new, step, mode, **options), (axis, 1)), -1, axis
        )
    return x


def resizing(x, **options):
    return case(
        lambda F, x: F.interpolate(x, **options), x, oracle=lambda x: interpolated(x, **options)
    )


def resizings(dtype="float32"):
    line, image, volume = (
        sample(*s, dtype=dtype) for s in [(2, 3, 13), (1, 2, 7, 19), (1, 2, 3, 4, 5)]
    )
    return [
        resizing(image, scale_factor=3),
        resizing(image, scale_factor=1.7),
        resizing(image, size=(3, 11), mode="nearest-exact"),
        resizing(line, scale_factor=2.5, mode="linear"),
        resizing(image, size=(15, 6), mode="bilinear", align_corners=True),
        resizing(image, scale_factor=1.5, mode="bicubic"),
        resizing(image, size=(3, 4), mode="bicubic", antialias=True),
        resizing(image, size=(9, 5), mode="area"),
        resizing(volume, size=(5, 2, 9), mode="trilinear"),
    ]


def test_every_mode_of_interpolate():
    check_all(resizings())
    check_all(resizings(), symbolic=True, compiled=False)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("symbolic", [False, True])
def test_interpolate_in_every_float(dtype, symbolic):
    check_all(resizings(dtype), symbolic)


@pytest.mark.parametrize("scale", [0.29, 0.7, 1.15, 2 / 3, 2**0.5])
def test_a_dynamic_size_is_scaled_as_a_fixed_one(scale):
    formula, sizes = scaled_size(Dim("n"), scale), [*range(40), *range(100, 4000, 100)]
    assert [dims.evaluate(formula, {"n": n}) for n in sizes] == [int(n * scale) for n in sizes]


def test_integers_are_rounded_and_stay_in_range():
    x = np.uint8([[[[0, 255, 255, 0]]]])
    expected = interpolated(x.astype(float), (1, 9), mode="bicubic").round().clip(0, 255)
    assert_close(F.interpolate(x, (1, 9), mode="bicubic"), expected.astype(np.uint8))


def test_a_resize_between_convolutions_is_one_kernel_without_checks():
    def block(x, skip, w):
        up = F.interpolate(F.conv2d(x, w[:, :8]), skip.shape[2:], mode="bilinear")
        return F.conv2d(F.concat([up, F.conv2d(skip, w[:, 8:])], axis=1), w)

    x, skip, w = sample(1, 8, 3, 4), sample(1, 8, 7, 9), sample(8, 16, 1, 1) / 4
    mixed = [
        np.einsum("nchw,oc->nohw", *pair)
        for pair in zip((x, skip), np.split(w[..., 0, 0], 2, 1), strict=True)
    ]
    joined = np.concat([interpolated(mixed[0], (7, 9), mode="bilinear"), mixed[1]], axis=1)
    expected = np.einsum("nchw,oc->nohw", joined, w[..., 0, 0])
    for symbolic in (True, False):
        staged = compilation.stage(block)(spec_of(x, symbolic), spec_of(skip, symbolic), spec_of(w))
        fused = lower_to(staged._program, "fuse")
        assert "check_indices" not in fused
    (kernel,) = [line for line in fused.splitlines() if "func.func" in line and "resize" in line]
    assert "-> tensor<1x7x9x16xf32>" in kernel
    assert_close(staged.compile()(x, skip, w), expected, "float32")


def test_nothing_can_be_picked_from_an_axis_that_turns_out_empty():
    run = compilation.stage(lambda x: F.interpolate(x, 3))(
        TensorType("float32", [1, 1, "n"])
    ).compile()
    assert np.asarray(run(np.float32([[[7]]]))).tolist() == [[[7, 7, 7]]]
    with pytest.raises(IndexError, match="empty axis"):
        run(sample(1, 1, 0))


def sampled(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    def moved(at, size):
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        if padding_mode == "reflection":
            at = span - abs((at - low) % (2 * span) - span) + low
        return at if padding_mode == "zeros" else at.clip(0, size - 1)

    def taps(coordinate, size):
        at = (coordinate + 1) / 2 * (size - align_corners) - (not align_corners) / 2
        if mode == "bicubic":
            places = [np.floor(at) + i for i in range(-1, 3)]
            return [(moved(p, size), cubic(abs(p - at), -0.75)) for p in places]
        at = moved(at, size)
        if mode == "nearest":
            return [(at.round(), np.ones_like(at))]
        return [(np.floor(at) + i, 1 - abs(np.floor(at) + i - at)) for i in (0, 1)]

    image, sizes = np.moveaxis(x, 1, -1), x.shape[2:]
    rows, total = np.arange(len(x)).reshape(-1, *[1] * len(sizes)), 0
    for corner in itertools.product(*(taps(grid[..., -1 - i], n) for i, n in enumerate(sizes))):
        index, weight = [rows], 1
        for (place, share), size in zip(corner, sizes, strict=True):
            index.append(place.clip(0, size - 1).astype(int))
            weight = weight * share * (place == index[-1])
        total += image[tuple(index)] * weight[..., None]
    return np.moveaxis(total, -1, 1)


def sampling(shape, *options, dtype="float32"):
    grid = sample(shape[0], *[2, 3, 5][5 - len(shape) :], len(shape) - 2, dtype=dtype)
    return case(
        lambda F, x, grid: F.grid_sample(x, grid, *options),
        sample(*shape, dtype=dtype),
        grid,
        oracle=lambda x, grid: sampled(x, grid, *options),
    )


def test_grid_sample_with_few_and_with_many_channels():
    few, many = (2, 3, 4, 6), (2, 9, 4, 6)
    uses = [(few,), (many, "bilinear", "reflection", True), (few, "nearest", "border")]
    check_all(sampling(*use) for use in [*uses, (many, "bicubic"), ((1, 2, 3, 4, 6),)])


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(("dtype", "symbolic"), [("float16", False), ("float64", True)])
def test_every_form_of_grid_sample(mode, dtype, symbolic):
    shapes, paddings = [(2, 3, 4, 6), (1, 9, 2, 4, 6)], ["zeros", "border", "reflection"]
    uses = itertools.product(shapes, [mode], paddings, [False, True])
    check_all((sampling(*use, dtype=dtype) for use in uses), symbolic)


@pytest.mark.parametrize(
    ("padding_mode", "expected"), [("zeros", [np.nan, 0, 0, 2]), ("border", [4, 6, 4, 4])]
)
def test_coordinates_that_are_not_finite(padding_mode, expected):
    x = np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3)
    grid = np.float32([[[[np.nan, 0], [np.inf, 0], [-1e30, 0], [-1, 0]]]])
    assert_close(F.grid_sample(x, grid, padding_mode=padding_mode)[0, 0, 0], np.float32(expected))


def test_the_layer_and_the_sampler_under_vmap():
    x, grid = sample(2, 1, 2, 3, 4), sample(2, 1, 2, 2, 2)
    layer = nn.Upsample(scale_factor=1.5, mode="bilinear")
    actual = vmap(lambda x, grid: F.grid_sample(layer(x), grid))(x, grid)
    larger = [interpolated(image, scale_factor=1.5, mode="bilinear") for image in x]
    assert_close(actual, np.stack(list(map(sampled, larger, grid))), "float32")


def test_export_uses_the_operators_of_onnx_where_they_agree():
    def native(x, grid):
        return F.grid_sample(F.interpolate(F.interpolate(x, None, 2), (5, 9), mode="bicubic"), grid)

    x, grid = sample(1, 2, 3, 4), sample(1, 1, 1, 2)
    kinds = op_types(check_export(native, x, grid))
    assert (kinds.count("Resize"), kinds.count("GridSample")) == (2, 1)
    odd = check_export(lambda x: F.interpolate(x, None, 1.7), x, symbolic=True)
    assert "Resize" not in op_types(odd)


@pytest.mark.sweep
@pytest.mark.parametrize(("opset_version", "symbolic"), [(12, True), (17, False), (21, True)])
def test_every_mode_keeps_its_meaning_in_onnx_runtime(opset_version, symbolic):
    uses = itertools.product(
        [(2, 3, 4, 6), (1, 9, 2, 4, 6)],
        ["nearest", "bilinear", "bicubic"],
        ["zeros", "border", "reflection"],
    )
    line = resizing(sample(2, 3, 13), size=(5,), mode="linear")
    for use in [line, *resizings(), *itertools.starmap(sampling, uses)]:
        function = partial(use.function, F)
        check_export(function, *use.arrays, symbolic=symbolic, opset_version=opset_version)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InvalidValueError, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, InvalidValueError, "either size or scale_factor"),
        ({"size": (2, 2, 2)}, ShapeError, "one for each of 2 axes"),
        ({"scale_factor": 0.1}, ShapeError, "must be positive"),
        ({"scale_factor": -1}, InvalidValueError, "positive and finite"),
        ({"size": 2, "mode": "linear"}, ShapeError, "1 spatial axes"),
        ({"size": 2, "mode": "cubic"}, InvalidValueError, "mode must be one of"),
        ({"size": 2, "align_corners": True}, InvalidValueError, "align_corners has no meaning"),
        ({"size": 2, "antialias": True}, InvalidValueError, "antialias needs"),
        ({"size": 2, "recompute_scale_factor": True}, InvalidValueError, "needs a scale_factor"),
    ],
)
def test_bad_arguments_of_interpolate(options, error, message):
    with pytest.raises(error, match=message):
        F.interpolate(sample(1, 1, 3, 3), **options)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 2, 2, 3), "a coordinate for each"), ((2, 2, 2, 2), "batch size"), ((1, 2, 2), "rank 4")],
)
def test_a_grid_that_does_not_fit(shape, message):
    with pytest.raises(ShapeError, match=message):
        F.grid_sample(sample(1, 1, 3, 3), sample(*shape))
