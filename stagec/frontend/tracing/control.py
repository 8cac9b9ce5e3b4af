"""Branches and loops that are decided when the program runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stagec.errors import InvalidTypeError, user_location
from stagec.frontend.lazy.operations import realize
from stagec.frontend.operators import is_symbolic_number
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.callables import check_accepts
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.tracing.trace import as_tensor, read, tensor_of_numbers
from stagec.ir import dims
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.ops import Cond, While
from stagec.runtime.arrays import is_array
from stagec.runtime.calling import trees


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` where the bool scalar `pred` holds, else `if_false(*operands)`.

    Both must return the same structure, dtypes and shapes; a number follows the dtype of the other
    branch's tensor. Only the chosen one runs, so only its writes to buffers happen. A buffer that
    a branch returns is read at that point.
    """
    _check_callable(if_true=if_true, if_false=if_false)
    for branch in (if_true, if_false):
        check_accepts(branch, operands, {})
    parent = current_scope()
    if parent is None:
        chosen = if_true if _as_predicate(pred, "pred") else if_false
        return _to_tensors(chosen(*_as_arguments(operands)))
    if_true, if_false = dims.by_value(if_true), dims.by_value(if_false)
    predicate = _predicate_value(pred, "pred", parent)
    scopes = [parent.conditional(name) for name in ("if_true", "if_false")]
    with tracing(scopes[0]):
        returned = if_true(*_as_arguments(operands))
        structure, first = _results_in(scopes[0], returned)
    with tracing(scopes[1]):
        returned = if_false(*_as_arguments(operands))
        other_structure, second = _results_in(scopes[1], trees.in_order_of(structure, returned))
    _check_same_structure(structure, other_structure, "if_true returns", "if_false returns")
    for scope, own, others in ((scopes[0], first, second), (scopes[1], second, first)):
        with tracing(scope):
            results = map(_to_tensor, own, map(_strong_dtype, others))
            scope.graph.results = tuple(read(result, scope) for result in results)
    graphs, captured = _finish(scopes, parent, 0)
    node = parent.graph.add(Cond(*graphs), [predicate, *captured], user_location())
    return trees.unflatten(structure, (traced(value, parent) for value in node.outputs))


def _results_in(scope: Scope, returned: object) -> tuple[trees.Tree, list[Any]]:
    """The structure of a branch's result, and its leaves: numbers, and tensors as they are now."""
    structure, leaves = trees.flatten(returned, _is_operand)
    return structure, [
        traced(read(as_tensor(leaf), scope), scope) if is_array(leaf) else leaf for leaf in leaves
    ]


def _strong_dtype(leaf: object) -> DType | None:
    return leaf.dtype if isinstance(leaf, Tensor) else None


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Starts from `state = init`, and repeats `state = body(state)` while `cond(state)` holds.

    The state may nest, and keeps its structure, dtypes and shapes. Python numbers in it become
    scalars. A buffer in it stays that buffer, so `body` returns it in the same place.
    """
    _check_callable(cond=cond, body=body)
    for function in (cond, body):
        check_accepts(function, [init], {})
    structure, state = trees.flatten(_to_tensors(init), is_array)
    parent = current_scope()
    if parent is None:
        return _loop_in_python(cond, body, structure, state)

    cond, body = dims.by_value(cond), dims.by_value(body)
    carried = [tensor._value_in(parent) for tensor in state if not tensor.is_buffer]
    test, step = parent.conditional("while_test"), parent.conditional("while_step")
    with tracing(test):
        current = _carrying(state, [test.add_argument(value) for value in carried], test)
        holds = cond(trees.unflatten(structure, iter(current)))
        test.graph.results = (_predicate_value(holds, "the result of cond", test),)
    with tracing(step):
        current = _carrying(state, [step.add_argument(value) for value in carried], step)
        pairs = list(zip(current, _next_state(body, structure, current), strict=True))
        if any(
            old.is_buffer and new._value_in(step) is not old._value_in(step) for old, new in pairs
        ):
            raise InvalidTypeError(
                "body must return each buffer of the loop's state in its place; to carry what a "
                "buffer holds instead, start from buffer[...]"
            )
        step.graph.results = tuple(read(new, step) for old, new in pairs if not old.is_buffer)
    graphs, captured = _finish([test, step], parent, len(carried))
    node = parent.graph.add(While(*graphs), [*carried, *captured], user_location())
    return trees.unflatten(structure, iter(_carrying(state, node.outputs, parent)))


def _loop_in_python(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    structure: trees.Tree,
    state: Sequence[Tensor],
) -> Any:
    """The loop outside a capture. Each turn is one program: the next state, and its test."""
    while True:
        holds = _as_predicate(cond(trees.unflatten(structure, iter(state))), "the result of cond")
        realize(holds, *state)
        if not holds:
            return trees.unflatten(structure, iter(state))
        state = _next_state(body, structure, state)


def _carrying(state: Sequence[Tensor], values: Sequence[Value], scope: Scope) -> list[Tensor]:
    """`state` with `values` in place of all but its buffers."""
    remaining = iter(values)
    return [tensor if tensor.is_buffer else traced(next(remaining), scope) for tensor in state]


def _next_state(
    body: Callable[[Any], Any], structure: trees.Tree, state: Sequence[Tensor]
) -> list[Tensor]:
    result = body(trees.unflatten(structure, iter(state)))
    returned, leaves = trees.flatten(trees.in_order_of(structure, result), _is_operand)
    _check_same_structure(structure, returned, "init is", "body returns")
    following = [_to_tensor(leaf, old.dtype) for leaf, old in zip(leaves, state, strict=True)]
    for path, old, new in zip(trees.leaf_paths(structure, "state"), state, following, strict=True):
        is_static = old.type.is_static and new.type.is_static
        if old.dtype is not new.dtype or (is_static and old.shape != new.shape):
            raise InvalidTypeError(
                f"a loop's state keeps its type, but body turns {path} from {old.type} into "
                f"{new.type}"
            )
    return following


def _finish(
    scopes: Sequence[Scope], parent: Scope, carried: int
) -> tuple[list[Graph], list[Value]]:
    """Gives each graph, after its `carried` parameters, one for every value that any captured."""
    extra = (value for scope in scopes for value in list(scope.operands.values())[carried:])
    captured = list(dict.fromkeys(extra))
    for scope in scopes:
        scope.graph.parameters[carried:] = [scope.parameter_for(value) for value in captured]
    return [parent.capture.intern(scope.graph) for scope in scopes], captured


def _is_operand(value: object) -> bool:
    return (
        is_array(value) or isinstance(value, int | float | np.generic) or is_symbolic_number(value)
    )


def _to_tensor(value: Any, like: DType | None = None) -> Tensor:
    """An array or a number as a tensor. A number takes the dtype `like` if that is of its kind."""
    if is_array(value):
        return as_tensor(value)
    tensor = tensor_of_numbers(value)
    if like is None or like.is_bool or (tensor.dtype.is_float and not like.is_float):
        return tensor
    return tensor_of_numbers(value, like)


def _to_tensors(value: object, is_leaf: Callable[[object], bool] = _is_operand) -> Any:
    structure, leaves = trees.flatten(value, is_leaf)
    return trees.unflatten(structure, map(_to_tensor, leaves))


def _as_arguments(operands: Sequence[object]) -> list[Any]:
    return [_to_tensors(operand, is_array) for operand in operands]


def _as_predicate(value: object, role: str) -> Tensor:
    tensor = _to_tensor(value) if _is_operand(value) else None
    if tensor is None or not tensor.dtype.is_bool or tensor.size != 1:
        given = repr(value) if tensor is None else tensor.type
        raise InvalidTypeError(
            f"{role} must be one bool, not {given}; compare it, or reduce it with F.any or F.all"
        )
    return tensor


def _predicate_value(value: object, role: str, scope: Scope) -> Value:
    tensor = _as_predicate(value, role)
    return read(tensor.reshape(()) if tensor.shape else tensor, scope)


def _check_callable(**functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise InvalidTypeError(f"{role} must be a function, not {function!r}")


def _check_same_structure(
    first: trees.Tree, second: trees.Tree, first_role: str, second_role: str
) -> None:
    if first != second:
        raise InvalidTypeError(
            f"the structures differ: {first_role} {trees.sketch(first)}, "
            f"but {second_role} {trees.sketch(second)}"
        )
