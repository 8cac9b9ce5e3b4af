"""Random programs give NumPy's values in ONNX Runtime, and when they are loaded back.

`STAGEC_RANDOM_PROGRAMS=1000` runs that many programs, and new ones each time.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagec import DType, TensorType, compilation
from stagec import functional as F
from stagec.graph import ModelGraph, transforms
from stagec.onnx import load, to_model
from tests.onnx.exporting import interpreted, run_onnx
from tests.random_layers import weight_values
from tests.random_programs import programs
from tests.test_random_programs import REQUESTED, assert_agree, tolerance_of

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


def uses_bfloat16(steps):
    return any(step.dtype is DType.bfloat16 or uses_bfloat16(step.body) for step in steps)


def graph_of(program):
    specs = [TensorType(spec.dtype, spec.shape) for spec in program.specs()]
    staged = compilation.stage(partial(program.run, F))(*specs)
    weights = {name: weight_values(w.dtype.dtype, w.shape) for name, w in staged.weights.items()}
    return ModelGraph.from_staged(staged, weights)


@settings(
    max_examples=REQUESTED or 25,
    derandomize=not REQUESTED,
    suppress_health_check=list(HealthCheck),
)
@given(
    programs(),
    st.sampled_from(list(PREPARATIONS)),
    st.sampled_from([0, 0, *range(11, 29)]),
    st.booleans(),
)
def test_random_programs(program, preparation, opset, optimize):
    program = replace(program, steps=without_writes(program.steps))
    if opset in (11, 12) and (program.dtype is DType.bfloat16 or uses_bfloat16(program.steps)):
        opset = 13
    graph = graph_of(program)
    PREPARATIONS[preparation](graph)
    model = to_model(graph, opset_version=opset, optimize=optimize)
    expected = program.run(np, *program.arguments())
    arrays, tolerance = program.arguments(), tolerance_of(program)
    assert_agree(run_onnx(model, arrays), expected, tolerance, "exported")
    assert_agree(interpreted(load(model), arrays), expected, tolerance, "loaded back")
