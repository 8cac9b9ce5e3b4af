"""A digest of an op's code and of all that it refers to, which is the same in every process.

Where the code may read what a walk cannot see, there is no digest.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from stagec.frontend.state.code import facts_of
from stagec.frontend.state.functions import contents_of
from stagec.frontend.state.keys import code_digest, exact_text
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_within_budget
from stagec.ir.extensions.definition import WAYS
from stagec.ir.extensions.payloads import fields_of

_BUDGET = 1_000_000


def op_state(op: Any) -> State | None:
    """All that could change the types or the machine code of `op`. None if that is too much."""
    ways = tuple(hasattr(op, way) for way in WAYS)
    reference = _outline(getattr(type(op), "host_reference", None))
    return _read([ways, reference, type(op), *fields_of(op).values()])


def op_digest(op: Any) -> str | None:
    return digest_of(op_state(op))


def class_digest(cls: type) -> str | None:
    """Equal for two classes whose code is."""
    return digest_of(_read([cls], reads_all=True))


def digest_of(state: State | None) -> str | None:
    return None if state is None or state.is_exposed else state.key.digest()


def _read(values: Iterable[object], reads_all: bool = False) -> State | None:
    policy = Policy(is_portable=True, reads_all=reads_all, is_guarded=False, budget=_BUDGET)
    return read_within_budget([("", value) for value in values], policy)


def _outline(fn: object) -> tuple[str | None, ...]:
    """A function's own code, and what tells apart the functions that one factory makes."""
    if not isinstance(fn, FunctionType):
        return ()
    assigned = facts_of(fn.__code__).assigned
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    constants = (exact_text(contents_of(cell)) for name, cell in cells if name not in assigned)
    return code_digest(fn.__code__), *constants
