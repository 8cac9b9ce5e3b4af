"""Runs the turns of a loop, and stacks what each of them gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stagec import functional as F
from stagec.errors import UnsupportedError
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import tracing
from stagec.frontend.tracing.emit import emit, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.types import ShapedType, TensorType
from stagec.onnx.importer.cases import Caution, Undecided, current_case
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.folding import active_scope
from stagec.onnx.importer.forms import (
    Form,
    NoCommonForm,
    Part,
    carried,
    common_forms,
    forms_of,
    restored,
)
from stagec.onnx.importer.node import OnnxNode, declared_outputs, elements_of, state_of, truth_of
from stagec.onnx.importer.packed import Packed

_MOST_UNROLLED = 1000
#: A stack of unknown length starts with room for this many rows, and then doubles.
_FIRST_ROOM = 16


class Turn(NamedTuple):
    """What one turn of a loop gives."""

    #: A bool scalar that says whether another turn may follow.
    again: Tensor
    state: Sequence[Any]
    rows: Sequence[Tensor]


#: `step(number, *state)` traces a turn.
Step = Callable[..., Turn]


def repeated(
    node: OnnxNode, step: Step, trips: Tensor | None, holds: Tensor, state: Sequence[Any]
) -> list[Any]:
    """The last state, followed by each row of all the turns on a new axis.

    The loop ends after `trips` turns, or once `holds` or a turn's `again` is false. If one graph
    cannot serve all turns, as when the first changes a rank, turns are unrolled until one can.
    """
    case, unrolled = current_case(), list[Sequence[Tensor]]()
    for number in range(_MOST_UNROLLED):
        try:
            state, stacks = _Loop(node, step, trips, number, state).run(holds, state)
            break
        except Undecided as error:
            if error.question is None:
                raise
        except NoCommonForm:
            pass
        counter = F.asarray(number, dtype=DType.int64)
        if not truth_of(node, _goes_on(counter, holds, trips), "condition", may_guess=False):
            stacks = []
            break
        # Turns are taken to give the same answers, unless a run has failed with that.
        site = number if case.caution > Caution.USUAL else None
        with case.within(site), state_of(node).keys.apart(counter):
            holds, state, rows = step(counter, *state)
        unrolled.append(rows)
    else:
        raise UnsupportedError(f"over {_MOST_UNROLLED} of its turns differ in ranks or axes")
    if unrolled:
        firsts = map(F.stack, zip(*unrolled, strict=True))
        stacks = list(itertools.starmap(_after, itertools.zip_longest(firsts, stacks)))
    return [*state, *(stacks or _no_rows(node, len(state)))]


def _after(first: Tensor, rest: Tensor | None) -> Tensor:
    if rest is None:
        return first
    return F.concat([first, views.reshaped(rest, (rest.shape[0], *first.shape[1:]))])


def _no_rows(node: OnnxNode, first: int) -> list[Tensor]:
    """The stacks of a loop of no turns whose body is not traced, as the body declares them."""
    count = node.output_count - first
    types = declared_outputs(node, "body", count) if count > 0 else []
    return [F.zeros((0, *x.shape), dtype=x.dtype) for x in types]


def _goes_on(number: Tensor, holds: Tensor, trips: Tensor | None) -> Tensor:
    return holds if trips is None else holds & (number < trips)


class _Carry(NamedTuple):
    """The state of the traced loop."""

    number: Tensor
    holds: Tensor
    state: list[list[Tensor]]
    stacks: list[Tensor]


class _Loop:
    """The turns from the `first` on, as a loop in the graph."""

    def __init__(
        self, node: OnnxNode, step: Step, trips: Tensor | None, first: int, state: Sequence[Any]
    ) -> None:
        self._node, self._step, self._trips, self._first = node, step, trips, first
        self._forms = forms_of(state)
        self._may_stop, self._row_types = True, list[ShapedType]()
        #: Whether the latest trace of a turn has given a condition that is always true.
        self._always_goes_on = False
        # A dry run doubles the traces at each level of nested loops, so plain loops go without.
        if node.output_count > len(state) or any(form.kind is not Tensor for form in self._forms):
            while (forms := self._dry_run()) != self._forms:
                self._forms = forms

    def _dry_run(self) -> list[Form]:
        """Traces a turn into a graph that is dropped. Gives the forms that hold the next state."""
        scope = active_scope().conditional("dry_run")

        def placeholder(part: Part) -> Tensor:
            shape = [scope.new_size() if size is None else size for size in part.outline]
            return traced(scope.graph.add_parameter(TensorType(part.dtype, shape)), scope)

        with tracing(scope):
            state = [form.made_by(placeholder) for form in self._forms]
            turn = self._turn(placeholder(Part(DType.int64, ())), state)
        self._may_stop = not self._always_goes_on
        self._row_types = [x.type for x in turn.rows]
        return common_forms(self._forms, forms_of(turn.state))

    def _turn(self, number: Tensor, state: Sequence[Any]) -> Turn:
        with current_case().within(None), state_of(self._node).keys.apart(number):
            turn = self._step(number, *state)
        self._always_goes_on = bool(self._node.known(turn.again))
        return turn

    def run(self, holds: Tensor, state: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        """The last state, and the stacks."""
        number = F.asarray(self._first, dtype=DType.int64)
        start = _Carry(number, holds, carried(self._forms, state), [])
        sizes = [size for type in self._row_types for size in type.shape]
        count = self._count(holds) if self._row_types else 0
        if active_scope().knows(dims.symbols(*sizes)):
            tensors, stacks = self._stacking(start, self._row_types, count)
        else:
            enter = dims.by_form(lambda: self._from_first_turn(start, count))
            skip = dims.by_form(lambda: self._skip(start))
            tensors, stacks = F.cond(self._test(start), enter, skip)
        if self._trips is None and self._always_goes_on and self._node.known(holds):
            raise InvalidModelError("it has no trip count and a true condition, so it never ends")
        return restored(self._forms, tensors), stacks

    def _test(self, carry: _Carry) -> Tensor:
        return _goes_on(carry.number, carry.holds, self._trips)

    def _advance(self, carry: _Carry) -> _Carry:
        again, state, rows = self._turn(carry.number, restored(self._forms, carry.state))
        self._check_as_planned(state)
        place, store = carry.number - self._first, ops.Scatter(0, "replace")
        stacks = [emit(store, *pair, place) for pair in zip(carry.stacks, rows, strict=True)]
        return _Carry(carry.number + 1, again, carried(self._forms, state), stacks)

    def _check_as_planned(self, state: Sequence[Any]) -> None:
        """A turn may change a rank, or have sizes that decide a branch against the dry run."""
        pairs = zip(self._forms, common_forms(self._forms, forms_of(state)), strict=True)
        if any(old != new for old, new in pairs if new.kind is Packed):
            raise NoCommonForm
        if not (self._may_stop or self._always_goes_on):
            raise NoCommonForm

    def _stacking(
        self, start: _Carry, rows: Sequence[ShapedType], count: Size | None
    ) -> tuple[Any, list[Tensor]]:
        """Runs the turns, and stores their rows in stacks that begin with those of `start`."""
        room = _FIRST_ROOM if count is None else count
        stacks = [F.zeros((room, *x.shape), dtype=x.dtype) for x in rows]
        for position, row in enumerate(start.stacks):
            stacks[position] = emit(ops.Scatter(0, "replace"), stacks[position], row, F.asarray(0))
        advance = self._advance if count is not None else self._fill_and_double
        last = _while_loop(self._test, advance, start._replace(stacks=stacks))
        if count is not None:
            return last.state, last.stacks
        length = read_size(last.number - self._first)
        return last.state, [views.narrowed(x, 0, 0, length) for x in last.stacks]

    def _count(self, holds: Tensor) -> Size | None:
        """The number of turns, if that is known before the first."""
        if self._trips is None or self._may_stop or not self._node.known(holds):
            return None
        (trips,) = elements_of(self._node, self._trips, "trip count")
        if isinstance(trips, Tensor):
            return read_size(F.maximum(trips, self._first) - self._first)
        return dims.maximum(trips - self._first, 0)

    def _fill_and_double(self, carry: _Carry) -> _Carry:
        """Fills the stacks in place. If turns remain, it doubles them, so copies stay linear."""
        room = carry.stacks[0].shape[0]

        def has_room(carry: _Carry) -> Tensor:
            return self._test(carry) & (carry.number - self._first < F.asarray(room))

        full = _while_loop(has_room, self._advance, carry)
        more = read_size(F.where(self._test(full), F.asarray(room), 0))
        widths = ([(0, more), *[(0, 0)] * (x.ndim - 1)] for x in full.stacks)
        return full._replace(stacks=list(map(F.pad, full.stacks, widths)))

    def _from_first_turn(self, start: _Carry, count: Size | None) -> tuple[Any, list[Tensor]]:
        """Rows whose shape depends on data all have that of the first."""
        again, state, rows = self._turn(start.number, restored(self._forms, start.state))
        second = _Carry(start.number + 1, again, carried(self._forms, state), [*rows])
        return self._stacking(second, [x.type for x in rows], count)

    def _skip(self, start: _Carry) -> tuple[Any, list[Tensor]]:
        def empty(row: ShapedType) -> Tensor:
            sizes = (0 if dims.is_late(size) else size for size in row.shape)
            return F.zeros((0, *sizes), dtype=row.dtype)

        return start.state, list(map(empty, self._row_types))


def _while_loop(
    test: Callable[[_Carry], Tensor], advance: Callable[[_Carry], _Carry], start: _Carry
) -> _Carry:
    last: _Carry = F.while_loop(dims.by_form(test), dims.by_form(advance), start)
    return last
