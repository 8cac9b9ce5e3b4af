"""Where late sizes can be used, and how they are renamed.

A late size belongs to one graph. It is one of the graph's `size_parameters`, or a node of the graph
makes it, and only later nodes can name it. The body of a kernel is no scope of its own, and names
the sizes of the graph that launches it. The dims of the entry's arguments are known everywhere.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from stagec.errors import InvalidValueError
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim, Size
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import Op
from stagec.ir.ops import Call, Kernel, Reshape
from stagec.ir.types import ShapedType


def named_sizes(node: Node) -> dict[str, Atom]:
    """The late symbols whose values a node needs before it runs."""
    sizes = [*node.op.symbolic_sizes, *_sizes_of((*node.inputs, *node.outputs))]
    named = dims.late_symbols(*sizes)
    if isinstance(node.op, Kernel):
        for inner in node.op.body.nodes:
            named |= named_sizes(inner)
    for made in node.op.made_sizes:
        named.pop(str(made.name), None)
    return named


def _sizes_of(values: Iterable[Value]) -> Iterator[Size]:
    return (size for value in values for size in value.shape)


def made_in(graph: Graph) -> list[Dim]:
    """The late sizes that the nodes of `graph` make, in order."""
    return [size for node in graph.nodes for size in node.op.made_sizes]


def own_sizes(graph: Graph) -> list[Dim]:
    """The late sizes that `graph` takes or makes."""
    return [*graph.size_parameters, *made_in(graph)]


def has_late_sizes(entry: Graph) -> bool:
    """Whether any graph of a program has a late size."""
    return any(map(own_sizes, entry.reachable()))


def outer_sizes(graph: Graph) -> list[Dim]:
    """The late sizes that `graph` names and does not make, in order of appearance."""
    named = dims.late_symbols(*_sizes_of(graph.parameters))
    for node in graph.nodes:
        named |= named_sizes(node)
    named |= dims.late_symbols(*graph.size_results)
    made = {size.name for size in made_in(graph)}
    return [dims.symbol(name, atom.bounds) for name, atom in named.items() if name not in made]


def check_scopes(entry: Graph) -> None:
    """Raises an `InvalidValueError` if a late size is made twice, or named where it is unknown."""
    if entry.size_parameters or entry.size_results:
        raise InvalidValueError(f"the entry {entry.name} can neither take nor give sizes")
    kernels = {node.op.body for node in entry.all_nodes() if isinstance(node.op, Kernel)}
    for graph in entry.reachable():
        if graph not in kernels:
            check_scope(graph)


def check_scope(graph: Graph) -> None:
    """The same for one graph, which is not that of a kernel."""
    known: dict[str, Atom] = {}

    def define(sizes: Iterable[Dim], node: Node | None = None) -> None:
        for size in sizes:
            if not size.name or not dims.is_late(size) or size.name in known:
                message = f"{size} is not the name of a new size in {graph.name}"
                raise InvalidValueError(message, node.location if node else None)
            known.update(dims.symbols(size))

    def use(named: Mapping[str, Atom], node: Node | None = None) -> None:
        for name, atom in named.items():
            if known.get(name) != atom:
                user = node.op.name if node else "the signature"
                message = f"in {graph.name}, {user} names the size {atom}, which is unknown there"
                raise InvalidValueError(message, node.location if node else None)

    define(graph.size_parameters)
    use(dims.late_symbols(*_sizes_of(graph.parameters)))
    for node in graph.nodes:
        use(named_sizes(node), node)
        define(node.op.made_sizes, node)
    use(dims.late_symbols(*graph.size_results))


class Renaming(dict[str, Size]):
    """What stands in the place of some late symbols, by their names."""

    def pass_in(self, parameters: Sequence[Dim], sizes: Sequence[Size]) -> Renaming:
        self.update(zip([str(size.name) for size in parameters], sizes, strict=True))
        return self

    def number(self, sizes: Iterable[Dim], numbers: Iterator[int]) -> Renaming:
        """Gives each of `sizes` the next of `numbers`. It keeps its bounds."""
        for size in sizes:
            self[str(size.name)] = dims.late_dim(next(numbers), *dims.bounds(size))
        return self

    def size(self, size: Size) -> Size:
        if isinstance(size, Dim) and size.name in self:
            return self[str(size.name)]
        return size if self.keys().isdisjoint(dims.symbols(size)) else dims.substitute(size, self)

    def sizes(self, sizes: Iterable[Size]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def type(self, old: ShapedType) -> ShapedType:
        return old if old.is_static else type(old)(old.dtype, self.sizes(old.shape))

    def op(self, op: Op) -> Op:
        if isinstance(op, Kernel) and outer_sizes(op.body):
            return op.replace(body=self.graph(op.body))
        return op.map_attributes(Dim, self.size) if op.symbolic_sizes else op

    def graph(self, old: Graph, callees: Mapping[Graph, Graph] | None = None) -> Graph:
        """A copy of `old` with the new names. Its `callees` may be replaced."""
        new = self.opened(old, callees)
        new.size_parameters = tuple(dims.late_dims(*self.sizes(old.size_parameters)))
        return new

    def opened(self, old: Graph, callees: Mapping[Graph, Graph] | None = None) -> Graph:
        """The same without size parameters, since sizes of the caller have taken their places."""
        new = Graph(old.name, [self.type(value.type) for value in old.parameters])
        new.results = self.inline(new, old, new.parameters, callees)
        new.size_results = self.sizes(old.size_results)
        return new

    def inline(
        self,
        graph: Graph,
        body: Graph,
        operands: Sequence[Value],
        callees: Mapping[Graph, Graph] | None = None,
    ) -> tuple[Value, ...]:
        """`graph.inline`, with the new names."""
        values = dict(zip(body.parameters, operands, strict=True))
        for node in body.nodes:
            op = self.op(node.op if callees is None else node.op.with_graphs(callees))
            copy = graph.add(op, [values[value] for value in node.inputs], node.location)
            copy.origin = node.origin
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                # The form of a size depends on the order of its names, and must stay predictable.
                shape = self.sizes(old.shape)
                is_same = shape == new.shape or not dims.is_late(*shape, *new.shape)
                values[old] = new if is_same else graph.add(Reshape(shape), [new]).output
        return tuple(values[value] for value in body.results)


def free_numbers(taken: Collection[Size]) -> Iterator[int]:
    """The numbers of all the late sizes but those that are `taken`."""
    names = dims.symbols(*taken)
    return (number for number in itertools.count() if dims.late_dim(number).name not in names)


def opened(graph: Graph, sizes: Sequence[Size], numbers: Iterator[int]) -> Graph:
    """A copy of `graph` that names the caller's `sizes`, and has new `numbers` for its own."""
    if not own_sizes(graph):
        return graph
    renaming = Renaming().pass_in(graph.size_parameters, sizes).number(made_in(graph), numbers)
    return renaming.opened(graph)


def closed(graphs: Sequence[Graph], carried: Sequence[Dim] = ()) -> tuple[list[Graph], list[Dim]]:
    """The inverse of `opened`, for the graphs of one op.

    Each takes the `carried` sizes, and then those of the caller that any of them names. Gives the
    graphs, `renumbered`, and the latter sizes.
    """
    named = dims.late_dims(*(size for graph in graphs for size in outer_sizes(graph)))
    outer = [size for size in named if size not in carried]
    sizes = *carried, *outer
    return [renumbered(taking(graph, sizes) if sizes else graph) for graph in graphs], outer


def taking(graph: Graph, sizes: Sequence[Dim]) -> Graph:
    """The same nodes, in a graph that takes these `sizes` under the names that they have."""
    new = graph.with_parameters()
    new.parameters, new.nodes, new.results = graph.parameters, graph.nodes, graph.results
    new.size_parameters = tuple(sizes)
    return new


def renumbered(graph: Graph, first: int = 0, callees: Mapping[Graph, Graph] | None = None) -> Graph:
    """`graph` with its late sizes counted from `first`, so that equal graphs get equal digests."""
    renaming = Renaming().number(own_sizes(graph), itertools.count(first))
    if all(size == name for name, size in renaming.items()):
        return graph if callees is None else graph.with_callees(callees)
    return renaming.graph(graph, callees)


def renumber_sizes(entry: Graph) -> Graph:
    """`entry` with each of its graphs `renumbered` from 0."""
    successors: dict[Graph, Graph] = {}
    for graph in entry.reachable():
        successors[graph] = renumbered(graph, 0, successors)
    return successors[entry]


def separate_sizes(entry: Graph) -> Graph:
    """`entry` with the late sizes renamed, so that only equal graphs share any name."""
    if not has_late_sizes(entry):
        return entry
    successors: dict[Graph, Graph] = {}
    firsts: dict[str, int] = {}
    count = 0
    for graph in entry.reachable():
        if graph.digest not in firsts:
            firsts[graph.digest] = count
            count += len(own_sizes(graph))
        successors[graph] = renumbered(graph, firsts[graph.digest], successors)
    return successors[entry]


def with_entry_sizes(entry: Graph) -> Graph:
    """Gives a body the entry's names for its size parameters, if every site passes the same ones.

    Passing them then changes no size, and equal kernels of different bodies have equal types. The
    sizes must be separate beforehand.
    """
    passed: dict[Graph, set[tuple[Size, ...] | None]] = defaultdict(set)
    for graph in entry.reachable():
        for node in graph.nodes:
            sizes = node.op.sizes if graph is entry and isinstance(node.op, Call) else None
            for callee in node.op.graphs:
                passed[callee].add(sizes)
    successors: dict[Graph, Graph] = {}
    for graph in entry.reachable():
        sizes = passed[graph].pop() if len(passed[graph]) == 1 else None
        if sizes and _are_alike(sizes, graph.size_parameters):
            renaming = Renaming().pass_in(graph.size_parameters, sizes)
            successors[graph] = renaming.graph(graph, successors)
        else:
            successors[graph] = graph.with_callees(successors)
    return successors[entry]


def _are_alike(sizes: Sequence[Size], parameters: Sequence[Dim]) -> bool:
    """Whether `sizes` are distinct late symbols, with the bounds of the `parameters`."""
    have_same_bounds = list(map(dims.bounds, sizes)) == list(map(dims.bounds, parameters))
    return have_same_bounds and list(sizes) == dims.late_dims(*sizes)
