"""The objects that a staged function takes or gives besides its tensors."""

from __future__ import annotations

from stagec.errors import InvalidTypeError
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static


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

    __slots__ = ("_fn", "_state")

    def __init__(self, value: object, fn: object) -> None:
        super().__init__(value)
        self._fn = fn
        self._state = value, self._read(value)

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


_ROOT = "<argument>"
