"""What the user of `jit` says about single arguments: which are static, buffers or symbolic."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from stagec.errors import AxisError, InvalidTypeError, InvalidValueError
from stagec.frontend.tracing.callables import choose_name, positional_parameters
from stagec.ir.dims import Shape, Size
from stagec.ir.types import SizeLike, as_size
from stagec.runtime.calling.signature import unnamed_argument

#: Arguments, by position or by name.
Which: TypeAlias = int | str | Iterable[int | str]
#: The sizes of some axes: by the axis's number, or one for each axis with None for a fixed size.
Axes: TypeAlias = Mapping[int, SizeLike] | Sequence[SizeLike | None]


class ArgumentOptions:
    """The options by argument name, so that they hold however an argument is passed."""

    def __init__(
        self,
        fn: Callable[..., Any],
        static: Sequence[Which],
        buffers: Which,
        dims: Mapping[Any, Axes],
    ) -> None:
        self._fn, self._positional = fn, positional_parameters(fn)
        self.static = {name for which in static for name in self._names_of(which)}
        self.buffers = set(self._names_of(buffers))
        if not isinstance(dims, Mapping):
            raise InvalidTypeError(
                f"dims maps arguments to axes, as {{'x': {{0: 'batch'}}}} does, not {dims!r}"
            )
        self.dims = {self._name_of(which): _as_axes(axes) for which, axes in dims.items()}
        for name in sorted(self.static & {*self.buffers, *self.dims}):
            raise InvalidValueError(
                f"argument {name} is static, so it is no buffer and has no dims"
            )

    def name_at(self, position: int) -> str:
        """The name of a positional argument."""
        names = self._positional
        return names[position] if position < len(names) else unnamed_argument(position)

    def without_dims(self) -> ArgumentOptions:
        """The options in a capture, whose tensors have their dims already."""
        options = copy.copy(self)
        options.dims = {}
        return options

    def shape_of(self, shape: Shape, name: str) -> Shape:
        """The shape that an array in the argument `name` is staged with."""
        sizes = list(shape)
        for axis, size in self.dims[name].items():
            if not -len(shape) <= axis < len(shape):
                raise AxisError(f"dims names axis {axis} of {name}, whose rank is {len(shape)}")
            sizes[axis] = size
        return tuple(sizes)

    def _names_of(self, which: Which) -> list[str]:
        is_one = isinstance(which, str) or not isinstance(which, Iterable)
        return [self._name_of(entry) for entry in ([which] if is_one else which)]  # type: ignore[union-attr]

    def _name_of(self, which: object) -> str:
        if type(which) not in (int, str):
            raise InvalidTypeError(f"an argument is given by position or by name, not by {which!r}")
        if isinstance(which, str) and self._accepts(**{which: None}):
            return which
        if isinstance(which, int) and which >= 0 and self._accepts(*[None] * (which + 1)):
            return self.name_at(which)
        if which in self._positional:
            return str(which)
        raise InvalidValueError(f"{choose_name(self._fn, None)} has no argument {which!r}")

    def _accepts(self, /, *args: None, **kwargs: None) -> bool:
        try:
            inspect.signature(self._fn, follow_wrapped=False).bind_partial(*args, **kwargs)
        except TypeError:
            return False
        except ValueError:  # It does not tell its parameters.
            pass
        return True


def _as_axes(axes: object) -> dict[int, Size]:
    sizes = dict(enumerate(axes)) if isinstance(axes, list | tuple) else axes
    if not isinstance(sizes, Mapping) or any(type(axis) is not int for axis in sizes):
        raise InvalidTypeError(
            f"the dims of an argument are like {{0: 'batch'}} or ('batch', None), not {axes!r}"
        )
    return {axis: as_size(size) for axis, size in sizes.items() if size is not None}
