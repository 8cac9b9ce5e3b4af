"""The loops that multiply and add keep their values in registers, on CPUs that are not at hand."""

from dataclasses import replace
from functools import cache

import pytest

from stagec.compiler import driver
from stagec.runtime.target import named_target
from tests.kernels import heavy
from tests.kernels.assembly import cycles_per_turn, inner_loops

pytestmark = [pytest.mark.cpu_only, pytest.mark.any_host]

#: LLVM orders the instructions for a CPU, so one that spills may be fine on another of its level.
CPUS = {
    "x86-64": ["x86-64"],
    "x86-64-v3": ["x86-64-v3", "znver3", "alderlake"],
    "x86-64-v4": ["x86-64-v4", "znver5", "emeraldrapids"],
    "aarch64": ["generic", "neoverse-v2", "apple-m1"],
}
_TILED = ["matmul", "matmul of three vectors", "conv1d", "few filters", "stem"]
_OTHERS = ["depthwise", "grouped", "mobile block", "attention", "lstm"]


def _case(name, level, cpu):
    is_quick = cpu == CPUS[level][0] and name in ("matmul", "conv1d", "depthwise")
    return pytest.param(name, level, cpu, marks=[] if is_quick else [pytest.mark.sweep])


@cache
def multiplying_loops(name, level, cpu):
    target = replace(named_target(level), cpu=cpu)
    assembly = driver.lower_to(heavy.staged(name)._program, "assembly", target)
    # Other loops evaluate polynomials, whose many constants LLVM may keep on the stack.
    return [loop for loop in inner_loops(assembly) if loop.only_multiplies]


@pytest.mark.parametrize(
    ("name", "level", "cpu"),
    [_case(name, level, cpu) for name in _TILED + _OTHERS for level in CPUS for cpu in CPUS[level]],
)
def test_no_inner_loop_touches_the_stack(name, level, cpu):
    loops = multiplying_loops(name, level, cpu)
    assert loops
    assert [(loop.function, loop.stack_accesses) for loop in loops if loop.stack_accesses] == []


@pytest.mark.parametrize(
    ("level", "cpu", "per_cycle"),
    [
        ("x86-64-v3", "skylake", 2),
        ("x86-64-v3", "znver3", 2),
        ("x86-64-v4", "skylake-avx512", 2),
        ("x86-64-v4", "sapphirerapids", 1),
        ("aarch64", "neoverse-n1", 2),
    ],
)
@pytest.mark.parametrize("name", ["matmul", "conv1d"])
def test_a_tile_keeps_the_multipliers_busy(name, level, cpu, per_cycle):
    """`per_cycle` is the most multiply-adds that LLVM's model of the CPU allows."""
    loops = multiplying_loops(name, level, CPUS[level][0])
    loop = max(loops, key=lambda loop: loop.multiply_adds)
    assert loop.multiply_adds / cycles_per_turn(loop, level, cpu) >= 0.85 * per_cycle
