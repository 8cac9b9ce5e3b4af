"""Names for what a model holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable


class Names:
    """Hands out each name once. Unlike `free_name`, it stays fast when one hint is common."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._suffixes: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        """`hint` if it is free, and otherwise one of `hint_1`, `hint_2` and so on."""
        name = hint
        while name in self._taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._taken.add(name)
        return name
