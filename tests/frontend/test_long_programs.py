"""Programs whose host code is cut into parts."""

import re

import numpy as np

from stagec import compilation
from stagec import functional as F
from stagec.compiler.driver import lower_to
from tests.helpers import assert_close, sample


def test_a_loop_a_branch_and_a_body_take_many_operands():
    def rotate(parts):
        return [*parts[1:], parts[0] + 1]

    def step(state):
        turn, parts = state
        return turn + 1, F.cond(turn != 1, compilation.as_subgraph(rotate), lambda p: p, parts)

    def program(parts):
        return F.while_loop(lambda state: state[0] < 3, step, (0, parts))[1]

    parts = list(sample(40, 3))
    results = compilation.compile(program)(parts)(parts)
    assert_close(np.stack(results), np.stack(rotate(rotate(parts))))


def test_no_routine_grows_with_the_program():
    def longest_routine(count):
        staged = compilation.stage(lambda parts: [-x for x in parts])(list(sample(count, 3)))
        code = re.sub("llvm.mlir.global.*", "", lower_to(staged._program, "codegen"))
        return max(map(len, code.split("llvm.func")))

    assert longest_routine(320) < 1.5 * longest_routine(32)
