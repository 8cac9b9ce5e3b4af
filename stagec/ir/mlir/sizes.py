"""Symbolic sizes as text, such as "2*batch + 1", and the bounds of the dims that they name."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from stagec.errors import InvalidValueError, ParseError
from stagec.ir import dims
from stagec.ir.dims import Atom, Dim, Size

_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: dims.add,
    ast.Sub: dims.subtract,
    ast.Mult: dims.multiply,
    ast.FloorDiv: dims.floor_divide,
    ast.Mod: dims.modulo,
}
_FUNCTIONS = {"min": dims.minimum, "max": dims.maximum}
#: Reading recurses along a chain of operators, so a longer one is spelled as a balanced tree.
_LONGEST_CHAIN = 64


class SizeWriter:
    """Spells the sizes of one module, and collects the dims that they name."""

    def __init__(self) -> None:
        self.named: dict[str, Dim] = {}

    def spell(self, size: Size) -> str:
        for name, atom in dims.symbols(size).items():
            dim = _dim_of(atom)
            known = self.named.setdefault(name, dim)
            if known != dim:
                raise InvalidValueError(
                    f"dim {name!r} has two sets of bounds: min={known.min}, max={known.max} "
                    f"and min={dim.min}, max={dim.max}"
                )
        return _spell(size)


@lru_cache(maxsize=1024, typed=True)
def _spell(size: Size) -> str:
    """`str(size)`, unless nested `min` and `max` make that an equal size of another form."""
    named = {name: _dim_of(atom) for name, atom in dims.symbols(size).items()}
    is_short = len(dims.atoms_of(size)) <= _LONGEST_CHAIN
    is_exact = is_short and dims.key_of(parse_size(str(size), named)) == dims.key_of(size)
    return str(size) if is_exact else _spell_terms(size)


def _spell_terms(size: Size) -> str:
    terms = dims.terms_of(size).items()
    products = [_join("*", [str(factor), *map(_spell_atom, atoms)]) for atoms, factor in terms]
    return _join(" + ", products) or "0"


def _join(operator: str, parts: Sequence[str]) -> str:
    if len(parts) <= _LONGEST_CHAIN:
        return operator.join(parts)
    middle = len(parts) // 2
    return f"({_join(operator, parts[:middle])}){operator}({_join(operator, parts[middle:])})"


def _spell_atom(atom: Atom) -> str:
    operands = [f"({_spell_terms(operand)})" for operand in atom.operands]
    if atom.kind == "symbol":
        return str(atom)
    if atom.kind == "clip":
        return f"max({operands[0]}, 0)"
    return f"({operands[0]} {atom.kind} {operands[1]})"


def _dim_of(symbol: Atom) -> Dim:
    low, high = symbol.bounds
    return Dim(symbol.name, int(low), None if high == math.inf else int(high))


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
