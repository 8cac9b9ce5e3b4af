"""`cond` and `while_loop`: branches and loops that are decided when the program runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stagec.errors import CaptureError, InvalidTypeError, user_location
from stagec.frontend.lazy.operations import realize
from stagec.frontend.operands import as_operand, dtype_of, is_symbolic_number
from stagec.frontend.promotion import as_operands, result_dtype, rounded
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.callables import check_accepts
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.tracing.eager import mark_varying
from stagec.frontend.tracing.emit import as_tensor, tensor_of_numbers
from stagec.frontend.tracing.growth import Growth
from stagec.frontend.tracing.writes import (
    Change,
    change_of,
    check_no_entry_is_lost,
    check_not_stale,
    check_unaliased,
    refusing_changed_state,
    undo_outer_writes,
)
from stagec.ir import dims
from stagec.ir.dims import Dim, Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Graph, Value
from stagec.ir.ops import Cond, While
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Runs `if_true(*operands)` if the bool scalar `pred` holds, and else `if_false(*operands)`.

    Both must return the same structure, dtypes and ranks. Where their sizes differ, that of the
    result depends on data. A number takes the dtype of the other branch's tensor. The results are
    copies, so a returned buffer is read at that point.

    In a capture, the Python code of both branches runs once, to trace them. The program runs only
    the chosen one, so only its writes happen, and only its sizes are checked.
    """
    check_functions(operands, if_true=if_true, if_false=if_false)
    holds = _as_predicate(pred, "pred")
    if (parent := current_scope()) is not None:
        predicate = _scalar_value(holds, parent)
        first = _trace_branch(if_true, operands, parent.conditional("if_true"), None)
        second = _trace_branch(if_false, operands, parent.conditional("if_false"), first.structure)
        return _add_cond(predicate, first, second, parent)
    chosen = if_true if holds else if_false
    structure, leaves = trees.flatten(chosen(*_as_arguments(operands)), is_operand)
    tensors = [to_tensor(x, DType.float64 if type(x) is float else None) for x in leaves]
    copies = (x._present_value() for x in map(_as_chosen, tensors, leaves))
    return trees.unflatten(structure, copies)


class _Branch(NamedTuple):
    """A branch whose function has been traced, and whose graph has no results yet."""

    scope: Scope
    arguments: list[Any]
    structure: trees.Tree
    #: What it has returned: numbers, and tensors as they were at its end.
    leaves: list[Any]
    writes: dict[Tensor, Change]


def _add_cond(predicate: Value, first: _Branch, second: _Branch, parent: Scope) -> Any:
    check_same_structure(first.structure, second.structure, "if_true returns", "if_false returns")
    changes = _joined(first.writes, second.writes)
    updated = [base for base, change in changes.items() if isinstance(change.value, Value)]
    _set_results(first, second, updated)
    _set_results(second, first, updated)
    for branch in (first, second):
        check_no_entry_is_lost({"operands": branch.arguments}, branch.scope)

    new_sizes = _choose_sizes(first.scope.graph, second.scope.graph, parent)
    (if_true, if_false), captured, sizes = _finish([first.scope, second.scope], parent)
    op = Cond(if_true, if_false, tuple(sizes), new_sizes)
    outputs = parent.graph.add(op, [predicate, *captured], user_location()).outputs
    count = len(first.leaves)
    new_values = dict(zip(updated, outputs[count:], strict=True))
    for base, change in changes.items():
        change._replace(value=new_values.get(base, change.value)).apply(base, parent)
    tensors = (traced(value, parent) for value in outputs[:count])
    return trees.unflatten(first.structure, map(_as_chosen, tensors, first.leaves, second.leaves))


def _choose_sizes(first: Graph, second: Graph, parent: Scope) -> tuple[Dim, ...]:
    """Lets the branches give each pair of sizes in which they differ. Gives a new size for each."""
    results = zip(first.results, second.results, strict=True)
    axes = (pair for left, right in results for pair in zip(left.shape, right.shape, strict=False))
    pairs = [pair for pair in dict.fromkeys(axes) if not dims.always_equal(*pair)]
    first.size_results, second.size_results = (tuple([x[side] for x in pairs]) for side in (0, 1))
    ends = [[end for size in pair for end in dims.bounds(size)] for pair in pairs]
    return tuple([parent.new_size(max(min(each), 0), max(each)) for each in ends])


def _trace_branch(
    fn: Callable[..., Any], operands: Sequence[Any], scope: Scope, order: trees.Tree
) -> _Branch:
    """The dicts that `fn` returns get their keys in the order of the structure `order`."""
    with tracing(scope):
        arguments = _as_arguments(operands)
        returned = trees.in_order_of(order, dims.by_value(fn)(*arguments))
        structure, leaves = trees.flatten(returned, is_operand)
        leaves = [traced(read(as_tensor(x), scope), scope) if is_array(x) else x for x in leaves]
    return _Branch(scope, arguments, structure, leaves, undo_outer_writes(scope))


def _set_results(branch: _Branch, other: _Branch, updated: Sequence[Tensor]) -> None:
    """Makes the graph of `branch` give what it returned, then each tensor that either writes."""
    scope, results = branch.scope, []
    with tracing(scope):
        for leaf, other_leaf in zip(branch.leaves, other.leaves, strict=True):
            results.append(read(to_tensor(leaf, _dtype_beside(leaf, other_leaf)), scope))
        for base in updated:
            last = branch.writes[base].value if base in branch.writes else read(base, scope)
            assert isinstance(last, Value)
            results.append(last)
    scope.graph.results = tuple(results)


def _as_chosen(result: Tensor, *leaves: Any) -> Tensor:
    """A choice between Python floats is a float32, which remembers its exact float64 value."""
    return rounded(result) if _are_python_floats(*leaves) else result


def _are_python_floats(*leaves: Any) -> bool:
    kinds = set(map(type, leaves))
    return float in kinds and kinds <= {int, float}


def _joined(first: dict[Tensor, Change], second: dict[Tensor, Change]) -> dict[Tensor, Change]:
    """The changes of either branch. A tensor that has missed a write in one stays invalid."""
    joined = first | second
    for base in first.keys() & second.keys():
        change = first[base] if isinstance(first[base].value, str) else second[base]
        by_subscript = first[base].by_subscript or second[base].by_subscript
        joined[base] = change._replace(by_subscript=by_subscript)
    return joined


def _dtype_beside(leaf: Any, other: Any) -> DType | None:
    """The dtype that a number takes from the other branch's leaf."""
    if isinstance(other, Tensor):
        return other.dtype
    if _are_python_floats(leaf, other):
        return DType.float64
    return None if isinstance(leaf, Tensor) else result_dtype(as_operands(leaf, other))


def while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Starts from `state = init`, and repeats `state = body(state)` while `cond(state)` holds.

    The state may nest, and keeps its structure, dtypes and ranks. Python numbers in it become
    scalars. A buffer in it stays that buffer, so `body` returns it in the same place. A write to
    a tensor of the state reaches that of `init`, as it would in Python.

    In a capture, the Python code of `cond` and `body` runs once. So a loop that changes a Python
    value which it also reads, or that draws from a generator such as NumPy's, raises
    `CaptureError`. If `body` changes a size of the state, both run again, on a state in which that
    size depends on data.
    """
    check_functions([init], cond=cond, body=body)
    structure, state = trees.flatten(_to_tensors(init), is_array)
    if (parent := current_scope()) is not None:
        loop = Loop(dims.by_value(cond), dims.by_value(body), structure)
        with refusing_changed_state(cond, body):
            return trees.unflatten(structure, iter(trace_loop(loop, state, parent)))
    loop = Loop(cond, body, structure)
    while True:
        holds = loop.test(state)
        realize(holds, *state)  # Each turn is one program: the next state, and its test.
        if not holds:
            return trees.unflatten(structure, (tensor._present_value() for tensor in state))
        state = list(map(_noting_growth, loop.step(state), state))


def _noting_growth(new: Tensor, old: Tensor) -> Tensor:
    return mark_varying(new, *set(new.shape).difference(old.shape)) if new.ndim else new


class Loop(NamedTuple):
    """The user's two functions, called on the leaves of a state with this structure."""

    cond: Callable[[Any], Any]
    body: Callable[[Any], Any]
    structure: trees.Tree
    #: Further state, which `body` lists anew each time that it is traced: tensors of the parent
    #: that it has read, each with its value for the next turn.
    added: Sequence[tuple[Tensor, Tensor]] = ()

    def test(self, state: Sequence[Tensor]) -> Tensor:
        holds = self.cond(trees.unflatten(self.structure, iter(state)))
        return _as_predicate(holds, "the result of cond")

    def step(self, state: Sequence[Tensor]) -> list[Tensor]:
        structure = self.structure
        result = self.body(trees.unflatten(structure, iter(state)))
        returned, leaves = trees.flatten(trees.in_order_of(structure, result), is_operand)
        check_same_structure(structure, returned, "init is", "body returns")
        following = [to_tensor(leaf, old.dtype) for leaf, old in zip(leaves, state, strict=True)]
        paths = trees.leaf_paths(structure, "state")
        for path, old, new in zip(paths, state, following, strict=True):
            if old.dtype is not new.dtype or old.ndim != new.ndim:
                raise InvalidTypeError(
                    f"a loop's state keeps its dtype and rank, but body turns {path} from "
                    f"{old.type} into {new.type}"
                )
        return following


def trace_loop(loop: Loop, state: Sequence[Tensor], parent: Scope) -> list[Tensor]:
    """Adds the loop to the graph of `parent`. Gives its final state, and then the `added` one."""
    carried = [tensor._value_in(parent) for tensor in state if not tensor.is_buffer]
    initial = [value.shape for value in carried]
    growth = Growth(initial, parent.new_size)
    while True:
        test, step, pairs = _trace_turn(loop, state, carried, growth.shapes, parent)
        following = [value.shape for value in step.graph.results[: len(carried)]]
        if not growth.widen(following):
            break
    step.graph.size_results = growth.sizes_in(following)
    changes = _changes_to_state(state, pairs, test, step)
    added = [old._value_in(parent) for old, _ in loop.added]
    graphs, captured, sizes = _finish([test, step], parent, len(carried), added, growth.sizes)
    op = While(graphs[0], graphs[1], (*growth.sizes_in(initial), *sizes), growth.sizes)
    node = parent.graph.add(op, [*carried, *captured], user_location())
    final = _carrying(state, node.outputs, parent)
    for position, change in changes.items():
        if isinstance(change.value, Value):
            change = change._replace(value=read(final[position], parent))
        change.apply(state[position], parent)
    return [*final, *(traced(value, parent) for value in node.outputs[len(carried) :])]


def _trace_turn(
    loop: Loop,
    state: Sequence[Tensor],
    carried: Sequence[Value],
    shapes: Sequence[Shape],
    parent: Scope,
) -> tuple[Scope, Scope, list[tuple[Tensor, Tensor]]]:
    """Traces both functions on these shapes. Gives their scopes, and each tensor with its next."""
    test, step = (parent.conditional(name, is_loop=True) for name in ("while_test", "while_step"))
    with tracing(test):
        current = _carrying(state, list(map(test.add_argument, carried, shapes)), test)
        test.graph.results = (_scalar_value(loop.test(current), test),)
    refuse_writes({x: change_of(x, test) for x in current} | undo_outer_writes(test), parent)
    with tracing(step):
        current = _carrying(state, list(map(step.add_argument, carried, shapes)), step)
        pairs = list(zip(current, loop.step(current), strict=True))
        buffers = [(old, new) for old, new in pairs if old.is_buffer]
        if any(new._value_in(step) is not old._value_in(step) for old, new in buffers):
            raise InvalidTypeError(
                "body must return each buffer of the loop's state in its place; to carry what a "
                "buffer holds instead, start from the view buffer[...] or the copy Tensor(buffer)"
            )
        step.graph.results = tuple(read(new, step) for old, new in pairs if not old.is_buffer)
        step.graph.results += tuple(read(new, step) for _, new in loop.added)
    refuse_writes(undo_outer_writes(step), parent)
    return test, step, pairs


def refuse_writes(changes: Mapping[Tensor, Change | None], parent: Scope) -> None:
    refused = {base: change for base, change in changes.items() if change}
    parent.capture.refused_writes.update(refused)
    for change in refused.values():
        raise CaptureError(
            "a loop can write only buffers, and in its body the tensors of its state; put this "
            "tensor in the state, or write x = x + y in place of x += y",
            change.location,
        )


def _changes_to_state(
    init: Sequence[Tensor], pairs: Sequence[tuple[Tensor, Tensor]], test: Scope, step: Scope
) -> dict[int, Change]:
    """How the body's writes to its state change the tensors of `init`, by their positions."""
    changes, role = {}, "a tensor of the loop's state"
    following = [new for _, new in pairs]
    carried = [position for position, tensor in enumerate(init) if not tensor.is_buffer]
    for position, parameter in zip(carried, step.graph.parameters, strict=False):
        old, new = pairs[position]
        for source in (init[position], new):
            check_not_stale(source, parameter, step, role)
        if (change := change_of(old, step)) is None:
            continue
        for tensors in (init, following):
            others = [*tensors[:position], *tensors[position + 1 :]]
            check_unaliased(tensors[position], others, [test, step], role, change)
        if new._base is not old or new._steps:
            reason = (
                f"at {change.location}, a loop writes a tensor of its state and then replaces it; "
                "start the loop from a copy, Tensor(x), or write x = x + y in place of x += y"
            )
            change = change._replace(value=reason)
        changes[position] = change
    return changes


def _carrying(state: Sequence[Tensor], values: Sequence[Value], scope: Scope) -> list[Tensor]:
    """`state` with `values` in place of all but its buffers."""
    remaining = iter(values)
    return [x if x.is_buffer else x._like(traced(next(remaining), scope)) for x in state]


def _finish(
    scopes: Sequence[Scope],
    parent: Scope,
    carried: int = 0,
    first: Sequence[Value] = (),
    growing: Sequence[Dim] = (),
) -> tuple[list[Graph], list[Value], list[Dim]]:
    """Gives each graph, after its `carried` parameters, one for every value that any captured.

    Of those values, `first` come first. Likewise the `growing` sizes are followed by the late sizes
    that any graph names.
    """
    extra = (value for scope in scopes for value in list(scope.operands.values())[carried:])
    captured = list(dict.fromkeys([*first, *extra]))
    for scope in scopes:
        scope.graph.parameters[carried:] = [scope.parameter_for(value) for value in captured]
    graphs, sizes = parent.capture.close([scope.graph for scope in scopes], growing)
    return graphs, captured, sizes


def is_operand(value: object) -> bool:
    return (
        is_array(value) or isinstance(value, int | float | np.generic) or is_symbolic_number(value)
    )


def to_tensor(value: Any, like: DType | None = None) -> Tensor:
    """An array or a number as a tensor. A number takes the dtype `like` if that is of its kind."""
    if is_array(value):
        return as_tensor(value)
    is_float = dtype_of(as_operand(value)).is_float
    keeps_own = like is None or like.is_bool or (is_float and not like.is_float)
    tensor = tensor_of_numbers(value, None if keeps_own else like)
    tensor._is_number = True
    return tensor


def _to_tensors(value: object, is_leaf: Callable[[object], bool] = is_operand) -> Any:
    structure, leaves = trees.flatten(value, is_leaf)
    return trees.unflatten(structure, map(to_tensor, leaves))


def _as_arguments(operands: Sequence[object]) -> list[Any]:
    return [_to_tensors(operand, is_array) for operand in operands]


def _as_predicate(value: object, role: str) -> Tensor:
    tensor = to_tensor(value) if is_operand(value) else None
    if tensor is None or not tensor.dtype.is_bool or tensor.size != 1:
        given = repr(value) if tensor is None else tensor.type
        raise InvalidTypeError(
            f"{role} must be one bool, not {given}; compare it, or reduce it with F.any or F.all"
        )
    return tensor


def _scalar_value(tensor: Tensor, scope: Scope) -> Value:
    return read(tensor.reshape(()) if tensor.shape else tensor, scope)


def check_functions(arguments: Sequence[Any], **functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise InvalidTypeError(f"{role} must be a function, not {function!r}")
        check_accepts(function, arguments, {})


def check_same_structure(
    first: trees.Tree, second: trees.Tree, first_role: str, second_role: str
) -> None:
    if first != second:
        raise InvalidTypeError(
            f"the structures differ: {first_role} {trees.sketch(first)}, "
            f"but {second_role} {trees.sketch(second)}"
        )
