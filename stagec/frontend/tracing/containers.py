"""The lists, dicts and dataclasses among the arguments of a shared body or a jitted function.

The function is traced on copies of them. What it changes in the copies is then done to the caller's
own containers, at each site or call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static

#: The kinds of containers that a function can change.
MUTABLE_KINDS = ("list", "dict", "dataclass")
#: A container, with its keys and its entries, as `trees.fill` takes them.
Contents: TypeAlias = tuple[Any, Sequence[Any], Sequence[Any]]


def first_positions(objects: Sequence[object]) -> tuple[int, ...]:
    """Where each object first occurs. Calls with equal results have the same aliases."""
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(each), i) for i, each in enumerate(objects)])


class ContainerCopies:
    """The copies of `originals`, which are the mutable containers of a call, parents first.

    A container that the caller passes several times has one copy.
    """

    def __init__(self, originals: Sequence[object]) -> None:
        #: The copy of each of the originals.
        self.containers: list[Any] = []
        self._first_positions = first_positions(originals)
        #: By the `id` of each copy: its kind, and what it held at first.
        self._given: dict[int, tuple[trees.Kind, Contents]] = {}

    def unflatten(self, tree: trees.Tree, leaves: Iterator[Any]) -> Any:
        """As `trees.unflatten`, for the call's next argument."""
        if not isinstance(tree, trees.Branch):
            return trees.unflatten(tree, leaves)
        position, is_mutable = len(self.containers), tree.kind in MUTABLE_KINDS
        if is_mutable:
            self.containers.append(None)  # Its place is before its children's.
        entries = [self.unflatten(child, leaves) for child in tree.children]
        copy = trees.unflatten(tree._replace(children=(None,) * len(entries)), iter(entries))
        if not is_mutable:
            return copy
        if (first := self._first_positions[position]) < position:
            copy = self.containers[first]
        else:
            self._given[id(copy)] = tree.kind, (copy, *trees.contents(copy, tree.kind))
        self.containers[position] = copy
        return copy

    def __contains__(self, value: object) -> bool:
        return id(value) in self._given

    def changes(self) -> list[Contents]:
        """Each copy that no longer holds what it was given, with what it holds now."""
        changed = []
        for kind, (copy, old_keys, old_entries) in self._given.values():
            keys, entries = trees.contents(copy, kind)
            has_same_entries = list(map(id, entries)) == list(map(id, old_entries))
            if not has_same_entries or list(map(Static, keys)) != list(map(Static, old_keys)):
                changed.append((copy, keys, entries))
        return changed
