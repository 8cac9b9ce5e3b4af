"""Why a jitted function was staged again."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping

from stagec.frontend.state.keys import Key

_log = logging.getLogger("stagec.jit")

#: How many of the latest signatures are remembered.
REMEMBERED = 1024
#: So many stagings for a change of state make a warning.
_MANY = 20


class Reasons:
    """Explains each staging by the earlier ones."""

    def __init__(self, name: str) -> None:
        self.latest: str | None = None
        self._name = name
        self._described: deque[Mapping[str, str]] = deque(maxlen=REMEMBERED)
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
        _log.info("staged %s, since %s", self._name, self.latest)
        self._changes_of_state += bool(of_state)
        if of_state and self._changes_of_state == _MANY:
            advice = "which is slow; pass what varies as an argument. The latest reason"
            message = "%s was staged %d times for changes of what it reads, %s: %s"
            _log.warning(message, self._name, _MANY, advice, self.latest)


def _changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [
        f"{path} is {new.get(path, 'absent')}, and was {old.get(path, 'absent')}"
        for path in {**new, **old}
        if new.get(path) != old.get(path)
    ]
