"""Random numbers that follow from a key, as in JAX.

A key is a uint32 tensor of shape `[2]`. It has no state, so one key always gives the same numbers:
on every device, and with any number of threads. Use each key once, and make more with `split` or
`fold_in`. The generator is Threefry-2x32, which is not meant for cryptography.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from stagec import functional as F
from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.frontend.functions import views
from stagec.frontend.functions.arguments import ShapeLike, as_axis, as_sizes, dtype_or
from stagec.frontend.functions.casts import convert, to_tensor
from stagec.frontend.hints import explaining_calls
from stagec.frontend.operands import Operand, TensorLike, as_operand, dtype_of
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import as_tensor, emit
from stagec.ir import dims
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.ops.random import KEY, DeriveKeys, RandomBits, ToNormal
from stagec.ir.rules import Rules

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

#: For each float: the dtype of the bits that are drawn, and the signed one that holds a fraction.
_INTEGERS = {
    DType.bfloat16: (DType.uint8, DType.int32),
    DType.float16: (DType.uint16, DType.int32),
    DType.float32: (DType.uint32, DType.int32),
    DType.float64: (DType.uint64, DType.int64),
}


@explaining_calls
def key(seed: int | TensorLike) -> Tensor:
    """The key for an integer `seed` of up to 64 bits, which may be a tensor of rank 0."""
    number = _as_int64(seed, "a seed")
    if type(seed) is int:  # It needs no program.
        return as_tensor(np.array(divmod(seed % 2**64, 2**32), np.uint32))
    return convert(number >> [32, 0], KEY.dtype)


@explaining_calls
def split(key: TensorLike, num: ShapeLike = 2) -> Tensor:
    """`num` independent keys, along a first axis. `num` may also be a dim or a shape."""
    shape = as_sizes(num)
    return emit(DeriveKeys(), _as_key(key), F.reshape(views.positions(dims.product(shape)), shape))


@explaining_calls
def fold_in(key: TensorLike, data: int | TensorLike) -> Tensor:
    """A new key for the integer `data`, such as the number of a step. It is `split`'s key there."""
    return emit(DeriveKeys(), _as_key(key), _as_int64(data, "data"))


@explaining_calls
def bits(key: TensorLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Tensor:
    """Random bits in an unsigned `dtype`, which is uint32 by default."""
    return emit(RandomBits(as_sizes(shape), dtype_or(dtype, DType.uint32)), _as_key(key))


@explaining_calls
def uniform(
    key: TensorLike,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
) -> Tensor:
    """Floats that are at least `minval` and below `maxval`, float32 by default.

    The bounds broadcast to `shape`. Where `maxval` is not above `minval`, the result is `minval`.
    """
    dtype = _float_dtype(dtype)
    fractions = _fractions(key, shape, dtype)
    if type(minval) is type(maxval) is float and (minval, maxval) == (0, 1):
        return convert(fractions, dtype)
    low, high = (_parameter(x, dtype, fractions.shape, "a bound") for x in (minval, maxval))
    # Half of the span is finite even where the span is not.
    half_low, half_high = (convert(x, dtype.widened) * 0.5 for x in (low, high))
    spread = convert((half_low + fractions * (half_high - half_low)) * 2, dtype)
    return F.clip(spread, low, F.maximum(F.nextafter(high, low), low))


@explaining_calls
def normal(key: TensorLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Tensor:
    """Floats with a mean of 0 and a standard deviation of 1, float32 by default.

    A 16-bit float is drawn as float32, and rounded.
    """
    dtype = _float_dtype(dtype)
    just_above_minus_one = float(np.finfo(dtype.widened.dtype).epsneg) - 1
    centered = _fractions(key, shape, dtype.widened) * 2 + just_above_minus_one
    return convert(emit(ToNormal(), centered), dtype)


@explaining_calls
def bernoulli(key: TensorLike, p: TensorLike = 0.5, shape: ShapeLike | None = None) -> Tensor:
    """Bools that are true with the probability `p`, which broadcasts to `shape` if that is given.

    A probability counts in steps of `2**-23`, or of `2**-52` if it is float64.
    """
    dtype = _drawing_dtype(to_tensor(p))
    fractions = _fractions(key, to_tensor(p).shape if shape is None else shape, dtype)
    return fractions < _parameter(p, dtype, fractions.shape, "p")


@explaining_calls
def categorical(
    key: TensorLike, logits: TensorLike, axis: int = -1, shape: ShapeLike | None = None
) -> Tensor:
    """int64 positions along `axis`, drawn with the probabilities `F.softmax(logits, axis)`.

    The other axes of `logits` broadcast to `shape`, if that is given. A logit of minus infinity is
    never drawn, unless all are. As in `F.argmax`, a NaN always is.
    """
    scores = to_tensor(logits)
    axis, dtype = as_axis(axis, scores.ndim), _drawing_dtype(scores)
    count, others = scores.shape[axis], (*scores.shape[:axis], *scores.shape[axis + 1 :])
    sizes = others if shape is None else as_sizes(shape)
    _check_fits(others, sizes, "the other axes of the logits")
    axis += len(sizes) - len(others)
    fractions = _fractions(key, (*sizes[:axis], count, *sizes[axis:]), dtype)
    gumbel = -F.log(-F.log(F.maximum(fractions, float(np.finfo(dtype.dtype).tiny))))
    return F.argmax(gumbel + convert(scores, dtype), axis)


@explaining_calls
def randint(
    key: TensorLike,
    shape: ShapeLike,
    minval: TensorLike,
    maxval: TensorLike,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Integers that are at least `minval` and below `maxval`, int64 by default.

    The bounds broadcast to `shape`. Where `maxval` is not above `minval`, the result is `minval`.
    Each is the remainder of 64 random bits, so no probability is off by more than `2**-64`.
    """
    dtype, drawn = dtype_or(dtype, DType.int64), bits(key, shape, DType.uint64)
    if not dtype.is_integer:
        raise InvalidTypeError(f"an integer dtype is needed, not {dtype}")
    start, stop = as_operand(minval), as_operand(maxval)
    for bound in (start, stop):
        if not dtype_of(bound).is_integer:
            raise InvalidTypeError(f"a bound must be an integer, not {dtype_of(bound)}")
    # The greatest value fits the dtype, even where `maxval` does not.
    greatest = stop - 1 if isinstance(stop, int) else F.subtract(stop, 1)
    low, last = (_clamped(x, dtype, drawn.shape) for x in (start, greatest))
    first, is_empty = convert(low, DType.uint64), F.less_equal(maxval, low)
    span = convert(last, DType.uint64) - first + 1  # It wraps to 0 if it has all 2**64 values.
    return F.where(is_empty, low, convert(first + drawn - drawn // span * span, dtype))


@explaining_calls
def permutation(key: TensorLike, x: TensorLike, axis: int = 0) -> Tensor:
    """The slices of `x` along `axis` in a random order. A size stands for `F.arange(x)`."""
    is_count = isinstance(x, int | np.integer | dims.Dim)
    tensor = views.positions(as_sizes(x)[0]) if is_count else to_tensor(x)
    order = F.argsort(bits(key, tensor.shape[as_axis(axis, tensor.ndim)], DType.uint64))
    return F.take(tensor, order, axis)


def _as_key(value: object) -> Tensor:
    tensor = to_tensor(value)
    if (tensor.dtype, tensor.shape) != (KEY.dtype, KEY.shape):
        is_several = tensor.dtype is KEY.dtype and tensor.shape[-1:] == KEY.shape
        advice = "take one of them, or use vmap" if is_several else "make one with random.key(seed)"
        raise InvalidTypeError(f"a key is {KEY}, not {tensor.type}; {advice}")
    return tensor


def _as_int64(value: object, role: str) -> Tensor:
    """One integer of up to 64 bits, signed or not, as an int64 with those bits."""
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise InvalidValueError(f"{role} must fit in 64 bits, but is {value}")
        return convert((value + 2**63) % 2**64 - 2**63, DType.int64)
    tensor = to_tensor(value)
    if tensor.ndim or not tensor.dtype.is_integer:
        raise InvalidTypeError(f"{role} must be one integer, not {tensor.type}")
    return convert(tensor, DType.int64)


def _float_dtype(dtype: DTypeLike | None) -> DType:
    dtype = dtype_or(dtype, DType.float32)
    if not dtype.is_float:
        raise InvalidTypeError(f"a float dtype is needed, not {dtype}")
    return dtype


def _drawing_dtype(parameter: Tensor) -> DType:
    """The float to draw for a parameter. A 16-bit one would make rare events too common."""
    return DType.float64 if parameter.dtype is DType.float64 else DType.float32


def _fractions(key: TensorLike, shape: ShapeLike, dtype: DType) -> Tensor:
    """Evenly spaced numbers from 0 to below 1, which `dtype` holds exactly, in its widened form."""
    (drawn, signed), digits = _INTEGERS[dtype], int(ml_dtypes.finfo(dtype.dtype).nmant)
    numerators = convert(bits(key, shape, drawn) >> (drawn.bits - digits), signed)
    return convert(numerators, dtype.widened) * 2.0**-digits


def _parameter(value: object, dtype: DType, shape: Shape, role: str) -> Tensor:
    """A parameter of a distribution in `dtype`. It must broadcast to `shape`."""
    tensor = convert(as_operand(value, dtype), dtype)
    _check_fits(tensor.shape, shape, role)
    return tensor


def _clamped(bound: Operand, dtype: DType, shape: Shape) -> Tensor:
    """A bound in `dtype`. A number must fit, and a tensor is clamped."""
    if isinstance(bound, Tensor):
        bound = F.clip(bound, dtype.lowest, dtype.highest)
    return _parameter(bound, dtype, shape, "a bound")


def _check_fits(given: Shape, shape: Shape, role: str) -> None:
    """Refuses sizes that would enlarge the result. The ops that follow check those of dims."""
    Rules().broadcasts_to(given, shape, f"{role} must broadcast to the shape of the result")
