"""Single operators, each in the best ordinary form for every runtime."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
#: Takes a runtime's module of functions (`F`, `numpy` or `torch`), and then the operands.
Form: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """A function of `inputs` and then `weights`.

    `form` serves stagec, and NumPy and PyTorch unless they have their own. `onnx` is the body of a
    graph in ONNX's text syntax, from the operands `a`, `b` and `c` to `y`.
    """

    label: str
    inputs: Sequence[Shape]
    form: Form
    onnx: str
    numpy: Form | None = None
    torch: Form | None = None
    weights: Sequence[Shape] = ()
    flops: int = 0

    @property
    def name(self) -> str:
        return f"{self.label} {_spell(self.inputs[0])}" if not self.flops else self.label

    @property
    def bytes_read(self) -> int:
        return 4 * sum(map(math.prod, [*self.inputs, *self.weights]))

    def operands(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The inputs and the weights, which are the same in every process."""
        random = np.random.default_rng(0)
        shapes = [*self.inputs, *self.weights]
        arrays = [random.random(shape, np.float32) * 4 - 2 for shape in shapes]
        return arrays[: len(self.inputs)], arrays[len(self.inputs) :]


def _spell(shape: Shape) -> str:
    return "x".join(map(str, shape))


def matmul(left: Shape, right: Shape, *, is_weight: bool = False) -> Operator:
    return Operator(
        f"matmul {_spell(left)} @ {'weight ' if is_weight else ''}{_spell(right)}",
        [left] if is_weight else [left, right],
        lambda xp, a, b: a @ b,
        "y = MatMul(a, b)",
        weights=[right] if is_weight else [],
        flops=2 * math.prod(left) * right[-1],
    )


def softmax(shape: Shape) -> Operator:
    def in_place(xp: Any, a: np.ndarray) -> np.ndarray:
        y: np.ndarray = a - a.max(-1, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(-1, keepdims=True)
        return y

    return Operator("softmax", [shape], lambda xp, a: xp.softmax(a, -1), "y = Softmax(a)", in_place)


def layer_norm(shape: Shape) -> Operator:
    def in_place(xp: Any, a: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        y: np.ndarray = a - a.mean(-1, keepdims=True)
        y /= np.sqrt(np.vecdot(y, y)[..., None] / shape[-1] + 1e-5)
        y *= weight
        y += bias
        return y

    return Operator(
        "layer norm",
        [shape],
        lambda xp, a, weight, bias: xp.layer_norm(a, weight, bias),
        "y = LayerNormalization(a, b, c)",
        numpy=in_place,
        torch=lambda xp, a, weight, bias: xp.layer_norm(a, shape[-1:], weight, bias),
        weights=[shape[-1:], shape[-1:]],
    )


def total(shape: Shape, *axes: int) -> Operator:
    return Operator(
        f"sum over {list(axes)} of",
        [shape],
        lambda xp, a: xp.sum(a, axis=axes),
        f"axes = Constant<value_ints = {list(axes)}>() y = ReduceSum<keepdims = 0>(a, axes)",
    )


def transpose(shape: Shape, *order: int) -> Operator:
    return Operator(
        f"transpose {list(order)} of",
        [shape],
        lambda xp, a: xp.permute_dims(a, order),
        f"y = Transpose<perm = {list(order)}>(a)",
        numpy=lambda xp, a: a.transpose(order).copy(),
        torch=lambda xp, a: a.permute(order).contiguous(),
    )


def add(shape: Shape) -> Operator:
    return Operator("`a + b`", [shape, shape], lambda xp, a, b: a + b, "y = Add(a, b)")


def scale_and_shift(shape: Shape) -> Operator:
    return Operator(
        "`relu(a * row + c)`",
        [shape, shape[-1:], shape],
        lambda xp, a, b, c: xp.relu(a * b + c),
        "p = Mul(a, b) s = Add(p, c) y = Relu(s)",
        numpy=lambda xp, a, b, c: np.maximum(a * b + c, 0),
        torch=lambda xp, a, b, c: xp.addcmul(c, a, b).relu_(),
    )


def gate(shape: Shape) -> Operator:
    return Operator(
        "`tanh(a) * exp(b) + a`",
        [shape, shape],
        lambda xp, a, b: xp.tanh(a) * xp.exp(b) + a,
        "t = Tanh(a) e = Exp(b) p = Mul(t, e) y = Add(p, a)",
    )


_ALL = [
    matmul((64, 64), (64, 64)),
    matmul((256, 256), (256, 256)),
    matmul((1024, 1024), (1024, 1024)),
    matmul((1024, 1024), (1024, 1024), is_weight=True),
    matmul((127, 1023), (1023, 509)),
    matmul((333, 777), (777, 555), is_weight=True),
    matmul((1, 768), (768, 768), is_weight=True),
    matmul((1, 4096), (4096, 4096), is_weight=True),
    matmul((1, 2048), (2048, 2048)),
    matmul((3, 768), (768, 3072), is_weight=True),
    matmul((8, 4096), (4096, 4096), is_weight=True),
    matmul((8, 1024), (1024, 1024)),
    matmul((96, 128, 64), (96, 64, 128)),
    matmul((512, 16, 16), (512, 16, 16)),
    softmax((32, 128)),
    softmax((1536, 512)),
    softmax((512, 32768)),
    layer_norm((32, 384)),
    layer_norm((1024, 768)),
    layer_norm((16384, 1024)),
    total((64, 256), 1),
    total((1024, 1024), 0),
    total((1024, 1024), 1),
    total((64, 128, 100), 1),
    total((4096, 4096), 0),
    total((4096, 4096), 0, 1),
    transpose((100, 100), 1, 0),
    transpose((1024, 1024), 1, 0),
    transpose((3000, 2000), 1, 0),
    transpose((8, 128, 12, 64), 0, 2, 1, 3),
    add((1024, 1024)),
    scale_and_shift((16, 256)),
    scale_and_shift((4096, 2048)),
    gate((512, 512)),
]
OPERATORS = {operator.name: operator for operator in _ALL}
