"""Traces a Python function into a body, and calls or inlines that body at a site.

The site must not be able to tell this from a plain call. So a body also records which of its
results are views of what, and which tensors and containers it has written.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from stagec.errors import user_location
from stagec.frontend.functions.views import view_after
from stagec.frontend.promotion import rounded, unrounded
from stagec.frontend.tensor import Tensor, traced, traced_view
from stagec.frontend.tracing.capture import OpenSite, Scope, tracing
from stagec.frontend.tracing.containers import MUTABLE_KINDS, ContainerCopies, first_positions
from stagec.frontend.tracing.emit import as_tensor
from stagec.frontend.tracing.late_values import late_sizes_in, map_step, map_tree
from stagec.frontend.tracing.writes import Change, undo_outer_writes
from stagec.frontend.views import Step, View
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.limits import check_nesting
from stagec.ir.ops import Call, Constant, DynamicSlice, Slice
from stagec.ir.scopes import Renaming, closed, made_in
from stagec.ir.types import BufferType
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees


class Site:
    """One call of a shared function: where it happens, and its arguments taken apart."""

    def __init__(
        self, scope: Scope, prefix: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self.scope, self.prefix = scope, prefix
        self.containers: list[Any] = []
        self.tree, leaves = trees.flatten((args, kwargs), self._take, wrappers=2)
        self.tensors = [as_tensor(leaf) for leaf in leaves]
        #: The numbers such as `F.sqrt(dt)`, which pass as float64 and are rounded in the body.
        self.rounded = []
        for position, x in enumerate(self.tensors):
            if not x.shape and x._is_number and (exact := unrounded(x)) is not None:
                exact._is_number = True
                self.tensors[position] = exact
                self.rounded.append(position)
        self.arguments = [tensor._value_in(scope) for tensor in self.tensors]
        #: The late sizes that the arguments name.
        self.sizes: list[Dim] = []
        if scope.capture.has_late_sizes:
            self.sizes = late_sizes_in([value.type for value in self.arguments], self.tree)

    def _take(self, part: object) -> bool:
        """Notes a part of the arguments, and says whether it is a leaf."""
        if is_array(part):
            return True
        if trees.kind_of(part) in MUTABLE_KINDS:
            self.containers.append(part)
        return False

    @property
    def key(self) -> tuple[object, ...]:
        """The structure, static values and types, and which buffers and containers are the same.

        Late sizes count only by their order, so that sites may differ in them.
        """
        tree, types = self.tree, [value.type for value in self.arguments]
        if self.sizes:
            renaming = Renaming().number(self.sizes, itertools.count())
            tree, types = map_tree(tree, renaming.size), list(map(renaming.type, types))
        buffers = [value for value in self.arguments if isinstance(value.type, BufferType)]
        numbers = tuple([tensor._is_number for tensor in self.tensors if not tensor.shape])
        aliases = first_positions(buffers), first_positions(self.containers)
        return tree, tuple(types), numbers, tuple(self.rounded), aliases

    def has_aliases_for(self, body: Body) -> bool:
        """Whether its arguments share elements in a way that could change what `body` does."""
        bases = [tensor._base for tensor in self.tensors if not tensor.is_buffer]
        if any(base.is_buffer for base in bases):
            return True
        gives_views = any(result.source is not None for result in body.results)
        return bool(body.changes or gives_views) and len(set(bases)) < len(bases)


class Result(NamedTuple):
    """A tensor that a body gives its site."""

    #: Its index among the site's values.
    value: int
    is_number: bool
    #: If it is a view: the index of the site's tensor that it is taken from, and the steps from
    #: there, each with the indices of its starts among the site's values.
    source: int | None
    steps: Sequence[tuple[Step, Sequence[int]]]


class _Sizes(NamedTuple):
    """The late sizes of a body, under the names that they had while it was traced."""

    #: Those of the site. At a later site, its own stand in their place.
    of_site: Sequence[Dim] = ()
    #: The graph's size parameters, and its size results.
    taken: Sequence[Dim] = ()
    given: Sequence[Dim] = ()

    def renaming_at(self, site: Site) -> Renaming:
        return Renaming().pass_in(self.of_site, site.sizes)


class Body(NamedTuple):
    """A traced function, with what a site needs to act as if it had called the function.

    It refers to the things at a site by their indices in two lists. The site's *values* are the
    outputs of the call, and then its operands. The site's *tensors* are its arguments, then
    `outer`, and then `results`.
    """

    graph: Graph
    #: The structure of what the function returned, and of its changes to containers.
    outcome: trees.Tree
    #: The index of each leaf of `outcome` among the site's tensors, followed by its containers.
    leaves: Sequence[int]
    results: Sequence[Result]
    #: The tensors other than arguments that it wrote or returned a view of.
    outer: Sequence[Tensor]
    #: The index of each tensor that it wrote, and that of the new value, if it has one.
    changes: Sequence[tuple[int, int | None, Change]]
    #: The position of the parameter that each tensor argument goes to.
    argument_positions: Sequence[int]
    #: The values of enclosing scopes that the function used: owner, value and parameter.
    captured: Sequence[tuple[Scope, Value, int]]
    sizes: _Sizes
    #: Whether other sites may use it. They may not if it has `outer` tensors, for example.
    is_reusable: bool = False

    def operands_at(self, site: Site) -> list[Value] | None:
        """What `site` passes. None if a captured value is gone, stale or has other aliases."""
        if not self.is_reusable or site.has_aliases_for(self):
            return None
        if not all(site.scope.is_within(owner) for owner, _, _ in self.captured):
            return None
        taken = self.sizes.renaming_at(site).sizes(self.sizes.taken)
        if not site.scope.knows(dims.symbols(*taken)):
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
        scope, renaming = site.scope, self.sizes.renaming_at(site)
        outputs = self._add(site, operands, renaming)
        outcome = map_tree(self.outcome, renaming.size) if renaming else self.outcome
        values, tensors = [*outputs, *operands], [*site.tensors, *self.outer]
        for target, new_value, change in self.changes:
            if new_value is not None:
                change = change._replace(value=values[new_value])
            change.apply(tensors[target], scope)
        for value, is_number, source, steps in self.results:
            way = [
                step._replace(starts=tuple([traced(values[start], scope) for start in starts]))
                for step, starts in steps
            ]
            way = [map_step(step, renaming.size) for step in way] if renaming else way
            view = None if source is None else view_after(tensors[source], way)
            tensors.append(traced_view(values[value], scope, view))
            tensors[-1]._is_number = is_number
        objects = [*tensors, *site.containers]
        returned, changes = trees.unflatten(outcome, (objects[i] for i in self.leaves))
        for contents in changes:
            trees.fill(*contents)
        return returned

    def _add(self, site: Site, operands: Sequence[Value], renaming: Renaming) -> Sequence[Value]:
        """Calls or inlines the graph. `renaming` gets a new name for each size that comes out."""
        scope, graph, taken = site.scope, self.graph, renaming.sizes(self.sizes.taken)
        if scope.capture.allow_subgraphs:
            check_nesting(scope.depth + 1 + graph.depth)  # It may have been traced elsewhere.
            given = tuple([scope.new_size(*dims.bounds(size)) for size in self.sizes.given])
            renaming.pass_in(self.sizes.given, given)
            call = Call(graph, site.prefix, (), taken, given)
            return scope.graph.add(call, operands, user_location()).outputs
        if not scope.capture.has_late_sizes:
            return scope.graph.inline(graph, operands)
        made = made_in(graph)
        inner = Renaming().pass_in(graph.size_parameters, taken)
        inner.pass_in(made, [scope.new_size(*dims.bounds(size)) for size in made])
        renaming.pass_in(self.sizes.given, inner.sizes(graph.size_results))
        return inner.inline(scope.graph, graph, operands)


def trace_body(fn: Callable[..., Any], name: str, site: Site) -> tuple[Body, list[Value]]:
    """Traces `fn` on the arguments of `site`. Gives the body, and its operands there."""
    parent, capture = site.scope, site.scope.capture
    sizes = (size for value in site.arguments for size in value.shape)
    dim_names = {size.name for size in sizes if isinstance(size, Dim) and size.name}
    sites = (*parent.sites, OpenSite(fn, site.prefix))
    scope = Scope(name, capture, parent, dim_names, sites, parent.is_conditional)
    given = [_argument(*pair, scope) for pair in zip(site.tensors, site.arguments, strict=True)]
    parameters = [x._traced_value for x in given]
    copies = ContainerCopies(site.containers)
    with tracing(scope):
        passed = (rounded(x) if i in site.rounded else x for i, x in enumerate(given))
        args, kwargs = copies.unflatten(site.tree, passed)
        returned = dims.by_value(fn)(*args, **kwargs)
        outcome, leaves = trees.flatten(
            (returned, copies.changes()), lambda x: is_array(x) or x in copies, wrappers=3
        )
        leaves = [leaf if leaf in copies else as_tensor(leaf) for leaf in leaves]
        outputs = _Outputs(scope, given, [leaf for leaf in leaves if isinstance(leaf, Tensor)])

    graph = scope.graph
    indices = {id(tensor): index for tensor, index in outputs.indices.items()}
    tensor_count = len(given) + len(outputs.outer) + len(outputs.results)
    indices.update((id(copy), index) for index, copy in enumerate(copies.containers, tensor_count))
    positions = {parameter: position for position, parameter in enumerate(graph.parameters)}
    finished, late_sizes = graph, _Sizes()
    if capture.has_late_sizes:
        finished, late_sizes = _closed(graph, site, outcome, outputs.results)
    body = Body(
        capture.intern(finished) if capture.allow_subgraphs else finished,
        outcome,
        [indices[id(leaf)] for leaf in leaves],
        outputs.results,
        list(outputs.outer),
        outputs.changes,
        [positions[parameter] for parameter in parameters if parameter in positions],
        [(owner, value, positions[inner]) for value, (owner, inner) in scope.captured.items()],
        late_sizes,
    )
    # What it captured may be an alias of an argument that it writes, here or at another site.
    is_particular = body.outer or (body.changes and body.captured) or site.has_aliases_for(body)
    operands = [scope.operands[parameter] for parameter in graph.parameters]
    return body._replace(is_reusable=not is_particular), operands


def _closed(
    graph: Graph, site: Site, outcome: trees.Tree, results: Sequence[Result]
) -> tuple[Graph, _Sizes]:
    """The graph with its late sizes passed in and out: it gives all that the site can see."""
    steps = [step for result in results for step, _ in result.steps]
    visible, made = late_sizes_in([x.type for x in graph.results], outcome, steps), made_in(graph)
    graph.size_results = given = tuple([size for size in visible if size in made])
    (finished,), taken = closed([graph])
    return finished, _Sizes(site.sizes, taken, given)


def _argument(argument: Tensor, operand: Value, scope: Scope) -> Tensor:
    """What a body gets for an argument: a view of the same base, whose value is a parameter.

    A view of a buffer has no parameter. The body takes the buffer, and copies only what it reads.
    """
    base, steps = argument._base, argument._steps
    if argument.is_buffer or (argument._is_number and not argument.shape):
        return traced(scope.add_argument(operand), scope)
    if not base.is_buffer:
        return traced_view(scope.add_argument(operand), scope, View(base, steps))
    assert scope.parent is not None
    unread = traced(operand, scope.parent)
    dynamic_steps = [new for old in steps for new in _with_dynamic_starts(old, scope.parent)]
    unread._view, unread._is_number = View(base, tuple(dynamic_steps)), False
    return unread


def _with_dynamic_starts(step: Step, scope: Scope) -> list[Step]:
    """`step` with operands for its starts, so that `cache[0]` and `cache[1]` share a body."""
    op = step.op
    if not isinstance(op, Slice):
        return [step]
    axes, starts = [], []
    window, remaining_starts = list(step.source), list(op.starts)
    for axis, (start, size) in enumerate(zip(op.starts, step.shape, strict=True)):
        is_part = isinstance(size, int) and size not in (0, window[axis])
        if is_part and op.steps[axis] == 1 and isinstance(start, int):
            node = scope.graph.add(Constant.scalar(start, DType.int64))
            axes.append(axis)
            starts.append(traced(node.output, scope))
            window[axis], remaining_starts[axis] = size, 0
    if not axes:
        return [step]
    dynamic = DynamicSlice(tuple(axes), tuple(window[axis] for axis in axes))
    return [
        Step(dynamic, step.source, tuple(window), tuple(starts)),
        Step(op.replace(starts=tuple(remaining_starts)), tuple(window), step.shape),
    ]


class _Outputs:
    """Ends the trace of a body: sets the results of its graph, and finds what they are views of.

    `outer`, `results` and `changes` are as in `Body`.
    """

    def __init__(self, scope: Scope, given: Sequence[Tensor], returned: Sequence[Tensor]) -> None:
        self._scope, self._given = scope, given
        self.outer: dict[Tensor, int] = {}
        values = {tensor: tensor._value_in(scope) for tensor in returned}
        graph_results = [values[tensor] for tensor in returned if not tensor.is_buffer]
        written = undo_outer_writes(scope)
        targets = [self._source_outside(base, ())[0] for base in written]

        # A base comes before its views, so that a site has made it by the time they need it.
        values = {base: base._value_in(scope) for base in self._inner_bases(values)} | values
        sources = {
            tensor: self._source_outside(tensor._base, tensor._steps)
            for tensor in values
            if not (tensor.is_buffer or tensor._base._is_weight or self._is_inner(tensor._base))
        }
        #: The index of each of the `results` among the site's tensors.
        self.indices = {x: index for index, x in enumerate(values, len(given) + len(self.outer))}
        for tensor in values:
            if tensor._view and tensor._base in values and self._is_inner(tensor._base):
                sources[tensor] = self.indices[tensor._base], tensor._steps

        steps = [step for _, way in sources.values() for step in way]
        starts = {start: start._value_in(scope) for step in steps for start in step.starts}
        changed = [change.value for change in written.values() if isinstance(change.value, Value)]
        index_of = self._set_results(graph_results, [*values.values(), *starts.values(), *changed])
        self.changes = [
            (target, index_of[change.value] if isinstance(change.value, Value) else None, change)
            for target, change in zip(targets, written.values(), strict=True)
        ]
        self.results = []
        for tensor, value in values.items():
            source, way = sources.get(tensor, (None, ()))
            indexed = [(step, [index_of[starts[start]] for start in step.starts]) for step in way]
            self.results.append(Result(index_of[value], tensor._is_number, source, indexed))

    def _set_results(self, results: Sequence[Value], needed: Sequence[Value]) -> dict[Value, int]:
        """Adds to `results` what else the site needs, and gives the index of each value."""
        graph = self._scope.graph
        present = {*results, *graph.parameters}
        graph.results = (*results, *(x for x in dict.fromkeys(needed) if x not in present))
        return {value: index for index, value in enumerate([*graph.results, *graph.parameters])}

    def _is_inner(self, base: Tensor) -> bool:
        """Whether the body itself has made `base`."""
        if base._traced_value is None:
            return self._scope.maker_of(base) is self._scope
        return not base._is_weight and base._scope is self._scope

    def _inner_bases(self, returned: Iterable[Tensor]) -> list[Tensor]:
        """The body's own bases that the site needs: buffers, and those of several results."""
        counts = Counter(tensor._base for tensor in returned)
        return [x for x in counts if self._is_inner(x) and (counts[x] > 1 or x.is_buffer)]

    def _source_outside(self, base: Tensor, steps: Sequence[Step]) -> tuple[int, Sequence[Step]]:
        """Which of the site's tensors a view of `base` comes from, and by which further steps."""
        for index, argument in enumerate(self._given):
            first = argument._steps
            is_on_the_way = len(first) <= len(steps) and all(map(operator.is_, first, steps))
            if argument._base is base and is_on_the_way:
                return index, steps[len(first) :]
        return self.outer.setdefault(base, len(self._given) + len(self.outer)), steps
