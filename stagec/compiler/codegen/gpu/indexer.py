"""How a thread's vector reaches memory: whole where that is safe, and else lane by lane.

A GPU traps on a vector access whose address is no multiple of its size. Alignment is therefore
proved from the index expression, or tested at run time where that has symbolic sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.indexer import Indexer, Mask, any_lane
from stagec.compiler.codegen.common.sizes import multiple_of
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.program import OPERAND_ALIGNMENT

#: The widest access of a thread. Every operand's address is a multiple of it.
VECTOR_BYTES = OPERAND_ALIGNMENT


class GpuIndexer(Indexer):
    """The lanes are those of one thread. A mask of one lane stands for the whole vector."""

    loads_indices_apart = False

    def offset(self, base: Ptr, offset: Size) -> Ptr:
        """`base + offset`, with the alignment that follows from the expression."""
        moved = offset * base.dtype.itemsize
        pointer = super().offset(base, self._split(offset))
        return pointer.aligned(multiple_of(moved, min(base.alignment, VECTOR_BYTES)))

    def load(self, base: Ptr, offset: Size, mask: Mask | None, *, constant: bool = True) -> Val:
        pointer, spread, stride = self._locate(base, offset)
        b, width = self.builder, self.width(spread)
        if width == 1:
            return self._load_if(any_lane(mask), pointer, constant)

        def by_lanes(active: Val | None) -> list[Val]:
            places = enumerate(self._places(pointer, spread, stride))
            lanes = [self._load_if(_lane(active, i), place, constant) for i, place in places]
            return [b.join(lanes)]

        def whole(aligned: Ptr) -> list[Val]:
            return [aligned.load(width, constant=constant)]

        def nothing() -> list[Val]:
            return [b.constant(0, base.dtype, width)]

        return self._access(pointer, width, stride, mask, whole, by_lanes, nothing)[0]

    def store(self, base: Ptr, offset: Size, value: Val, mask: Mask | None) -> None:
        pointer, spread, stride = self._locate(base, offset)
        width = self.width(spread)
        if width == 1:
            pointer.store(value.lane(0), any_lane(mask))
            return

        def by_lanes(active: Val | None) -> list[Val]:
            for i, place in enumerate(self._places(pointer, spread, stride)):
                place.store(value.lane(i), _lane(active, i))
            return []

        def whole(aligned: Ptr) -> list[Val]:
            aligned.store(value.spread(width))
            return []

        self._access(pointer, width, stride, mask, whole, by_lanes, list)

    def _access(
        self,
        pointer: Ptr,
        width: int,
        stride: Size | None,
        mask: Mask | None,
        whole: Callable[[Ptr], list[Val]],
        by_lanes: Callable[[Val | None], list[Val]],
        nothing: Callable[[], list[Val]],
    ) -> list[Val]:
        """Emits `whole`, `by_lanes` or `nothing`, as the mask, the stride and alignment allow."""
        b, active = self.builder, mask and mask.lanes
        if active is not None and active.lanes == 1:
            return b.choose(
                active,
                lambda: self._access(pointer, width, stride, None, whole, by_lanes, nothing),
                nothing,
            )
        if stride != 1:
            return by_lanes(active)
        size = math.gcd(width * pointer.dtype.itemsize, VECTOR_BYTES)
        is_safe = None if active is None else ~(~active).any()
        if pointer.alignment < size:
            address = b.pure("llvm.ptrtoint", [pointer], DType.uint32, 1)
            is_aligned = (address & (size - 1)).eq(0)
            is_safe = is_aligned if is_safe is None else is_safe & is_aligned
        if is_safe is None:
            return whole(pointer)
        return b.choose(is_safe, lambda: whole(pointer.aligned(size)), lambda: by_lanes(active))

    def _load_if(self, needed: Val | None, pointer: Ptr, constant: bool) -> Val:
        def load() -> list[Val]:
            return [pointer.load(constant=constant)]

        if needed is None:
            return load()[0]
        b = self.builder
        return b.choose(needed, load, lambda: [b.constant(0, pointer.dtype)])[0]

    def _places(self, pointer: Ptr, spread: Size, stride: Size | None) -> list[Ptr]:
        """The address of each lane."""
        lanes = range(self.width(spread))
        if stride is None:
            return [pointer + self._emit(spread).lane(i) for i in lanes]
        return [pointer + self._emit(stride * i) for i in lanes]

    def _dtype_to_divide(self, atom: dims.Atom) -> DType:
        """A GPU has no 64-bit multiplier, so a narrow division is several times faster."""
        fits = all(dims.bounds(operand)[1] < 2**32 for operand in atom.operands)
        return DType.uint32 if fits else DType.uint64


def _lane(active: Val | None, position: int) -> Val | None:
    return None if active is None else active.lane(position)
