"""What the host does in a run, on either target: each function is a list of these steps.

The schedule makes them. For a CPU they are compiled, and for a GPU the runtime performs them. A
GPU's artifact stores them, so their fields are part of the format.

Each late dim is one variable of the run, and each block holds memory or is empty. At the end of a
run, failed or not, all blocks are freed, except for those of `Program.late_results`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from stagec.runtime import records
from stagec.runtime.program import Place
from stagec.runtime.records import Count, Tagged


class RunKernel(Tagged, frozen=True, tag="kernel"):
    """Runs a kernel on its operands and results. `launch` indexes `Linkage.launches`."""

    kernel: Count
    places: tuple[Place, ...]
    launch: Count
    #: Whether the kernel checks indices of its own, as an extension op's does.
    may_fail: bool = False


class CheckIndices(Tagged, frozen=True, tag="check_indices"):
    """Checks `size` indices, on a GPU by `kernel`. `check` indexes `Linkage.checks`.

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
    """Enforces one of `Linkage.checks`."""

    check: Count


class CallHost(Tagged, frozen=True, tag="host"):
    """Makes one of the host calls in `Linkage.checks`, on its operands and results."""

    check: Count
    places: tuple[Place, ...]
    launch: Count


class Copy(Tagged, frozen=True, tag="copy"):
    """Does nothing if the two places turn out to be the same memory."""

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
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


class While(Tagged, frozen=True, tag="loop"):
    """Runs `test`. While that sets `predicate`, it runs `body` and then `test` again."""

    test: tuple[Step, ...]
    predicate: Place
    body: tuple[Step, ...]


class ReadSize(Tagged, frozen=True, tag="read_size"):
    """Gives a late dim the int64 at `place`. Outside the dim's bounds, that fails `check`."""

    dim: str
    place: Place
    check: Count


class SetSizes(Tagged, frozen=True, tag="set_sizes"):
    """Evaluates all of `sizes`, and then gives those values to the late `dims`."""

    dims: tuple[str, ...]
    sizes: tuple[records.Size, ...]


class CheckArithmetic(Tagged, frozen=True, tag="check_arithmetic"):
    """Fails `check` if its late size overflows or divides by zero, which a kernel would miss."""

    check: Count


class Allocate(Tagged, frozen=True, tag="allocate"):
    """Gives a block room for `nbytes`, or fails `check` if it has one. What it held is lost."""

    block: Count
    nbytes: records.Size
    check: Count | None = None


class Free(Tagged, frozen=True, tag="free"):
    """Says that nothing reads the block again before it is allocated anew."""

    block: Count


class Move(Tagged, frozen=True, tag="move"):
    """Frees the block `target`, which then takes over the memory of the block `source`."""

    target: Count
    source: Count


LateStep: TypeAlias = ReadSize | SetSizes | CheckArithmetic | Allocate | Free | Move
Step: TypeAlias = (
    RunKernel | CheckIndices | CheckSizes | CallHost | Copy | Call | Cond | While | LateStep
)


def with_nested(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and the steps that it holds."""
    for step in steps:
        yield step
        if isinstance(step, Cond):
            yield from with_nested(step.if_true + step.if_false)
        elif isinstance(step, While):
            yield from with_nested(step.test + step.body)
