"""The allocator of values whose sizes are late.

A block is two words of the table of sizes: the address of its memory, or null, and the bytes there.
A block that is small keeps its memory when its value dies, since the system would clear each page
of the next one. No memory is kept beyond the end of a run.
"""

from __future__ import annotations

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.host.routines import fail, has_not_failed
from stagec.ir.dtypes import DType
from stagec.runtime.arrays.memory import ALIGNMENT, CHECKED_BYTES
from stagec.runtime.cpu.interface import Context, Failure

WORDS = 2
_DATA, _CAPACITY = range(WORDS)
#: The most that a block keeps for its next value. Up to this size it also takes room to grow.
_MOST_KEPT = 16 << 20
_WORD_BYTES = 8


def allocate(b: Builder, context: Ptr, block: Ptr, nbytes: Val) -> None:
    """Gives a block room for `nbytes`, which are at most `MAX_SIZE`, unless the run has failed."""
    b.call_routine("allocate", _allocate, context, block, nbytes)


def _allocate(b: Builder, context: Ptr, block: Ptr, nbytes: Val) -> None:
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
                (data + -_WORD_BYTES).store_pointer(start)
                block.store_pointer(data)
                block[_CAPACITY] = capacity

            b.branch(answer[0].ne(0), take, lambda: fail(context, Failure.NO_MEMORY, nbytes))


def free(b: Builder, block: Ptr) -> None:
    """Notes that the block's value is dead."""
    b.call_routine("free_if_large", _free_if_large, block)


def _free_if_large(b: Builder, block: Ptr) -> None:
    with b.when(block[_CAPACITY] > _MOST_KEPT):
        _empty(b, block)


def move(b: Builder, target: Ptr, source: Ptr) -> None:
    """The two swap their memory, so a loop whose state grows allocates only now and then."""
    held = target.load(WORDS)
    target.store(source.load(WORDS))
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
        start = (block.load_pointer() + -_WORD_BYTES).load_pointer()
        b.call(b.unit.external("free", "!llvm.ptr"), start)
        _forget(block)


def _forget(block: Ptr) -> None:
    block[_DATA] = block[_CAPACITY] = 0
