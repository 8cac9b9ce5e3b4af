"""The rules whose results are exact, against the meaning of the ops."""

from functools import partial

import numpy as np
import pytest

from stagec.compiler.codegen.math import elementwise
from stagec.compiler.lowering.machine import emit_assembly
from stagec.ir.dtypes import DType
from stagec.ir.ops import FUNCTIONS, Elementwise
from stagec.runtime.target import describe_cpu
from tests.codegen.math_kernels import (
    TARGETS,
    Kernels,
    all_pairs,
    assert_identical,
    random_bits,
    special_values,
    to_llvm_ir,
)
from tests.codegen.test_math import BINARY, UNARY

FULL_WIDTH = [dtype for dtype in DType if not dtype.is_half]
HALVES = [DType.float16, DType.bfloat16]
FLOATS = [DType.float32, DType.float64]
APPROXIMATE = [*UNARY, *BINARY, "normal_cdf"]
COUNT = 3000


def rule_of(name, dtype):
    facts = FUNCTIONS[name]
    operands = [DType.bool, dtype, dtype] if name == "where" else [dtype] * facts.arity
    return partial(elementwise.apply, name), operands, DType.bool if facts.is_predicate else dtype


def rules_for(dtype):
    return {name: rule_of(name, dtype) for name in FUNCTIONS if dtype in FUNCTIONS[name].dtypes}


def operand_pairs(dtype):
    """All pairs of special values, then random bits and small numbers in every combination."""
    rng = np.random.default_rng(0)
    bits = random_bits(rng, dtype, COUNT)
    small = rng.integers(-70, 70, COUNT)
    small = (small / rng.integers(1, 11, COUNT) if dtype.is_float else small).astype(dtype.dtype)
    special_x, special_y = all_pairs(special_values(dtype))
    x = np.concatenate([special_x, bits, bits, small, small])
    return x, np.concatenate([special_y, bits[::-1], small, bits, small[::-1]])


def test_every_function_has_a_rule():
    assert elementwise.RULES.keys() == FUNCTIONS.keys()


@pytest.mark.parametrize(
    ("dtype", "target", "lanes"),
    [(dtype, "host", lanes) for dtype in FULL_WIDTH for lanes in (1, 4)]
    + [(dtype, "plain", 3) for dtype in FLOATS],
)
def test_exact_rules_match_their_meaning(dtype, target, lanes):
    approximate = APPROXIMATE if dtype.is_float else []
    rules = {name: rule for name, rule in rules_for(dtype).items() if name not in approximate}
    kernels = Kernels(rules, TARGETS[target], lanes)
    x, y = operand_pairs(dtype)
    for name in rules:
        operands = [np.arange(len(x)) % 3 == 0, x, y] if name == "where" else [x, y]
        operands = operands[: FUNCTIONS[name].arity]
        actual, expected = kernels.run(name, *operands), Elementwise(name).evaluate(*operands)
        if name in ("maximum", "minimum") and dtype.is_float:
            # NumPy's choice between the two zeros depends on the CPU. IEEE 754 orders them.
            is_negative = (np.logical_and if name == "maximum" else np.logical_or)(
                np.signbit(x), np.signbit(y)
            )
            expected[(x == 0) & (y == 0)] = np.where(is_negative, -0.0, 0.0)[(x == 0) & (y == 0)]
        assert_identical(actual, expected, operands, name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", HALVES)
def test_next_after_steps_through_a_16_bit_dtype(dtype, target):
    rule = partial(elementwise.next_after, dtype=dtype)
    kernels = Kernels({"step": (rule, [dtype, dtype], dtype)}, TARGETS[target], 8)
    x, y = operand_pairs(dtype)
    with np.errstate(invalid="ignore"):
        # Between two zeros C gives the second, as NumPy does for its wider dtypes only.
        expected = np.where(x == y, y, Elementwise("nextafter").evaluate(x, y))
    assert_identical(kernels.run("step", x, y), expected, [x, y], "nextafter")


@pytest.mark.parametrize("dtype", FLOATS)
def test_lane_count_does_not_change_results(dtype):
    rules = {name: rule_of(name, dtype) for name in APPROXIMATE}
    scalar, vector = (Kernels(rules, TARGETS["host"], lanes) for lanes in (1, 3))
    for name in rules:
        operands = operand_pairs(dtype)[: FUNCTIONS[name].arity]
        assert_identical(vector.run(name, *operands), scalar.run(name, *operands), operands, name)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "pow", "bitwise_right_shift"])
def test_a_constant_scalar_meets_a_vector(name):
    def with_constant(number, x):
        return elementwise.apply(name, x, x.builder.constant(number, x.dtype))

    dtype, numbers = DType.int32, [-1, 0, 1, 3, 7, 32]
    rules = {str(n): (partial(with_constant, n), [dtype], dtype) for n in numbers}
    kernels, x = Kernels(rules, TARGETS["host"], 4), special_values(dtype)
    for number in numbers:
        expected = Elementwise(name).evaluate(x, np.full_like(x, number))
        assert_identical(kernels.run(str(number), x), expected, [x], f"{name} by {number}")


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_maximum_with_a_constant_zero_keeps_nan_and_orders_the_zeros(zero):
    dtype = DType.float32
    rule = (lambda x: elementwise.apply("maximum", x, x.like(zero)), [dtype], dtype)
    x = special_values(dtype)
    expected = np.where(x == 0, x + zero, np.where(x < 0, zero, x))
    actual = Kernels({"relu": rule}, TARGETS["host"], 4).run("relu", x)
    assert_identical(actual, expected, [x], "maximum")


@pytest.mark.parametrize(
    ("triple", "cpu"), [("x86_64-linux-gnu", "x86-64"), ("aarch64-linux-gnu", "generic")]
)
def test_no_rule_calls_a_library_on_a_baseline_cpu(triple, cpu):
    target = describe_cpu(triple, cpu, "")
    rules = {f"{name}_{d}": rule for d in FLOATS for name, rule in rules_for(d).items()}
    rules |= {f"copy_{dtype}": (lambda x: x + x, [dtype], dtype) for dtype in HALVES}
    assembly = emit_assembly(to_llvm_ir(rules, target, lanes=2), target)
    instructions = [line.split() for line in assembly.splitlines() if line.strip()]
    callees = {words[1] for words in instructions if words[0] in ("callq", "bl")}
    assert callees == {"stagec_reduce_huge_angles"}
