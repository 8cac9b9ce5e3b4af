"""Machine code and how to call it: what callables with different weights have in common."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.quantization import Quantization
from stagec.ir.types import TensorType
from stagec.runtime.arrays.placement import Memory
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.executable import Executable
    from stagec.runtime.program import Plan

_PLANS_KEPT = 1024


@dataclass(frozen=True, eq=False, repr=False)
class UnboundFunction:
    """A compiled function apart from its weights."""

    name: str
    executable: Executable
    signature: Signature
    parameters: Parameters
    weights: Mapping[str, TensorType]
    #: The data of the unnamed weights, which every binding needs.
    snapshots: Mapping[str, Array]
    quantization: Quantization | None
    #: What was compiled: the module, or its text from an artifact. A pickle may hold neither.
    source: Module | str | None
    #: The weights that the program's layers were made without.
    omitted_weights: frozenset[str]
    _plans: dict[Hashable, Plan] = field(default_factory=dict, init=False)

    def loaded_since(self, started: float) -> UnboundFunction:
        """With the time of a reading that began at the `perf_counter` `started` in its stats."""
        stats = replace(self.executable.stats, times={"load": time.perf_counter() - started})
        return replace(self, executable=replace(self.executable, stats=stats))

    def checked(self, weights: Mapping[str, object]) -> Mapping[str, Array]:
        """The named weights among those that a user gives."""
        with importing:
            from stagec.runtime.weights.checks import check_weights

        return check_weights(self.weights, weights, self.omitted_weights)

    def with_snapshots(self, weights: Mapping[str, Array]) -> Mapping[str, Array]:
        """All that binding reads. It fetches no weight before its turn."""
        return ChainMap[str, Array](self.snapshots, weights)  # type: ignore[arg-type]

    def plan_for(self, arrays: Sequence[Memory]) -> Plan:
        """The plan for arguments of these dtypes and shapes, which are checked on first sight."""
        key = tuple([(array.shape, array.dtype) for array in arrays])
        plan = self._plans.get(key)
        if plan is None:
            plan = self.executable.plan(self.parameters.solve(arrays))
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan
