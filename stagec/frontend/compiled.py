"""The callable that compiling gives: it checks a call's arguments and runs the machine code."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.errors import WeightError
from stagec.frontend.literals import scalar_argument
from stagec.frontend.tensor import Tensor, concrete, memory_of_buffers
from stagec.ir.caching import computed_once
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator, DeviceRef, TensorType
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import CHECKED_BYTES
from stagec.runtime.arrays.placement import (
    Memory,
    device_of,
    is_recording,
    memory_in,
    mixed_devices,
)
from stagec.runtime.calling.trees import unflatten
from stagec.runtime.function import RepeatedCall
from stagec.runtime.unbound import UnboundFunction
from stagec.support.files import as_path
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.executable import Packed, Stats
    from stagec.runtime.host_calls import ExtensionCacheStore
    from stagec.runtime.profile import Profile, Recorder


class CompiledFunction:
    """A compiled program with its weights. It may be called from several threads at once."""

    def __init__(self, program: UnboundFunction, weights: Mapping[str, Array] | None) -> None:
        self._program = program
        self._place = self.device.place
        self._instance = None
        self._origin: Mapping[str, object] = {}
        self._repeat: RepeatedCall | None = None
        if weights is not None:
            with importing:
                from stagec.runtime.weights.checks import origin_of

            self._instance = program.executable.bind(program.with_snapshots(weights))
            self._origin = origin_of(weights)

    @property
    def device(self) -> DeviceRef:
        """Where the program runs, and where its results are."""
        return getattr(self._program.executable, "device", HOST)

    @property
    def stats(self) -> Stats:
        """`kernels`, `cache_hit`, and the time that each step of the compiler took."""
        return self._program.executable.stats

    @computed_once
    def extension_cache(self) -> ExtensionCacheStore:
        """What this callable's host references have prepared: see `stagec.extension.cached`."""
        with importing:
            from stagec.runtime.host_calls import ExtensionCacheStore

        host = self._instance and self._instance.host
        return host.cache if host else ExtensionCacheStore()

    def __repr__(self) -> str:
        types = ", ".join(map(str, self._program.parameters.types))
        return f"<CompiledFunction {self._program.name}({types})>"

    def assembly(self) -> str:
        """The assembly of the machine code."""
        return self._program.executable.assembly()

    def bind(self, weights: Mapping[str, object]) -> CompiledFunction:
        """A callable with these weights and the same machine code."""
        return CompiledFunction(self._program, self._program.checked(weights))

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        weights: bool | Mapping[str, object] = True,
        target: str | None = None,
    ) -> None:
        """Writes one file, which `stagec.load` runs without MLIR.

        It holds the bound weights, or none if `weights` is False, or those of a mapping. `target`
        is "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64" or a GPU's arch such as
        "sm_90". With None the file holds the code as it was compiled.
        """
        with importing:
            from stagec.runtime.format.files import export

        export(self._program, self._packed, self._origin, as_path(path), weights, target)

    def __reduce__(self) -> tuple[Any, ...]:
        with importing:
            from stagec.frontend.programs.pickling import reduce

        return reduce(self._program, self._packed)

    @property
    def _packed(self) -> Packed | None:
        return None if self._instance is None else self._instance.packed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program on arguments that are nested as its specs were."""
        if self._repeat is not None and not kwargs:
            results = self._repeat.run(args)
            if results is not None:
                tree = self._program.signature.result
                return results[0] if tree is None else unflatten(tree, iter(results))
        return self._call(args, kwargs, None)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call, and gives the time, the work and the source line of each kernel."""
        with importing:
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
        is_on_gpu = isinstance(self._place, Accelerator)
        if is_recorded := is_on_gpu and is_recording(self._place):
            _share(leaves)
        if buffers:
            leaves = memory_of_buffers(leaves, buffers)
        arrays = [
            leaf if type(leaf) is np.ndarray else self._memory(leaf, position)
            for position, leaf in enumerate(leaves)
        ]
        run = self._run_on_gpu if is_on_gpu else self._run_on_cpu
        results = [concrete(output) for output in run(instance, arrays, recorder)]
        if is_recorded:
            _share(results)
        for position in signature.number_results:
            results[position] = results[position].item()
        return unflatten(signature.result, iter(results))

    def _run_on_gpu(
        self, instance: Any, arrays: Sequence[Memory], recorder: Recorder | None
    ) -> Sequence[Memory]:
        plan = self._program.plan_for(arrays)
        outputs: Sequence[Memory] = instance.call(plan, self._program.parameters, arrays, recorder)
        return outputs

    def _run_on_cpu(
        self, instance: Any, arrays: Sequence[Any], recorder: Recorder | None
    ) -> Sequence[Memory]:
        program = self._program
        signature, buffers = program.signature, program.parameters.buffer_positions
        plan = program.plan_for(arrays)
        if buffers:
            program.parameters.check_buffers(arrays)
        inputs = [dense(array) for array in arrays]
        try:
            outputs: list[Array] = instance.run(
                plan, inputs, recorder.observer(plan.values) if recorder else None
            )
        finally:
            for position in buffers:
                if inputs[position] is not arrays[position]:
                    arrays[position][...] = inputs[position]
        is_plain = signature.flat_count is not None and not buffers and not signature.number_results
        is_new = is_plain and not (self._repeat and self._repeat.is_for(plan))
        if is_new and plan.result_bytes < CHECKED_BYTES:  # Larger ones need a check at each call.
            self._repeat = RepeatedCall(instance, plan, inputs)
        return outputs

    def _memory(self, leaf: object, position: int) -> Memory:
        """A tensor must be on the program's device. Any other array may also be on the host."""
        if isinstance(leaf, Tensor):
            array = leaf._memory("an argument of a compiled function")
        elif isinstance(array := self._foreign_memory(leaf, position), np.ndarray):
            return array
        if (device := device_of(array)) is not self._place and device != self._place:
            role = f"argument {self._program.signature.paths[position]}"
            raise mixed_devices("the program", self._place, role, device)
        return array

    def _foreign_memory(self, leaf: object, position: int) -> Memory:
        role = f"argument {self._program.signature.paths[position]}"
        spec = self._program.parameters.types[position]
        if type(leaf) in (bool, int, float) and isinstance(spec, TensorType) and not spec.shape:
            return scalar_argument(leaf, spec.dtype, role)
        array = memory_in(leaf, role)
        if isinstance(leaf, np.generic) and isinstance(array, np.ndarray):
            array.flags.writeable = False  # A write to this copy would not reach the caller.
        return array

    def _unbound(self) -> WeightError:
        names = list(self._program.weights)
        listed = ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
        return WeightError(
            f"the weights ({listed}) are not bound; pass weights= when compiling or loading "
            "(--weights in a shell), or call what run.bind(weights) returns"
        )


def _share(values: Sequence[object]) -> None:
    """Fixes the memory of these tensors, which each replay of a CUDA graph reads or writes."""
    for value in values:
        if isinstance(value, Tensor):
            value._share()
