"""Explains why a jitted function was staged again, for `why_recompiled` and the log."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping

from stagec.frontend.state.keys import Key

_logger = logging.getLogger("stagec.jit")

#: How many of the latest signatures are remembered.
MAX_SIGNATURES = 1024
#: After so many stagings for a change of state, a warning is logged.
_WARN_AFTER = 20


class StagingLog:
    """Compares each staging with the earlier ones."""

    def __init__(self, name: str) -> None:
        self.latest: str | None = None
        self._name = name
        self._described: deque[Mapping[str, str]] = deque(maxlen=MAX_SIGNATURES)
        self._key: Key | None = None
        self._changes_of_state = 0
        self._changed_state = False

    def note(self, described: Mapping[str, str], key: Key, changes_state: bool) -> None:
        """Notes that the `described` signature was staged in the state with this `key`."""
        changes = min(
            (_changes(old, described) for old in reversed(self._described)),
            key=len,
            default=["it is the first call"],
        )
        of_state = []
        if self._key is not None and key != self._key:
            of_state = key.changes_since(self._key) or ["the objects that it reads are others"]
        if self._changed_state and not changes and not of_state:
            of_state = ["it changes what it reads, or draws random numbers"]
        dropped = "its program was dropped, or was made for an earlier state or way of calling"
        self.latest = "; ".join(changes + of_state) or dropped
        self._described.append(described)
        self._key, self._changed_state = key, changes_state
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
