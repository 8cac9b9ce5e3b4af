"""Keeps each family id with one class."""

from __future__ import annotations

from stagec.errors import InvalidValueError
from stagec.extension.digests import class_digest
from stagec.frontend.tables import clear_tables
from stagec.ir.extensions.families import classes


def announce(family: str, cls: type) -> None:
    """Notes a new class. Running a definition again, as in a notebook, replaces the old class."""
    owner = classes.setdefault(family, cls)
    if owner is not cls and _is_namesake(owner, cls):
        _hand_over(family, cls)


def claim(family: str, cls: type) -> None:
    """Demands that the family is that of `cls`, or of the same code imported a second time."""
    owner = classes.setdefault(family, cls)
    if owner is cls:
        return
    if (digest := class_digest(owner)) and digest == class_digest(cls):
        _hand_over(family, cls)
    elif _is_namesake(owner, cls):
        raise InvalidValueError(
            f"two different classes have the family id {family!r}: {cls.__qualname__} has been "
            "defined anew since this op was made; make and apply the op again"
        )
    else:
        first, second = (f"{each.__module__}.{each.__qualname__}" for each in (owner, cls))
        raise InvalidValueError(
            f"two different classes have the family id {family!r}: {first} and {second}; "
            "give each its own name or version"
        )


def _is_namesake(first: type, second: type) -> bool:
    return (first.__module__, first.__name__) == (second.__module__, second.__name__)


def _hand_over(family: str, cls: type) -> None:
    classes[family] = cls
    clear_tables()  # The functions of `jit` and of lazy tensors hold ops of the old class.
