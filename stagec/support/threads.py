"""Shares out jobs that spend their time in native code, without the GIL."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Jobs:
    """Runs jobs on up to `threads - 1` helpers, and at `finish` on the calling thread too.

    No helper outlives `close`. Unlike an executor of `concurrent.futures`, it also works
    in an `atexit` handler, and if the system refuses to start a thread.
    """

    def __init__(self, threads: int) -> None:
        self._most_helpers = threads - 1
        self._helpers: list[threading.Thread] = []
        #: Each helper holds one of these while it takes jobs. Once a signal's handler has raised in
        #: a thread's `start` or `join`, the thread itself no longer tells whether it is at work.
        self._at_work: list[threading.Lock] = []
        self._waiting: deque[Callable[[], object]] = deque()
        self._errors: list[BaseException] = []

    def close(self) -> None:
        """Drops the jobs that have not begun, and waits for the others."""
        self._waiting.clear()
        for lock in self._at_work:
            with lock:
                pass
        for helper in self._helpers:
            helper.join()

    def add(self, job: Callable[[], object]) -> None:
        """Has the next free thread run `job`."""
        self._waiting.append(job)
        self._helpers = [helper for helper in self._helpers if helper.is_alive()]
        if len(self._helpers) < self._most_helpers:
            self._at_work.append(lock := threading.Lock())
            with suppress(RuntimeError):
                helper = threading.Thread(target=self._help, args=(lock,), name="stagec-helper")
                helper.start()
                self._helpers.append(helper)

    def finish(self) -> None:
        """Returns when all jobs are done, or raises the first error of one."""
        self._work()
        self.close()
        if self._errors:
            raise self._errors[0]

    def _help(self, lock: threading.Lock) -> None:
        with lock:
            self._work()

    def _work(self) -> None:
        while not self._errors:
            try:
                job = self._waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except BaseException as error:
                self._errors.append(error)
