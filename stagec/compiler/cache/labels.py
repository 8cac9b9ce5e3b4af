"""Keeps source lines and the names of bodies out of the cache, and puts them back after it.

What is compiled is a copy of the module whose nodes and graphs carry their own numbers as
locations and names. Any module with the same key can look these numbers up in itself.
"""

from __future__ import annotations

import re
from dataclasses import replace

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
            copy = Graph(f"graph#{number}", [value.type for value in graph.parameters])
            copy.results = copy.inline(graph, copy.parameters, copies)
            copies[graph] = copy
        for number, node in enumerate(node for copy in copies.values() for node in copy.nodes):
            node.location = Location(_NODE, number)
        return replace(self._module, entry=copies[self._module.entry])

    def location(self, numbered: Location | None) -> Location | None:
        """A number that no node has, as an edited entry may hold, gives no location."""
        if numbered is None or numbered.file != _NODE:
            return numbered
        return self._locations[numbered.line] if numbered.line < len(self._locations) else None

    def text(self, numbered: str) -> str:
        return _GRAPH.sub(lambda match: self._names.get(match[0], match[0]), numbered)

    def restore(self, numbered: Executable) -> Executable:
        """An executable of the numbered module, which speaks of this module's lines and names."""
        program, linkage = numbered.program, numbered.linkage
        before_run = [
            structs.replace(c, location=self.location(c.location)) for c in program.checks
        ]
        in_run = [structs.replace(c, location=self.location(c.location)) for c in linkage.checks]
        launches = [
            structs.replace(
                launch, body=self.text(launch.body), location=self.location(launch.location)
            )
            for launch in linkage.launches
        ]
        return replace(
            numbered,
            program=structs.replace(program, checks=tuple(before_run)),
            linkage=structs.replace(linkage, checks=tuple(in_run), launches=tuple(launches)),
            graph_names=tuple(graph.name for graph in self._graphs),
        )
