"""Emits the launch of a kernel, with the scratch memory that it needs."""

from __future__ import annotations

from functools import partial

from stagec.compiler.codegen.builder.builder import Builder
from stagec.compiler.codegen.cpu.generators import EmittedKernel
from stagec.compiler.codegen.cpu.host import blocks, routines
from stagec.compiler.codegen.cpu.host.emitter import Emitter
from stagec.compiler.codegen.cpu.kernel import THREADS, Extra
from stagec.ir import dims
from stagec.ir.dims import Size
from stagec.ir.limits import MAX_SIZE
from stagec.runtime import steps
from stagec.runtime.arrays.memory import ALIGNMENT, PAGE
from stagec.runtime.cpu.interface import SCRATCH_GAP, Context

#: A kernel whose need of scratch memory is late, but never more than this, just gets the most.
_MOST_RESERVED = 4 << 20
#: The scratch memory of this many threads must fit in 64 bits.
_MOST_THREADS = 1 << 16


def early_scratch(kernel: EmittedKernel) -> Size | None:
    """The scratch bytes to set aside for a kernel when a run starts, if they can be told then."""
    if not dims.is_late(kernel.scratch_bytes):
        return kernel.scratch_bytes
    _, most = dims.bounds(kernel.scratch_bytes)
    return int(most) if most <= _MOST_RESERVED else None


def run_kernel(e: Emitter, step: steps.RunKernel) -> None:
    """A kernel whose need of scratch memory is late gets a block for the time of its launch."""
    kernel = e.shared.kernel(step.kernel)
    if early_scratch(kernel) is not None:
        _launch(e, step, kernel)
        return
    context, block = e.context, e.block(e.shared.entry.block_count - 1)
    nbytes = e.checked(dims.round_up(kernel.scratch_bytes, ALIGNMENT), MAX_SIZE // _MOST_THREADS)
    stride = nbytes + (nbytes > PAGE).select(SCRATCH_GAP, 0)
    blocks.allocate(e.b, context, block, nbytes + stride * (e.value(THREADS) - 1))
    usual = context[Context.SCRATCH], context[Context.SCRATCH_STRIDE]
    context[Context.SCRATCH], context[Context.SCRATCH_STRIDE] = block[0], stride
    _launch(e, step, kernel)
    context[Context.SCRATCH], context[Context.SCRATCH_STRIDE] = usual
    blocks.free(e.b, block)


def _launch(e: Emitter, step: steps.RunKernel, kernel: EmittedKernel) -> None:
    b, extras = e.b, e.arguments + (1 + len(step.places))
    e.pass_on(step.places)
    if step.may_fail:
        (extras + Extra.CONTEXT).store_pointer(e.context)
        _clear_outputs(e, step)
    if e.shared.polls:
        routines.poll_before(b, e.context, e.schedule.launches[step.launch])
    if kernel.tasks == 1 and kernel.rounds is None:
        _launch_one(e, step, kernel)
        return
    operands = step.launch, b.address_of(kernel.name), e.arguments, e.value(kernel.tasks)
    if kernel.counts_threads:
        extras[Extra.THREADS] = e.value(THREADS)
    if kernel.rounds is None:
        call = Builder.call_routine if e.shared.looping else routines.call_unoptimized
        call(b, "launch", routines.launch, e.context, *operands)
        return
    extras[Extra.COMMON] = e.context[Context.SCRATCH]
    launch_rounds = partial(routines.launch_rounds, e.shared.polls)
    rounds = e.value(kernel.rounds), extras + Extra.ROUND
    b.call_routine("launch_rounds", launch_rounds, e.context, *operands, *rounds)


def _launch_one(e: Emitter, step: steps.RunKernel, kernel: EmittedKernel) -> None:
    """In a loop, a kernel may take less time than the routine that launches it."""
    b, context = e.b, e.context
    operands = context, step.launch, b.address_of(kernel.name), e.arguments
    launch = partial(routines.call_unoptimized, b, "launch_one", routines.launch_one, *operands)
    if e.function.number not in e.shared.looping:
        launch()
        return
    is_plain = (context[Context.FAILED_CHECK] | context[Context.OBSERVER]).eq(0)
    b.branch(is_plain, partial(routines.run_one, b, context, kernel.name, e.arguments), launch)


def _clear_outputs(e: Emitter, step: steps.RunKernel) -> None:
    """The kernel of an extension op need not fill them."""
    site = e.schedule.kernels[step.kernel]
    with e.b.when(routines.has_not_failed(e.context)):
        for output, place in zip(site.outputs, step.places[len(site.inputs) :], strict=True):
            e.address(place).clear(e.value(output.type.nbytes))
