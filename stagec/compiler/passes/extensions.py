"""Chooses the way in which each extension op runs on a target."""

from __future__ import annotations

from collections.abc import Sequence

from stagec.errors import InvalidValueError, StagecError, UnsupportedError
from stagec.ir import ops
from stagec.ir.families import WAYS, Way
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.rules import Rules
from stagec.runtime.target import GpuTarget, Target

#: How deep expansions may apply ops that expand in turn.
_MOST_DEPTH = 32


def implement_extensions(entry: Graph, target: Target) -> Graph:
    """Leaves only `ExtensionMap`s, and `Extension`s that name one kernel or the host's way.

    It drops no node and no check, since the checks on sizes have not been placed yet.
    """
    return _implement(entry, target, 0, None)


def _implement(entry: Graph, target: Target, depth: int, site: Node | None) -> Graph:
    """`site` is the node that `entry` is the expansion of. It lends all nodes its location."""
    if site is None and not any(isinstance(n.op, ops.Extension) for n in entry.all_nodes()):
        return entry
    successors: dict[Graph, Graph] = {}
    for old in entry.reachable():
        new = successors[old] = old.empty_copy()
        values = dict(zip(old.parameters, new.parameters, strict=True))
        for node in old.nodes:
            inputs, location = [values[value] for value in node.inputs], (site or node).location
            copy = node.repeated(node.op.with_graphs(successors), inputs, location)
            try:
                outputs = _add(new, copy, target, depth)
            except StagecError as error:
                error.location = location or error.location
                raise
            values.update(zip(node.outputs, outputs, strict=True))
        new.results = tuple(values[value] for value in old.results)
    return successors[entry]


def _add(graph: Graph, node: Node, target: Target, depth: int) -> Sequence[Value]:
    op = node.op
    if not isinstance(op, ops.Extension):
        graph.nodes.append(node)
        return node.outputs
    way = _choose(op, target)
    if way not in ("elemental", "expand"):
        return graph.add(op.replace(using=(way,)), node.inputs, node.location).outputs
    for check in node.checks:
        graph.add(ops.CheckSizes.of(check), (), node.location)
    if way == "elemental":
        maps = op.maps_for(node)
        outputs: Sequence[Value] = [graph.add(m, node.inputs, node.location).output for m in maps]
    else:
        if depth == _MOST_DEPTH:
            raise InvalidValueError(f"the expansion of {op.family!r} never stops applying ops")
        expansion = op.definition.expansion([value.type for value in node.inputs])
        outputs = graph.inline(_implement(expansion, target, depth + 1, node), node.inputs)
    rules = Rules()
    for output, model in zip(outputs, node.outputs, strict=True):
        rules.same_shape(output.shape, model.shape, f"{op.family!r} infers another shape")
    for check in rules.checks:
        graph.add(ops.CheckSizes.of(check), (), node.location)
    return [
        graph.add(ops.Reshape(model.shape), [output], node.location).output
        for output, model in zip(outputs, node.outputs, strict=True)
    ]


def _choose(op: ops.Extension, target: Target) -> Way:
    is_gpu = isinstance(target, GpuTarget)
    unfit = {"cpu_kernel" if is_gpu else "gpu_kernel"}
    if is_gpu and not op.using:
        unfit.add("host_reference")
    given = [way for way in WAYS if op.definition.gives(way)]
    for way in op.using or WAYS:
        if way in given and way not in unfit:
            return way
    message = f"{op.family!r} cannot run on {'a GPU' if is_gpu else 'the CPU'}: it has "
    message += " and ".join(given)
    if op.using:
        message += f", and is applied using {list(op.using)}"
    if is_gpu and "host_reference" in given:
        message += "; to copy its operands to the host, apply it with using='host_reference'"
    raise UnsupportedError(message)
