"""Python functions that native code calls during a run, and whose exceptions end that run."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from typing import Any

from stagec.runtime.cpu.interface import Context, Failure

#: What native code calls back: `work(number, addresses)`. The addresses are 64-bit words.
Work = Callable[[int, Any], object]


class _Arguments(ctypes.Structure):
    """Two arguments as the one that `send` takes. Both are passed in the same two registers."""

    _fields_ = (("number", ctypes.c_int64), ("addresses", ctypes.POINTER(ctypes.c_int64)))


_FUNCTION = ctypes.CFUNCTYPE(None, _Arguments)


class Callback:
    """`work` as a native function. Its `address` is valid for as long as this object lives.

    A signal that came during a kernel is handled as soon as Python code runs again. In a plain
    function that is before its `try`, and ctypes would print the `KeyboardInterrupt` and drop it.
    A generator resumes inside its `try`.
    """

    def __init__(self, work: Work, context: Any, failures: list[BaseException]) -> None:
        failures.clear()  # A second signal may have kept an earlier run from raising its own.
        server = _serve(work, context, failures)
        next(server)
        if failures:  # The signal came just now.
            raise failures.pop()
        self._function = _FUNCTION(server.send)
        self.address = ctypes.c_size_t.from_address(ctypes.addressof(self._function)).value


def _serve(work: Work, context: Any, failures: list[BaseException]) -> Generator[None, Any, None]:
    while True:
        try:
            while True:
                arguments = yield
                work(arguments.number, arguments.addresses)
        except GeneratorExit:
            return
        except BaseException as error:
            context[Context.FAILED_CHECK], failures[:] = Failure.STOPPED, [error]


def handle_signals(number: int, addresses: Any) -> None:
    """Runs the handlers of the signals that have come, and raises what they raise."""
    ctypes.pythonapi.PyErr_CheckSignals()
