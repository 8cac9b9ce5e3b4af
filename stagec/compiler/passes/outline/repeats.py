"""Groups a line of pieces into blocks that repeat.

As in Re-Pair compression, a frequent pair of neighbors becomes one symbol, over and over. The
boundaries that most values cross go first, and a symbol is never joined with itself. So a run of
layers ends up as a run of one symbol, which begins where the graph is narrowest.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from stagec.compiler.passes.outline.cuts import FEWEST_LIGHT_SITES, LEAST_SAVING, is_stored
from stagec.compiler.passes.outline.pieces import Piece
from stagec.compiler.passes.patterns import is_contraction, is_parameter
from stagec.ir.graph import Value
from stagec.ir.types import BufferType

#: The pieces of one site, and all the sites of one body.
Site: TypeAlias = Sequence[Piece]
Block: TypeAlias = Sequence[Site]
_Pair: TypeAlias = tuple[int, int]

#: One call less is worth this many nodes more in the bodies.
_CALL_COST = 16
#: A pair with less than one in this many of a symbol's uses must not border a run of that symbol.
#: It would absorb the run, one symbol after another.
_RAREST_PAIR = 4
#: A pair that is refused may gain later, once its symbols have fewer other uses.
_ROUNDS = 3


def repeated_blocks(pieces: Sequence[Piece]) -> list[Block]:
    """The blocks that are worth a body. Each site is a range of `pieces`, and none overlap."""
    alike: dict[Hashable, list[Site]] = defaultdict(list)
    for start, end in _Line(pieces).ranges():
        site = pieces[start:end]
        alike[_wiring(site)].append(site)
    return [sites for sites in alike.values() if _is_worth_a_body(sites)]


def _size(piece: Piece) -> int:
    return len(piece.nodes) + sum(map(is_stored, piece.operands))


def _is_worth_a_body(sites: Block) -> bool:
    if (len(sites) - 1) * sum(map(_size, sites[0])) < LEAST_SAVING:
        return False
    if any(is_contraction(node.op) for piece in sites[0] for node in piece.nodes):
        return True
    has_weights = any(is_parameter(value.op) for piece in sites[0] for value in piece.operands)
    return has_weights and len(sites) >= FEWEST_LIGHT_SITES


def _wiring(site: Site) -> Hashable:
    """Equal for sites that one body can serve: the forms, and how values and buffers link them."""
    numbers: dict[Value, int] = {}
    parts: list[int | None] = []
    for piece in site:
        parts.append(piece.form)
        for value in piece.operands:
            if isinstance(value.type, BufferType):
                numbers.setdefault(value, len(numbers))
            parts.append(numbers.get(value))
        for value in piece.root.outputs:
            numbers[value] = len(numbers)
    return tuple(parts)


def _widths(pieces: Sequence[Piece]) -> list[int]:
    """For each position, how many pieces before it are read from there on."""
    last_uses = {value.node: i for i, piece in enumerate(pieces) for value in piece.operands}
    changes = [0] * (len(pieces) + 1)
    for position, piece in enumerate(pieces):
        changes[position + 1] += 1
        changes[max(last_uses.get(piece.root, 0), position) + 1] -= 1
    return list(itertools.accumulate(changes))


class _Line:
    """A linked list of symbols, each at the position of its first piece."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._symbols = [piece.form for piece in pieces]
        self._next = list(range(1, len(pieces) + 1))
        self._previous = list(range(-1, len(pieces)))
        self._sizes = {piece.form: _size(piece) for piece in pieces}
        self._uses, self._widths = Counter(self._symbols), _widths(pieces)
        #: For each pair, the positions of its second symbol.
        self._boundaries: dict[_Pair, set[int]] = defaultdict(set)
        #: A heap of pairs, with the widest first and then the most frequent.
        self._queue: list[tuple[int, int, _Pair]] = []
        self._link(range(len(pieces)))

    def ranges(self) -> Iterator[tuple[int, int]]:
        """The start and the end of each symbol, once all that gain by it are joined."""
        for _ in range(_ROUNDS):
            self._enqueue(self._boundaries)
            while self._queue:
                _, negated_count, pair = heapq.heappop(self._queue)
                if -negated_count != len(self._boundaries[pair]):
                    self._enqueue([pair])
                elif self._gains(pair):
                    self._join(pair)
        start = 0
        while start < len(self._symbols):
            yield start, self._next[start]
            start = self._next[start]

    def _pair_at(self, boundary: int) -> _Pair | None:
        if not 0 < boundary < len(self._symbols):
            return None
        first, second = self._symbols[self._previous[boundary]], self._symbols[boundary]
        return None if first == second else (first, second)

    def _link(self, boundaries: Iterable[int]) -> set[_Pair]:
        pairs = set()
        for boundary in boundaries:
            if pair := self._pair_at(boundary):
                self._boundaries[pair].add(boundary)
                pairs.add(pair)
        return pairs

    def _enqueue(self, pairs: Iterable[_Pair]) -> None:
        for pair in pairs:
            if len(boundaries := self._boundaries[pair]) > 1:
                median_width = sorted(self._widths[at] for at in boundaries)[len(boundaries) // 2]
                heapq.heappush(self._queue, (-median_width, -len(boundaries), pair))

    def _gains(self, pair: _Pair) -> bool:
        """Whether the calls that joining `pair` saves outweigh the nodes that it copies."""
        count = len(self._boundaries[pair])
        copied = sum(self._sizes[symbol] for symbol in pair if self._uses[symbol] > count)
        is_rare = any(self._uses[symbol] > _RAREST_PAIR * count for symbol in pair)
        return copied <= _CALL_COST * count and not (is_rare and self._borders_run(pair))

    def _borders_run(self, pair: _Pair) -> bool:
        """Whether a symbol of `pair` is repeated just outside the pair."""
        boundary = min(self._boundaries[pair])
        sides = self._previous[self._previous[boundary]], self._next[boundary]
        return any(
            0 <= side < len(self._symbols) and self._symbols[side] == symbol
            for side, symbol in zip(sides, pair, strict=True)
        )

    def _join(self, pair: _Pair) -> None:
        """Replaces each occurrence of `pair` by one new symbol."""
        boundaries, joined = self._boundaries.pop(pair), len(self._sizes)
        self._sizes[joined] = sum(self._sizes[symbol] for symbol in pair)
        self._uses.update({joined: len(boundaries), **dict.fromkeys(pair, -len(boundaries))})
        outer = {side for at in boundaries for side in (self._previous[at], self._next[at])}
        for boundary in outer:
            if broken := self._pair_at(boundary):
                self._boundaries[broken].discard(boundary)
        for boundary in boundaries:
            start, end = self._previous[boundary], self._next[boundary]
            self._symbols[start], self._next[start], self._previous[end] = joined, end, start
        self._enqueue(self._link(outer))
