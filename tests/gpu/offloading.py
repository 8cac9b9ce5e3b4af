"""Has tests that were written for the CPU run their programs on a simulated GPU."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from stagec import CPU, Tensor
from stagec.compiler.cache import lookup
from stagec.frontend.staged import StagedGraph
from stagec.ir.graph import Module
from stagec.runtime.calling.signature import Signature
from stagec.runtime.calling.trees import flatten, kind_of, unflatten
from tests.gpu.harness import GPU, gpus_under_test, in_both_orders


def _leaves(value):
    return flatten(value, lambda part: kind_of(part) is None)


class Offloaded:
    """A function that was compiled for the GPU, with its arguments and results on the host."""

    def __init__(self, compiled):
        self._compiled = compiled

    def __getattr__(self, name):
        return getattr(self._compiled, name)

    device = CPU()

    def __call__(self, *args, **kwargs):
        program = self._compiled._program
        parameters = program.signature.leaves(args, kwargs)
        buffers = [parameters[position] for position in program.parameters.buffer_positions]
        tree, leaves = _leaves((args, kwargs))
        result_tree = results = None

        def run():
            nonlocal result_tree, results
            moved = {
                id(leaf): Tensor(np.asarray(leaf), device=GPU)
                for leaf in leaves
                if isinstance(leaf, Tensor | np.ndarray)
            }
            args, kwargs = unflatten(tree, (moved.get(id(leaf), leaf) for leaf in leaves))
            result_tree, results = _leaves(self._compiled(*args, **kwargs))
            results = [x.to(CPU()) if isinstance(x, Tensor) else x for x in results]
            return [
                *(moved[id(buffer)].to_numpy() for buffer in buffers),
                *map(np.asarray, results),
            ]

        for buffer, written in zip(buffers, in_both_orders(run), strict=False):
            buffer[...] = written
        return unflatten(result_tree, iter(results))


_compile = StagedGraph.compile


def _compile_for_gpu(staged, *args, **options):
    return Offloaded(_compile(staged.to(GPU), *args, **options))


def _compile_graph_for_gpu(graph, device):
    """As the function of a lazy tensor's program, which takes and gives a list of arrays."""
    run = StagedGraph(Module(graph), Signature.flat(graph)).compile()
    return lambda arrays: [tensor._memory() for tensor in _leaves(run(*arrays))[1]]


@contextmanager
def offloading():
    """Meanwhile, every staged program is compiled for a simulated GPU."""
    with (
        gpus_under_test(),
        mock.patch.object(StagedGraph, "compile", _compile_for_gpu),
        mock.patch.object(lookup, "compile_graph", _compile_graph_for_gpu),
    ):
        yield


def is_active():
    return StagedGraph.compile is _compile_for_gpu
