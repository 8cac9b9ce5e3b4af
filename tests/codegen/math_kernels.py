"""Compiles elementwise rules into loops over NumPy arrays, and judges their results."""

import ctypes
import dataclasses

import ml_dtypes
import numpy as np

from stagec.compiler.codegen.builder.pointers import PointerTo
from stagec.compiler.codegen.math.conversions import from_storage, to_storage
from stagec.compiler.lowering.machine import emit_object
from stagec.ir.dtypes import DType
from stagec.runtime.cpu.machine_code import Library
from stagec.runtime.target import host_target
from tests.lowering.kernels import llvm_ir_of_all

TARGETS = {
    "host": host_target(),
    "plain": dataclasses.replace(host_target(), has_fma=False, has_float16=False),
}


def to_llvm_ir(rules, target, lanes):
    """A function for each entry of `rules`, which maps names to (rule, dtypes, result dtype)."""
    functions = {
        f"map_{name}": ([DType.int64, *map(PointerTo, (result, *dtypes))], _loop(rule, lanes))
        for name, (rule, dtypes, result) in rules.items()
    }
    return llvm_ir_of_all(functions, target)


def _loop(rule, lanes):
    def body(b, count, output, *inputs):
        with b.loop(0, count, lanes) as i:
            result = rule(*(from_storage((pointer + i).load(lanes)) for pointer in inputs))
            (output + i).store(to_storage(result, output.dtype))

    return body


class Kernels:
    """The `rules` of `to_llvm_ir`, compiled together."""

    def __init__(self, rules, target, lanes):
        self.rules, self.lanes = rules, lanes
        code = emit_object(to_llvm_ir(rules, target, lanes), target)
        self.library = Library(code, [f"map_{name}" for name in rules])

    def run(self, name, *arrays):
        count = len(arrays[0])
        inputs = [np.concatenate([x, np.zeros(self.lanes, x.dtype)]) for x in arrays]
        output = np.empty(count + self.lanes, self.rules[name][2].dtype)
        pointers = [x.ctypes.data for x in (output, *inputs)]
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(pointers))
        signature(self.library.address(f"map_{name}"))(count, *pointers)
        return output[:count]


def random_bits(rng, dtype, count):
    """Values whose bit patterns are uniform, so floats cover every exponent."""
    if dtype.is_bool:
        return rng.random(count) < 0.5
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.dtype)


def special_values(dtype):
    """The values at which functions change their behavior."""
    if dtype.is_bool:
        return np.array([False, True])
    if dtype.is_integer:
        small = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, dtype.bits + 1, 100]
        ends = [dtype.lowest, dtype.lowest + 1, dtype.highest - 1, dtype.highest]
        negative = [-x for x in small] if dtype.is_signed else []
        return np.array(small + negative + ends, dtype.dtype)
    info = ml_dtypes.finfo(dtype.dtype)
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    near_one = [1 - float(info.epsneg), 1, 1 + float(info.eps)]
    whole = [2**info.nmant - 0.5, 2**info.nmant + 1, 2 ** (info.nmant + 1)]
    positive = np.array([0, 0.1, 0.5, 1.5, 2, 2.5, 3, 10, *near_one, *whole, *map(float, ends)])
    return np.concatenate([positive, -positive]).astype(dtype.dtype)


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def assert_identical(actual, expected, operands, label):
    """Equal values and signs of zero. Any NaN stands for any other."""
    assert actual.dtype == expected.dtype, label
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = (actual.view(bits) != expected.view(bits)) & ~both_nan
    shown = [x[wrong][:3] for x in operands]
    assert not wrong.any(), f"{label} of {shown}: {actual[wrong][:3]}, not {expected[wrong][:3]}"


def ulp_errors(actual, exact):
    """The errors in units of the last place. A wrong NaN, infinity or sign counts as infinite."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        _, exponent = np.frexp(np.clip(np.abs(exact), info.smallest_normal, info.max))
        errors = np.ldexp(np.abs(actual - exact), info.nmant + 1 - exponent).astype(np.float64)
    errors[~np.isfinite(rounded) & (actual == rounded)] = 0
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(rounded))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors
