"""Reading and writing the caller's memory. These ops take effect in program order."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.errors import InvalidTypeError, InvalidValueError
from stagec.ir.dims import Shape
from stagec.ir.dtypes import Array
from stagec.ir.op import Batching, Category, Op
from stagec.ir.ops.indexing import Indexed, IndexRange, Scatter, check_starts, shifted_index
from stagec.ir.ops.views import check_window, window_slices
from stagec.ir.rules import Rules, check_axes, same_dtype
from stagec.ir.types import BufferType, ShapedType, TensorType


def _check_buffer(buffer: ShapedType) -> None:
    if not isinstance(buffer, BufferType):
        raise InvalidTypeError("the first operand must be a buffer; stage it as a BufferType")


class BufferLoad(Op):
    """What `buffer` holds at this point of the program."""

    mnemonic = "buffer_load"
    category = Category.BUFFER
    batching = Batching.CUSTOM

    @classmethod
    def accepts_buffer(cls, position: int) -> bool:
        return True

    def infer(self, rules: Rules, buffer: ShapedType) -> TensorType:
        _check_buffer(buffer)
        return TensorType(buffer.dtype, buffer.shape)

    def evaluate(self, buffer: Array) -> Array:
        return buffer.copy()


class BufferWrite(Indexed):
    """An op that writes its second operand into its first, a buffer, and has no output."""

    category = Category.BUFFER
    written_operands = (0,)

    @classmethod
    def accepts_buffer(cls, position: int) -> bool:
        return position == 0


class BufferStore(BufferWrite):
    """Writes `x` into a window of `buffer`, which has the same rank.

    The window begins at `starts` and advances by `steps`. Each of `dynamic_axes` takes its start
    from a further operand instead, as in `DynamicSlice`, and has a start of 0 and a step of 1 here.
    """

    mnemonic = "buffer_store"
    starts: Shape
    steps: tuple[int, ...]
    dynamic_axes: tuple[int, ...]

    def infer(
        self, rules: Rules, buffer: ShapedType, x: TensorType, *dynamic_starts: TensorType
    ) -> tuple[()]:
        _check_buffer(buffer)
        same_dtype(buffer, x)
        check_window(rules, buffer.shape, self.starts, x.shape, self.steps)
        check_axes(self.dynamic_axes, buffer.rank)
        check_starts(rules, x.shape, self.dynamic_axes, dynamic_starts)
        if any((self.starts[axis], self.steps[axis]) != (0, 1) for axis in self.dynamic_axes):
            raise InvalidValueError("a slice with a run-time start needs a step of 1")
        return ()

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        buffer, x = operands[:2]
        return [
            IndexRange(2 + i, buffer.shape[a], x.shape[a]) for i, a in enumerate(self.dynamic_axes)
        ]

    def evaluate(self, buffer: Array, x: Array, *dynamic_starts: Array) -> Array:
        axes = self.dynamic_axes
        sizes = tuple(buffer.shape[i] if i in axes else n for i, n in enumerate(x.shape))
        region = buffer[window_slices(self.starts, sizes, self.steps)] if sizes else buffer
        region[shifted_index(sizes, x.shape, axes, dynamic_starts)] = x
        return buffer


class BufferScatter(BufferWrite):
    """Writes `updates`, in their order, where a `Gather` of `axis` and `indices` reads `buffer`."""

    mnemonic = "buffer_scatter"
    is_sequential = True
    axis: int

    @property
    def scatter(self) -> Scatter:
        """The op that gives the same as a new tensor."""
        return Scatter(self.axis, "replace")

    def infer(
        self, rules: Rules, buffer: ShapedType, updates: TensorType, *indices: TensorType
    ) -> tuple[()]:
        _check_buffer(buffer)
        self.scatter.infer(rules, TensorType(buffer.dtype, buffer.shape), updates, *indices)
        return ()

    def index_ranges(self, *operands: ShapedType) -> Sequence[IndexRange]:
        return self.scatter.index_ranges(*operands)

    def evaluate(self, buffer: Array, updates: Array, *indices: Array) -> Array:
        buffer[...] = self.scatter.evaluate(buffer, updates, *indices)
        return buffer
