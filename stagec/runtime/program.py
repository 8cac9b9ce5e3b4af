"""What the runtime knows about a compiled program, and the layout that it shares with the code.

Artifacts store these records field by field, so a change to one is a change to the format.
"""

from __future__ import annotations

import enum
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

from msgspec import Struct

from stagec.errors import ExtensionError, index_error
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.runtime import records
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.records import Count, Tagged

#: Every pointer that a GPU's kernel gets is a multiple of this.
OPERAND_ALIGNMENT = 16


def symbol_for(kind: str, number: int, name: str) -> str:
    """The symbol of a kernel or a function. It ends in the letters and digits of `name`."""
    return f"{kind}{number}_{re.sub('[^A-Za-z0-9]+', '_', name)[:40]}"


class Context(enum.IntEnum):
    """The 64-bit words of the block that host code gets for a run.

    Host code is `void entry(context, arguments)`. Each of the arguments, the parameters and then
    the results, is the address of a word that holds the address of the data.
    """

    #: 0, or one more than the number of the check that failed. No kernel runs after that.
    FAILED_CHECK = 0
    BAD_INDEX = 1
    POOL_ENTRY = 2
    POOL_STATE = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5
    ARENA = 6
    WEIGHTS = 7
    #: The table of sizes: the values of `Program.dims`, then the offset of each frame's each slot.
    SIZES = 8
    #: Null, or a function that is called around each launch.
    OBSERVER = 9
    #: `host(check, data)` makes that `HostCall`, and clears `FAILED_CHECK` if it succeeds.
    HOST = 10
    #: Null, or a function that a long run calls now and then. It may fail the run with `STOPPED`.
    POLL = 11
    #: The code's own: the launches until it reads the clock, and when it last polled.
    COUNTDOWN = 12
    POLLED_AT = 13
    #: The threads of the pool. A kernel may cut its work by this, but never a sum.
    THREADS = 14


#: What `Context.FAILED_CHECK` holds when a callback has ended the run.
STOPPED = -1


class Place(Struct, frozen=True):
    """`offset` bytes into a function's parameter, result, frame slot or weight with `number`."""

    kind: Literal["parameter", "result", "slot", "weight"]
    number: Count
    offset: records.Size = 0


class Slot(Struct, frozen=True):
    """A reused part of a frame. It holds tensors of `sizes` bytes, or callees' `frames`."""

    sizes: frozenset[records.Size]
    frames: frozenset[Count]


class Frame(Struct, frozen=True):
    """The working memory of one function."""

    slots: tuple[Slot, ...]


class Stored(Struct, frozen=True):
    """Data that binding provides: a copy of one source, or what the function `recipe` makes.

    A source is a weight's full name, or a constant's bytes.
    """

    nbytes: Count
    recipe: Count | None
    sources: tuple[records.Source, ...]


class SizeCheck(Tagged, frozen=True, tag="size"):
    """A check on sizes, and the line that needs it."""

    check: records.Check
    location: records.Location | None

    def enforce(self, values: Mapping[str, int], index: int = 0) -> None:
        self.check.enforce(values, self.location)


class IndexCheck(Tagged, frozen=True, tag="index"):
    """What an error needs to say about a failed `CheckIndices`."""

    extent: records.Size
    span: records.Size
    is_length: bool
    is_signed: bool
    location: records.Location | None

    def enforce(self, values: Mapping[str, int], index: int) -> None:
        """Raises the error for `index`, which the code has found out of range."""
        extent, span = dims.evaluate(self.extent, values), dims.evaluate(self.span, values)
        index = index if self.is_signed else index % 2**64
        raise index_error(index, span, extent, self.is_length, self.location)


class HostCall(Tagged, frozen=True, tag="host"):
    """A place where the code calls back an extension op's host reference, which may fail."""

    family: str
    payload: str
    operands: tuple[records.Type, ...]
    results: tuple[records.Type, ...]
    location: records.Location | None

    def enforce(self, values: Mapping[str, int], index: int) -> None:
        """Raises the error for a call that has neither finished nor left an exception."""
        raise ExtensionError(f"host_reference of {self.family!r} was interrupted", self.location)


#: A step of the code that may end a run with an error.
Fallible: TypeAlias = IndexCheck | SizeCheck | HostCall


#: The dim that stands for `kv_length` in the work of a launch.
FILLED_KEYS = "\0filled"


class FilledKeys(Struct, frozen=True):
    """A kernel's `kv_length`: an operand of `size` elements, or without one, `size` itself."""

    operand: Count | None
    dtype: records.DType
    size: records.Size


class Launch(Struct, frozen=True):
    """A place in the host code that launches a kernel, and the work of one launch."""

    kernel: str
    body: str
    location: records.Location | None
    flops: records.Size
    bytes: records.Size
    filled: FilledKeys | None


class Program(Struct, frozen=True):
    """A program apart from its code. `frames` has callees first, and the entry's last."""

    dims: tuple[str, ...]
    checks: tuple[SizeCheck, ...]
    results: tuple[records.Type, ...]
    frames: tuple[Frame, ...]
    stored: tuple[Stored, ...]
    #: The table of weight pointers, as positions in `stored`.
    table: tuple[Count, ...]

    def first_slot_words(self) -> list[int]:
        """Where the table of sizes has the offset of each frame's first slot."""
        counts = (len(frame.slots) for frame in self.frames)
        return list(itertools.accumulate(counts, initial=len(self.dims)))

    def lay_out(self, values: Mapping[str, int] | None) -> tuple[list[int], list[int]]:
        """The table of sizes and the bytes of each frame, for these values of the dims.

        Recipes have fixed sizes, and run before any dim has a value: for them `values` is None.
        """
        table = [0 if values is None else values[name] for name in self.dims]
        frame_bytes: list[int] = []
        for frame in self.frames:
            end = 0
            for slot in frame.slots:
                table.append(end)
                held = [frame_bytes[callee] for callee in slot.frames]
                end += aligned(max([largest(slot.sizes, values), *held]))
            frame_bytes.append(end)
        return table, frame_bytes


class Plan(Struct, frozen=True):
    """Everything about a run of one function that follows from the sizes of its arguments."""

    frame: int
    values: Mapping[str, int]
    sizes: Array
    arena_bytes: int
    scratch_bytes: int
    results: tuple[tuple[tuple[int, ...], DType], ...]

    @property
    def result_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.results)


def largest(sizes: Iterable[Size], values: Mapping[str, int] | None) -> int:
    """The largest of `sizes`, or 0. Without `values`, symbolic ones do not count."""
    if values is None:
        return max([0, *(size for size in sizes if isinstance(size, int))])
    return max([0, *(dims.evaluate(size, values) for size in sizes)])


class Linkage(Struct, frozen=True):
    """What code generation tells the runtime about the code."""

    #: The exported function of the entry and of each recipe, by the number of its frame.
    entries: dict[Count, str]
    #: The scratch bytes that each kernel needs for each thread.
    scratch: frozenset[records.Size]
    #: The checks and the host calls that the code makes itself, by their number.
    checks: tuple[Fallible, ...]
    launches: tuple[Launch, ...]
    is_parallel: bool
    kernels: Count
    #: Whether the code calls `Context.POLL`.
    polls: bool

    @property
    def host_calls(self) -> dict[int, HostCall]:
        return {i: step for i, step in enumerate(self.checks) if isinstance(step, HostCall)}
