"""What the runtime knows about a compiled program.

Artifacts store these records field by field, so a change to one is a change to the format.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeAlias

from msgspec import Struct

from stagec.errors import ExtensionError, OutOfMemoryError, ShapeError, index_error
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array, DType
from stagec.runtime import records
from stagec.runtime.arrays.memory import ALIGNMENT
from stagec.runtime.records import Count, Tagged

#: Every pointer that a GPU's kernel gets is a multiple of this.
OPERAND_ALIGNMENT = 16


def symbol_for(kind: str, number: int, name: str) -> str:
    """The symbol of a kernel or a function. It ends in the letters and digits of `name`."""
    return f"{kind}{number}_{re.sub('[^A-Za-z0-9]+', '_', name)[:40]}"


class Place(Struct, frozen=True):
    """`offset` bytes into a function's parameter, result, frame slot or weight with `number`.

    A value whose size is late lies in a block instead. Blocks are numbered for the whole program.
    """

    kind: Literal["parameter", "result", "slot", "weight", "block"]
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


class ReadCheck(Tagged, frozen=True, tag="read"):
    """What an error needs to say about a value that lies outside the bounds of the dim `size`."""

    size: records.Size
    reason: str
    location: records.Location | None

    def enforce(self, values: Mapping[str, int], index: int) -> None:
        """Raises the error for the value `index`."""
        raise ops.ReadSize(self.size, self.reason).failure(index, self.location)


class ArithmeticCheck(Tagged, frozen=True, tag="arithmetic"):
    """What an error needs to say about a late `size` that cannot be computed, or allocated."""

    size: records.Size
    #: The size in words, or the type of the value that has so many bytes.
    subject: str
    location: records.Location | None

    def enforce(self, values: Mapping[str, int], index: int) -> None:
        """Raises the error. An `index` above 0 counts bytes for which there was no memory."""
        given = ", ".join(f"{name} = {values[name]}" for name in dims.symbols(self.size))
        try:
            dims.evaluate(self.size, values)
        except ShapeError:
            message = f"{self.subject} is divided by zero, with {given}"
            raise ShapeError(message, self.location) from None
        if index > 0:
            message = f"there is no memory for {self.subject}: it takes {index:,} bytes"
        else:
            message = f"{self.subject} is too large: it overflows 64 bits"
        raise OutOfMemoryError(f"{message}, with {given}", self.location)


#: A step of the code that may end a run with an error.
Fallible: TypeAlias = IndexCheck | SizeCheck | ReadCheck | ArithmeticCheck | HostCall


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
    #: The dims that steps give their values, while the program runs.
    late_dims: tuple[str, ...] = ()
    #: How many blocks there are.
    blocks: Count = 0
    #: For each result whose shape is late, by its position: the block in which a run leaves it.
    late_results: dict[Count, Count] = {}

    @property
    def all_dims(self) -> tuple[str, ...]:
        return self.dims + self.late_dims

    def first_slot_words(self) -> list[int]:
        """Where `Plan.sizes` has the offset of each frame's first slot."""
        counts = (len(frame.slots) for frame in self.frames)
        return list(itertools.accumulate(counts, initial=len(self.dims)))

    def lay_out(
        self, largest: Callable[[Iterable[Size]], Size]
    ) -> tuple[list[list[Size]], list[Size]]:
        """The offsets of each frame's slots, and the bytes of each frame.

        `largest` gives the largest of some sizes, or 0: as a number, or as a name for it.
        """
        offsets: list[list[Size]] = []
        frame_bytes: list[Size] = []
        for frame in self.frames:
            ends: list[Size] = [0]
            for slot in frame.slots:
                held = largest([*slot.sizes, *(frame_bytes[callee] for callee in slot.frames)])
                ends.append(largest([ends[-1] + dims.round_up(held, ALIGNMENT)]))
            offsets.append(ends[:-1])
            frame_bytes.append(ends[-1])
        return offsets, frame_bytes


class Plan(Struct, frozen=True):
    """Everything about a run of one function that follows from the sizes of its arguments.

    Python makes one for a GPU's program and for a recipe. The entry on a CPU does that work itself.
    """

    frame: int
    values: Mapping[str, int]
    #: The values of `Program.dims`, and then the offset of each slot of each frame.
    sizes: Array
    arena_bytes: int
    scratch_bytes: int
    #: The shape and the dtype of each result that is not late.
    results: tuple[tuple[tuple[int, ...], DType], ...]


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
    #: The words of the entry's table of sizes. None if the code has no entry that fills one.
    size_words: Count | None = None

    @property
    def host_calls(self) -> dict[int, HostCall]:
        return {i: step for i, step in enumerate(self.checks) if isinstance(step, HostCall)}
