"""Finds and renames the late sizes in the Python values that pass into and out of a body."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from stagec.frontend.views import Step
from stagec.ir import dims
from stagec.ir.dims import Condition, Dim, Size
from stagec.ir.types import ShapedType
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static

Change = Callable[[Size], Size]


def map_value(value: object, change: Change) -> object:
    """`value` with `change` applied to each late size in it."""
    match value:
        case Dim() if dims.is_late(value):
            return change(value)
        case Condition() if dims.is_late(value.left, value.right):
            return Condition(change(value.left), value.relation, change(value.right))
        case ShapedType() if dims.is_late(*value.shape):
            return type(value)(value.dtype, map(change, value.shape), value.device)
        case slice():
            return slice(*(map_value(end, change) for end in (value.start, value.stop, value.step)))
    return value


def map_tree(tree: trees.Tree, change: Change) -> trees.Tree:
    """The same for the static values of a structure."""
    if isinstance(tree, trees.Branch):
        return tree._replace(children=tuple([map_tree(child, change) for child in tree.children]))
    if tree is None or (value := map_value(tree.value, change)) is tree.value:
        return tree
    return Static(value)


def map_step(step: Step, change: Change) -> Step:
    """The same for a step of a view."""
    source, shape = (tuple(map(change, sizes)) for sizes in (step.source, step.shape))
    return Step(step.op.map_attributes(Dim, change), source, shape, step.starts)


def late_sizes_in(
    values: Iterable[object] = (), tree: trees.Tree = None, steps: Iterable[Step] = ()
) -> list[Dim]:
    """The late symbols that any of these name, in order of appearance."""
    found: list[Size] = []

    def note(size: Size) -> Size:
        found.append(size)
        return size

    for value in values:
        map_value(value, note)
    map_tree(tree, note)
    for step in steps:
        map_step(step, note)
    return dims.late_dims(*found)
