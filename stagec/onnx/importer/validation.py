"""Looks over a whole model before any of it is traced, so that refusals are quick and complete."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from stagec.errors import UnsupportedError
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.files import node_name, text_of
from stagec.onnx.importer.registry import find_converter
from stagec.onnx.importer.schemas import Opsets, domain_of, has_body, opsets_of, schema_of

#: Graphs and functions may lie this deep in each other.
MOST_NESTING = 32
#: A model may have this many nodes, if each function's are counted at each of its calls.
MOST_NODES = 2_000_000
_NODES_SHOWN = 10

FunctionKey: TypeAlias = tuple[str, str, str]


def functions_of(model: Any) -> dict[FunctionKey, Any]:
    return {(domain_of(f.domain), text_of(f.name), f.overload): f for f in model.functions}


def function_key(node: Any) -> FunctionKey:
    return domain_of(node.domain), text_of(node.op_type), node.overload


def _subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _reads(node: Any) -> set[str]:
    """The names that a node needs, also those that its graphs take from outside."""
    names = set(node.input)
    for graph in _subgraphs(node):
        own = {entry.name for entry in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        inner_reads = {entry.name for entry in graph.output}.union(*map(_reads, graph.node))
        names |= inner_reads - own
    return names


def in_order(nodes: Sequence[Any]) -> list[tuple[int, Any]]:
    """The nodes with their positions, each after those that it reads. Sorted nodes stay so."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise InvalidModelError(f"two nodes give the value {text_of(name)!r}")
            producers[name] = position
    waiting = [{producers[name] for name in _reads(node) if name in producers} for node in nodes]
    readers = defaultdict(list)
    for position, needed in enumerate(waiting):
        for producer in needed:
            readers[producer].append(position)
    ready, ordered = [position for position, needed in enumerate(waiting) if not needed], []
    while ready:
        position = heapq.heappop(ready)
        ordered.append((position, nodes[position]))
        for reader in readers[position]:
            waiting[reader].remove(position)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        position, seen = next(i for i, needed in enumerate(waiting) if needed), set()
        while position not in seen:
            seen.add(position)
            position = min(waiting[position])
        raise InvalidModelError(f"the graph has a cycle through {node_name(nodes[position])!r}")
    return ordered


def survey(model: Any) -> None:
    """Refuses a model that is cyclic or too large, and lists all the ops that have no converter."""
    walk = _Walk(functions_of(model))
    if walk.count(model.graph.node, opsets_of(model.opset_import), ()) > MOST_NODES:
        raise UnsupportedError(f"the model has over {MOST_NODES} nodes, counting each call's")
    if walk.unsupported:
        lines = [f"{op}: {_some(names)}" for op, names in sorted(walk.unsupported.items())]
        heading = "the model has unsupported ops; stagec.onnx.register_converter can add them:"
        raise UnsupportedError("\n  ".join([heading, *lines]))


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NODES_SHOWN} more" if len(names) > _NODES_SHOWN else ""
    return ", ".join(map(repr, names[:_NODES_SHOWN])) + rest


class _Walk:
    def __init__(self, functions: dict[FunctionKey, Any]) -> None:
        self.functions = functions
        self.unsupported: dict[str, list[str]] = defaultdict(list)
        self._counts: dict[tuple[FunctionKey, int], int] = {}

    def count(self, nodes: Sequence[Any], opsets: Opsets, path: tuple[object, ...]) -> int:
        """The nodes that tracing these would visit. `path` has the functions and graphs around."""
        if len(path) > MOST_NESTING:
            raise UnsupportedError(f"graphs and functions nest over {MOST_NESTING} deep")
        total = len(nodes)
        for _, node in in_order(nodes):
            key = domain, op_type, _ = function_key(node)
            opset = opsets.get(domain, 0)
            total += sum(self.count(g.node, opsets, (*path, None)) for g in _subgraphs(node))
            if find_converter(domain, op_type, opset, is_local=key in self.functions):
                continue
            if key in self.functions:
                total += self._count_function(key, opsets, path)
            elif not has_body(schema_of(domain, op_type, opset)):
                names = self.unsupported[f"{domain}{domain and '.'}{op_type} (opset {opset})"]
                names.append(node_name(node))
        return total

    def _count_function(self, key: FunctionKey, opsets: Opsets, path: tuple[object, ...]) -> int:
        if key in path:
            raise InvalidModelError(f"the function {key[1]!r} calls itself, which is a cycle")
        if (key, len(path)) not in self._counts:
            function = self.functions[key]
            own = {**opsets, **opsets_of(function.opset_import)}
            self._counts[key, len(path)] = self.count(function.node, own, (*path, key))
        return self._counts[key, len(path)]
