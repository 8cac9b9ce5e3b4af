"""Finds out whether a function reads what no guard can watch, such as a file or a clock.

A walk cannot tell whether a line will run, so it only says that such a call is possible. The trace
is then watched for one.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

from stagec.errors import Location, UnsupportedError
from stagec.frontend.state.libraries import Origin, origin_of, reads_outside
from stagec.frontend.state.walk import State

_WAY_OUT = "read it outside the jitted function, and pass what it gives as an argument"


class OutsideReads:
    """Those that the function `name` makes while it is traced in this state."""

    def __init__(self, state: State, name: str) -> None:
        for path, value in state.opaque.items():
            raise UnsupportedError(
                f"{name} uses {path}, a {type(value).__name__}, and jit cannot tell when that "
                f"changes; {_WAY_OUT}"
            )
        self._state, self._name = state, name
        self._reads: list[tuple[str, Location]] = []
        #: Whether it has seeded a generator from the system, or resumed one of Python's. It gives
        #: the right result if it is traced at each call.
        self.draws = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self._state.is_exposed:
            yield
            return
        profiler: Any = sys.getprofile()
        sys.setprofile(self._watch)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile's is no function, and installs itself.
                profiler.enable()

    def refuse_any(self) -> None:
        for callee, location in self._reads:
            raise UnsupportedError(
                f"{self._name} calls {callee}, and jit cannot tell when that gives another result; "
                f"{_WAY_OUT}",
                location,
            )

    def _watch(self, frame: FrameType, event: str, callee: Any) -> None:
        caller = frame.f_back if event == "call" else frame
        self.draws |= frame in self._state.generators
        if (
            event in ("call", "c_call")
            and caller is not None
            and caller.f_code in self._state.codes
        ):
            home = _python_home(frame) if event == "call" else _native_home(callee)
            if home is not None and home[1].startswith("SystemRandom."):
                self.draws = True
            elif home is not None and reads_outside(*home):
                location = Location(caller.f_code.co_filename, caller.f_lineno)
                self._reads.append((".".join(home), location))


def _python_home(frame: FrameType) -> tuple[str, str] | None:
    """The module and the name of a library's function that runs in `frame`."""
    if origin_of(frame.f_globals) is Origin.USER:
        return None
    return str(frame.f_globals.get("__name__")), frame.f_code.co_qualname


def _native_home(function: Any) -> tuple[str, str]:
    owner = function.__self__
    if function.__module__ or isinstance(owner, ModuleType):
        return function.__module__ or owner.__name__, function.__qualname__
    return (owner if isinstance(owner, type) else type(owner)).__module__, function.__qualname__
