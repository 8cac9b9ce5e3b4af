"""A GPU program with one set of weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from stagec.errors import DeviceError
from stagec.ir.dtypes import Array
from stagec.runtime.cuda.allocator import ANY_STREAM, Block
from stagec.runtime.cuda.calls import run_on_gpu
from stagec.runtime.cuda.devices import driver_for
from stagec.runtime.cuda.interface import Driver
from stagec.runtime.cuda.work import Work, begin_work
from stagec.runtime.cuda.workspace import GpuWorkspace
from stagec.runtime.executable import Packed
from stagec.runtime.memory import address_of, allocate_block
from stagec.runtime.profile import Recorder
from stagec.runtime.program import Plan
from stagec.support.forks import lock_freed_by_fork

if TYPE_CHECKING:
    from stagec.runtime.cuda.executable import GpuExecutable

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
