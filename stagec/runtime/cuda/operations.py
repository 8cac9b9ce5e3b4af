"""The operations that the host performs in a run, once the sizes are known.

Only the addresses of the run's arguments are still open, so the same operations serve every call
with those sizes. A branch or a loop reads its predicate back from the GPU. Where sizes depend on
data, `late_operations` take the place of some.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.runtime.cuda.devices import release_with
from stagec.runtime.cuda.interface import Handle, KernelCall, Status, StatusWords
from stagec.runtime.cuda.late_memory import LateMemory
from stagec.runtime.cuda.submission import Submission
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.profile import Recorder
from stagec.runtime.program import Fallible

#: A run's last two arguments: the staging buffer for host arrays, and the arena.
STAGING, ARENA = -2, -1
CHECKS_INDICES = "the check of an index that is on the GPU, or is out of range"


class Address(NamedTuple):
    """`offset` bytes into one of a run's arguments. With None for that, `offset` is absolute."""

    argument: int | None
    #: A number, unless it is late.
    offset: Size

    def plus(self, nbytes: Size) -> Address:
        return Address(self.argument, self.offset + nbytes)


STATUS = Address(ARENA, 0)


@dataclass
class Run:
    """The state of one run.

    `arguments` are the addresses that an `Address` counts from: those of the parameters, of the
    results that are not late, of the blocks, and of `STAGING` and `ARENA`.
    """

    submission: Submission
    arguments: list[Any]
    #: The values of the dims. The mapping never changes: `assign` makes a new one.
    values: Mapping[str, int]
    checks: Sequence[Fallible]
    host: HostReferences | None
    timer: Timer | None = None
    #: Whether the status words may hold a failure that the host has not seen.
    may_have_failed: bool = False
    #: Only a run with late sizes has it.
    memory: LateMemory = field(init=False)

    def assign(self, late: Mapping[str, int]) -> None:
        self.values = {**self.values, **late}

    def size(self, size: Size) -> int:
        return size if isinstance(size, int) else dims.evaluate(size, self.values)

    def address(self, address: Address) -> int:
        argument, offset = address
        start = 0 if argument is None else int(self.arguments[argument])
        return start + self.size(offset)

    def raise_failed_check(self) -> None:
        """Waits for the GPU if it has indices to check, and raises the error of a bad one."""
        if self.may_have_failed:
            data = self.submission.read(self.address(STATUS), ctypes.sizeof(StatusWords))
            words = StatusWords.from_buffer_copy(data)
            self.may_have_failed = False
            if failed := words[Status.FAILED_CHECK]:
                self.checks[failed - 1].enforce(self.values, words[Status.BAD_INDEX])

    def is_true(self, predicate: Address) -> bool:
        self.raise_failed_check()  # After a failure no kernel has written the predicate.
        return any(self.submission.read(self.address(predicate), 1))

    def perform(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            operation.perform(self)


class Operation(Protocol):
    @property
    def reason_to_wait(self) -> str | None:
        """What makes the host wait for the GPU, if anything does."""

    def perform(self, run: Run) -> None: ...


class SizedKernel(NamedTuple):
    """A kernel for one set of sizes. A call gets the status, `operands` and `scratch` first."""

    calls: Sequence[KernelCall]
    operands: Sequence[Address]
    scratch: Address
    #: Its number in `Linkage.launches`. A check has none.
    launch: int | None
    #: Whether it may set the status words.
    may_fail: bool
    #: Its number in `HostProgram.kernels`.
    number: int


class KernelSequence:
    """Kernels with nothing between them. From the second run on they are replayed as a CUDA graph.

    Only the nodes whose arguments point into an array that has moved are updated before a replay.
    """

    def __init__(self, kernels: Sequence[SizedKernel]) -> None:
        self._kernels = kernels
        self._has_checks = any(kernel.may_fail for kernel in kernels)
        self.reason_to_wait = CHECKS_INDICES if self._has_checks else None
        self._calls: list[KernelCall] = []
        #: The arguments of each call.
        self._words: list[list[int]] = []
        #: For each argument of the run: the calls and the words that point into it, and how far.
        self._uses: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for calls, operands, scratch, *_ in kernels:
            pointers = [(base, int(offset)) for base, offset in (STATUS, *operands, scratch)]
            for call in calls:
                for word, (argument, offset) in enumerate(pointers):
                    if argument is not None:
                        self._uses[argument].append((len(self._calls), word, offset))
                self._words.append([*(offset for _, offset in pointers), *call.arguments])
                self._calls.append(call)
        #: The addresses of those arguments, as the words have them.
        self._addresses: list[int] = []
        #: The calls with those words as arguments. It is emptied when the words change.
        self._completed: list[KernelCall] = []
        #: The calls whose words the graph does not have yet.
        self._stale: set[int] = set()
        self._graph: Handle = None
        self._has_run = False

    def perform(self, run: Run) -> None:
        submission, arguments = run.submission, run.arguments
        addresses = [arguments[argument] for argument in self._uses]
        if addresses != self._addresses:
            self._point_at(addresses)
        if self._has_checks:
            run.may_have_failed = True
        if run.timer is not None:
            self._time(run, run.timer)
        elif self._has_run and len(self._calls) > 1 and not submission.is_captured:
            self._replay(submission)
        else:
            for call in self._complete_calls():
                submission.driver.launch(call, submission.stream)
            self._has_run = True

    def _point_at(self, addresses: list[int]) -> None:
        # If this is interrupted, the next run rewrites every word.
        before, self._addresses = self._addresses or [-1] * len(addresses), []
        self._completed = []
        for uses, old, new in zip(self._uses.values(), before, addresses, strict=True):
            if old != new:
                for position, word, offset in uses:
                    self._stale.add(position)
                    self._words[position][word] = new + offset
        self._addresses = addresses

    def _complete_calls(self) -> list[KernelCall]:
        self._completed = self._completed or [
            KernelCall(*call[:4], tuple(words), call.overlaps)
            for call, words in zip(self._calls, self._words, strict=True)
        ]
        return self._completed

    def _replay(self, submission: Submission) -> None:
        driver = submission.driver
        if self._graph is None:
            self._graph = driver.create_graph(self._complete_calls())
            release_with(self, driver.destroy_graph, self._graph)
        else:
            for position in self._stale:
                driver.update_graph(self._graph, position, tuple(self._words[position]))
        self._stale.clear()
        driver.replay(self._graph, submission.stream)

    def _time(self, run: Run, timer: Timer) -> None:
        remaining = iter(self._complete_calls())
        for calls, operands, _, launch, *_ in self._kernels:
            with timer.timing(run, launch, operands):
                for _ in calls:
                    run.submission.driver.launch(next(remaining), run.submission.stream)


@dataclass
class Memcpy:
    target: Address
    source: Address
    nbytes: Size
    reason_to_wait = None

    def perform(self, run: Run) -> None:
        if (nbytes := run.size(self.nbytes)) > 0:
            target, source = run.address(self.target), run.address(self.source)
            run.submission.driver.copy(target, source, nbytes, run.submission.stream)


@dataclass
class HostCallback:
    """Waits for the GPU, and runs a host reference on copies of its operands."""

    check: int
    data: Sequence[Address]
    launch: int
    reason_to_wait = "an op's host reference"

    def perform(self, run: Run) -> None:
        assert run.host is not None
        run.raise_failed_check()  # After a failure no kernel has written the operands.
        addresses, submission = [*map(run.address, self.data)], run.submission
        with run.timer.timing(run, self.launch, self.data) if run.timer else nullcontext():
            run.host.run(self.check, run.values, addresses, submission.download, submission.upload)


@dataclass
class Branch:
    predicate: Address
    if_true: Sequence[Operation]
    if_false: Sequence[Operation]
    reason_to_wait = "a branch or a loop"

    def perform(self, run: Run) -> None:
        run.perform(self.if_true if run.is_true(self.predicate) else self.if_false)


@dataclass
class Loop:
    test: Sequence[Operation]
    predicate: Address
    body: Sequence[Operation]
    reason_to_wait = Branch.reason_to_wait

    def perform(self, run: Run) -> None:
        run.perform(self.test)
        while run.is_true(self.predicate):
            run.perform(self.body)
            run.perform(self.test)


@dataclass
class FailedCheck:
    """Raises the error of a check that these sizes fail, unless an earlier check has failed."""

    check: Fallible
    reason_to_wait = None

    def perform(self, run: Run) -> None:
        run.raise_failed_check()
        self.check.enforce(run.values, 0)


def reason_to_wait(operations: Sequence[Operation]) -> str | None:
    """Describes the first operation for which the host must wait for the GPU, if there is one."""
    return next(filter(None, (operation.reason_to_wait for operation in operations)), None)


class Timer:
    """Times each kernel of a run on the GPU's own clock, with an event before and after it."""

    def __init__(self, submission: Submission, recorder: Recorder) -> None:
        self._submission, self._driver, self._recorder = submission, submission.driver, recorder
        self._timed: list[tuple[int, Mapping[str, int], int, Handle, Handle]] = []

    @contextmanager
    def timing(self, run: Run, launch: int | None, operands: Sequence[Address]) -> Iterator[None]:
        """Surrounds the calls of one of `Linkage.launches`. A check, with None, is not timed."""
        if launch is None:
            yield
            return
        read, addresses = self._submission.read, [*map(run.address, operands)]
        self._recorder.values = run.values
        keys = self._recorder.mean_length(launch, lambda i, nbytes: read(addresses[i], nbytes))
        start = self._event()
        yield
        self._timed.append((launch, run.values, keys, start, self._event()))

    def report(self) -> None:
        """Waits for the kernels, and gives the recorder their times in nanoseconds."""
        between = self._driver.seconds_between
        for launch, values, keys, start, end in self._timed:
            *_, first_start, _ = self._timed[0]
            self._recorder.values = values
            began = round(1e9 * between(first_start, start))
            self._recorder.add(launch, keys, began, began + round(1e9 * between(start, end)))

    def _event(self) -> Handle:
        event = self._driver.create_event(is_timed=True)
        release_with(self, self._driver.destroy_event, event)
        self._driver.record(event, self._submission.stream)
        return event
