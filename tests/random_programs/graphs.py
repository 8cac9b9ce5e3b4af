"""A program as a `ModelGraph` that can be exported."""

from dataclasses import replace
from functools import partial

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.graph import ModelGraph, transforms
from tests.random_programs.layers import weights_of

PREPARATIONS = {
    "traced": lambda graph: None,
    "optimized": lambda graph: graph.optimize(),
    "fused": lambda graph: graph.optimize([*graph.default_transforms(), transforms.fuse_kernels]),
}


def without_writes(steps):
    """A store gives the value that it writes, so the maximum of that with itself replaces it."""
    return tuple(
        replace(step, name="maximum", y=step.x)
        if step.name == "store"
        else replace(step, body=without_writes(step.body))
        for step in steps
    )


def graph_of(program):
    specs = [TensorType(spec.dtype, spec.shape) for spec in program.specs()]
    staged = compilation.stage(partial(program.run, F))(*specs)
    weights = weights_of(staged)
    return ModelGraph.from_staged(staged, weights)
