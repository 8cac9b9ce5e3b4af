"""Symbolic sizes as text, such as "2*batch + 1", and the bounds of the dims that they name."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping

from stagec.errors import InvalidValueError, ParseError
from stagec.ir import dims
from stagec.ir.dims import Dim, Size

_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: dims.add,
    ast.Sub: dims.subtract,
    ast.Mult: dims.multiply,
    ast.FloorDiv: dims.floor_divide,
    ast.Mod: dims.modulo,
}
_FUNCTIONS = {"min": dims.minimum, "max": dims.maximum}


class SizeWriter:
    """Spells the sizes of one module, and collects the dims that they name."""

    def __init__(self) -> None:
        self.named: dict[str, Dim] = {}

    def spell(self, size: Size) -> str:
        for name, atom in dims.symbols(size).items():
            low, high = atom.bounds
            dim = Dim(name, int(low), None if high == math.inf else int(high))
            known = self.named.setdefault(name, dim)
            if known != dim:
                raise InvalidValueError(
                    f"dim {name!r} has two sets of bounds: min={known.min}, max={known.max} "
                    f"and min={dim.min}, max={dim.max}"
                )
        return str(size)


def parse_size(text: str, bounded: Mapping[str, Dim]) -> Size:
    """The size that `text` spells. A name that `bounded` lacks stands for any size from 0."""

    def build(node: ast.expr) -> Size:
        match node:
            case ast.Name(id=name) | ast.Constant(value=str(name)) if name:
                return bounded[name] if name in bounded else Dim(name)
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return dims.multiply(build(operand), -1)
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](build(left), build(right))
            case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](build(a), build(b))
        raise ParseError(f"{text!r} is no size; use ints, names, + - * // %, min and max")

    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, MemoryError):
        raise ParseError(f"{text!r} is no size; quote a name that is no identifier") from None
    return build(tree.body)
