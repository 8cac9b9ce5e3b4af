"""Internal ops, which stagec adds on the way to a program: packed matmuls, checks, kernels."""

from __future__ import annotations

import numpy as np

from stagec.errors import InvalidTypeError, Location, OutOfRangeError, ShapeError
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.dtypes import Array, DType
from stagec.ir.op import Batching, Category, Op
from stagec.ir.ops.control import Call
from stagec.ir.ops.linalg import MatMul
from stagec.ir.ops.views import window_count
from stagec.ir.rules import Check, Rules, check_indices, check_rank, same_dtype
from stagec.ir.types import TensorType


class Packed(Op):
    """A contraction whose second operand is a weight in the layout that register tiles read."""

    category = Category.CONTRACTION
    is_internal = True


class PackedMatMul(Packed):
    """A matmul whose right operand is cut into panels: `[..., panels, k, panel_width]`.

    The panels may hold more than `columns` columns. The operands may be narrower than the
    `accumulator`, as for `MatMul`. Without one, it is the left operand's dtype.
    """

    mnemonic = "packed_matmul"
    optional_attributes = ("accumulator",)
    columns: int
    accumulator: DType | None = None

    def infer(self, rules: Rules, left: TensorType, panels: TensorType) -> TensorType:
        if panels.rank < 3 or not panels.is_static:
            raise ShapeError("the panels need three axes or more, of fixed sizes")
        *batch, count, depth, width = panels.shape
        rules.at_least(count * width, self.columns, "the panels are too few")
        right = TensorType(panels.dtype, (*batch, depth, self.columns))
        return MatMul(self.accumulator or left.dtype).infer(rules, left, right)

    def evaluate(self, left: Array, panels: Array) -> Array:
        *batch, count, depth, width = panels.shape
        right = np.swapaxes(panels, -3, -2).reshape(*batch, depth, count * width)
        return MatMul(self.accumulator).evaluate(left, right[..., : self.columns])


class WinogradConv(Packed):
    """A 3x3 convolution of the padded NHWC images `x` with `filters` filters, by F(2x2, 3x3).

    `panels` holds the 16 transforms of the filters: `[16, panels, channels, width]`. `taps` holds
    their 9 taps likewise, for the outputs that have to be computed directly. A saved module may
    lack the taps, and can then be read but not run.
    """

    mnemonic = "winograd_conv"
    filters: int

    def infer(
        self, rules: Rules, x: TensorType, panels: TensorType, taps: TensorType | None = None
    ) -> TensorType:
        check_rank(x, 4, "the input")
        check_rank(panels, 4, "the weight")
        if same_dtype(x, panels) is not DType.float32:
            raise InvalidTypeError("it is defined for float32 only")
        if not panels.is_static or panels.shape[0] != 16 or panels.shape[3] not in (8, 16, 32):
            raise ShapeError("the weight needs 16 planes of panels that are 8, 16 or 32 wide")
        if taps not in (None, TensorType(x.dtype, (9, *panels.shape[1:]))):
            raise ShapeError("the taps need 9 planes like those of the weight")
        PackedMatMul(self.filters).infer(rules, TensorType(x.dtype, (1, x.shape[3])), panels)
        pixels = [window_count(rules, extent, 3, 1, 1) for extent in x.shape[1:3]]
        return TensorType(x.dtype, (x.shape[0], *pixels, self.filters))

    def evaluate(self, x: Array, panels: Array, taps: Array) -> Array:
        filters = taps.transpose(2, 0, 1, 3).reshape(x.shape[3], 3, 3, -1)[..., : self.filters]
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        return np.tensordot(windows, filters.astype(np.float64), 3).astype(x.dtype)


class RunCheck(Op):
    """An op that may end the run with an error."""

    may_fail = True
    is_internal = True


class CheckSizes(RunCheck):
    """Ends the run with an error unless `left == right`, or without `is_equality`, `left >= right`.

    The error gives the `reason`. It is an `IndexError` if `is_range` is set, and else a
    `ShapeError`. It states a `Check` that no other op makes, or one that applies only when a
    branch or a loop runs.
    """

    mnemonic = "check_sizes"
    left: Size
    is_equality: bool
    right: Size
    reason: str
    is_range: bool

    @staticmethod
    def of(check: Check) -> CheckSizes:
        is_equality, is_range = check.relation == "==", check.error is OutOfRangeError
        return CheckSizes(check.left, is_equality, check.right, check.reason, is_range)

    @property
    def check(self) -> Check:
        error = OutOfRangeError if self.is_range else ShapeError
        return Check(self.left, "==" if self.is_equality else ">=", self.right, self.reason, error)

    def infer(self, rules: Rules) -> tuple[()]:
        rules.checks.append(self.check)
        return ()


class CheckIndices(RunCheck):
    """Ends the run with an `IndexError` unless `span` elements from each index lie within `extent`.

    A negative one of the `indices` counts from the end, unless `is_length` is set.
    """

    mnemonic = "check_indices"
    extent: Size
    span: Size
    is_length: bool

    def infer(self, rules: Rules, indices: TensorType) -> tuple[()]:
        check_indices(indices)
        return ()


class ReadSize(RunCheck):
    """Gives the late symbol `size` the value of an int64 scalar.

    If that lies outside the symbol's bounds, the run ends with a `ShapeError` that gives `reason`.
    """

    mnemonic = "read_size"
    batching = Batching.CUSTOM
    size: Size
    reason: str

    @property
    def made_sizes(self) -> tuple[Dim, ...]:
        return (self.size,) if isinstance(self.size, Dim) else ()

    def infer(self, rules: Rules, value: TensorType) -> tuple[()]:
        if not (isinstance(self.size, Dim) and self.size.name and dims.is_late(self.size)):
            raise ShapeError(f"{self.size} is not the name of a size that depends on data")
        if value != TensorType(DType.int64, ()):
            raise InvalidTypeError(f"a size is read from an int64 scalar, not from {value}")
        return ()

    def failure(self, value: int, location: Location | None) -> ShapeError:
        """The error for a `value` that is out of bounds."""
        low, high = dims.bounds(self.size)
        excess = f"less than {low}" if value < low else f"more than {high}"
        return ShapeError(f"{self.reason} ({value} is {excess})", location)


class Kernel(Call):
    """A group of ops that runs as one loop nest. Only its operands and results are in memory."""

    mnemonic = "kernel"
    is_scope = False
    category = Category.OTHER
    batching = Batching.NONE
    is_internal = True


class Prepare(Call):
    """A computation on weights and constants alone, which runs once, at binding."""

    mnemonic = "prepare"
    category = Category.OTHER
    batching = Batching.NONE
    is_internal = True
