"""The programs that are timed against PyTorch. Each takes one of `libraries.py` first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.libraries import Stagec
from stagec import TensorType, compilation

_WIDTH, _HEADS, _LAYERS = 768, 12, 12


@dataclass(frozen=True)
class Workload:
    """A function of a library and of random arguments."""

    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    #: The share of PyTorch's speed to reach, or if `is_streaming`, of the memory's bandwidth.
    target: float
    dtype: str = "bfloat16"
    #: Its multiplications and additions, if a rate of them is to be reported.
    operations: int = 0
    is_streaming: bool = False

    def stage(self) -> compilation.StagedGraph:
        staging = compilation.stage(lambda *xs: self.function(Stagec(self.dtype), *xs), "workload")
        return staging(*(TensorType(self.dtype, shape) for shape in self.shapes))


def _streaming() -> Iterator[tuple[str, Workload]]:
    x, row = (32768, 4096), (4096,)
    programs: dict[str, tuple[Callable[..., Any], Sequence[tuple[int, ...]]]] = {
        "elementwise": (lambda lib, x, y, b: lib.silu(x + b) * y, [x, x, row]),
        "layer-norm": (lambda lib, x, w, b: lib.layer_norm(x, w, b), [x, row, row]),
        "rms-norm": (lambda lib, x, w: lib.rms_norm(x, w), [x, row]),
        "softmax": (lambda lib, x: lib.softmax(x, -1), [x]),
    }
    for name, (function, shapes) in programs.items():
        for dtype in ("float32", "bfloat16"):
            yield f"{name}-{dtype}", Workload(function, shapes, 0.85, dtype, is_streaming=True)


def _matmuls() -> Iterator[tuple[str, Workload]]:
    def timed(function: Callable[..., Any], target: float, *shapes: tuple[int, int]) -> Workload:
        return Workload(function, shapes, target, operations=2 * m * k * n)

    m = k = n = 4096
    yield "matmul", timed(lambda lib, x, y: x @ y, 0.95, (m, k), (k, n))
    yield "matmul-weight", timed(lambda lib, x: x @ lib.weight("w", 4096, 4096).T, 0.95, (m, k))
    yield "matmul-gelu", timed(lambda lib, x: lib.gelu(lib.linear(x, "fc", 4096)), 1.0, (m, k))
    for m, k, n in [(3000, 1280, 5000), (512, 4096, 14336), (16, 4096, 14336)]:
        yield f"matmul-{m}x{k}x{n}", timed(lambda lib, x, y: x @ y.T, 0.85, (m, k), (n, k))


def _causal_attention(lib: Any, q: Any, k: Any, v: Any) -> Any:
    return lib.attention(q, k, v, causal=True)


def _norm(lib: Any, x: Any, name: str) -> Any:
    return lib.layer_norm(x, *(lib.weight(f"{name}.{part}", _WIDTH) for part in ("weight", "bias")))


def _attend(lib: Any, x: Any) -> Any:
    heads = (lib.linear(x, name, _WIDTH).reshape(*x.shape[:2], _HEADS, -1) for name in "qkv")
    mixed = lib.attention(*(lib.permute(one, (0, 2, 1, 3)) for one in heads))
    return lib.linear(lib.permute(mixed, (0, 2, 1, 3)).reshape(x.shape), "out", _WIDTH)


def _feed_forward(lib: Any, x: Any) -> Any:
    return lib.linear(lib.gelu(lib.linear(x, "up", 4 * _WIDTH)), "down", _WIDTH)


def _bert_layer(lib: Any, x: Any) -> Any:
    x = _norm(lib, x + _attend(lib, x), "first")
    return _norm(lib, x + _feed_forward(lib, x), "second")


def _bert(lib: Any, x: Any) -> Any:
    for number in range(_LAYERS):
        x = lib.layer(f"{number}.", _bert_layer, x)
    return x


def _vit_layer(lib: Any, x: Any) -> Any:
    x = x + _attend(lib, _norm(lib, x, "first"))
    return x + _feed_forward(lib, _norm(lib, x, "second"))


def _vit(lib: Any, images: Any) -> Any:
    """ViT-B/16, with the mean of the patches in place of a class token."""
    patches = _convolve(lib, images, "patches", _WIDTH, 16, stride=16)
    x = lib.permute(patches, (0, 2, 3, 1)).reshape(images.shape[0], -1, _WIDTH)
    x = x + lib.weight("positions", *x.shape[1:])
    for number in range(_LAYERS):
        x = lib.layer(f"{number}.", _vit_layer, x)
    return lib.linear(_norm(lib, lib.mean(x, 1), "last"), "head", 1000)


def _convolve(lib: Any, x: Any, name: str, outputs: int, size: int, stride: int = 1) -> Any:
    weight = lib.weight(f"{name}.weight", outputs, x.shape[1], size, size)
    padding = size // 2 if size % 2 else 0
    return lib.conv2d(x, weight, lib.weight(f"{name}.bias", outputs), stride, padding)


def _bottleneck(lib: Any, x: Any, name: str, width: int, stride: int) -> Any:
    y = lib.relu(_convolve(lib, x, f"{name}.reduce", width, 1))
    y = lib.relu(_convolve(lib, y, f"{name}.window", width, 3, stride))
    if x.shape[1] != 4 * width:
        x = _convolve(lib, x, f"{name}.shortcut", 4 * width, 1, stride)
    return lib.relu(x + _convolve(lib, y, f"{name}.expand", 4 * width, 1))


def _resnet(lib: Any, x: Any) -> Any:
    """ResNet-50, with its batch norms folded into the convolutions."""
    x = lib.max_pool2d(lib.relu(_convolve(lib, x, "stem", 64, 7, 2)), 3, 2, 1)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for number in range(depth):
            stride = 2 if stage and not number else 1
            x = _bottleneck(lib, x, f"{stage}.{number}", 64 << stage, stride)
    return lib.linear(lib.mean(x, (2, 3)), "head", 1000)


def _workloads() -> Iterator[tuple[str, Workload]]:
    yield from _streaming()
    yield from _matmuls()
    heads, images = (4, 32, 2048, 128), (32, 3, 224, 224)
    operations = 2 * math.prod(heads) * heads[2]
    yield "attention", Workload(_causal_attention, [heads] * 3, 0.85, operations=operations)
    yield "bert", Workload(_bert, [(64, 128, _WIDTH)], 1.1)
    yield "vit", Workload(_vit, [images], 1.1)
    yield "resnet", Workload(_resnet, [images], 1.1)


WORKLOADS = {f"time-{name}": workload for name, workload in _workloads()}
