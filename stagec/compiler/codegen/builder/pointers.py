"""Typed pointers: loads and stores of scalars and of contiguous, masked or scattered vectors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from stagec.compiler.codegen.builder.values import Handle, Operand, Val
from stagec.ir.dtypes import DType

if TYPE_CHECKING:
    from stagec.compiler.codegen.builder.builder import Builder, Scope

#: The bytes that one prefetch brings.
CACHE_LINE = 64
_AVX_BYTES = 32
_DYNAMIC_INDEX = "array<i32: -2147483648>"


class PointerTo:
    """The type of a pointer parameter."""

    def __init__(self, dtype: DType = DType.uint8) -> None:
        self.dtype = dtype


class Ptr(Handle):
    """The address of elements of `dtype`. Adding to it counts in elements.

    A bool is a byte in memory. A `mask` is a bool for each lane; lanes where it is false touch no
    memory, and load as zero.
    """

    __slots__ = ("alignment",)

    def __init__(
        self, builder: Builder, ir: Any, scope: Scope, dtype: DType, alignment: int = 1
    ) -> None:
        super().__init__(builder, ir, scope, dtype)
        #: Bytes that the address is known to be a multiple of, besides the size of an element.
        self.alignment = alignment

    def aligned(self, alignment: int) -> Ptr:
        """The same address, with the promise that it is a multiple of `alignment` bytes."""
        return Ptr(self.builder, self.ir, self.scope, self.dtype, alignment)

    def alike(self, ir: Any, scope: Scope) -> Ptr:
        return Ptr(self.builder, ir, scope, self.dtype)

    def cast(self, dtype: DType) -> Ptr:
        """The same address, for elements of another dtype."""
        return Ptr(self.builder, self.ir, self.scope, dtype, self.alignment)

    @property
    def _stored(self) -> DType:
        return DType.uint8 if self.dtype.is_bool else self.dtype

    def __add__(self, offset: Operand) -> Ptr:
        """With a vector of offsets, the result serves only `gather` and `scatter`."""
        b = self.builder
        steps = b.index(offset)
        if steps.known == 0 and steps.lanes == 1:
            return self
        ir, scope = b.place(
            "llvm.getelementptr",
            [self, steps],
            b.pointer_type(steps.lanes),
            {"elem_type": b.type_name(self._stored), "rawConstantIndices": _DYNAMIC_INDEX},
        )
        moved = int(steps.known or 1) * self.dtype.itemsize
        return Ptr(b, ir, scope, self.dtype, math.gcd(self.alignment, moved))

    def to_integer(self) -> Val:
        return self.builder.pure("llvm.ptrtoint", [self], DType.int64, 1)

    def __getitem__(self, offset: Operand) -> Val:
        return (self + offset).load()

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        (self + offset).store(value)

    def load(self, lanes: int = 1, mask: Val | None = None, *, constant: bool = False) -> Val:
        """Consecutive elements. `constant` promises that the running function never writes them."""
        if mask is None:
            return self._read("llvm.load", self, [], lanes, constant)
        if lanes == 1:
            zero = self.builder.constant(0, self.dtype)
            (value,) = self.builder.choose(mask, lambda: [self.load()], lambda: [zero])
            return value
        zeros = self.builder.constant(0, self._stored, lanes)
        masking = [self._safe_for_avx(mask.spread(lanes)), zeros]
        return self._read("llvm.intr.masked.load", self, masking, lanes, constant)

    def _safe_for_avx(self, mask: Val) -> Val:
        """The same mask, in a form that LLVM 22 does not miscompile.

        LLVM splits a load that is wider than a register. Where `variable & constant` leaves one
        part all false, it takes that part for all true, and reads memory that is masked off.
        """
        b = self.builder
        is_split = mask.lanes * self._stored.itemsize > _AVX_BYTES
        if is_split and b.target.triple.startswith("x86") and mask.is_conjunction:
            return mask | b.opaque_false()
        return mask

    def gather(self, offsets: Val, mask: Val | None = None) -> Val:
        """The element at each lane's offset."""
        b, lanes = self.builder, offsets.lanes
        active = b.constant(1, DType.bool, lanes) if mask is None else mask.spread(lanes)
        addresses, zeros = self + offsets, b.constant(0, self._stored, lanes)
        return self._read("llvm.intr.masked.gather", addresses, [active, zeros], lanes, False)

    def _read(self, name: str, address: Ptr, masking: list[Val], lanes: int, constant: bool) -> Val:
        """`masking` is empty, or the mask and what the lanes outside it give."""
        b, stored = self.builder, self._stored
        operands, result = [address, *masking], b.type(stored, lanes)
        alignment = max(stored.itemsize, address.alignment)
        attributes = {"alignment": f"{alignment} : {'i32' if masking else 'i64'}"}
        if constant and not masking:
            attributes |= b.constant_load
        if constant:
            ir, scope = b.place(name, operands, result, attributes, reads=True)
        else:
            ir, scope = b.emit(name, operands, [result], attributes).result, b.scope
        return Val(b, ir, scope, stored, lanes).to(self.dtype)

    def store(self, value: Operand, mask: Val | None = None) -> None:
        """Writes a value's lanes to consecutive elements."""
        b, stored = self.builder, self._to_memory(value)
        if mask is None:
            alignment = max(self.dtype.itemsize, self.alignment)
            b.emit("llvm.store", [stored, self], [], {"alignment": f"{alignment}"})
        elif stored.lanes == 1:
            with b.when(mask):
                self.store(value)
        else:
            self._write_masked("llvm.intr.masked.store", stored, self, mask)

    def fill(self, start: Operand, stop: Operand, vector: Val) -> None:
        """Repeats `vector` from the element `start` until it reaches or passes `stop`."""
        with self.builder.loop(start, stop, vector.lanes) as offset:
            (self + offset).store(vector)

    def clear(self, count: Val) -> None:
        """Sets `count` elements to zero."""
        operands = [self, self.builder.constant(0, DType.uint8), count * self.dtype.itemsize]
        self.builder.emit("llvm.intr.memset", operands, [], {"isVolatile": "false"})

    def scatter(self, offsets: Val, value: Val, mask: Val | None = None) -> None:
        """Writes each lane to the element at its offset."""
        active = self.builder.constant(1, DType.bool) if mask is None else mask
        stored = self._to_memory(value).spread(offsets.lanes)
        self._write_masked("llvm.intr.masked.scatter", stored, self + offsets, active)

    def _write_masked(self, name: str, value: Val, address: Ptr, mask: Val) -> None:
        alignment = {"alignment": f"{self.dtype.itemsize} : i32"}
        self.builder.emit(name, [value, address, mask.spread(value.lanes)], [], alignment)

    def _to_memory(self, value: Operand) -> Val:
        typed, _ = self.builder.unify(value, self.builder.constant(0, self.dtype))
        return typed.to(self._stored)

    def load_pointer(self, dtype: DType = DType.uint8) -> Ptr:
        """The address that is stored here."""
        b = self.builder
        return Ptr(b, b.emit("llvm.load", [self], [b.pointer_type()]).result, b.scope, dtype)

    def store_pointer(self, pointer: Ptr) -> None:
        self.builder.emit("llvm.store", [pointer, self])

    def prefetch(self, locality: int = 3, *, for_writing: bool = False) -> None:
        """Asks for this cache line ahead of its use. Any address is safe."""
        attributes = {
            "rw": f"{for_writing:d} : i32",
            "hint": f"{locality} : i32",
            "cache": "1 : i32",
        }
        self.builder.emit("llvm.intr.prefetch", [self], [], attributes)

    def prefetch_run(self, count: int) -> None:
        """Asks for the cache lines of `count` elements."""
        for offset in range(0, count, CACHE_LINE // self.dtype.itemsize):
            (self + offset).prefetch()
