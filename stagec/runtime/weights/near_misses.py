"""Suggestions for names that were not found, quick even among thousands of names."""

from __future__ import annotations

import bisect
import difflib
from collections.abc import Collection, Iterable

#: How many neighbours on each side are compared, over all the missing names together.
_NEIGHBOUR_BUDGET = 1000


def near_misses(missing: Collection[str], available: Iterable[str]) -> dict[str, list[str]]:
    """For each missing name, up to two available ones that look like it, the best first.

    Similar names tend to share a start or an end, so only a name's neighbours are compared:
    in alphabetical order, and in the order of the names spelled backwards.
    """
    forwards = sorted(available)
    backwards = sorted(name[::-1] for name in forwards)
    reach = max(1, _NEIGHBOUR_BUDGET // max(1, len(missing)))
    found = {}
    for name in missing:
        same_end = [other[::-1] for other in _neighbours(backwards, name[::-1], reach)]
        candidates = {*same_end, *_neighbours(forwards, name, reach)}
        prefixed = sorted(other for other in candidates if _differ_by_prefix(name, other))
        found[name] = prefixed[:2] or difflib.get_close_matches(name, candidates, n=2)
    return found


def _neighbours(ordered: list[str], name: str, reach: int) -> list[str]:
    position = bisect.bisect_left(ordered, name)
    return ordered[max(0, position - reach) : position + reach]


def _differ_by_prefix(first: str, second: str) -> bool:
    return first.endswith(f".{second}") or second.endswith(f".{first}")
