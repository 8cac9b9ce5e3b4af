"""What the tests of outlining compare: results, calls and launches."""

import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from stagec import Dim, TensorType, compilation
from stagec import functional as F
from stagec.compiler.driver import lower_to
from stagec.compiler.passes.outline import outline
from stagec.ir import ops
from stagec.ir.graph import Graph
from stagec.ir.types import BufferType
from stagec.ir.weights import declared_weights
from tests.helpers import sample
from tests.reference import interpret


def f32(*shape):
    return TensorType("float32", shape)


def weight(name, *shape):
    return F.constant_external(name, f32(*shape))


def flat(fn, *specs):
    return compilation.stage(fn, allow_subgraphs=False)(*specs)._program


def weights_for(module):
    types = [item for item in declared_weights(module.entry).items() if item[0][0] != "#"]
    return {name: abs(sample(*t.shape, seed=i)) / 9 for i, (name, t) in enumerate(types)}


def arguments_for(module):
    """Floats are random, integers are 1, and each dim is 3."""
    arrays = []
    for seed, value in enumerate(module.entry.parameters):
        shape = [3 if isinstance(size, Dim) else size for size in value.shape]
        array = sample(*shape, dtype=value.dtype, seed=seed)
        arrays.append(np.ones_like(array) if value.dtype.is_integer else array)
    return arrays


def outcome(module, weights, arrays=None):
    """What the interpreter returns, and what it leaves in the arguments."""
    arrays = arguments_for(module) if arrays is None else arrays
    with np.errstate(all="ignore"):
        return [*interpret(module, arrays, weights), *arrays]


def checked_outline(module):
    """`outline(module)`, which must give the same bits."""
    shared, weights = outline(module), weights_for(module)
    for ours, theirs in zip(outcome(shared, weights), outcome(module, weights), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    return shared


def site_counts(graph):
    """How often `graph` calls each of its bodies, in the order of their first calls."""
    return [*Counter(n.op.body for n in graph.nodes if isinstance(n.op, ops.Call)).values()]


def launches(module):
    """How often a run launches each kernel, by name."""
    functions = {}
    for line in lower_to(module, "schedule").splitlines():
        if header := re.match(r"function \d+ '(.*)'", line):
            counts = functions[header[1]] = Counter()
        elif step := re.search(r"= (kernel|call) '(.*)'", line):
            counts.update([step[2]] if step[1] == "kernel" else functions[step[2]])
    return counts


def relisted(module, seed):
    """`module` with the nodes of its entry in a random order that means the same."""
    old, choose = module.entry, random.Random(seed).random
    ranks, last_effect = {}, 0
    for node in old.nodes:
        ranks[node] = max([0, *(ranks[x.node] for x in node.inputs if x.node)]) + choose() ** 4
        if any(isinstance(value.type, BufferType) for value in node.inputs):
            last_effect = ranks[node] = max(ranks[node], last_effect)
    new = Graph(old.name)
    new.parameters, new.results = old.parameters, old.results
    new.nodes = sorted(old.nodes, key=ranks.__getitem__)
    return replace(module, entry=new)
