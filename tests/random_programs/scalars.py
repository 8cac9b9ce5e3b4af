"""Random programs of numbers, dims and NumPy scalars beside tensors, with values far from zero.

Every value is a result. Each is compared with what its step makes of the operand that the run
itself had, so one rounding is all the error allowed, and none builds up.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from stagec import CPU, DType, InvalidValueError, Tensor, TensorType, compilation, jit, vmap
from stagec import functional as F
from stagec.ir.dtypes import as_dtype, convert
from tests.reference import interpret

DTYPES = [*[DType.float16, DType.bfloat16, DType.float64, DType.int64] * 2, *DType]
DTYPES.remove(DType.bool)
SIZES = [1, 3, 17, 130, 300, 300, 2049, 70_000]
CENTERS = [0, 0, 100, -3000, 60_000, 10**7, 1_700_000_000_000, 2**62]
NUMBERS = [1, 3, -7, 127, 300, 2049, 70_000, 2**40, 0.1, -2.5, 1e-8, 1e5, 3000.3, 1.7e12]
NUMBERS += [np.float64(0.1), np.float64(-1e5), np.float32(0.3), np.float16(3)]
NUMBERS += [np.int64(70_000), np.int8(5), np.uint8(200)]

#: Each makes a scalar from a number and from the size of the input.
SCALARS = {
    "number": lambda number, n: number,
    "size": lambda number, n: n,
    "negated size": lambda number, n: 1 - n,
    "root of size": lambda number, n: n**-0.5,
    "ratio": lambda number, n: number / n,
    "power": lambda number, n: 2 ** (n % 11),
}
ARITHMETIC = ["add", "subtract", "multiply", "divide", "floor_divide", "remainder", "maximum"]
ARITHMETIC += ["minimum", "hypot", "atan2"]
COMPARISONS = ["less", "greater_equal", "equal"]
STATISTICS = ["mean", "var", "std", "scattered sum", "running sum"]
STEP_NAMES = [*ARITHMETIC, *COMPARISONS, *STATISTICS, "clip", "where", "times root"]
#: What integers meet these in does not matter to the result, so float32 will do.
_FOR_FLOATS = {"divide", "hypot", "atan2"}


class Refused(Exception):
    """An int does not fit the dtype of the tensor beside it."""


@dataclass(frozen=True)
class Step:
    name: str
    operand: int
    scalar: str
    number: float
    is_reflected: bool

    def run(self, x, number, n):
        scalar = SCALARS[self.scalar](number, n)
        match self.name:
            case "mean" | "var" | "std":
                return getattr(F, self.name)(x, keepdims=True)
            case "scattered sum":
                return F.scatter(x[:1] * 0, F.zeros(x.shape, F.int64), x, reduce="add")
            case "running sum":
                return F.cumulative_sum(x, dtype=x.dtype)[-1:]
            case "clip":
                return F.clip(x, max=scalar)
            case "where":
                return F.where(x > 0, x, scalar)
            case "times root":
                return x * F.sqrt(F.abs(scalar * 1.0))
        return getattr(F, self.name)(*self._ordered(x, scalar))

    def _ordered(self, x, scalar):
        return (scalar, x) if self.is_reflected else (x, scalar)

    def expected(self, x, n):
        """The result before its rounding, its dtype, and the magnitude that its error follows."""
        if self.name in STATISTICS:
            return _statistic(self.name, x)
        dtype, scalar = as_dtype(x.dtype), SCALARS[self.scalar](self.number, n)
        if self.name == "times root":
            return _times_root(x, scalar)
        is_python_float = type(scalar) is float
        scalar = scalar.item() if isinstance(scalar, np.generic) else scalar
        if dtype.is_integer and isinstance(scalar, int) and self.name not in _FOR_FLOATS:
            return self._of_integers(x, scalar)
        result_dtype = dtype if dtype.is_float else DType.float32
        is_wide = dtype.itemsize > 2 if dtype.is_integer else dtype is DType.float64
        is_wide |= dtype.is_integer and self.name in COMPARISONS
        if dtype.is_half and self.name in COMPARISONS and is_python_float:
            shown = float(np.float32(scalar).astype(x.dtype))
            scalar = shown if 0 < abs(shown) < math.inf else scalar
        result = self._on_numpy(x.astype(float), scalar if is_wide else float(np.float32(scalar)))
        return result, DType.bool if self.name in COMPARISONS else result_dtype, abs(result * 1.0)

    def _of_integers(self, x, scalar):
        dtype = as_dtype(x.dtype)
        if self.name in COMPARISONS:
            return self._on_numpy(x, scalar), DType.bool, 0
        scalar = min(scalar, dtype.highest) if self.name == "clip" else scalar
        if not dtype.lowest <= scalar <= dtype.highest:
            raise Refused
        return self._on_numpy(x, x.dtype.type(scalar)), dtype, 0

    def _on_numpy(self, x, scalar):
        if self.name == "where":
            return np.where(x > 0, x, scalar)
        return getattr(np, "minimum" if self.name == "clip" else self.name)(
            *self._ordered(x, scalar)
        )


def _times_root(x, scalar):
    """The root is a tensor: of a NumPy scalar's dtype, or float32 that float64 sees through."""
    dtype, factor = as_dtype(x.dtype), scalar * 1.0
    own = as_dtype(factor.dtype) if isinstance(factor, np.generic) else DType.float32
    root = math.sqrt(abs(factor))
    result = x.astype(float) * (float(np.float16(root)) if own is DType.float16 else root)
    return result, F.result_type(dtype, own), abs(result)


def _statistic(name, x):
    dtype = as_dtype(x.dtype)
    if name.endswith("sum") and dtype.is_integer:
        return x.sum(keepdims=True, dtype=x.dtype), dtype, 0
    wide = x.astype(np.longdouble) if dtype.is_integer else x.astype(float).astype(np.longdouble)
    function = {"mean": np.mean, "var": np.var, "std": np.std}.get(name, np.sum)
    if name in ("var", "std"):
        result = magnitude = function(wide - wide[0], keepdims=True)
    else:
        result, magnitude = function(wide, keepdims=True), function(abs(wide))
    if dtype is DType.float64:  # It alone has no wider dtype to be summed in.
        magnitude = magnitude * x.size
    return result.astype(float), dtype if dtype.is_float else DType.float32, float(magnitude.max())


@dataclass(frozen=True)
class Program:
    dtype: DType
    size: int
    center: int
    steps: tuple = ()

    def argument(self):
        """Values around `center`, or around the nearest one that the dtype has room for."""
        noise = np.random.default_rng(self.size).normal(0, 20, self.size)
        if self.dtype.is_float:
            return convert(min(self.center, F.finfo(self.dtype).max / 2) + noise, self.dtype)
        center = min(max(self.center, self.dtype.lowest + 100), self.dtype.highest - 100)
        return (noise.clip(-99, 99).astype(np.int64) + center).astype(self.dtype.dtype)

    @property
    def numbers(self):
        return [step.number for step in self.steps]

    def run(self, x, numbers):
        values = [x]
        for step, number in zip(self.steps, numbers, strict=True):
            values.append(step.run(values[step.operand], number, x.shape[0]))
        return values[1:]

    def on_its_numbers(self, x):
        return self.run(x, self.numbers)


def random_program(random):
    """It comes with whether its last step is to be refused."""
    program = Program(*map(random.choice, (DTYPES, SIZES, CENTERS)))
    values, steps, usable = [program.argument()], [], [0]
    for _ in range(random.randint(3, 8)):
        scalar = random.choice(["number"] * 4 + list(SCALARS))
        choices = STEP_NAMES, usable, [scalar], NUMBERS, [False, True]
        step = Step(*map(random.choice, choices))
        try:
            with np.errstate(all="ignore"):
                result, dtype, _ = step.expected(values[step.operand], program.size)
        except Refused:
            # A quotient by a dim has an exact value, which is no error to give.
            if step.name != "floor_divide" and random.random() < 0.3:
                return replace(program, steps=(*steps, step)), True
            continue
        steps.append(step)
        values.append(convert(result, dtype))
        # A later step would see more digits of a statistic of integers than its result shows.
        is_hidden = step.name in STATISTICS and values[step.operand].dtype != values[-1].dtype
        if not (dtype.is_bool or is_hidden) and _is_moderate(values[-1]):
            usable.append(len(steps))
    return replace(program, steps=tuple(steps)), False


def _is_moderate(x):
    """Whether its squares can be summed in float32."""
    magnitudes = abs(x.astype(float))
    return bool(np.all((magnitudes == 0) | ((magnitudes > 1e-12) & (magnitudes < 1e16))))


def _staged(program, size, device=None):
    spec = TensorType(program.dtype, [size], device or CPU())
    return compilation.stage(program.on_its_numbers)(spec)


def compiled(program, x, *, is_symbolic, device=None):
    return _staged(program, "n" if is_symbolic else x.size, device).compile()(x)


PATHS = {
    "interpreted": lambda program, x: interpret(_staged(program, "n")._program, [x]),
    "fixed": partial(compiled, is_symbolic=False),
    "symbolic": partial(compiled, is_symbolic=True),
    "lazy": lambda program, x: program.on_its_numbers(Tensor(x)),
    "jit": lambda program, x: jit(lambda x, numbers: program.run(x, numbers), dims={0: ["n"]})(
        x, program.numbers
    ),
    "vmap": lambda program, x: [y[1] for y in vmap(program.on_its_numbers)(np.stack([x, x]))],
}


def check(program, is_refused, paths):
    """`paths` are by name. Each takes the program and its argument, and gives the results."""
    x = program.argument()
    for name, path in paths.items():
        if is_refused:
            with pytest.raises(InvalidValueError, match="does not fit"):
                [np.asarray(result) for result in path(program, x)]
            continue
        values = [x, *map(np.asarray, path(program, x))]
        for step, actual in zip(program.steps, values[1:], strict=True):
            with np.errstate(all="ignore"):
                _compare(actual, *step.expected(values[step.operand], x.size), f"{name}: {step}")


def _compare(actual, exact, dtype, magnitude, label):
    assert (actual.dtype, actual.shape) == (dtype.dtype, exact.shape), label
    if not dtype.is_float:
        np.testing.assert_array_equal(actual, exact, label)
        return
    # A few roundings in the dtype of the arithmetic, then one to that of the result.
    slack = 8 * np.nan_to_num(magnitude, posinf=0) * float(ml_dtypes.finfo(dtype.widened.dtype).eps)
    low, high = (convert(exact + error, dtype).astype(float) for error in (-slack, slack))
    found = actual.astype(float)
    is_right = ((low <= found) & (found <= high)) | (np.isnan(found) & np.isnan(exact))
    assert is_right.all(), f"{label}: {found[~is_right][:3]} for {exact[~is_right][:3]}"
