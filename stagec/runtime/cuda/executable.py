"""A program that is compiled for a GPU."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stagec.errors import DeviceError, OutOfMemoryError
from stagec.ir.dtypes import Array
from stagec.ir.limits import MAX_SIZE
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import address_of, allocate_block
from stagec.runtime.arrays.placement import Memory, mixed_devices
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cuda.allocator import ANY_STREAM, Block
from stagec.runtime.cuda.arrays import DeviceArray
from stagec.runtime.cuda.devices import LoadedModule, driver_for
from stagec.runtime.cuda.interface import DeviceCode, Driver
from stagec.runtime.cuda.operations import Operation, Run, Timer, reason_to_wait
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.cuda.submission import Work, begin_work, refuse_recording
from stagec.runtime.cuda.unrolling import Inbox, MemoryMap, Unroller
from stagec.runtime.executable import Executable, Packed
from stagec.runtime.host_calls import HostReferences
from stagec.runtime.profile import Recorder
from stagec.runtime.program import ALIGNMENT, Plan, aligned, largest
from stagec.runtime.target import GpuTarget
from stagec.support.process import lock_freed_by_fork


@dataclass(frozen=True, eq=False, repr=False)
class GpuCode:
    """What all programs with one cache key share."""

    target: GpuTarget
    code: DeviceCode
    _loaded: dict[Driver, LoadedModule] = field(default_factory=dict)

    def check_runs_on(self, driver: Driver) -> None:
        name, arch = driver.properties.name, driver.properties.arch
        if obstacle := self.target.obstacle_on(arch):
            raise DeviceError(
                f"the program cannot run on the {name}: {obstacle}; compile or export it for {arch}"
            )

    def load(self, driver: Driver) -> LoadedModule:
        """Threads that race here each load the code, and then all use the first one's."""
        if driver not in self._loaded:
            self._loaded.setdefault(driver, LoadedModule(driver, self.code))
        return self._loaded[driver]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GpuExecutable(Executable):
    """Its `code` for the CPU holds only the recipes, which prepare the weights."""

    gpu_code: GpuCode
    host: HostProgram
    device: Accelerator = field(default_factory=Accelerator)

    @property
    def target(self) -> GpuTarget:
        return self.gpu_code.target

    def bind(self, weights: Mapping[str, Array]) -> GpuInstance:
        return GpuInstance(self, self.pack(weights))

    def adopt(self, packed: Packed) -> GpuInstance:
        return GpuInstance(self, packed)

    def assembly(self) -> str:
        """The PTX module."""
        return self.gpu_code.code.ptx


def _check_buffers(parameters: Parameters, arrays: Sequence[Memory], device: Accelerator) -> None:
    """Refuses a buffer that is on the host, is read-only, or overlaps another argument."""
    for position in parameters.buffer_positions:
        if isinstance(arrays[position], np.ndarray):
            role = f"the buffer {parameters.paths[position]}"
            raise mixed_devices("the program", device, role, HOST)
    on_device = [array for array in arrays if isinstance(array, DeviceArray)]
    own_blocks = {x.owner for x in on_device if x.is_writable and x.is_dense and not x.is_lent}
    if len(own_blocks) < len(on_device):  # Blocks of our own, each passed once, cannot overlap.
        parameters.check_buffers(
            [x.outline() if isinstance(x, DeviceArray) else np.empty(0) for x in arrays]
        )


def run_on_gpu(
    instance: GpuInstance,
    plan: Plan,
    parameters: Parameters,
    arrays: Sequence[Memory],
    recorder: Recorder | None,
) -> list[DeviceArray]:
    """Queues the program, and gives its results. The instance uploads the host's arrays."""
    driver, device = instance.driver, instance.executable.device.place
    if parameters.buffer_positions:
        _check_buffers(parameters, arrays, device)
    owners = [array.owner for array in arrays if not isinstance(array, np.ndarray)]
    with begin_work(driver, device.id, owners) as work:
        arguments: list[int | Array] = []
        copied_buffers: list[tuple[DeviceArray, DeviceArray]] = []
        for position, array in enumerate(arrays):
            if isinstance(array, np.ndarray):
                if work.is_recorded and array.size > 1:
                    what = f"the upload of argument {parameters.paths[position]}"
                    refuse_recording(what, "move it to the GPU before the capture")
                arguments.append(dense(array))
                continue
            operand = array if array.is_dense else array.copy_in(work)
            arguments.append(operand.address)
            if position in parameters.buffer_positions:
                work.is_synchronous |= array.is_lent  # Its owner may read it on any stream.
                if operand is not array:
                    copied_buffers.append((array, operand))
        results = [DeviceArray.empty(device, work, shape, t.dtype) for shape, t in plan.results]
        try:
            instance.run(work, plan, arguments + [result.address for result in results], recorder)
        finally:
            for buffer, copy in copied_buffers:
                buffer.assign(work, copy)
    return results


_PIECE_BYTES = 8 << 20


class GpuInstance:
    """The weights go to the GPU at once if it is there. Until then they wait on the host."""

    def __init__(self, executable: GpuExecutable, packed: Packed) -> None:
        self.executable = executable
        self.host = executable.host_references()
        self._offsets, self._nbytes = packed.offsets, packed.block.size
        self._waiting: Array | None = packed.block
        self._weights: Block | None = None
        self._workspace: GpuWorkspace | None = None
        self._lock = lock_freed_by_fork()
        if executable.program.stored:
            with suppress(DeviceError):  # Exporting needs no GPU, and a call raises this again.
                self._upload()

    @property
    def driver(self) -> Driver:
        """That of its GPU. Raises `DeviceError` unless the program can run there."""
        return (self._weights or self._upload()).queue.driver

    @property
    def packed(self) -> Packed:
        """The weights in the host's memory. They are fetched from the GPU if they are there."""
        block = self._waiting
        if block is None:
            weights = self._upload()
            block = allocate_block(self._nbytes, "a copy of the weights")
            self._read(weights, 0, block[: self._nbytes])
            block.flags.writeable = False
        return Packed(block, self._offsets)

    def share_weights_with(self, others: Iterable[GpuInstance]) -> None:
        """Gives up its block on the GPU for that of one of `others`, if the bytes are the same."""
        blocks = {other._weights for other in others if other._nbytes == self._nbytes}
        with self._lock:
            for block in blocks:
                if self._weights and block and self._same_bytes(self._weights, block):
                    self._weights, self._workspace = block, None
                    return

    call = run_on_gpu

    def run(
        self, work: Work, plan: Plan, arguments: Sequence[int | Array], recorder: Recorder | None
    ) -> None:
        """Queues a run on the parameters and then the results. It waits only for a check.

        An int is the aligned address of a dense array on the GPU. A parameter that is no buffer
        may also be a dense array of the host.
        """
        with self._lock:
            if self._workspace is None:
                weights = self._upload()
                positions = self.executable.program.table
                table = [weights.address + self._offsets[position] for position in positions]
                self._workspace = GpuWorkspace(self.executable, work.driver, table, self.host)
            work.keep(self._weights, self._workspace)
            self._workspace.run(work, plan, arguments, recorder)

    def _upload(self) -> Block:
        with self._lock:
            if self._weights is None:
                assert self._waiting is not None
                driver = driver_for(self.executable.device.id)
                self.executable.gpu_code.check_runs_on(driver)
                with begin_work(driver, self.executable.device.id) as work:
                    weights = work.allocate(self._nbytes, "the weights")
                    if self.executable.program.stored:
                        # Runs on any number of streams read them at once, and wait for nothing.
                        weights.share_with(ANY_STREAM)
                        work.upload(weights.address, address_of(self._waiting), self._nbytes)
                        driver.synchronize(work.queue.stream)
                self._weights, self._waiting = weights, None
            return self._weights

    def _same_bytes(self, first: Block, second: Block) -> bool:
        """Compares a piece at a time, so that the host never holds all the weights."""
        if first.queue.driver is not second.queue.driver:
            return False
        for start in range(0, self._nbytes, _PIECE_BYTES):
            pieces = np.empty((2, min(_PIECE_BYTES, self._nbytes - start)), np.uint8)
            for piece, block in zip(pieces, (first, second), strict=True):
                self._read(block, start, piece)
            if not np.array_equal(*pieces):
                return False
        return True

    def _read(self, weights: Block, start: int, piece: Array) -> None:
        """Weights never change, so they can be read even while the current stream is capturing."""
        with begin_work(self.driver, self.executable.device.id) as work:
            source = weights.address + start
            work.driver.download(address_of(piece), source, piece.size, work.queue.stream)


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
        memory = MemoryMap(ALIGNMENT, scratch, self._weights, inbox.offsets, seen_by_host)
        unroller = Unroller(executable, host, self._module, plan, memory)
        operations = unroller.unroll()
        inbox.watch(unroller.left_to_host)
        return _Routine(plan, inbox, end, operations)
