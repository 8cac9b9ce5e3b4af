"""The arena of a GPU program, and what it remembers about the sizes that it has run with."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from stagec.errors import OutOfMemoryError
from stagec.ir.limits import MAX_SIZE
from stagec.runtime.cuda.allocator import Block, allocate
from stagec.runtime.cuda.inbox import Inbox
from stagec.runtime.cuda.interface import Driver
from stagec.runtime.cuda.operations import Operation, Run
from stagec.runtime.cuda.timing import Timer
from stagec.runtime.cuda.unrolling import Memory, Unroller
from stagec.runtime.profile import Recorder
from stagec.runtime.program import ALIGNMENT, Plan, aligned, largest

if TYPE_CHECKING:
    from stagec.runtime.cuda.executable import GpuExecutable
    from stagec.runtime.host_calls import HostReferences

#: How many sets of sizes keep their operations, and with them their CUDA graphs.
ROUTINES_KEPT = 64


class _Routine(NamedTuple):
    """How to run one plan, with certain parameters coming from the host."""

    plan: Plan
    inbox: Inbox
    operations: Sequence[Operation]


class GpuWorkspace:
    """Queues one run at a time. Runs share the arena, as the stream keeps them in order."""

    def __init__(
        self,
        executable: GpuExecutable,
        driver: Driver,
        weights: Sequence[int],
        host: HostReferences | None = None,
    ) -> None:
        self._executable, self._driver, self._weights = executable, driver, weights
        self._module = executable.gpu_code.load(driver)
        self._status = allocate(driver, ALIGNMENT, "the status of a run")
        self._run = Run(driver, self._status.address, executable.linkage.checks, host)
        self._routines: OrderedDict[Hashable, _Routine] = OrderedDict()
        self._arena: Block | None = None
        self._address = self._capacity = 0

    def run(self, plan: Plan, arguments: Sequence[Any], recorder: Recorder | None) -> None:
        routine = self._routine(plan, arguments, host_checks=True)
        if not routine.inbox.send(self._driver, self._address, arguments):
            # The bad index may be in a branch that is not taken, or after another. The GPU tells.
            routine = self._routine(plan, arguments, host_checks=False)
            routine.inbox.send(self._driver, self._address, arguments)
        run = self._run
        if run.may_have_failed:
            run.clear_status()
        run.arguments, run.values = arguments, plan.values
        try:
            if recorder is not None:
                recorder.begin(plan.values)
                run.timer = Timer(self._driver, recorder)
            run.perform(routine.operations)
            run.raise_failed_check()
            if run.timer is not None:
                run.timer.report()
        finally:
            run.arguments, run.timer = (), None

    def _routine(self, plan: Plan, arguments: Sequence[Any], host_checks: bool) -> _Routine:
        from_host = [i for i, argument in enumerate(arguments) if type(argument) is not int]
        key = (id(plan), host_checks, *from_host)
        routine = self._routines.get(key)
        if routine is None:
            inbox = Inbox({position: arguments[position].nbytes for position in from_host})
            routine = self._routines[key] = self._arrange(plan, inbox, host_checks)
            if len(self._routines) > ROUTINES_KEPT:
                self._routines.popitem(last=False)
        self._routines.move_to_end(key)
        return routine

    def _arrange(self, plan: Plan, inbox: Inbox, host_checks: bool) -> _Routine:
        """The arena holds the inbox, the entry's frame, and the kernels' scratch memory."""
        executable, host = self._executable, self._executable.host
        scratch = largest((kernel.scratch_bytes for kernel in host.kernels), plan.values)
        self._reserve(inbox.nbytes + plan.arena_bytes + aligned(max(scratch, 1)))
        start, frame = self._address, self._address + inbox.nbytes
        uploaded = {position: start + offset for position, offset in inbox.offsets.items()}
        status = self._status.address
        memory = Memory(status, frame, frame + plan.arena_bytes, self._weights, uploaded)
        seen_by_host = range(start, start + (inbox.small_bytes if host_checks else 0))
        unroller = Unroller(executable, host, self._module, plan, memory, seen_by_host)
        operations = unroller.unroll()
        inbox.watch(unroller.left_to_host, start)
        return _Routine(plan, inbox, operations)

    def _reserve(self, nbytes: int) -> None:
        if nbytes > MAX_SIZE:
            raise OutOfMemoryError(f"a run would need {nbytes} bytes of working memory")
        if nbytes > self._capacity:
            # The old arena goes first, with all that points into it.
            self._routines.clear()
            self._arena, self._capacity = None, 0
            self._arena = arena = allocate(self._driver, nbytes, "the working memory of a run")
            self._address, self._capacity = arena.address, nbytes
