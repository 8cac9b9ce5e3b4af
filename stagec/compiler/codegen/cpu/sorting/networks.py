"""Bitonic networks, which sort and merge chunks of entries in registers without a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stagec.compiler.codegen.cpu.sorting.entries import Entry, Layout, shuffled

#: AVX2 shuffles cheaply only within each half of a register of this many bytes.
_HALVED_BYTES = 32

_Ordered: TypeAlias = Callable[[Entry, Entry], tuple[Entry, Entry]]


def sorted_chunk(layout: Layout, chunk: list[Entry]) -> list[Entry]:
    """The entries of `chunk` in order."""
    # The network counts entries across the vectors first, so that most steps need no shuffle.
    size = 2
    while size <= layout.chunk:
        chunk = _exchanged(layout, chunk, size - 1)
        for distance in _halvings(size // 2):
            chunk = _exchanged(layout, chunk, distance)
        size *= 2
    for _ in _halvings(layout.vectors):
        half = layout.vectors // 2
        pairs = zip(chunk[:half], chunk[half:], strict=True)
        chunk = [entry for pair in pairs for entry in _zipped(*pair, layout.lanes)]
    return chunk


def sorted_bitonic(layout: Layout, chunk: Sequence[Entry], is_falling: bool) -> list[Entry]:
    """Sorts two or more vectors whose entries first rise and then fall."""

    def ordered(first: Entry, second: Entry) -> tuple[Entry, Entry]:
        lesser, greater = layout.ordered(first, second)
        return (greater, lesser) if is_falling else (lesser, greater)

    if len(chunk) == 2:
        return list(_sorted_within(layout, *ordered(*chunk), ordered))
    half = len(chunk) // 2
    halves = zip(*map(ordered, chunk[:half], chunk[half:]), strict=True)
    return [entry for part in halves for entry in sorted_bitonic(layout, part, is_falling)]


def _halvings(count: int) -> list[int]:
    """Half of a power of two, a quarter of it, and so on down to 1."""
    return [count >> shift for shift in range(1, count.bit_length())]


def _exchanged(layout: Layout, chunk: list[Entry], flip: int) -> list[Entry]:
    """Orders each entry `i` with `i ^ flip`, where `i` is `lane * vectors + vector`."""
    lane_flip, vector_flip = divmod(flip, layout.vectors)
    lanes, result = range(layout.lanes), []
    for number, own in enumerate(chunk):
        partner = number ^ vector_flip
        if lane_flip == 0:
            ordered = layout.ordered(chunk[min(number, partner)], chunk[max(number, partner)])
            result.append(ordered[number > partner])
            continue
        other = shuffled(chunk[partner], chunk[partner], [lane ^ lane_flip for lane in lanes])
        blend = [lane + layout.lanes * (lane > lane ^ lane_flip) for lane in lanes]
        result.append(shuffled(*layout.ordered(own, other), blend))
    return result


def _sorted_within(
    layout: Layout, first: Entry, second: Entry, ordered: _Ordered
) -> tuple[Entry, Entry]:
    """Sorts each of two bitonic vectors.

    Each shuffle brings the entries that must meet next into one lane of the two vectors, so that
    every lane of a comparison is of use. The shuffles together put the entries back in place.
    """
    is_halved = layout.lanes * layout.dtype.itemsize == _HALVED_BYTES
    span = layout.lanes // 2 if is_halved else layout.lanes
    if is_halved:
        first, second = ordered(*_halves_swapped(first, second))
    for _ in _halvings(span):
        first, second = ordered(*_zipped(first, second, span))
    first, second = _zipped(first, second, span)
    return _halves_swapped(first, second) if is_halved else (first, second)


def _zipped(first: Entry, second: Entry, span: int) -> tuple[Entry, Entry]:
    """Lanes of the two in turn: from the lower half of each `span`, and from the upper half."""
    lanes = first[0].lanes
    lower = [i - i % span + i % span // 2 + i % 2 * lanes for i in range(lanes)]
    upper = [lane + span // 2 for lane in lower]
    return shuffled(first, second, lower), shuffled(first, second, upper)


def _halves_swapped(first: Entry, second: Entry) -> tuple[Entry, Entry]:
    """The lower halves of both, and the upper halves of both."""
    half = first[0].lanes // 2
    lower = [*range(half), *range(2 * half, 3 * half)]
    upper = [lane + half for lane in lower]
    return shuffled(first, second, lower), shuffled(first, second, upper)
