"""Symbolic sizes as text, such as "2*batch + 1", and the bounds of the dims that they name."""

from __future__ import annotations

import ast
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
    """`str(size)`, if parsing that gives the same canonical form, and else the terms in full.

    Each long atom is then spelled once, at the front, and referred to as `part[i]`.
    """
    long_atoms = [atom for atom in dims.all_atoms(size) if atom.is_long]
    parts = {atom: number for number, atom in enumerate(long_atoms)}
    if not parts and len(dims.atoms_of(size)) <= _LONGEST_CHAIN:
        named = {name: _dim_of(atom) for name, atom in dims.symbols(size).items()}
        if dims.key_of(parse_size(str(size), named)) == dims.key_of(size):
            return str(size)
    return ", ".join([*(_spell_atom(atom, parts) for atom in parts), _spell_terms(size, parts)])


def _spell_terms(size: Size, parts: Mapping[Atom, int]) -> str:
    def factor(atom: Atom) -> str:
        return f"part[{parts[atom]}]" if atom in parts else _spell_atom(atom, parts)

    products = [
        _join("*", [str(coefficient), *map(factor, atoms)])
        for atoms, coefficient in dims.terms_of(size).items()
    ]
    return _join(" + ", products) or "0"


def _join(operator: str, parts: Sequence[str]) -> str:
    if len(parts) <= _LONGEST_CHAIN:
        return operator.join(parts)
    middle = len(parts) // 2
    return f"({_join(operator, parts[:middle])}){operator}({_join(operator, parts[middle:])})"


def _spell_atom(atom: Atom, parts: Mapping[Atom, int]) -> str:
    operands = [f"({_spell_terms(operand, parts)})" for operand in atom.operands]
    if atom.kind == "symbol":
        return str(atom)
    if atom.kind == "clip":
        return f"max({operands[0]}, 0)"
    return f"({operands[0]} {atom.kind} {operands[1]})"


def _dim_of(symbol: Atom) -> Dim:
    return dims.symbol(symbol.name, symbol.bounds)


def parse_size(text: str, bounded: Mapping[str, Dim]) -> Size:
    """The size that `text` spells. A name that `bounded` lacks stands for any size from 0."""
    parts: dict[object, Size] = {}

    def build(node: ast.expr) -> Size:
        match node:
            case ast.Name(id=name) | ast.Constant(value=str(name)) if name:
                return bounded[name] if name in bounded else dims.symbol(name)
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return dims.multiply(build(operand), -1)
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](build(left), build(right))
            case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in _FUNCTIONS:
                return _FUNCTIONS[name](build(a), build(b))
            case ast.Subscript(ast.Name("part"), ast.Constant(n)) if n in parts:
                return parts[n]
        raise ParseError(f"{text!r} is no size; use ints, names, + - * // %, min and max")

    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, MemoryError):
        raise ParseError(f"{text!r} is no size; quote a name that is no identifier") from None
    listed = tree.body.elts if isinstance(tree.body, ast.Tuple) else []
    for number, node in enumerate(listed or [tree.body]):
        parts[number] = build(node)
    return parts[len(parts) - 1]
