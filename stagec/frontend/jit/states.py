"""The states that a jitted function has lately been called in, and why it was staged again."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from stagec.errors import InvalidValueError
from stagec.frontend.jit.calls import JitCall
from stagec.frontend.state.keys import Key
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_state
from stagec.frontend.tables import ProgramTable
from stagec.frontend.tensor import Tensor
from stagec.runtime.arrays.placement import Memory, overlap

_logger = logging.getLogger("stagec.jit")

#: How many of the latest signatures are remembered.
MAX_SIGNATURES = 1024
#: How many states are kept for the same arguments, so that a switch between them needs no walk.
_MAX_STATES = 4
#: After so many stagings for a change of state, a warning is logged.
_WARN_AFTER = 20


def roots_of(fn: Callable[..., Any], name: str, call: JitCall) -> list[tuple[str, object]]:
    return [(name if hasattr(fn, "__name__") else "self", fn), *call.roots()]


def state_of(fn: Callable[..., Any], name: str, call: JitCall) -> State:
    """All that `fn` can read in `call`, besides the inputs."""
    return read_state(roots_of(fn, name, call), Policy())


class StateCache:
    """Finds the present state by the guards of the latest ones, and walks only if all fail."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, self._name = fn, name
        #: By the identities of the objects among the arguments, which the states keep alive.
        self._latest = ProgramTable[list[State]]()

    def present(self, call: JitCall, on_obsolete: Callable[[Key], None]) -> State:
        """`on_obsolete` gets the key of each state whose arrays have since changed."""
        identities = call.identities()
        known = self._latest.peek(identities) or []
        for state in known:
            if state.guards.hold():
                return state
        new, kept = state_of(self._fn, self._name, call), []
        for state in known:
            if state.key.arrays <= new.key.arrays:
                kept.append(state)
            else:
                on_obsolete(state.key)
        self._latest.add(identities, [new, *kept][:_MAX_STATES])
        return new


def check_not_captured(written: Tensor | Memory, argument: str, state: State) -> None:
    """Refuses to write an argument that the function also reads as a constant."""
    for path, array in state.arrays:
        if isinstance(array, Tensor) and not array.is_shared:
            is_alias = isinstance(written, Tensor) and written._base is array._base
        elif isinstance(written, Tensor) and not written.is_shared:
            is_alias = False
        else:
            first, second = (x._memory() if isinstance(x, Tensor) else x for x in (written, array))
            is_alias = overlap(first, second)
        if is_alias:
            raise InvalidValueError(
                f"argument {argument} is written in place, but the function also reaches it as "
                f"{path}, which would not see the write; use the argument alone"
            )


class StagingLog:
    """Explains each staging by the earlier ones."""

    def __init__(self, name: str) -> None:
        self.latest: str | None = None
        self._name = name
        self._described: deque[Mapping[str, str]] = deque(maxlen=MAX_SIGNATURES)
        self._key: Key | None = None
        self._changes_of_state = 0
        self._had_effects = False

    def note(self, described: Mapping[str, str], key: Key, has_effects: bool) -> None:
        """Notes the staging of a signature in a state. With effects, it serves one call alone."""
        changes = min(
            (_changes(old, described) for old in reversed(self._described)),
            key=len,
            default=["it is the first call"],
        )
        of_state = []
        if self._key is not None and key != self._key:
            of_state = key.changes_since(self._key) or ["the objects that it reads are others"]
        if self._had_effects and not changes and not of_state:
            of_state = ["it changes what it reads, or draws random numbers"]
        dropped = "its program was dropped, or was made for an earlier state or way of calling"
        self.latest = "; ".join(changes + of_state) or dropped
        self._described.append(described)
        self._key, self._had_effects = key, has_effects
        _logger.info("staged %s, since %s", self._name, self.latest)
        self._changes_of_state += bool(of_state)
        if of_state and self._changes_of_state == _WARN_AFTER:
            _logger.warning(
                "%s was staged %d times for changes of what it reads, which is slow; pass what "
                "varies as an argument. The latest reason: %s",
                self._name,
                _WARN_AFTER,
                self.latest,
            )


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{path} is {new.get(path, 'absent')}, and was {old.get(path, 'absent')}"
        for path in {**new, **old}
        if new.get(path) != old.get(path)
    ]
