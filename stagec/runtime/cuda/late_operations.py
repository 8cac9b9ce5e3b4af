"""The operations whose sizes are late, and so are worked out anew in each run.

Only `SizeRead` waits for the GPU. Between two waits, the host first follows the steps that set
sizes and allocate, and then queues all the kernels together.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from stagec.errors import OutOfMemoryError, StagecError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.runtime import steps
from stagec.runtime.cuda.devices import LoadedModule
from stagec.runtime.cuda.interface import KernelCall
from stagec.runtime.cuda.late_memory import MOST_REUSED
from stagec.runtime.cuda.launches import Replayer, calls_of
from stagec.runtime.cuda.operations import CHECKS_INDICES, STATUS, Address, Run
from stagec.runtime.cuda.steps import DeviceKernel
from stagec.runtime.program import ArithmeticCheck, Fallible, ReadCheck

_INT64 = range(-(2**63), 2**63)


@dataclass
class SizeRead:
    """Waits for the GPU, and gives a late dim the int64 at `address`."""

    dim: str
    address: Address
    check: ReadCheck
    reason_to_wait = "a size that depends on data"

    def perform(self, run: Run) -> None:
        run.raise_failed_check()  # After a failure no kernel has written the size.
        data = run.submission.read(run.address(self.address), 8)
        size = int.from_bytes(data, sys.byteorder, signed=True)
        low, high = dims.bounds(self.check.size)
        if not low <= size <= high:
            self.check.enforce(run.values, size)
        run.assign({self.dim: size})


class LateKernel:
    """A kernel at one place in a program. It gets the status, `operands` and `scratch` first."""

    def __init__(
        self,
        kernel: DeviceKernel,
        module: LoadedModule,
        operands: Sequence[Address],
        scratch: Address,
        launch: int | None,
        may_fail: bool,
    ) -> None:
        self._kernel, self._module, self._names = kernel, module, kernel.late_dims()
        self._pointers = STATUS, *operands, scratch
        self.operands, self.launch, self.may_fail = operands, launch, may_fail
        #: The latest late dims and pointers, and the calls for them.
        self._latest: tuple[object, list[KernelCall]] = None, []

    def calls(self, run: Run) -> list[KernelCall]:
        pointers = [run.address(pointer) for pointer in self._pointers]
        key = [run.values[name] for name in self._names], pointers
        if key != self._latest[0]:
            self._latest = key, calls_of(self._kernel, self._module, run.values, pointers)
        return self._latest[1]


class LateCheck(NamedTuple):
    check: Fallible


#: The steps that need nothing but the host. None of them has a place.
HostStep: TypeAlias = (
    steps.SetSizes | steps.CheckArithmetic | steps.Allocate | steps.Free | steps.Move
)
LatePart: TypeAlias = LateKernel | LateCheck | HostStep


class LateSequence:
    """Kernels, and the host's work between them. The errors of bad indices name `reported_dims`."""

    def __init__(
        self, parts: Sequence[LatePart], checks: Sequence[Fallible], reported_dims: frozenset[str]
    ) -> None:
        self._checks = checks
        self._parts, self._reported_dims, self._replayer = parts, reported_dims, Replayer()
        may_fail = any(isinstance(part, LateKernel) and part.may_fail for part in parts)
        self.reason_to_wait = CHECKS_INDICES if may_fail else None

    def perform(self, run: Run) -> None:
        pending: list[KernelCall] = []
        try:
            for part in self._parts:
                self._follow(part, run, pending)
        except StagecError:
            # As on the CPU, what came before takes effect, and an earlier error comes first.
            _launch(run, pending)
            run.raise_failed_check()
            raise
        self._replayer.queue(run.submission, pending)
        run.memory.give_back()

    def _follow(self, part: LatePart, run: Run, pending: list[KernelCall]) -> None:
        match part:
            case LateKernel():
                pending += part.calls(run)
                run.may_have_failed |= part.may_fail
                if run.timer is not None and pending:
                    with run.timer.timing(run, part.launch, part.operands):
                        _launch(run, pending)
            case steps.Allocate(block, size, check):
                nbytes = self._value(size, check, run)
                try:
                    _allocate(run, block, nbytes, pending)
                except OutOfMemoryError:
                    if check is not None:
                        self._checks[check].enforce(run.values, nbytes)
                    raise
            case steps.Free(block):
                run.memory.free(block)
            case steps.Move(target, source):
                run.memory.move(target, source)
            case steps.CheckArithmetic(check):
                self._value(cast(ArithmeticCheck, self._checks[check]).size, check, run)
            case steps.SetSizes(names, sizes):
                new = {name: _checked(size, run) for name, size in zip(names, sizes, strict=True)}
                if run.may_have_failed and self._changes_a_report(run, new):
                    _launch(run, pending)
                    run.raise_failed_check()
                run.assign(new)
            case LateCheck(check):
                check.enforce(run.values, 0)

    def _value(self, size: Size, check: int | None, run: Run) -> int:
        """The value of a size. If it has none, `check` names the size and its line."""
        try:
            return _checked(size, run)
        except StagecError:
            if check is not None:
                self._checks[check].enforce(run.values, 0)
            raise

    def _changes_a_report(self, run: Run, new: dict[str, int]) -> bool:
        """Whether the error of a check that is still under way could then name a wrong size."""
        reported = self._reported_dims.intersection(new)
        return any(run.values.get(name, new[name]) != new[name] for name in reported)


def _allocate(run: Run, block: int, nbytes: int, pending: list[KernelCall]) -> None:
    """Cuts the stretch short if much memory waits for its kernels, or if memory runs out."""
    memory = run.memory
    memory.free(block)
    if memory.retired_bytes <= MOST_REUSED:
        with suppress(OutOfMemoryError):
            memory.allocate(block, nbytes)
            return
        memory.retire_spares()
    _launch(run, pending)
    memory.give_back()
    memory.allocate(block, nbytes)


def _launch(run: Run, pending: list[KernelCall]) -> None:
    """Queues the calls one by one, and empties the list."""
    calls, pending[:] = [*pending], []
    for call in calls:
        run.submission.driver.launch(call, run.submission.stream)


def _checked(size: Size, run: Run) -> int:
    """The value of a size, which kernels must be able to compute in 64 bits."""
    value = dims.evaluate(size, run.values)
    if value not in _INT64 or any(
        dims.evaluate(operand, run.values) not in _INT64 for operand in _operands_in(size)
    ):
        raise OutOfMemoryError("a size is too large: it overflows 64 bits")
    return value


def _operands_in(size: Size) -> list[Size]:
    return [operand for atom in dims.all_atoms(size) for operand in atom.operands]
