"""`einsum`: operands are contracted two at a time, each pair by one matmul."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.tensor import Tensor
from stagec.functional import statistics, views
from stagec.functional.linalg import contract
from stagec.functional.promotion import TensorLike, convert, promoted
from stagec.ir.dims import Size
from stagec.ir.rules import Rules

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
#: What a symbolic size counts for when the order of contractions is chosen.
_ASSUMED_SIZE = 256


class _Factor(NamedTuple):
    """A tensor with a label for each axis. Those of an ellipsis are numbered from its end."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return views.permuted(self.tensor, [self.labels.index(label) for label in labels])

    def size_of(self, label: str) -> Size:
        return self.tensor.shape[self.labels.index(label)]


def einsum(subscripts: str, /, *operands: TensorLike) -> Tensor:
    """The sum of products that `subscripts` spells in Einstein's notation, as in NumPy."""
    if not isinstance(subscripts, str):
        raise InvalidTypeError(f"einsum takes its subscripts first, as text, not {subscripts!r}")
    tensors = promoted(*operands)
    inputs, output = _parse(subscripts, tensors)
    dtype = tensors[0].dtype
    if len(tensors) > 2:
        tensors = [convert(tensor, dtype.widened) for tensor in tensors]
    factors = _without_stretched_axes(
        [_diagonal(*pair) for pair in zip(tensors, inputs, strict=True)]
    )
    while len(factors) > 1:
        first, second = min(
            itertools.combinations(range(len(factors)), 2),
            key=lambda pair: _result_size(factors, pair, output),
        )
        needed = _needed_beyond(factors, (first, second), output)
        factors[first] = _multiply(factors[first], factors.pop(second), needed)
    return convert(_summed(factors[0], output).arranged(output), dtype)


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and those of the result."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(_TERM.fullmatch(term) for term in (*terms, right)):
        raise InvalidValueError(f"{subscripts!r} is no einsum of the form 'ab,...bc->...ac'")
    if len(terms) != len(tensors):
        raise InvalidValueError(f"{subscripts!r} needs {len(terms)} operands, not {len(tensors)}")
    inputs, unnamed = [], 0
    for term, tensor in zip(terms, tensors, strict=True):
        spare = tensor.ndim - len(term.replace("...", ""))
        if spare < 0 or (spare and "..." not in term):
            raise ShapeError(f"the subscripts {term!r} do not fit the axes of {tensor.type}")
        inputs.append(_labels(term, spare))
        unnamed = max(unnamed, spare)
    uses = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if uses[label] == 1))
    if unnamed and "..." not in right:
        raise InvalidValueError(f"the result of {subscripts!r} needs an ellipsis too")
    for label in filter(str.isalpha, right):
        if label not in uses or right.count(label) > 1:
            problem = "twice" if label in uses else "without an operand that has it"
            raise InvalidValueError(f"the result of {subscripts!r} names {label!r} {problem}")
    return inputs, _labels(right, unnamed)


def _labels(term: str, unnamed: int) -> list[str]:
    before, _, after = term.partition("...")
    return [*before, *map(str, range(unnamed, 0, -1)), *after]


def _diagonal(tensor: Tensor, labels: list[str]) -> _Factor:
    """Merges axes of one label: in the two laid end to end, the diagonal is a strided slice."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = [axis for axis, other in enumerate(labels) if other == label][:2]
            tensor = views.moved(tensor, pair, [0, 1])
            labels = [label, *(other for axis, other in enumerate(labels) if axis not in pair)]
            height, width, *rest = tensor.shape
            size = Rules().equal(height, width, f"the axes labelled {label!r} differ in size")
            line = views.reshaped(
                views.stretched(tensor, (size, size, *rest)), (size * size, *rest)
            )
            if isinstance(size, int):
                tensor = views.narrowed(line, 0, 0, size, size + 1)
            else:
                tensor = line[views.positions(size) * (size + 1)]
    return _Factor(tensor, labels)


def _without_stretched_axes(factors: list[_Factor]) -> list[_Factor]:
    """Drops each axis of size 1 that broadcasts against a longer one with its label."""
    long = {label for f in factors for label in f.labels if f.size_of(label) != 1}
    result = []
    for factor in factors:
        kept = [label for label in factor.labels if label not in long or factor.size_of(label) != 1]
        result.append(_Factor(views.reshaped(factor.tensor, list(map(factor.size_of, kept))), kept))
    return result


def _needed_beyond(factors: list[_Factor], pair: tuple[int, int], output: list[str]) -> set[str]:
    """The labels that must survive the product of two factors."""
    others = (factor for position, factor in enumerate(factors) if position not in pair)
    return {*output, *(label for factor in others for label in factor.labels)}


def _result_size(factors: list[_Factor], pair: tuple[int, int], output: list[str]) -> int:
    sizes = {label: factors[i].size_of(label) for i in pair for label in factors[i].labels}
    kept = (sizes[label] for label in sizes.keys() & _needed_beyond(factors, pair, output))
    return math.prod(size if isinstance(size, int) else _ASSUMED_SIZE for size in kept)


def _summed(factor: _Factor, needed: Collection[str]) -> _Factor:
    """`factor` summed over every axis whose label is not `needed`."""
    axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
    if not axes:
        return factor
    total = statistics.sum(factor.tensor, axes, dtype=factor.tensor.dtype)
    return _Factor(total, [label for label in factor.labels if label in needed])


def _multiply(left: _Factor, right: _Factor, needed: set[str]) -> _Factor:
    left, right = _summed(left, {*needed, *right.labels}), _summed(right, {*needed, *left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    first, second = left.arranged(batch + rows + summed), right.arranged(batch + summed + columns)
    if summed:
        product = contract(first, second, len(batch), len(summed))
    else:
        spaced = (*second.shape[: len(batch)], *[1] * len(rows), *second.shape[len(batch) :])
        first = views.reshaped(first, (*first.shape, *[1] * len(columns)))
        product = first * views.reshaped(second, spaced)
    return _Factor(product, batch + rows + columns)
