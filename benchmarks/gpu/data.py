"""Arrays that both machines make from a seed, so that the bundle need not hold them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stagec import CPU, DeviceRef, DType, StagecError, Tensor, TensorType
from stagec.compilation import CompiledFunction
from stagec.ir.dtypes import Array
from stagec.runtime.calling.trees import leaves_of

#: Longer arrays repeat. A prime, so that no two rows are alike.
_PERIOD = 1_000_003
#: Of a larger result, only this many elements are kept and compared.
_MOST_COMPARED = 1 << 15

#: An argument of one call: `{"shape": ...}` for random numbers, `{"values": ...}`, or None for a
#: buffer that keeps what the call before has left in it.
Input = Mapping[str, Any] | None


def _generator(label: str) -> np.random.RandomState:
    """NumPy keeps the streams of this older class the same in every version."""
    return np.random.RandomState(zlib.crc32(label.encode()))


def random_array(label: str, dtype: DType, shape: Sequence[int], spread: float = 1.0) -> Array:
    """Normal floats, or small integers."""
    random, count = _generator(label), min(math.prod(shape), _PERIOD)
    if dtype.is_float:
        # Versions of ml_dtypes differ in how they round a float64, but not a float32.
        values = (spread * random.standard_normal(count)).astype(dtype.widened.dtype)
        values = values.astype(dtype.dtype)
    else:
        values = random.randint(0, 2 if dtype.is_bool else 100, count).astype(dtype.dtype)
    return np.resize(values, shape)


def random_weights(types: Mapping[str, TensorType]) -> dict[str, Array]:
    """Matrices that keep the scale of their input, gains and variances near 1, and small biases."""
    weights = {}
    for name, type in types.items():
        shape = [int(size) for size in type.shape]
        terms = math.prod(shape[1:]) if len(shape) > 2 else min(shape)
        weights[name] = random_array(name, type.dtype, shape, terms**-0.5 if shape[1:] else 0.1)
        if len(shape) == 1 and name.endswith(("weight", "running_var")):
            weights[name] = (1 + weights[name]).astype(type.dtype.dtype)
    return weights


def outcomes(
    name: str, run: CompiledFunction, calls: Sequence[Sequence[Input]], device: DeviceRef
) -> Iterator[list[Array] | StagecError]:
    """For each call, samples of its results and buffers, or its `IndexError` or `ValueError`."""
    signature, parameters = run._program.signature, run._program.parameters
    leaves: dict[int, Tensor] = {}
    for number, inputs in enumerate(calls):
        for position, (given, type) in enumerate(zip(inputs, parameters.types, strict=True)):
            if given is not None and "values" in given:
                leaves[position] = Tensor(given["values"], type.dtype, device)
            elif given is not None:
                array = random_array(f"{name} {number} {position}", type.dtype, given["shape"])
                leaves[position] = Tensor(array, device=device)
        try:
            result = run(**signature.nest_arguments(list(leaves.values())))
        except StagecError as error:
            if not isinstance(error, IndexError | ValueError):
                raise
            yield error
            continue
        outputs = leaves_of(signature.result, result)
        outputs += [leaves[position] for position in parameters.buffer_positions[:4]]
        yield [_sample(output.to(CPU()).to_numpy()) for output in outputs]


def _sample(array: Array) -> Array:
    """The elements to compare, in a dtype that NumPy's files have."""
    if array.size > _MOST_COMPARED:
        positions = _generator("positions").randint(0, array.size, _MOST_COMPARED)
        positions[:2] = 0, array.size - 1
        array = array.reshape(-1)[positions]
    return array.astype(np.float32) if array.dtype == DType.bfloat16.dtype else array
