"""The objects that a staged function takes or gives besides its tensors."""

from __future__ import annotations

import sys
from dataclasses import replace

from stagec.errors import InvalidTypeError
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state, read_within_budget
from stagec.runtime.calling import trees
from stagec.runtime.calling.signature import Signature
from stagec.runtime.calling.statics import Absent, Static


def check_nothing_hidden(result: trees.Tree) -> None:
    """Refuses a result that would be returned as it is, with traced tensors still in it."""
    policy = Policy(reads_all=True, is_guarded=False)
    for part in trees.walk(result):
        is_object = isinstance(part, Static) and not part.is_plain
        if isinstance(part, Static) and is_object and read_state([("", part.value)], policy).traced:
            raise InvalidTypeError(
                f"the function returns traced tensors inside a {type(part.value).__name__}; "
                "results nest in tuples, lists, dicts, named tuples and dataclasses"
            )


def as_left(tree: trees.Tree, fn: object) -> trees.Tree:
    """An argument with its objects as tracing `fn` left them, which is how calls must find them."""
    if isinstance(tree, trees.Branch):
        return tree._replace(children=tuple([as_left(child, fn) for child in tree.children]))
    return tree if tree is None or tree.is_plain else _WatchedObject(tree.value, fn)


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


def as_stored(signature: Signature) -> Signature:
    """A signature from a file, such that calls compare its static objects with their digests."""
    arguments = {name: _as_stored(tree) for name, tree in signature.arguments.items()}
    return replace(signature, arguments=arguments)


def _as_stored(tree: trees.Tree) -> trees.Tree:
    if isinstance(tree, trees.Branch):
        return tree._replace(children=tuple(map(_as_stored, tree.children)))
    return _StoredObject(tree.value) if tree and tree.deep_digest().startswith(_PYTHON) else tree


class _StoredObject(Static):
    """A static object of which a file has only the digests."""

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


_ROOT = "<argument>"
_BUDGET = 100_000
#: A digest covers bytecode, so only the same version of Python can compare it.
_PYTHON = f"{sys.implementation.cache_tag}:"
