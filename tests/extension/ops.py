"""Ops that several tests use. The example package's are imported from where they lie."""

import sys
from dataclasses import dataclass

import numpy as np

from stagec import functional as F
from stagec.extension import ExtensionOp, apply, cached, require_equal
from tests.processes import ROOT

PACKAGE = ROOT / "examples" / "stagec-signal"
sys.path.append(str(PACKAGE))

from stagec_signal import Fft, Fir, Snake, fft, fir, snake  # noqa: E402

__all__ = ["Fft", "Fir", "Snake", "fft", "fir", "snake"]

#: The shape of the input in each call of `Times.host_reference`.
CALLS = []


class Unary(ExtensionOp):
    input_count = output_count = 1

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[0])]


@dataclass(frozen=True)
class Times(Unary):
    factor: float
    family_id = "tests.times.v1"

    def host_reference(self, x):
        CALLS.append(x.shape)
        return [x * self.factor]


@dataclass(frozen=True)
class Positive(Unary):
    family_id = "tests.positive.v1"

    def host_reference(self, x):
        if (x < 0).any():
            raise ZeroDivisionError("a negative input")
        return [x]


@dataclass(frozen=True)
class Ramp(Unary):
    family_id = "tests.ramp.v1"

    def host_reference(self, x):
        return [x + cached(x.size, lambda: np.arange(x.size, dtype=x.dtype))]


@dataclass(frozen=True)
class Best(ExtensionOp):
    """The largest entry of each row of `a + b`, and its position, in every way but by elements."""

    family_id = "tests.best.v1"
    input_count = output_count = 2

    def infer_output_meta(self, dtypes, shapes):
        rows, _ = require_equal(*shapes, "the terms differ")
        return [(dtypes[0], [rows]), ("int64", [rows])]

    def host_reference(self, a, b):
        return [(a + b).max(1), (a + b).argmax(1)]

    def expand(self, a, b):
        return [F.max(a + b, axis=1), F.argmax(a + b, axis=1)]

    def cpu_kernel(self, k, a, b, largest, position):
        (row,) = k.tasks(a.shape[0])
        sums = k.scratch(a.dtype, a.shape[1])
        with k.loop(0, a.shape[1]) as i:
            sums[i] = a[row, i] + b[row, i]

        def step(i, best, at):
            return [k.maximum(best, sums[i]), k.where(sums[i] > best, i, at)]

        largest[row], position[row] = k.fold(1, a.shape[1], [sums[0], k.index(0)], step)


@dataclass(frozen=True)
class Compare(ExtensionOp):
    """`a - b` and `a < b`, by elements only."""

    family_id = "tests.compare.v1"
    input_count = output_count = 2

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[0]), ("bool", shapes[0])]

    def elemental(self, b, x, y):
        return [x - y, x < y]


def times(x, factor=2.0, **options):
    (y,) = apply(Times(factor), [x], **options)
    return y
