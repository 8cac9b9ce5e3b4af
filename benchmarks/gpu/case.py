"""One program of the bundle, with the calls that check it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.gpu.data import Input
from stagec import BufferType, compilation
from stagec.ir import dims
from stagec.ir.types import ShapedType

#: How far a result may be from the CPU's, as a share of its own size plus the typical size.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2, "tf32": 5e-3}


@dataclass(frozen=True)
class Case:
    """`stage` gives the program for the CPU, whose results are the expected ones."""

    name: str
    stage: Callable[[], compilation.StagedGraph]
    calls: Sequence[Sequence[Input]] = ()
    #: The key in `TOLERANCES` of the least precise arithmetic.
    precision: str = "float32"
    quantize: str | None = None
    #: Whether it is a benchmark, which has no calls, and is too large for the simulator.
    is_timed: bool = False


def case(
    name: str,
    fn: Callable[..., Any],
    *specs: ShapedType,
    sizes: Sequence[Mapping[str, int]] = ({},) * 3,
    values: Mapping[int, Sequence[Any]] | None = None,
    **options: Any,
) -> Case:
    """`fn` on random arguments: a call for each entry of `sizes`, which gives the dims.

    `values` has, for the arguments at some positions, what each call passes. Several calls of one
    size have the later ones replay a graph, on other addresses.
    """
    calls: list[list[Input]] = []
    for number, dim_values in enumerate(sizes):
        calls.append([])
        for position, spec in enumerate(specs):
            given: Input = {"shape": [dims.evaluate(size, dim_values) for size in spec.shape]}
            if values and position in values:
                given = {"values": np.asarray(values[position][number]).tolist()}
            calls[-1].append(None if number and isinstance(spec, BufferType) else given)
    floats = [spec.dtype.name for spec in specs if spec.dtype.is_float]
    options.setdefault("precision", max(floats, key=TOLERANCES.__getitem__, default="float32"))
    return Case(name, lambda: compilation.stage(fn, "case")(*specs), calls, **options)
