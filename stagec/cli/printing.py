"""How the commands show facts."""

from __future__ import annotations

from collections.abc import Mapping


def print_facts(facts: Mapping[str, object]) -> None:
    """Prints names and values in two columns. A list takes a line for each entry."""
    width = max(map(len, facts))
    for name, value in facts.items():
        first, *others = (value or ["none"]) if isinstance(value, list) else [value]
        print(f"{name:{width}}  {first}")
        for line in others:
            print(f"{'':{width}}  {line}")
