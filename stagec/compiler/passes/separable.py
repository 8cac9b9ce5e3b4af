"""Joins the kernel of a depthwise convolution with those of the 1x1 convolutions beside it.

The tensors between them are the widest of a mobile net, and then never go to memory. A matmul can
join if its rows are the pixels of the images in order, and nothing else reads what passes between.
"""

from __future__ import annotations

from collections.abc import Sequence

from stagec.compiler.passes.accesses import Domain
from stagec.compiler.passes.patterns import is_contraction
from stagec.compiler.passes.rewrite import copy_node
from stagec.ir import dims, ops
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, flatten_index
from stagec.ir.op import View

#: A matmul that is deeper than this takes so long that the memory between is no loss.
_MOST_EXPANDED_DEPTH = 256
#: Each strip reads all the weights of a projection. Few strips would be worth more than these.
_MOST_PROJECTED_WEIGHTS = 1 << 14


def join_separable(entry: Graph) -> Graph:
    """Gives each depthwise kernel of a fused program the matmuls that gain by running in it."""
    if not any(isinstance(node.op, ops.DepthwiseConv) for node in entry.all_nodes()):
        return entry
    successors: dict[Graph, Graph] = {}
    kernels: dict[str, Graph] = {}
    for graph in entry.reachable():
        successors[graph] = _join_in(graph, successors, kernels)
    return successors[entry]


def _join_in(old: Graph, successors: dict[Graph, Graph], kernels: dict[str, Graph]) -> Graph:
    chains = _find_chains(old)
    if not chains:
        return old.with_callees(successors)
    joined = {site for chain in chains.values() for site in chain}
    new = old.empty_copy()
    renamed = dict(zip(old.parameters, new.parameters, strict=True))
    for node in old.nodes:
        if node in chains:
            kernel, operands = _joined(chains[node])
            op = ops.Kernel(kernels.setdefault(kernel.digest, kernel))
            site = new.add(op, [renamed[x] for x in operands], chains[node][0].location)
            site.origin = kernel.name
            renamed[node.output] = site.output
        elif node not in joined:
            copy_node(node, new, renamed, node.op.with_graphs(successors))
    new.results = tuple(renamed[value] for value in old.results)
    return new


def _find_chains(graph: Graph) -> dict[Node, list[Node]]:
    """The launches that become one, by the last of them, in whose place they run."""
    convolutions = [x for x in graph.nodes if _main_node(x, ops.DepthwiseConv)]
    readers, positions = graph.readers(), {node: i for i, node in enumerate(graph.nodes)}
    chains: dict[Node, list[Node]] = {}
    taken: set[Node] = set()

    def follower(site: Node) -> Node | None:
        """The only reader of a launch's result, if the launch may wait for it."""
        if site in taken or len(site.outputs) != 1 or site.output in graph.results:
            return None
        if len(set(readers[site.output])) != 1:
            return None
        reader = readers[site.output][0]
        between = graph.nodes[positions[site] : positions[reader] + 1]
        return None if any(node.op.written_operands for node in between) else reader

    for site in convolutions:
        producers = [x.node for x in site.inputs if x.node and _main_node(x.node, ops.PackedMatMul)]
        before = [x for x in producers if follower(x) is site and _expands([x, site])][:1]
        reader = follower(site)
        is_matmul = reader is not None and _main_node(reader, ops.PackedMatMul)
        after = [reader] if is_matmul and reader not in taken and _projects([site, reader]) else []
        if before:
            after = []
        if before or after:
            chain = [*before, site, *after]
            chains[chain[-1]] = chain
            taken.update(chain)
    return chains


def _main_node(site: Node, kind: type[ops.Op]) -> Node | None:
    """The op of this `kind` that a launch computes, if there is one."""
    nodes = site.op.body.nodes if isinstance(site.op, ops.Kernel) else []
    return next((node for node in nodes if isinstance(node.op, kind)), None)


def _joined(chain: Sequence[Node]) -> tuple[Graph, list[Value]]:
    """One kernel that does the work of several launches, and its operands."""
    bodies = [site.op.graphs[0] for site in chain]
    kernel, operands = Graph("+".join(site.origin or "" for site in chain)), []
    inner: dict[Value, Value] = {}
    for site, body in zip(chain, bodies, strict=True):
        for value in site.inputs:
            if value not in inner:
                inner[value] = kernel.add_parameter(value.type)
                operands.append(value)
        kernel.results = kernel.inline(body, [inner[value] for value in site.inputs])
        inner[site.output] = kernel.results[0]
    return kernel, operands


def _expands(pair: Sequence[Node]) -> bool:
    """Whether the first launch is a matmul that the second should compute as it needs it."""
    kernel, _ = _joined(pair)
    matmul, convolution = (node for node in kernel.nodes if is_contraction(node.op))
    (left, _), (x, taps) = matmul.inputs, convolution.inputs
    source = left
    while isinstance(source.op, View):
        (source,) = source.operands
    # Each plane of a window would compute its inputs anew.
    is_flat = len(taps.shape) < 5
    return (
        _is_pointwise(matmul, convolution)
        and is_flat
        and int(matmul.inputs[1].shape[-1]).bit_count() == 1
        and int(left.shape[-1]) <= _MOST_EXPANDED_DEPTH
        and matmul.output.shape[-1] == x.shape[-1]
        and source.node is None
        and source.dtype is matmul.output.dtype
        and _reads_in_order(kernel, matmul, source)
        and _reads_in_order(kernel, convolution, matmul.output)
    )


def _projects(pair: Sequence[Node]) -> bool:
    """Whether the second launch is a matmul that should take the first one's results at once."""
    kernel, _ = _joined(pair)
    convolution, matmul = (node for node in kernel.nodes if is_contraction(node.op))
    depth, columns = matmul.inputs[0].shape[-1], matmul.output.shape[-1]
    return (
        _is_pointwise(matmul, convolution)
        and depth == convolution.output.shape[-1]
        and int(depth * columns) <= _MOST_PROJECTED_WEIGHTS
        and _reads_in_order(kernel, matmul, convolution.output)
    )


def _is_pointwise(matmul: Node, convolution: Node) -> bool:
    """Whether one matrix serves all pixels, and the convolution has one filter for each channel."""
    x, taps = convolution.inputs
    is_depthwise = taps.shape[-2:] == (1, x.shape[-1])
    is_one_matrix = dims.product(matmul.inputs[1].shape[:-3]) == 1
    return is_depthwise and is_one_matrix and matmul.output.dtype is convolution.output.dtype


def _reads_in_order(kernel: Graph, reader: Node, value: Value) -> bool:
    """Whether each element of the first operand of `reader` follows from `value` in its place."""
    operand = reader.inputs[0]
    domain = Domain(operand.shape)
    indices: dict[Value, set[Index]] = {operand: {domain.index}}
    for node in reversed(kernel.nodes[: kernel.nodes.index(reader)]):
        if node.output is value:
            break
        for index in indices.get(node.output, ()):
            for source, at in zip(node.inputs, domain.operand_indices(node, index), strict=True):
                indices.setdefault(source, set()).add(at)
    own = flatten_index(domain.index, operand.shape)
    places = [flatten_index(index, value.shape) for index in indices.get(value, ())]
    is_same = len(places) == 1 and dims.always_equal(places[0], own)
    return is_same and dims.always_equal(value.type.size, operand.type.size)
