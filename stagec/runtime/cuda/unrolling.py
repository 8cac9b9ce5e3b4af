"""Turns a program's steps into operations for one set of its arguments' sizes, with calls inlined.

A run's arena holds, in this order: the status words, the entry's frame, the kernels' scratch
memory, and the staging buffer for the arguments that come from the host. What has a late size
lies in a block instead, and one more block than the program has is for late scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias, cast

from stagec.errors import OutOfMemoryError, StagecError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.limits import MAX_SIZE
from stagec.runtime import steps
from stagec.runtime.arrays.memory import ALIGNMENT, aligned
from stagec.runtime.cuda.devices import LoadedModule
from stagec.runtime.cuda.interface import KernelCall
from stagec.runtime.cuda.late_operations import (
    LateCheck,
    LateKernel,
    LatePart,
    LateSequence,
    SizeRead,
)
from stagec.runtime.cuda.launches import calls_of
from stagec.runtime.cuda.operations import (
    ARENA,
    STAGING,
    Address,
    Branch,
    FailedCheck,
    HostCallback,
    KernelSequence,
    Loop,
    Memcpy,
    Operation,
    SizedKernel,
)
from stagec.runtime.cuda.staging import IndexRange, StagingBuffer
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.executable import Executable
from stagec.runtime.program import IndexCheck, Place, Plan, ReadCheck, SizeCheck, largest

#: Fewer kernels in a row than this are queued with the late ones beside them.
_FEWEST_APART = 8

_Part: TypeAlias = Operation | SizedKernel | LatePart


class _Scope(NamedTuple):
    """One call of a function."""

    function: int
    frame: Address
    table_start: int
    parameters: Sequence[Address]
    results: Sequence[Address]


@dataclass
class UnrolledProgram:
    """The `operations` that run one `plan`. `weights` is the table of addresses on the GPU."""

    executable: Executable
    host: HostProgram
    module: LoadedModule
    weights: Sequence[int]
    plan: Plan
    staging: StagingBuffer
    #: Whether the host checks the indices in small host arrays, which then need no kernel.
    checks_on_host: bool

    def __post_init__(self) -> None:
        plan, host, program = self.plan, self.host, self.executable.program
        self._table, self._first_slots = plan.sizes.tolist(), program.first_slot_words()
        self._calls: dict[int, list[KernelCall]] = {}
        checks = [x for x in self.executable.linkage.checks if isinstance(x, IndexCheck)]
        limits = [size for check in checks for size in (check.extent, check.span)]
        self._reported_dims = frozenset(dims.late_symbols(*limits) if program.late_dims else ())

        frame = Address(ARENA, ALIGNMENT)
        needs = [kernel.scratch_bytes for kernel in host.kernels]
        scratch_bytes = largest((size for size in needs if not dims.is_late(size)), plan.values)
        self._scratch = frame.plus(plan.arena_bytes)
        #: Where the staging buffer begins in the arena.
        self.staging_offset = ALIGNMENT + plan.arena_bytes + aligned(max(scratch_bytes, 1))
        if (nbytes := self.staging_offset + self.staging.nbytes) > MAX_SIZE:
            raise OutOfMemoryError(f"a run would need {nbytes} bytes of working memory")

        staged, count = self.staging.offsets, len(host.is_buffer)
        self._first_block = count + len(plan.results)
        arguments = [
            Address(STAGING, staged[position]) if position in staged else Address(position, 0)
            for position in range(self._first_block)
        ]
        results = arguments[count:]
        for position, block in sorted(program.late_results.items()):
            results.insert(position, Address(self._first_block + block, 0))
        entry = _Scope(len(host.functions) - 1, frame, 0, arguments[:count], results)
        self.operations = self._sequence(host.functions[-1], entry)

    # Stretches

    def _sequence(self, body: Sequence[steps.Step], scope: _Scope) -> list[Operation]:
        """The operations of `body`. The kernels between any two others are queued together."""
        operations: list[Operation] = []
        stretch: list[SizedKernel | LatePart] = []
        for part in self._inline(body, scope, set()):
            if isinstance(part, SizedKernel | LatePart):
                stretch.append(part)
                continue
            operations += [*self._queued(stretch), part]
            stretch = []
            if isinstance(part, FailedCheck):  # Later sizes may make no sense.
                break
        return [*operations, *self._queued(stretch)]

    def _queued(self, stretch: Sequence[SizedKernel | LatePart]) -> Iterator[Operation]:
        """A long row of kernels with known sizes is replayed with no work for each kernel."""
        late: list[LatePart] = []
        for is_sized, group in groupby(stretch, lambda part: isinstance(part, SizedKernel)):
            row: list[Any] = [*group]
            if not is_sized:
                late += row
            elif len(row) < min(_FEWEST_APART, len(stretch)):
                late += [self._as_late(kernel) for kernel in row]
            else:
                yield from [self._late_sequence(late)] if late else []
                yield KernelSequence(row)
                late = []
        if late:
            yield self._late_sequence(late)

    def _late_sequence(self, parts: Sequence[LatePart]) -> LateSequence:
        return LateSequence(parts, self.executable.linkage.checks, self._reported_dims)

    def _as_late(self, sized: SizedKernel) -> LateKernel:
        _, operands, scratch, launch, may_fail, number = sized
        kernel = self.host.kernels[number]
        return LateKernel(kernel, self.module, operands, scratch, launch, may_fail)

    # Steps

    def _inline(
        self, body: Sequence[steps.Step], scope: _Scope, checked: set[IndexRange]
    ) -> Iterator[_Part]:
        at, checks = partial(self._address, scope), self.executable.linkage.checks
        for step in body:
            match step:
                case steps.RunKernel(kernel, places, launch, may_fail):
                    yield from self._kernel(kernel, [*map(at, places)], launch, may_fail)
                case steps.CheckIndices(kernel, place):
                    if self._needs_kernel(step, at(step.origin), checked):
                        yield from self._kernel(kernel, [at(place)], None, True)
                case steps.CheckSizes(number):
                    yield from self._check_sizes(cast(SizeCheck, checks[number]))
                case steps.CallHost(number, places, launch):
                    yield HostCallback(number, [*map(at, places)], launch)
                case steps.Copy(target, source, nbytes):
                    is_empty = isinstance(count := self._size(nbytes), int) and count <= 0
                    if not is_empty and at(target) != at(source):
                        yield Memcpy(at(target), at(source), count)
                case steps.Call(function, frame, table_start, parameters, results):
                    data = [*map(at, parameters)], [*map(at, results)]
                    callee = _Scope(function, at(frame), scope.table_start + table_start, *data)
                    yield from self._inline(self.host.functions[function], callee, checked)
                case steps.Cond(predicate, if_true, if_false):
                    branches = (self._sequence(side, scope) for side in (if_true, if_false))
                    yield Branch(at(predicate), *branches)
                case steps.While(test, predicate, advance):
                    repeated = self._sequence(advance, scope)
                    yield Loop(self._sequence(test, scope), at(predicate), repeated)
                case steps.ReadSize(dim, place, number):
                    yield SizeRead(dim, at(place), cast(ReadCheck, checks[number]))
                case _:
                    yield step

    def _size(self, size: Size) -> Size:
        """A number, unless the size is late."""
        if isinstance(size, int) or dims.is_late(size):
            return size
        return dims.evaluate(size, self.plan.values)

    def _address(self, scope: _Scope, place: Place) -> Address:
        if place.kind == "slot":
            base = scope.frame.plus(self._table[self._first_slots[scope.function] + place.number])
        elif place.kind == "weight":
            base = Address(None, self.weights[scope.table_start + place.number])
        elif place.kind == "block":
            base = Address(self._first_block + place.number, 0)
        else:
            base = (scope.parameters if place.kind == "parameter" else scope.results)[place.number]
        return base.plus(self._size(place.offset))

    def _kernel(
        self, number: int, operands: Sequence[Address], launch: int | None, may_fail: bool
    ) -> Iterator[_Part]:
        kernel, program = self.host.kernels[number], self.executable.program
        if dims.is_late(kernel.scratch_bytes):
            scratch = Address(self._first_block + program.blocks, 0)
            yield steps.Allocate(program.blocks, kernel.scratch_bytes)
            yield LateKernel(kernel, self.module, operands, scratch, launch, may_fail)
            yield steps.Free(program.blocks)
        elif program.late_dims and (kernel.late_dims() or _have_late_offset(*operands)):
            yield LateKernel(kernel, self.module, operands, self._scratch, launch, may_fail)
        else:
            if number not in self._calls:
                self._calls[number] = calls_of(kernel, self.module, self.plan.values)
            if calls := self._calls[number]:
                yield SizedKernel(calls, operands, self._scratch, launch, may_fail, number)

    # Checks

    def _check_sizes(self, check: SizeCheck) -> Iterator[_Part]:
        if dims.is_late(check.check.left, check.check.right):
            yield LateCheck(check)
            return
        try:
            check.enforce(self.plan.values)
        except StagecError:
            yield FailedCheck(check)

    def _needs_kernel(
        self, step: steps.CheckIndices, origin: Address, checked: set[IndexRange]
    ) -> bool:
        """False if the host can check the indices, or they are in `checked` and cannot change."""
        check = cast(IndexCheck, self.executable.linkage.checks[step.check])
        sizes = check.extent, check.span, step.size, step.shift, origin.offset
        if dims.is_late(*sizes):
            return True
        extent, span, size, shift, offset = [dims.evaluate(x, self.plan.values) for x in sizes]
        wrap = 0 if check.is_length else extent
        indices = IndexRange(origin, step.dtype, size, shift, wrap, extent - span)
        argument, is_buffer = origin.argument, self.host.is_buffer
        if size <= 0 or indices in checked:
            return False
        if self.checks_on_host and argument == STAGING and offset < self.staging.small_bytes:
            self.staging.add_check(indices)
            return False
        if argument is not None and 0 <= argument < len(is_buffer) and not is_buffer[argument]:
            checked.add(indices)  # Each layer of a model checks the same position.
        return True


def _have_late_offset(*addresses: Address) -> bool:
    return dims.is_late(*(address.offset for address in addresses))
