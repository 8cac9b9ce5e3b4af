"""Programs with sizes from data agree with NumPy, on each path that a program can take."""

import numpy as np
import pytest

import stagec
from stagec import Tensor, compilation
from stagec.ir.scopes import check_scopes
from tests.reference import interpret
from tests.sizes import programs
from tests.sizes.programs import NUMPY, PROGRAMS, STAGEC, check, quick_for, staged

each_program = pytest.mark.parametrize("program", PROGRAMS)
WITHOUT_BODIES = type(STAGEC)(**vars(STAGEC) | {"shared": NUMPY.shared})


@each_program
def test_the_graph_means_what_numpy_does(program):
    module = staged(program)._program
    check_scopes(module.entry)
    check(program, lambda *arrays: interpret(module, arrays))


@pytest.mark.parametrize("program", [programs.bodies, programs.closures, programs.batches])
def test_bodies_can_be_inlined(program):
    module = staged(program, allow_subgraphs=False)._program
    check_scopes(module.entry)
    check(program, lambda *arrays: interpret(module, arrays))


@quick_for(programs.bodies, programs.loops)
def test_one_binary_serves_every_size(program):
    check(program, staged(program).compile())


@quick_for(programs.bodies, programs.loops)
def test_the_module_round_trips(program):
    graph = staged(program)
    parsed = compilation.parse(str(graph))
    assert parsed._program.entry.digest == graph._program.entry.digest
    assert str(parsed) == str(graph)


@pytest.mark.stress
@each_program
def test_jit(program):
    x, counts = next(programs.inputs())
    results = stagec.jit(lambda x, counts: program(STAGEC, x, counts))(x, counts)
    for result, expected in zip(results, program(NUMPY, x, counts), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.stress
@each_program
def test_outside_a_capture(program):
    x, counts = next(programs.inputs())
    results = program(WITHOUT_BODIES, Tensor(x), Tensor(counts))
    for result, expected in zip(results, program(NUMPY, x, counts), strict=True):
        np.testing.assert_array_equal(result, expected)
