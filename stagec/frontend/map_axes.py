"""The `in_axes` and `out_axes` of `vmap`: trees that are prefixes of its arguments and results."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from stagec.errors import AxisError, InvalidTypeError, InvalidValueError
from stagec.frontend.operators import is_symbolic_number
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static


class Leaf(NamedTuple):
    """One entry of an argument or a result, how Python reaches it, and its axis, if it has one."""

    value: Any
    path: str
    axis: int | None

    def axis_in(self, rank: int, role: str) -> int:
        """The axis, counted from the front of a tensor of this rank."""
        assert self.axis is not None
        if not -rank <= self.axis < rank:
            raise AxisError(
                f"{role} gives {self.path} the axis {self.axis}, but it has {rank} axes"
            )
        return self.axis % rank


def is_leaf(value: object) -> bool:
    """Whether `value` is neither a container nor None, which holds nothing."""
    is_whole = trees.kind_of(value) is None or is_array(value) or is_symbolic_number(value)
    return is_whole and value is not None


def as_axes(axes: object, role: str) -> Any:
    """A copy of a tree of ints and None, checked."""

    def as_axis(axis: Any) -> int:
        if not isinstance(axis, bool):
            with suppress(TypeError):
                return operator.index(axis)
        raise InvalidTypeError(f"{role} holds ints and None, not {axis!r}")

    tree, leaves = trees.flatten(axes, is_leaf)
    return trees.unflatten(tree, map(as_axis, leaves))


def leaves_with_axes(value: object, axes: object, path: str, role: str) -> list[Leaf]:
    """The leaves of `value`, each with the entry of `axes` that covers it."""
    tree, leaves = trees.flatten(value, is_leaf)
    places = _places(tree, axes, path, role)
    return [Leaf(leaf, *place) for leaf, place in zip(leaves, places, strict=True)]


def _places(tree: trees.Tree, axes: Any, path: str, role: str) -> Iterator[tuple[str, int | None]]:
    kind = trees.kind_of(axes)
    if kind is None:
        yield from ((leaf_path, axes) for leaf_path in trees.leaf_paths(tree, path))
        return
    entries = _entries_for(tree, axes, kind) if isinstance(tree, trees.Branch) else None
    if entries is None:
        raise InvalidValueError(
            f"{role} must be a prefix of what it describes, but gives {axes!r} for {path}, "
            f"which is {trees.sketch(tree)}"
        )
    assert isinstance(tree, trees.Branch)
    for position, (child, entry) in enumerate(zip(tree.children, entries, strict=True)):
        yield from _places(child, entry, path + trees.step_to(tree, position), role)


def _entries_for(tree: trees.Branch, axes: Any, kind: trees.Kind) -> Sequence[Any] | None:
    """The entry of `axes` for each child of `tree`. None if the two differ in structure."""
    keys, entries = trees.contents(axes, kind)
    if len(entries) != len(tree.children):
        return None
    if kind in ("tuple", "list"):
        return entries if tree.kind in ("tuple", "list", "namedtuple") else None
    by_key = dict(zip(map(Static, keys), entries, strict=True))
    if kind != tree.kind or by_key.keys() != set(tree.keys):
        return None
    return [by_key[key] for key in tree.keys]
