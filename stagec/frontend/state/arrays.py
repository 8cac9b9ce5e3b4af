"""What tensors and arrays add to a state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stagec.frontend.state.keys import Bits, Entry, Identity
from stagec.frontend.state.libraries import package_of
from stagec.frontend.state.names import Holder, Namespace
from stagec.frontend.state.walk import Walk
from stagec.frontend.tensor import Tensor
from stagec.ir.dtypes import Array
from stagec.support.forks import importing


def is_jax(array: object) -> bool:
    """JAX's arrays are the only ones that never change."""
    return package_of(type(array).__module__) in ("jax", "jaxlib")


def describe_tensor(walk: Walk, tensor: Tensor, path: str) -> Entry:
    if values := tensor._traced_values():
        walk.state.traced.append(tensor)
        return "traced", *map(Identity, values)
    walk.state.arrays.append((path, tensor))
    if tensor.is_shared or walk.policy.is_portable:
        return _bits(walk, tensor._host_memory, path)
    version = tensor._version
    walk.guards.require(lambda: tensor._version == version)
    return "array", Identity(tensor), version


def describe_array(walk: Walk, array: Any, path: str) -> Entry | None:
    """None if it is another library's array that cannot be read."""
    if is_jax(array) and not walk.policy.is_portable:
        return "array", Identity(array)
    if not isinstance(array, np.ndarray):
        with importing:
            from stagec.runtime.weights.checks import as_array

        try:
            return _bits(walk, partial(as_array, path, array), path)
        except (TypeError, ValueError):
            return None
    if array.dtype.hasobject:
        elements = walk.guards.sequence(lambda: list(array.flat))
        return "objects", array.shape, walk.follow_all(elements, path)
    if type(array) is not np.ndarray:  # It may hold more, as a masked array does.
        walk.open(Namespace(getattr(array, "__dict__", {}), path, Holder.OPEN_OBJECT))
    return _bits(walk, partial(np.asarray, array), path)


def _bits(walk: Walk, read: Callable[[], Array], path: str) -> Entry:
    """Nothing tells when an array is written, so each check compares all of it."""
    array = read()
    walk.state.arrays.append((path, array))
    walk.spend(array.nbytes >> 10)
    bits = Bits.of(array)
    walk.guards.require(lambda: bits.are_in(read()))
    return "array", bits
