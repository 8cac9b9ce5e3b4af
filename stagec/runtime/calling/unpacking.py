"""Takes nested sequences apart a whole level at a time, so that no loop runs in Python.

A language model passes a cache for each layer at every token, and a walk over those would take a
good part of the token's time.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress
from operator import is_
from typing import Any, NamedTuple, TypeAlias

from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static
from stagec.runtime.calling.trees import Branch, Tree

_SEQUENCES = ("tuple", "list", "namedtuple")

#: A part of the arguments, with the indices that lead to it.
_Entry: TypeAlias = tuple[tuple[int, ...], Tree]


class _Level(NamedTuple):
    """The entries at one depth: which of them are sequences, and the class and length of those."""

    is_sequence: list[bool]
    classes: list[type]
    lengths: list[int]


class Unpacker:
    """Finds the leaves of `arguments`, which must all be `suitable`."""

    def __init__(self, arguments: Sequence[Tree]) -> None:
        self._count, self._levels = len(arguments), list[_Level]()
        entries: list[_Entry] = []
        level: list[_Entry] = [((i,), tree) for i, tree in enumerate(arguments)]
        while level:
            entries += level
            branches = {path: tree for path, tree in level if isinstance(tree, Branch)}
            if branches:
                classes = [branch.cls for branch in branches.values()]
                lengths = [len(branch.children) for branch in branches.values()]
                self._levels.append(_Level([x in branches for x, _ in level], classes, lengths))
            level = [
                ((*path, i), child)
                for path, branch in branches.items()
                for i, child in enumerate(branch.children)
            ]
        leaves = [i for i, (_, tree) in enumerate(entries) if tree is None]
        self._leaves = sorted(leaves, key=lambda i: entries[i][0])
        self._is_static = [isinstance(tree, Static) for _, tree in entries]
        self._statics = [tree.value for _, tree in entries if isinstance(tree, Static)]

    def __call__(self, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
        """The leaves in order. None unless all classes and static objects are the staged ones."""
        if len(arguments) != self._count:
            return None
        entries, level = list(arguments), arguments
        for is_sequence, classes, lengths in self._levels:
            sequences = list(compress(level, is_sequence))
            if list(map(type, sequences)) != classes or list(map(len, sequences)) != lengths:
                return None
            entries += (level := list(chain.from_iterable(sequences)))
        if not all(map(is_, compress(entries, self._is_static), self._statics)):
            return None
        return tuple(map(entries.__getitem__, self._leaves))


def suitable(tree: Tree) -> bool:
    """Whether all containers of `tree` are sequences, and none of its static values can change."""
    return all(
        part.kind in _SEQUENCES if isinstance(part, Branch) else part is None or part.is_plain
        for part in trees.walk(tree)
    )
