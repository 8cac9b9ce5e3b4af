"""A real GPU in the simulator's place, for the runs of the suite with `STAGEC_TEST_HARDWARE=1`."""

import os
from collections import Counter
from functools import cache

import numpy as np

from stagec.runtime.cuda.devices import open_cuda
from stagec.runtime.cuda.interface import LEGACY_STREAM

IS_REQUESTED = os.environ.get("STAGEC_TEST_HARDWARE") == "1"
#: Larger allocations are poisoned only up to this many bytes.
_MOST_POISON = 16 << 20


@cache
def _driver():
    return open_cuda(0)


class Hardware:
    """The first GPU. Like the simulator it counts calls, and fills fresh memory with NaNs."""

    #: It has no effect. A test that sets it still finds results that differ from run to run.
    backwards = False

    def __init__(self, **claimed):
        """It claims these properties, such as an older `arch`, in place of its own."""
        self.counts = Counter()
        self.properties = _driver().properties._replace(**claimed)

    def __getattr__(self, name):
        self.counts[name] += 1
        return getattr(_driver(), name)

    def allocate(self, nbytes):
        self.counts["allocate"] += 1
        address, poison = _driver().allocate(nbytes), np.full(min(nbytes, _MOST_POISON), -1, "i1")
        _driver().upload(address, poison.ctypes.data, poison.nbytes, LEGACY_STREAM)
        _driver().synchronize(LEGACY_STREAM)
        return address
