"""The host's side of a GPU program, as data: its kernels, and the steps of each function.

The compiler makes these records and artifacts store them, so their fields are part of a format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from stagec.runtime import records
from stagec.runtime.program import Place
from stagec.runtime.records import Count, Tagged


class KernelLaunch(Struct, frozen=True):
    """How to launch the function `symbol(status, *operands, *results, scratch, *dims)`.

    An empty grid is not launched.
    """

    symbol: str
    grid: tuple[records.Size, records.Size, records.Size]
    block: tuple[Count, Count, Count]
    #: The dynamic shared memory of each block.
    shared_bytes: Count
    #: The names of the dims that it takes, each as an int64.
    dims: tuple[str, ...]
    #: Whether it may start before the previous launch has ended, as it waits for that itself.
    overlaps: bool = False


class DeviceKernel(Struct, frozen=True):
    """A scheduled kernel: launches in order, which share uninitialized global scratch memory."""

    launches: tuple[KernelLaunch, ...]
    scratch_bytes: records.Size


class RunKernel(Tagged, frozen=True, tag="kernel"):
    """Runs a kernel on its operands and results. `launch` indexes `Linkage.launches`."""

    kernel: Count
    places: tuple[Place, ...]
    launch: Count
    #: Whether the kernel checks indices of its own, as an extension op's does.
    may_fail: bool = False


class CheckIndices(Tagged, frozen=True, tag="check_indices"):
    """Runs the kernel of a check on `size` indices. `check` indexes `Linkage.checks`.

    The indices lie at `place`. Each equals the value at `origin` with `shift` added to it, as a
    `kv_length` is a position plus the number of queries. If `origin` is an argument on the host,
    the host can make the check itself. Where nothing of the kind is known, `origin` is `place`.
    """

    kernel: Count
    place: Place
    dtype: records.DType
    size: records.Size
    check: Count
    origin: Place
    shift: records.Size


class CheckSizes(Tagged, frozen=True, tag="check_sizes"):
    """Enforces one of `Linkage.checks` on the host."""

    check: Count


class CallHost(Tagged, frozen=True, tag="host"):
    """Makes one of the host calls in `Linkage.checks`, on its operands and results."""

    check: Count
    places: tuple[Place, ...]
    launch: Count


class Copy(Tagged, frozen=True, tag="copy"):
    target: Place
    source: Place
    nbytes: records.Size


class Call(Tagged, frozen=True, tag="call"):
    """Runs a function in `frame`, with the caller's table of weights from `table_start` on."""

    function: Count
    frame: Place
    table_start: Count
    parameters: tuple[Place, ...]
    results: tuple[Place, ...]


class Cond(Tagged, frozen=True, tag="cond"):
    predicate: Place
    if_true: Call
    if_false: Call


class While(Tagged, frozen=True, tag="loop"):
    """Calls `test`. While that sets `predicate`, it calls `step` and makes the copies `carry`."""

    test: Call
    predicate: Place
    step: Call
    carry: tuple[Copy, ...]


Step: TypeAlias = RunKernel | CheckIndices | CheckSizes | CallHost | Copy | Call | Cond | While


class HostProgram(Struct, frozen=True):
    """The steps of each function, by its frame's number. A recipe runs on the CPU, and has none."""

    functions: tuple[tuple[Step, ...], ...]
    kernels: tuple[DeviceKernel, ...]
    #: For each parameter of the entry, whether it is a buffer, which a run may write.
    is_buffer: tuple[bool, ...]


def with_nested(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and the steps that it holds."""
    for step in steps:
        yield step
        if isinstance(step, Cond):
            yield from [step.if_true, step.if_false]
        elif isinstance(step, While):
            yield from (step.test, step.step)
            yield from step.carry
