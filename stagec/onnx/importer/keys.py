"""Gives each draw of a random op a key of its own, which follows from the seed of the run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from stagec import functional as F
from stagec import random
from stagec.frontend.tensor import Tensor, traced
from stagec.frontend.tracing.capture import tracing
from stagec.graph.core.seeds import RUN_BITS, SEED
from stagec.onnx.importer.folding import active_scope


class _Place:
    """A site of a function, or a turn of a loop. The nodes and the places in it are numbered."""

    def __init__(self, outer: _Place | None = None, turn: Tensor | None = None) -> None:
        self._outer, self._turn, self.numbers = outer, turn, itertools.count()
        self._where = None if outer is None else (active_scope(), next(outer.numbers))

    @cached_property
    def key(self) -> Tensor:
        """It is traced on first use, outside the function, so that all sites share one body."""
        if self._outer is None or self._where is None:
            return random.key(0)
        scope, number = self._where
        with tracing(scope):
            key = random.fold_in(self._outer.key, number)
            return key if self._turn is None else random.fold_in(key, F.reshape(self._turn, ()))


class RandomKeys:
    """The keys of one trace."""

    def __init__(self) -> None:
        #: The last parameter of the entry. Only a model that draws numbers has it.
        self.run_seed: Tensor | None = None
        self._place = _Place()

    def next_key(self, seed: float | None) -> Tensor:
        """The key for a node. With a `seed`, it depends on nothing but the number of the run."""
        if self.run_seed is None:
            root = active_scope().capture.root
            self.run_seed = traced(root.graph.add_parameter(SEED), root)
        key = random.fold_in(self._place.key, next(self._place.numbers))
        if seed is None:
            return random.fold_in(key, self.run_seed)
        key = random.fold_in(key, int(np.float64(seed).view(np.int64)))
        return random.fold_in(key, self.run_seed & (2**RUN_BITS - 1))

    @contextmanager
    def apart(self, turn: Tensor | None = None) -> Iterator[None]:
        """Surrounds the call of a function, or the body of a loop in the given `turn`."""
        outer = self._place
        self._place = _Place(outer, turn)
        try:
            yield
        finally:
            self._place = outer
