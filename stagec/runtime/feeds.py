"""Inputs that are made up for a timing."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from stagec.ir.dtypes import Array, DType
from stagec.runtime.memory import allocate


class FeedFill(enum.Enum):
    """What made-up inputs hold."""

    Zeros = "zeros"
    Ones = "ones"
    #: Floats are normal, from a fixed seed. All else is 1, which suits masks and most indices.
    Random = "random"


def made_up(shape: Sequence[int], dtype: DType, fill: FeedFill) -> Array:
    array = allocate(shape, dtype, "an input")
    if fill is FeedFill.Random and dtype.is_float:
        array[...] = np.random.default_rng(0).standard_normal(shape, np.float32)
    else:
        array[...] = fill is not FeedFill.Zeros
    return array
