"""Shorthands for the front end's tests."""

import numpy as np

from stagec import BufferType, TensorType, compilation
from stagec.ir.ops import Call


def spec(*shape, dtype="float32"):
    return TensorType(dtype, shape)


def buffer(*shape, dtype="float32"):
    return BufferType(dtype, shape)


def floats(*values):
    return np.array(values, np.float32)


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(np.asarray(tensor), expected)
    assert tensor.shape == np.shape(expected)


def calls(staged):
    """The nodes of the entry that call a body."""
    return [node for node in staged._program.entry.nodes if isinstance(node.op, Call)]


def body_names(staged):
    """The names of all graphs but the entry, callees first."""
    return [graph.name for graph in staged._program.entry.reachable()][:-1]


def both_ways(fn, *specs, weights=None):
    """`fn` compiled with its bodies shared, and with them inlined."""
    for allow_subgraphs in (True, False):
        yield compilation.compile(fn, weights, allow_subgraphs=allow_subgraphs)(*specs)
