"""A cache with a slot for each of many texts, in 32, 16 or 8 bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stagec import DType, Tensor
from stagec import functional as F

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")


class Store(NamedTuple):
    """One layer's keys, or its values, as `[slots, heads, context, head size]`."""

    numbers: Any
    #: For int8, a factor for each token and head. Otherwise None.
    scales: Any

    @staticmethod
    def new(make: Callable[[DType, Any], object], dtype: str, shape: Sequence[object]) -> Store:
        """A store of whatever `make` gives for a dtype and a shape."""
        scales = make(DType.float32, [*shape[:-1], 1]) if dtype == "int8" else None
        return Store(make(DType[dtype], shape), scales)

    def write(self, x: Tensor, slots: Tensor, starts: Tensor) -> None:
        """Writes each row of `x` into its slot, from its start on."""
        heads, count = map(F.arange, x.shape[1:3])
        place = slots[:, None, None], heads[:, None], starts[:, None, None] + count
        if self.scales is not None:
            self.scales[place] = scales = F.max(abs(x), axis=-1, keepdims=True) / 127
            x = F.round(x / scales)
        self.numbers[place] = F.astype(x, self.numbers.dtype)

    def read(self, slots: Tensor) -> Tensor:
        """This makes no copy, since attention picks, widens and scales as it reads."""
        x = F.astype(self.numbers[slots], F.float32)
        return x if self.scales is None else x * self.scales[slots]


class SlotCache(NamedTuple):
    """Stands in for a `decoding.LayerCache`, with the slot that each row of a batch has."""

    key_store: Store
    value_store: Store
    slots: Tensor

    @property
    def keys(self) -> Tensor:
        return self.key_store.read(self.slots)

    @property
    def values(self) -> Tensor:
        return self.value_store.read(self.slots)

    def store(self, keys: Tensor, values: Tensor, start: Tensor) -> None:
        self.key_store.write(keys, self.slots, start)
        self.value_store.write(values, self.slots, start)
