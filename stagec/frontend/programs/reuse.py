"""How a callable takes over what another has prepared: packed weights and extension state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from stagec.frontend.compiled import CompiledFunction
from stagec.ir.dtypes import Array
from stagec.ir.types import Accelerator
from stagec.runtime.arrays.host import same_bytes
from stagec.runtime.unbound import UnboundFunction
from stagec.support.process import importing

if TYPE_CHECKING:
    from stagec.runtime.executable import Packed
    from stagec.runtime.host_calls import ExtensionCacheStore


def adopt(program: UnboundFunction, packed: Packed | None) -> CompiledFunction:
    """The callable whose weights are `packed`, or else are not bound."""
    if packed is None:
        return CompiledFunction(program, None if program.weights else {})
    run = CompiledFunction(program, None)
    run._instance = program.executable.adopt(packed)
    return run


def sharing_weights(run: CompiledFunction, others: Iterable[CompiledFunction]) -> CompiledFunction:
    """`run`, over the packed weights of one of `others` if they are the same bytes."""
    if isinstance(run.device, Accelerator):
        with importing:
            from stagec.runtime.cuda.executable import GpuInstance

        if isinstance(run._instance, GpuInstance):
            instances = (other._instance for other in others)
            run._instance.share_weights_with(i for i in instances if type(i) is GpuInstance)
        return run
    own = run._packed
    blocks = {id(packed.block): packed.block for other in others if (packed := other._packed)}
    for block in blocks.values():
        if own is not None and same_bytes(own.block, block):
            return adopt(run._program, own._replace(block=block))
    return run


def weights_bound_to(run: CompiledFunction, origin: Mapping[str, object]) -> Mapping[str, Array]:
    """The weights of `run`: those of `origin` if they still pack to the same, or else unpacked."""
    with importing:
        from stagec.compiler.exporting import weights_behind

    packed = run._packed
    if packed is None:
        raise run._unbound()
    return weights_behind(run._program, packed, origin)


def keep_extension_state(run: CompiledFunction, store: ExtensionCacheStore) -> None:
    """Makes `store` the `extension_cache` of `run`, so that several callables can share one."""
    run.extension_cache = store
    if host := run._instance and run._instance.host:
        host.cache = store
