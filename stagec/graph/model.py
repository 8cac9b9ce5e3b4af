"""`ModelGraph`, and the ways to get one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagec.compilation import stage
from stagec.errors import InvalidTypeError
from stagec.frontend.programs.staged import StagedGraph
from stagec.graph.contents import Contents
from stagec.graph.core.data import bound_weights
from stagec.graph.core.loading import Namer
from stagec.graph.core.program import Program
from stagec.graph.core.records import free_name
from stagec.graph.core.store import Store
from stagec.graph.edits import Edits
from stagec.graph.errors import InvalidArgumentError
from stagec.graph.exporting import OnnxExporting
from stagec.graph.kv_cache.attaching import KVCaching
from stagec.graph.optimizing.driver import Optimizing
from stagec.graph.pictures import Pictures
from stagec.graph.queries import Queries
from stagec.graph.serving.bench import Benching
from stagec.runtime.calling import trees
from stagec.runtime.weights.checks import check_weights


class ModelGraph(
    Contents, Queries, Edits, Optimizing, KVCaching, Benching, Pictures, OnnxExporting
):
    """A model to query, edit, optimize, finalize and run; or one of its bodies."""

    def __init__(self, store: Store | None = None) -> None:
        """Without an argument, an empty graph for `add_input` and `add_node` to fill."""
        if store is None:
            store = trace(lambda: (), name="graph")._store
        elif not isinstance(store, Store):
            raise InvalidTypeError("a ModelGraph comes from trace(fn, *specs) or staged.graph")
        self._own_store, store.front = store, self

    @staticmethod
    def from_staged(
        staged: StagedGraph,
        weights: Mapping[str, object] | None = None,
        *,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        name_of: Namer | None = None,
    ) -> ModelGraph:
        """A new graph of `staged`. `name_of` may name the nodes of `staged.program.entry`."""
        if not isinstance(staged, StagedGraph):
            raise InvalidTypeError(f"a StagedGraph is needed, not {staged!r:.80}")
        signature = staged.signature
        inputs = _names(input_names, signature.paths, "input")
        outputs = _names(output_names, _output_names(signature.result), "output")
        program = Program(staged.program, signature, inputs, outputs, name_of)
        if weights is not None:
            check_weights(staged.weights, weights)
            program.weights = weights
        return ModelGraph(program.entry)

    def copy(self) -> ModelGraph:
        """A model with the same names and weights, which is edited apart, and is not finalized."""
        self._check_is_entry("copy()")
        with self._program.guard.reading("copy()"):
            return ModelGraph(self._program.copy().entry)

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
    staged = stage(fn, name, allow_subgraphs)(*specs)
    bound = None if weights is None else bound_weights(staged.weights, weights)
    return ModelGraph.from_staged(staged, bound)


def _output_names(result: trees.Tree) -> list[str]:
    """The keys of a dict or the fields of a record, and otherwise `output_0` and so on."""
    if isinstance(result, trees.Branch) and result.keys:
        keys = [key.value for key in result.keys]
        if all(isinstance(key, str) and key for key in keys):
            pairs = zip(result.children, keys, strict=True)
            return [path for child, key in pairs for path in trees.leaf_paths(child, str(key))]
    return [f"output_{position}" for position, _ in enumerate(trees.leaf_paths(result, ""))]


def _names(given: Sequence[str] | None, default: Sequence[str], kind: str) -> list[str]:
    if given is None:
        distinct: dict[str, None] = {}
        for name in default:
            distinct[free_name(name, distinct)] = None
        return list(distinct)
    if len(given) != len(default) or len(set(given)) != len(given) or not all(given):
        raise InvalidArgumentError(
            f"{len(default)} distinct, non-empty {kind} names are needed, not {list(given)}"
        )
    return list(given)
