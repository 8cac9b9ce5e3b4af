"""Finds the axes along which the state of a loop grows or shrinks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec.ir import dims
from stagec.ir.dims import Dim, Shape, Size

#: The position of a tensor in the state, and one of its axes.
_Axis = tuple[int, int]


class Growth:
    """The shapes that a loop's body is traced on. Each axis that changes has a late size in them.

    Axes that start equal and change alike share that size.
    """

    def __init__(self, initial: Sequence[Shape], new_size: Callable[[], Dim]) -> None:
        self._initial, self._new_size = initial, new_size
        self._axes: dict[Dim, list[_Axis]] = {}
        self.shapes = list(initial)

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return tuple(self._axes)

    def sizes_in(self, shapes: Sequence[Shape]) -> tuple[Size, ...]:
        """What each of `sizes` is in a state of these shapes."""
        return tuple([shapes[position][axis] for (position, axis), *_ in self._axes.values()])

    def widen(self, following: Sequence[Shape]) -> bool:
        """Makes room for a body that turns `shapes` into `following`. False if there is enough."""
        groups: dict[tuple[Size, Size], list[_Axis]] = {}
        for position, pair in enumerate(zip(self.shapes, following, strict=True)):
            for axis, (old, new) in enumerate(zip(*pair, strict=True)):
                if old in self._axes or not dims.always_equal(old, new):
                    groups.setdefault((old, new), []).append((position, axis))
        if list(groups.values()) == list(self._axes.values()):
            return False
        self._axes = {self._new_size(): axes for axes in groups.values()}
        sizes = {axis: size for size, axes in self._axes.items() for axis in axes}
        self.shapes = [
            tuple([sizes.get((position, axis), size) for axis, size in enumerate(shape)])
            for position, shape in enumerate(self._initial)
        ]
        return True
