"""`scan`: a loop over the first axis of some tensors, which stacks what each turn gives.

It is traced as a `While` of a fixed form. The state is the number of the turn, then the carry, and
then a stack for each output. The test compares that number with the length, and the step ends in
one scatter into each stack, which the compiler makes in place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.frontend.functions import views
from stagec.frontend.functions.casts import convert
from stagec.frontend.operands import kind_rank
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.tracing.control import (
    Loop,
    check_functions,
    check_same_structure,
    is_operand,
    to_tensor,
    trace_loop,
)
from stagec.frontend.tracing.emit import constant, emit, emit_all, resolve_size
from stagec.frontend.tracing.staging import call_in_own_capture
from stagec.frontend.tracing.writes import refusing_changed_state
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.dtypes import DType
from stagec.ir.ops import CheckSizes, Scatter
from stagec.ir.rules import Rules
from stagec.ir.types import SizeLike, as_shape
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees

__all__ = ["scan"]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: SizeLike | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each `x` along the first axis of `xs`, from `init` on.

    It gives the last carry, and all the `y` stacked along a new first axis. `init`, `xs` and `y`
    may nest, and may be or hold None. `length` is the number of turns, which is needed if `xs` has
    no tensor. With `reverse` the turns go from the last `x` to the first, and each `y` still stands
    in the place of its `x`.

    The carry keeps its structure, dtypes and shapes, except that a Python number in `init` takes
    the dtype that `step` gives it. Writes are as in `while_loop`, and each `x` is a view of `xs`.

    `step` is traced, also outside a capture, and is compiled once whatever the length.
    """
    check_functions([init, xs], step=step)
    parent = current_scope()
    if parent is None:
        arguments = init, xs, length, bool(reverse)
        results: tuple[Any, Any] = call_in_own_capture(
            lambda *given: scan(step, *given), "scan", arguments, {}
        )
        return results
    loop = _Scan(step, init, xs, length, bool(reverse), parent)
    with refusing_changed_state(None, step):
        while True:
            try:
                return loop.trace()
            except _Unsettled:
                continue


class _Unsettled(Exception):
    """The first carry has been fitted to the step, which must be traced again."""


class _Scan:
    """The loop of one call of `scan`."""

    def __init__(
        self,
        step: Callable[..., Any],
        init: Any,
        xs: Any,
        length: SizeLike | None,
        reverse: bool,
        parent: Scope,
    ) -> None:
        self._step, self._reverse, self._parent = dims.by_value(step), reverse, parent
        self._carry_tree, leaves = trees.flatten(init, is_operand)
        self._init = [to_tensor(leaf) for leaf in leaves]
        #: The numbers of `init` whose dtype is still open, by position.
        self._numbers = {i: x for i, x in enumerate(leaves) if type(x) in (bool, int, float)}
        self._xs_tree, leaves = trees.flatten(xs, is_operand)
        self._xs = [to_tensor(leaf) for leaf in leaves]
        self._length = _common_length(self._xs, list(trees.leaf_paths(self._xs_tree, "xs")), length)
        self._ys_tree: trees.Tree = None
        #: Each stack before the loop, and after a turn.
        self._stacks: list[tuple[Tensor, Tensor]] = []

    def trace(self) -> tuple[Any, Any]:
        structure, state = trees.flatten([constant(0, DType.int64), *self._init], is_array)
        loop = Loop(lambda state: state[0] < self._length, self._advance, structure, self._stacks)
        _, *final = trace_loop(loop, state, self._parent)
        leaves = iter(final)
        return trees.unflatten(self._carry_tree, leaves), trees.unflatten(self._ys_tree, leaves)

    def _advance(self, state: Sequence[Tensor]) -> list[Tensor]:
        turn, *carry = state
        position = convert(self._length - 1, turn.dtype) - turn if self._reverse else turn
        rows = (self._row(x, position) for x in self._xs)
        result = self._step(
            trees.unflatten(self._carry_tree, iter(carry)), trees.unflatten(self._xs_tree, rows)
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            shown = trees.sketch(trees.flatten(result, is_operand)[0])
            raise InvalidTypeError(f"step must return (carry, y) or (carry, None), not {shown}")
        following = self._next_carry(carry, result[0])
        self._ys_tree, ys = trees.flatten(result[1], is_operand)
        self._stacks[:] = [self._stacked(to_tensor(y), position) for y in ys]
        return [turn + 1, *following]

    def _row(self, x: Tensor, position: Tensor) -> Tensor:
        """A loop of no turns is traced too, for the types of its outputs and for its weights."""
        return _zeros(x.shape[1:], x.dtype) if self._length == 0 else x[position, ...]

    def _stacked(self, y: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        if not self._parent.knows(dims.symbols(*y.shape)):
            raise ShapeError(
                f"scan cannot stack a y of {y.type}, whose size may differ from turn to turn; "
                "pad it to a common size"
            )
        with tracing(self._parent):
            stack = _zeros((self._length, *y.shape), y.dtype)
        return stack, emit(Scatter(0, "replace"), stack, y, position)

    def _next_carry(self, carry: Sequence[Tensor], returned: object) -> list[Tensor]:
        tree, leaves = trees.flatten(trees.in_order_of(self._carry_tree, returned), is_operand)
        check_same_structure(self._carry_tree, tree, "init is", "the carry of step is")
        following = [to_tensor(leaf, old.dtype) for leaf, old in zip(leaves, carry, strict=True)]
        self._settle_init(carry, following)
        for path, old, new in zip(trees.leaf_paths(tree, "carry"), carry, following, strict=True):
            is_static = old.type.is_static and new.type.is_static
            if old.dtype is not new.dtype or (is_static and old.shape != new.shape):
                raise InvalidTypeError(
                    f"a carry keeps its type, but step turns {path} from {old.type} into {new.type}"
                )
            _require_equal(old.shape, new.shape, f"step changes the shape of {path}")
        # Sizes that are equal but written differently would make the loop's state seem to grow.
        pairs = zip(carry, following, strict=True)
        return [y if x.shape == y.shape else views.reshaped(y, x.shape) for x, y in pairs]

    def _settle_init(self, carry: Sequence[Tensor], following: Sequence[Tensor]) -> None:
        """Fits the numbers and the buffers of `init` to what the step makes of them."""
        settled = {}
        with tracing(self._parent):
            for position, (old, new) in enumerate(zip(carry, following, strict=True)):
                can_hold = kind_rank(new.dtype) >= kind_rank(old.dtype)
                if position in self._numbers and new.dtype is not old.dtype and can_hold:
                    settled[position] = to_tensor(self._numbers.pop(position), new.dtype)
                elif old.is_buffer and not new.is_buffer:
                    settled[position] = old[...]
        for position, tensor in settled.items():
            self._init[position] = tensor
        if settled:
            raise _Unsettled


def _zeros(shape: Sequence[Size], dtype: DType) -> Tensor:
    return views.stretched(constant(0, dtype), shape)


def _common_length(xs: Sequence[Tensor], paths: Sequence[str], length: SizeLike | None) -> Size:
    """The number of turns. Sizes that may differ at the call are checked there."""
    sizes = {} if length is None else {"length": as_shape([resolve_size(length)])[0]}
    for x, path in zip(xs, paths, strict=True):
        if not x.ndim:
            raise ShapeError(f"scan needs an axis to go along, but {path} is {x.type}")
        sizes[path] = x.shape[0]
    if not sizes:
        raise InvalidValueError("scan needs a tensor in xs, or a length")
    source = min(sizes, key=lambda name: not isinstance(sizes[name], int))
    for name, size in sizes.items():
        _require_equal([sizes[source]], [size], f"the lengths of {source} and {name} differ")
    return sizes[source]


def _require_equal(left: Sequence[Size], right: Sequence[Size], reason: str) -> None:
    rules = Rules()
    rules.same_shape(tuple(left), tuple(right), reason)
    for check in rules.checks:
        emit_all(CheckSizes.of(check))
