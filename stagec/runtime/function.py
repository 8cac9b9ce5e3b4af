"""The callable on arrays: a compiled program with its weights, which knows nothing of tensors."""

from __future__ import annotations

import struct
import time
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.errors import WeightError
from stagec.ir.caching import computed_once
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.quantization import Quantization
from stagec.ir.types import Accelerator, TensorType
from stagec.runtime.arrays.host import dense, same_bytes
from stagec.runtime.arrays.memory import CHECKED_BYTES, DATA_FIELD
from stagec.runtime.arrays.placement import Memory
from stagec.runtime.arrays.recycling import result_allocator
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.calling.signature import Signature
from stagec.runtime.host_calls import ExtensionCacheStore
from stagec.runtime.weights.checks import origin_of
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


if TYPE_CHECKING:
    from stagec.runtime.executable import Instance, Packed
    from stagec.runtime.profile import Recorder
    from stagec.runtime.program import Plan

#: NumPy's flags of a contiguous and of an aligned array.
_DENSE = 0x0001 | 0x0100


class ArrayFunction:
    """A program that takes a flat list of arrays on its device, and returns one.

    With `weights=None` it stays unbound, unless the program declares no weights.
    """

    def __init__(self, program: UnboundFunction, weights: Mapping[str, Array] | None = None):
        self.program = program
        self.is_on_gpu = isinstance(program.executable.device, Accelerator)
        #: The executable with its packed weights: an `Instance`, a `GpuInstance`, or None.
        self._instance: Any = None
        #: Where the weights that were bound may be found again, to pack them for another target.
        self.origin: Mapping[str, object] = {}
        #: The fast path for calls with the same types as the latest one.
        self.repeat: RepeatedCall | None = None
        if weights is not None:
            self._instance = program.executable.bind(program.with_snapshots(weights))
            self.origin = origin_of(weights)

    @staticmethod
    def adopting(program: UnboundFunction, packed: Packed | None) -> ArrayFunction:
        """The function over weights that are packed already, such as those of an artifact."""
        if packed is None:
            return ArrayFunction(program, None if program.weights else {})
        function = ArrayFunction(program)
        function._instance = program.executable.adopt(packed)
        return function

    @property
    def packed(self) -> Packed | None:
        """The bound weights in the kernels' layout."""
        return None if self._instance is None else self._instance.packed

    @computed_once
    def extension_cache(self) -> ExtensionCacheStore:
        """What the program's host references have prepared."""
        host = self._instance and self._instance.host
        return host.cache if host else ExtensionCacheStore()

    def share_extension_cache(self, cache: ExtensionCacheStore) -> None:
        """Has the program's host references use `cache`, as those of other functions may."""
        self.extension_cache = cache
        if self._instance.host:
            self._instance.host.cache = cache

    def share_weights_with(self, others: Iterable[ArrayFunction]) -> None:
        """Gives up its packed weights for those of one of `others`, if the bytes are the same."""
        instances = [other._instance for other in others if other.is_on_gpu == self.is_on_gpu]
        if self.is_on_gpu:
            self._instance.share_weights_with(instances)
            return
        own = self._instance.packed
        blocks = {id(instance.packed.block): instance.packed.block for instance in instances}
        for block in blocks.values():
            if same_bytes(own.block, block):
                self._instance = self.program.executable.adopt(own._replace(block=block))
                return

    def check_is_bound(self) -> None:
        if self._instance is None:
            names = list(self.program.weights)
            listed = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
            raise WeightError(
                f"the weights ({listed}) are not bound; pass weights= when compiling or loading "
                "(--weights in a shell), or call what run.bind(weights) returns"
            )

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Memory]:
        """Runs the program, by the fast path if it can."""
        outputs = self.repeat.run(arrays, lambda other: None) if self.repeat else None
        return self.run(arrays) if outputs is None else outputs

    def run(self, arrays: Sequence[Any], recorder: Recorder | None = None) -> Sequence[Memory]:
        """Checks the types of `arrays`, and runs the program on them. It must be bound."""
        plan = self.program.plan_for(arrays)
        if not self.is_on_gpu:
            return self._run_on_cpu(self._instance, plan, arrays, recorder)
        return list(self._instance.call(plan, self.program.parameters, arrays, recorder))

    def _run_on_cpu(
        self, instance: Instance, plan: Plan, arrays: Sequence[Array], recorder: Recorder | None
    ) -> list[Array]:
        parameters = self.program.parameters
        buffers = parameters.buffer_positions
        if buffers:
            parameters.check_buffers(arrays)
        inputs = [dense(array) for array in arrays]
        observer = recorder.observer(plan.values) if recorder else None
        try:
            outputs = instance.run(plan, inputs, observer)
        finally:
            for position in buffers:
                if inputs[position] is not arrays[position]:
                    arrays[position][...] = inputs[position]
        if not buffers and not (self.repeat and self.repeat.plan is plan):
            self._prepare_repeat(plan, inputs)
        return outputs

    def _prepare_repeat(self, plan: Plan, inputs: Sequence[Array]) -> None:
        signature = self.program.signature
        takes_and_gives_tensors = signature.flat_count is not None and not signature.number_results
        # Before larger results are made, each call must check that there is room for them.
        if takes_and_gives_tensors and plan.result_bytes < CHECKED_BYTES:
            self.repeat = RepeatedCall(self._instance, plan, inputs)


class RepeatedCall:
    """The fast path for a call on the CPU that has the types of an earlier one and writes nothing.

    For small arrays, checking the arguments takes longer than the kernels. This checks them in one
    loop, and leaves everything unusual, errors included, to `ArrayFunction.run`.
    """

    __slots__ = ("_allocators", "_expected", "_instance", "_pack", "plan")

    def __init__(self, instance: Instance, plan: Plan, inputs: Sequence[Array]) -> None:
        self._instance, self.plan = instance, plan
        self._expected = [(array.shape, array.dtype) for array in inputs]
        self._allocators = [result_allocator(shape, dtype) for shape, dtype in plan.results]
        self._pack = struct.Struct(f"{len(inputs) + len(plan.results)}P").pack

    def run(self, arguments: Sequence[Any], unwrap: Callable[[Any], Any]) -> list[Array] | None:
        """The results, or None if this call is not like the earlier one.

        `unwrap` is asked for the array behind each argument that is no NumPy array.
        """
        expected = self._expected
        if len(arguments) != len(expected):
            return None
        fields: list[int] = []
        held = []  # The owner of an array may drop it while the kernels run.
        for array in arguments:
            if type(array) is not np.ndarray:
                array = unwrap(array)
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
            results.append(array)
        self._instance.run_packed(self.plan, self._pack(*fields))
        return results
