"""Reshapes, permutations, slices and broadcasts for the functions of F, on checked arguments.

`view` and `view_by` give a tensor that knows its base, so that a write goes through. The others,
such as `reshaped`, give a value of its own. None of them adds a node that would do nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from stagec.frontend.lazy import pending
from stagec.frontend.storage import first_use
from stagec.frontend.tensor import Tensor, concrete_view, lazy_tensor, traced_view
from stagec.frontend.tracing.capture import current_scope
from stagec.frontend.tracing.emit import emit
from stagec.frontend.views import Step, View, ViewOp, has_strides, merged, regroups
from stagec.ir.dims import Shape, Size
from stagec.ir.indices import replace_axis
from stagec.ir.ops import Broadcast, Concat, DynamicSlice, Iota, Permute, Reshape, Slice
from stagec.ir.types import as_shape

#: These ops are cached, since working out the key of a new op takes longer than recording it.
reshaping, _joining = lru_cache(1024)(Reshape), lru_cache(Concat)


def unchanged(x: Tensor) -> Tensor:
    """The result of a function that has nothing to do: what `x` holds now, whatever comes later."""
    return x._present_value()


def view(x: Tensor, *ops: ViewOp) -> Tensor:
    """`ops` in turn, as a view of `x` wherever NumPy's would be."""
    return view_by(x, steps_of(x.shape, ops))


def view_by(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """Like `view`, for ops that `steps_of` has made into steps."""
    scope = current_scope()
    if x._is_concrete and not (scope and steps):
        for step in steps:
            pending.infer(step.op, ((x.dtype, step.source),))  # Raises if it does not fit.
        made = view_after(x, steps)
        return followed(x, steps) if made is None else concrete_view(made)
    result = followed(x, steps)
    if scope is None:
        return result
    return traced_view(result._value_in(scope), scope, view_after(x, steps))


def element(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """The one element that checked `steps` lead to. As in NumPy, it is a number and no view."""
    if current_scope() is None and not x.is_shared:
        return lazy_tensor(pending.follow(x._as_lazy(), steps))
    number = followed(x, steps)
    number._is_number = True
    return number


def steps_of(shape: Shape, ops: Sequence[ViewOp], starts: Sequence[Tensor] = ()) -> list[Step]:
    """The steps for `ops` on a tensor of `shape`, without those that would do nothing."""
    steps = []
    for op in ops:
        match op:
            case Permute(axes):
                step = Step(op, shape, tuple([shape[axis] for axis in axes if axis < len(shape)]))
                is_idle = axes == tuple(range(len(shape)))
            case DynamicSlice(axes, sizes):
                cut = dict(zip(axes, sizes, strict=True))
                window = tuple(cut.get(axis, size) for axis, size in enumerate(shape))
                step, is_idle = Step(op, shape, window, tuple(map(unchanged, starts))), False
            case Slice():
                step, rank = Step(op, shape, op.shape), len(shape)
                is_idle = (op.shape, op.starts, op.steps) == (shape, (0,) * rank, (1,) * rank)
            case _:
                step, is_idle = Step(op, shape, op.shape), op.shape == shape
        if not is_idle:
            steps.append(step)
            shape = step.shape
    return steps


def followed(x: Tensor, steps: Sequence[Step]) -> Tensor:
    """The value that `steps` lead to from `x`."""
    for step in steps:
        x = emit(step.op, x, *step.starts)
    return x if steps else unchanged(x)


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(shape)
    return unchanged(x) if shape == x.shape else emit(reshaping(shape), x)


def flattened(x: Tensor) -> Tensor:
    return reshaped(x, (x.size,))


def without_axes(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` without `axes`, which have size 1."""
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    return unchanged(x) if list(axes) == list(range(x.ndim)) else emit(Permute(tuple(axes)), x)


def moved(x: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> Tensor:
    return permuted(x, moving(x.ndim, sources, destinations).axes)


def moving(rank: int, sources: Sequence[int], destinations: Sequence[int]) -> Permute:
    """Takes each source axis to its destination, and leaves the others in their order."""
    order = [axis for axis in range(rank) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return Permute(tuple(order))


def stretched(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = tuple(shape)
    return unchanged(x) if shape == x.shape else emit(Broadcast(shape), x)


def sliced(x: Tensor, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Tensor:
    return followed(x, steps_of(x.shape, [Slice(starts, sizes, steps)]))


def narrowed(x: Tensor, axis: int, start: Size, size: Size, step: int = 1) -> Tensor:
    return followed(x, steps_of(x.shape, [narrowing(x.shape, axis, start, size, step)]))


@lru_cache(maxsize=1024)
def narrowing(shape: Shape, axis: int, start: Size, size: Size, step: int = 1) -> Slice:
    """Takes `size` elements along `axis`, from `start` on."""
    starts = replace_axis((0,) * len(shape), axis, start)
    steps = tuple(step if other == axis else 1 for other in range(len(shape)))
    return Slice(starts, replace_axis(shape, axis, size), steps)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return unchanged(parts[0]) if len(parts) == 1 else emit(_joining(axis), *parts)


def positions(size: Size, trailing_axes: int = 0) -> Tensor:
    """The int64 numbers below `size`, followed by axes of size 1."""
    return reshaped(emit(Iota(size)), as_shape((size, *[1] * trailing_axes)))


def view_after(x: Tensor, steps: Sequence[Step]) -> View[Tensor] | None:
    """The view that `steps` make of `x`, or None where NumPy would give a copy."""
    if x._is_number and not x.shape:
        return None
    if x._view is None and x.is_pending and current_scope() is None:
        _hide_base(x)
    base, from_base = x._base, steps_from_base(x, steps)
    strides = base._memory().strides if base.is_shared else None
    is_row_major = not x._steps and not strides
    if not is_row_major and any(map(regroups, steps)) and not has_strides(from_base, strides):
        return None
    return View(base, from_base)


def steps_from_base(x: Tensor, steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps that lead to `x`, and then `steps`. Only outside a capture are they merged."""
    if x._steps and current_scope() is None and x._is_concrete:
        return merged(x._steps, steps)
    return (*x._steps, *steps)


class _HiddenBase(Tensor):
    __slots__ = ()
    _is_hidden = True


def _hide_base(x: Tensor) -> None:
    """Moves the pending value of `x` to a new base that no user holds, and makes `x` a view of it.

    A program stores the value of each tensor that is alive. Without this, a slice would keep `x`
    alive as its base, and all of `x` would be computed and stored for the sake of that slice.
    """
    with first_use:
        if x._view is None and (lazy := x._lazy) is not None:
            base = lazy_tensor(lazy, _HiddenBase)
            base._writes, x._view = x._writes, View(base, ())
