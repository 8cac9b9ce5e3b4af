"""The allocator of values whose sizes are late.

A block is three words of the table of sizes: the address of its memory, or null, the bytes there,
and the bytes of its *share* of the arena. The system clears each page of fresh memory, which costs
more than most kernels that fill it. So a small block keeps its memory when its value dies, and a
block that had to allocate gets a share that spares the next run this. No memory of the C library
is kept beyond the end of a run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.host.routines import fail, has_not_failed
from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import ALIGNMENT, CHECKED_BYTES
from stagec.runtime.arrays.recycling import MOST_IDLE_BYTES
from stagec.runtime.cpu.interface import Context, Failure
from stagec.runtime.steps import Move, Step, with_nested

WORDS = 3
_DATA, _CAPACITY, _SHARE = range(WORDS)
_MOVED_WORDS = 2
#: The most that a block keeps for its next value. Up to this size it also takes room to grow.
_MOST_KEPT = 16 << 20
#: The C library reuses less than this itself.
_LEAST_SHARE = 64 << 10
#: Shares do not enlarge an arena beyond this, so that it is still kept for the next run.
_MOST_ARENA = MOST_IDLE_BYTES * 3 // 4
_WORD_BYTES = 8


def reaching(results: Iterable[int], steps: Sequence[Step]) -> set[int]:
    """The blocks whose memory may end in one of `results`. That must not lie in the arena."""
    moves = [{step.target, step.source} for step in with_nested(steps) if isinstance(step, Move)]
    found = set(results)
    while linked := [pair for pair in moves if pair & found and pair - found]:
        found.update(*linked)
    return found


def allocate(b: Builder, context: Ptr, block: Ptr, nbytes: Val, may_share: bool = True) -> None:
    """Gives a block room for `nbytes`, which are at most `MAX_SIZE`, unless the run has failed."""
    b.call_routine("allocate", _allocate, context, block, nbytes, b.constant(may_share, DType.bool))


def _allocate(b: Builder, context: Ptr, block: Ptr, nbytes: Val, may_share: Val) -> None:
    with b.when(has_not_failed(context) & (nbytes >= block[_CAPACITY])):
        _empty(b, block)
        with b.when((nbytes >= CHECKED_BYTES) & context[Context.ROOM].ne(0)):
            b.call((context + Context.ROOM).load_pointer(), nbytes, context)
        with b.when(has_not_failed(context)):
            capacity = nbytes + (nbytes < _MOST_KEPT).select(nbytes >> 1, 0) + 1
            answer = b.stack(DType.int64, 1)
            answer[0] = 0
            # The C library fragments its heap when it aligns to more than a word or two.
            request = b.unit.external("posix_memalign", "!llvm.ptr, i64, i64")
            b.call(request, answer, _WORD_BYTES, capacity + ALIGNMENT)

            def take() -> None:
                start = answer.load_pointer()
                data = start + (ALIGNMENT - (answer[0] & (ALIGNMENT - 1)))
                _origin(data).store_pointer(start)
                block.store_pointer(data)
                block[_CAPACITY] = capacity
                with b.when(may_share & (nbytes >= _LEAST_SHARE)):
                    _ask_for_share(b, context, block, nbytes + (nbytes >> 2))

            b.branch(answer[0].ne(0), take, lambda: fail(context, Failure.NO_MEMORY, nbytes))


def _ask_for_share(b: Builder, context: Ptr, block: Ptr, nbytes: Val) -> None:
    """The next run is laid out anew, and so asks its caller for a larger arena."""
    share = (nbytes + 2 * ALIGNMENT) & -ALIGNMENT
    arena = context[Context.ARENA_BYTES] + share - block[_SHARE]
    with b.when((share > block[_SHARE]) & (arena <= _MOST_ARENA)):
        block[_SHARE], context[Context.ARENA_BYTES], context[Context.IS_LAID_OUT] = share, arena, 0


def shared_bytes(b: Builder, first: Ptr, count: int) -> Val:
    """What all the blocks take of the arena."""

    def add(number: Val, total: list[Val]) -> list[Val]:
        return [total[0] + (first + number * WORDS)[_SHARE]]

    return b.fold(0, count, [b.constant(0, DType.int64)], add)[0]


def take_shares(b: Builder, context: Ptr, first: Ptr, count: int) -> None:
    """Starts each block with its share. Those lie at the end of the arena, behind the frames."""
    arena = (context + Context.ARENA).load_pointer()

    def take(number: Val, end: list[Val]) -> list[Val]:
        block = first + number * WORDS
        start = end[0] - block[_SHARE]
        with b.when(block[_SHARE].ne(0)):
            data = arena + (start + ALIGNMENT)
            _origin(data)[0] = 0
            block.store_pointer(data)
            block[_CAPACITY] = block[_SHARE] - ALIGNMENT
        return [start]

    b.fold(0, count, [context[Context.ARENA_BYTES]], take)


def _origin(data: Ptr) -> Ptr:
    """The word before a block's memory. It has the address to free, or null in the arena."""
    return (data + -_WORD_BYTES).cast(DType.int64)


def free(b: Builder, block: Ptr) -> None:
    """Notes that the block's value is dead."""
    b.call_routine("free_if_large", _free_if_large, block)


def _free_if_large(b: Builder, block: Ptr) -> None:
    with b.when(block[_CAPACITY] > _MOST_KEPT), b.when(_origin(block.load_pointer())[0].ne(0)):
        _empty(b, block)


def move(b: Builder, target: Ptr, source: Ptr) -> None:
    """The two swap their memory, so a loop whose state grows allocates only now and then."""
    held = target.load(_MOVED_WORDS)
    target.store(source.load(_MOVED_WORDS))
    source.store(held)
    free(b, source)


def hand_out(block: Ptr, destination: Ptr) -> None:
    """Moves the address of the block's memory to a word of its new owner."""
    destination[0] = block[_DATA]
    _forget(block)


def empty_all(b: Builder, first: Ptr, count: int) -> None:
    with b.loop(0, count) as number:
        _empty(b, first + number * WORDS)


def _empty(b: Builder, block: Ptr) -> None:
    with b.when(block[_DATA].ne(0)):
        start = _origin(block.load_pointer()).load_pointer()
        b.call(b.unit.external("free", "!llvm.ptr"), start)
        _forget(block)


def _forget(block: Ptr) -> None:
    block[_DATA] = block[_CAPACITY] = 0
