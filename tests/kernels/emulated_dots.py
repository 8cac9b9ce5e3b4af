"""Runs the kernels for dot-product instructions on a CPU that lacks them.

Each instruction is replaced by plain arithmetic, as its manual describes it.
"""

import operator

from stagec.compiler.codegen.cpu import dots as generator
from stagec.compiler.codegen.cpu import row_pairs
from stagec.compiler.passes import dots as choice
from stagec.ir.dtypes import DType
from stagec.ir.ops.dots import DOTS

_LEAST_NORMAL = 2.0**-126


def _terms(words, dtype):
    """The numbers in each word, widened, from the lowest bits up."""
    if dtype is DType.bfloat16:
        return [bits.bitcast(DType.float32) for bits in (words << 16, words & -0x10000)]
    return [(words >> shift).to(dtype).to(DType.int32) for shift in range(0, 32, dtype.bits)]


def _flushed(x):
    return (abs(x) < _LEAST_NORMAL).select(x * 0, x)


def add_products(instruction, left, right, sums):
    dot = DOTS[instruction]
    if instruction == "vdpbf16ps":  # It begins with the upper terms, and knows no subnormals.
        for x, y in zip(_terms(left, dot.left)[::-1], _terms(right, dot.right)[::-1], strict=True):
            sums = _flushed(_flushed(sums) + _flushed(x) * _flushed(y))
        return sums
    right_dtype = DType.int16 if instruction == "pmaddwd" else dot.right
    for x, y in zip(_terms(left, dot.left), _terms(right, right_dtype), strict=True):
        sums = sums + x * y
    return sums


def multiply_pairs(instruction, rows, columns, sums):
    dot, b = DOTS[instruction], sums.builder
    rows = b.reinterpret(rows, dot.left).to(DType.int32)
    columns = b.reinterpret(columns, dot.right).to(DType.int32)
    x = rows.shuffle(rows, [row + term for term in range(8) for row in (0, 0, 8, 8)])
    y = columns.shuffle(columns, [column + term for term in range(8) for column in (0, 8, 0, 8)])
    return sums + (x * y).fold(operator.add, 4)


def emulate(monkeypatch, instruction):
    """Makes every compile choose `instruction` for the operands that it can take."""
    if instruction == "i8mm":
        monkeypatch.setattr(choice, "has_row_pairs", lambda _: True)
        monkeypatch.setattr(row_pairs, "multiply_pairs", multiply_pairs)
        instruction = "sdot"
    is_float = DOTS[instruction].left.is_float

    def instruction_for(target, left, right):
        fits = {left, right} <= ({DType.bfloat16} if is_float else {DType.int8, DType.uint8})
        return instruction if fits else None

    monkeypatch.setattr(choice, "instruction_for", instruction_for)
    monkeypatch.setattr(generator, "add_products", add_products)
