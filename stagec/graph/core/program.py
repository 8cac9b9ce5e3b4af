"""A whole editable program: the stores of its entry and its bodies, its weights and its device.

The ops of calls, branches and loops name a body by a key, which is an immutable graph. A body gets
a store only when it is opened. From then on the store has its contents, and the key may be
outdated.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from stagec.errors import InternalError, StagecError
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tensor import Tensor, concrete
from stagec.frontend.tracing.capture import LARGEST_CONSTANT
from stagec.graph.core.conversion import Emission, Namer, current_ops, load, reachable_keys, reload
from stagec.graph.core.kv_buffers import KVCache
from stagec.graph.core.seeds import Seeds
from stagec.graph.core.store import NodeRecord, Store, ValueRecord
from stagec.graph.core.transactions import Guard, Journal
from stagec.graph.errors import FailedPreconditionError
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array
from stagec.ir.graph import Graph, Module
from stagec.ir.ops import SNAPSHOT_PREFIX, Constant, Weight
from stagec.ir.types import TensorType
from stagec.ir.weights import Visible, by_full_name, declared_weights, weights_of
from stagec.runtime.arrays.host import dense
from stagec.runtime.calling.signature import Signature
from stagec.runtime.cuda.streams import Stream
from stagec.runtime.weights.checks import as_array, check_weights, fixed
from stagec.support.process import collector_paused

#: Unused snapshots are not looked for until edits have added at least this many bytes.
_LEAST_ALLOWANCE = 4 << 20


class OtherGraphs(Protocol):
    """The graphs of a loaded model for the runs that the first one cannot serve."""

    #: The inputs that the first graph holds as constants, but that a run may be given.
    names: frozenset[str]

    def run(
        self, program: Program, inputs: Mapping[str, Any], failure: StagecError | None = None
    ) -> list[Any]:
        """The outputs of a run that has one of `names`, or else has ended in `failure`."""


class Program:
    """A whole editable program. Every change to it is made in a transaction of its journal."""

    def __init__(
        self,
        module: Module,
        signature: Signature,
        input_names: Sequence[str],
        output_names: Sequence[str],
        name_of: Namer | None = None,
    ) -> None:
        self.journal, self.guard = Journal(), Guard()
        self.device, self.allow_subgraphs = module.device, module.allow_subgraphs
        #: Where its runs are queued, if not on the current stream.
        self.stream: Stream | None = None
        self.kv_cache: KVCache | None = None
        #: The inputs that a run feeds with a new seed, by name.
        self.seeds: Mapping[str, Seeds] = {}
        self.other_graphs: OtherGraphs | None = None
        #: What `finalize` has made.
        self.compiled: CompiledFunction | None = None
        #: The data of the named weights, read only when it is looked up. None until it is bound.
        self.weights: Mapping[str, object] | None = None
        #: Weights that the program does not read, as it has taken each for one number throughout.
        self.folded_weights: Mapping[str, int] = {}
        self.snapshots, self.omitted_weights = dict(module.snapshots), module.omitted_weights
        #: The bytes that edits may add to `snapshots` before the unused ones are looked for.
        self.snapshot_allowance = _LEAST_ALLOWANCE
        #: The bodies that have been opened, by key. The others are still just their keys.
        self.bodies: dict[Graph, Store] = {}
        self.entry = Store(self, module.entry)
        with collector_paused():
            load(self.entry, input_names, output_names, name_of)
        self._module, self._signature = module, signature
        self._first_interface = self._interface()
        self._emission: Emission | None = None

    def opened(self, key: Graph) -> Store | None:
        """The store of the graph with this key, if it has one yet."""
        return self.entry if key is self.entry.key else self.bodies.get(key)

    def open(
        self, key: Graph, original: Store | None = None, name_of: Namer | None = None
    ) -> Store:
        """The store of the body with this key. A new one takes the names of `original`."""
        store = self.opened(key)
        if store is None:
            store = Store(self, key)
            inputs = [f"input_{position}" for position in range(len(key.parameters))]
            outputs = [f"output_{position}" for position in range(len(key.results))]
            if original is not None:
                inputs, outputs = original.names
            # The guard keeps out other threads' edits, which the journal would not record now.
            with self.guard.reading("opening a body"), self.journal.suspended(), collector_paused():
                load(store, inputs, outputs, name_of)
            store, self._emission = self.bodies.setdefault(key, store), None
        return store

    def open_copies(self, entry: Graph, emission: Emission) -> None:
        """Opens the bodies of `entry` that are copies from another program, with its names."""
        for graph in list(entry.reachable())[:-1]:
            if original := emission.store_of(graph):
                self.open(graph, original, emission.name_of)

    def stores(self) -> list[Store]:
        """The entry and every body that it runs, all opened, callees first."""
        return [self.open(key) for key in list(reachable_keys(self.entry))]

    def remove_dead(self) -> None:
        """Removes what no output, write or check depends on, from every graph."""
        for store in self.stores():
            store.remove_dead()

    def sites_of(self, body: Store) -> list[NodeRecord]:
        """The calls, branches and loops that run `body`, in any graph of the program."""
        return [node for store in self.stores() for node in store.order if body.key in node.bodies]

    def sizes(self) -> dict[str, Size]:
        """The named dims to which the inputs give a value, with their bounds."""
        shapes = (node.outputs[0].type.shape for node in self.entry.inputs)
        symbols = dims.symbols(*(size for shape in shapes for size in shape))
        return {name: dims.from_atom(atom) for name, atom in symbols.items()}

    def with_seeds(self, arguments: list[Any]) -> list[Any]:
        """`arguments`, which has one for each other input, with the next seeds in their places."""
        if not self.seeds:
            return arguments
        given, seeds = iter(arguments), self.seeds
        return [seeds[n.name].draw() if n.name in seeds else next(given) for n in self.entry.inputs]

    def weight_types(self) -> dict[str, TensorType]:
        """The type of every weight that the program reads now, by full name. Nothing is emitted."""
        declared: dict[Graph, Visible] = {}
        for key in reachable_keys(self.entry):
            declared[key] = weights_of(current_ops(self.entry, key), declared)
        return by_full_name(declared[self.entry.key])

    def weight_data(self, name: str) -> Array | None:
        """The data of the weight with this full name, if it is bound."""
        if name in self.snapshots:
            return self.snapshots[name]
        if self.weights is None or name not in self.weights:
            return None
        return as_array(name, self.weights[name])

    def source_of(self, frozen: Array) -> Constant | Weight:
        """The op that gives `frozen`, an array that nobody writes. A large one is not copied."""
        if frozen.nbytes <= LARGEST_CONSTANT:
            return Constant.of(frozen)
        return Weight(self.add_snapshot(frozen), TensorType(frozen.dtype, frozen.shape), False)

    def add_snapshot(self, frozen: Array) -> str:
        """Keeps `frozen` as an unnamed weight, and gives the name that ops know it by."""
        names = (f"{SNAPSHOT_PREFIX}{number}" for number in itertools.count(len(self.snapshots)))
        name = next(name for name in names if name not in self.snapshots)
        self.snapshot_allowance -= frozen.nbytes
        self.journal.put(self.snapshots, name, frozen)
        return name

    def drop_unused_snapshots(self) -> None:
        """Frees the data of replaced constants, once the snapshots have doubled in size.

        It visits the whole program, which would cost too much after every edit.
        """
        if self.snapshot_allowance >= 0:
            return
        stores = self.entry, *self.bodies.values()
        held = (value.source for store in stores for value in store.constants.values())
        used = {op.weight_name for op in held if isinstance(op, Weight)}
        for name in self.snapshots.keys() - used - self.weight_types().keys():
            self.journal.delete(self.snapshots, name)
        kept = sum(data.nbytes for data in self.snapshots.values())
        self.snapshot_allowance = max(kept, _LEAST_ALLOWANCE)

    def emission(self) -> Emission:
        """The program as immutable graphs. They are kept until the next change."""
        if self._emission is None or self._emission.revision != self.journal.revision:
            with collector_paused():
                self._emission = Emission(self.entry)
        return self._emission

    def staged(self, root: Store | None = None, *, is_flat: bool = False) -> StagedGraph:
        """The present state of the entry, or of the body `root` as an entry.

        It is called like the traced function for as long as it has that one's inputs and outputs.
        After that, or if `is_flat`, it takes the inputs by position or name, and gives a tuple.
        """
        root, graph = root or self.entry, self._module.entry
        if not root.is_entry:
            graph = Emission(root).graph
            if graph.size_parameters:
                raise FailedPreconditionError(
                    f"the body {root.name!r} takes sizes that depend on its caller's data, so it "
                    "cannot stand alone; use the whole model"
                )
            graph.size_results = ()
        elif self.journal.revision:
            graph = self.emission().graph
        signature = self._signature
        if is_flat or not root.is_entry or self._interface() != self._first_interface:
            signature = Signature.named([node.name for node in root.inputs], len(root.outputs))
        declared = declared_weights(graph)
        module = replace(
            self._module,
            entry=graph,
            signature=signature.to_json(),
            device=self.device,
            snapshots={name: data for name, data in self.snapshots.items() if name in declared},
            omitted_weights=self.omitted_weights,
        )
        return StagedGraph(module, signature)

    def copy(self) -> Program:
        """A program with the same contents and names, which shares only immutable things."""
        staged, emission, entry = self.staged(), self.emission(), self.entry
        module = replace(staged._program, entry=emission.graph)
        copy = Program(module, staged._signature, *entry.names, emission.name_of)
        copy.weights, copy.stream = self.weights, self.stream
        copy.other_graphs, copy.guard.is_edited = self.other_graphs, self.guard.is_edited
        copy.kv_cache = self.kv_cache and KVCache(self.kv_cache.layout)
        copy.seeds = {name: Seeds() for name in self.seeds}
        copy.open_copies(emission.graph, emission)
        copy.snapshots, copy.folded_weights = dict(self.snapshots), self.folded_weights
        for key, graph in emission.graphs.items():
            if (original := self.opened(key)) and (store := copy.opened(graph)):
                store.copy_annotations(original)
        copy.entry.cache_layers = tuple(
            layer._replace(attention=layer.attention and copy.entry.nodes.get(layer.attention.name))
            for layer in entry.cache_layers
        )
        return copy

    def apply_pass(self, run: Callable[[Graph], Graph]) -> bool:
        """Replaces the program by what a compiler pass makes of it. Tells whether that differs.

        The nodes, constants and bodies that survive keep their names and their views.
        """
        emission = self.emission()
        with collector_paused():
            old, new = emission.graph, run(emission.graph)
            graphs = list(new.reachable())
            if new is old or (new.digest == old.digest and len(graphs) == len(emission.graphs)):
                return False
            if not _same_interface(old, new):
                raise InternalError("a pass changed the types of the program's inputs or outputs")
            with self.journal.transaction():
                bodies = self._surviving_bodies(graphs[:-1], emission)
                for graph, store in [*bodies.items(), (new, self.entry)]:
                    reload(store, graph, emission.origin_of)
                    self.journal.set(store, "key", graph)
                self.journal.set(self, "bodies", bodies)
        return True

    def _surviving_bodies(self, graphs: Sequence[Graph], emission: Emission) -> dict[Graph, Store]:
        """Pairs each opened body with the first graph that comes from it and has its types."""
        successors: dict[Store, Graph] = {}
        for graph in graphs:
            store = emission.store_of(graph)
            if store is not None and _same_interface(emission.graphs[store.key], graph):
                successors.setdefault(store, graph)
        return {graph: store for store, graph in successors.items()}

    def _interface(self) -> object:
        entry = self.entry
        return [(n, n.name) for n in entry.inputs], [(o.name, o.type) for o in entry.outputs]


def _same_interface(first: Graph, second: Graph) -> bool:
    def types(graph: Graph) -> object:
        return [[value.type for value in side] for side in (graph.parameters, graph.results)]

    return types(first) == types(second)


def bound_weights(staged: StagedGraph, given: Mapping[str, object]) -> Mapping[str, object]:
    """`given`, checked, and safe from later writes. A checkpoint's data stays unread."""
    weights = fixed(given)
    check_weights(staged.weights, weights, staged._program.omitted_weights)  # It looks each up.
    return weights


def constant_data(value: ValueRecord) -> Array | None:
    """What a constant holds. None for a body's placeholder, whose data differs between calls."""
    source = value.source
    if not isinstance(source, Weight):
        return None if source is None else source.evaluate()
    if source.is_placeholder and not value.store.is_entry:
        return None
    return value.store.program.weight_data(source.weight_name)


def read_only_tensor(array: Array) -> Tensor:
    """A tensor over `array`, which copies it before any write."""
    view = dense(array).view()
    view.flags.writeable = False
    return concrete(view)
