"""Traces a Python function into a body, and calls or inlines that body at a site."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stagec.errors import user_location
from stagec.frontend.functions.views import view_after
from stagec.frontend.promotion import rounded, unrounded
from stagec.frontend.tensor import Tensor, traced, traced_view
from stagec.frontend.tracing.capture import OpenSite, Scope, tracing
from stagec.frontend.tracing.emit import as_tensor
from stagec.frontend.tracing.writes import Change, undo_outer_writes
from stagec.frontend.views import Step, View
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.limits import check_nesting
from stagec.ir.ops import Call, Constant, DynamicSlice, Slice
from stagec.ir.types import BufferType
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static


class Site:
    """One call of a shared function: where it happens, and its arguments taken apart."""

    def __init__(
        self, scope: Scope, prefix: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self.scope, self.prefix = scope, prefix
        self.tree, leaves = trees.flatten((args, kwargs), is_array, wrappers=2)
        self.tensors = [as_tensor(leaf) for leaf in leaves]
        #: The numbers such as `F.sqrt(dt)`, which pass as float64 and are rounded in the body.
        self.rounded = []
        for position, x in enumerate(self.tensors):
            if not x.shape and x._is_number and (exact := unrounded(x)) is not None:
                self.tensors[position], exact._is_number = exact, True
                self.rounded.append(position)
        self.arguments = [tensor._value_in(scope) for tensor in self.tensors]
        self.containers = list(_mutable_containers((args, tuple(kwargs.values()))))

    @property
    def key(self) -> tuple[object, ...]:
        """The structure, static values and types, and which buffers and containers are the same."""
        types = [value.type for value in self.arguments]
        buffers = [value for value in self.arguments if isinstance(value.type, BufferType)]
        numbers = tuple([tensor._is_number for tensor in self.tensors if not tensor.shape])
        same = _first_positions(buffers), _first_positions(self.containers)
        return self.tree, tuple(types), numbers, tuple(self.rounded), same

    def is_usual_for(self, body: Body) -> bool:
        """Whether the site has no aliases that could change what `body` does."""
        values = [tensor for tensor in self.tensors if not tensor.is_buffer]
        if any(tensor._base.is_buffer for tensor in values):
            return False
        depends_on_aliases = body.changes or any(x.source is not None for x in body.tensors)
        return not depends_on_aliases or len({tensor._base for tensor in values}) == len(values)


def _first_positions(objects: Sequence[object]) -> tuple[int, ...]:
    first: dict[int, int] = {}
    return tuple([first.setdefault(id(entry), i) for i, entry in enumerate(objects)])


def _mutable_containers(value: object) -> Iterator[Any]:
    kind = trees.kind_of(value)
    if kind is not None and not is_array(value):
        if not isinstance(value, tuple):
            yield value
        for entry in trees.contents(value, kind)[1]:
            yield from _mutable_containers(entry)


@dataclass(frozen=True)
class Body:
    """A traced function, with what a site needs to act as if it had called the function.

    `outcome` is the structure of what the function returned, and of the new contents of the
    containers among its arguments that it changed. Each leaf is picked by its entry of `picks`
    from the site's tensors, followed by its containers. Those tensors are its arguments, then
    `outer`, then `tensors`.
    """

    graph: Graph
    outcome: trees.Tree
    picks: Sequence[int]
    tensors: Sequence[Returned]
    #: The tensors other than arguments that it wrote or returned a view of. They tie it to a site.
    outer: Sequence[Tensor]
    #: Which of the site's tensors it wrote, each with the pick of its new value, if it has one.
    changes: Sequence[tuple[int, int | None, Change]]
    #: The parameter that each tensor argument goes to.
    argument_positions: Sequence[int]
    #: The values of enclosing scopes that the function used: owner, value and parameter.
    captured: Sequence[tuple[Scope, Value, int]]
    #: Whether it holds nothing that is particular to the site where it was traced.
    is_general: bool = False

    def operands_at(self, site: Site) -> list[Value] | None:
        """What `site` passes. None if a captured value is gone, stale or aliased anew."""
        if not self.is_general or not site.is_usual_for(self):
            return None
        if not all(site.scope.is_within(owner) for owner, _, _ in self.captured):
            return None
        operands = dict(zip(self.argument_positions, site.arguments, strict=True))
        for owner, value, position in self.captured:
            view = site.scope.capture.captured_views.get(value)
            if view is not None and view.stamp != view.base._stamp_in(site.scope):
                return None
            operand = site.scope.lift(value, owner)
            if operands.setdefault(position, operand) is not operand:
                return None
        buffers = [value for value in operands.values() if isinstance(value.type, BufferType)]
        if len(set(buffers)) != len(buffers):
            return None
        return [operands[position] for position in range(len(operands))]

    def apply(self, site: Site, operands: Sequence[Value]) -> Any:
        """Adds the body to the site's graph, and gives what the function would have returned."""
        scope = site.scope
        if scope.capture.allow_subgraphs:
            check_nesting(scope.depth + 1 + self.graph.depth)  # It may have been traced elsewhere.
            call = Call(self.graph, site.prefix)
            outputs: Sequence[Value] = scope.graph.add(call, operands, user_location()).outputs
        else:
            outputs = scope.graph.inline(self.graph, operands)
        values, tensors = [*outputs, *operands], [*site.tensors, *self.outer]
        for number, pick, change in self.changes:
            own = change if pick is None else change._replace(value=values[pick])
            own.apply(tensors[number], scope)
        for pick, is_number, source, steps in self.tensors:
            way = [
                step._replace(starts=tuple([traced(values[start], scope) for start in starts]))
                for step, starts in steps
            ]
            view = None if source is None else view_after(tensors[source], way)
            tensors.append(traced_view(values[pick], scope, view))
            tensors[-1]._is_number = is_number
        choices = [*tensors, *site.containers]
        result, changes = trees.unflatten(self.outcome, (choices[pick] for pick in self.picks))
        for container, keys, entries in changes:
            trees.fill(container, keys, entries)
        return result


def trace_body(fn: Callable[..., Any], name: str, site: Site) -> tuple[Body, list[Value]]:
    """Traces `fn` on the arguments of `site`. Gives the body, and its operands there."""
    parent, capture = site.scope, site.scope.capture
    sizes = (size for value in site.arguments for size in value.shape)
    dim_names = {size.name for size in sizes if isinstance(size, Dim) and size.name}
    sites = (*parent.sites, OpenSite(fn, site.prefix))
    scope = Scope(name, capture, parent, dim_names, sites, parent.is_conditional)
    given = [stand_in(*pair, scope) for pair in zip(site.tensors, site.arguments, strict=True)]
    parameters = [x._traced_value for x in given]
    with tracing(scope):
        passed = (rounded(x) if i in site.rounded else x for i, x in enumerate(given))
        copies = _Copies(site.containers, *trees.unflatten(site.tree, passed))
        result = dims.by_value(fn)(*copies.args, **copies.kwargs)
        outcome, leaves = trees.flatten(
            (result, copies.changes()),
            lambda value: is_array(value) or copies.holds(value),
            wrappers=3,
        )
        found = [leaf if copies.holds(leaf) else as_tensor(leaf) for leaf in leaves]
        exits = Exits(scope, given, [x for x in found if isinstance(x, Tensor)])

    graph = scope.graph
    first_container = len(given) + len(exits.outer) + len(exits.tensors)
    picks = {id(x): first_container + i for i, x in enumerate(copies.containers)}
    picks.update((id(tensor), number) for tensor, number in exits.numbers.items())
    positions = {parameter: position for position, parameter in enumerate(graph.parameters)}
    body = Body(
        capture.intern(graph) if capture.allow_subgraphs else graph,
        outcome,
        [picks[id(leaf)] for leaf in found],
        exits.tensors,
        list(exits.outer),
        exits.changes,
        [positions[parameter] for parameter in parameters if parameter in positions],
        [(owner, value, positions[inner]) for value, (owner, inner) in scope.captured.items()],
    )
    # What it captured may be an alias of an argument that it writes, here or at another site.
    is_general = not body.outer and not (body.changes and body.captured) and site.is_usual_for(body)
    operands = [scope.operands[parameter] for parameter in graph.parameters]
    return replace(body, is_general=is_general), operands


class _Copies:
    """The lists, dicts and dataclasses that a body gets in place of its caller's."""

    def __init__(self, originals: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> None:
        separate = list(_mutable_containers((args, tuple(kwargs.values()))))
        self.containers = [separate[first] for first in _first_positions(originals)]
        self._joined = {id(a): b for a, b in zip(separate, self.containers, strict=True)}
        self.args = self._join(args)
        self.kwargs = {name: self._join(value) for name, value in kwargs.items()}
        self._before = {id(container): _contents(container) for container in self.containers}

    def _join(self, value: Any) -> Any:
        """`value` with one copy of each container that the caller passed several times."""
        kind = trees.kind_of(value)
        if kind is None or isinstance(value, Tensor):
            return value
        if self._joined.get(id(value), value) is not value:
            return self._joined[id(value)]
        keys, entries = trees.contents(value, kind)
        joined = [self._join(entry) for entry in entries]
        if isinstance(value, tuple):
            return tuple.__new__(type(value), joined)
        trees.fill(value, keys, joined)
        return value

    def holds(self, value: object) -> bool:
        return id(value) in self._before

    def changes(self) -> list[tuple[Any, Sequence[Any], Sequence[Any]]]:
        """Each container that no longer holds what it was given, with its keys and entries."""
        changed = []
        for container in self.containers:
            (old_keys, old), (keys, new) = self._before[id(container)], _contents(container)
            is_same = list(map(id, old)) == list(map(id, new))
            if not is_same or list(map(Static, old_keys)) != list(map(Static, keys)):
                changed.append((container, keys, new))
        return changed


def _contents(container: object) -> tuple[Sequence[Any], Sequence[Any]]:
    kind = trees.kind_of(container)
    assert kind is not None
    return trees.contents(container, kind)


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
