"""Gives a matmul the address of an operand that a run-time index chooses from a stack.

Its generator then sees plain memory, which it can read in runs, or as packed panels.
"""

from __future__ import annotations

from collections.abc import Mapping

from stagec.compiler.codegen.builder.pointers import Ptr
from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.common.indexer import Indexer
from stagec.compiler.passes.patterns import is_contraction, nodes_behind
from stagec.compiler.passes.rewrite import copy_node
from stagec.compiler.passes.stacks import is_slab
from stagec.ir.graph import Graph, Value


def with_slabs_in_memory(
    indexer: Indexer, graph: Graph, memory: Mapping[Value, Ptr]
) -> tuple[Graph, Mapping[Value, Ptr]]:
    """A contraction's kernel with a parameter for each slab in it, and all its addresses."""
    values = (value for node in graph.nodes for value in node.outputs)
    slabs = [x for x in values if is_slab(x) and x.operands[0] in graph.parameters]
    if not slabs or not any(is_contraction(node.op) for node in graph.nodes):
        return graph, memory
    elements, addresses = Elements(indexer, memory), {x: memory[x] for x in graph.parameters}
    for slab in slabs:
        stack, index = slab.operands
        position = elements.position(index, (), stack.shape[0], None)
        addresses[slab] = memory[stack] + indexer.value(position * slab.type.size)
    new = Graph(graph.name, [value.type for value in addresses])
    renamed = dict(zip(addresses, new.parameters, strict=True))
    for node in nodes_behind(graph.nodes[-1], lambda node: node.output not in addresses):
        copy_node(node, new, renamed)
    new.results = tuple(renamed[value] for value in graph.results)
    addresses |= {value: memory[value] for value in graph.results}
    return new, {renamed[value]: address for value, address in addresses.items()}
