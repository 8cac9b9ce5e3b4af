"""Converters of branches and loops. Shapes must agree between branches and iterations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from stagec import functional as F
from stagec.errors import InvalidTypeError, StagecError, UnsupportedError
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import tracing
from stagec.frontend.tracing.emit import emit
from stagec.ir import dims, ops
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.types import TensorType
from stagec.onnx.importer.cases import Undecided, current_case
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.folding import active_scope
from stagec.onnx.importer.node import OnnxNode, truth_of

#: `step(number, *state)` gives the next state, followed by the outputs of that iteration.
Step = Callable[..., list[Tensor]]


@converts("If")
def if_(node: OnnxNode, condition: Tensor) -> Any:
    first, second = node["then_branch"], node["else_branch"]
    if (known := node.known(condition)) is not None:
        return first() if known.item() else second()
    role = "condition"
    guesses, branches = len(current_case().guesses), _Branches(first, second)
    try:
        return F.cond(condition, partial(branches.trace, True), partial(branches.trace, False))
    except _UnlikeBranches:
        holds = truth_of(node, condition, role)
    except Undecided as error:
        if error.question is None:
            raise
        holds = truth_of(node, condition, role, may_guess=False)
    except StagecError as error:
        if branches.open is None or current_case().reversible_guesses(guesses):
            raise
        holds = truth_of(node, condition, role, not branches.open, why=error.message)
    return first() if holds else second()


class _UnlikeBranches(Exception):
    """The results of two branches differ in more than their sizes."""


class _Branches:
    """Traces the branches of an `If` for `F.cond`."""

    def __init__(self, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> None:
        self._graphs = {True: if_true, False: if_false}
        self._kinds: list[object] = []
        #: The branch that is being traced.
        self.open: bool | None = None

    def trace(self, branch: bool) -> Any:
        self.open = branch
        outputs = self._graphs[branch]()
        self.open = None
        self._kinds.append(_kind(outputs))
        if self._kinds[0] != self._kinds[-1]:
            raise _UnlikeBranches
        return outputs


def _kind(x: Any) -> object:
    return x.ndim if isinstance(x, Tensor) else (type(x), list(map(_kind, x)))


@contextmanager
def _dry_run(state: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Gives placeholders for an iteration's number and state. What is traced inside is dropped."""
    scope = active_scope().conditional("dry_run")
    types = [TensorType(DType.int64, ()), *(TensorType(x.dtype, x.shape) for x in state)]
    with tracing(scope):
        yield [traced(scope.graph.add_parameter(type), scope) for type in types]


def scan(step: Step, state: Sequence[Tensor], count: Size) -> list[Tensor]:
    """The state after `count` steps, followed by each output of all the steps on a new axis."""
    carried = len(state)
    with _dry_run(state) as placeholders:
        types = [x.type for x in step(*placeholders)[carried:]]
    zero = F.zeros((), dtype=DType.int64)
    stacks = [F.zeros((count, *type.shape), dtype=type.dtype) for type in types]

    def advance(carry: Any) -> Any:
        number, state, stacks = carry
        results = step(number, *state)
        pairs = zip(stacks, results[carried:], strict=True)
        store = ops.Scatter(0, "replace")
        return number + 1, results[:carried], [emit(store, *pair, number) for pair in pairs]

    _, final, stacks = _while_loop(lambda carry: carry[0] < count, advance, zero, [*state], stacks)
    return [*final, *stacks]


def _while_loop(test: Callable[[Any], Tensor], advance: Callable[[Any], Any], *start: Any) -> Any:
    try:
        return F.while_loop(dims.by_form(test), dims.by_form(advance), start)
    except InvalidTypeError as error:
        raise UnsupportedError(error.message) from None


@converts("Loop")
def loop(node: OnnxNode, trips: Tensor | None, condition: Tensor | None = None, *state: Any) -> Any:
    """As in ONNX Runtime, the body's condition ends it even if it is given no first one."""
    if not all(isinstance(x, Tensor) for x in state):
        raise UnsupportedError("it carries a sequence, and only tensors can be carried")
    holds = F.ones((), dtype=DType.bool) if condition is None else condition

    def body(number: Tensor, *state: Tensor) -> Any:
        """The next condition, state and outputs. The body runs only while the condition is true."""
        return node["body"](number, F.ones_like(holds), *state)

    def never_stops() -> bool:
        with _dry_run(state) as placeholders:
            again = node.known(body(*placeholders)[0])
        return again is not None and bool(again.all())

    if node.output_count > len(state):  # The length of stacked outputs must not depend on data.
        if condition is not None and not node.number(condition, "condition"):
            count: Size = 0
        elif trips is not None and never_stops():
            count = dims.maximum(node.size(trips, "trip count"), 0)
        else:
            raise UnsupportedError(
                "the length of its stacked outputs depends on its condition; give it a trip count, "
                "and have its body pass the condition on"
            )
        return scan(lambda *arguments: body(*arguments)[1:], state, count)
    if trips is None and condition is None and never_stops():
        raise InvalidModelError("it has neither a trip count nor a condition, so it never ends")

    def goes_on(carry: Any) -> Tensor:
        number, holds, _ = carry
        return F.reshape(holds if trips is None else holds & (number < trips), ())

    def advance(carry: Any) -> Any:
        number, _, state = carry
        again, *outputs = body(number, *state)
        return number + 1, again.reshape(holds.shape), outputs[: len(state)]

    _, _, final = _while_loop(goes_on, advance, F.zeros((), dtype=DType.int64), holds, [*state])
    return final


@converts("Scan")
def scan_op(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    if node.opset < 9:
        return _batched_scan(node, *inputs)
    body, carried = node["body"], len(inputs) - node["num_scan_inputs"]

    def with_axes(side: str, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        axes = node[f"scan_{side}_axes"] or [0] * len(tensors)
        backwards = node[f"scan_{side}_directions"] or [0] * len(tensors)
        return zip(tensors, axes, backwards, strict=True)

    rows = [
        F.moveaxis(F.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in with_axes("input", inputs[carried:])
    ]

    def step(number: Tensor, *state: Tensor) -> Any:
        return body(*state, *(x[number] for x in rows))

    results = scan(step, inputs[:carried], rows[0].shape[0])
    return results[:carried] + [
        F.moveaxis(F.flip(x, 0) if backwards else x, 0, axis)
        for x, axis, backwards in with_axes("output", results[carried:])
    ]


def _batched_scan(node: OnnxNode, lengths: Tensor | None, *inputs: Tensor) -> list[Tensor]:
    """The `Scan` of opset 8. Past a row's length, its state stands still and it gives zeros."""
    body, carried = node["body"], len(inputs) - node["num_scan_inputs"]
    sequences, (batch, longest) = inputs[carried:], inputs[carried].shape[:2]
    directions = node["directions"] or [0] * len(sequences)

    def scan_row(row: Tensor) -> list[Tensor]:
        length = longest if lengths is None else lengths[row]

        def step(time: Tensor, *state: Tensor) -> list[Tensor]:
            times = (F.maximum(-time + length - 1, 0) if back else time for back in directions)
            results = body(*state, *(x[row, t] for x, t in zip(sequences, times, strict=True)))
            idle = [*state, *map(F.zeros_like, results[carried:])]
            return [F.where(time < length, *pair) for pair in zip(results, idle, strict=True)]

        return scan(step, [x[row] for x in inputs[:carried]], longest)

    return scan(scan_row, [], batch)
