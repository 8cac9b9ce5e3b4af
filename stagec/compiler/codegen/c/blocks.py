"""The memory that a session keeps from run to run. It comes from the system, in whole pages."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.c.builder import CBuilder
from stagec.runtime.arrays.memory import PAGE

MAP_FAILED, MADV_HUGEPAGE = -1, 14
_PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS = 0x3, 0x22
#: No system gives so much, and a few thousand such sizes still add up without overflow.
_BEYOND_REACH = 1 << 50
#: As for the runtime's own blocks, this keeps a loop's stores apart from its loads within a page.
_OFFSET = PAGE // 2


@dataclass(frozen=True)
class Block:
    """Two words: the start of a mapping and its length, or zeros."""

    words: Ptr
    WORDS: ClassVar[int] = 2

    @staticmethod
    def within_reach(nbytes: Val) -> Val:
        """`nbytes`, or if no block can have that size, a smaller one that is refused too."""
        return nbytes.minimum(_BEYOND_REACH)

    def reserve(self, b: CBuilder, nbytes: Val, purpose: str) -> Val:
        """The address of room for `nbytes`. If the system has none, it ends the attempt."""
        start = b.invoke("reserve", _reserve, self.words, nbytes)
        b.require(
            start.ne(0), f"there is no memory for {purpose}: it takes at least %ld bytes", nbytes
        )
        return start

    def release(self, b: CBuilder) -> None:
        with b.when(self.words[1].ne(0)):
            b.call_c("munmap", self.words.load_pointer(), self.words[1])
        self.words[0] = self.words[1] = 0

    def holds(self, address: Val) -> Val:
        offset = address - self.words[0]
        return (offset >= 0) & (offset < self.words[1])

    def swap(self, other: Block) -> None:
        for word in range(self.WORDS):
            self.words[word], other.words[word] = other.words[word], self.words[word]


def _reserve(b: CBuilder, words: Ptr, nbytes: Val) -> Val:
    """A block grows by a quarter more than it must, so that growing sizes seldom move it."""
    with b.when(words[1] < nbytes + _OFFSET), b.attempt():
        Block(words).release(b)
        length = nbytes + nbytes // 4 + PAGE
        start = b.pointer_from_c(
            "mmap", b.null, length, _PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, b.index(-1), 0
        )
        b.go_on_if(start.to_integer().ne(MAP_FAILED))
        b.call_c("madvise", start, length, MADV_HUGEPAGE)
        words[0], words[1] = start.to_integer(), length
    b.go_on_if(words[1].ne(0))
    return words[0] + _OFFSET
