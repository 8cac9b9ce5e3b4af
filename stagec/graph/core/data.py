"""The data behind constants and weights."""

from __future__ import annotations

from stagec.frontend.tensor import Tensor, concrete
from stagec.graph.core.program import Program
from stagec.graph.core.records import ValueRecord
from stagec.ir.dtypes import Array
from stagec.ir.ops import Weight
from stagec.runtime.arrays import dense
from stagec.runtime.weight_checks import as_array


def weight_data(program: Program, name: str) -> Array | None:
    """The data of the weight with this full name, if it is bound."""
    if name in program.snapshots:
        return program.snapshots[name]
    if program.weights is None or name not in program.weights:
        return None
    return as_array(name, program.weights[name])


def constant_data(value: ValueRecord) -> Array | None:
    """What a constant holds. A body's placeholder has no data of its own: each site has some."""
    source = value.source
    if not isinstance(source, Weight):
        return None if source is None else source.evaluate()
    if source.is_placeholder and not value.store.is_entry:
        return None
    return weight_data(value.store.program, source.weight_name)


def as_handle(array: Array) -> Tensor:
    """A tensor over `array`, which copies it before any write."""
    view = dense(array).view()
    view.flags.writeable = False
    return concrete(view)
