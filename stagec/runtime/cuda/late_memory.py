"""The memory of a run's values whose sizes are late.

A stretch's blocks are allocated and freed before any of its kernels is queued. So freed memory
stays with the run, which may use it again, until the kernels that use it are in the stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, MutableSequence
from typing import Any

from stagec.runtime.cuda import allocator
from stagec.runtime.cuda.allocator import Block
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.cuda.submission import Submission
from stagec.runtime.program import Program
from stagec.runtime.steps import Move, with_nested

#: A value of up to this many bytes takes a reusable block. Kernels on more hide their launches.
MOST_REUSED = 16 << 20
_PURPOSE = "a value whose size depends on data"


def blocks_of_results(program: Program, host: HostProgram) -> frozenset[int]:
    """The blocks of the late results, and those whose memory may be moved into them."""
    moves = [x for body in host.functions for x in with_nested(body) if isinstance(x, Move)]
    blocks = set(program.late_results.values())
    while sources := {move.source for move in moves if move.target in blocks} - blocks:
        blocks |= sources
    return frozenset(blocks)


class LateMemory:
    """What each of a program's blocks holds. The address of block `i` is `addresses[first + i]`.

    The blocks in `results` may become tensors, so their memory is allocated as a tensor's is.
    """

    def __init__(
        self,
        submission: Submission,
        addresses: MutableSequence[Any],
        first: int,
        results: Container[int],
    ) -> None:
        self._submission, self._addresses, self._first = submission, addresses, first
        self._results = results
        self._held: dict[int, Block] = {}
        #: The reusable memory that the run has taken, in that order, and what is free, by size.
        self._taken: dict[Block, None] = {}
        self._spare: defaultdict[int, list[Block]] = defaultdict(list)
        #: Other memory that is free, and waits for `give_back`.
        self._retired: list[Block] = []
        self.retired_bytes = 0

    def allocate(self, number: int, nbytes: int) -> None:
        """Gives memory to a block that is empty."""
        is_reusable = nbytes <= MOST_REUSED and number not in self._results
        if is_reusable and (spare := self._spare.get(allocator.reusable_class(nbytes))):
            block = spare.pop()
        else:
            block = self._submission.borrow(nbytes, _PURPOSE, is_reusable)
            if is_reusable:
                self._taken[block] = None
        self._put(number, block)

    def free(self, number: int) -> None:
        if (block := self._take(number)) is None:
            return
        if block in self._taken:
            self._spare[block.nbytes].append(block)
        else:
            self._retired.append(block)
            self.retired_bytes += block.nbytes

    def move(self, target: int, source: int) -> None:
        self.free(target)
        if block := self._take(source):
            self._put(target, block)

    def retire_spares(self) -> None:
        for spare in self._spare.values():
            while spare:
                del self._taken[spare[-1]]
                self._retired.append(spare.pop())

    def result(self, number: int) -> Block:
        """The memory of one of `results`, once the run has succeeded."""
        self._submission.keep(self._held[number])
        return self._held[number]

    def give_back(self) -> None:
        """Lets others have the retired memory. All kernels that use it must have been queued."""
        if self._retired:
            self._submission.eager_stream.record_event()
            self._retired.clear()
            self.retired_bytes = 0

    def close(self) -> None:
        """Lets go of everything, since an error may keep the run alive for long.

        The cache hands out first what came back last, so the next run gets the same addresses.
        """
        self._submission.eager_stream.record_event()
        for memory in (self._held, self._spare, self._retired):
            memory.clear()
        while self._taken:
            self._taken.popitem()

    def _put(self, number: int, block: Block) -> None:
        self._held[number], self._addresses[self._first + number] = block, block.address

    def _take(self, number: int) -> Block | None:
        self._addresses[self._first + number] = 0
        return self._held.pop(number, None)
