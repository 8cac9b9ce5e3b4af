"""Computes symbolic sizes in ONNX, by arithmetic on the shapes of inputs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import groupby
from operator import add, mul

import numpy as np

from stagec.ir import dims, ops
from stagec.ir.dims import Atom, Dim, Size
from stagec.ir.dtypes import DType
from stagec.ir.ops.terms import Term
from stagec.onnx.exporter.scope import NoFormError, Scope


def may_be_zero(*sizes: Size) -> bool:
    return any(dims.bounds(size)[0] <= 0 for size in sizes)


def vector(scope: Scope, sizes: Iterable[Size]) -> Term:
    """The sizes as an int64 vector."""
    parts: list[Term] = []
    for is_static, run in groupby(sizes, lambda size: isinstance(size, int)):
        entries = list(run)
        parts += [_numbers(scope, entries)] if is_static else [size_of(scope, n) for n in entries]
    return scope.make(ops.Concat(0), *parts) if parts else _numbers(scope, ())


def _numbers(scope: Scope, numbers: Iterable[Size]) -> Term:
    return scope.make(ops.Constant.of(np.array(list(numbers), np.int64)))


def size_of(scope: Scope, size: Size) -> Term:
    """A size as a vector of one element."""
    if isinstance(size, int):
        return _numbers(scope, [size])
    products = []
    for monomial, factor in dims.terms_of(size).items():
        factors = [_atom(scope, atom) for atom in monomial]
        products.append(reduce(mul, factors) * factor if factors else size_of(scope, factor))
    return reduce(add, products)


def _atom(scope: Scope, atom: Atom) -> Term:
    """Sizes share their parts, so each is computed once."""
    if atom not in scope.atoms:
        if atom.kind == "symbol":
            scope.atoms[atom] = _symbol(scope, atom.name)
        elif atom.kind == "clip":
            scope.atoms[atom] = _at_least(scope, size_of(scope, atom.operands[0]), 0)
        else:
            scope.atoms[atom] = _divide(scope, atom)
    return scope.atoms[atom]


def _at_least(scope: Scope, size: Term, least: int) -> Term:
    """The `Max` of opset 11 takes only floats. Shape inference could not follow a `Where`."""
    if scope.supports("Max", size.dtype):
        return size.map("maximum", least)
    return scope.native_cast(size.cast(DType.float64).map("maximum", least), size.dtype)


def _divide(scope: Scope, atom: Atom) -> Term:
    """`//` or `%`, without the guards that the bounds rule out. They hinder shape inference."""
    (least_dividend, _), (least_divisor, _) = map(dims.bounds, atom.operands)
    dividend, divisor = (size_of(scope, size) for size in atom.operands)
    if least_divisor < 0:
        return dividend.map("remainder" if atom.kind == "%" else "floor_divide", divisor)
    safe = divisor if least_divisor > 0 else _at_least(scope, divisor, 1)
    if atom.kind == "%":
        return scope.native("Mod", dividend, safe)
    if least_dividend < 0:
        dividend -= scope.native("Mod", dividend, safe)
    return scope.native("Div", dividend, safe)


def _symbol(scope: Scope, name: str) -> Term:
    """Reads a named dim from an input of this function if one has it, and else from the model's."""
    if name in scope.late_sizes:
        return scope.late_sizes[name]
    for input_name, type in scope.frame.inputs.items():
        for axis, size in enumerate(type.shape):
            if isinstance(size, Dim) and size.name == name:
                return axis_size(scope, scope.term(input_name, type), axis)
    parameters = scope.context.parameters
    if name not in parameters.dim_names:
        raise NoFormError(f"no input's shape gives a value to {name}")
    # The size of that axis is `factor * dim + rest`.
    _, position, axis, factor, rest = parameters.solution(name)
    multiple = axis_size(scope, scope.model_input(position), axis) - size_of(scope, rest)
    return multiple if factor == 1 else scope.native("Div", multiple, size_of(scope, factor))


def axis_size(scope: Scope, x: Term, axis: int) -> Term:
    """The size that an axis has at the run, as a vector of one element."""
    shape = scope.native("Shape", x, dtype=DType.int64, shape=(x.rank,))
    return scope.native("Gather", shape, _numbers(scope, [axis]), shape=(1,))
