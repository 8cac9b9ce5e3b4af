"""Puts all the memory that CPU kernels touch against pages that fault, and fills it with poison."""

import math
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

import stagec
from stagec.runtime.arrays.memory import aligned
from stagec.runtime.cpu import caller, workspace
from tests.kernels.harness import guarded, guarded_bytes

_BLOCK_USERS = ["stagec.runtime.cpu.workspace", "stagec.runtime.weights.pages"]
_RESULT_USERS = ["stagec.runtime.cpu.caller"]


class Guards(NamedTuple):
    """One way to lay out and to run a program. Its results must not depend on the way."""

    at_end: bool
    poison: int
    threads: int

    def copy(self, array):
        return guarded(array, self.at_end)

    @contextmanager
    def active(self):
        """Guards arenas, packed weights and results. Callables must be made in here too."""
        with ExitStack() as stack:
            for module in _BLOCK_USERS:
                stack.enter_context(mock.patch(f"{module}.allocate_block", self._block))
            for module in _RESULT_USERS:
                stack.enter_context(mock.patch(f"{module}.result_allocator", self._results))
            stack.enter_context(mock.patch.object(caller, "FEWEST_ALIGNED_BYTES", 0))
            # A shared arena would be larger than its run needs, and hold no poison.
            stack.enter_context(mock.patch.object(workspace, "_MOST_OWN_BYTES", math.inf))
            stack.callback(stagec.set_num_threads, None)
            stagec.set_num_threads(self.threads)
            yield self

    def _poisoned(self, nbytes):
        block = guarded_bytes(nbytes, self.at_end)
        block.fill(self.poison)
        return block

    def _block(self, nbytes, purpose):
        return self._poisoned(aligned(max(nbytes, 1)))[: max(nbytes, 1)]

    def _results(self, shape, dtype):
        nbytes = math.prod(shape) * dtype.itemsize
        return lambda: np.ndarray(shape, dtype.dtype, self._poisoned(nbytes))


#: The first poison is NaN in every float, and the second is a huge number.
AT_END, AT_START = Guards(True, 0xFF, threads=1), Guards(False, 0x7B, threads=3)
