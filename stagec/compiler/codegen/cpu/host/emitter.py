"""What the code of any step works with: the addresses of places, and the values of sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from stagec.compiler.codegen.builder.builder import Builder, Unit
from stagec.compiler.codegen.builder.pointers import PointerTo, Ptr
from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.cpu.generators import EmittedKernel, load_dims
from stagec.compiler.codegen.cpu.host import blocks, routines
from stagec.compiler.codegen.cpu.host.entry import Entry
from stagec.compiler.codegen.cpu.host.formulas import Formulas
from stagec.compiler.schedule.functions import Function
from stagec.compiler.schedule.plan import Schedule
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.interface import Context, TensorWord, word_of
from stagec.runtime.program import Place

T = TypeVar("T")

#: The launches, calls, copies or stores of addresses that one routine makes itself.
_MOST_STEPS = 32
WORDS = PointerTo(DType.int64)


@dataclass
class Shared:
    """What the functions of a module have in common."""

    schedule: Schedule
    unit: Unit
    entry: Entry
    #: Gives a kernel by its number, and emits it if it is new.
    kernel: Callable[[int], EmittedKernel]
    polls: bool
    #: The numbers of the functions that have a loop or run in one. Only their code is hot.
    looping: set[int]
    #: The symbol of each function so far, by its number.
    names: dict[int, str] = field(default_factory=dict)
    part_numbers: Iterator[int] = field(default_factory=itertools.count)


class Emitter:
    """Emits a function, or a part of one. `arguments` is room for what its steps pass on."""

    def __init__(self, shared: Shared, function: Function, b: Builder, *pointers: Ptr) -> None:
        self.shared, self.function, self.b, self.pointers = shared, function, b, pointers
        self.schedule, self.table = shared.schedule, shared.entry.table
        self.context, self.frame, self.weights, self.data, self.arguments = pointers
        self.sizes = (self.context + Context.SIZES).load_pointer(DType.int64)
        self.value = self.load_dims()
        self._slots: dict[int, Ptr] = {}

    def load_dims(self) -> Callable[[Size], Val]:
        """What gives the value of a size, by the dims as they are at this point."""
        names, threads = self.schedule.program.all_dims, self.context + Context.THREADS
        return load_dims(self.b, self.sizes, names, threads).value

    def each(self, items: Sequence[T], emit: Callable[[Emitter, T], None]) -> None:
        """Emits code for the items in order: here, or if they are many in parts that this calls."""
        if len(items) <= _MOST_STEPS:
            for item in items:
                emit(self, item)
            return

        def part(some: Sequence[T], b: Builder, *pointers: Ptr) -> None:
            Emitter(self.shared, self.function, b, *pointers).each(some, emit)

        length = _MOST_STEPS
        while length * _MOST_STEPS < len(items):
            length *= _MOST_STEPS
        for start in range(0, len(items), length):
            name, some = f"part{next(self.shared.part_numbers)}", items[start : start + length]
            routines.call_unoptimized(self.b, name, partial(part, some), *self.pointers)

    def address(self, place: Place) -> Ptr:
        if place.kind == "slot":
            base = self._slot(place.number)
        elif place.kind == "weight":
            base = (self.weights + place.number).load_pointer()
        elif place.kind == "block":
            base = self.block(place.number).load_pointer()
        else:
            skipped = len(self.function.graph.parameters) if place.kind == "result" else 0
            base = self._argument(skipped + place.number)
        return base if place.offset == 0 else base + self.value(place.offset)

    def _argument(self, position: int) -> Ptr:
        """The entry's function and a recipe get their arguments as their callers pass them."""
        if self.function is self.schedule.entry:
            return (self.data + word_of(position, TensorWord.DATA)).load_pointer()
        address = (self.data + position).load_pointer()
        return address.load_pointer() if self.function.number in self.schedule.recipes else address

    def _slot(self, number: int) -> Ptr:
        """The address of a slot. Steps share it, which halves the code of a call site."""
        if number not in self._slots or not self._slots[number].scope.is_open:
            offset = self.shared.entry.offsets[self.function.number][number]
            if isinstance(offset, int):
                return self.frame + offset
            word = self.sizes + self.table.word_of(offset)
            self._slots[number] = self.frame + word.load(constant=True)
        return self._slots[number]

    def block(self, number: int) -> Ptr:
        return self.sizes + (self.shared.entry.first_block + number * blocks.WORDS)

    def pass_on(self, places: Sequence[Place]) -> None:
        """Lists the addresses for the next launch or call."""
        self.each(list(enumerate(places, start=1)), Emitter._store_address)

    def _store_address(self, entry: tuple[int, Place]) -> None:
        word, place = entry
        (self.arguments + word).store_pointer(self.address(place))

    def checked(self, nbytes: Size, most: int) -> Val:
        """The value of `nbytes`. The run fails if that is more than `most`."""
        formulas = Formulas(self.table)
        value = formulas.compute(nbytes)
        formulas.limit(value, most)
        formulas.evaluate(self.b, self.context)
        return self.sizes[self.table.word_of(value)]
