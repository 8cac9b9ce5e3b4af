"""Answers what a trace has to know of a run from the current case, and makes the graph check it.

A `subject` is what errors call the thing that is asked for.
"""

from __future__ import annotations

from stagec import functional as F
from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.emit import emit, emit_all, read_size
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import Array
from stagec.ir.rules import Rules
from stagec.onnx.importer.cases import Site, Undecided, current_case

#: What a guess takes a dynamic size to be, unless its bounds are lower.
_LARGE_SIZE = 2**12


def demand_at_least(size: Size, least: Size, reason: str) -> None:
    """Raises `ShapeError` unless `size >= least`. For dynamic sizes, each run checks that."""
    rules = Rules()
    rules.at_least(size, least, reason)
    _emit_checks(rules)


def demand_equal(left: Size, right: Size, reason: str) -> None:
    """The same for `left == right`."""
    rules = Rules()
    rules.equal(left, right, reason)
    _emit_checks(rules)


def _emit_checks(rules: Rules) -> None:
    for check in rules.checks:
        emit_all(ops.CheckSizes.of(check))


def value_of(size: Size, subject: str) -> int:
    """The value of a size that follows from the shapes of the inputs."""
    value = current_case().ask(int, size, usual=None)
    if value is None:
        raise Undecided(f"only a run tells {subject}")
    demand_equal(size, value, f"{subject} is compiled as {value}")
    return value


def answer(tensor: Tensor, site: Site, subject: str) -> Array:
    """The elements of a tensor. If the case lacks them, the trace ends with this tensor."""
    case = current_case()
    if site not in case.answers:
        error = Undecided(f"only a run tells {subject}")
        error.question = site, emit(ops.Reshape(tensor.shape), tensor)
        raise error
    case.can_generalize = True  # The turns of a loop may give other answers.
    elements = case.answers[site]
    reason = f"{subject} is compiled as {elements.tolist()!r:.80}"
    demand_none(views.reshaped(tensor, elements.shape) != emit(ops.Constant.of(elements)), reason)
    return elements


def demand_none(faults: Tensor, reason: str) -> None:
    """Makes a run raise `ShapeError` if any of `faults` is true."""
    read_size(F.astype(F.any(faults), F.int64), reason, most=0)


def truth(
    condition: Tensor,
    formula: Size | None,
    site: Site,
    subject: str,
    usual: bool | None,
    may_guess: bool,
    why: str,
) -> bool:
    """The value of a condition. If it follows from sizes, `formula` gives it as 0 or 1."""
    case = current_case()
    is_data = formula is None or dims.is_late(formula)
    if is_data and not (may_guess and case.may_assume()):
        return bool(answer(condition, site, subject).item())
    if formula is not None and not is_data and (case.shapes is not None or not may_guess):
        return bool(value_of(formula, subject))
    if usual is None:
        key = site if formula is None else dims.key_of(formula)
        usual = case.guess(key, formula is None or _for_large_sizes(formula))
    if formula is not None and not is_data:
        case.ask(bool, formula, usual=usual)
    reason = f"{subject} is compiled as {usual}" + (why and f", since otherwise {why}")
    if formula is None:
        demand_none(condition != usual, reason)
    else:
        demand_equal(formula, int(usual), reason)
    return usual


def _for_large_sizes(formula: Size) -> bool:
    symbols = dims.symbols(formula).items()
    sizes = {name: int(min(symbol.bounds[1], _LARGE_SIZE)) for name, symbol in symbols}
    return bool(dims.evaluate(formula, sizes))
