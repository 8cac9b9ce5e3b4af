"""The data behind constants and weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from stagec.frontend.programs.fixed_weights import fixed
from stagec.frontend.programs.staged import StagedGraph
from stagec.frontend.tensor import Tensor, concrete
from stagec.graph.core.emitting import present_ops, reachable_keys
from stagec.graph.core.program import LEAST_ALLOWANCE, Program
from stagec.graph.core.records import ValueRecord
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph
from stagec.ir.ops import Weight
from stagec.ir.types import TensorType
from stagec.ir.weights import Visible, by_full_name, weights_of
from stagec.runtime.arrays import dense
from stagec.runtime.weights.checks import as_array, check_weights


def weight_types(program: Program) -> dict[str, TensorType]:
    """The type of every weight that the program reads now, by full name. Nothing is converted."""
    declared: dict[Graph, Visible] = {}
    for key in reachable_keys(program, program.entry.key):
        declared[key] = weights_of(present_ops(program, key), declared)
    return by_full_name(declared[program.entry.key])


def drop_unused_snapshots(program: Program) -> None:
    """Lets go of replaced constants. It looks at the whole program, so only once they double."""
    if program.snapshot_allowance >= 0:
        return
    stores = program.entry, *program.bodies.values()
    held = (value.source for store in stores for value in store.constants.values())
    used = {op.weight_name for op in held if isinstance(op, Weight)} | weight_types(program).keys()
    for name in program.snapshots.keys() - used:
        program.journal.delete(program.snapshots, name)
    kept = sum(data.nbytes for data in program.snapshots.values())
    program.snapshot_allowance = max(kept, LEAST_ALLOWANCE)


class GatheredWeights(Mapping[str, object]):
    """Weights of several mappings under new names, each read only when it is looked up."""

    def __init__(
        self, sources: Iterable[tuple[Mapping[str, object] | None, Mapping[str, str]]]
    ) -> None:
        """Each source comes with the new name of every weight that is wanted from it."""
        self._places = {
            new: (source, old)
            for source, names in sources
            for old, new in names.items()
            if source is not None and old in source
        }

    def __getitem__(self, name: str) -> object:
        source, old = self._places[name]
        return source[old]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def bound_weights(staged: StagedGraph, given: Mapping[str, object]) -> Mapping[str, object]:
    """`given`, checked, and safe from later writes. A checkpoint's data stays unread."""
    weights = fixed(given)
    check_weights(staged.weights, weights, staged._program.omitted_weights)  # It looks each up.
    return weights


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
