"""`ModelGraph`, and the ways to get one.

Most methods are plain functions that take the graph first. The class body lists them by topic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeAlias

from stagec.compilation import stage
from stagec.frontend.compiled import CompiledFunction
from stagec.frontend.staged import StagedGraph
from stagec.frontend.tensor import Tensor
from stagec.graph import exporting, kv_cache, optimizer, running, timing
from stagec.graph.access import program_of
from stagec.graph.core.conversion import reachable_keys
from stagec.graph.core.names import distinct_names
from stagec.graph.core.program import Program, bound_weights, constant_data, read_only_tensor
from stagec.graph.core.store import Store, ValueRecord
from stagec.graph.edits import bodies as body_edits
from stagec.graph.edits import interface, merging, replacing
from stagec.graph.edits import nodes as node_edits
from stagec.graph.errors import InvalidArgumentError, NotFoundError, check_type
from stagec.graph.pictures import formats
from stagec.graph.queries import cuts, dominance, orders, paths, search, structure, walks
from stagec.graph.queries.index import Index, index_of
from stagec.graph.views import Edge, Node, Record, Value, dims_of, graph_of
from stagec.ir.dims import by_form
from stagec.ir.dtypes import DType
from stagec.ir.ops import Weight
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.calling import trees
from stagec.runtime.weights.checks import near_misses
from stagec.support.process import collector_paused

Slot: TypeAlias = tuple[str, DType, tuple[int, ...]]


def _comparing_dims_by_form(cls: type[ModelGraph]) -> type[ModelGraph]:
    """Keeps a trace that calls a public method from treating the graph's dims as its own."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType) and not name.startswith("_"):
            setattr(cls, name, by_form(member))
    return cls


@_comparing_dims_by_form
class ModelGraph:
    """A model to query, edit, optimize, finalize and run; or one of the bodies of a model.

    `trace`, `staged.graph`, `from_staged` and `stagec.onnx.load` give the graph of a program.
    `ModelGraph()` is an empty one, for `add_input` and `add_node` to fill.

    A call is one node; to look inside, use `node.body`. Weights are constants, which are read
    without an edge. `x * x` has two parallel edges. No query recurses, so depth is no limit. A
    function that is given to a query may query the graph too, and its exceptions come through
    unchanged.

    An edit costs what it changes, not a copy of the graph. If it raises, the graph is as it was.
    The reads and writes of a state buffer cannot be added, removed or rewired.

    An argument of the wrong type raises `TypeError`, and any other bad one, such as a stale view or
    one of another graph, raises `InvalidArgumentError`. `FailedPreconditionError` is raised for an
    edit of a finalized graph, and for one during a run, a query or another thread's edit. It is
    also raised for a query, `copy` or `staged` during another thread's edit.
    """

    _own_store: Store
    _index: Index | None = None

    def __init__(self) -> None:
        self._own_store = _program_for(stage(lambda: (), "graph")()).entry
        self._own_store.view = self

    @staticmethod
    def from_staged(staged: StagedGraph, weights: Mapping[str, object] | None = None) -> ModelGraph:
        """A new graph of `staged` at each call, whereas `staged.graph` is always the same one.

        `weights` are bound as by `bind_weights`.
        """
        check_type(staged, StagedGraph, "staged")
        program = _program_for(staged)
        program.weights = None if weights is None else bound_weights(staged, weights)
        return model_of(program)

    # Finding nodes.
    find_nodes = search.find_nodes
    find_nodes_by_name = search.find_nodes_by_name
    find_pattern = search.find_pattern

    # Walks, which cost only what they reach.
    walk = walks.walk
    visit = walks.visit
    ancestors = walks.ancestors
    descendants = walks.descendants
    edges_between = walks.edges_between
    would_create_cycle = walks.would_create_cycle

    # Paths.
    has_path = paths.has_path
    count_paths = paths.count_paths
    find_paths_to = paths.find_paths_to
    all_simple_paths = paths.all_simple_paths
    all_simple_edge_paths = paths.all_simple_edge_paths
    shortest_path = paths.shortest_path
    critical_path = paths.critical_path

    # Structure.
    producer_cone = structure.producer_cone
    consumer_cone = structure.consumer_cone
    between = structure.between
    is_convex = structure.is_convex
    lowest_common_ancestors = structure.lowest_common_ancestors
    weakly_connected_components = structure.weakly_connected_components
    find_cycle = structure.find_cycle
    to_networkx = structure.to_networkx
    dominators = dominance.dominators
    post_dominators = dominance.post_dominators
    region = dominance.region
    split_points = dominance.split_points
    merge_point = dominance.merge_point
    min_value_cut = cuts.min_value_cut

    # Layers and orders.
    depths = orders.depths
    layers = orders.layers
    topological_generations = orders.topological_generations
    topological_order = orders.topological_order
    random_topological_order = orders.random_topological_order
    is_topological_order = orders.is_topological_order

    # Edits.
    add_node = node_edits.add_node
    add_constant = node_edits.add_constant
    remove_node = node_edits.remove_node
    rename_node = node_edits.rename_node
    set_input = node_edits.set_input
    set_constant_input = node_edits.set_constant_input
    replace_all_uses_with = node_edits.replace_all_uses_with
    bypass_node = node_edits.bypass_node
    insert = replacing.insert
    replace = replacing.replace
    add_input = interface.add_input
    remove_input = interface.remove_input
    rename_input = interface.rename_input
    add_output = interface.add_output
    remove_output = interface.remove_output
    rename_output = interface.rename_output
    call_sites = body_edits.call_sites
    inline_call = body_edits.inline_call
    unshare_body = body_edits.unshare_body
    merge = merging.merge

    # Optimizing.
    optimize = optimizer.optimize
    default_transforms = optimizer.default_transforms

    # Running.
    bind_weights = running.bind_weights
    finalize = running.finalize
    to = running.to
    run = running.run
    shape_domains = running.shape_domains
    input_shape_domain = running.input_shape_domain
    validate_shapes = running.validate_shapes
    bench = timing.bench
    kv_cache_info = kv_cache.kv_cache_info
    attach_kv_cache = kv_cache.attach_kv_cache
    reset_kv_cache = kv_cache.reset_kv_cache

    # Writing files.
    export_onnx = exporting.export_onnx
    visualize = formats.visualize
    _repr_svg_ = formats.notebook_svg

    # What the graph holds.

    @property
    def name(self) -> str:
        """The name of the traced function, or of the body."""
        return self._store.name

    @property
    def device(self) -> DeviceRef:
        """Where the graph runs."""
        return self._program.device

    def is_finalized(self) -> bool:
        """Whether `finalize()` has run."""
        return self._program.guard.is_finalized

    def nodes(self) -> list[Node]:
        """The inputs, then the operators in execution order."""
        with collector_paused():
            return index_of(self).views()

    def node(self, name: str) -> Node:
        """The node with this name. Raises `NotFoundError` if there is none."""
        return Node(_look_up(name, self._store.nodes, "node"))

    def edges(self) -> list[Edge]:
        """Every edge, sorted by source name, source port, destination name and port."""
        index, nodes = index_of(self), self.nodes()
        with collector_paused():
            return [
                Edge(nodes[src], src_port, nodes[dst], dst_port)
                for number in index.name_order
                for src, src_port, dst, dst_port in index.out_links[number]
            ]

    def input_names(self) -> list[str]:
        """The names of the inputs, in the order in which `run` takes them."""
        return [node.name for node in self._store.fed_inputs]

    def output_names(self) -> list[str]:
        """The names of the outputs, in the order in which `run` gives them."""
        return [output.name for output in self._store.outputs]

    def inputs(self) -> list[Slot]:
        """The name, dtype and dims of each input. A dynamic dim is -1."""
        values = (node.outputs[0] for node in self._store.fed_inputs)
        return [(value.name, value.type.dtype, dims_of(value.type)) for value in values]

    def outputs(self) -> list[Slot]:
        """The name, dtype and dims of each output. A dynamic dim is -1."""
        return [(name, type.dtype, dims_of(type)) for name, _, type in self._store.outputs]

    def output_values(self) -> list[Value]:
        """The value that each output returns."""
        return [Value(output.value) for output in self._store.outputs]

    def value(self, name: str) -> Value:
        """The constant or the node's output with this name, or else what that graph output returns.

        Raises `NotFoundError` if there is none.
        """
        store = self._store
        values: dict[str, ValueRecord] = {output.name: output.value for output in store.outputs}
        values |= {value.name: value for node in store.nodes.values() for value in node.outputs}
        values |= store.constants
        return Value(_look_up(name, values, "value"))

    def constants(self) -> dict[str, Tensor]:
        """A copy of the data of each constant and bound weight, by name.

        A model also lists the weights that its bodies read, under their full names. The names of
        captured arrays and outlined constants start with `#`.
        """
        found = {name: constant_data(value) for name, value in self._store.constants.items()}
        if self._store.is_entry:
            sources = (value.source for value in self._store.constants.values())
            own = {source.weight_name for source in sources if isinstance(source, Weight)}
            rest = self._program.weight_types().keys() - own - found.keys()
            found |= {name: self._program.weight_data(name) for name in rest}
        return {
            name: read_only_tensor(data) for name, data in sorted(found.items()) if data is not None
        }

    def weights(self) -> dict[str, TensorType]:
        """The type of each named weight that the graph reads, bound or not."""
        return self.staged().weights

    def bodies(self) -> list[ModelGraph]:
        """Every body, branch and loop that this graph runs, directly or not, callees first."""
        *keys, _ = reachable_keys(self._store)
        return [graph_of(self._program.open(key)) for key in keys]

    def staged(self) -> StagedGraph:
        """The graph as it is now, to print, save or compile. Later edits do not change it."""
        with self._program.guard.reading("staged()"):
            return self._program.staged(self._store)

    @property
    def module(self) -> Any:
        """The graph as it is now, as a verified `mlir.ir.Module`."""
        return self.staged().module

    @property
    def compiled(self) -> CompiledFunction:
        """The callable that `finalize` made, with its `stats`, `profile` and `export`.

        It gives a tuple of the outputs. Before `finalize`, this raises `FailedPreconditionError`.
        """
        return running.compiled_function(self)

    @property
    def kv_cache_length(self) -> int:
        """How many positions the attached KV cache holds."""
        return kv_cache.attached_cache(self).length

    def copy(self) -> ModelGraph:
        """An independent model with the same names, which is not finalized. Only data is shared."""
        program = program_of(self, "copy()")
        with program.guard.reading("copy()"):
            return model_of(program.copy())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> ModelGraph:
        return self.copy()

    def __str__(self) -> str:
        return str(self.staged())

    def __repr__(self) -> str:
        store = self._own_store
        counts = f"{len(store.inputs)} inputs, {len(store.outputs)} outputs"
        return f"<ModelGraph {store.name!r}: {len(store.nodes)} nodes, {counts}>"

    @staticmethod
    def _over(store: Store) -> ModelGraph:
        """Makes the graph of a store that has none yet."""
        graph = store.view = object.__new__(ModelGraph)
        graph._own_store = store
        return graph

    @property
    def _store(self) -> Store:
        store = self._own_store
        if not store.is_live:
            raise InvalidArgumentError(
                f"the body {store.name!r} is no longer part of its model, since a transform "
                "replaced it; take the body from one of its calls again"
            )
        return store

    @property
    def _program(self) -> Program:
        return self._store.program


def model_of(program: Program) -> ModelGraph:
    """Makes the `ModelGraph` of a new program."""
    return ModelGraph._over(program.entry)


def trace(
    fn: Callable[..., Any],
    *specs: Any,
    weights: Mapping[str, object] | None = None,
    name: str | None = None,
    allow_subgraphs: bool = True,
) -> ModelGraph:
    """The graph of `fn` on arguments of these specs, as `compilation.stage` takes them.

    `weights` are bound as by `ModelGraph.bind_weights`. The graph has the name of `fn`, unless
    `name` is given. With `allow_subgraphs=False`, bodies are inlined and repeated blocks stay
    apart.

    An input is named after its argument, an output after its key or as `output_0`, and an operator
    as `Relu_3`.
    """
    return ModelGraph.from_staged(stage(fn, name, allow_subgraphs)(*specs), weights)


@by_form
def _program_for(staged: StagedGraph) -> Program:
    signature = staged._signature
    inputs, outputs = map(distinct_names, (signature.paths, _output_names(signature.result)))
    return Program(staged._program, signature, inputs, outputs)


def _output_names(result: trees.Tree) -> list[str]:
    """The keys of a dict or the fields of a record, and otherwise `output_0` and so on."""
    if isinstance(result, trees.Branch) and result.keys:
        keys = [key.value for key in result.keys]
        if all(isinstance(key, str) and key for key in keys):
            pairs = zip(result.children, keys, strict=True)
            return [path for child, key in pairs for path in trees.leaf_paths(child, str(key))]
    return [f"output_{position}" for position, _ in enumerate(trees.leaf_paths(result, ""))]


def _look_up(name: str, names: Mapping[str, Record], kind: str) -> Record:
    if isinstance(name, str) and name in names:
        return names[name]
    # Callers also ask just to learn whether a name is taken, so a miss must stay cheap.
    is_cheap = isinstance(name, str) and len(names) <= 1000
    similar = near_misses([name], sorted(names))[name] if is_cheap else ()
    hint = f"; did you mean {' or '.join(map(repr, similar))}?" if similar else ""
    raise NotFoundError(f"the graph has no {kind} named {name!r}{hint}")
