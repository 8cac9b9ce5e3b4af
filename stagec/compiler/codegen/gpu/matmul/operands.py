"""An operand of a matmul as a matrix over mn and k, and how a thread can best read it.

An operand is any value that the kernel can evaluate, such as the windows of a convolution. Its
index expressions show which axis is major, and how wide an aligned load can be. Weights that
binding has packed into panels have classes of their own.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.common.sizes import misalignment
from stagec.compiler.codegen.gpu.indexer import VECTOR_BYTES
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.math import conversions
from stagec.compiler.passes.accesses import (
    Domain,
    Variables,
    division_depth,
    stride_of,
    variables_in,
)
from stagec.ir import dims, ops
from stagec.ir.caching import computed_once
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import Index, flatten_index
from stagec.ir.op import View
from stagec.ir.ops.int4 import NIBBLES

T = TypeVar("T")
#: From a place in the batch, an mn and a k to an index of the operand.
IndexOf = Callable[[Index, Size, Size], Index]
#: Symbolic sizes have this value while strides are compared.
_TYPICAL = 64
#: The float32 whose last bit is worth one.
_MAGIC = 2.0**23
_LOW_NIBBLES = 0x0F0F0F0F
#: With its sign flipped, an int8 is an unsigned byte that is greater by the bias.
_INT8_SIGNS, _INT8_BIAS = 0x80808080, 128


class Location(NamedTuple):
    """Where an element lies in an operand of the kernel.

    It is zero padding instead, unless all of `margins` are negative.
    """

    parameter: Value
    offset: Size
    margins: tuple[Size, ...] = ()


class Operand:
    """A value that `Elements` can evaluate. Its elements are summed as `dtype`."""

    #: The consecutive k that one load can give, although the operand is not k-major.
    k_per_load = 1
    #: Whether a few columns lie together in memory for all k, and the next ones are far.
    is_panels = False
    #: The narrowest vector that `read` can give.
    least_width = 1

    def __init__(
        self, kernel: GpuKernel, product: ProductShape, value: Value, index: IndexOf, size_mn: Size
    ) -> None:
        self.kernel, self.value, self.index, self.size_mn = kernel, value, index, size_mn
        self.batch, self.size_k = product.batch, product.depth
        self.dtype = product.node.output.dtype

    @computed_once
    def is_k_major(self) -> bool:
        """Whether the next k is nearer in memory than the next mn."""
        if 1 in (self.size_mn, self.size_k):
            return self.size_mn == 1
        variables = Variables("m")
        batch, (mn, k) = variables.over(self.batch), variables.over((self.size_mn, self.size_k))
        locations = _locations(self.value, self.index(batch, mn, k))
        if not locations:
            return True
        offset = max(locations, key=lambda location: len(variables_in((location.offset,)))).offset
        return distance(offset, k) <= distance(offset, mn)

    def major_last(self, mn: T, k: T) -> tuple[T, T]:
        """The row and the column of a matrix whose rows run along the major axis."""
        return (mn, k) if self.is_k_major else (k, mn)

    def widest(self, most: int) -> int:
        """The widest vector along the major axis that aligned loads can give."""
        while most > 1 and self._misalignment(most, is_copy=False) != 0:
            most //= 2
        return most

    @computed_once
    def load_width(self) -> int:
        """The widest vector that takes one aligned load from each tensor that is read."""
        locations = _locations(self.value, self._probe(1)[0])
        sizes = [location.parameter.dtype.itemsize for location in locations]
        return self.widest(VECTOR_BYTES // max(sizes, default=self.dtype.itemsize))

    def copy_misalignment(self, width: int) -> Size:
        """A size that is zero if vectors of `width` can be copied from memory as they are."""
        if self.locate(self._probe(1)[0]) is None:
            return 1
        return self._misalignment(width, is_copy=True)

    @property
    def is_padded(self) -> bool:
        location = self.locate(self._probe(1)[0])
        return location is not None and bool(location.margins)

    @property
    def divides_by_dims(self) -> bool:
        """Whether a step along k takes a division by a symbolic size."""
        variables = Variables("m")
        index = self.index((0,) * len(self.batch), 0, variables.below(self.size_k))
        location = None if isinstance(self.size_k, int) else self.locate(index)
        return location is not None and division_depth(location.offset) > 0

    def locate(self, index: Index) -> Location | None:
        """Where an element lies, if the operand is only a view of memory that zeros may pad."""
        value, margins = self.value, []
        while value.node is not None:
            op, source = value.op, value.operands[0] if value.operands else value
            if isinstance(op, View):
                index = op.source_index(index, source.shape)
            elif isinstance(op, ops.Pad) and _is_zero(value.operands[1]):
                index = tuple(map(operator.sub, index, op.before))
                for at, size, *widths in zip(index, source.shape, op.before, op.after, strict=True):
                    sides = -1 - at, at - size
                    margins += [side for side, n in zip(sides, widths, strict=True) if n != 0]
            elif not isinstance(op, ops.BufferLoad):
                return None
            value = source
        offset = dims.expand_remainders(flatten_index(index, value.shape))
        return Location(value, offset, tuple(margins))

    def locate_vector(self, batch: Index, mn: Size, k: Size, width: int) -> Location:
        """`locate` for the first element of a vector that can be copied.

        It substitutes into the expression that was proved aligned, so the result is aligned even
        past the ends.
        """
        variables = Variables("m")
        widths = self._extents(width)
        numbers = variables.over(tuple(map(dims.ceil_divide, (self.size_mn, self.size_k), widths)))
        location = self.locate(self.index(batch, *map(operator.mul, numbers, widths)))
        assert location is not None
        actual = {
            name: first // step
            for number, first, step in zip(numbers, (mn, k), widths, strict=True)
            for name in variables_in((number,))
        }
        offset, *margins = (
            dims.substitute(n, actual) for n in (location.offset, *location.margins)
        )
        return Location(location.parameter, offset, tuple(margins))

    def read(self, batch: Index, mn: Size, k: Size, width: int, count: int = 1) -> list[Val]:
        """A vector along the major axis, for each of `count` consecutive k: up to `k_per_load`.

        Past the end of k it is zero. Past the end of mn it repeats the last vector.
        """
        index, is_real = self._clamp_index(batch, mn, k, width)
        found = self._widen(self.kernel.elements.at(self.value, index))
        return [zero_unless(is_real, found.spread(width))]

    def read_as(self, dtype: DType, batch: Index, mn: Size, k: Size, width: int) -> Val:
        """`read`, for storing as `dtype`. Elements that have it in memory are not converted."""
        if self.value.dtype is dtype and dtype.is_half:
            index, is_real = self._clamp_index(batch, mn, k, width)
            if (location := self.locate(index)) and not location.margins:
                memory = self.kernel.memory[location.parameter]
                bits = self.kernel.indexer.load(memory, location.offset, None)
                return zero_unless(is_real, bits.spread(width))
        return conversions.to_storage(self.read(batch, mn, k, width)[0], dtype)

    def _extents(self, width: int) -> tuple[int, int]:
        """The mn and the k that a vector covers."""
        return (1, width) if self.is_k_major else (width, 1)

    def _clamp_index(self, batch: Index, mn: Size, k: Size, width: int) -> tuple[Index, Val | bool]:
        widths = self._extents(width)
        mn, _ = self._clamped(mn, self.size_mn, widths[0])
        k, is_real = self._clamped(k, self.size_k, widths[1])
        return self.index(batch, mn, k), is_real

    def _clamped(self, first: Size, extent: Size, width: int) -> tuple[Size, Val | bool]:
        """The `width` indices from `first`, clamped to the axis, and whether they were inside."""
        kernel, number, count = self.kernel, first // width, dims.ceil_divide(extent, width)
        exists = kernel.is_below(number, count)
        if exists is not True:
            number = kernel.variable(count, kernel.value(number).minimum(kernel.value(count) - 1))
        return kernel.indexer.vector_variable(extent, number, width), exists

    def _widen(self, elements: Val) -> Val:
        return elements.to(self.dtype)

    def _probe(self, width: int) -> tuple[Index, Size]:
        """A symbolic index of an element in a vector of `width`, and the variable of its lane."""
        variables = Variables("m")
        lane, point = variables.below(width), list[Size]()
        for size, covered in zip((self.size_mn, self.size_k), self._extents(width), strict=True):
            number = variables.below(dims.ceil_divide(size, covered))
            point.append(number if covered == 1 else number * width + lane)
        return self.index(variables.over(self.batch), *point), lane

    def _misalignment(self, width: int, *, is_copy: bool) -> Size:
        """A size that is zero if vectors of `width` are aligned runs of memory.

        Unless they are copied, their lanes may also share an element.
        """
        if width == 1:
            return 0
        index, lane = self._probe(width)
        locations = [self.locate(index)] if is_copy else _locations(self.value, index)
        total = self.major_last(self.size_mn, self.size_k)[1] % width
        for _, offset, margins in filter(None, locations):
            stride = stride_of(offset, lane)
            if stride == 0 and not is_copy:
                continue
            # The lanes must agree on whether they lie in the padding.
            if stride != 1 or any(stride_of(margin // width, lane) != 0 for margin in margins):
                return 1
            total += misalignment(offset - lane, width)
        return total


def zero_unless(condition: Val | bool, x: Val) -> Val:
    if isinstance(condition, Val):
        return condition.select(x, 0)
    return x if condition else x.like(0)


def distance(offset: Size, variable: Size) -> float:
    """How far `offset` typically moves with one step of `variable`; infinite if not at all."""
    point: dict[str, Size] = dict.fromkeys(dims.symbols(offset), _TYPICAL)
    point.update(dict.fromkeys(variables_in((offset,)), 0))
    moved = {**point, **dict.fromkeys(variables_in((variable,)), 1)}
    step = int(dims.substitute(offset, moved)) - int(dims.substitute(offset, point))
    return abs(step) or float("inf")


def _is_zero(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not any(value.op.evaluate().tobytes())


def _locations(value: Value, index: Index) -> list[Location]:
    """Everything that is read from memory for `value[index]`."""
    domain, pending, seen, locations = Domain(()), [(value, index)], set(), []
    while pending:
        value, index = access = pending.pop()
        if access in seen:
            continue
        seen.add(access)
        if value.node is None:
            offset = dims.expand_remainders(flatten_index(index, value.shape))
            locations.append(Location(value, offset))
        else:
            pending += zip(value.operands, domain.operand_indices(value.node, index), strict=True)
    return locations


class Panels(Operand):
    """The operand of a `PackedMatMul`. A panel of floats or int8 has one vector for each k."""

    is_panels, is_k_major = True, False

    def __init__(
        self, kernel: GpuKernel, product: ProductShape, columns: int | None = None
    ) -> None:
        """`columns` are those of a panel, if its last axis has words."""
        panels = product.node.inputs[1]
        width = columns or panels.shape[-1]

        def index(batch: Index, mn: Size, k: Size) -> Index:
            return (*product.right_matrix(batch), mn // width, k, mn % width)

        super().__init__(kernel, product, panels, index, panels.shape[-3] * width)

    def _widen(self, elements: Val) -> Val:
        if elements.dtype is not DType.int8 or elements.lanes < 4:
            return elements.to(self.dtype)
        b = elements.builder
        words = b.reinterpret(elements, DType.uint32)
        biased = [words.lane(i) ^ _INT8_SIGNS for i in range(words.lanes)]
        return b.join([weight for word in biased for weight in bytes_as_floats(word, _INT8_BIAS)])


class Int4Panels(Panels):
    """The operand of an `Int4MatMul`: panels of eight columns, with one word for each k.

    `ir.ops.int4` has the layout, here with a single lane.
    """

    k_per_load = VECTOR_BYTES // DType.int32.itemsize
    load_width = least_width = NIBBLES

    def __init__(self, kernel: GpuKernel, product: ProductShape) -> None:
        assert isinstance(product.node.op, ops.Int4MatMul)
        super().__init__(kernel, product, NIBBLES)
        self.group_size = product.node.op.group_size

    def read(self, batch: Index, mn: Size, k: Size, width: int, count: int = 1) -> list[Val]:
        kernel, b, size = self.kernel, self.kernel.builder, self.group_size
        panel, _ = self._clamped(mn // NIBBLES, self.value.shape[-3], 1)
        run, _ = self._clamped(k // count, dims.ceil_divide(self.size_k, count), 1)
        first = run * count
        # A group is `size` words of codes, and then a word of scale and offset for each column.
        group_start = first // size * (size + NIBBLES)
        corner = flatten_index(self.index(batch, panel * NIBBLES, group_start), self.value.shape)
        start = kernel.pointer(kernel.memory[self.value].cast(DType.uint32), corner)
        words = kernel.pointer(start, first % size).load(count, constant=True)
        pairs = (start + size).load(NIBBLES, constant=True)
        # Each word holds the upper halves of two float32 values.
        scale, offset = (bits.bitcast(DType.float32) for bits in (pairs & 0xFFFF0000, pairs << 16))
        # Past the end a code stands for the offset, which is finite unless the whole sum is NaN.
        weights = [b.fma(_nibbles(words.lane(i)), scale, offset) for i in range(count)]
        return [zero_unless(kernel.is_below(k, self.size_k), vector) for vector in weights]


def _nibbles(word: Val) -> Val:
    """The eight codes of a word, as float32."""
    even, odd = (bytes_as_floats(bits & _LOW_NIBBLES) for bits in (word, word >> 4))
    return word.builder.join([code for pair in zip(even, odd, strict=True) for code in pair])


def bytes_as_floats(word: Val, bias: int = 0) -> list[Val]:
    """Each unsigned byte of a word, less `bias`, as float32.

    The conversion instruction is too slow to keep up with memory. One permute instead makes the
    byte the lowest of the float 2**23, whose last bit is worth one.
    """
    b = word.builder
    source = b.reinterpret(word, DType.uint8)
    power = b.vector(list(struct.pack("<f", _MAGIC)), DType.uint8)
    placed = [source.shuffle(power, [i, 5, 6, 7]) for i in range(4)]
    return [b.reinterpret(x, DType.float32) - (_MAGIC + bias) for x in placed]
