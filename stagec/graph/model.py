"""`ModelGraph`, and the ways to get one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stagec.compilation import stage
from stagec.errors import InvalidTypeError
from stagec.frontend.programs.staged import StagedGraph
from stagec.graph.bench import Benching
from stagec.graph.contents import Contents
from stagec.graph.core.names import distinct_names
from stagec.graph.core.program import Program, bound_weights
from stagec.graph.edits import Edits
from stagec.graph.exporting import OnnxExporting
from stagec.graph.kv_cache import KVCaching
from stagec.graph.optimizer import Optimizing
from stagec.graph.pictures import Pictures
from stagec.graph.queries import Queries
from stagec.graph.views import front_of
from stagec.ir.dims import by_form
from stagec.runtime.calling import trees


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
