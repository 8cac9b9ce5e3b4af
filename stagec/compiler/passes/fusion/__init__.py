"""Fusion."""

from __future__ import annotations

from stagec.compiler.passes.accesses import CONTRACTIONS, cost_of
from stagec.compiler.passes.fusion.partition import Partition
from stagec.ir import ops
from stagec.ir.graph import Graph, Node, Value


def fuse(entry: Graph, alignment: int = 1) -> Graph:
    """Leaves only kernels, calls, control flow, checks, stored values and aliases.

    An alias starts at a multiple of `alignment` bytes.
    """
    successors: dict[Graph, Graph] = {}
    kernels: dict[str, Graph] = {}
    for graph in entry.reachable():
        successors[graph] = _Assembler(graph, successors, kernels).run(alignment)
    return successors[entry]


class _Assembler:
    """Builds the graph in which each group is one `Kernel`. Equal kernels are one graph."""

    def __init__(
        self, old: Graph, successors: dict[Graph, Graph], kernels: dict[str, Graph]
    ) -> None:
        self.old, self.successors, self.kernels = old, successors, kernels
        self.new = old.empty_copy()
        self.renamed = dict(zip(old.parameters, self.new.parameters, strict=True))

    def run(self, alignment: int) -> Graph:
        partition = Partition(self.old, alignment)
        for node in self.old.nodes:
            if node in partition.groups:
                outputs = self._launch(partition.groups[node].in_order())
            elif isinstance(node.op, ops.Extension):
                outputs = self._launch([node])
            elif node in partition.kept:
                op = node.op.with_graphs(self.successors)
                inputs = [self.renamed[value] for value in node.inputs]
                outputs = self.new.add(op, inputs, node.location).outputs
            else:
                continue
            self.renamed.update(zip(node.outputs, outputs, strict=True))
        # Each result has memory of its own, which a kernel or a call writes.
        results: dict[Value, None] = {}
        for value in self.old.results:
            new = self.renamed[value]
            is_written = isinstance(new.op, ops.Nested) and not isinstance(new.op, ops.Prepare)
            if new in results or not is_written:
                (new,) = self._launch([Node(ops.Reshape(value.shape), [value])])
            results[new] = None
        self.new.results = tuple(results)
        return self.new

    def _launch(self, members: list[Node]) -> tuple[Value, ...]:
        kernel = Graph(_kernel_name(members))
        inner: dict[Value, Value] = {}
        operands = []
        for node in members:
            for value in node.inputs:
                if value not in inner:
                    inner[value] = kernel.add_parameter(value.type)
                    operands.append(self.renamed[value])
            copy = kernel.add(node.op, [inner[value] for value in node.inputs], node.location)
            inner.update(zip(node.outputs, copy.outputs, strict=True))
        kernel.results = kernel.nodes[-1].outputs
        shared = self.kernels.setdefault(kernel.digest, kernel)
        return self.new.add(ops.Kernel(shared), operands, _main_node(members).location).outputs


def _main_node(members: list[Node]) -> Node:
    """The node that takes most of a kernel's time."""
    heavy = (node for node in members if isinstance(node.op, (*CONTRACTIONS, ops.Reduce)))
    return next(heavy, members[-1])


def _kernel_name(members: list[Node]) -> str:
    """A name that tells the reader of a dump or a profile what the kernel does."""
    if isinstance(members[-1].op, ops.Extension):
        return members[-1].op.family
    working = [node for node in members if node.inputs and cost_of(node)]
    named = [node for node in (_main_node(members), *working[-1:]) if node in working]
    names = [node.op.family if isinstance(node.op, ops.Foreign) else node.op.name for node in named]
    return "_".join(dict.fromkeys(names)) or "copy"
