"""Generates stagec/compiler/codegen/math/coefficients.py. It needs mpmath.

Run it from the repository's root: `python tools/fit_polynomials.py`.

Each polynomial is the shortest weighted minimax fit that meets its tolerance. The weight turns an
error of the polynomial into the relative error of the function that is built on it.

A "wide" polynomial is for a float32 function that works in float64.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

OUTPUT = Path("stagec/compiler/codegen/math/coefficients.py")
PRECISIONS = {"float32": 24, "float64": 53}
GRID_POINTS = 300
EXCHANGES = 6
REWEIGHTINGS = 12
mp.mp.dps = 60


class Fit(NamedTuple):
    """`function` on [start, stop]. `tolerance` counts in units of the dtype's rounding error."""

    name: str
    description: str
    function: Callable
    weight: Callable
    start: float
    stop: float
    tolerance: float


def odd_series(name: str, formula: str, function: Callable, stop: float, tolerance: float) -> Fit:
    """The terms of an odd function that follow its leading x."""
    return Fit(
        name,
        f"{formula} = x + x**3 * P(x**2), for |x| <= {stop}.",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        stop**2,
        tolerance,
    )


def power_of_two(name: str, tolerance: float) -> Fit:
    return Fit(
        name,
        "2**x = 1 + x * P(x), for |x| <= 1/2.",
        lambda x: mp.powm1(2, x) / x,
        lambda x: abs(x) / 2**x,
        -0.5001,
        0.5001,
        tolerance,
    )


def erfc_argument(t):
    """The x for which x / (x + 2) - 1/2 is `t`."""
    return (2 + 4 * t) / (1 - 2 * t)


def erfc_divisor(x):
    return mp.exp(-x * x) / mp.erfc(x)


def fits(precision: int) -> Iterator[Fit]:
    single = precision == PRECISIONS["float32"]
    erf_limit, erfc_limit = (4, 10.1) if single else (6, 27.3)
    (root_pi,) = split(mp.sqrt(mp.pi), precision)
    yield Fit(
        "EXP",
        "exp(x) = 1 + x * P(x), for |x| <= log(2) / 2.",
        lambda x: mp.expm1(x) / x,
        lambda x: abs(x) / mp.exp(x),
        -0.3467,
        0.3467,
        1.7,
    )
    if single:
        yield power_of_two("EXP2", 1.7)
    yield Fit(
        "EXPM1",
        "expm1(x) = x + x**2 * P(x), for |x| <= log(2) / 2.",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        -0.3467,
        0.3467,
        0.3,
    )
    yield Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 * s + s**3 * P(s**2), for |s| <= 0.1716.",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        0,
        0.1716**2,
        0.3,
    )
    if not single:
        yield Fit(
            "LOG_EXTENDED",
            "log((1 + s) / (1 - s)) = 2 * s + 2 / 3 * s**3 + s**5 * P(s**2), for |s| <= 0.1716.",
            lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
            lambda z: z**2 / 2,
            0,
            0.1716**2,
            2**-14,
        )
    yield odd_series("SINH", "sinh(x)", mp.sinh, 1, 0.3)
    yield odd_series("SIN", "sin(x)", mp.sin, 0.7854, 0.1)
    yield Fit(
        "COS",
        "cos(x) = 1 + x**2 * P(x**2), for |x| <= 0.7854.",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        0,
        0.7854**2,
        0.1,
    )
    yield odd_series("ASIN", "asin(x)", mp.asin, 0.5, 0.2)
    yield odd_series("ATAN", "atan(x)", mp.atan, 1, 0.3)
    yield Fit(
        "ERF_NEAR",
        "erf(x) = x + x * P(x**2), for |x| <= 1.",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        0,
        1,
        0.7,
    )
    yield Fit(
        "ERF_FAR",
        "erf(x) = 1 - exp(P(x - 1)), from 1 to where it rounds to 1.",
        lambda t: mp.log(mp.erfc(t + 1)),
        # The floor keeps the fit close enough for erf to round to 1 at the end of the range.
        lambda t: max(mp.erfc(t + 1), 2.0 ** (4 - precision)),
        0,
        erf_limit - 1,
        1,
    )
    yield Fit(
        "ERFC",
        "erfc(x) = exp(-x**2) / (sqrt(pi) * x + 1 + q * P(q - 1/2)), for q = x / (x + 2) >= 0.",
        lambda t: (erfc_divisor(erfc_argument(t)) - root_pi * erfc_argument(t) - 1) / (t + 0.5),
        lambda t: (t + 0.5) / erfc_divisor(erfc_argument(t)),
        -0.5,
        erfc_limit / (erfc_limit + 2) - 0.5,
        0.7,
    )


def wide_fits() -> Iterator[Fit]:
    """The tolerances count in the rounding errors of float32."""
    yield power_of_two("WIDE_EXP2", 0.002)
    yield Fit(
        "WIDE_LOG2",
        "log2((1 + s) / (1 - s)) = s * P(s**2), for |s| <= 0.1716.",
        lambda z: 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) / mp.log(2),
        lambda z: mp.log(2) / 2,
        0,
        0.1716**2,
        0.0001,
    )
    yield odd_series("WIDE_SIN", "sin(x)", mp.sin, 1.5708, 0.01)


def normal_tail_ratio(x):
    """The normal distribution's tail beyond x, over the Gaussian as float32 can spell it."""
    (rate,) = split(-1 / mp.log(4), PRECISIONS["float32"])
    return mp.ncdf(-x) / 2 ** (rate * x * x)


def alternating_peaks(errors: list, count: int) -> list[int]:
    """The positions of at most `count` extreme errors of alternating sign."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(samples: list[tuple], terms: int) -> tuple[list, float]:
    """Minimax coefficients, constant first, and their error, for (x, value, weight) samples."""
    reference = [round(i * (len(samples) - 1) / (terms + 0.1)) for i in range(terms + 1)]
    for _ in range(EXCHANGES):
        chosen = [samples[i] for i in reference]
        rows = [
            [*(x**power for power in range(terms)), (-1) ** row / weight]
            for row, (x, _, weight) in enumerate(chosen)
        ]
        *coefficients, _ = mp.lu_solve(rows, [value for _, value, _ in chosen])
        errors = [w * (mp.polyval(coefficients[::-1], x) - value) for x, value, w in samples]
        reference = alternating_peaks(errors, terms + 1)
        if len(reference) <= terms:
            break
    return coefficients, max(map(abs, errors))


def grid(start: float, stop: float) -> list:
    """Points that crowd towards both ends, as the extreme errors of a fit do."""
    angles = [mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS)]
    return [start + (stop - start) * (1 - mp.cos(angle)) / 2 for angle in angles]


def shortest_polynomial(fit: Fit, precision: int, stored_bits: int) -> list[float]:
    """The fewest coefficients that meet the tolerance, rounded to `stored_bits`."""
    samples = [(x, fit.function(x), fit.weight(x)) for x in grid(fit.start, fit.stop)]
    for terms in itertools.count(2):
        coefficients, error = remez(samples, terms)
        if error * 2**precision <= fit.tolerance:
            break
    print(f"{fit.name}, {precision} bits: {terms} terms, error {float(error * 2**precision):.2g}")
    return [split(coefficient, stored_bits)[0] for coefficient in coefficients]


def quotient_of_polynomials(samples: list[tuple], at_zero: float, degree: int) -> tuple[list, list]:
    """A numerator and a denominator that fit the samples, and give exactly `at_zero` at 0.

    Each round solves a linear problem, whose weights grow where the last one erred most.
    """
    powers = range(1, degree + 1)
    emphasis, below = [1] * len(samples), [1]
    for _ in range(REWEIGHTINGS):
        rows, values = [], []
        for (x, value, weight), stress in zip(samples, emphasis, strict=True):
            scale = weight * mp.sqrt(stress) / mp.polyval(below[::-1], x)
            terms = [scale * x**power for power in powers]
            rows.append([*terms, *(-value * term for term in terms)])
            values.append(scale * (value - at_zero))
        found = list(mp.lu_solve(rows, values))
        above, below = [at_zero, *found[:degree]], [1, *found[degree:]]
        errors = [
            weight * abs(mp.polyval(above[::-1], x) / mp.polyval(below[::-1], x) - value)
            for x, value, weight in samples
        ]
        emphasis = [stress * e / max(errors) for stress, e in zip(emphasis, errors, strict=True)]
    return above, below


def split(number, *widths: int) -> tuple[float, ...]:
    """Floats of so many significant bits that add up to `number`."""
    pieces = []
    for width in widths:
        with mp.workprec(width):
            pieces.append(float(+number))
        number -= pieces[-1]
    return tuple(pieces)


def listing(items, indent: str) -> str:
    """A tuple's source text, with three items to a line."""
    rows = [items[start : start + 3] for start in range(0, len(items), 3)]
    lines = [f"{indent}    {', '.join(map(str, row))},\n" for row in rows]
    return f"(\n{''.join(lines)}{indent})"


def row(name: str, description: str, items) -> str:
    return f"#: {description}\n{name} = {listing(items, '')}  # fmt: skip\n"


def table(name: str, description: str, by_dtype: dict) -> str:
    entries = [f"    DType.{dtype}: {listing(x, '    ')},\n" for dtype, x in by_dtype.items()]
    return f"#: {description}\n{name} = {{\n{''.join(entries)}}}  # fmt: skip\n"


def polynomial_tables() -> Iterator[str]:
    tables: dict[str, dict] = {}
    descriptions = {}
    for dtype, precision in PRECISIONS.items():
        for fit in fits(precision):
            tables.setdefault(fit.name, {})[dtype] = shortest_polynomial(fit, precision, precision)
            descriptions[fit.name] = fit.description
    for name, by_dtype in tables.items():
        yield table(name, descriptions[name], by_dtype)
    for fit in wide_fits():
        yield row(fit.name, fit.description, shortest_polynomial(fit, *PRECISIONS.values()))


def normal_tail_tables() -> Iterator[str]:
    """The rounding of the Gaussian's exponent grows with x**2, so the fit's error may grow too."""
    ratios = [(x, normal_tail_ratio(x)) for x in grid(0, 14.5)]
    samples = [(x, ratio, 1 / (ratio * (1 + x * x / 4))) for x, ratio in ratios]
    above, below = (
        [split(coefficient, PRECISIONS["float32"])[0] for coefficient in polynomial]
        for polynomial in quotient_of_polynomials(samples, 0.5, 4)
    )
    formula = "erfc(x / sqrt(2)) / 2 = exp(-x**2 / 2) * P(x) / Q(x) in float32, for x <= 14.5."
    yield row("NORMAL_TAIL_ABOVE", formula, above)
    yield row("NORMAL_TAIL_BELOW", "That Q.", below)


def constant_tables() -> Iterator[str]:
    yield table(
        "LN2_PARTS",
        "log(2). The first part times any exponent is exact.",
        {"float32": split(mp.log(2), 15, 24), "float64": split(mp.log(2), 41, 53)},
    )
    yield f"ROOT_PI = {float(mp.sqrt(mp.pi))}\n"
    with mp.workprec(1400):
        bits = int(mp.floor(2 / mp.pi * mp.mpf(2) ** (64 * 19)))
    words = [f"0x{bits >> 64 * position & 2**64 - 1:016X}" for position in reversed(range(20))]
    for name, description, items in [
        ("HALF_PI_PARTS", "pi / 2, in short parts.", split(mp.pi / 2, 33, 33, 33, 53)),
        ("HALF_PI", "pi / 2, and the error of that float64.", split(mp.pi / 2, 53, 53)),
        ("LOG10_E", "1 / log(10), and the error of that float64.", split(1 / mp.log(10), 53, 53)),
        ("TWO_THIRDS", "2 / 3, and the error of that float64.", split(mp.mpf(2) / 3, 53, 53)),
        ("TWO_OVER_PI_WORDS", "The bits of 2 / pi. The first word is its whole part.", words),
    ]:
        yield row(name, description, items)


def main() -> None:
    header = (
        '"""Polynomials P, constant term first, and constants of more than working precision.\n\n'
        'tools/fit_polynomials.py generates this file.\n"""\n\n'
        "from stagec.ir.dtypes import DType\n"
    )
    tables = [*polynomial_tables(), *normal_tail_tables(), *constant_tables()]
    OUTPUT.write_text("\n".join([header, *tables]))


if __name__ == "__main__":
    main()
