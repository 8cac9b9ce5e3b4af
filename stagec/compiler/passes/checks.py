"""Places the checks that a run makes: on relations between sizes, and on run-time indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from stagec.compiler.passes.patterns import behind, operands_of, scalar_of
from stagec.compiler.passes.rewrite import Rewriter, copy_node, rewrite
from stagec.errors import Location, OutOfRangeError
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Node, Value
from stagec.ir.op import View
from stagec.ir.ops.indexing import IndexRange
from stagec.ir.rules import Check
from stagec.ir.scopes import has_late_sizes, separate_sizes, with_entry_sizes

Checks: TypeAlias = dict[Check, Location | None]

#: An axis this long has room for any index that a program could mean.
_ANY_INDEX = 2**62


def place_size_checks(entry: Graph) -> tuple[Graph, Checks]:
    """Gives the checks to make before each call. Those of a branch or a loop become nodes in it.

    A check that names a late size becomes a node just before the one that needs it. Later passes
    may drop the nodes that imply a check, so this one comes first.
    """
    if has_late_sizes(entry):
        entry = with_entry_sizes(separate_sizes(entry))
    needed: dict[Graph, Checks] = {}
    for graph in entry.reachable():
        needed[graph] = size_checks_of(graph.nodes, needed.__getitem__)
    control = (node for node in entry.all_nodes() if isinstance(node.op, ops.Cond | ops.While))
    guarded = {graph for node in control for graph in node.op.graphs if needed[graph]}
    if not guarded and not has_late_sizes(entry):
        return entry, needed[entry]
    successors: dict[Graph, Graph] = {}
    for graph, checks in needed.items():
        successors[graph] = _with_checks(graph, checks if graph in guarded else {}, successors)
    return successors[entry], needed[entry]


def _with_checks(old: Graph, first: Checks, successors: Mapping[Graph, Graph]) -> Graph:
    new = old.empty_copy()
    for check, location in first.items():
        new.add(ops.CheckSizes.of(check), (), location)
    renamed = dict(zip(old.parameters, new.parameters, strict=True))
    for node in old.nodes:
        for check in filter(is_late_check, node.checks):
            if not isinstance(node.op, ops.CheckSizes):
                new.add(ops.CheckSizes.of(check), (), node.location)
        copy_node(node, new, renamed, node.op.with_graphs(successors))
    new.results = tuple(renamed[value] for value in old.results)
    return new


def is_late_check(check: Check) -> bool:
    """Whether a check can be made only once the run has read some size."""
    return dims.is_late(check.left, check.right)


def size_checks_of(nodes: Iterable[Node], in_body: Callable[[Graph], Checks]) -> Checks:
    """The checks of `nodes` and of the bodies that they call, each with its first location.

    Those that name a late size are left out.
    """
    found: Checks = {}
    for node in nodes:
        inherited = in_body(node.op.body) if isinstance(node.op, ops.Call) else {}
        for check, location in (dict.fromkeys(node.checks, node.location) | inherited).items():
            if not is_late_check(check):
                found.setdefault(check, location)
    return found


def insert_index_checks(entry: Graph) -> Graph:
    """Puts a `CheckIndices` before each use of indices that are not certain to be in range.

    A kernel thus never fails midway, and may fuse a gather with anything, a write included.
    """
    return rewrite(entry, _check_before)


def _check_before(rewriter: Rewriter, node: Node) -> None:
    if not isinstance(node.op, ops.Indexed):
        return
    for allowed in node.op.index_ranges(*(value.type for value in node.inputs)):
        indices = _before_rearranging(node.inputs[allowed.operand])
        if indices.op == ops.Cast(DType.uint64) and indices.operands[0].dtype.is_signed:
            # Checking ahead of the cast saves a kernel, and an error shows the negative index.
            indices = _before_rearranging(indices.operands[0])
            allowed = allowed._replace(is_length=True)
        if _is_clamped(indices, allowed):
            _check_not_empty(rewriter, allowed.extent, indices.type.size)
        elif not _is_surely_in_range(indices, allowed):
            _check_each(rewriter, indices, allowed)


def _check_each(rewriter: Rewriter, indices: Value, allowed: IndexRange) -> None:
    """Checks what a broadcast repeats, unless it is repeated no times at all."""
    extent = allowed.extent
    if isinstance(indices.op, ops.Broadcast):
        # A `minimum` would multiply out into terms that overflow.
        one_if_empty = 1 // (indices.type.size + 1)
        extent += _ANY_INDEX * one_if_empty
        indices = _before_rearranging(indices.operands[0])
    rewriter.make(ops.CheckIndices(extent, allowed.span, allowed.is_length), rewriter.term(indices))


def _check_not_empty(rewriter: Rewriter, extent: Size, count: Size) -> None:
    """No index can be clamped into an empty axis."""
    if dims.bounds(extent)[0] < 1:
        reason = "an empty axis has no element to index"
        rewriter.make(
            ops.CheckSizes.of(Check(extent * count, ">=", count, reason, OutOfRangeError))
        )


def _before_rearranging(indices: Value) -> Value:
    while isinstance(indices.op, View) and indices.op.is_rearrangement:
        (indices,) = indices.operands
    return indices


def _is_surely_in_range(indices: Value, allowed: IndexRange) -> bool:
    indices = behind(indices, View)
    largest: Size
    match indices.op:
        case ops.Iota(size):
            largest = size - 1
        case ops.ArgSort() | ops.ListRuns():
            largest = indices.operands[0].shape[-1] - 1
        case ops.MergeBlocks(length=length, form=form) if form != "values":
            largest = length - 1
        case ops.SetBits(length=length):
            largest = length - 1
        case ops.DimValue(size) if dims.bounds(size)[0] >= 0:
            largest = size
        case ops.Constant() as constant if constant.evaluate().min(initial=0) >= 0:
            largest = int(constant.evaluate().max(initial=0))
        case _:
            return False
    return dims.bounds(allowed.extent - (largest + allowed.span))[0] >= 0


def _is_clamped(indices: Value, allowed: IndexRange) -> bool:
    """Whether `indices` are `minimum(maximum(x, low), extent - 1)`, and `low` is in range."""
    indices = behind(indices, View)
    may_wrap = not allowed.is_length
    if indices.op == ops.Cast(DType.uint64):
        indices, may_wrap = behind(indices.operands[0], View), False
    capped = operands_of(indices, "minimum")
    floored = operands_of(capped[0], "maximum") if capped else ()
    if not floored or not indices.dtype.is_integer or allowed.span != 1:
        return False
    low = scalar_of(floored[1])
    return low is not None and low >= -may_wrap and _size_in(capped[1]) == allowed.extent - 1


def _size_in(value: Value) -> Size | None:
    """The size that an integer is certain to hold."""
    source = behind(value, ops.Cast)
    if isinstance(source.op, ops.DimValue) and source in (value, *value.operands):
        fits = value is source or dims.bounds(source.op.size)[1] <= value.dtype.highest
        return source.op.size if fits and value.dtype.is_signed else None
    number = scalar_of(value)
    return None if number is None else int(number)
