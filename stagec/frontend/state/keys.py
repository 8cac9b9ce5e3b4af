"""The key of a state: what a walk found, in a form that can be compared, hashed and explained."""

from __future__ import annotations

import hashlib
import math
import reprlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from stagec.frontend.tracing.capture import Snapshot
from stagec.ir.caching import computed_once
from stagec.runtime.calling.statics import plain_text

#: What one value contributes: a word for its kind, and what tells it from others of that kind.
Entry: TypeAlias = tuple[Hashable, ...]


def exact_text(value: object) -> str | None:
    """As `plain_text`, but with the sign of a NaN, which `copysign` and `signbit` can show."""
    text = plain_text(value)
    is_negative = text and isinstance(value, float | np.floating) and math.copysign(1, value) < 0
    return f"-{text}" if is_negative else text


class Identity:
    """Compares an object by identity. A digest uses its `name`, and without one there is none."""

    __slots__ = ("name", "value")

    def __init__(self, value: object, name: str | None = None) -> None:
        self.value, self.name = value, name

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class Key:
    """An entry for each value that a walk met. The paths and the values only serve messages."""

    def __init__(self, entries: Sequence[Entry], found: Sequence[tuple[str, object]]) -> None:
        self._entries, self.found = tuple(entries), found
        self._hash = hash(self._entries)

    def __eq__(self, other: object) -> bool:
        return type(other) is Key and self._hash == other._hash and self._entries == other._entries

    def __hash__(self) -> int:
        return self._hash

    @computed_once
    def arrays(self) -> frozenset[Entry]:
        """The entries of arrays and tensors."""
        return frozenset(entry for entry in self._entries if entry[0] == "array")

    def digest(self) -> str | None:
        """Text that is the same in every process, whatever the files' names and line numbers.

        It is None if the key holds an object that only this process has.
        """
        hasher = hashlib.sha256()
        for entry in self._entries:
            parts = [_portable(part) for part in entry]
            if _LOCAL in parts:
                return None
            hasher.update(ascii(parts).encode())
        return hasher.hexdigest()

    def changes_since(self, old: Key, below: str = "") -> list[str]:
        """The first few differences in words, among the paths that begin with `below`."""
        changes = (change for change in self._changes_since(old) if change.startswith(below))
        return list(islice(changes, 3))

    def replaced_since(self, old: Key) -> str | None:
        """The path of a value that was replaced. A new entry, as in a cache, does not count."""
        now = self._by_path()
        for place, (was, old_value) in old._by_path().items():
            if place in now and was[0] in _REPLACEABLE and old_value is not None:
                entry, _ = now[place]
                if entry[0] == was[0] and entry != was:
                    return place[0]
        return None

    def _changes_since(self, old: Key) -> Iterator[str]:
        before, now = old._by_path(), self._by_path()
        in_both = [place for place in now if place in before]
        in_one = [place for place in now | before if place not in now or place not in before]
        reported: tuple[str, ...] = ()  # What lies below a changed value is not reported again.
        for place in in_both + in_one:
            path = place[0]
            entry, value = now.get(place, _ABSENT)
            was, old_value = before.get(place, _ABSENT)
            is_renumbered = entry[0] == was[0] == "again"  # Other changes renumber the objects.
            if entry == was or is_renumbered or path.startswith(reported):
                continue
            reported += f"{path}.", f"{path}["
            is_secret = bytes in (type(value), type(old_value))  # `os.environ` holds bytes.
            if entry[0] in _SPELLED and was[0] in _SPELLED and not is_secret:
                yield f"{path} is {_spell(entry, value)}, and was {_spell(was, old_value)}"
            else:
                yield f"{path} has changed"

    def _by_path(self) -> dict[tuple[str, int], tuple[Entry, object]]:
        """Several values may have one path, as the variables of two closures do."""
        counts: Counter[str] = Counter()
        by_path = {}
        for entry, (path, value) in zip(self._entries, self.found, strict=True):
            if entry[0] != "members":
                counts[path] += 1
                by_path[path, counts[path]] = entry, value
        return by_path


_ABSENT: tuple[Entry, object] = ("unset",), None
#: The kinds of entries whose values a message shows, and those that `replaced_since` compares.
_SPELLED = ("plain", "unset")
_REPLACEABLE = ("plain", "array", "function", "library")
#: Stands for a part of an entry that means nothing in another process.
_LOCAL = object()


def _spell(entry: Entry, value: object) -> str:
    return "absent" if entry[0] == "unset" else reprlib.repr(value)


def _portable(part: Any) -> object:
    if type(part) is Identity:
        return part.name or _LOCAL
    if type(part) is Snapshot:
        return part.layout, hashlib.sha256(part.data).hexdigest()
    return code_digest(part) if type(part) is CodeType else part


@lru_cache(maxsize=1024)
def code_digest(code: CodeType) -> str:
    constants = [code_digest(c) if type(c) is CodeType else exact_text(c) for c in code.co_consts]
    layout = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars
    parts = code.co_code, code.co_exceptiontable, code.co_names, constants, layout
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
