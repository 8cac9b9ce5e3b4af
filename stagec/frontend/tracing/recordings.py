"""Lets a function of F repeat the nodes that it made before, for arguments of the same types.

A layer that is traced at each site makes the same calls each time. Checking their arguments and
inferring their types again would be most of the time that a deep template takes to compile.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, ParamSpec

from stagec.errors import user_location
from stagec.frontend.hints import explain_misfit
from stagec.frontend.promotion import unrounded
from stagec.frontend.state.keys import exact_text
from stagec.frontend.tensor import Tensor, traced_view
from stagec.frontend.tracing.capture import Scope, current_scope
from stagec.frontend.views import Step, View
from stagec.ir import dims
from stagec.ir.graph import Node, Value
from stagec.ir.ops import DimValue
from stagec.ir.scopes import named_sizes
from stagec.ir.types import TensorType

P = ParamSpec("P")

_SCALARS = frozenset({NoneType, EllipsisType, bool, int, str})


class _NotReplayable(Exception):
    """An argument is concrete data, a buffer or an arbitrary object, which no key describes."""


class _Recording(NamedTuple):
    """The nodes of one call. Values are numbered: its operands, then the outputs of the nodes."""

    steps: list[tuple[Node, list[int]]]
    result: int
    #: Whether a result of rank 0 acts as a number, so that `+=` replaces it and writes nothing.
    is_number: bool
    #: If the result is a view of the first operand, the steps that lead to it.
    view: tuple[Step, ...] | None


def replayed(fn: Callable[P, Tensor], gives_views: bool = False) -> Callable[P, Tensor]:
    """Marks a function whose nodes follow from the types of its tensors and its other arguments.

    It also does the work of `explaining_calls`, which spares each call a second wrapper.
    """
    traced_fn = dims.by_form(fn)

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        try:
            scope = current_scope()
            if scope is None:
                return fn(*args, **kwargs)
            tensors: list[Tensor] = []
            try:
                types = _key_of((*args, *kwargs.values()) if kwargs else args, tensors)
                view_key = _view_key(tensors[0]) if gives_views and tensors else None
            except (_NotReplayable, RecursionError):
                return traced_fn(*args, **kwargs)
            operands = [tensor._value_in(scope) for tensor in tensors]
            aliases = map(operands.index, operands)  # Tells `f(x, x)` from `f(x, y)`.
            key = fn, types, view_key, *kwargs, *aliases
            recordings = scope.capture.recordings
            if (recording := recordings.get(key)) is not None:
                return _replay(recording, tensors, operands, scope)
            start = len(scope.graph.nodes)
            result = traced_fn(*args, **kwargs)
            nodes = scope.graph.nodes[start:]
            if not (scope.capture.has_late_sizes and _reads_sizes(nodes, operands)):
                recordings[key] = _record(nodes, tensors, operands, result)
            return result
        except TypeError as error:
            explain_misfit(error, fn, args, kwargs)
            raise

    return call


def replayed_view(fn: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`replayed`, for a function that may give a view of its first argument."""
    return replayed(fn, gives_views=True)


def _view_key(tensor: Tensor) -> Hashable:
    """How a view lies in its base, which decides whether its reshape is a view too."""
    if tensor._view is None:
        return None
    base, steps, _ = tensor._view
    if base._traced_value is None:
        raise _NotReplayable
    return (base._traced_value.type._key, *[step.op.key for step in steps]) if steps else None


def _key_of(arguments: Iterable[Any], tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """The types of the tensors, which are appended to `tensors`, and the values of the rest."""
    parts: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind in _SCALARS:
            parts += kind, argument
        elif isinstance(argument, Tensor):
            value = argument._traced_value
            if value is None or type(value.type) is not TensorType:
                raise _NotReplayable
            if unrounded(argument) is not None:  # It has a second value, in float64.
                raise _NotReplayable
            tensors.append(argument)
            parts.append(value.type._key)
            if not value.type.shape:
                parts.append(argument._is_number)
        elif kind is tuple or kind is list:
            parts += kind, _key_of(argument, tensors)
        elif (text := exact_text(argument)) is not None:
            parts += kind, text
        else:
            raise _NotReplayable
    return tuple(parts)


def _reads_sizes(nodes: Sequence[Node], operands: Sequence[Value]) -> bool:
    """Whether the nodes make or name a late size that the types of the operands do not."""
    given = dims.late_symbols(*(size for value in operands for size in value.shape)).keys()
    return any(node.op.made_sizes or named_sizes(node).keys() - given for node in nodes)


def _record(
    nodes: Sequence[Node], tensors: Sequence[Tensor], operands: list[Value], result: Tensor
) -> _Recording | None:
    """The recording of a call. None if it used what depends on the scope, as a dim's value."""
    values = [*operands, *(value for node in nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}
    is_closed = numbers.keys() >= {value for node in nodes for value in node.inputs}
    if not is_closed or any(isinstance(node.op, DimValue) for node in nodes):
        return None
    if result._traced_value not in numbers or any(result is tensor for tensor in tensors):
        return None
    view = None
    if result._view is not None:
        if not tensors or result._base is not tensors[0]._base:
            return None
        view = result._steps[len(tensors[0]._steps) :]
        if any(step.starts for step in view):  # Traced starts belong to this call alone.
            return None
    steps = [(node, [numbers[value] for value in node.inputs]) for node in nodes]
    return _Recording(steps, numbers[result._traced_value], result._is_number, view)


def _replay(
    recording: _Recording, tensors: Sequence[Tensor], values: list[Value], scope: Scope
) -> Tensor:
    location = user_location()
    for template, inputs in recording.steps:
        node = template.repeated(template.op, map(values.__getitem__, inputs), location)
        scope.graph.nodes.append(node)
        values += node.outputs
    view = None
    if recording.view is not None:
        view = View(tensors[0]._base, tensors[0]._steps + recording.view)
    result = traced_view(values[recording.result], scope, view)
    result._is_number = recording.is_number
    return result
