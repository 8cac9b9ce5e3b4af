"""Parses each module in a helper process first, because MLIR aborts on some malformed input.

The helper starts on first use and serves until this process ends or an input kills it. A request is
a line with a length, then that many bytes. The answer is a line of JSON: the error, or null.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading

from stagec.errors import InternalError, Location, ParseError
from stagec.ir.mlir.attributes import NOWHERE
from stagec.ir.mlir.importer import import_module
from stagec.support.process import fork_waits_for, uninterrupted

#: What one import may take: a base, and more for each byte of the input.
_SECONDS, _SECONDS_PER_BYTE = 60, 1e-5
_MEMORY, _MEMORY_PER_BYTE = 2 << 30, 256

_READY = b"ready\n"


#: A child that is forked while the helper starts would keep a pipe open that `Popen` waits on.
_starting = threading.RLock()
fork_waits_for(_starting)


class _Helper:
    """The helper process of this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_exiting = False

    def forget(self) -> None:
        """Leaves the helper, if any, to the process that this one was forked from."""
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process is not None:
            process.returncode = 0
            # The pipes lead nowhere from now on, so no buffered part of a request is sent twice.
            with open(os.devnull, "r+b") as nowhere:
                for pipe in (process.stdin, process.stdout):
                    if pipe is not None and not pipe.closed:
                        os.dup2(nowhere.fileno(), pipe.fileno(), inheritable=False)

    def ask(self, source: bytes) -> bytes:
        """The helper's answer; nothing if it died."""
        with self._lock:
            answer = b""
            try:
                if not self._is_alive():
                    self.stop()
                    self._start()
                answer = self._exchange(b"%d\n" % len(source), source)
            finally:
                if not answer:  # After an interrupt, too: the next answer would be a stale one.
                    self.stop()
            return answer

    @uninterrupted()
    def _is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _start(self) -> None:
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            with _starting, uninterrupted():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env={**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"},
                    process_group=0,  # A Ctrl-C that kills it would look like damaged input.
                )
        except OSError as error:
            raise InternalError(f"the process that checks MLIR cannot start: {error}") from error
        while (line := self._exchange()) != _READY:
            if not line:
                raise InternalError(f"{sys.executable} cannot import {__name__} to check MLIR")

    def _exchange(self, *request: bytes) -> bytes:
        assert self._process and self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.writelines(request)
            self._process.stdin.flush()
        line = self._process.stdout.readline()
        if not line and self._is_exiting and threading.current_thread().daemon:
            raise SystemExit  # It ends the thread in silence.
        return line

    @uninterrupted()
    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def stop_at_exit(self) -> None:
        """A daemon thread may be waiting for an answer. The pipes are then left to it."""
        self._is_exiting = True
        if self._lock.acquire(blocking=False):
            self.stop()
            self._lock.release()
        elif (process := self._process) is not None:
            process.kill()
            process.wait()


_helper = _Helper()
atexit.register(_helper.stop_at_exit)
os.register_at_fork(after_in_child=_helper.forget)


def check_in_subprocess(source: bytes) -> None:
    """Raises a `ParseError` unless `import_module(source)` succeeds in the helper."""
    answer = _helper.ask(source)
    if not answer:
        raise ParseError("the module is damaged: reading it crashes MLIR or never ends", NOWHERE)
    if (error := json.loads(answer)) is not None:
        message, location = error
        raise ParseError(message, Location(*location))


def serve() -> None:
    """The helper's main function."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers.write(b"\n" + _READY)
    answers.flush()
    while length := requests.readline():
        source = requests.read(int(length))
        _limit_memory(_MEMORY + _MEMORY_PER_BYTE * len(source))
        signal.alarm(_SECONDS + int(_SECONDS_PER_BYTE * len(source)))
        answers.write(json.dumps(_error_in(source)).encode() + b"\n")
        answers.flush()
        signal.alarm(0)


def _limit_memory(most_bytes: int) -> None:
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with contextlib.suppress(ValueError, OSError):  # A lower limit is in force, or none can be.
        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, ceiling))


def _error_in(source: bytes) -> tuple[str, Location | None] | None:
    try:
        import_module(source, is_dry_run=True)
    except ParseError as error:
        return error.message, error.location
    except MemoryError:
        return "the module needs too much memory; is a constant's shape too large?", NOWHERE
    except Exception as error:
        return f"the module cannot be read ({type(error).__name__}: {error})", NOWHERE
    return None
