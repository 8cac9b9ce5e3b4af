"""`vmap`: a function of one example, traced once and rewritten to compute a batch of them.

This module traces the function, and matches `in_axes` and `out_axes` with its arguments and
results. The rules that batch each op are in `compiler/transforms/vmap/`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from stagec.compiler.transforms.vmap.batch import Batch, Operand, move_axis
from stagec.compiler.transforms.vmap.rules import rule_for
from stagec.errors import AxisError, InvalidTypeError, InvalidValueError, user_location
from stagec.frontend.hints import explaining_calls
from stagec.frontend.operands import is_symbolic_number
from stagec.frontend.state.walk import Wrapper
from stagec.frontend.storage import read
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.callables import check_accepts, choose_name, positional_parameters
from stagec.frontend.tracing.capture import Scope, current_scope, tracing
from stagec.frontend.tracing.emit import as_tensor, emit_all, resolve_size
from stagec.frontend.tracing.staging import call_in_own_capture
from stagec.frontend.tracing.writes import (
    Change,
    change_of,
    check_no_entry_is_lost,
    check_not_stale,
    check_unaliased,
    undo_outer_writes,
)
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.graph import Value
from stagec.ir.indices import replace_axis
from stagec.ir.ops import CheckSizes
from stagec.ir.rules import Rules
from stagec.ir.scopes import made_in
from stagec.ir.types import BufferType, SizeLike, as_shape
from stagec.runtime.arrays.host import is_array
from stagec.runtime.calling import trees
from stagec.runtime.calling.statics import Static


@explaining_calls
def vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: SizeLike | None = None,
) -> Callable[..., Any]:
    """Turns a function of one example into a function of a batch.

    `fn` is traced once, and each of its ops gains a batch axis, so the program has the kernels of
    one that was batched by hand. The result takes concrete tensors and arrays. It also works inside
    a staged function, where the number of examples may be symbolic.

    `in_axes` says along which axis each positional argument holds the examples, and `out_axes`
    where each result gets them. Each of them is one of these:

    - An int, which may be negative. A result that all examples share is repeated along that axis.
    - None, for an argument that all examples share, which may be any object. For a result, None
      raises `InvalidValueError` if it depends on the example.
    - A tuple, list, dict, named tuple or dataclass, with an entry for each part of the arguments or
      the result. An int or None covers everything below it.

    Keyword arguments are mapped over axis 0, so bind an option with `functools.partial`. Mapped
    axes must have one size. `axis_size` gives the number of examples where no argument is mapped.

    The tensors of `fn` are traced, also outside a capture, so it cannot read their values. A write
    to a mapped argument reaches the caller's tensor.
    """
    in_axes, out_axes = _as_axes(in_axes, "in_axes"), _as_axes(out_axes, "out_axes")
    return MappedFunction(fn, in_axes, out_axes, axis_size)


class MappedFunction(Wrapper):
    """What `vmap` returns. In a class, it is a method, whose `in_axes` count `self`."""

    def __init__(
        self, fn: Callable[..., Any], in_axes: Any, out_axes: Any, axis_size: SizeLike | None
    ) -> None:
        self._name = choose_name(fn, None)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_axes, self._out_axes, self._axis_size = fn, in_axes, out_axes, axis_size

    def _parts(self) -> tuple[object, ...]:
        return vmap, self._fn, self._in_axes, self._out_axes, self._axis_size

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @dims.by_form
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parent = current_scope()
        if parent is None:
            return call_in_own_capture(self, self._name, args, kwargs)
        check_accepts(self._fn, args, kwargs)
        example = _Example(self._name, parent)
        given = example.arguments(self._argument_leaves(args, kwargs))
        size = example.batch_size(self._axis_size)
        structure, _ = trees.flatten((args, kwargs), _is_leaf, wrappers=2)
        args, kwargs = trees.unflatten(structure, iter(given))
        with tracing(example.scope):
            returned = dims.by_value(self._fn)(*args, **kwargs)
            leaves = _leaves_with_axes(returned, self._out_axes, "result", "out_axes")
            computed = [leaf for leaf in leaves if _is_computed(leaf)]
            tensors = [as_tensor(leaf.value) for leaf in computed]
            example.scope.graph.results = tuple(read(x, example.scope) for x in tensors)
        outputs = iter(example.batch(size, computed))
        check_no_entry_is_lost({"args": args, "kwargs": kwargs}, example.scope)
        results = (next(outputs) if _is_computed(leaf) else leaf.value for leaf in leaves)
        return trees.unflatten(trees.flatten(returned, _is_leaf)[0], results)

    def _argument_leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[_Leaf]:
        axes = self._in_axes
        if trees.kind_of(axes) is None:
            axes = [axes] * len(args)
        if not isinstance(axes, tuple | list) or len(axes) != len(args):
            raise InvalidValueError(
                f"in_axes must be an int, None, or a tuple with an entry for each of the "
                f"{len(args)} positional arguments, not {axes!r}"
            )
        names = positional_parameters(self._fn)[: len(args)]
        names += [f"args[{position}]" for position in range(len(names), len(args))]
        arguments = [*zip(args, axes, names, strict=True), *((kwargs[k], 0, k) for k in kwargs)]
        return [leaf for argument in arguments for leaf in _leaves_with_axes(*argument, "in_axes")]


def _is_computed(result: _Leaf) -> bool:
    """Whether a result is a tensor, or a number that becomes one. Others pass as they are."""
    value = result.value
    is_number = isinstance(value, int | float | np.number | np.bool_) or is_symbolic_number(value)
    return is_array(value) or (is_number and result.axis is not None)


class _Mapped(NamedTuple):
    """A mapped argument: the caller's tensor, its value there, and the example's parameter."""

    tensor: Tensor
    path: str
    axis: int
    value: Value
    parameter: Value


class _Example:
    """The trace of one example, and the values of the batch that its parameters stand for."""

    def __init__(self, name: str, parent: Scope) -> None:
        self.parent = parent
        self.scope = Scope(
            name, parent.capture, parent, parent.dim_names, parent.sites, parent.is_conditional
        )
        #: The mapped arguments, by the tensor that the function got for each.
        self._mapped: dict[Tensor, _Mapped] = {}
        #: One of them for each parameter. Those with the same value and axis share a parameter.
        self._distinct: dict[tuple[Value, int], _Mapped] = {}
        self._unmapped: list[Tensor] = []

    def arguments(self, leaves: Sequence[_Leaf]) -> list[Any]:
        """The leaves for the function. An unmapped view of a mapped buffer becomes a copy."""
        mapped = {x for x, _, axis in leaves if axis is not None and isinstance(x, Tensor)}
        given = []
        for leaf in leaves:
            view = leaf.value._view if isinstance(leaf.value, Tensor) else None
            is_frozen = leaf.axis is None and view and view.base.is_buffer and view.base in mapped
            given.append(leaf.value._present_value() if is_frozen else self._argument(leaf))
        return given

    def _argument(self, leaf: _Leaf) -> Any:
        if leaf.axis is None:
            if not is_array(leaf.value):
                return leaf.value
            self._unmapped.append(as_tensor(leaf.value))
            return self._unmapped[-1]
        if not is_array(leaf.value):
            raise InvalidTypeError(
                f"vmap maps over tensors and arrays, but {leaf.path} is {leaf.value!r}; pass it by "
                "position with None in in_axes, or bind it with functools.partial"
            )
        tensor = as_tensor(leaf.value)
        value = tensor._value_in(self.parent)
        axis = leaf.axis_in(len(value.shape), "in_axes")
        if (value, axis) not in self._distinct:
            example_type = type(value.type)(value.dtype, replace_axis(value.shape, axis))
            parameter = self.scope.graph.add_parameter(example_type)
            self._distinct[value, axis] = _Mapped(tensor, leaf.path, axis, value, parameter)
        mapped = self._distinct[value, axis]._replace(tensor=tensor, path=leaf.path)
        example = traced(mapped.parameter, self.scope)
        self._mapped[example] = mapped
        return example

    def batch_size(self, axis_size: SizeLike | None) -> Size:
        """The number of examples. Sizes that may differ at the call are checked there."""
        sizes: dict[str, Size] = {
            f"axis {x.axis} of {x.path}": x.value.shape[x.axis] for x in self._distinct.values()
        }
        if axis_size is not None:
            (sizes["axis_size"],) = as_shape([resolve_size(axis_size)])
        if not sizes:
            raise InvalidValueError("vmap needs an argument that in_axes maps, or an axis_size")
        fixed = [source for source, size in sizes.items() if isinstance(size, int)]
        source, rules = (fixed or list(sizes))[0], Rules()
        for other, size in sizes.items():
            reason = f"the number of examples differs between {source} and {other}"
            rules.equal(sizes[source], size, reason)
        for check in rules.checks:
            emit_all(CheckSizes.of(check))
        return sizes[source]

    def batch(self, size: Size, results: Sequence[_Leaf]) -> list[Tensor]:
        """Adds the batched ops to the parent's graph, and gives their results."""
        self._check_buffers()
        changes = self._writes_to_arguments()
        # The new values of written arguments leave the graph as further results.
        updated = {x: c.value for x, c in changes.items() if isinstance(c.value, Value)}
        self.scope.graph.results += tuple(updated.values())
        graph, capture = self.parent.graph, self.parent.capture
        batch = Batch(graph, user_location(), size, rule_for, capture.close, capture.numbers)
        outputs = batch.inline(self.scope.graph, self._operands(batch), None)
        self.parent.adopt(made_in(self.scope.graph))
        written = [self._mapped[example] for example in updated]
        leaves = [*results, *(_Leaf(x.tensor, x.path, x.axis) for x in written)]
        values = [_placed(output, leaf, size) for output, leaf in zip(outputs, leaves, strict=True)]
        self._refuse_outer_writes()
        updated = dict(zip(updated, values[len(results) :], strict=True))
        for example, change in changes.items():
            own = change._replace(value=updated.get(example, change.value))
            own.apply(self._mapped[example].tensor, self.parent)
        return [traced(value, self.parent) for value in values[: len(results)]]

    def _writes_to_arguments(self) -> dict[Tensor, Change]:
        """The writes to mapped arguments. Refuses one that an alias of its argument would miss."""
        for mapped in self._mapped.values():
            check_not_stale(mapped.tensor, mapped.parameter, self.scope, mapped.path)
        changes = {x: change for x in self._mapped if (change := change_of(x, self.scope))}
        for example, change in changes.items():
            others = [mapped.tensor for x, mapped in self._mapped.items() if x is not example]
            tensor, path, *_ = self._mapped[example]
            check_unaliased(tensor, [*others, *self._unmapped], [self.scope], path, change)
        return changes

    def _refuse_outer_writes(self) -> None:
        """Invalidates unmapped tensors that were written, since each example wrote its own copy."""
        for base, change in undo_outer_writes(self.scope).items():
            reason = (
                f"at {change.location}, the examples of a vmap write a tensor that is not mapped; "
                "give it an axis in in_axes, or write x = x + y in place of x += y"
            )
            change._replace(value=reason).apply(base, self.parent)

    def _operands(self, batch: Batch) -> list[Operand]:
        """What the batch passes for each parameter of the example's graph."""
        operands = {p: Operand(batch.term(x), None) for p, x in self.scope.operands.items()}
        for _, _, axis, value, parameter in self._distinct.values():
            if isinstance(value.type, BufferType):
                operands[parameter] = Operand(batch.term(value), axis)
            else:
                examples = move_axis(batch.term(value), axis, 0)
                operands[parameter] = Operand(examples.reshape(batch.size, *parameter.shape), 0)
        return [operands[parameter] for parameter in self.scope.graph.parameters]

    def _check_buffers(self) -> None:
        """Refuses two views of one buffer, through which examples would see each other's writes."""
        seen = set(self.scope.operands.values())
        for _, path, _, value, _ in self._distinct.values():
            if isinstance(value.type, BufferType) and value in seen:
                raise InvalidValueError(
                    f"the buffer {path} is mapped, and is also used whole or along another axis; "
                    "to read it that way, pass a copy of its contents, Tensor(buffer)"
                )
            seen.add(value)


def _placed(output: Operand, leaf: _Leaf, size: Size) -> Value:
    """A result with its examples along the axis that `out_axes` asks for."""
    if leaf.axis is not None:
        return move_axis(output.stacked(size), 0, leaf.axis_in(output.rank + 1, "out_axes")).value
    if output.is_batched:
        raise InvalidValueError(
            f"out_axes is None for {leaf.path}, but it depends on the example; give it an axis"
        )
    return output.term.value


class _Leaf(NamedTuple):
    """One entry of an argument or a result, how Python reaches it, and its axis, if it has one."""

    value: Any
    path: str
    axis: int | None

    def axis_in(self, rank: int, role: str) -> int:
        """The axis, counted from the front of a tensor of this rank."""
        assert self.axis is not None
        if not -rank <= self.axis < rank:
            raise AxisError(
                f"{role} gives {self.path} the axis {self.axis}, but it has {rank} axes"
            )
        return self.axis % rank


def _is_leaf(value: object) -> bool:
    """Whether `value` is neither a container nor None, which holds nothing."""
    is_whole = trees.kind_of(value) is None or is_array(value) or is_symbolic_number(value)
    return is_whole and value is not None


def _as_axes(axes: object, role: str) -> Any:
    """A copy of a tree of ints and None, checked."""

    def as_axis(axis: Any) -> int:
        if not isinstance(axis, bool):
            with suppress(TypeError):
                return operator.index(axis)
        raise InvalidTypeError(f"{role} holds ints and None, not {axis!r}")

    tree, leaves = trees.flatten(axes, _is_leaf)
    return trees.unflatten(tree, map(as_axis, leaves))


def _leaves_with_axes(value: object, axes: object, path: str, role: str) -> list[_Leaf]:
    """The leaves of `value`, each with the entry of `axes` that covers it."""
    tree, leaves = trees.flatten(value, _is_leaf)
    places = _places(tree, axes, path, role)
    return [_Leaf(leaf, *place) for leaf, place in zip(leaves, places, strict=True)]


def _places(tree: trees.Tree, axes: Any, path: str, role: str) -> Iterator[tuple[str, int | None]]:
    kind = trees.kind_of(axes)
    if kind is None:
        yield from ((leaf_path, axes) for leaf_path in trees.leaf_paths(tree, path))
        return
    entries = _entries_for(tree, axes, kind) if isinstance(tree, trees.Branch) else None
    if entries is None:
        raise InvalidValueError(
            f"{role} must be a prefix of what it describes, but gives {axes!r} for {path}, "
            f"which is {trees.sketch(tree)}"
        )
    assert isinstance(tree, trees.Branch)
    for position, (child, entry) in enumerate(zip(tree.children, entries, strict=True)):
        yield from _places(child, entry, path + trees.step_to(tree, position), role)


def _entries_for(tree: trees.Branch, axes: Any, kind: trees.Kind) -> Sequence[Any] | None:
    """The entry of `axes` for each child of `tree`. None if the two differ in structure."""
    keys, entries = trees.contents(axes, kind)
    if len(entries) != len(tree.children):
        return None
    if kind in ("tuple", "list"):
        return entries if tree.kind in ("tuple", "list", "namedtuple") else None
    by_key = dict(zip(map(Static, keys), entries, strict=True))
    if kind != tree.kind or by_key.keys() != set(tree.keys):
        return None
    return [by_key[key] for key in tree.keys]
