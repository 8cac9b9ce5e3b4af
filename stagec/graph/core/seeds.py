"""The seeds that a graph feeds by itself, so that each run of a loaded model draws new numbers."""

from __future__ import annotations

import itertools
import os

import numpy as np

from stagec.ir.dtypes import Array, DType
from stagec.ir.types import TensorType

SEED = TensorType(DType.int64, ())
#: The low bits of a seed count the runs. A node that has a seed of its own reads only those.
RUN_BITS = 32


class Seeds:
    """The seed of each run in turn. Threads may share it, and a fork draws other numbers."""

    def __init__(self) -> None:
        self._runs = itertools.count()

    def draw(self) -> Array:
        entropy = int.from_bytes(os.urandom((SEED.dtype.bits - RUN_BITS) // 8), signed=True)
        return np.array(entropy << RUN_BITS | next(self._runs) % 2**RUN_BITS, SEED.dtype.dtype)
