"""A program is a list of steps, each of which makes a value from two earlier ones."""

from dataclasses import dataclass

import numpy as np

from stagec import BufferType, Dim, DType, TensorType, compilation
from stagec import functional as F
from stagec.ir.dtypes import as_dtype
from tests.helpers import sample, widened
from tests.random_programs import layers, loops
from tests.random_programs.operations import OPERATIONS

NESTED = ["body", "cond", "while", "scan_body"]
#: How an argument declares a size.
AXIS_KINDS = {
    "static": lambda size, owner: size,
    "dim": lambda size, owner: Dim(f"n{size}"),
    "bounded": lambda size, owner: Dim(f"upto{size}", max=max(size, 1)),
    "checked": lambda size, owner: Dim(f"{owner}{size}"),
}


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
        if self.name == "scan_body":
            return loops.scan_body(xp, self.number % 2 == 1, call, x, y)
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
