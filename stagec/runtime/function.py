"""A short way for a call that is like the one before it.

For small tensors, checking the arguments takes longer than the kernels. This does it in one loop,
for plain arrays and tensors, and leaves all else to the full way, errors included.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.frontend.tensor import Tensor, concrete
from stagec.ir.dtypes import Array
from stagec.runtime.arrays.memory import DATA_FIELD
from stagec.runtime.arrays.recycling import result_allocator

if TYPE_CHECKING:
    from stagec.runtime.executable import Instance
    from stagec.runtime.program import Plan

#: NumPy's flags of a contiguous and of an aligned array.
_DENSE = 0x0001 | 0x0100


class RepeatedCall:
    """Calls of a function of tensors alone, which writes none, with the types of an earlier one."""

    __slots__ = ("_allocators", "_expected", "_instance", "_pack", "_plan")

    def __init__(self, instance: Instance, plan: Plan, inputs: Sequence[Array]) -> None:
        self._instance, self._plan = instance, plan
        self._expected = [(array.shape, array.dtype) for array in inputs]
        self._allocators = [result_allocator(shape, dtype) for shape, dtype in plan.results]
        self._pack = struct.Struct(f"{len(inputs) + len(plan.results)}P").pack

    def is_for(self, plan: Plan) -> bool:
        return plan is self._plan

    def run(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        """The results, or None if this call is not like the earlier one."""
        expected = self._expected
        if len(arguments) != len(expected):
            return None
        fields: list[int] = []
        held = []  # A tensor may change its array while the kernels run.
        for array in arguments:
            if type(array) is not np.ndarray:
                if type(array) is not Tensor:
                    return None
                array = array._memory("an argument of a compiled function")
                if type(array) is not np.ndarray:
                    return None
                held.append(array)
            shape, dtype = expected[len(fields)]
            if array.shape != shape or array.dtype is not dtype or ~array.flags.num & _DENSE:
                return None
            fields.append(id(array) + DATA_FIELD)
        results = []
        for allocate in self._allocators:
            array = allocate()
            fields.append(id(array) + DATA_FIELD)
            results.append(concrete(array))
        self._instance.run_packed(self._plan, self._pack(*fields))
        return results
