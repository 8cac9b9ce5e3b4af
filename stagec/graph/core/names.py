"""Names that do not clash."""

from __future__ import annotations

from collections.abc import Container, Iterable


def free_name(name: str, *taken: Container[str]) -> str:
    """`name` if it is free, and otherwise the first free one of `name_1`, `name_2` and so on."""
    choice, suffix = name, 0
    while any(choice in names for names in taken):
        suffix += 1
        choice = f"{name}_{suffix}"
    return choice


def distinct_names(names: Iterable[str]) -> list[str]:
    """`names`, with a suffix for each that an earlier one has taken."""
    chosen: dict[str, None] = {}
    for name in names:
        chosen[free_name(name, chosen)] = None
    return list(chosen)
