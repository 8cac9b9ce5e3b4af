"""Single operators, against the best of NumPy, PyTorch and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.workloads.operators import OPERATORS, Operator
from stagec import Tensor, TensorType, compilation
from stagec import functional as F

#: Operands of this size come from memory rather than from a cache.
_UNCACHED_BYTES = 2**26


def on_stagec(case: str) -> Turn:
    operator = OPERATORS[case]
    inputs, weights = operator.operands()
    named = {f"weight{index}": weight for index, weight in enumerate(weights)}

    def function(*tensors: Tensor) -> Any:
        declared = [F.constant_external(n, TensorType(w.dtype, w.shape)) for n, w in named.items()]
        return operator.form(F, *tensors, *declared)

    tensors = [Tensor(array) for array in inputs]
    return timing.briefly(partial(compilation.compile(function, named)(*tensors), *tensors))


def _eager(operator: Operator, form: Callable[..., Any], wrap: Callable[[Any], Any]) -> Turn:
    """A weight matrix is stored by rows or by columns, whichever is faster."""
    inputs, weights = operator.operands()

    def turn(stored: Sequence[np.ndarray]) -> Turn:
        return timing.briefly(partial(form, *map(wrap, [*inputs, *stored])))

    if any(weight.ndim == 2 for weight in weights):
        return timing.fastest(turn(weights), turn([np.asfortranarray(w) for w in weights]))
    return turn(weights)


def on_numpy(case: str) -> Turn:
    operator = OPERATORS[case]
    return _eager(operator, partial(operator.numpy or operator.form, np), np.asarray)


def on_pytorch(case: str) -> Turn:
    operator, torch = OPERATORS[case], runtimes.pytorch()
    return _eager(operator, partial(operator.torch or operator.form, torch), torch.tensor)


def on_onnx_runtime(case: str) -> Turn:
    """Weights are initializers, which the session packs ahead of the runs."""
    import onnx

    operator = OPERATORS[case]
    inputs, weights = operator.operands()
    feed = dict(zip("abc", inputs, strict=False))
    parameters = ", ".join(f"float{list(array.shape)} {name}" for name, array in feed.items())
    header = '<ir_version: 10, opset_import: ["": 18]>'
    model = onnx.parser.parse_model(f"{header} graph({parameters}) => (y) {{ {operator.onnx} }}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, "abc"[len(feed) :]))
    session = runtimes.onnx_session(model.SerializeToString())
    return timing.briefly(lambda: session.run(["y"], feed)[0])


def _case(operator: Operator) -> Case:
    uncached = operator.bytes_read if operator.bytes_read >= _UNCACHED_BYTES else 0
    return Case(operator.name, 0.9, flops=operator.flops, bytes_read=uncached)


SUITE = Suite(
    "Operators",
    [_case(operator) for operator in OPERATORS.values()],
    {STAGEC: on_stagec},
    {"NumPy": on_numpy, "PyTorch": on_pytorch, "ONNX Runtime": on_onnx_runtime},
    rounds=5,
    mean_target=1.1,
)
