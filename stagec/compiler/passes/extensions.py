"""Chooses the way in which each extension op runs on a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from stagec.errors import InvalidValueError, StagecError, UnsupportedError
from stagec.ir import ops
from stagec.ir.families import WAYS, Way
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.rules import Rules
from stagec.ir.scopes import free_numbers, opened, outer_sizes, own_sizes
from stagec.runtime.target import GpuTarget, Target

#: How deep expansions may apply ops that expand in turn.
_MOST_DEPTH = 32


def implement_extensions(entry: Graph, target: Target) -> Graph:
    """Expands each extension op, makes it elementwise, or settles which of its kernels runs.

    It drops no node and no check, since the checks on sizes have not been placed yet.
    """
    has_any = any(isinstance(node.op, ops.Extension) for node in entry.all_nodes())
    return _implement(entry, target, 0, None) if has_any else entry


def _implement(entry: Graph, target: Target, depth: int, site: Node | None) -> Graph:
    """If `entry` is the expansion of the node `site`, all its nodes get the location of that."""
    successors: dict[Graph, Graph] = {}
    for old in entry.reachable():
        new = successors[old] = old.empty_copy()
        values = dict(zip(old.parameters, new.parameters, strict=True))
        numbers = free_numbers([*own_sizes(old), *outer_sizes(old)])
        for node in old.nodes:
            inputs, location = [values[value] for value in node.inputs], (site or node).location
            copy = node.repeated(node.op.with_graphs(successors), inputs, location)
            try:
                outputs = _add(new, copy, target, depth, numbers)
            except StagecError as error:
                error.location = location or error.location
                raise
            values.update(zip(node.outputs, outputs, strict=True))
        new.results = tuple(values[value] for value in old.results)
    return successors[entry]


def _add(
    graph: Graph, node: Node, target: Target, depth: int, numbers: Iterator[int]
) -> Sequence[Value]:
    op = node.op
    if not isinstance(op, ops.Extension):
        graph.nodes.append(node)
        return node.outputs
    way, add = _choose(op, target), partial(graph.add, location=node.location)
    if way not in ("elemental", "expand"):
        return add(op.replace(using=(way,)), node.inputs).outputs
    for check in node.checks:
        add(ops.CheckSizes.of(check))
    if way == "elemental":
        outputs = tuple(add(elementwise, node.inputs).output for elementwise in op.maps_for(node))
    elif depth == _MOST_DEPTH:
        raise InvalidValueError(f"the expansion of {op.family!r} never stops applying ops")
    else:
        expansion = op.definition.expansion([value.type for value in node.inputs])
        expansion = opened(_implement(expansion, target, depth + 1, node), (), numbers)
        outputs = graph.inline(expansion, node.inputs)
    rules, pairs = Rules(), list(zip(outputs, node.outputs, strict=True))
    for output, inferred in pairs:
        rules.same_shape(output.shape, inferred.shape, f"{op.family!r} infers another shape")
    for check in rules.checks:
        add(ops.CheckSizes.of(check))
    return [add(ops.Reshape(inferred.shape), [output]).output for output, inferred in pairs]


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
