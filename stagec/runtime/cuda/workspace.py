"""What a GPU program remembers about the sizes that it has run with, and one run of it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from stagec.errors import OutOfMemoryError
from stagec.ir.limits import MAX_SIZE
from stagec.runtime.cuda.inbox import Inbox
from stagec.runtime.cuda.interface import Driver
from stagec.runtime.cuda.operations import Operation, Run, reason_to_wait
from stagec.runtime.cuda.timing import Timer
from stagec.runtime.cuda.unrolling import Memory, Unroller
from stagec.runtime.cuda.work import Work, refuse_recording
from stagec.runtime.profile import Recorder
from stagec.runtime.program import ALIGNMENT, Plan, aligned, largest

if TYPE_CHECKING:
    from stagec.runtime.cuda.executable import GpuExecutable
    from stagec.runtime.host_calls import HostReferences

#: How many sets of sizes keep their operations, and with them their CUDA graphs.
ROUTINES_KEPT = 64


class _Routine(NamedTuple):
    """How to run one plan, with certain parameters coming from the host.

    Its arena holds the status words, the entry's frame, the kernels' scratch memory and the inbox.
    """

    plan: Plan
    inbox: Inbox
    inbox_offset: int
    operations: Sequence[Operation]


class GpuWorkspace:
    """Queues one run at a time."""

    def __init__(
        self,
        executable: GpuExecutable,
        driver: Driver,
        weights: Sequence[int],
        host: HostReferences | None = None,
    ) -> None:
        self._executable, self._weights, self._host = executable, weights, host
        self._module = executable.gpu_code.load(driver)
        self._routines: OrderedDict[Hashable, _Routine] = OrderedDict()

    def run(
        self, work: Work, plan: Plan, arguments: Sequence[Any], recorder: Recorder | None
    ) -> None:
        routine = self._routine(work, plan, arguments, host_checks=True)
        if not routine.inbox.fill(arguments):
            # The bad index may be in a branch that is not taken, or after another. The GPU tells.
            routine = self._routine(work, plan, arguments, host_checks=False)
            routine.inbox.fill(arguments)
        if work.is_recorded:
            if reason := "a profile" if recorder else reason_to_wait(routine.operations):
                refuse_recording(f"{reason}, as the host must wait for it", "do that outside it")
            arena = work.arena(routine.inbox_offset)
            inbox = work.allocate(routine.inbox.nbytes, "the numbers of a recorded call").address
        else:
            arena = work.arena(routine.inbox_offset + routine.inbox.nbytes)
            inbox = arena.address + routine.inbox_offset
        routine.inbox.send(work, inbox, arguments)
        checks = self._executable.linkage.checks
        run = Run(work, [*arguments, inbox, arena.address], plan.values, checks, self._host)
        if recorder is not None:
            recorder.begin(plan.values)
            run.timer = Timer(work, recorder)
        run.perform(routine.operations)
        run.raise_failed_check()
        work.return_arena(arena)
        if run.timer is not None:
            run.timer.report()

    def _routine(
        self, work: Work, plan: Plan, arguments: Sequence[Any], host_checks: bool
    ) -> _Routine:
        """Each stream has routines of its own, since the runs of one graph cannot overlap."""
        from_host = [i for i, argument in enumerate(arguments) if type(argument) is not int]
        key = (id(plan), work.stream, host_checks, *from_host)
        routine = self._routines.get(key)
        if routine is None:
            inbox = Inbox({position: arguments[position].nbytes for position in from_host})
            routine = self._routines[key] = self._arrange(plan, inbox, host_checks)
            if len(self._routines) > ROUTINES_KEPT:
                self._routines.popitem(last=False)
        self._routines.move_to_end(key)
        return routine

    def _arrange(self, plan: Plan, inbox: Inbox, host_checks: bool) -> _Routine:
        executable, host = self._executable, self._executable.host
        scratch_bytes = largest((kernel.scratch_bytes for kernel in host.kernels), plan.values)
        scratch = ALIGNMENT + plan.arena_bytes
        end = scratch + aligned(max(scratch_bytes, 1))
        if (nbytes := end + inbox.nbytes) > MAX_SIZE:
            raise OutOfMemoryError(f"a run would need {nbytes} bytes of working memory")
        seen_by_host = inbox.small_bytes if host_checks else 0
        memory = Memory(ALIGNMENT, scratch, self._weights, inbox.offsets, seen_by_host)
        unroller = Unroller(executable, host, self._module, plan, memory)
        operations = unroller.unroll()
        inbox.watch(unroller.left_to_host)
        return _Routine(plan, inbox, end, operations)
