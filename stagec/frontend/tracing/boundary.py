"""How tensors enter and leave a shared body, so that their aliases are as in a plain call."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagec.frontend.tensor import Tensor, traced, traced_view
from stagec.frontend.tracing.capture import Scope
from stagec.frontend.tracing.writes import undo_outer_writes
from stagec.frontend.views import Step, View
from stagec.ir.dtypes import DType
from stagec.ir.graph import Value
from stagec.ir.ops import Constant, DynamicSlice, Slice


class Returned(NamedTuple):
    """A tensor that a body gives its site. A pick counts the call's outputs, then its operands."""

    pick: int
    is_number: bool
    #: If it is a view: of which of the site's tensors, by these steps and with these starts.
    source: int | None = None
    steps: Sequence[tuple[Step, Sequence[int]]] = ()


def stand_in(argument: Tensor, operand: Value, scope: Scope) -> Tensor:
    """What a body gets for an argument: a view of the same base, which has read a parameter.

    A view of a buffer has none. The body takes the buffer, and so copies no more than it reads.
    """
    base, steps = argument._base, argument._steps
    if argument.is_buffer or (argument._is_number and not argument.shape):
        return traced(scope.add_argument(operand), scope)
    if not base.is_buffer:
        return traced_view(scope.add_argument(operand), scope, View(base, steps))
    assert scope.parent is not None
    unread = traced(operand, scope.parent)
    unread._view = View(base, tuple(new for old in steps for new in _movable(old, scope.parent)))
    unread._is_number = False
    return unread


def _movable(step: Step, scope: Scope) -> list[Step]:
    """`step` with operands for its starts, so that `cache[0]` and `cache[1]` share a body."""
    op, sizes = step.op, step.shape
    if not isinstance(op, Slice):
        return [step]
    cuts = enumerate(zip(op.starts, sizes, op.steps, step.source, strict=True))
    starts = {
        axis: at
        for axis, (at, size, stride, extent) in cuts
        if isinstance(at, int) and isinstance(size, int) and stride == 1 and size not in (0, extent)
    }
    if not starts:
        return [step]
    nodes = [scope.graph.add(Constant.scalar(at, DType.int64)) for at in starts.values()]
    cut = tuple(sizes[axis] if axis in starts else size for axis, size in enumerate(step.source))
    rest = op.replace(starts=tuple(0 if a in starts else at for a, at in enumerate(op.starts)))
    moving = DynamicSlice(tuple(starts), tuple(sizes[axis] for axis in starts))
    operands = tuple(traced(node.output, scope) for node in nodes)
    return [Step(moving, step.source, cut, operands), Step(rest, cut, sizes)]


class Exits:
    """Ends the trace of a body: sets its results, and finds what they are views of.

    The site's tensors are numbered: its arguments, then `outer`, then `tensors`.
    """

    def __init__(self, scope: Scope, given: Sequence[Tensor], returned: Sequence[Tensor]) -> None:
        self._scope, self._given = scope, given
        #: The tensors other than arguments that the body wrote, or returned a view of.
        self.outer: dict[Tensor, int] = {}
        values = {tensor: tensor._value_in(scope) for tensor in returned}
        results = [values[tensor] for tensor in returned if not tensor.is_buffer]
        written = undo_outer_writes(scope)
        targets = [self._outside(base, ())[0] for base in written]
        values = {base: base._value_in(scope) for base in self._inner_bases(values)} | values
        sources = {
            tensor: self._outside(tensor._base, tensor._steps)
            for tensor in values
            if not (tensor.is_buffer or tensor._base._is_weight or self._is_inner(tensor._base))
        }
        #: The number of each tensor that was returned.
        self.numbers = {x: number for number, x in enumerate(values, len(given) + len(self.outer))}
        for tensor in values:
            if tensor._view and tensor._base in values and self._is_inner(tensor._base):
                sources[tensor] = self.numbers[tensor._base], tensor._steps

        steps = [step for _, way in sources.values() for step in way]
        starts = {start: start._value_in(scope) for step in steps for start in step.starts}
        changed = [change.value for change in written.values() if isinstance(change.value, Value)]
        picks = self._set_results(results, [*values.values(), *starts.values(), *changed])
        self.changes = [
            (target, picks[change.value] if isinstance(change.value, Value) else None, change)
            for target, change in zip(targets, written.values(), strict=True)
        ]
        self.tensors = []
        for tensor, value in values.items():
            source, way = sources.get(tensor, (None, ()))
            picked = [(step, [picks[starts[start]] for start in step.starts]) for step in way]
            self.tensors.append(Returned(picks[value], tensor._is_number, source, picked))

    def _set_results(self, results: Sequence[Value], needed: Sequence[Value]) -> dict[Value, int]:
        """Adds to `results` what else the site needs, and gives the pick of each value."""
        graph = self._scope.graph
        present = {*results, *graph.parameters}
        graph.results = (*results, *(x for x in dict.fromkeys(needed) if x not in present))
        return {value: pick for pick, value in enumerate([*graph.results, *graph.parameters])}

    def _is_inner(self, base: Tensor) -> bool:
        if base._traced_value is None:
            return self._scope.maker_of(base) is self._scope
        return not base._is_weight and base._scope is self._scope

    def _inner_bases(self, returned: Iterable[Tensor]) -> list[Tensor]:
        """The body's own bases that the site needs: buffers, and those of several results."""
        counts = Counter(tensor._base for tensor in returned)
        return [
            x for x, count in counts.items() if self._is_inner(x) and (count > 1 or x.is_buffer)
        ]

    def _outside(self, base: Tensor, steps: Sequence[Step]) -> tuple[int, Sequence[Step]]:
        """Which of the site's tensors a view of `base` comes from, and by which further steps."""
        for number, argument in enumerate(self._given):
            first = argument._steps
            is_on_the_way = len(first) <= len(steps) and all(map(operator.is_, first, steps))
            if argument._base is base and is_on_the_way:
                return number, steps[len(first) :]
        return self.outer.setdefault(base, len(self._given) + len(self.outer)), steps
