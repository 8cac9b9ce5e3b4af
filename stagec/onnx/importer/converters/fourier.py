"""Fast Fourier transforms, written with `F`. A last axis of 2 holds a complex number.

They compute in float64, so that large terms cancel. A fixed length is split into factors, each of
which is one small matmul. Any other length becomes a convolution whose length is a power of two.
"""

from __future__ import annotations

import math

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import read_size
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType

#: A transform up to this length is one matmul, and a longer one is split into such factors.
_MOST_RADIX = 32
#: Up to this length, a matmul is still quicker than the convolution's three transforms.
_MOST_PRIME = 256


def fft(x: Tensor) -> Tensor:
    """The transform of `[..., length, 2]`, or of the real numbers in `[..., length, 1]`."""
    length = x.shape[-2]
    if not isinstance(length, int):
        return _by_convolution(x, _power_of_two_from(2 * length))
    if length <= _MOST_RADIX:
        return _by_matrix(x)
    factors = [factor for factor in range(2, _MOST_RADIX + 1) if length % factor == 0]
    if factors:
        return _by_factors(x, factors[-1])
    if length <= _MOST_PRIME:
        return _by_matrix(x)
    return _by_convolution(x, 1 << (2 * length - 1).bit_length())


def conjugate(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * F.asarray([1, -1], dtype=x.dtype)


def _product(x: Tensor, y: Tensor) -> Tensor:
    """The product of `x`, which may be real, and the complex `y`."""
    if x.shape[-1] == 1:
        return x * y
    return x[..., :1] * y + x[..., 1:] * _times_i(y)


def _roots(steps: Tensor, period: Size | Tensor) -> Tensor:
    """`exp(-2πi * steps / period)`. The integers are reduced first, which loses nothing."""
    angles = F.astype(steps % period, DType.float64) * -math.tau / period
    return F.stack([F.cos(angles), F.sin(angles)], axis=-1)


def _by_matrix(x: Tensor) -> Tensor:
    *batch, length, parts = x.shape
    roots = _roots(views.positions(length, 1) * views.positions(length), length)
    matrix = F.stack([roots, _times_i(roots)][: int(parts)], axis=1)
    rows = F.reshape(x, (*batch, length * parts))
    return F.reshape(rows @ F.reshape(matrix, (length * parts, length * 2)), (*batch, length, 2))


def _times_i(x: Tensor) -> Tensor:
    return F.flip(conjugate(x), axis=-1)


def _by_factors(x: Tensor, radix: int) -> Tensor:
    """Cooley and Tukey's step: transforms of length `radix`, and then of the other factor."""
    *batch, length, parts = x.shape
    rest = length // radix
    columns = F.swapaxes(F.reshape(x, (-1, radix, rest, parts)), 1, 2)
    twiddles = _roots(views.positions(rest, 1) * views.positions(radix), length)
    rows = F.swapaxes(_product(_by_matrix(columns), twiddles), 1, 2)
    return F.reshape(F.swapaxes(fft(rows), 1, 2), (*batch, length, 2))


def _by_convolution(x: Tensor, padded: Size) -> Tensor:
    """Bluestein's method. `padded` is a power of two, and at least twice the length."""
    length = x.shape[-2]
    transform = fft if isinstance(padded, int) else _by_halving
    chirp = _roots(views.positions(length) ** 2, 2 * length)
    distances = F.minimum(views.positions(padded), padded - views.positions(padded))
    response = transform(conjugate(_roots(distances**2, 2 * length)))
    spectrum = transform(F.pad(_product(x, chirp), {-2: (0, padded - length)}))
    convolved = conjugate(transform(conjugate(_product(spectrum, response)))) / padded
    return _product(views.narrowed(convolved, x.ndim - 2, 0, length), chirp)


def _by_halving(x: Tensor) -> Tensor:
    """Stockham's transform, for a power of two that only the run knows: a loop of like steps."""
    length = x.shape[-2]
    positions = views.positions(length)
    roots = _roots(positions, length)

    def doubled(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        span, y = state
        evens = positions // (2 * span) * span + positions % span
        twiddles = F.take(roots, positions % (2 * span) * (length // (2 * span)), axis=0)
        odds = _product(F.take(y, evens + length // 2, axis=-2), twiddles)
        return 2 * span, F.take(y, evens, axis=-2) + odds

    result: Tensor = F.while_loop(lambda state: state[0] < length, doubled, (F.asarray(1), x))[1]
    return result


def _power_of_two_from(size: Size) -> Size:
    """The least power of two that reaches `size`."""
    powers = 2 ** views.positions(62)
    return read_size(F.min(F.where(powers >= size, powers, powers[-1])))
