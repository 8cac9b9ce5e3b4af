"""Random programs give NumPy's values in ONNX Runtime, and when they are loaded back."""

from dataclasses import replace

import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st

from stagec import DType
from stagec.onnx import load, to_model
from tests.onnx.exporting import interpreted, run_onnx
from tests.random_programs.checking import assert_agree, tolerance_of
from tests.random_programs.drawing import example_count, programs
from tests.random_programs.graphs import PREPARATIONS, graph_of, without_writes


def uses_bfloat16(steps):
    return any(step.dtype is DType.bfloat16 or uses_bfloat16(step.body) for step in steps)


def draws(steps):
    return any(step.name == "draw" or draws(step.body) for step in steps)


@example_count(25)
@given(
    programs(),
    st.sampled_from(list(PREPARATIONS)),
    st.sampled_from([0, 0, *range(11, min(28, onnx.defs.onnx_opset_version()) + 1)]),
    st.booleans(),
)
def test_random_programs(program, preparation, opset, optimize):
    program = replace(program, steps=without_writes(program.steps))
    if opset in (11, 12) and (program.dtype is DType.bfloat16 or uses_bfloat16(program.steps)):
        opset = 13
    if 0 < opset < 18 and draws(program.steps):
        opset = 18
    graph = graph_of(program)
    PREPARATIONS[preparation](graph)
    model = to_model(graph, opset_version=opset, optimize=optimize)
    expected = program.run(np, *program.arguments())
    arrays, tolerance = program.arguments(), tolerance_of(program)
    assert_agree(run_onnx(model, arrays), expected, tolerance, "exported")
    assert_agree(interpreted(load(model), arrays), expected, tolerance, "loaded back")
