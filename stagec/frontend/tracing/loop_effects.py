"""Refuses a loop whose turns would differ in Python, since its code is traced only once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from stagec.errors import CaptureError
from stagec.frontend.state.walk import Policy, State
from stagec.frontend.state.walker import read_within_budget

_POLICY = Policy(is_guarded=False, budget=100_000)


@contextmanager
def refusing_python_state(cond: object, body: object) -> Iterator[None]:
    """Goes around the tracing of a loop, which must leave what its code reads as it was."""
    before = _read(cond, body)
    positions = before and before.positions()
    yield
    if before is None or (after := _read(cond, body)) is None:
        return
    path = after.key.replaced_since(before.key)
    if path is not None or before.positions() != positions:
        change = f"changes {path}, which it also reads" if path else "draws from a generator"
        raise CaptureError(
            f"the loop {change}, but its Python code runs once and not at each turn; carry that "
            "value in the loop's state, or compute it before the loop"
        )


def _read(cond: object, body: object) -> State | None:
    return read_within_budget([("cond", cond), ("body", body)], _POLICY)
