"""One step of a recurrent cell as a graph of scalars, which a kernel evaluates on vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stagec.compiler.codegen.builder.values import Val
from stagec.compiler.codegen.common.elemental import Elements
from stagec.compiler.codegen.common.indexer import Indexer
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.ops.cells import Recurrent
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType


class Cell:
    """The values that a step of `op` takes, and those that it makes of them."""

    def __init__(self, op: Recurrent, dtype: DType) -> None:
        graph = Graph("cell")

        def parameters(count: int, dtype: DType = dtype) -> list[Term]:
            values = [graph.add_parameter(TensorType(dtype, ())) for _ in range(count)]
            return [Term(lambda op, inputs: graph.add(op, inputs).output, x) for x in values]

        inputs, products = parameters(op.facts.gates), parameters(op.facts.gates)
        state, vectors = parameters(op.facts.states), parameters(op.vector_count)
        (runs,) = parameters(1, DType.bool)
        new, gates = op.advance(inputs, state, vectors, lambda hidden, gates: products)
        results = op.only_where(runs, new, state) if op.has_lengths else [new[0], *new]
        self.inputs, self.products = _values(inputs), _values(products)
        self.state, self.vectors, self.runs = _values(state), _values(vectors), runs.value
        #: The activated gates by their numbers, each after those that it depends on.
        self.gates = {number: gate.value for number, gate in gates.items()}
        #: The step's output, and then the next state.
        self.results = _values(results)


def _values(terms: Sequence[Term]) -> list[Value]:
    return [term.value for term in terms]


def evaluate(
    indexer: Indexer, wanted: Sequence[Value], loaders: Mapping[Value, Callable[[], Val]]
) -> list[Val]:
    """The `wanted` values of a cell. Of those that have `loaders`, it loads the ones it needs."""
    elements, waiting, seen = Elements(indexer, {}), list(wanted), set(wanted)
    for value in waiting:
        if value in loaders:
            elements.given[value] = loaders[value]()
        else:
            waiting += [x for x in dict.fromkeys(value.operands) if x not in seen]
            seen.update(value.operands)
    return [elements.at(value, ()) for value in wanted]
