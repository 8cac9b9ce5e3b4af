"""Copies of the compiler's graphs with other weight names or dims."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from stagec.ir import dims
from stagec.ir.dims import Dim, Size
from stagec.ir.graph import Graph
from stagec.ir.op import Op
from stagec.ir.ops import Call, Tie, Weight
from stagec.ir.types import ShapedType
from stagec.ir.weights import WeightName, visible_weights


def _rebuilt(
    graph: Graph,
    change: Callable[[Op], Op],
    retype: Callable[[ShapedType], ShapedType] = lambda type: type,
) -> Graph:
    copy = Graph(graph.name, [retype(value.type) for value in graph.parameters])
    values = dict(zip(graph.parameters, copy.parameters, strict=True))
    for node in graph.nodes:
        made = copy.add(change(node.op), [values[value] for value in node.inputs], node.location)
        values.update(zip(node.outputs, made.outputs, strict=True))
    copy.results = tuple([values[value] for value in graph.results])
    return copy


def seen_from(graph: Graph, site: Call, present: Callable[[Graph], Graph]) -> Graph:
    """`graph` with its placeholders named as the holder of `site` names them.

    Calls keep their bodies, and take the prefix and the ties. Branches and loops have neither,
    so their graphs are copied, each from what `present` says that it holds.
    """

    def change(op: Op) -> Op:
        if isinstance(op, Weight):
            name = WeightName.of(op).seen_from(site)
            return Weight(name.text, op.type, name.is_placeholder)
        if isinstance(op, Call):
            return op.replace(prefix=site.prefix + op.prefix, ties=_joined_ties(op, site))
        return op.with_graphs({g: seen_from(present(g), site, present) for g in op.graphs})

    return _rebuilt(graph, change)


def _joined_ties(inner: Call, outer: Call) -> tuple[Tie, ...]:
    """The ties of one call that names placeholders as `inner` and then `outer` do."""
    ties: dict[str, Tie] = {}
    for tie in inner.ties:
        target = WeightName(tie.target, tie.target_is_placeholder).seen_from(outer)
        ties.setdefault(tie.placeholder, Tie(tie.placeholder, *target))
    for tie in outer.ties:
        if tie.placeholder.startswith(inner.prefix) and tie.placeholder != inner.prefix:
            name = tie.placeholder.removeprefix(inner.prefix)
            ties.setdefault(name, tie._replace(placeholder=name))
    return tuple(ties.values())


def with_sizes(type: ShapedType, sizes: Mapping[str, Size]) -> ShapedType:
    """`type` with some named dims replaced."""
    return type.__class__(type.dtype, [dims.substitute(size, sizes) for size in type.shape])


def transplanted(entry: Graph, weights: Mapping[str, str], sizes: Mapping[str, Size]) -> Graph:
    """A copy of a program that shares no graph with it. Some weights and dims are replaced."""
    copies: dict[Graph, Graph] = {}

    def renamed(name: str, is_placeholder: bool) -> str:
        return name if is_placeholder else weights.get(name, name)

    def change(op: Op) -> Op:
        if isinstance(op, Weight):
            return op.replace(weight_name=renamed(op.weight_name, op.is_placeholder))
        if isinstance(op, Call):
            ties = [t._replace(target=renamed(t.target, t.target_is_placeholder)) for t in op.ties]
            op = op.replace(ties=tuple(ties))
        if op.symbolic_sizes:
            op = op.map_attributes(Dim, lambda size: dims.substitute(size, sizes))
        return op.with_graphs(copies)

    for graph in entry.reachable():
        copies[graph] = _rebuilt(graph, change, lambda type: with_sizes(type, sizes))
    names = (name for name, _ in visible_weights(entry)[entry] if name.is_placeholder)
    ties = tuple(Tie(name.text, weights[name.text], True) for name in names if name.text in weights)
    copy = copies[entry]
    return seen_from(copy, Call(copy, "", ties), lambda graph: graph) if ties else copy
