"""Groups ops into kernels, so that the values between them never go to memory.

`partition.py` decides what the groups are, by the rules in `groups.py`. This file turns each group
into a `Kernel` node.
"""

from __future__ import annotations

from stagec.compiler.passes.fusion.partition import Partition
from stagec.compiler.passes.in_place import reading_before_updates
from stagec.compiler.passes.names import kernel_name, main_node
from stagec.compiler.passes.rewrite import copy_node
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value
from stagec.runtime.target import Target


def fuse(entry: Graph, target: Target | None = None) -> Graph:
    """Leaves only kernels, calls, control flow, checks, stored values and aliases.

    Without a `target`, the kernels are those that suit any.
    """
    successors: dict[Graph, Graph] = {}
    kernels: dict[str, Graph] = {}
    recipes = {node.op.body for node in entry.all_nodes() if isinstance(node.op, ops.Prepare)}
    steps = {node.op.step for node in entry.all_nodes() if isinstance(node.op, ops.While)}
    repeated = {graph for step in steps for graph in step.reachable()} - recipes
    for graph in entry.reachable():
        in_loop = graph in repeated
        ordered = reading_before_updates(graph) if in_loop else graph
        partition = Partition(ordered, target, is_recipe=graph in recipes, in_loop=in_loop)
        successors[graph] = _fuse_graph(ordered, partition, successors, kernels)
    return successors[entry]


def _fuse_graph(
    old: Graph, partition: Partition, successors: dict[Graph, Graph], kernels: dict[str, Graph]
) -> Graph:
    """`old` with a `Kernel` for each group. Equal kernels share the graph in `kernels`."""
    new = old.empty_copy()
    renamed = dict(zip(old.parameters, new.parameters, strict=True))

    def launch(members: list[Node]) -> dict[Value, Value]:
        """Adds a kernel of `members`. Gives what each output of the last one has become."""
        kernel, operands = _kernel_of(members)
        op = ops.Kernel(kernels.setdefault(kernel.digest, kernel))
        added = new.add(op, [renamed[x] for x in operands], main_node(members).location)
        added.origin = kernel.name  # An equal kernel may have come from other ops.
        return dict(zip(members[-1].outputs, added.outputs, strict=True))

    for node in old.nodes:
        if node in partition.groups:
            renamed.update(launch(partition.groups[node].in_order()))
        elif isinstance(node.op, ops.Extension):
            renamed.update(launch([node]))
        elif node in partition.kept:
            copy_node(node, new, renamed, node.op.with_graphs(successors))
    # Each result needs memory of its own, so one that no kernel or call writes is copied.
    results: dict[Value, None] = {}
    for value in old.results:
        result = renamed[value]
        is_written = isinstance(result.op, ops.Nested) and not isinstance(result.op, ops.Prepare)
        if result in results or not is_written:
            (result,) = launch([Node(ops.Reshape(value.shape), [value])]).values()
        results[result] = None
    new.results = tuple(results)
    return new


def _kernel_of(members: list[Node]) -> tuple[Graph, list[Value]]:
    """A graph of `members`, and the values from outside them that are its parameters."""
    kernel, operands = Graph(kernel_name(members)), []
    inner: dict[Value, Value] = {}
    for node in members:
        for value in node.inputs:
            if value not in inner:
                inner[value] = kernel.add_parameter(value.type)
                operands.append(value)
        copy_node(node, kernel, inner)
    kernel.results = kernel.nodes[-1].outputs
    return kernel, operands
