"""The Array API's way to ask what `F` supports."""

from __future__ import annotations

from stagec.frontend.functions.data_types import isdtype
from stagec.frontend.tensor import check_device
from stagec.ir.dtypes import DType
from stagec.ir.limits import MAX_RANK
from stagec.ir.types import HOST, Accelerator, DeviceRef
from stagec.support.process import importing


class Info:
    """What `F.__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, bool | int]:
        """Which of the standard's optional features there are."""
        return {
            "boolean indexing": False,
            "data-dependent shapes": False,
            "max dimensions": MAX_RANK,
        }

    def default_device(self) -> DeviceRef:
        """The CPU."""
        return HOST

    def devices(self) -> list[DeviceRef]:
        """The CPU, and each GPU that can be used."""
        with importing:
            from stagec.runtime.cuda.devices import gpu_count

        return [HOST, *map(Accelerator, range(gpu_count()))]

    def default_dtypes(self, *, device: DeviceRef | None = None) -> dict[str, DType]:
        """The dtypes of Python's numbers and of indices. No dtype is complex."""
        check_device(device)
        return {"real floating": DType.float32, "integral": DType.int64, "indexing": DType.int64}

    def dtypes(
        self, *, device: DeviceRef | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of a `kind`, by name. The standard has no 16-bit floats."""
        check_device(device)
        standard = [dtype for dtype in DType if not dtype.is_half]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
