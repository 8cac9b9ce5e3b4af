"""The objects that a traced function takes or gives besides its tensors.

A program has a static object's contents built in. So a call must not only pass an equal object: all
that the object leads to must also be as it was.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from stagec.errors import InvalidTypeError
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state, read_within_budget
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature
from stagec.runtime.calling.statics import Absent, Static

_ROOT = "<argument>"
_BUDGET = 100_000
#: A digest covers bytecode, so only the same version of Python can compare it.
_PYTHON = f"{sys.implementation.cache_tag}:"


def objects_in(tree: trees.Tree) -> Iterator[object]:
    """The static objects in `tree`, and the classes of its containers that may have code."""
    for part in trees.walk(tree):
        if isinstance(part, Static) and not part.is_plain:
            yield part.value
        elif isinstance(part, trees.Branch) and part.cls not in (tuple, list, dict):
            yield part.cls


def is_plain(tree: trees.Tree) -> bool:
    """Whether every static value in `tree` is immutable, so that several calls can share it."""
    return all(isinstance(value, enum.Enum) for value in _mutable_statics(tree))


def check_nothing_hidden(result: trees.Tree) -> None:
    """Refuses a result that would be returned as it is, with traced tensors still in it."""
    for value in _mutable_statics(result):
        if read_state([("", value)], Policy(reads_all=True, is_guarded=False)).traced:
            raise InvalidTypeError(
                f"the function returns traced tensors inside a {type(value).__name__}; "
                "results nest in tuples, lists, dicts, named tuples and dataclasses"
            )


def _mutable_statics(tree: trees.Tree) -> list[object]:
    return [x.value for x in trees.walk(tree) if isinstance(x, Static) and not x.is_plain]


def watch_objects(arguments: Mapping[str, trees.Tree], fn: object) -> dict[str, trees.Tree]:
    """The arguments, with each object's present state recorded for calls to be compared with."""

    def watch(static: Static) -> Static:
        return static if static.is_plain else _WatchedObject(static.value, fn)

    return {name: _map_statics(tree, watch) for name, tree in arguments.items()}


def as_stored(signature: Signature) -> Signature:
    """A signature from a file, such that calls compare its static objects with their digests."""

    def compare(static: Static) -> Static:
        return _StoredObject(static.value) if static.deep_digest().startswith(_PYTHON) else static

    arguments = {name: _map_statics(tree, compare) for name, tree in signature.arguments.items()}
    return replace(signature, arguments=arguments)


def _map_statics(tree: trees.Tree, change: Callable[[Static], Static]) -> trees.Tree:
    if isinstance(tree, trees.Branch):
        return tree._replace(children=tuple([_map_statics(x, change) for x in tree.children]))
    return None if tree is None else change(tree)


class _WatchedObject(Static):
    """A static object, with all that the function can read of it."""

    __slots__ = ("_deep_digest", "_fn", "_state")

    def __init__(self, value: object, fn: object) -> None:
        super().__init__(value)
        self._fn = fn
        self._state = value, self._read(value)
        self._deep_digest = _digest_of(_read_whole(value))

    def deep_digest(self) -> str:
        return self._deep_digest

    def _read(self, value: object) -> State:
        return read_state([(_ROOT, value), ("fn", self._fn)], Policy())

    def deep_changes(self, value: object, path: str) -> list[str]:
        known, state = self._state
        if value is known and state.guards.hold():
            return []
        now = self._read(value)
        changes = now.key.changes_since(state.key, below=_ROOT)
        if not changes:
            self._state = value, now
        return [path + change.removeprefix(_ROOT) for change in changes]


class _StoredObject(Static):
    """A static object from a file, which holds only its digests."""

    __slots__ = ("_accepted",)

    def __init__(self, value: object) -> None:
        super().__init__(value)
        self._accepted: tuple[object, State | None] = value, None

    def deep_changes(self, value: object, path: str) -> list[str]:
        known, state = self._accepted
        if isinstance(value, Absent) or (value is known and state and state.guards.hold()):
            return []
        state = _read_whole(value)
        if _digest_of(state) != self.deep_digest():
            return [f"the code or the data that {path} leads to is not what was saved"]
        self._accepted = value, state
        return []


def _read_whole(value: object) -> State | None:
    policy = Policy(is_portable=True, reads_all=True, budget=_BUDGET)
    return read_within_budget([(_ROOT, value)], policy)


def _digest_of(state: State | None) -> str:
    digest = state and state.key.digest()
    return _PYTHON + digest if digest else ""
