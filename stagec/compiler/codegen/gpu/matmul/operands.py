"""An operand of a matmul as a matrix of lines and terms, and how a thread can best read it.

A line is a row of the left operand or a column of the right one, so both are treated alike.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.contractions import ProductShape
from stagec.compiler.codegen.common.sizes import misalignment
from stagec.compiler.codegen.gpu.kernel import GpuKernel
from stagec.compiler.codegen.gpu.mma import CHUNK_BYTES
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
from stagec.ir.dims import Shape, Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.indices import Index, flatten_index
from stagec.ir.op import View
from stagec.ir.ops.int4 import NIBBLES

#: From a place in the batch, a line and a term to an index of the operand.
IndexOf = Callable[[Index, Size, Size], Index]
#: Symbolic sizes have this value while strides are compared.
_TYPICAL = 64


class Place(NamedTuple):
    """Where an element lies in an operand of the kernel. It is zero unless `margins` are < 0."""

    parameter: Value
    offset: Size
    margins: tuple[Size, ...] = ()


class Operand:
    """A value that `Elements` can evaluate. Its elements are summed as `dtype`."""

    #: The consecutive terms that one load can give for each line, if lines lie side by side.
    terms_per_load = 1
    #: Whether the terms of a few lines follow each other in memory, and the next lines are far.
    is_panels = False
    #: The fewest neighbors that `read` can give.
    least_width = 1

    def __init__(
        self, value: Value, index: IndexOf, batch: Shape, lines: Size, depth: Size, dtype: DType
    ) -> None:
        self.value, self.index, self.dtype = value, index, dtype
        self.batch, self.lines, self.depth = batch, lines, depth

    @computed_once
    def is_depth_major(self) -> bool:
        """Whether the next term is nearer in memory than the next line."""
        if 1 in (self.lines, self.depth):
            return self.lines == 1
        variables = Variables("m")
        batch, (line, term) = variables.over(self.batch), variables.over((self.lines, self.depth))
        places = _places(self.value, self.index(batch, line, term))
        if not places:
            return True
        offset = max(places, key=lambda place: len(variables_in((place.offset,)))).offset
        return distance(offset, term) <= distance(offset, line)

    def widest(self, most: int) -> int:
        """The most neighbors along the major axis that aligned loads can give together."""
        while most > 1 and self._obstacle(most, is_copy=False) != 0:
            most //= 2
        return most

    @computed_once
    def load_width(self) -> int:
        """`widest` for loads of one chunk."""
        places = _places(self.value, self._probe(1)[0])
        sizes = [place.parameter.dtype.itemsize for place in places]
        return self.widest(CHUNK_BYTES // max(sizes, default=self.dtype.itemsize))

    def copy_obstacle(self, width: int) -> Size:
        """A size that is zero if `width` neighbors can be copied from memory as they are."""
        if self.locate(self._probe(1)[0]) is None:
            return 1
        return self._obstacle(width, is_copy=True)

    @property
    def is_padded(self) -> bool:
        place = self.locate(self._probe(1)[0])
        return place is not None and bool(place.margins)

    @property
    def divides_by_dims(self) -> bool:
        """Whether the place of a term takes a division by a symbolic size."""
        variables = Variables("m")
        index = self.index((0,) * len(self.batch), 0, variables.below(self.depth))
        place = None if isinstance(self.depth, int) else self.locate(index)
        return place is not None and division_depth(place.offset) > 0

    def locate(self, index: Index) -> Place | None:
        """Where an element lies, if the operand is only a view of memory that zeros may pad."""
        value, margins = self.value, []
        while value.node is not None:
            op, source = value.op, value.operands[0] if value.operands else value
            if isinstance(op, View):
                index = op.source_index(index, source.shape)
            elif isinstance(op, ops.Pad) and _is_zero(value.operands[1]):
                index = tuple(map(dims.subtract, index, op.before))
                for at, size, *widths in zip(index, source.shape, op.before, op.after, strict=True):
                    sides = dims.subtract(-1, at), dims.subtract(at, size)
                    margins += [side for side, n in zip(sides, widths, strict=True) if n != 0]
            elif not isinstance(op, ops.BufferLoad):
                return None
            value = source
        offset = dims.expand_remainders(flatten_index(index, value.shape))
        return Place(value, offset, tuple(margins))

    def locate_neighbors(self, batch: Index, line: Size, term: Size, width: int) -> Place:
        """`locate` for the first of `width` neighbors that can be copied.

        It takes the formula that was shown to be aligned, which thus holds past the ends too.
        """
        variables = Variables("m")
        widths = self._extents(width)
        numbers = variables.over(tuple(map(dims.ceil_divide, (self.lines, self.depth), widths)))
        place = self.locate(self.index(batch, *map(dims.multiply, numbers, widths)))
        assert place is not None
        actual = {
            name: dims.floor_divide(first, step)
            for number, first, step in zip(numbers, (line, term), widths, strict=True)
            for name in variables_in((number,))
        }
        offset, *margins = (dims.substitute(n, actual) for n in (place.offset, *place.margins))
        return Place(place.parameter, offset, tuple(margins))

    def read(
        self, kernel: GpuKernel, batch: Index, line: Size, term: Size, width: int, terms: int = 1
    ) -> list[Val]:
        """`width` neighbors along the major axis, for each of `terms` from `term`.

        Terms past the end are zero. Lines past the end are some other line's.
        """
        index, is_real = self._neighbors(kernel, batch, line, term, width)
        found = self._widen(kernel.elements.at(self.value, index))
        return [zero_unless(is_real, found.spread(width))]

    def read_as(
        self, dtype: DType, kernel: GpuKernel, batch: Index, line: Size, term: Size, width: int
    ) -> Val:
        """`read`, for storing as `dtype`. What lies in memory as that is not converted twice."""
        if self.value.dtype is dtype and dtype.is_half:
            index, is_real = self._neighbors(kernel, batch, line, term, width)
            if (place := self.locate(index)) and not place.margins:
                bits = kernel.indexer.load(kernel.memory[place.parameter], place.offset, None)
                return zero_unless(is_real, bits.spread(width))
        return conversions.to_storage(self.read(kernel, batch, line, term, width)[0], dtype)

    def _extents(self, width: int) -> tuple[int, int]:
        """The lines and the terms that `width` neighbors cover."""
        return (1, width) if self.is_depth_major else (width, 1)

    def _neighbors(
        self, kernel: GpuKernel, batch: Index, line: Size, term: Size, width: int
    ) -> tuple[Index, Val | bool]:
        widths = self._extents(width)
        line, _ = clamped(kernel, line, self.lines, widths[0])
        term, is_real = clamped(kernel, term, self.depth, widths[1])
        return self.index(batch, line, term), is_real

    def _widen(self, elements: Val) -> Val:
        return elements.to(self.dtype)

    def _probe(self, width: int) -> tuple[Index, Size]:
        """The index of any element, and the variable of its place among `width` neighbors."""
        variables = Variables("m")
        major = 1 if self.is_depth_major else 0
        lane, point = variables.below(width), [self.lines, self.depth]
        for axis, extent in enumerate(point):
            if axis == major:
                point[axis] = dims.add(
                    lane, variables.below(dims.ceil_divide(extent, width)), width
                )
            else:
                point[axis] = variables.below(extent)
        return self.index(variables.over(self.batch), *point), lane

    def _obstacle(self, width: int, *, is_copy: bool) -> Size:
        """A size that is zero if `width` neighbors are aligned runs of memory.

        Unless they are copied, they may also share an element.
        """
        if width == 1:
            return 0
        index, lane = self._probe(width)
        places = [self.locate(index)] if is_copy else _places(self.value, index)
        total = dims.modulo(self.depth if self.is_depth_major else self.lines, width)
        for _, offset, margins in filter(None, places):
            stride = stride_of(offset, lane)
            if stride == 0 and not is_copy:
                continue
            if stride != 1 or any(stride_of(_coarse(m, width), lane) != 0 for m in margins):
                return 1
            total = dims.add(total, misalignment(dims.subtract(offset, lane), width))
        return total


def clamped(kernel: GpuKernel, first: Size, extent: Size, width: int) -> tuple[Size, Val | bool]:
    """The `width` indices from `first`, or the last ones of the axis; and whether those exist."""
    indexer, count = kernel.indexer, dims.ceil_divide(extent, width)
    number = dims.floor_divide(first, width)
    exists = kernel.is_below(number, count)
    if exists is not True:
        number = indexer.variable(count, indexer.value(number).minimum(indexer.value(count) - 1))
    return indexer.vector_variable(extent, number, width), exists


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


def _coarse(margin: Size, width: int) -> Size:
    """A size that is negative just when `margin` is."""
    return dims.floor_divide(margin, width)


def _is_zero(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not any(value.op.evaluate().tobytes())


def _places(value: Value, index: Index) -> list[Place]:
    """Everything that is read from memory for `value[index]`."""
    domain, pending, seen, places = Domain(()), [(value, index)], set(), []
    while pending:
        value, index = access = pending.pop()
        if access in seen:
            continue
        seen.add(access)
        if value.node is None:
            places.append(Place(value, dims.expand_remainders(flatten_index(index, value.shape))))
        else:
            pending += zip(value.operands, domain.operand_indices(value.node, index), strict=True)
    return places


_WHOLE_NUMBERS, _LOW_NIBBLES = 2.0**23, 0x0F0F0F0F
_INT8_SIGNS, _INT8_BIAS = 0x80808080, 128


class Panels(Operand):
    """The operand of a `PackedMatMul`."""

    is_panels, is_depth_major = True, False

    def __init__(self, product: ProductShape) -> None:
        node, panels = product.node, product.node.inputs[1]
        width = NIBBLES if isinstance(node.op, ops.Int4MatMul) else panels.shape[-1]

        def index(place: Index, line: Size, term: Size) -> Index:
            panel, column = dims.floor_divide(line, width), dims.modulo(line, width)
            return (*product.right_matrix(place), panel, term, column)

        lines = dims.multiply(panels.shape[-3], width)
        super().__init__(panels, index, product.batch, lines, product.depth, node.output.dtype)

    def _widen(self, elements: Val) -> Val:
        if elements.dtype is not DType.int8 or elements.lanes < 4:
            return elements.to(self.dtype)
        b = elements.builder
        words = b.reinterpret(elements, DType.uint32)
        biased = [words.lane(i) ^ _INT8_SIGNS for i in range(words.lanes)]
        return b.join([weight for word in biased for weight in _bytes(word, _INT8_BIAS)])


class Int4Panels(Panels):
    """The operand of an `Int4MatMul`."""

    terms_per_load = CHUNK_BYTES // DType.int32.itemsize
    load_width = least_width = NIBBLES

    def __init__(self, product: ProductShape) -> None:
        assert isinstance(product.node.op, ops.Int4MatMul)
        super().__init__(product)
        self.group_size = product.node.op.group_size

    def read(
        self, kernel: GpuKernel, batch: Index, line: Size, term: Size, width: int, terms: int = 1
    ) -> list[Val]:
        b, size = kernel.builder, self.group_size
        panel, _ = clamped(kernel, dims.floor_divide(line, NIBBLES), self.value.shape[-3], 1)
        run, _ = clamped(
            kernel, dims.floor_divide(term, terms), dims.ceil_divide(self.depth, terms), 1
        )
        first = dims.multiply(run, terms)
        group = dims.multiply(dims.floor_divide(first, size), size + NIBBLES)
        corner = flatten_index(
            self.index(batch, dims.multiply(panel, NIBBLES), group), self.value.shape
        )
        start = kernel.pointer(kernel.memory[self.value].cast(DType.uint32), corner)
        words = kernel.pointer(start, dims.modulo(first, size)).load(terms, constant=True)
        grid = (start + size).load(NIBBLES, constant=True)
        scale, offset = (bits.bitcast(DType.float32) for bits in (grid & 0xFFFF0000, grid << 16))
        # Past the end a code stands for the offset, which is finite unless the whole sum is NaN.
        weights = [b.fma(_nibbles(words.lane(i)), scale, offset) for i in range(terms)]
        return [zero_unless(kernel.is_below(term, self.depth), vector) for vector in weights]


def _nibbles(word: Val) -> Val:
    """The eight codes of a word, as float32."""
    even, odd = (_bytes(bits & _LOW_NIBBLES) for bits in (word, word >> 4))
    return word.builder.join([code for pair in zip(even, odd, strict=True) for code in pair])


def _bytes(word: Val, bias: int = 0) -> list[Val]:
    """Each unsigned byte of a word, less `bias`, as float32.

    The conversion instruction is too slow to keep up with memory. One permute instead makes the
    byte the lowest of the float 2**23, whose last bit is worth one.
    """
    b = word.builder
    source = b.reinterpret(word, DType.uint8)
    power = b.vector(list(struct.pack("<f", _WHOLE_NUMBERS)), DType.uint8)
    placed = [source.shuffle(power, [i, 5, 6, 7]) for i in range(4)]
    return [b.reinterpret(x, DType.float32) - (_WHOLE_NUMBERS + bias) for x in placed]
