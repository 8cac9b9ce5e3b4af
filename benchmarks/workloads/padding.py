"""The padding of the batches that encoders are timed on."""

from __future__ import annotations

import numpy as np


def padding_mask(batch: int, length: int) -> np.ndarray:
    """1 at each token. Each row has one more token of padding than the row before."""
    return (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
