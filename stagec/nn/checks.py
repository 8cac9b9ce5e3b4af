"""Checks of the arguments that layers are built with."""

from __future__ import annotations

from numbers import Integral

from stagec.errors import InvalidValueError


def count(value: object, role: str, least: int = 0) -> int:
    """`value` as an int, if it is one of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidValueError(f"{role} must be an int of at least {least}, not {value!r}")
    return int(value)


def pair(value: object, role: str, least: int) -> tuple[int, int]:
    """A setting for height and width, given as one int or as two."""
    entries = value if isinstance(value, tuple | list) else (value, value)
    if len(entries) != 2:
        raise InvalidValueError(f"{role} must be an int or two ints, not {value!r}")
    return count(entries[0], role, least), count(entries[1], role, least)
