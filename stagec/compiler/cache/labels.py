"""Keeps source lines and the names of bodies out of the cache, and puts them back after it.

What is compiled is a copy of the module whose nodes and graphs carry their own numbers as
locations and names. Any module with the same key can look these numbers up in itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from msgspec import structs

from stagec.errors import Location
from stagec.ir.graph import Graph, Module
from stagec.runtime.executable import Executable

_NODE = "#node"
_GRAPH = re.compile(r"graph#[0-9]+")


class Labels:
    """The location of each node of a module, and the name of each graph."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._graphs = list(module.entry.reachable())
        self._names = {f"graph#{number}": g.name for number, g in enumerate(self._graphs)}
        self._locations = [node.location for graph in self._graphs for node in graph.nodes]

    def numbered_module(self) -> Module:
        """The module with numbers in place of its labels."""
        copies: dict[Graph, Graph] = {}
        for number, graph in enumerate(self._graphs):
            copy = graph.empty_copy()
            copy.name = f"graph#{number}"
            copy.results = copy.inline(graph, copy.parameters, copies)
            copies[graph] = copy
        for number, node in enumerate(node for copy in copies.values() for node in copy.nodes):
            node.location = Location(_NODE, number)
        return replace(self._module, entry=copies[self._module.entry])

    def location(self, numbered: Location | None) -> Location | None:
        """The location of the node with this number. An edited entry may name no such node."""
        if numbered is None or numbered.file != _NODE:
            return numbered
        return self._locations[numbered.line] if numbered.line < len(self._locations) else None

    def text(self, numbered: str) -> str:
        return _GRAPH.sub(lambda match: self._names.get(match[0], match[0]), numbered)

    def restore(self, numbered: Executable) -> Executable:
        """The executable of the numbered module, with this module's lines and names put back."""
        program, linkage = numbered.program, numbered.linkage

        def located(records: Iterable[Any]) -> tuple[Any, ...]:
            return tuple([structs.replace(r, location=self.location(r.location)) for r in records])

        launches = located(structs.replace(x, body=self.text(x.body)) for x in linkage.launches)
        return replace(
            numbered,
            program=structs.replace(program, checks=located(program.checks)),
            linkage=structs.replace(linkage, checks=located(linkage.checks), launches=launches),
            graph_names=tuple(graph.name for graph in self._graphs),
        )
