"""Edits of bodies and of the calls, branches and loops that run them, and copies of bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from stagec.graph.access import editing, node_in
from stagec.graph.core.conversion import Emission, returnable, splice
from stagec.graph.core.names import free_name
from stagec.graph.core.program import Program
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.edits.checks import check_unread
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError
from stagec.graph.views import Node, Value
from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.graph import Graph
from stagec.ir.op import Op
from stagec.ir.ops import Call, Nested, Tie, Weight
from stagec.ir.scopes import Renaming, free_numbers, made_in, own_sizes
from stagec.ir.types import ShapedType
from stagec.ir.weights import WeightName, visible_weights

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def call_sites(graph: ModelGraph) -> list[Node]:
    """The nodes that run this body, in any graph of its model. An edit of it changes them all."""
    return [Node(node) for node in graph._program.sites_of(graph._store)]


def inline_call(graph: ModelGraph, node: Node) -> list[Value]:
    """Replaces a call by a copy of its body. Gives the values that its outputs have become."""
    with editing(graph, "inline_call()") as store:
        return [Value(value) for value in inline(node_in(store, node))]


def unshare_body(graph: ModelGraph, node: Node) -> None:
    """Gives a call, a branch or a loop its own copy of each of its `bodies`.

    Its weights stay the same, and so do the bodies that the copies call.
    """
    with editing(graph, "unshare_body()") as store:
        site, program = node_in(store, node), store.program
        if not isinstance(site.op, Nested):
            raise InvalidArgumentError(f"{site.name!r} has no body")
        op = site.op.map_attributes(Graph, lambda key: _own_copy(program.open(key)))
        store.journal.set(site, "op", op)


def inline(site: NodeRecord) -> list[ValueRecord]:
    """Replaces a call by a copy of its body, and gives what its outputs have become."""
    store, current = site.store, partial(_current_graph, site.store.program)
    if not isinstance(site.op, Call):
        raise InvalidArgumentError(f"{site.name!r} is no call, so it cannot be inlined")
    body = _seen_from(current(site.op.body), site.op, current)
    if own_sizes(body):
        body = _with_names_of(site.op, body, store)
    results = splice(store, body, [value for _, value in site.reads()], before=site)
    for port, old in enumerate(site.outputs):
        if old.returns:
            results[port] = returnable(results[port], site)
        store.redirect_all(old, results[port])
    store.remove(site)
    return results


def _with_names_of(call: Call, body: Graph, store: Store) -> Graph:
    """`body` with the caller's names for the late sizes that pass, and new ones for the others."""
    made = made_in(body)
    if len(set(body.size_results).intersection(made)) != len(body.size_results):
        raise FailedPreconditionError(f"{body.name!r} gives sizes that it does not read itself")
    renaming = Renaming().number(made, free_numbers(store.late_sizes()))
    renaming.pass_in(body.size_parameters, call.sizes)
    renaming.pass_in(dims.late_dims(*body.size_results), call.new_sizes)
    return renaming.opened(body)


def _current_graph(program: Program, key: Graph) -> Graph:
    """What a body holds now. The bodies that it runs in turn are named by their keys."""
    store = program.opened(key)
    return key if store is None else Emission(store, is_deep=False).graph


def _own_copy(body: Store) -> Graph:
    program = body.program
    emission = Emission(body, is_deep=False)
    emission.graph.name = free_name(body.name, {store.name for store in program.bodies.values()})
    return program.open(emission.graph, body, emission.name_of).key


def add_site_outputs(body: Store) -> None:
    """Gives every call a port for the output that `body` has just gained."""
    if dims.is_late(*body.outputs[-1].type.shape):
        raise FailedPreconditionError(
            f"the body {body.name!r} cannot gain an output whose size depends on data; inline its "
            "call first"
        )
    for site in _relinked_sites(body):
        value = site.new_output(len(site.outputs), body.outputs[-1].type)
        body.journal.set(site, "outputs", (*site.outputs, value))


def remove_site_outputs(body: Store, port: int) -> None:
    """Takes from every call the port of the output that `body` has just lost."""
    for site in _relinked_sites(body):
        check_unread(site.outputs[port])
        body.journal.set(site, "outputs", site.outputs[:port] + site.outputs[port + 1 :])
        for later in site.outputs[port:]:
            body.journal.set(later, "port", later.port - 1)


def _relinked_sites(body: Store) -> list[NodeRecord]:
    """Gives `body` a new key with its present outputs, and gives the calls, which now use that."""
    program, journal = body.program, body.journal
    sites = program.sites_of(body)
    key = _current_graph(program, body.key)
    for site in sites:
        if not isinstance(site.op, Call):
            raise FailedPreconditionError(
                f"the outputs of {body.name!r} are fixed by the branch or loop {site.name!r}"
            )
        journal.set(site, "op", site.op.replace(body=key))
    journal.delete(program.bodies, body.key)
    journal.put(program.bodies, key, body)
    journal.set(body, "key", key)
    return sites


def _mapped(
    graph: Graph,
    change: Callable[[Op], Op],
    retype: Callable[[ShapedType], ShapedType] = lambda type: type,
) -> Graph:
    """A copy of `graph` with `change` applied to each op, and `retype` to each parameter's type."""
    copy = graph.with_parameters([retype(value.type) for value in graph.parameters])
    values = dict(zip(graph.parameters, copy.parameters, strict=True))
    for node in graph.nodes:
        made = copy.add(change(node.op), [values[value] for value in node.inputs], node.location)
        values.update(zip(node.outputs, made.outputs, strict=True))
    copy.results = tuple([values[value] for value in graph.results])
    return copy


def _seen_from(graph: Graph, site: Call, current: Callable[[Graph], Graph]) -> Graph:
    """A copy of `graph` whose placeholders have the names that they have outside the call `site`.

    A call in `graph` keeps its body, and takes on the prefix and the ties of `site`. A branch or a
    loop has no prefix, so its graphs are renamed too. `current` gives their present contents.
    """

    def change(op: Op) -> Op:
        if isinstance(op, Weight):
            name = WeightName.of(op).seen_from(site)
            return Weight(name.text, op.type, name.is_placeholder)
        if isinstance(op, Call):
            return op.replace(prefix=site.prefix + op.prefix, ties=_joined_ties(op, site))
        return op.with_graphs({g: _seen_from(current(g), site, current) for g in op.graphs})

    return _mapped(graph, change)


def _joined_ties(inner: Call, outer: Call) -> tuple[Tie, ...]:
    """The ties of one call that names placeholders as `inner` and then `outer` do."""
    ties: dict[str, Tie] = {}
    for tie in inner.ties:
        target = WeightName(tie.target, tie.target_is_placeholder).seen_from(outer)
        ties.setdefault(tie.placeholder, Tie(tie.placeholder, *target))
    for tie in outer.ties:
        if tie.placeholder.startswith(inner.prefix) and tie.placeholder != inner.prefix:
            name = tie.placeholder.removeprefix(inner.prefix)
            ties.setdefault(name, tie._replace(placeholder=name))
    return tuple(ties.values())


def with_sizes(type: ShapedType, sizes: Mapping[str, Size]) -> ShapedType:
    """`type` with some named dims replaced."""
    return type.__class__(type.dtype, [dims.substitute(size, sizes) for size in type.shape])


def substituted(entry: Graph, weights: Mapping[str, str], sizes: Mapping[str, Size]) -> Graph:
    """A copy of a program that shares no graph with it. Some weights and dims are replaced."""
    copies: dict[Graph, Graph] = {}

    def renamed(name: str, is_placeholder: bool) -> str:
        return name if is_placeholder else weights.get(name, name)

    def change(op: Op) -> Op:
        if isinstance(op, Weight):
            return op.replace(weight_name=renamed(op.weight_name, op.is_placeholder))
        if isinstance(op, Call):
            ties = [t._replace(target=renamed(t.target, t.target_is_placeholder)) for t in op.ties]
            op = op.replace(ties=tuple(ties))
        if op.symbolic_sizes:
            op = op.map_attributes(Dim, lambda size: dims.substitute(size, sizes))
        return op.with_graphs(copies)

    for graph in entry.reachable():
        copies[graph] = _mapped(graph, change, lambda type: with_sizes(type, sizes))
    names = (name for name, _ in visible_weights(entry)[entry] if name.is_placeholder)
    ties = tuple(Tie(name.text, weights[name.text], True) for name in names if name.text in weights)
    copy = copies[entry]
    return _seen_from(copy, Call(copy, "", ties), lambda graph: graph) if ties else copy
