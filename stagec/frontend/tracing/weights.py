"""Declaring the weights of a program."""

from __future__ import annotations

from functools import lru_cache

from stagec.errors import CaptureError, InvalidTypeError, InvalidValueError, user_location
from stagec.frontend.tensor import Tensor, check_device, traced
from stagec.frontend.tracing.capture import current_scope
from stagec.ir.dims import Shape
from stagec.ir.dtypes import DType
from stagec.ir.graph import Node
from stagec.ir.ops import SNAPSHOT_PREFIX, Weight
from stagec.ir.types import HOST, TensorType


def constant_external(name: str, type: TensorType, is_placeholder: bool = False) -> Tensor:
    """A weight, whose data is bound by name when the program is compiled.

    A placeholder's name is appended to the prefixes of all enclosing sites of shared bodies. Any
    other weight keeps its name, and so is the same at every site.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"a weight's name must be a str, not {name!r}")
    if not isinstance(type, TensorType):
        raise InvalidTypeError(f"the type of weight {name!r} must be a TensorType, not {type!r}")
    if not name:
        raise InvalidValueError("a weight needs a non-empty name")
    check_not_reserved(name)
    scope = current_scope()
    if scope is None:
        raise CaptureError(
            f"weight {name!r} has no data outside a capture; use it in a function that is given "
            "to compilation.compile(fn, weights=...)"
        )
    full_name = scope.inlined_prefix + name if is_placeholder else name
    if type.device is not HOST:
        check_device(type.device)
    model = _declaration(full_name, type.dtype, type.shape, bool(is_placeholder))
    node = model.repeated(model.op, (), user_location())
    scope.graph.nodes.append(node)
    return traced(node.outputs[0], scope)


@lru_cache(maxsize=1024)
def _declaration(name: str, dtype: DType, shape: Shape, is_placeholder: bool) -> Node:
    """Cached, since a layer that is traced at each site declares the same weights each time."""
    return Node(Weight(name, TensorType(dtype, shape), is_placeholder), ())


def check_not_reserved(text: str) -> None:
    """Refuses a name or a prefix that could be taken for that of an unnamed weight."""
    if text.startswith(SNAPSHOT_PREFIX[0]):
        raise InvalidValueError(
            f"{text!r} starts with {SNAPSHOT_PREFIX[0]!r}, which is reserved for unnamed weights"
        )
