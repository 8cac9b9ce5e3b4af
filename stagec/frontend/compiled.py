"""The compiled function that users call, export, load and pickle.

It takes nested tensors apart for the runtime's `ArrayFunction`, and makes tensors of the results.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stagec.frontend.literals import scalar_argument
from stagec.frontend.tensor import Tensor, concrete, memory_of_buffers
from stagec.frontend.tracing.static_objects import as_stored
from stagec.ir.dims import by_form
from stagec.ir.dtypes import Array
from stagec.ir.graph import Module
from stagec.ir.types import DeviceRef, TensorType
from stagec.runtime.arrays.placement import (
    Memory,
    device_of,
    is_recording,
    memory_in,
    mixed_devices,
)
from stagec.runtime.calling.trees import Branch, Tree, unflatten
from stagec.runtime.function import ArrayFunction, UnboundFunction, Wrapper
from stagec.runtime.weights.checks import block_formats
from stagec.support.files import as_path
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.executable import Stats
    from stagec.runtime.host_calls import ExtensionCacheStore
    from stagec.runtime.profile import Profile, Recorder

_ARGUMENT = "an argument of a compiled function"
_TENSORS = Wrapper(concrete(np.empty(0)), array_slot="_array", veto_slot="_traced_value")


class CompiledFunction:
    """A compiled program with its weights. Several threads may call it at once.

    It pickles with its machine code and packed weights, so unpickling compiles nothing. With
    protocol 5 the weights go out of band, and the receiver reads them in place if they begin at a
    multiple of 64 bytes. A pickle is for the CPU that compiled it, and raises `UnsupportedError` on
    one that lacks a feature.
    """

    def __init__(self, function: ArrayFunction) -> None:
        self._function, self._program = function, function.program
        self._place, self._nest = self.device.place, _nesting(self._program.signature.result)
        self._is_flat = self._program.signature.flat_count is not None
        function.wrapper = _TENSORS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the program, and returns tensors that no later call overwrites.

        The arguments nest as the specs did, and repeat the static values. In the place of a spec
        goes a tensor, a NumPy array or a DLPack object, with any strides and exactly the staged
        dtype. For a spec of rank 0, a NumPy scalar or a Python number of the dtype's kind will do.
        """
        shortcut = self._function.shortcut
        if shortcut is None:
            return self._call(args, kwargs, None)
        leaves = args
        if kwargs or not self._is_flat:
            leaves = tuple(self._program.signature.leaves(args, kwargs))
        if (results := shortcut(leaves)) is not None:
            return results[0] if self._nest is None else self._nest(results)
        return self._call(args, kwargs, None)

    @property
    def device(self) -> DeviceRef:
        """Where the program runs, and where its results are."""
        return self._program.executable.device

    @property
    def stats(self) -> Stats:
        """The number of distinct `kernels`, `cache_hit`, and the `times` of each compile step."""
        return self._program.executable.stats

    @property
    def extension_cache(self) -> ExtensionCacheStore:
        """What this callable's host references have prepared: see `stagec.extension.cached`."""
        return self._function.extension_cache

    def assembly(self) -> str:
        """The CPU's assembly, or a GPU's PTX."""
        with importing:
            from stagec.compiler.lowering.machine import assembly_of

        return assembly_of(self._program.executable)

    def bind(self, weights: Mapping[str, object]) -> CompiledFunction:
        """A new callable with the same machine code and a copy of these weights.

        Machine code depends on which weights have one of GGUF's block formats. If these differ in
        that, the program is compiled again, unless it was loaded from an artifact or a pickle.
        """
        program, checked = self._program, self._program.checked(weights)
        module, formats = program.source, block_formats(checked)
        if isinstance(module, Module) and module.block_weights != formats:
            with importing:
                from stagec.compiler.cache.lookup import executable_for

            module = replace(module, block_weights=formats)
            program = replace(program, executable=executable_for(module), source=module)
        return CompiledFunction(ArrayFunction(program, checked))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Makes one call, and returns the time, the work and the source line of each kernel."""
        with importing:
            from stagec.runtime.profile import Recorder

        recorder = Recorder(self._program.executable.linkage.launches)
        return recorder.profile(self._call(args, kwargs, recorder))

    @by_form
    def export(
        self,
        path: str | os.PathLike[str],
        *,
        weights: bool | Mapping[str, object] = True,
        target: str | None = None,
    ) -> None:
        """Writes an artifact: one file, which `stagec.load` runs without MLIR.

        With `weights=True` the file holds the packed weights, if the callable is bound. With False
        it holds no named weights, and with a mapping it holds those. Captured arrays have no names,
        so they always travel.

        By default the code needs every feature of the CPU that compiled it. A `target` compiles the
        program again, which takes MLIR. It is a GPU's arch, such as "sm_90", or one of these CPUs
        under Linux: "x86-64" (any), "x86-64-v2" (SSE4.2), "x86-64-v3" (AVX2 and FMA), "x86-64-v4"
        (AVX-512) and "aarch64" (any 64-bit Arm). An unpickled callable takes no other target,
        unless it was loaded from an artifact before it was pickled.

        If the target packs weights in another layout, they are read again from where they were
        bound, or else unpacked. Weights that were quantized or computed on cannot be unpacked, so
        if their source is gone or has changed, a `WeightError` asks for `weights=`.
        """
        with importing:
            from stagec.compiler.cache.exporting import export

        export(self._function, as_path(path), weights, target)

    def export_c(
        self, folder: str | os.PathLike[str], name: str = "model", target: str | None = None
    ) -> None:
        """Writes a C library into `folder`: the files `name.h`, `name.o` and `name.weights`.

        The header declares `name_open`, `name_run`, `name_error` and `name_close`, and lists the
        inputs and outputs. Those are the tensors among the arguments and the results, in order. The
        object needs only the C library, and accepts only the weights file that was written with it.
        Writing takes MLIR, but no C compiler.

        `name` must be a C identifier, and `target` is a CPU as for `export`. A program that runs on
        a GPU or calls a host reference raises `UnsupportedError`, and an unbound one `WeightError`.
        """
        with importing:
            from stagec.compiler.cache.c_export import export_c

        export_c(self._function, as_path(folder), name, target)

    @by_form
    def __reduce__(self) -> tuple[Any, ...]:
        with importing:
            from stagec.runtime.artifacts.files import to_pickle

        return _unpickle, to_pickle(self._program, self._function.packed)

    def __repr__(self) -> str:
        types = ", ".join(map(str, self._program.parameters.types))
        return f"<CompiledFunction {self._program.name}({types})>"

    def _weights(self, origin: Mapping[str, object]) -> Mapping[str, Array]:
        """The bound weights, as they were before packing. They may still be those of `origin`."""
        with importing:
            from stagec.compiler.cache.exporting import bound_weights

        return bound_weights(self._function, origin)

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], recorder: Recorder | None
    ) -> Any:
        function, signature = self._function, self._program.signature
        function.check_is_bound()
        leaves = signature.leaves(args, kwargs)
        if is_recorded := function.is_on_gpu and is_recording(self._place):
            _share(leaves)
        if buffers := self._program.parameters.buffer_positions:
            leaves = memory_of_buffers(leaves, buffers)
        arrays = [
            leaf if type(leaf) is np.ndarray else self._memory(leaf, position)
            for position, leaf in enumerate(leaves)
        ]
        results: list[Any] = [concrete(output) for output in function.run(arrays, recorder)]
        if is_recorded:
            _share(results)
        for position in signature.number_results:
            results[position] = results[position].item()
        return unflatten(signature.result, iter(results))

    def _memory(self, leaf: object, position: int) -> Memory:
        """A tensor must be on the program's device. Any other array may also be on the host."""
        if isinstance(leaf, Tensor):
            array = leaf._memory(_ARGUMENT)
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


def _nesting(tree: Tree) -> Callable[[tuple[Any, ...]], Any] | None:
    """What gives the results the structure `tree`, or None for a single one."""
    if tree is None:
        return None
    if isinstance(tree, Branch) and tree.cls in (tuple, list):
        sequence: Callable[[tuple[Any, ...]], Any] = tree.cls
        if all(child is None for child in tree.children):
            return sequence
    return lambda results: unflatten(tree, iter(results))


def _share(values: Sequence[object]) -> None:
    """Fixes the memory of these tensors, which each replay of a CUDA graph reads or writes."""
    for value in values:
        if isinstance(value, Tensor):
            value._share()


@by_form
def load(
    path: str | os.PathLike[str], weights: Mapping[str, object] | None = None
) -> CompiledFunction:
    """The callable that `CompiledFunction.export` wrote. Loading and calling it need no MLIR.

    An artifact is machine code, so load only one that you would run as a program. `weights` take
    the place of any that the file holds. A read-only file is mapped, so that all processes share
    one copy of its weights, and any other is read into memory. The file does not hold your classes:
    a named tuple or a dataclass in a result comes back as a stand-in with the same name and fields.

    It raises `ArtifactError` for a file that is damaged, is no artifact or has a newer format, and
    `MissingExtensionError` if the family of a host reference is missing. For another architecture,
    or a feature that this CPU lacks, it raises `UnsupportedError` before any code is linked.
    """
    started = time.perf_counter()
    with importing:
        from stagec.runtime.artifacts.files import read_to_run

    program, packed = read_to_run(as_path(path))
    program = _as_loaded(program, started)
    if weights is None:
        return CompiledFunction(ArrayFunction.adopting(program, packed))
    return CompiledFunction(ArrayFunction(program, program.checked(weights)))


@by_form
def _unpickle(*fields: Any) -> CompiledFunction:
    started = time.perf_counter()
    with importing:
        from stagec.runtime.artifacts.files import from_pickle

    program, packed = from_pickle(*fields)
    return CompiledFunction(ArrayFunction.adopting(_as_loaded(program, started), packed))


def _as_loaded(program: UnboundFunction, started: float) -> UnboundFunction:
    """Gives `program` the time of its loading, and the checks of static objects from a file."""
    stats = replace(program.executable.stats, times={"load": time.perf_counter() - started})
    executable = replace(program.executable, stats=stats)
    return replace(program, executable=executable, signature=as_stored(program.signature))
