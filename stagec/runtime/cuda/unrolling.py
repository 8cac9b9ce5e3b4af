"""Turns a program's steps into operations for one set of sizes, with every call inlined."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, assert_never

import numpy as np

from stagec.errors import StagecError, UnsupportedError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import address_of
from stagec.runtime.cuda import steps
from stagec.runtime.cuda.devices import LoadedModule
from stagec.runtime.cuda.interface import KernelCall
from stagec.runtime.cuda.operations import (
    ARENA,
    INBOX,
    Address,
    Branch,
    Failure,
    HostVisit,
    Launches,
    Loop,
    Operation,
    SizedKernel,
    Transfer,
)
from stagec.runtime.cuda.submission import Work
from stagec.runtime.executable import Executable
from stagec.runtime.program import IndexCheck, Place, Plan, aligned

_LARGEST_GRID = (2**31 - 1, 65535, 65535)


class MemoryMap(NamedTuple):
    """Where a run finds things on the device."""

    #: The offsets in the arena of the entry's frame, and of the kernels' scratch memory.
    frame: int
    scratch: int
    #: The table of weights.
    weights: Sequence[int]
    #: The offsets in the inbox of the parameters that come from the host, by their positions.
    uploaded: Mapping[int, int]
    #: The host checks the indices in this many bytes at the start of the inbox.
    seen_by_host: int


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


class _Scope(NamedTuple):
    """One call of a function."""

    function: int
    frame: Address
    table_start: int
    parameters: Sequence[Address]
    results: Sequence[Address]


class Unroller:
    """Indices that the host sees get no kernel: `left_to_host` lists their checks."""

    def __init__(
        self,
        executable: Executable,
        host: steps.HostProgram,
        module: LoadedModule,
        plan: Plan,
        memory: MemoryMap,
    ) -> None:
        self._program, self._checks = executable.program, executable.linkage.checks
        self._host, self._module, self._memory = host, module, memory
        self._values, self._table = plan.values, plan.sizes.tolist()
        self._first_slots = self._program.first_slot_words()
        self._calls: dict[int, list[KernelCall]] = {}
        self._scratch = Address(ARENA, memory.scratch)
        self.left_to_host: set[IndexRange] = set()

    def unroll(self) -> list[Operation]:
        uploaded, count = self._memory.uploaded, len(self._host.is_buffer)
        arguments = [
            Address(INBOX, uploaded[position]) if position in uploaded else Address(position, 0)
            for position in range(count + len(self._program.results))
        ]
        frame = Address(ARENA, self._memory.frame)
        entry = _Scope(
            len(self._host.functions) - 1, frame, 0, arguments[:count], arguments[count:]
        )
        return self._sequence(self._host.functions[-1], entry)

    def _sequence(self, body: Sequence[steps.Step], scope: _Scope) -> list[Operation]:
        parts = []
        for part in self._parts(body, scope, set()):
            parts.append(part)
            if isinstance(part, Failure):  # Later sizes may make no sense.
                break
        operations: list[Operation] = []
        for are_kernels, group in itertools.groupby(parts, lambda p: isinstance(p, SizedKernel)):
            members = list(group)
            if are_kernels:
                operations.append(Launches([m for m in members if isinstance(m, SizedKernel)]))
            operations += [m for m in members if not isinstance(m, SizedKernel)]
        return operations

    def _parts(
        self, body: Sequence[steps.Step], scope: _Scope, checked: set[IndexRange]
    ) -> Iterator[Operation | SizedKernel]:
        def at(place: Place) -> Address:
            return self._address(place, scope)

        for step in body:
            match step:
                case steps.RunKernel(kernel, places, launch, may_fail):
                    if calls := self._calls_of(kernel):
                        yield SizedKernel(
                            calls, [*map(at, places)], self._scratch, launch, may_fail
                        )
                case steps.CheckIndices(kernel, place):
                    if self._needs_kernel(self._range(step, at(step.origin)), checked):
                        yield SizedKernel(
                            self._calls_of(kernel), [at(place)], self._scratch, None, True
                        )
                case steps.CheckSizes(check):
                    try:
                        self._checks[check].enforce(self._values, 0)
                    except StagecError:
                        yield Failure(self._checks[check])
                case steps.CallHost(check, places, launch):
                    yield HostVisit(check, [*map(at, places)], launch)
                case steps.Copy(target, source, nbytes):
                    if self._size(nbytes) > 0:
                        yield Transfer(at(target), at(source), self._size(nbytes))
                case steps.Call(function, frame, table_start, parameters, results):
                    data = [*map(at, parameters)], [*map(at, results)]
                    callee = _Scope(function, at(frame), scope.table_start + table_start, *data)
                    yield from self._parts(self._host.functions[function], callee, checked)
                case steps.Cond(predicate, if_true, if_false):
                    branches = (self._sequence([call], scope) for call in (if_true, if_false))
                    yield Branch(at(predicate), *branches)
                case steps.While(test, predicate, advance, carry):
                    repeated = self._sequence([advance, *carry], scope)
                    yield Loop(self._sequence([test], scope), at(predicate), repeated)
                case _:
                    assert_never(step)

    def _size(self, size: Size) -> int:
        return size if isinstance(size, int) else dims.evaluate(size, self._values)

    def _address(self, place: Place, scope: _Scope) -> Address:
        if place.kind == "slot":
            base = scope.frame.plus(self._table[self._first_slots[scope.function] + place.number])
        elif place.kind == "weight":
            base = Address(None, self._memory.weights[scope.table_start + place.number])
        else:
            base = (scope.parameters if place.kind == "parameter" else scope.results)[place.number]
        return base.plus(self._size(place.offset))

    def _calls_of(self, kernel: int) -> list[KernelCall]:
        if kernel not in self._calls:
            self._calls[kernel] = calls = []
            for launch in self._host.kernels[kernel].launches:
                x, y, z = grid = [self._size(size) for size in launch.grid]
                if min(grid) <= 0:
                    continue
                if any(size > most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
                    raise UnsupportedError(
                        f"these sizes need a grid of {x} by {y} by {z} blocks, which is more "
                        "than a GPU launches; split the work into several calls"
                    )
                sizes = tuple([self._values[name] for name in launch.dims])
                function = self._module.function(launch)
                shape = (x, y, z), launch.block, launch.shared_bytes
                calls.append(KernelCall(function, *shape, sizes, launch.overlaps))
        return self._calls[kernel]

    def _range(self, step: steps.CheckIndices, address: Address) -> IndexRange:
        check = self._checks[step.check]
        assert isinstance(check, IndexCheck)
        extent = self._size(check.extent)
        wrap, highest = 0 if check.is_length else extent, extent - self._size(check.span)
        size, shift = self._size(step.size), self._size(step.shift)
        return IndexRange(address, step.dtype, size, shift, wrap, highest)

    def _needs_kernel(self, indices: IndexRange, checked: set[IndexRange]) -> bool:
        """Each layer of a model checks the same position. If that cannot change, once will do."""
        (argument, offset), is_buffer = indices.address, self._host.is_buffer
        if indices.size <= 0 or indices in checked:
            return False
        if argument == INBOX and offset < self._memory.seen_by_host:
            self.left_to_host.add(indices)
            return False
        if argument is not None and 0 <= argument < len(is_buffer) and not is_buffer[argument]:
            checked.add(indices)
        return True


#: Arrays up to this size, such as a token or a position, travel together in one copy.
_SMALL_BYTES = 1024


class Inbox:
    """Room for host arrays of `sizes` bytes, by their positions among the arguments."""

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
        self._staged = ctypes.create_string_buffer(self.small_bytes)
        self._bytes = memoryview(self._staged).cast("B")
        self._ranges: list[tuple[Callable[..., tuple[int, ...]], int, range, range]] = []

    def watch(self, ranges: Iterable[IndexRange]) -> None:
        """Takes on checks of indices in its small arrays."""
        for indices in ranges:
            read = struct.Struct(f"{indices.size}{indices.dtype.dtype.char}").unpack_from
            # A sum that overflows its dtype is left to the GPU.
            limits = np.iinfo(indices.dtype.dtype.name)
            low = max(-indices.wrap, limits.min) - indices.shift
            high = min(indices.highest, limits.max) - indices.shift
            # Counted from the end, an index may leave too little room for a slice.
            gap = range(indices.highest - indices.wrap + 1 - indices.shift, -indices.shift)
            self._ranges.append((read, indices.address.offset, range(low, high + 1), gap))

    def fill(self, arguments: Sequence[Any]) -> bool:
        """Gathers the small arrays. False if one may hold an index that is out of range."""
        staged = self._bytes
        for position, place in self._small:
            staged[place] = arguments[position].tobytes()
        for read, start, allowed, gap in self._ranges:
            for value in read(staged, start):
                if value not in allowed or value in gap:
                    return False
        return True

    def send(self, work: Work, address: int, arguments: Sequence[Any]) -> None:
        """Uploads what `fill` has gathered, and the other arrays."""
        if self.small_bytes:
            work.upload(address, ctypes.addressof(self._staged), self.small_bytes)
        for position in self._large:
            array = arguments[position]
            work.upload(address + self.offsets[position], address_of(array), array.nbytes)
