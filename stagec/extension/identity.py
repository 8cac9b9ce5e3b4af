"""What tells extension ops apart besides their payloads: their code, and the class of each family.

The digest of an op covers its code and all that the code refers to, and is the same in every
process. Where the code may read what a walk cannot see, there is no digest.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from stagec.errors import InvalidValueError
from stagec.frontend.state.bytecode import facts_of
from stagec.frontend.state.functions import contents_of
from stagec.frontend.state.keys import code_digest, exact_text
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_within_budget
from stagec.frontend.tables import clear_tables
from stagec.ir.families import WAYS, classes
from stagec.ir.payloads import fields_of

_BUDGET = 1_000_000


def op_state(op: Any) -> State | None:
    """All that could change the types or the machine code of `op`. None if that is too much."""
    ways = tuple(hasattr(op, way) for way in WAYS)
    reference = _shallow_key(getattr(type(op), "host_reference", None))
    return _read([ways, reference, type(op), *fields_of(op).values()])


def _class_digest(cls: type) -> str | None:
    """A digest that two classes share if their code is the same."""
    return digest_of(_read([cls], reads_all=True))


def digest_of(state: State | None) -> str | None:
    return None if state is None or state.may_read_outside else state.key.digest()


def _read(values: Iterable[object], reads_all: bool = False) -> State | None:
    policy = Policy(is_portable=True, reads_all=reads_all, is_guarded=False, budget=_BUDGET)
    return read_within_budget([("", value) for value in values], policy)


def _shallow_key(fn: object) -> tuple[str | None, ...]:
    """A function's own code, and what tells apart the functions that one factory makes."""
    if not isinstance(fn, FunctionType):
        return ()
    assigned = facts_of(fn.__code__).assigned
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    constants = (exact_text(contents_of(cell)) for name, cell in cells if name not in assigned)
    return code_digest(fn.__code__), *constants


def register(family: str, cls: type) -> None:
    """Notes a new class. Running a definition again, as in a notebook, replaces the old class."""
    owner = classes.setdefault(family, cls)
    if owner is not cls and _has_same_name(owner, cls):
        _reassign(family, cls)


def claim(family: str, cls: type) -> None:
    """Demands that the family is that of `cls`, or of the same code imported a second time."""
    owner = classes.setdefault(family, cls)
    if owner is cls:
        return
    if (digest := _class_digest(owner)) and digest == _class_digest(cls):
        _reassign(family, cls)
    elif _has_same_name(owner, cls):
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


def _has_same_name(first: type, second: type) -> bool:
    return (first.__module__, first.__name__) == (second.__module__, second.__name__)


def _reassign(family: str, cls: type) -> None:
    classes[family] = cls
    clear_tables()  # The functions of `jit` and of lazy tensors hold ops of the old class.
