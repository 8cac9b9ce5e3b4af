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
from typing import Any

import numpy as np

from benchmarks.suite import Contender, Turn

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 5


class BenchmarkError(Exception):
    """A contender failed, or gave a wrong result."""


class Worker:
    """The parent's side."""

    def __init__(self, name: str, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self._name = name
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, contender))
        self._process.start()
        theirs.close()

    def set_up(self, case: str) -> Any:
        """Gets ready for a case. Gives its output, as a NumPy array or None."""
        return self._ask("set_up", case)

    def time(self) -> float:
        """Takes one turn. Gives the seconds of a run."""
        return float(self._ask("time"))

    def peak_bytes(self) -> int:
        return int(self._ask("peak_bytes"))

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
            raise BenchmarkError(f"the process of {self._name} has died") from error
        if isinstance(answer, BenchmarkError):
            raise BenchmarkError(f"{self._name} failed:\n{answer}")
        self._signal(signal.SIGSTOP)
        return answer


class _Server:
    """The worker's side, with a method for each request."""

    turn: Turn

    def __init__(self, contender: Contender) -> None:
        self.contender = contender

    def set_up(self, case: str) -> object:
        self.turn = self.contender(case)
        output = self.turn().output
        return None if output is None else np.asarray(output)

    def time(self) -> float:
        return self.turn().seconds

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
        except Exception:
            connection.send(BenchmarkError(traceback.format_exc()))
