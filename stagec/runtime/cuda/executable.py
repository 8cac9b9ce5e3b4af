"""A program that is compiled for a GPU, its weights there, and a call of it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stagec.errors import DeviceError
from stagec.ir.caching import computed_once
from stagec.ir.dtypes import Array
from stagec.ir.types import HOST, Accelerator
from stagec.runtime.arrays.host import dense
from stagec.runtime.arrays.memory import address_of, allocate_block
from stagec.runtime.arrays.placement import Memory, mixed_devices
from stagec.runtime.calling.parameters import Parameters
from stagec.runtime.cuda.allocator import ANY_STREAM, Block
from stagec.runtime.cuda.arrays import DeviceArray
from stagec.runtime.cuda.devices import LoadedModule, driver_for
from stagec.runtime.cuda.interface import DeviceCode, Driver
from stagec.runtime.cuda.late_memory import LateMemory, blocks_of_results
from stagec.runtime.cuda.operations import STAGING, Operation, Run, Timer, reason_to_wait
from stagec.runtime.cuda.staging import StagingBuffer
from stagec.runtime.cuda.steps import HostProgram
from stagec.runtime.cuda.submission import Submission, refuse_in_capture, submit
from stagec.runtime.cuda.unrolling import UnrolledProgram
from stagec.runtime.executable import Executable
from stagec.runtime.function import UnboundFunction
from stagec.runtime.host_calls import host_references
from stagec.runtime.profile import Recorder
from stagec.runtime.program import Plan
from stagec.runtime.target import GpuTarget
from stagec.runtime.weights.binding import Packed
from stagec.support.process import lock_freed_by_fork

#: How many sets of sizes keep their operations, and with them their CUDA graphs.
UNROLLED_KEPT = 64
_PIECE_BYTES = 8 << 20


@dataclass(frozen=True, eq=False, repr=False)
class GpuCode:
    """A program's kernels, which each GPU loads on first use. Equal programs share them."""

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
    """A GPU's program. Its `code`, for the CPU, holds only the recipes that prepare weights."""

    gpu_code: GpuCode
    host: HostProgram
    device: Accelerator = field(default_factory=Accelerator)

    @property
    def target(self) -> GpuTarget:
        return self.gpu_code.target

    @computed_once
    def result_blocks(self) -> frozenset[int]:
        return blocks_of_results(self.program, self.host)

    def adopt(self, packed: Packed) -> GpuInstance:
        return GpuInstance(self, packed)


class GpuInstance:
    """A program with one set of weights. They go to the GPU at once, unless there is none."""

    def __init__(self, executable: GpuExecutable, packed: Packed) -> None:
        self.executable = executable
        self.host = host_references(executable.linkage)
        self._offsets, self._nbytes = packed.offsets, packed.block.size
        self._on_host: Array | None = packed.block
        self._weights: Block | None = None
        self._unrolled: OrderedDict[Hashable, UnrolledProgram] = OrderedDict()
        self._lock = lock_freed_by_fork()
        if executable.program.stored:
            with suppress(DeviceError):  # Exporting needs no GPU, and a call raises this again.
                self._upload()

    # Calls

    def call(
        self, function: UnboundFunction, arrays: Sequence[Memory], recorder: Recorder | None
    ) -> list[DeviceArray]:
        """Queues the program and gives its results. Raises `DeviceError` if it cannot run there."""
        plan, parameters = function.plan_for(arrays), function.parameters
        driver = (self._weights or self._upload()).stream.driver
        device = self.executable.device.place
        if parameters.buffer_positions:
            _check_buffers(parameters, arrays, device)
        owners = [array.owner for array in arrays if not isinstance(array, np.ndarray)]
        with submit(driver, owners) as submission:
            # Each is the address of a dense array on the GPU, or a dense array on the host.
            arguments: list[int | Array] = []
            copied_buffers: list[tuple[DeviceArray, DeviceArray]] = []
            for position, array in enumerate(arrays):
                if isinstance(array, np.ndarray):
                    if submission.is_captured and array.size > 1:
                        what = f"the upload of argument {parameters.paths[position]}"
                        refuse_in_capture(what, "move it to the GPU before the capture")
                    arguments.append(dense(array))
                    continue
                operand = array if array.is_dense else array.copy_in(submission)
                arguments.append(operand.address)
                if position in parameters.buffer_positions:
                    # Another library may read its array on any stream.
                    submission.is_synchronous |= array.is_external
                    if operand is not array:
                        copied_buffers.append((array, operand))
            results = [
                DeviceArray.empty(device, submission, shape, dtype.dtype)
                for shape, dtype in plan.results
            ]
            arguments += [result.address for result in results]
            try:
                with self._lock:
                    late = self._run(submission, plan, arguments, recorder)
            finally:
                for buffer, copy in copied_buffers:
                    buffer.assign(submission, copy)
        for position, result in late:
            results.insert(position, result)
        return results

    def _run(
        self,
        submission: Submission,
        plan: Plan,
        arguments: Sequence[Any],
        recorder: Recorder | None,
    ) -> Sequence[tuple[int, DeviceArray]]:
        """Queues the operations, and gives the late results with their positions, in order.

        It waits for the GPU only where an operation must.
        """
        submission.keep(self._weights, self.executable.gpu_code)
        unrolled = self._unroll(submission, plan, arguments, checks_on_host=True)
        if not unrolled.staging.gather(arguments):
            # The bad index may be in a branch that is not taken, or come after another bad one. So
            # the GPU makes the checks, in the program's order.
            unrolled = self._unroll(submission, plan, arguments, checks_on_host=False)
            unrolled.staging.gather(arguments)
        operations, staging, offset = unrolled.operations, unrolled.staging, unrolled.staging_offset
        if submission.is_captured:
            if reason := "a profile" if recorder else reason_to_wait(operations):
                refuse_in_capture(f"{reason}, as the host must wait for it", "do that outside it")
            arena = submission.arena(offset)
            staged = submission.allocate(staging.nbytes, "the numbers of a recorded call").address
        else:
            arena = submission.arena(offset + staging.nbytes)
            staged = arena.address + offset
        staging.upload(submission, staged, arguments)
        checks = self.executable.linkage.checks
        run = Run(submission, [*arguments, staged, arena.address], plan.values, checks, self.host)
        if recorder is not None:
            run.timer = Timer(submission, recorder)
        late: Sequence[tuple[int, DeviceArray]] = ()
        if self.executable.program.late_dims:
            late = self._perform_late(run, operations)
        else:
            run.perform(operations)
            run.raise_failed_check()
        if not submission.is_captured:
            arena.keep_as_arena()  # Its status words are still zero, so a later run can have it.
        if run.timer is not None:
            run.timer.report()
        return late

    def _perform_late(
        self, run: Run, operations: Sequence[Operation]
    ) -> list[tuple[int, DeviceArray]]:
        """Performs a run that has late sizes, and so needs memory for its blocks."""
        executable, program = self.executable, self.executable.program
        # The blocks follow the results, and one more of them is for scratch memory.
        first = len(run.arguments[:STAGING])
        run.arguments[first:first] = [0] * (program.blocks + 1)
        run.memory = LateMemory(run.submission, run.arguments, first, executable.result_blocks)
        try:
            run.perform(operations)
            run.raise_failed_check()
            results = []
            for position, number in sorted(program.late_results.items()):
                type, block = program.results[position], run.memory.result(number)
                layout = block.address, tuple(map(run.size, type.shape)), type.dtype.dtype
                results.append((position, DeviceArray(executable.device.place, block, *layout)))
            return results
        finally:
            run.memory.close()

    def _unroll(
        self, submission: Submission, plan: Plan, arguments: Sequence[Any], checks_on_host: bool
    ) -> UnrolledProgram:
        """The cached operations. Each stream has its own, as a graph's runs cannot overlap."""
        from_host = [i for i, argument in enumerate(arguments) if type(argument) is not int]
        key = (id(plan), submission.stream, checks_on_host, *from_host)
        unrolled = self._unrolled.get(key)
        if unrolled is None:
            executable, start = self.executable, self._upload().address
            module = executable.gpu_code.load(submission.driver)
            weights = [start + self._offsets[position] for position in executable.program.table]
            staging = StagingBuffer({i: arguments[i].nbytes for i in from_host})
            unrolled = self._unrolled[key] = UnrolledProgram(
                executable, executable.host, module, weights, plan, staging, checks_on_host
            )
            if len(self._unrolled) > UNROLLED_KEPT:
                self._unrolled.popitem(last=False)
        self._unrolled.move_to_end(key)
        return unrolled

    # Weights

    @property
    def packed(self) -> Packed:
        """The weights in the host's memory. They are fetched from the GPU if they are there."""
        block = self._on_host
        if block is None:
            block = allocate_block(self._nbytes, "a copy of the weights")
            _read_weights(self._upload(), 0, block[: self._nbytes])
            block.flags.writeable = False
        return Packed(block, self._offsets)

    def share_weights_with(self, others: Iterable[GpuInstance]) -> None:
        """Gives up its block on the GPU for that of one of `others`, if the bytes are the same."""
        blocks = {other._weights for other in others if other._nbytes == self._nbytes}
        with self._lock:
            for block in blocks:
                if self._weights and block and _same_bytes(self._weights, block, self._nbytes):
                    self._weights = block
                    self._unrolled.clear()
                    return

    def _upload(self) -> Block:
        """The block of the weights on the GPU. The first call uploads them."""
        with self._lock:
            if self._weights is None:
                assert self._on_host is not None
                driver = driver_for(self.executable.device.id)
                self.executable.gpu_code.check_runs_on(driver)
                with submit(driver) as submission:
                    weights = submission.allocate(self._nbytes, "the weights")
                    if self.executable.program.stored:
                        # Runs on any number of streams read them at once, and wait for nothing.
                        weights.share_with(ANY_STREAM)
                        submission.upload(weights.address, address_of(self._on_host), self._nbytes)
                        driver.synchronize(submission.eager_stream.handle)
                self._weights, self._on_host = weights, None
            return self._weights


def _check_buffers(parameters: Parameters, arrays: Sequence[Memory], device: Accelerator) -> None:
    """Refuses a buffer that is on the host, is read-only, or overlaps another argument."""
    for position in parameters.buffer_positions:
        if isinstance(arrays[position], np.ndarray):
            role = f"the buffer {parameters.paths[position]}"
            raise mixed_devices("the program", device, role, HOST)
    on_device = [array for array in arrays if isinstance(array, DeviceArray)]
    own_blocks = {x.owner for x in on_device if x.is_writable and x.is_dense and not x.is_external}
    if len(own_blocks) < len(on_device):  # Blocks of our own, each passed once, cannot overlap.
        parameters.check_buffers(
            [x.layout_view() if isinstance(x, DeviceArray) else np.empty(0) for x in arrays]
        )


def _same_bytes(first: Block, second: Block, nbytes: int) -> bool:
    """Compares a piece at a time, so that the host never holds all the weights."""
    if first.stream.driver is not second.stream.driver:
        return False
    for start in range(0, nbytes, _PIECE_BYTES):
        pieces = np.empty((2, min(_PIECE_BYTES, nbytes - start)), np.uint8)
        for piece, block in zip(pieces, (first, second), strict=True):
            _read_weights(block, start, piece)
        if not np.array_equal(*pieces):
            return False
    return True


def _read_weights(weights: Block, start: int, piece: Array) -> None:
    """Weights never change, so they can be read even while the current stream is capturing."""
    with submit(weights.stream.driver) as submission:
        source, stream = weights.address + start, submission.eager_stream.handle
        submission.driver.download(address_of(piece), source, piece.size, stream)
