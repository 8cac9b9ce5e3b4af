"""Lines pieces up by their structure, so that like layers read alike however they were listed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from stagec.compiler.passes.outline.pieces import Piece

#: Like pieces that are no further apart, such as those of keys and of values, are of one layer.
_ONE_LAYER = 2


def canonical_order(pieces: Sequence[Piece]) -> list[Piece]:
    """What many layers read comes first, then the longest chain, with its side work next to it.

    Work that feeds the chain runs as late as it can, and work that leaves it as early.
    """
    shared = _shared(pieces)
    depths: dict[Piece, int] = {}
    for piece in pieces:
        depths[piece] = 1 + max([depths[p] for p in piece.after if p not in shared], default=0)
    needed = {earlier for piece in pieces for earlier in piece.after}
    ends = sorted((p for p in pieces if p not in needed), key=lambda p: -depths[p])
    places: dict[Piece, int] = {}
    _visit([*(piece for piece in pieces if piece in shared), *ends[:1]], depths, places)
    chain = len(places)
    _visit(ends[1:], depths, places)
    for piece in list(places)[chain:]:
        places[piece] = max([places[earlier] for earlier in piece.after], default=-1)
    return sorted(places, key=places.__getitem__)


def _shared(pieces: Sequence[Piece]) -> set[Piece]:
    """The pieces, such as a mask, that like pieces read at unlike distances from the end."""
    heights = dict.fromkeys(pieces, 0)
    last_readers: dict[tuple[Piece, int], int] = {}
    shared = set()
    for piece in reversed(pieces):
        height = heights[piece]
        for earlier in piece.after:
            heights[earlier] = max(heights[earlier], height + 1)
            if abs(height - last_readers.setdefault((earlier, piece.form), height)) > _ONE_LAYER:
                shared.add(earlier)
    return shared


def _visit(ends: Iterable[Piece], depths: Mapping[Piece, int], places: dict[Piece, int]) -> None:
    """Gives the next places to `ends`, each after what it needs, the deepest of that first."""
    stack = [(end, False) for end in ends][::-1]
    while stack:
        piece, is_ready = stack.pop()
        if is_ready:
            places[piece] = len(places)
        elif piece not in places:
            stack.append((piece, True))
            deepest_first = sorted(piece.after, key=lambda earlier: -depths[earlier])
            stack += [(earlier, False) for earlier in reversed(deepest_first)]
