"""Joins the kernel of a depthwise convolution with those of the 1x1 convolutions beside it.

The one before it is its *expansion*, and the one after it its *projection*. The tensors between
them are the widest of a mobile net, and then never go to memory. A matmul can join if its rows are
the pixels of the images in order, and nothing else reads what passes between the two. So a net's
first convolution, whose rows are windows of a stored image, can be an expansion too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from stagec.compiler.passes.accesses import Domain, Variables, stride_of, variables_in
from stagec.compiler.passes.patterns import behind, is_contraction
from stagec.compiler.passes.rewrite import copy_node
from stagec.ir import dims, ops
from stagec.ir.dims import Shape, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.indices import Index, flatten_index, unflatten_index
from stagec.ir.op import Op, View

#: A joined matmul sums its whole depth at once. A deeper one takes so long that it gains nothing.
_MOST_DEPTH = 256
#: Tasks that project cannot share out the channels, and each reads all the weights, so they need
#: many pixels. Those may be unknown, but in a net the layers with few weights have the most.
_MOST_PROJECTED_WEIGHTS = 1 << 14
#: Tasks that also expand repeat some of that along their edges, and so need more pixels still.
_MOST_PROJECTED_WEIGHTS_AFTER_EXPANDING = 1 << 13
#: If only one of the two can join, it is the expansion if that has so many outputs for each input.
_LEAST_WIDENING = 2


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
    """`old` with one launch for each chain. Equal kernels share the graph in `kernels`."""
    chains = _Chains(old)
    if not chains.of_launch:
        return old.with_callees(successors)
    new = old.empty_copy()
    renamed = dict(zip(old.parameters, new.parameters, strict=True))
    for node in old.nodes:
        chain = chains.of_launch.get(node)
        if chain is None:
            copy_node(node, new, renamed, node.op.with_graphs(successors))
        elif node is chain[-1]:
            kernel, operands = _joined(chain)
            op = ops.Kernel(kernels.setdefault(kernel.digest, kernel))
            launch = new.add(op, [renamed[x] for x in operands], chain[0].location)
            launch.origin, renamed[node.output] = kernel.name, launch.output
    new.results = tuple(renamed[value] for value in old.results)
    return new


class _Chains:
    """The launches of a graph that become one, which runs in the place of the last."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers = graph, graph.readers()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self.of_launch: dict[Node, list[Node]] = {}
        for launch in graph.nodes:
            if _runs(launch, ops.DepthwiseConv) and len(chain := self._around(launch)) > 1:
                self.of_launch.update(dict.fromkeys(chain, chain))

    def _around(self, launch: Node) -> list[Node]:
        producers = (x.node for x in launch.inputs if x.node and self._is_free_matmul(x.node))
        leaders = (x for x in producers if self._follower(x) is launch)
        before = next((x for x in leaders if _can_expand(x, launch)), None)
        after = self._follower(launch)
        if after is None or not self._is_free_matmul(after) or not _can_project(launch, after):
            return [before, launch] if before else [launch]
        if before is None:
            return [launch, after]
        (inputs, channels), (_, outputs) = _matrix_shape(before), _matrix_shape(after)
        if channels * outputs <= _MOST_PROJECTED_WEIGHTS_AFTER_EXPANDING:
            return [before, launch, after]
        return [before, launch] if channels >= _LEAST_WIDENING * inputs else [launch, after]

    def _is_free_matmul(self, launch: Node) -> bool:
        return _runs(launch, ops.PackedMatMul) and launch not in self.of_launch

    def _follower(self, launch: Node) -> Node | None:
        """The only reader of a launch's result, if the launch may wait for it."""
        if len(launch.outputs) != 1 or launch.output in self._graph.results:
            return None
        reader, *others = self._readers[launch.output]
        between = self._graph.nodes[self._positions[launch] : self._positions[reader] + 1]
        return None if others or any(node.op.written_operands for node in between) else reader


def _runs(launch: Node, kind: type[Op]) -> bool:
    nodes = launch.op.body.nodes if isinstance(launch.op, ops.Kernel) else []
    return any(isinstance(node.op, kind) for node in nodes)


def _contractions(kernel: Graph) -> list[Node]:
    return [node for node in kernel.nodes if is_contraction(node.op)]


def _matrix_shape(launch: Node) -> tuple[int, int]:
    """The depth and the columns of a launch's matmul."""
    (matmul,) = _contractions(*launch.op.graphs)
    return int(matmul.inputs[1].shape[-2]), int(matmul.output.shape[-1])


def _joined(chain: Sequence[Node]) -> tuple[Graph, list[Value]]:
    """One kernel that does the work of several launches, and its operands."""
    kernel, operands = Graph("+".join(str(launch.origin) for launch in chain)), []
    inner: dict[Value, Value] = {}
    for launch in chain:
        for value in launch.inputs:
            if value not in inner:
                inner[value] = kernel.add_parameter(value.type)
                operands.append(value)
        (body,) = launch.op.graphs
        kernel.results = kernel.inline(body, [inner[value] for value in launch.inputs])
        (inner[launch.output],) = kernel.results
    return kernel, operands


def offset_of_term(left: Value, pixels: Shape, pixel: Index, term: Size) -> Size:
    """Where a view of memory, which has a row for each of the `pixels`, has a `term` of one."""
    index = *unflatten_index(flatten_index(pixel, pixels), left.shape[:-1]), term
    while isinstance(left.op, View):
        index, left = left.op.source_index(index, left.operands[0].shape), left.operands[0]
    return dims.expand_remainders(flatten_index(index, left.shape))


def row_steps(left: Value, pixels: Shape) -> tuple[Size, Size | None] | None:
    """How far a row of `left` is from that of the next column, and a term from the next.

    The second is None if terms are not evenly spaced, as in the windows of a net's first layer.
    The whole is None unless `left` is a view of memory with the same terms in each row.
    """
    if behind(left, View).node is not None:
        return None
    *pixel, term = Variables("s").over((*pixels, left.shape[-1]))
    offset, start = (offset_of_term(left, pixels, tuple(pixel), at) for at in (term, 0))
    step = stride_of(start, pixel[-1])
    terms_vary = not variables_in((offset - start,)) <= variables_in((term,))
    if step is None or variables_in((step,)) or terms_vary:
        return None
    return step, stride_of(offset, term)


def _can_expand(first: Node, second: Node) -> bool:
    """Whether the matmul of the `first` launch can run in the convolution of the `second`."""
    kernel, _ = _joined([first, second])
    (matmul, convolution), (depth, columns) = _contractions(kernel), _matrix_shape(first)
    (left, panels), images = matmul.inputs, convolution.inputs[0]
    return (
        _is_separable(matmul, convolution)
        and len(images.shape) <= 4  # Each plane of a window would compute its inputs anew.
        and depth <= _MOST_DEPTH
        and columns == images.shape[-1]
        and int(panels.shape[-1]).bit_count() == 1  # A row of a tile is then one value.
        and left.dtype is matmul.output.dtype
        and _takes_over(kernel, convolution, matmul.output)
        and row_steps(left, images.shape[:-1]) is not None
    )


def _can_project(first: Node, second: Node) -> bool:
    """Whether the matmul of the `second` launch can run in the convolution of the `first`."""
    kernel, _ = _joined([first, second])
    (convolution, matmul), (depth, columns) = _contractions(kernel), _matrix_shape(second)
    return (
        _is_separable(matmul, convolution)
        and depth == convolution.output.shape[-1]
        and depth <= _MOST_DEPTH
        and depth * columns <= _MOST_PROJECTED_WEIGHTS
        and _takes_over(kernel, matmul, convolution.output)
    )


def _is_separable(matmul: Node, convolution: Node) -> bool:
    """Whether one matrix serves all pixels, and the convolution has one filter for each channel."""
    images, taps = convolution.inputs
    is_depthwise = taps.shape[-2:] == (1, images.shape[-1])
    is_one_matrix = dims.product(matmul.inputs[1].shape[:-3]) == 1
    return is_depthwise and is_one_matrix and matmul.output.dtype is convolution.output.dtype


def _takes_over(kernel: Graph, reader: Node, value: Value) -> bool:
    """Whether the kernel needs `value` only for the first operand of `reader`, and in order."""
    derived = {value}
    for node in kernel.nodes:
        if not derived.isdisjoint(node.inputs[1:] if node is reader else node.inputs):
            derived.add(node.output)
    if not derived.isdisjoint(kernel.results):
        return False
    operand = reader.inputs[0]
    domain = Domain(operand.shape)
    indices: dict[Value, set[Index]] = defaultdict(set, {operand: {domain.index}})
    for node in reversed(kernel.nodes):
        for index in indices[node.output]:
            for source, at in zip(node.inputs, domain.operand_indices(node, index), strict=True):
                indices[source].add(at)
    own = flatten_index(domain.index, operand.shape)
    places = [flatten_index(index, value.shape) for index in indices[value]]
    is_same = len(places) == 1 and dims.always_equal(places[0], own)
    return is_same and dims.always_equal(value.type.size, operand.type.size)
