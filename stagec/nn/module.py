"""`Module`, the base of layers and models, and `Parameter`, a weight that a module declares."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeVar, cast

from stagec.errors import CaptureError, InvalidTypeError, ShapeError, UnsupportedError
from stagec.frontend.hints import MODULE_HINTS, explaining_calls, unknown_name
from stagec.frontend.state.guards import Versioned
from stagec.frontend.tensor import Tensor
from stagec.frontend.tracing.capture import OpenSite, Scope, current_scope
from stagec.frontend.tracing.emit import check_not_reserved
from stagec.frontend.tracing.subgraphs import NamedWeight, SharedFunction, as_subgraph
from stagec.ir.dtypes import DType, DTypeLike
from stagec.ir.graph import Value
from stagec.ir.types import HOST, DeviceRef, TensorType
from stagec.nn.naming import Part, find_places, naming_of
from stagec.runtime.arrays.host import is_array

_ENTRY_POINTS = ("forward", "__call__")
#: The weights that a layer may be made without, as by `bias=False`.
_OPTIONAL = ("weight", "bias", "running_mean", "running_var")
#: How the names of a recurrent layer's biases begin.
_RECURRENT_BIASES = ("bias_ih", "bias_hh")

R = TypeVar("R", covariant=True)


class _HasForward(Protocol[R]):
    """Tells a type checker that calling a module gives what its `forward` does."""

    @property
    def forward(self) -> Callable[..., R]: ...


class _SignatureOfForward:
    """Shows `inspect` the parameters of `forward` as those of a module that is called."""

    def __get__(self, module: Module | None, owner: type) -> inspect.Signature | None:
        if module is None or type(module).__call__ is not Module.__call__:
            return None
        return inspect.signature(module.forward)


class Module(Part, Versioned):
    """The base of layers and models.

    A subclass sets parameters and modules as attributes, also inside lists, tuples and dicts. It
    defines `forward` or `__call__`, and need not call `super().__init__()`. You can stage the
    module, one of its methods, or any function that calls them.

    A module holds no data, and runs only inside a capture. The data comes from `weights=` or
    `bind`. A weight's name is its attribute path from the outermost module that the staged function
    uses, and only the weights that the function reads are declared.
    """

    __signature__ = _SignatureOfForward()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            is_special = name.startswith("__") and name not in _ENTRY_POINTS
            if isinstance(member, FunctionType | SharedFunction) and not is_special:
                setattr(cls, name, _tracked(member, name))
            elif name == "__init__" and cls.__module__.startswith("stagec."):
                setattr(cls, name, explaining_calls(member))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the result of calling the module. A subclass defines it."""
        raise UnsupportedError(f"{type(self).__name__} has no forward method to call")

    def __call__(self: _HasForward[R], /, *args: Any, **kwargs: Any) -> R:
        forward = self.forward
        if hasattr(forward, "is_tracked"):
            return forward(*args, **kwargs)
        return _call(cast(Module, self), forward, "forward", args, kwargs)

    def eval(self) -> Self:
        """The module itself, since it always computes as a PyTorch module does after `eval()`."""
        return self

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Each parameter with its attribute path. A tied one comes once, under its first path."""
        for place in find_places(self, marks_layers=False).values():
            if isinstance(place.part, Parameter):
                yield place.path.removesuffix("."), place.part

    def _members(self) -> Iterable[tuple[str, object]]:
        return vars(self).items()

    if not TYPE_CHECKING:  # A type checker would take it that a module has every attribute.

        def __getattribute__(self, name):
            """Notes each module in use, so that `model.head(x)` names the head from `model`."""
            scope = current_scope()
            if scope is not None:
                naming_of(scope.capture).touch(self)
            try:
                return object.__getattribute__(self, name)
            except AttributeError:
                if name not in MODULE_HINTS or hasattr(type(self), name):
                    raise
            raise unknown_name(type(self).__name__, name, MODULE_HINTS[name])


def _tracked(method: Any, name: str) -> Callable[..., Any]:
    """`method`, such that its calls on tensors count as calls of its module."""

    @functools.wraps(method, updated=())
    def tracked(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(self, type(self))
        arguments = (*args, *kwargs.values())
        if name in _ENTRY_POINTS or any(isinstance(value, Tensor) for value in arguments):
            return _call(self, bound, name, args, kwargs)
        return bound(*args, **kwargs)

    vars(tracked)["is_tracked"] = True
    return tracked


def _call(
    module: Module,
    method: Callable[..., R],
    method_name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> R:
    """Calls a bound method. For a layer of a list, the call is a site of a shared body."""
    scope = current_scope()
    if scope is None or naming_of(scope.capture).is_running(module):
        return method(*args, **kwargs)
    naming, sites = naming_of(scope.capture), scope.sites
    naming.touch(module)
    place = naming.place_of(module)
    name = naming.name_of(place, sites)
    # Binding refuses a checkpoint that has a weight which this layer was made without.
    absent = [key for key, member in vars(module).items() if member is None]
    omitted = (key for key in absent if key in _OPTIONAL or key.startswith(_RECURRENT_BIASES))
    scope.capture.omitted_weights.update(name + key for key in omitted)
    if not place.is_layer or _is_shared_by_user(module, method, sites):
        with naming.running(place, name, len(sites)):
            return method(*args, **kwargs)

    outer_prefix = "".join(site.prefix for site in sites)
    prefix = name.removeprefix(outer_prefix) if name.startswith(outer_prefix) else ""
    body_name = type(module).__name__
    if method_name not in _ENTRY_POINTS:
        body_name += f".{method_name}"
    check_not_reserved(prefix)
    if prefix and all(site.prefix for site in sites):
        body = as_subgraph(method, name=body_name, prefix=prefix)
    else:  # Its weights are passed in, so it is traced, and equal traces share a body.
        body = as_subgraph(method, name=body_name, prefix=prefix, key=None)
    with naming.running(place, name, len(sites) + 1):
        return body(*args, **kwargs)


def _is_shared_by_user(module: Module, method: object, sites: Sequence[OpenSite]) -> bool:
    """Whether the user has wrapped the method, or the call of it, in `as_subgraph`."""
    wrapped = sites[-1].function if sites else None
    return getattr(wrapped, "__self__", wrapped) is module or isinstance(method, SharedFunction)


class Parameter(Tensor, Part, NamedWeight):
    """A weight of this shape and dtype, float32 by default, that is named by its attribute path.

    It holds no data. In a capture it acts as a tensor, and reading it declares the weight. A
    parameter with two paths is one weight, under the path that was assigned first.
    """

    _view, _writes, _is_number, _is_weight = None, 0, False, True

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike | None = None) -> None:
        if is_array(shape):
            raise InvalidTypeError(
                "a Parameter takes a shape, not data; give the data to compile(fn, weights=...)"
            )
        sizes = shape if isinstance(shape, Iterable) else [shape]
        self._declared = TensorType(DType.float32 if dtype is None else dtype, sizes)
        if not self._declared.is_static:
            raise ShapeError(f"a Parameter needs fixed sizes, not {self._declared}")
        # This value only carries the type: `_value_in` gives each graph one of its own.
        self._traced_value = Value(self._declared)

    @property
    def device(self) -> DeviceRef:
        """The device of the program being traced."""
        scope = current_scope()
        return HOST if scope is None else scope.capture.device

    def _value_in(self, scope: Scope) -> Value:
        return naming_of(scope.capture).weight(self, self._declared, scope)

    def _placeholder_at(self, scope: Scope, sites: Sequence[OpenSite]) -> tuple[str, str] | None:
        name = naming_of(scope.capture).placeholder(self, sites)
        return None if name is None else (name, self._declared._key)

    def _claim(self, scope: Scope, name: str) -> None:
        naming_of(scope.capture).claim(name, self)

    def _memory(self, use: str = "data") -> NoReturn:
        raise CaptureError(
            f"{self!r} holds no data, so it cannot be used as {use}; give its module to "
            "compilation.compile(model, weights=...), and call the result"
        )

    def __copy__(self) -> Parameter:
        return Parameter(map(int, self.shape), self.dtype)

    def __deepcopy__(self, memo: object) -> Parameter:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Parameter({self._declared})"
