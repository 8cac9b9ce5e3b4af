"""Turns a program's steps into operations for one set of sizes, with every call inlined.

A run's arena holds, in this order: the status words, the entry's frame, the kernels' scratch
memory, and the staging buffer for the arguments that come from the host.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stagec.errors import OutOfMemoryError, StagecError, UnsupportedError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_SIZE
from stagec.runtime import steps
from stagec.runtime.arrays.memory import ALIGNMENT, address_of, aligned
from stagec.runtime.cuda.devices import LoadedModule
from stagec.runtime.cuda.interface import KernelCall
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
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.cuda.submission import Submission
from stagec.runtime.executable import Executable
from stagec.runtime.program import IndexCheck, Place, Plan, largest

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
#: Arrays up to this size, such as a token or a position, travel together in one copy.
_SMALL_BYTES = 1024


class IndexRange(NamedTuple):
    """`size` values at `address`, which give indices when `shift` is added.

    Each index, plus `wrap` if it is negative, must be from 0 to `highest`.
    """

    address: Address
    dtype: DType
    size: int
    shift: int
    wrap: int
    highest: int


class StagingBuffer:
    """Fixed places on the GPU for the arguments of a call that are host arrays.

    A CUDA graph thus needs no update for them, and the host can check the indices in small ones.
    `sizes` has their bytes, by their positions among the arguments.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.offsets: dict[int, int] = {}
        self.nbytes = self.small_bytes = 0
        self._small: list[tuple[int, slice]] = []
        self._large: list[int] = []
        for position, size in sorted(sizes.items(), key=lambda item: item[1]):
            self.offsets[position] = start = self.nbytes
            self.nbytes += aligned(size)
            if size <= _SMALL_BYTES:
                self._small.append((position, slice(start, start + size)))
                self.small_bytes = self.nbytes
            else:
                self._large.append(position)
        self._gathered = ctypes.create_string_buffer(self.small_bytes)
        self._bytes = memoryview(self._gathered).cast("B")
        self._checks: dict[IndexRange, tuple[Callable[..., Any], int, range, range]] = {}

    def add_check(self, indices: IndexRange) -> None:
        """Has `gather` check indices that lie in its small arrays."""
        address, dtype, size, shift, wrap, highest = indices
        read = struct.Struct(f"{size}{dtype.dtype.char}").unpack_from
        # A sum that overflows its dtype is left to the GPU.
        limits = np.iinfo(dtype.dtype.name)
        allowed = range(max(-wrap, limits.min) - shift, min(highest, limits.max) - shift + 1)
        # Counted from the end, an index may leave too little room for a slice.
        too_near_end = range(highest - wrap + 1 - shift, -shift)
        self._checks[indices] = read, address.offset, allowed, too_near_end

    def gather(self, arguments: Sequence[Any]) -> bool:
        """Gathers the small arrays. False if one may hold an index that is out of range."""
        gathered = self._bytes
        for position, place in self._small:
            gathered[place] = arguments[position].tobytes()
        for read, start, allowed, too_near_end in self._checks.values():
            for value in read(gathered, start):
                if value not in allowed or value in too_near_end:
                    return False
        return True

    def upload(self, submission: Submission, address: int, arguments: Sequence[Any]) -> None:
        """Uploads the gathered arrays, and the large ones."""
        if self.small_bytes:
            submission.upload(address, ctypes.addressof(self._gathered), self.small_bytes)
        for position in self._large:
            array = arguments[position]
            submission.upload(address + self.offsets[position], address_of(array), array.nbytes)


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

        frame = Address(ARENA, ALIGNMENT)
        self._scratch = frame.plus(plan.arena_bytes)
        scratch_bytes = largest((kernel.scratch_bytes for kernel in host.kernels), plan.values)
        #: Where the staging buffer begins in the arena.
        self.staging_offset = self._scratch.offset + aligned(max(scratch_bytes, 1))
        if (nbytes := self.staging_offset + self.staging.nbytes) > MAX_SIZE:
            raise OutOfMemoryError(f"a run would need {nbytes} bytes of working memory")

        staged, count = self.staging.offsets, len(host.is_buffer)
        arguments = [
            Address(STAGING, staged[position]) if position in staged else Address(position, 0)
            for position in range(count + len(program.results))
        ]
        entry = _Scope(len(host.functions) - 1, frame, 0, arguments[:count], arguments[count:])
        self.operations = self._sequence(host.functions[-1], entry)

    def _sequence(self, body: Sequence[steps.Step], scope: _Scope) -> list[Operation]:
        """The operations of `body`. Consecutive kernels become one `KernelSequence`."""
        operations: list[Operation] = []
        kernels: list[SizedKernel] = []
        for part in self._inline(body, scope, set()):
            if isinstance(part, SizedKernel):
                kernels.append(part)
                continue
            operations += [KernelSequence(kernels), part] if kernels else [part]
            kernels = []
            if isinstance(part, FailedCheck):  # Later sizes may make no sense.
                break
        return [*operations, KernelSequence(kernels)] if kernels else operations

    def _inline(
        self, body: Sequence[steps.Step], scope: _Scope, checked: set[IndexRange]
    ) -> Iterator[Operation | SizedKernel]:
        at, scratch = partial(self._address, scope), self._scratch
        for step in body:
            match step:
                case steps.RunKernel(kernel, places, launch, may_fail):
                    if calls := self._calls_of(kernel):
                        yield SizedKernel(calls, [*map(at, places)], scratch, launch, may_fail)
                case steps.CheckIndices(kernel, place):
                    if self._needs_kernel(self._range(step, at(step.origin)), checked):
                        yield SizedKernel(self._calls_of(kernel), [at(place)], scratch, None, True)
                case steps.CheckSizes(number):
                    check = self.executable.linkage.checks[number]
                    try:
                        check.enforce(self.plan.values, 0)
                    except StagecError:
                        yield FailedCheck(check)
                case steps.CallHost(number, places, launch):
                    yield HostCallback(number, [*map(at, places)], launch)
                case steps.Copy(target, source, nbytes):
                    if self._size(nbytes) > 0:
                        yield Memcpy(at(target), at(source), self._size(nbytes))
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
                case _:
                    raise UnsupportedError("a GPU cannot run sizes that depend on data")

    def _size(self, size: Size) -> int:
        return size if isinstance(size, int) else dims.evaluate(size, self.plan.values)

    def _address(self, scope: _Scope, place: Place) -> Address:
        if place.kind == "slot":
            base = scope.frame.plus(self._table[self._first_slots[scope.function] + place.number])
        elif place.kind == "weight":
            base = Address(None, self.weights[scope.table_start + place.number])
        else:
            base = (scope.parameters if place.kind == "parameter" else scope.results)[place.number]
        return base.plus(self._size(place.offset))

    def _calls_of(self, kernel: int) -> list[KernelCall]:
        """The launches of a kernel whose grids are not empty, with only the dims as arguments."""
        if kernel not in self._calls:
            self._calls[kernel] = calls = []
            for launch in self.host.kernels[kernel].launches:
                x, y, z = grid = [self._size(size) for size in launch.grid]
                if min(grid) <= 0:
                    continue
                if any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
                    raise UnsupportedError(
                        f"these sizes need a grid of {x} by {y} by {z} blocks, which is more "
                        "than a GPU launches; split the work into several calls"
                    )
                sizes = tuple([self.plan.values[name] for name in launch.dims])
                function = self.module.function(launch.symbol, launch.shared_bytes)
                shape = (x, y, z), launch.block, launch.shared_bytes
                calls.append(KernelCall(function, *shape, sizes, launch.overlaps))
        return self._calls[kernel]

    def _range(self, step: steps.CheckIndices, address: Address) -> IndexRange:
        check = self.executable.linkage.checks[step.check]
        assert isinstance(check, IndexCheck)
        extent = self._size(check.extent)
        wrap, highest = 0 if check.is_length else extent, extent - self._size(check.span)
        size, shift = self._size(step.size), self._size(step.shift)
        return IndexRange(address, step.dtype, size, shift, wrap, highest)

    def _needs_kernel(self, indices: IndexRange, checked: set[IndexRange]) -> bool:
        """False if the host can check the indices, or they are in `checked` and cannot change."""
        (argument, offset), is_buffer = indices.address, self.host.is_buffer
        if indices.size <= 0 or indices in checked:
            return False
        if self.checks_on_host and argument == STAGING and offset < self.staging.small_bytes:
            self.staging.add_check(indices)
            return False
        if argument is not None and 0 <= argument < len(is_buffer) and not is_buffer[argument]:
            checked.add(indices)  # Each layer of a model checks the same position.
        return True
