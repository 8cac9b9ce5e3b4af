"""A process that holds one contender, and is stopped whenever it is not its turn.

Idle threads of most runtimes spin for a while. In a stopped process they cannot slow the next one.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.suite import Contender, Described, Profiled, Turn, Weights

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 5


class BenchmarkError(Exception):
    """A contender failed, or gave a wrong result."""


class ContenderError(BenchmarkError):
    """The contender `name` raised an exception, or its process died. `reason` is the short form."""

    def __init__(self, name: str, message: str, reason: str) -> None:
        super().__init__(message)
        self.name, self.reason = name, reason


class _Raised(NamedTuple):
    """The answer to a request that raised an exception."""

    traceback: str
    exception: str


class Worker:
    """The parent's side."""

    def __init__(self, name: str, contender: Contender) -> None:
        self._name, self._contender = name, contender
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._contender))
        self._process.start()
        theirs.close()

    def set_up(self, case: str) -> Any:
        """Gets ready for a case. Gives its output, as a NumPy array or None."""
        return self._ask("set_up", case)

    def time(self) -> float:
        """Takes one turn. Gives the seconds of a run."""
        return float(self._ask("time"))

    def profile(self) -> str:
        """Where the time of the case goes. Empty if the contender cannot tell."""
        return str(self._ask("profile"))

    def weights(self) -> Weights | None:
        """Those of the case's language model, if it has one."""
        weights: Weights | None = self._ask("weights")
        return weights

    def peak_bytes(self) -> int:
        return int(self._ask("peak_bytes"))

    def restart(self) -> None:
        """Replaces the process, which a failure may have ended or damaged."""
        self.close()
        self._start()

    def close(self) -> None:
        """Lets the process end by itself, and kills it if it does not."""
        self._connection.close()
        self._signal(signal.SIGCONT)
        self._process.join(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        if self._process.pid is not None and self._process.is_alive():
            os.kill(self._process.pid, number)

    def _ask(self, *request: str) -> Any:
        try:
            self._signal(signal.SIGCONT)
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            self._process.join(_SECONDS_TO_EXIT)
            status = self._process.exitcode or 0
            cause = f" ({signal.strsignal(-status)})" if status < 0 else ""
            message = f"the process of {self._name} has died{cause}"
            raise ContenderError(self._name, message, f"its process died{cause}") from error
        if isinstance(answer, _Raised):
            message = f"{self._name} failed:\n{answer.traceback}"
            raise ContenderError(self._name, message, answer.exception)
        self._signal(signal.SIGSTOP)
        return answer


class _Server:
    """The worker's side, with a method for each request."""

    turn: Turn

    def __init__(self, contender: Contender) -> None:
        self.contender = contender

    def set_up(self, case: str) -> object:
        vars(self).pop("turn", None)  # The last case's memory is freed first.
        self.turn = self.contender(case)
        output = self.turn().output
        return None if output is None else np.asarray(output)

    def time(self) -> float:
        return self.turn().seconds

    def profile(self) -> str:
        return self.turn.profile() if isinstance(self.turn, Profiled) else ""

    def weights(self) -> Weights | None:
        return self.turn.weights if isinstance(self.turn, Described) else None

    def peak_bytes(self) -> int:
        return peak_bytes()


def peak_bytes() -> int:
    """The most memory that this process has held."""
    if sys.platform == "linux":  # There `ru_maxrss` starts from the parent's peak.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(connection: Connection, contender: Contender) -> None:
    if sys.platform == "linux":  # A stopped process would not notice that its parent is gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps a runtime's chatter from the tables.
    server = _Server(contender)
    while True:
        try:
            method, *arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(server, method)(*arguments))
        except Exception as error:
            connection.send(_Raised(traceback.format_exc(), f"{type(error).__name__}: {error}"))
