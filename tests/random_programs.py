"""Random programs that run alike on F and on NumPy.

Inputs are small whole numbers, so most values are exact and may be compared, sorted or truncated.
Those that are rounded go only into continuous functions.
"""

import os
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from stagec import BufferType, Dim, DType, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.ir.dtypes import as_dtype
from tests import random_layers as layers
from tests.helpers import sample, spec_of, widened

#: Large programs reach the kernels' blocks, tiles, bands and split reductions.
IS_LARGE = bool(os.environ.get("STAGEC_RANDOM_LARGE"))
SMALL_SIZES = [3, 17, 2, 1, 5, 8, 33, 64, 130, 7, 0, 4]
LARGE_SIZES = [420, 7, 257, 2, 65, 1030, 9, 1, 128, 4099, 3]
#: The fewest elements of an input, and the most of any value.
SMALL_COUNTS, LARGE_COUNTS = (0, 150_000), (2000, 600_000)
DTYPES = [DType.float32] * 5 + list(DType)
LARGEST_FLOAT = 1000
#: How an argument declares a size.
AXIS_KINDS = {
    "static": lambda size, owner: size,
    "dim": lambda size, owner: Dim(f"n{size}"),
    "bounded": lambda size, owner: Dim(f"upto{size}", max=max(size, 1)),
    "checked": lambda size, owner: Dim(f"{owner}{size}"),
}


def _cut(x, axis, key):
    return x[(slice(None),) * axis + (key,)]


def _splice(xp, x, y, axis, n):
    """The first `n` of `x` and the rest of `y`, each element where it was."""
    return xp.concat([_cut(x, axis, slice(n)), _cut(y, axis, slice(n, None))], axis=axis)


def _linear(x, columns):
    """The product with a constant matrix, of which a symbolic size takes the rows it needs."""
    most = 2 * max(LARGE_SIZES)
    rows = x.shape[-1] if isinstance(x.shape[-1], int) else most
    weights = sample(most, columns, dtype="int8")[:rows] // 4
    return x @ (weights if isinstance(x, np.ndarray) else Tensor(weights)[: x.shape[-1]])


# Each operation takes the namespace, two values of one shape and dtype, an axis and a number.
CONTINUOUS = {
    "add": lambda xp, x, y, axis, n: x + y,
    "multiply": lambda xp, x, y, axis, n: x * y,
    "maximum": lambda xp, x, y, axis, n: xp.maximum(x, y),
    "scale": lambda xp, x, y, axis, n: x * 2 + n,
    "relu": lambda xp, x, y, axis, n: np.maximum(x, 0) if xp is np else xp.relu(x),
    "sum": lambda xp, x, y, axis, n: xp.sum(x, axis=axis, keepdims=n % 2 == 0),
    "total": lambda xp, x, y, axis, n: xp.sum(x),
    "max": lambda xp, x, y, axis, n: xp.max(x, axis=axis),
    "center": lambda xp, x, y, axis, n: x - xp.min(y, axis=axis, keepdims=True),
    "scan": lambda xp, x, y, axis, n: xp.cumulative_sum(x, axis=axis),
    "outer": lambda xp, x, y, axis, n: x[..., None] * y[..., None, :],
    "matmul": lambda xp, x, y, axis, n: x @ xp.matrix_transpose(y),
    "linear": lambda xp, x, y, axis, n: _linear(x, 1 + 11 * n),
    "transpose": lambda xp, x, y, axis, n: xp.moveaxis(x, axis, n % x.ndim),
    "merge": lambda xp, x, y, axis, n: xp.reshape(x, (*x.shape[:axis], -1)),
    "refold": lambda xp, x, y, axis, n: xp.reshape(x, x.shape[::-1]),
    "broadcast": lambda xp, x, y, axis, n: xp.broadcast_to(x, (n, *x.shape)),
    "repeat": lambda xp, x, y, axis, n: xp.repeat(x, 2, axis=axis),
    "flip": lambda xp, x, y, axis, n: xp.flip(x, axis=axis),
    "roll": lambda xp, x, y, axis, n: xp.roll(x, n, axis=axis),
    "slice": lambda xp, x, y, axis, n: _cut(x, axis, slice(n // 2, None, 1 + n % 2)),
    "last": lambda xp, x, y, axis, n: _cut(x, axis, -1),
    "gather": lambda xp, x, y, axis, n: xp.take(x, [-1, 0, n // 2], axis=axis),
    "concat": lambda xp, x, y, axis, n: xp.concat([x, y], axis=axis),
    "splice": _splice,
    "stack": lambda xp, x, y, axis, n: xp.stack([x, y], axis=axis),
    "pad": lambda xp, x, y, axis, n: xp.pad(x, (n % 2, n // 2), constant_values=1),
    "tril": lambda xp, x, y, axis, n: xp.tril(x[None], k=n - 1),
    "tile": lambda xp, x, y, axis, n: xp.tile(x, (1 + n % 2, 2)),
    "diff": lambda xp, x, y, axis, n: xp.diff(x, axis=axis),
    "abs": lambda xp, x, y, axis, n: xp.abs(x - y),
    "clip": lambda xp, x, y, axis, n: xp.clip(x, n, 7),
    "vecdot": lambda xp, x, y, axis, n: xp.vecdot(x, y),
    "convolve": layers.convolve,
    "max_pool": layers.max_pool,
}
DISCONTINUOUS = {
    "less": lambda xp, x, y, axis, n: x < y,
    "where": lambda xp, x, y, axis, n: xp.where(x > n, x, y),
    "remainder": lambda xp, x, y, axis, n: x % (n + 2),
    "argmax": lambda xp, x, y, axis, n: xp.argmax(x, axis=axis),
    "sort": lambda xp, x, y, axis, n: xp.sort(x, axis=axis),
    "along": lambda xp, x, y, axis, n: xp.take_along_axis(
        x, xp.argsort(y, axis=axis, stable=True), axis=axis
    ),
    "any": lambda xp, x, y, axis, n: xp.any(x == y, axis=axis, keepdims=n % 2 == 0),
    "quotient": lambda xp, x, y, axis, n: x // (n + 2),
}
ROUNDING = {
    "tanh": lambda xp, x, y, axis, n: xp.tanh(x / 8),
    "mean": lambda xp, x, y, axis, n: xp.mean(x, axis=axis),
    "softmax": lambda xp, x, y, axis, n: layers.softmax(xp, x / 8, axis),
    "layer_norm": layers.layer_norm,
    "average_pool": layers.average_pool,
    "attention": layers.attention,
    "composed_attention": layers.composed_attention,
}
OPERATIONS = CONTINUOUS | DISCONTINUOUS | ROUNDING
FOR_NUMBERS = {"scale", "relu", "center", "remainder", "linear", "diff", "abs", "clip", "quotient"}
FOR_FLOAT_MATRICES = {"convolve", "max_pool", "average_pool", "attention", "composed_attention"}
QUADRATIC = {"outer", "matmul", "attention", "composed_attention"}
NESTED = ["body", "cond", "while"]
#: The steps to draw from. Those with kernels or control flow of their own come up more often.
STEP_NAMES = ["linear", *OPERATIONS, *NESTED, "cast", "body", *sorted(FOR_FLOAT_MATRICES)]
STEP_NAMES += ["load", "store", "weight", "matmul", "softmax"] * 2


@dataclass(frozen=True)
class Step:
    """Makes one more value from those at the positions `x` and `y`."""

    name: str
    x: int
    y: int
    axis: int = 0
    number: int = 0
    dtype: DType | None = None
    shape: tuple = ()
    body: tuple = ()

    def run(self, xp, values, buffer):
        x, y = values[self.x], values[self.y]
        if self.name == "load":
            return xp.asarray(buffer, copy=True)
        if self.name == "store":
            buffer[self.number // 2 :] = x[self.number // 2 :]
            return x
        if self.name == "weight":
            return layers.weight(xp, x.dtype, self.shape)
        if self.name in NESTED:
            return self._run_nested(xp, x, y, buffer)
        if self.name == "cast":
            fitting = x if as_dtype(x.dtype).is_bool else xp.clip(x, 0, 100)
            return fitting.astype(self.dtype.dtype)
        if xp is not np:
            return OPERATIONS[self.name](xp, x, y, self.axis, self.number)
        result = OPERATIONS[self.name](np, widened(x), widened(y), self.axis, self.number)
        return np.asarray(result, x.dtype if result.dtype.kind == "f" else None)

    def _run_nested(self, xp, x, y, buffer):
        """Runs the body with its operands in either order."""

        def body(first, second):
            return run_steps(xp, self.body, [first, second], buffer)[-1]

        call = compilation.as_subgraph(body) if xp is F else body
        if self.name == "cond":
            is_even = (xp.count_nonzero(x) + self.number) % 2 == 0
            return _cond(xp, is_even, call, lambda x, y: body(y, x), x, y)
        if self.name == "while":
            return _swap_and_repeat(xp, self.number, call, x, y)
        return xp.stack([call(x, y), call(y, x)])


def _cond(xp, predicate, if_true, if_false, *operands):
    if xp is np:
        return (if_true if predicate else if_false)(*operands)
    return xp.cond(predicate, if_true, if_false, *operands)


def _swap_and_repeat(xp, count, body, x, y):
    def step(state):
        done, first, second, _ = state
        return done + 1, second, first, body(second, first)

    state = xp.asarray(0), x, y, body(x, y)
    if xp is not np:
        return xp.while_loop(lambda state: state[0] < count, step, state)[-1]
    for _ in range(count):
        state = step(state)
    return state[-1]


def run_steps(xp, steps, inputs, buffer):
    """The inputs, followed by the value of each step."""
    values = list(inputs)
    for step in steps:
        values.append(step.run(xp, values, buffer))
    return values


@dataclass(frozen=True)
class Program:
    """Steps over two inputs and a buffer of one shape, each axis of one of `AXIS_KINDS`."""

    shape: tuple
    dtype: DType
    axis_kinds: tuple
    steps: tuple = ()
    outputs: tuple = ()

    def arguments(self):
        """Fresh arrays: two inputs and the buffer."""
        whole = "int8" if self.dtype.is_float else self.dtype
        arrays = (sample(*self.shape, dtype=whole, seed=seed) for seed in range(3))
        return [array.astype(self.dtype.dtype) for array in arrays]

    def specs(self):
        axes = [AXIS_KINDS[kind] for kind in self.axis_kinds]
        return [
            kind(self.dtype, [axis(n, owner) for axis, n in zip(axes, self.shape, strict=True)])
            for kind, owner in ((TensorType, "x"), (TensorType, "y"), (BufferType, "buffer"))
        ]

    def run(self, xp, x, y, buffer):
        values = run_steps(xp, self.steps, [x, y], buffer)
        return [values[position] for position in self.outputs]


def programs():
    return st.randoms(use_true_random=False).map(random_program)


def random_program(random, large=IS_LARGE, most_steps=10):
    sizes, (fewest, most) = (LARGE_SIZES, LARGE_COUNTS) if large else (SMALL_SIZES, SMALL_COUNTS)
    shape = ()
    while not shape or not fewest <= np.prod(shape) <= most:
        shape = tuple(random.choice(sizes) for _ in range(random.randint(1, 4)))
    kinds = tuple(random.choice(["static", "static", *AXIS_KINDS]) for _ in shape)
    program = Program(shape, random.choice(DTYPES), kinds)
    x, y, buffer = program.arguments()
    steps, _ = _random_steps(random, [x, y], [True, True], buffer, most_steps, most, depth=2)
    last = len(steps) + 1
    outputs = (last, *(random.randint(0, last) for _ in range(random.randint(0, 3))))
    return replace(program, steps=steps, outputs=outputs)


def _random_steps(random, values, exact, buffer, most_steps, most_elements, depth):
    """Steps that NumPy can run on `values`, and whether the last value is exact."""
    steps = []
    for _ in range(random.randint(most_steps // 2, most_steps)):
        name = random.choice(STEP_NAMES)
        x = max(len(values) - 1 - random.choice([0, 0, 0, 1, 2, 4]), 0)
        alike = [i for i, value in enumerate(values) if spec_of(value) == spec_of(values[x])]
        y = random.choice(alike)
        axis = random.randint(0, max(values[x].ndim - 1, 0))
        step = Step(name, x, y, axis, random.randint(0, 3))
        is_exact = exact[x] and exact[y]
        if not _applies(name, values[x], is_exact, buffer, most_elements, depth):
            continue
        if name == "cast":
            step = replace(step, dtype=random.choice(DTYPES))
        if name == "weight":
            step = replace(step, shape=values[x].shape)
        if name in NESTED:
            operands = [values[x], values[y]]
            body, is_exact = _random_steps(
                random, operands, [is_exact] * 2, buffer.copy(), 4, most_elements, depth - 1
            )
            step = replace(step, body=body)
        written = buffer.copy()
        try:
            with np.errstate(all="raise", under="ignore"):
                result = step.run(np, values, written)
        except (ValueError, IndexError, ZeroDivisionError, FloatingPointError):
            continue
        if _is_modest(result, most_elements):
            buffer[...] = written
            steps.append(step)
            values.append(result)
            exact.append(is_exact and name not in ROUNDING)
    return tuple(steps), exact[-1]


def _applies(name, x, is_exact, buffer, most_elements, depth):
    dtype = as_dtype(x.dtype)
    if name in NESTED:
        return depth > 0 and (is_exact or name != "cond")
    if name in FOR_FLOAT_MATRICES and not (dtype.is_float and x.ndim > 1 and x.size > 0):
        return False
    if name == "store":
        return is_exact and spec_of(x) == spec_of(buffer)
    if name in ROUNDING:
        return dtype in (DType.float32, DType.float64) and x.size > 0 and x.ndim > 0
    if (name in DISCONTINUOUS or name == "cast") and not is_exact:
        return False
    if name in QUADRATIC and x.size * max(x.shape, default=0) > 10 * most_elements:
        return False
    if (
        name in ("gather", "along") and x.size == 0
    ):  # NumPy checks no index when the result is empty.
        return False
    if name == "linear" and dtype is DType.uint64:
        return False
    return x.ndim > 0 and not (dtype.is_bool and name in FOR_NUMBERS)


def _is_modest(value, most_elements):
    if value.size > most_elements or value.ndim > 5:
        return False
    return not as_dtype(value.dtype).is_float or bool(np.all(abs(widened(value)) <= LARGEST_FLOAT))
