"""The routine that transposes a block of memory, a square of vectors at a time."""

from __future__ import annotations

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import CACHE_LINE, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.ir.dtypes import DType

#: The side of a square that is transposed in registers.
_MOST_SQUARE_SIDE = 8
#: A block with longer sides than this is fetched ahead.
_LARGE_SIDE = 64
#: The bytes of each line of the source that a band of squares reads.
_BAND_BYTES = 2 * CACHE_LINE
_MOVED_AS = {1: DType.uint8, 2: DType.uint16, 4: DType.uint32, 8: DType.uint64}


def transpose(source: Ptr, target: Ptr, stride: Val, pitch: Val, rows: Val, columns: Val) -> None:
    """`target[row * pitch + column] = source[column * stride + row]`."""
    bits = _MOVED_AS[source.dtype.itemsize]  # One routine serves all dtypes of a size.
    operands = source.cast(bits), target.cast(bits), stride, pitch, rows, columns
    source.builder.call_routine(f"transpose_{bits.bits}", _transpose, *operands)


def _transpose(
    b: Builder, source: Ptr, target: Ptr, stride: Val, pitch: Val, rows: Val, columns: Val
) -> None:
    side = min(b.target.lanes(source.dtype), _MOST_SQUARE_SIDE)
    whole_rows, whole_columns = rows.round_down(side), columns.round_down(side)
    is_large = rows.minimum(columns) > _LARGE_SIDE
    # Lines that lie far apart may evict each other. So if the source's do, a band of squares uses
    # up each line at once, and otherwise a single square keeps few lines of the target open.
    band = (stride > pitch).select(_BAND_BYTES // source.dtype.itemsize, side)
    with (
        b.loop(0, whole_rows, band) as top,
        b.loop(0, whole_columns, side) as column,
        b.loop(top, (top + band).minimum(whole_rows), side) as row,
    ):
        start, end = source + row + column * stride, target + row * pitch + column
        square = [(start + stride * line).load(side) for line in range(side)]
        with b.when(is_large):
            for line in range(side):
                (start + stride * line + CACHE_LINE // source.dtype.itemsize).prefetch(2)
        for line, vector in enumerate(_transposed(square)):
            (end + pitch * line).store(vector)
    # The edges that make no whole square: the last rows, and then the last columns.
    with b.loop(whole_rows, rows) as row, b.loop(0, whole_columns, side) as column:
        start = source + row + column * stride
        lanes = [start[stride * lane] for lane in range(side)]
        (target + row * pitch + column).store(b.join(lanes))
    with b.loop(whole_columns, columns) as column, b.loop(0, rows) as row:
        (target + column)[row * pitch] = (source + column * stride)[row]


def _transposed(square: list[Val]) -> list[Val]:
    """Transposes a square of vectors, by swapping the off-diagonal blocks of each size in turn."""
    square, block = list(square), len(square) // 2
    while block:
        for upper in (line for line in range(len(square)) if not line & block):
            lower = upper + block
            square[upper], square[lower] = exchange_blocks(square[upper], square[lower], block)
        block //= 2
    return square


def exchange_blocks(first: Val, second: Val, block: int) -> tuple[Val, Val]:
    """The even blocks of so many lanes, from the two vectors in turn, and then the odd blocks."""
    width = first.lanes
    even = [width + lane - block if lane & block else lane for lane in range(width)]
    return first.shuffle(second, even), first.shuffle(second, [lane + block for lane in even])
