"""Joining two models into one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from stagec.errors import InvalidTypeError, user_location
from stagec.graph.access import editing, program_of
from stagec.graph.core.conversion import returnable, splice
from stagec.graph.core.names import free_name
from stagec.graph.core.seeds import Seeds
from stagec.graph.core.store import CacheLayer, Output, Store, ValueRecord, parameters_of
from stagec.graph.edits.bodies import substituted, with_sizes
from stagec.graph.edits.checks import check_not_buffer
from stagec.graph.edits.interface import unprotected_input, unprotected_output
from stagec.graph.errors import FailedPreconditionError, InvalidArgumentError, as_refusal
from stagec.ir import dims
from stagec.ir import graph as ir
from stagec.ir.dims import Dim, Size
from stagec.ir.ops import CheckSizes, Constant, Weight
from stagec.ir.rules import Check, Rules
from stagec.ir.scopes import free_numbers, opened
from stagec.runtime.weights.checkpoint import LazyMapping

if TYPE_CHECKING:
    from stagec.graph.model import ModelGraph


_NameKind: TypeAlias = Literal["input", "output", "node", "constant", "dim"]


class Rename(NamedTuple):
    """A name of the second graph that `ModelGraph.merge` changed, as the first had it too."""

    #: What has the name: `"input"`, `"output"`, `"node"`, `"constant"` or `"dim"`.
    kind: _NameKind
    old_name: str
    new_name: str


def merge(
    graph: ModelGraph,
    second: ModelGraph,
    io_map: Iterable[tuple[str, str]] | Mapping[str, str] = (),
) -> list[Rename]:
    """Adds a copy of `second`. Each pair of `io_map` feeds an output into one of its inputs.

    The inputs are then this graph's and the rest of `second`'s, and the outputs are those of
    `second` and the rest of this graph's. Gives the names of `second` that had to change.
    """
    if not isinstance(getattr(second, "_own_store", None), Store):
        raise InvalidTypeError(f"merge() takes a ModelGraph, not {second!r:.80}")
    program, other = program_of(graph, "merge()"), program_of(second, "merge()")
    if second is graph:
        raise InvalidArgumentError("a graph cannot be merged into itself; merge its copy()")
    with editing(graph, "merge()") as store, other.guard.reading("merge()"):
        here, there = program.device, other.device
        if here != there:
            raise InvalidArgumentError(f"the graphs are on two devices, {here} and {there}")
        if program.kv_cache or other.kv_cache:
            raise FailedPreconditionError("merge the graphs before attach_kv_cache()")
        pairs = _pairs(io_map)
        with as_refusal("the graphs do not fit together"):
            return _Merge(store, second._store, pairs).run()


def _pairs(io_map: object) -> list[tuple[str, str]]:
    entries = io_map.items() if isinstance(io_map, Mapping) else io_map
    pairs = []
    for entry in entries if isinstance(entries, Iterable) else [entries]:
        match entry:
            case [str(output), str(input)]:
                pairs.append((output, input))
            case _:
                raise InvalidTypeError(f"io_map holds (output, input) names, not {entry!r:.80}")
    return pairs


class _Merge:
    """One merge of `second` into `store`. Making it checks the pairs, and `run` carries it out."""

    def __init__(self, store: Store, second: Store, pairs: Sequence[tuple[str, str]]) -> None:
        self.store, self.second = store, second
        self.renames: list[Rename] = []
        #: The value that feeds each connected input of `second`.
        self.feeds: dict[str, ValueRecord] = {}
        for output, name in pairs:
            self._connect(store.outputs[unprotected_output(store, output)], name)
        connected = {output for output, _ in pairs}
        self.remaining = [output for output in store.outputs if output.name not in connected]

    def _connect(self, output: Output, name: str) -> None:
        wanted = unprotected_input(self.second, name).outputs[0]
        check_not_buffer(wanted, "which no output can feed")
        if name in self.feeds:
            raise InvalidArgumentError(f"io_map feeds the input {name!r} twice")
        if (output.type.dtype, output.type.rank) != (wanted.type.dtype, wanted.type.rank):
            raise InvalidArgumentError(
                f"type mismatch: the output {output.name!r} is {output.type}, "
                f"but the input {name!r} is {wanted.type}"
            )
        self.feeds[name] = output.value

    def run(self) -> list[Rename]:
        store, second, emission = self.store, self.second, self.second.program.emission()
        free_inputs = [node.name for node in second.inputs if node.name not in self.feeds]
        operators = [node.name for node in second.order]
        taken = {output.name for output in self.remaining}
        nodes = self._rename("input", free_inputs, store.nodes, second.nodes)
        nodes |= self._rename("node", operators, store.nodes, {*second.nodes, *nodes.values()})
        outputs = self._rename("output", [output.name for output in second.outputs], taken)
        baked = [name for name, value in second.constants.items() if not value.is_named_weight]
        constants = self._rename("constant", sorted(baked), store.constants, second.constants)
        sizes, checks = self._match_dims()
        if dims.is_late(*sizes.values()) and emission.graph.depth:
            raise FailedPreconditionError(
                "a size that depends on data cannot feed a dim of a graph that has bodies, "
                "branches or loops; inline its calls, or call both models in one traced function"
            )
        renamed = opened(emission.graph, (), free_numbers(store.late_sizes()))
        graph = substituted(renamed, self._take_weights(), sizes)

        def name_of(node: ir.Node) -> str | None:
            names = constants if isinstance(node.op, Constant | Weight) else nodes
            return names.get(emission.name_of(node) or "")

        operands = [
            self.feeds.get(node.name) or store.add_input(nodes[node.name], value.type).outputs[0]
            for node, value in zip(second.inputs, graph.parameters, strict=True)
        ]
        results = splice(store, graph, operands, name_of=name_of)
        store.program.open_copies(graph, emission)
        seeds = {nodes[name]: Seeds() for name in second.program.seeds}
        store.journal.set(store.program, "seeds", {**store.program.seeds, **seeds})
        for name in baked:
            if not second.constants[name].is_read:
                self._copy_unread(second.constants[name], constants[name])
        returned = zip(outputs.values(), results, graph.results, strict=True)
        new = [Output(name, returnable(value), made.type) for name, value, made in returned]
        store.set_outputs([*new, *self.remaining])
        layers = [self._moved(layer, nodes, outputs) for layer in second.cache_layers]
        store.journal.set(store, "cache_layers", (*store.cache_layers, *layers))
        if unknown := parameters_of(store.inputs).unknown_dims(*sizes.values()):
            raise InvalidArgumentError(
                f"after the merge, no input would tell the dim {unknown[0]!r}"
            )
        for check in checks:
            store.add_operator(CheckSizes.of(check), (), user_location())
        return self.renames

    def _rename(
        self,
        kind: _NameKind,
        names: Sequence[str],
        taken: Collection[str],
        reserved: Collection[str] = (),
    ) -> dict[str, str]:
        """The name that each of `names` gets. One that is not `taken` stays."""
        chosen, used = {}, set(names)
        for name in names:
            chosen[name] = free_name(name, taken, reserved, used) if name in taken else name
            used.add(chosen[name])
        self.renames += [Rename(kind, old, new) for old, new in chosen.items() if old != new]
        return chosen

    def _take_weights(self) -> dict[str, str]:
        """Makes the data of `second` known to this program. Gives the weights' new names."""
        program, other = self.store.program, self.second.program
        omitted = program.omitted_weights | other.omitted_weights
        program.journal.set(program, "omitted_weights", omitted)
        declared = other.weight_types()
        named = [name for name in declared if name not in other.snapshots]
        names = {}
        if named:
            own = program.weight_types()
            names = self._rename("constant", named, {*own, *self.store.constants})
            if program.weights is not None or other.weights is not None:
                sources = [(program.weights, {name: name for name in own}), (other.weights, names)]
                program.journal.set(program, "weights", _GatheredWeights(sources))
        for name in declared:
            if name in other.snapshots:
                names[name] = program.add_snapshot(other.snapshots[name])
        return {old: new for old, new in names.items() if old != new}

    def _match_dims(self) -> tuple[dict[str, Size], list[Check]]:
        """The size that replaces each dim of `second`, and the checks that are left to a run."""
        wanted = {name: self.second.nodes[name].outputs[0].type for name in self.feeds}
        sizes: dict[str, Size] = {}
        rules = Rules()
        for name, value in self.feeds.items():
            for size, given in zip(wanted[name].shape, value.type.shape, strict=True):
                if isinstance(size, Dim) and size.name and size.name not in sizes:
                    sizes[size.name] = given
                    reason = f"the dim {size.name!r} of the input {name!r} is out of its bounds"
                    rules.at_least(given, size.min or 0, reason)
                    rules.at_least(given if size.max is None else size.max, given, reason)
        others = {n: size for n, size in self.second.program.sizes().items() if n not in sizes}
        for old, new in self._rename("dim", list(others), self.store.program.sizes()).items():
            size = others[old]
            assert isinstance(size, Dim)
            sizes[old] = Dim(new, size.min or 0, size.max)
        for name, value in self.feeds.items():
            reason = f"type mismatch: {value.type} feeds the input {name!r}, of {wanted[name]}"
            rules.same_shape(value.type.shape, with_sizes(wanted[name], sizes).shape, reason)
        return sizes, rules.checks

    def _copy_unread(self, value: ValueRecord, name: str) -> None:
        source = value.source
        assert source is not None
        if isinstance(source, Weight):
            source = self.store.program.source_of(self.second.program.snapshots[source.weight_name])
        self.store.add_constant(source, name)

    def _moved(
        self, layer: CacheLayer, nodes: Mapping[str, str], outputs: Mapping[str, str]
    ) -> CacheLayer:
        return CacheLayer(
            free_name(layer.name, [own.name for own in self.store.cache_layers]),
            layer.attention and self.store.nodes.get(nodes.get(layer.attention.name, "")),
            tuple(nodes[name] for name in layer.input_names),
            tuple(outputs[name] for name in layer.output_names),
        )


class _GatheredWeights(LazyMapping[object]):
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
        super().__init__(self._places)

    def __getitem__(self, name: str) -> object:
        source, old = self._places[name]
        return source[old]
