"""Converters of the steps of optimizers, which ONNX has in the domain `ai.onnx.preview.training`.

A node takes the rate, the number of the step, and then lists of equal length: the tensors, their
gradients, and each kind of state. It gives the same lists without the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stagec import functional as F
from stagec.frontend.functions.arguments import one_of
from stagec.frontend.functions.casts import convert
from stagec.frontend.tensor import Tensor
from stagec.onnx.importer.converters.common import converts
from stagec.onnx.importer.errors import InvalidModelError
from stagec.onnx.importer.node import OnnxNode


def _each(
    node: OnnxNode, inputs: Sequence[Tensor], lists: int, update: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """Calls `update(rate, step, x, gradient, *state)`, with the decay added to the gradient."""
    rate, step, *tensors = inputs
    count, spare = divmod(len(tensors), lists)
    if spare:
        raise InvalidModelError(f"its {len(tensors)} tensors do not make {lists} equal lists")
    results = []
    for x, gradient, *state in (tensors[i::count] for i in range(count)):
        scalars = (convert(F.reshape(number, ()), x.dtype) for number in (rate, step))
        results.append(update(*scalars, x, node["norm_coefficient"] * x + gradient, *state))
    return [y for kind in zip(*results, strict=True) for y in kind]


@converts("Adagrad")
def adagrad(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    def update(rate: Tensor, step: Tensor, x: Tensor, g: Tensor, squares: Tensor) -> list[Tensor]:
        rate, squares = rate / (1 + step * node["decay_factor"]), squares + g * g
        return [x - rate * g / (F.sqrt(squares) + node["epsilon"]), squares]

    return _each(node, inputs, 3, update)


@converts("Momentum")
def momentum(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    looks_ahead = one_of(node["mode"], ("standard", "nesterov"), "mode") == "nesterov"

    def update(rate: Tensor, step: Tensor, x: Tensor, g: Tensor, speed: Tensor) -> list[Tensor]:
        speed = node["alpha"] * speed + F.where(step > 0, node["beta"] * g, g)
        return [x - rate * (g + node["alpha"] * speed if looks_ahead else speed), speed]

    return _each(node, inputs, 3, update)


@converts("Adam")
def adam(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    alpha, beta = node["alpha"], node["beta"]

    def update(
        rate: Tensor, step: Tensor, x: Tensor, g: Tensor, mean: Tensor, squares: Tensor
    ) -> list[Tensor]:
        mean, squares = alpha * mean + (1 - alpha) * g, beta * squares + (1 - beta) * g * g
        rate = F.where(step > 0, rate * F.sqrt(1 - beta**step) / (1 - alpha**step), rate)
        moved = x - rate * mean / (F.sqrt(squares) + node["epsilon"])
        return [(1 - node["norm_coefficient_post"]) * moved, mean, squares]

    return _each(node, inputs, 4, update)
