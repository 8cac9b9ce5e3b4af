"""`interpolate` and `grid_sample`, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

from stagec.errors import InvalidValueError, ShapeError
from stagec.frontend.functions.arguments import ShapeLike, as_float, as_sizes, as_tuple, one_of
from stagec.frontend.functions.casts import convert, emit_on_floats, to_tensor
from stagec.frontend.functions.elementwise import apply
from stagec.frontend.operands import TensorLike
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import GridSample, Resize
from stagec.ir.ops.samplers import Resampling

__all__ = ["grid_sample", "interpolate"]

#: Each mode of `interpolate`: the op's mode, and the number of spatial axes if it demands one.
MODES: dict[str, tuple[Any, int | None]] = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest", None),
    "linear": ("linear", 1),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "bicubic": ("cubic", 2),
    "area": ("area", None),
}
_COORDINATES: dict[str, Any] = {"nearest": "asymmetric", "nearest-exact": "tf_half_pixel_for_nn"}
#: The coefficients of PyTorch's own cubic filter, and of Pillow's, which it antialiases with.
_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5
#: A dynamic size is scaled exactly as a fixed one is while the result has at most this many bits.
_SIZE_BITS = 24


def interpolate(
    input: TensorLike,
    size: ShapeLike | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`[batch, channels, *spatial]` resized along its spatial axes, as in PyTorch.

    Give either the new `size`, which may have dims, or the `scale_factor`. Each is one value, or
    one for each spatial axis. A scaled size is rounded down. The samples then lie
    `1 / scale_factor` apart, unless `recompute_scale_factor` spreads them over the whole axis.

    `mode` is one of these:

    - "nearest", or "nearest-exact", which picks by the centers of the elements.
    - "linear", "bilinear" or "trilinear" for one, two or three spatial axes, and "bicubic" for two.
      With `align_corners`, the first and last samples hit the first and last elements. `antialias`
      widens the filter of "bilinear" and "bicubic" along an axis that shrinks, as Pillow does.
    - "area", which is an adaptive average pool.

    The result has the dtype of `input`, so integers are rounded. An element that has no weight in
    a sample adds nothing to it, even if it is infinite.
    """
    x = to_tensor(input)
    kind, axis_count = MODES[one_of(mode, list(MODES), "mode")]
    if x.ndim < 3 or axis_count not in (None, x.ndim - 2):
        spatial = axis_count or "one or more"
        raise ShapeError(
            f"mode {mode!r} needs a batch, channels and {spatial} spatial axes, not {x.type}"
        )
    if align_corners is not None and axis_count is None:
        raise InvalidValueError(f"align_corners has no meaning for mode {mode!r}; leave it out")
    if antialias and axis_count != 2:
        raise InvalidValueError(f"antialias needs the mode 'bilinear' or 'bicubic', not {mode!r}")
    if size is not None and recompute_scale_factor:
        raise InvalidValueError("recompute_scale_factor needs a scale_factor, and not a size")
    sizes, scales = _sizes_and_scales(x.shape[2:], size, scale_factor)
    op = Resize(
        axes=tuple(range(2, x.ndim)),
        sizes=sizes,
        scales=() if recompute_scale_factor or align_corners or kind == "area" else scales,
        mode=kind,
        coordinates="align_corners" if align_corners else _COORDINATES.get(mode, "half_pixel"),
        rounding="floor",
        cubic_coefficient=_ANTIALIASED_CUBIC if antialias else _CUBIC,
        antialias=bool(antialias),
        excludes_outside=bool(antialias),
        convention="pytorch",
    )
    return resized(op, x)


def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """The images or volumes `input` sampled at the points of `grid`, as in PyTorch.

    Images `[N, C, H, W]` and a grid `[N, h, w, 2]` give `[N, C, h, w]`. Volumes `[N, C, D, H, W]`
    and a grid `[N, d, h, w, 3]` give `[N, C, d, h, w]`. A point is `(x, y)` or `(x, y, z)`, where
    `x` runs along the last axis. -1 and 1 are the outer edges of the image, or with `align_corners`
    the centers of its outermost elements. `padding_mode` says what lies outside: "zeros", the
    nearest element of the "border", or the image's "reflection".

    Zeros stay zeros beside an infinite element. A NaN coordinate gives NaN wherever it reaches a
    weight. It does not in the mode "nearest", where it lies outside, nor where "bilinear" moves it
    to the border, which is then the first element.
    """
    kinds: dict[str, Any] = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
    kind = kinds[one_of(mode, list(kinds), "mode")]
    padding: Any = one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    return emit_on_floats(GridSample(kind, padding, bool(align_corners)), input, grid)


def resized(op: Resampling, x: Tensor, *others: Tensor) -> Tensor:
    """Applies `op` to any dtype. Integers that it mixes are rounded, and kept in their range."""
    if x.dtype.is_float or op.mode == "nearest":
        return emit(op, x, *others)
    wide = convert(x, DType.float32 if x.dtype.itemsize <= 2 else DType.float64)
    return convert(apply("round", emit(op, wide, *others)), x.dtype)


def _sizes_and_scales(old: Shape, size: object, factor: object) -> tuple[Shape, tuple[float, ...]]:
    if (size is None) == (factor is None):
        raise InvalidValueError("give either size or scale_factor")
    scales: tuple[float, ...]
    if size is not None:
        sizes, scales = _for_each_axis(as_sizes(size), len(old), "size"), ()
    else:
        given = tuple(as_float(entry, "scale_factor") for entry in as_tuple(factor))
        scales = _for_each_axis(given, len(old), "scale_factor")
        if not all(0 < scale < math.inf for scale in scales):
            raise InvalidValueError(f"scale_factor must be positive and finite, not {factor}")
        sizes = tuple(map(scaled_size, old, scales))
    if any(dims.bounds(new)[1] < 1 for new in sizes):
        raise ShapeError(f"the new sizes must be positive, but are {list(sizes)}")
    return sizes, scales


def _for_each_axis(entries: tuple[Any, ...], count: int, role: str) -> tuple[Any, ...]:
    if len(entries) not in (1, count):
        raise ShapeError(f"{role} needs one entry, or one for each of {count} axes: {entries}")
    return entries * (count // len(entries))


def scaled_size(size: Size, scale: float) -> Size:
    """`floor(size * scale)`, where the product is rounded to a float64."""
    if isinstance(size, int):
        return math.floor(size * scale)
    ratio = Fraction(scale).limit_denominator(2**30)
    shortfall = 1 - Fraction(scale) / ratio if ratio else 0
    total: Size = size * ratio.numerator
    # A float below its ratio, as 0.29 is, leaves 100 * 0.29 short of 29 if the gap is more than
    # half a step of float64. That holds from some product on up to the next power of two.
    if shortfall > Fraction(1, 2**54) and ratio.numerator < 2**_SIZE_BITS:
        for power in range(ratio.numerator.bit_length() - 2, _SIZE_BITS):
            start = max(Fraction(2) ** (power - 53) / shortfall, Fraction(2) ** power)
            for sign, product in ((-1, start), (1, Fraction(2) ** (power + 1))):
                total += sign * dims.minimum(dims.maximum(size - math.floor(product / ratio), 0), 1)
    return dims.floor_divide(total, ratio.denominator)
