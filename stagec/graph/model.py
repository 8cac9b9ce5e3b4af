"""`ModelGraph`, and the ways to get one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from stagec.compilation import stage
from stagec.errors import InvalidTypeError
from stagec.frontend.programs.staged import StagedGraph
from stagec.frontend.tensor import Tensor
from stagec.graph.access import GraphPart
from stagec.graph.bench import Benching
from stagec.graph.core.conversion import reachable_keys
from stagec.graph.core.names import distinct_names
from stagec.graph.core.program import (
    Program,
    as_handle,
    bound_weights,
    constant_data,
    weight_data,
    weight_types,
)
from stagec.graph.core.store import ValueRecord
from stagec.graph.edits import Edits
from stagec.graph.errors import NotFoundError
from stagec.graph.exporting import OnnxExporting
from stagec.graph.kv_cache import KVCaching
from stagec.graph.optimizer import Optimizing
from stagec.graph.pictures import Pictures
from stagec.graph.queries import Queries
from stagec.graph.views import Edge, Node, Value, dims_of, front_of
from stagec.ir.dims import by_form
from stagec.ir.dtypes import DType
from stagec.ir.ops import Weight
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.calling import trees
from stagec.runtime.weights.near_misses import near_misses
from stagec.support.collector import collector_paused


class ModelGraph(
    Contents, Queries, Edits, Optimizing, KVCaching, Benching, Pictures, OnnxExporting
):
    """A model to query, edit, optimize, finalize and run; or one of its bodies."""

    def __init__(self) -> None:
        """An empty graph, for `add_input` and `add_node` to fill."""
        self._own_store = _program_for(stage(lambda: (), "graph")()).entry
        self._own_store.front = self

    @staticmethod
    def from_staged(staged: StagedGraph, weights: Mapping[str, object] | None = None) -> ModelGraph:
        """A new graph of `staged`, unlike `staged.graph`, which is the same one each time."""
        if not isinstance(staged, StagedGraph):
            raise InvalidTypeError(f"a StagedGraph is needed, not {staged!r:.80}")
        bound = None if weights is None else bound_weights(staged, weights)
        program = _program_for(staged)
        program.weights = bound
        return front_of(program.entry)

    def copy(self) -> ModelGraph:
        """A model with the same names and weights, which is edited apart, and is not finalized."""
        self._check_is_entry("copy()")
        with self._program.guard.reading("copy()"):
            return front_of(self._program.copy().entry)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> ModelGraph:
        return self.copy()


def trace(
    fn: Callable[..., Any],
    *specs: Any,
    weights: Mapping[str, object] | None = None,
    name: str | None = None,
    allow_subgraphs: bool = True,
) -> ModelGraph:
    """The graph of `fn` on arguments of these specs, as `compilation.stage` takes them."""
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


if TYPE_CHECKING:
    pass

Slot: TypeAlias = tuple[str, DType, tuple[int, ...]]


class Contents(GraphPart):
    """The plain accessors of `ModelGraph`."""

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
            return [Node(record) for record in self._index.nodes]

    def node(self, name: str) -> Node:
        """The node with this name. Raises `NotFoundError`, a `KeyError`, if there is none."""
        return Node(self._store.nodes[_known(name, self._store.nodes, "node")])

    def edges(self) -> list[Edge]:
        """Every edge, sorted by source name, source port, destination name and port."""
        index, nodes = self._index, self.nodes()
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
        """The constant or the node's output with this name, or else what that output returns."""
        store = self._store
        values: dict[str, ValueRecord] = {output.name: output.value for output in store.outputs}
        values |= {value.name: value for node in store.nodes.values() for value in node.outputs}
        values |= store.constants
        return Value(values[_known(name, values, "value")])

    def constants(self) -> dict[str, Tensor]:
        """The data of the constants and bound weights, by name. A write to it changes only a copy.

        A model also lists the weights that its bodies read, under their full names. Those of
        captured arrays and outlined constants start with "#".
        """
        found = {name: constant_data(value) for name, value in self._store.constants.items()}
        if self._store.is_entry:
            sources = (value.source for value in self._store.constants.values())
            own = {source.weight_name for source in sources if isinstance(source, Weight)}
            rest = weight_types(self._program).keys() - own - found.keys()
            found |= {name: weight_data(self._program, name) for name in rest}
        return {name: as_handle(data) for name, data in sorted(found.items()) if data is not None}

    def weights(self) -> dict[str, TensorType]:
        """The type of each named weight that the graph reads, bound or not."""
        return self.staged().weights

    def bodies(self) -> list[ModelGraph]:
        """Every body, branch and loop that this graph runs, directly or not, callees first."""
        program = self._program
        keys = list(reachable_keys(program, self._store.key))[:-1]
        return [front_of(program.open(key)) for key in keys]

    def staged(self) -> StagedGraph:
        """The graph as it is now, to print, save or compile. Later edits do not change it."""
        with self._program.guard.reading("staged()"):
            return self._program.staged(self._store)

    @property
    def module(self) -> Any:
        """The graph as it is now, as a verified `mlir.ir.Module`."""
        return self.staged().module

    def __str__(self) -> str:
        return str(self.staged())

    def __repr__(self) -> str:
        store = self._own_store
        counts = f"{len(store.inputs)} inputs, {len(store.outputs)} outputs"
        return f"<ModelGraph {store.name!r}: {len(store.nodes)} nodes, {counts}>"


def _known(name: str, names: Mapping[str, object], kind: str) -> str:
    if isinstance(name, str) and name in names:
        return name
    # Callers also ask just to learn whether a name is taken, so a miss must stay cheap.
    is_cheap = isinstance(name, str) and len(names) <= 1000
    similar = near_misses([name], sorted(names))[name] if is_cheap else ()
    hint = f"; did you mean {' or '.join(map(repr, similar))}?" if similar else ""
    raise NotFoundError(f"the graph has no {kind} named {name!r}{hint}")
