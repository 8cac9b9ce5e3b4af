"""A NumPy interpreter of graphs: what a module means, without the compiler."""

import numpy as np

from stagec.errors import OutOfRangeError
from stagec.ir import dims
from stagec.ir.dims import Dim
from stagec.ir.graph import Node, Value
from stagec.ir.op import Composite
from stagec.ir.ops import (
    Call,
    CheckSizes,
    Cond,
    MatMul,
    ReadSize,
    ScoreStep,
    StreamedAttention,
    Weight,
)
from stagec.ir.ops.terms import Term
from stagec.ir.types import TensorType
from stagec.ir.weights import WeightName


def interpret(module, arrays, weights=None):
    """The results of `module` for one array per parameter. Buffers are written in place."""
    arrays = [np.asarray(array) for array in arrays]
    sizes = {
        size.name: actual
        for parameter, array in zip(module.entry.parameters, arrays, strict=True)
        for size, actual in zip(parameter.shape, array.shape, strict=True)
        if isinstance(size, Dim) and size.name
    }
    interpreter = _Interpreter(sizes, {**module.snapshots, **(weights or {})})
    return [np.array(result) for result in interpreter.run(module.entry, arrays, ())]


class _Interpreter:
    def __init__(self, sizes, weights):
        self.sizes, self.weights = sizes, weights

    def call(self, op, graph, sizes, arrays, sites):
        """The results and the size results of a graph that `op` runs."""
        seen = {k: v for k, v in self.sizes.items() if not (op.is_scope and dims.is_late_name(k))}
        inner = _Interpreter(seen, self.weights)
        inner.define(graph.size_parameters, sizes)
        return inner.run(graph, arrays, (op, *sites)), list(map(inner.size, graph.size_results))

    def define(self, symbols, values):
        for symbol, value in zip(symbols, values, strict=True):
            assert symbol.min <= value and (symbol.max is None or value <= symbol.max)
            self.sizes[symbol.name] = value

    def run(self, graph, arrays, sites):
        """`sites` are the ops that led here, innermost first."""
        values = dict(zip(graph.parameters, arrays, strict=True))
        for node in graph.nodes:
            for check in node.checks:
                check.enforce(self.sizes, node.location)
            results = self.apply(node, [values[value] for value in node.inputs], sites)
            for output, result in zip(node.outputs, results, strict=False):
                assert result.shape == tuple(map(self.size, output.shape)), node
                assert result.dtype == output.dtype.dtype, node
                values[output] = result
        return [values[value] for value in graph.results]

    def size(self, size):
        return dims.evaluate(size, self.sizes)

    def apply(self, node, arrays, sites):
        op = node.op
        if isinstance(op, Weight):
            name = WeightName.of(op)
            for site in sites:
                name = name.seen_from(site)
            return [np.asarray(self.weights[name.text])]
        if isinstance(op, CheckSizes):
            return []
        if isinstance(op, ReadSize):
            low, high = dims.bounds(op.size)
            if not low <= arrays[0] <= high:
                raise op.failure(int(arrays[0]), node.location)
            self.define([op.size], [int(arrays[0])])
            return []
        if op.graphs:
            results, sizes = self.nested(op, list(map(self.size, op.sizes)), arrays, sites)
            self.define(op.new_sizes, sizes)
            return results
        return [_evaluate(op.map_attributes(Dim, self.size), arrays)]

    def nested(self, op, sizes, arrays, sites):
        if isinstance(op, Call):
            return self.call(op, op.body, sizes, arrays, sites)
        if isinstance(op, Cond):
            return self.call(op, op.if_true if arrays[0] else op.if_false, sizes, arrays[1:], sites)
        while self.call(op, op.test, sizes, arrays, sites)[0][0]:
            state, grown = self.call(op, op.step, sizes, arrays, sites)
            arrays, sizes = [*state, *arrays[len(state) :]], [*grown, *sizes[len(grown) :]]
        return arrays[: len(op.step.results)], sizes[: len(op.new_sizes)]


def _evaluate(op, arrays):
    """The output of an op whose sizes are static."""
    if isinstance(op, StreamedAttention):
        return _streamed_attention(op, *arrays)
    if isinstance(op, Call):  # A decomposition may keep its loops in a body.
        return _Interpreter({}, {}).run(op.body, arrays, ())[0]
    if isinstance(op, Composite):
        return _decompose(op, arrays)
    try:
        return np.asarray(op.evaluate(*arrays))
    except IndexError as error:
        raise OutOfRangeError(str(error)) from None


def _decompose(op, arrays):
    known = {Value(TensorType(array.dtype, array.shape)): array for array in arrays}

    def emit(part, operands):
        output = Node(part, operands).output
        known[output] = _evaluate(part, [known[operand] for operand in operands])
        return output

    result = op.decompose(*[Term(emit, value) for value in known])
    return known[result.value]


def _streamed_attention(op, q, keys, v, *rest):
    queries, capacity = q.shape[-2], keys.shape[-1]
    length = rest[0].astype(np.int64)[..., None, None] if op.has_length else np.array(capacity)
    if np.any((length < 0) | (length > capacity)):
        raise OutOfRangeError(f"a length of {length.ravel()} does not fit {capacity} keys")
    scores, extras = MatMul().evaluate(q, keys), list(rest[op.has_length :])
    for step in map(ScoreStep, op.steps):
        others = step.op.facts.arity - 1
        operands, extras = extras[:others], extras[others:]
        operands.insert(step.position, scores)
        scores = step.op.evaluate(*operands)
    key = np.arange(capacity)
    last = length - queries + np.arange(queries)[:, None] if op.causal else length - 1
    scores = np.where(key <= last, scores.astype(np.float64), -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(all="ignore"):
        powers = np.exp(scores - peak)
        filled = np.where(key[:, None] < length, v.astype(np.float64), 0)
        result = (powers / powers.sum(-1, keepdims=True)) @ filled
    if op.empty_rows_are_zero:
        result = np.where(peak == -np.inf, 0, result)
    return result.astype(q.dtype)
