"""Compares the ways in which an op runs, for its author's tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stagec import compilation
from stagec.errors import InvalidValueError, MismatchError, ShapeError
from stagec.extension.applying import apply, define
from stagec.extension.inference import dims_of
from stagec.extension.op import ExtensionOp
from stagec.frontend.tensor import Tensor
from stagec.frontend.vmap import vmap
from stagec.ir import dims
from stagec.ir.dtypes import Array, DType, as_dtype
from stagec.ir.families import WAYS, Way
from stagec.ir.rules import Check, Rules
from stagec.ir.types import HOST, ShapedType, TensorType

#: The error allowed, relative to an output's largest magnitude or to 1.
_TOLERANCES = {DType.float16: 4e-3, DType.bfloat16: 3e-2, DType.float32: 1e-5, DType.float64: 1e-12}
#: The value of the first dim in each trial, and the step to each next dim's.
_TRIALS = ((37, 0), (5, 6), (1, 0), (64, 0))
_EXAMPLES = 3


def check(
    op: ExtensionOp, *specs: object, tolerance: float | None = None, seed: int = 0
) -> list[str]:
    """Runs `op` in each way that it has, and raises a `MismatchError` unless all agree.

    A spec that is a `TensorType` gets random values, which `seed` chooses, at several sizes if it
    is symbolic. An array or a tensor is used as it is. If a spec is on a GPU, the op runs there
    too. A `batch` rule is compared with separate examples. `tolerance` is relative to an output's
    largest magnitude, or to 1 if that is more. By default it depends on the dtype.

    It returns the names of what it ran, the reference first.
    """
    definition, rules = define(op), Rules()
    given = [spec if isinstance(spec, ShapedType | Tensor) else Tensor(spec) for spec in specs]
    declared = [spec if isinstance(spec, ShapedType) else spec.type for spec in given]
    definition.infer(rules, declared)
    runs = _compile_each_way(op, declared)
    if not runs:
        raise InvalidValueError(f"{definition.family!r} runs only on a GPU; give specs on one")

    generator = np.random.default_rng(seed)
    (first, reference), *others = runs.items()
    for sizes in _sizes_for(declared, rules.checks, definition.family):
        inputs = [_sample(spec, sizes, generator) for spec in given]
        expected = reference(*inputs)
        for name, run in others:
            _compare(run(*inputs), expected, tolerance, f"{name} and {first}", op, inputs)
    if not (definition.gives("batch") and given):
        return list(runs)
    examples = [[_sample(spec, sizes, generator) for spec in given] for _ in range(_EXAMPLES)]
    inputs = [np.stack(parts) for parts in zip(*examples, strict=True)]
    outputs = [reference(*example) for example in examples]
    separate = [np.stack(parts) for parts in zip(*outputs, strict=True)]
    together = compilation.compile(vmap(_applying(op, ())))(*inputs)(*inputs)
    _compare(together, separate, tolerance, f"batch and {first}", op, inputs)
    return [*runs, "batch"]


def _compile_each_way(op: ExtensionOp, declared: Sequence[ShapedType]) -> dict[str, Any]:
    """The compiled functions by name, on the host and on each other device of the specs."""
    definition, runs = define(op), {}
    for device in dict.fromkeys([HOST, *(type.device for type in declared)]):
        types = [TensorType(type.dtype, type.shape, device) for type in declared]
        unfit = ("gpu_kernel",) if device == HOST else ("cpu_kernel", "host_reference")
        for way in reversed(WAYS):
            if definition.gives(way) and way not in unfit:
                name = way if device == HOST else f"{way} on {device}"
                runs[name] = compilation.compile(_applying(op, way))(*types)
    return runs


def _applying(op: ExtensionOp, using: Way | Sequence[Way]) -> Callable[..., list[Tensor]]:
    return lambda *inputs: apply(op, inputs, using=using)


def _sizes_for(
    types: Sequence[ShapedType], checks: Sequence[Check], family: str
) -> list[dict[str, int]]:
    """Values for the dims that lie within their bounds, and meet what the op requires."""
    limits = {name: dims.bounds(size) for name, size in dims_of(types).items()}
    fitting: list[dict[str, int]] = []
    for first, step in _TRIALS:
        sizes = {
            name: int(min(max(first + step * position, low), high))
            for position, (name, (low, high)) in enumerate(limits.items())
        }
        for check in checks:  # A dim that has to equal some size takes its value.
            for side, other in ((check.left, check.right), (check.right, check.left)):
                atom = dims.lone_atom(side)
                if check.relation == "==" and atom is not None and atom.kind == "symbol":
                    sizes[atom.name] = dims.evaluate(other, sizes)
        if sizes not in fitting and all(_holds(check, sizes) for check in checks):
            fitting.append(sizes)
    if not fitting:
        raise ShapeError(f"no sizes were found that {family!r} accepts; give static specs")
    return fitting


def _holds(check: Check, sizes: Mapping[str, int]) -> bool:
    margin = dims.evaluate(dims.subtract(check.left, check.right), sizes)
    return margin == 0 if check.relation == "==" else margin >= 0


def _sample(
    spec: ShapedType | Tensor, sizes: Mapping[str, int], generator: np.random.Generator
) -> Array:
    if isinstance(spec, Tensor):
        return spec.to_numpy()
    shape, dtype = [dims.evaluate(size, sizes) for size in spec.shape], spec.dtype
    if dtype.is_float:
        return np.asarray(generator.standard_normal(shape)).astype(dtype.dtype)
    low, high = (0, 2) if dtype.is_bool else (-9 if dtype.is_signed else 0, 10)
    return np.asarray(generator.integers(low, high, shape)).astype(dtype.dtype)


def _compare(
    outputs: Sequence[Any],
    references: Sequence[Any],
    tolerance: float | None,
    ways: str,
    op: ExtensionOp,
    inputs: Sequence[Array],
) -> None:
    for position, pair in enumerate(zip(outputs, references, strict=True)):
        actual, expected = (x.to_numpy() if isinstance(x, Tensor) else x for x in pair)
        dtype = as_dtype(expected.dtype)
        if dtype.is_float:
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            limit = scale * (_TOLERANCES[dtype] if tolerance is None else tolerance)
            wrong = ~np.isclose(actual, expected, rtol=0, atol=limit, equal_nan=True)
        else:
            wrong = actual != expected
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            types = ", ".join(str(TensorType(x.dtype, x.shape)) for x in inputs)
            raise MismatchError(
                f"{ways} of {op.family_id!r} disagree on ({types}): {wrong.sum()} of {wrong.size} "
                f"elements of output {position} differ, first at {list(index)}, where they give "
                f"{actual[index]} and {expected[index]}"
            )
