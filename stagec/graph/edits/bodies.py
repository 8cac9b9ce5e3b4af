"""Edits that concern a body and the sites that run it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from stagec.graph.access import editing, node_in
from stagec.graph.core.conversion import Emission, returnable, splice
from stagec.graph.core.names import free_name
from stagec.graph.core.program import Program
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.edits.checks import check_unread
from stagec.graph.edits.copying import seen_from
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError
from stagec.graph.views import Node, Value
from stagec.ir.graph import Graph
from stagec.ir.ops import Call, Nested

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


def call_sites(graph: ModelGraph) -> list[Node]:
    """The nodes that run this body, in any graph of its model. An edit changes them all."""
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
    store, present = site.store, partial(_present, site.store.program)
    if not isinstance(site.op, Call):
        raise InvalidArgumentError(f"{site.name!r} is no call, so it cannot be inlined")
    body = seen_from(present(site.op.body), site.op, present)
    results = splice(store, body, [value for _, value in site.reads()], before=site)
    for port, old in enumerate(site.outputs):
        if old.returns:
            results[port] = returnable(results[port], site)
        store.redirect_all(old, results[port])
    store.remove(site)
    return results


def _present(program: Program, key: Graph) -> Graph:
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
    for site in _relinked_sites(body):
        value = site.store.new_output(site, len(site.outputs), body.outputs[-1].type)
        body.journal.set(site, "outputs", (*site.outputs, value))


def remove_site_outputs(body: Store, port: int) -> None:
    """Takes from every call the port of the output that `body` has just lost."""
    for site in _relinked_sites(body):
        check_unread(site.outputs[port])
        body.journal.set(site, "outputs", site.outputs[:port] + site.outputs[port + 1 :])
        for later in site.outputs[port:]:
            body.journal.set(later, "port", later.port - 1)


def _relinked_sites(body: Store) -> list[NodeRecord]:
    """The calls of `body`, once they name it by a key that has its present outputs."""
    program, journal = body.program, body.journal
    sites = program.sites_of(body)
    key = _present(program, body.key)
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
