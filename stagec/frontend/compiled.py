"""The callable that compiling gives: it checks a call's arguments and runs the machine code."""

from __future__ import annotations

import zlib
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.errors import WeightError
from stagec.frontend.literals import scalar_argument
from stagec.frontend.tensor import Tensor, concrete
from stagec.ir.dtypes import Array
from stagec.ir.types import TensorType
from stagec.runtime.arrays import dense, view_of
from stagec.runtime.parameters import Parameters
from stagec.runtime.signature import Signature
from stagec.runtime.trees import unflatten

if TYPE_CHECKING:
    from stagec.runtime.executable import Executable, Stats
    from stagec.runtime.profile import Profile, Recorder
    from stagec.runtime.workspace import Plan

_PLANS_KEPT = 1024


@dataclass(frozen=True)
class Program:
    """Machine code and how to call it: what callables with different weights have in common."""

    executable: Executable
    signature: Signature
    parameters: Parameters
    weights: Mapping[str, TensorType]
    snapshots: Mapping[str, Array]
    _plans: dict[Hashable, Plan] = field(default_factory=dict)

    def plan_for(self, arrays: Sequence[Array]) -> Plan:
        """The plan for arguments of these dtypes and shapes, which are checked on first sight."""
        key = tuple([(array.shape, array.dtype) for array in arrays])
        plan = self._plans.get(key)
        if plan is None:
            plan = self.executable.plan(self.parameters.solve(arrays))
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            self._plans[key] = plan
        return plan


class CompiledFunction:
    """A compiled program with its weights. It may be called from several threads at once."""

    def __init__(self, program: Program, weights: Mapping[str, Array] | None) -> None:
        self._program = program
        self._instance = None
        if weights is not None:
            everything = ChainMap[str, Array](program.snapshots, weights)  # type: ignore[arg-type]
            self._instance = program.executable.bind(everything)

    @property
    def stats(self) -> Stats:
        """`kernels`, `cache_hit`, and the time that each step of the compiler took."""
        return self._program.executable.stats

    def assembly(self) -> str:
        """The assembly of the machine code."""
        from stagec.lowering.machine import emit_assembly

        code = self._program.executable.code
        return emit_assembly(zlib.decompress(code.compressed_ir).decode(), code.target)

    def bind(self, weights: Mapping[str, object]) -> CompiledFunction:
        """A callable with these weights and the same machine code."""
        from stagec.runtime.weight_checks import check_weights

        return CompiledFunction(self._program, check_weights(self._program.weights, weights))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program on arguments that are nested as its specs were."""
        return self._call(args, kwargs, None)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call, and gives the time, the work and the source line of each kernel."""
        from stagec.runtime.profile import Recorder

        recorder = Recorder(self._program.executable.linkage.launches)
        return recorder.profile(self._call(args, kwargs, recorder))

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], recorder: Recorder | None
    ) -> Any:
        program, instance = self._program, self._instance
        if instance is None:
            raise self._unbound()
        signature, buffers = program.signature, program.parameters.buffer_positions
        leaves = signature.leaves(args, kwargs)
        for position in buffers:
            if isinstance(leaves[position], Tensor):
                leaves[position].writable_memory()
        arrays = [
            leaf if type(leaf) is np.ndarray else self._memory(leaf, position)
            for position, leaf in enumerate(leaves)
        ]
        plan = program.plan_for(arrays)
        if buffers:
            program.parameters.check_buffers(arrays)
        inputs = [dense(array) for array in arrays]
        try:
            outputs = instance.run(
                plan, inputs, recorder.observer(plan.values) if recorder else None
            )
        finally:
            for position in buffers:
                if inputs[position] is not arrays[position]:
                    arrays[position][...] = inputs[position]
        results = [concrete(output) for output in outputs]
        for position in signature.number_results:
            results[position] = results[position].item()
        return unflatten(signature.result, iter(results))

    def _memory(self, leaf: object, position: int) -> Array:
        if isinstance(leaf, Tensor):
            return leaf.memory("an argument of a compiled function")
        role = f"argument {self._program.signature.paths[position]}"
        spec = self._program.parameters.types[position]
        if type(leaf) in (bool, int, float) and isinstance(spec, TensorType) and not spec.shape:
            return scalar_argument(leaf, spec.dtype, role)
        array = view_of(leaf, role)
        if isinstance(leaf, np.generic):
            array.flags.writeable = False  # A write to this copy would not reach the caller.
        return array

    def _unbound(self) -> WeightError:
        names = list(self._program.weights)
        listed = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
        return WeightError(
            f"the weights ({listed}) are not bound; pass weights= when compiling, or call what "
            "run.bind(weights) returns"
        )
