"""The layers of the timed programs, in stagec and in PyTorch, so that each is written once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stagec import TensorType, compilation
from stagec import functional as F


class Stagec:
    """Weights have the dtype of the program, and are named by their layers."""

    gelu, relu, silu = staticmethod(F.gelu), staticmethod(F.relu), staticmethod(F.silu)
    softmax, mean = staticmethod(F.softmax), staticmethod(F.mean)
    permute, max_pool2d = staticmethod(F.permute_dims), staticmethod(F.max_pool2d)
    layer_norm, rms_norm = staticmethod(F.layer_norm), staticmethod(F.rms_norm)
    attention, conv2d = staticmethod(F.attention), staticmethod(F.conv2d)

    def __init__(self, dtype: str, is_shared: bool = False) -> None:
        self.dtype, self.is_shared = dtype, is_shared

    def weight(self, name: str, *shape: int) -> Any:
        return F.constant_external(name, TensorType(self.dtype, shape), self.is_shared)

    def linear(self, x: Any, name: str, outputs: int) -> Any:
        matrix = self.weight(f"{name}.weight", outputs, x.shape[-1])
        return x @ matrix.T + self.weight(f"{name}.bias", outputs)

    def layer(self, prefix: str, body: Callable[[Any, Any], Any], x: Any) -> Any:
        inner = Stagec(self.dtype, is_shared=True)
        return compilation.as_subgraph(lambda x: body(inner, x), name="layer", prefix=prefix)(x)


class PyTorch:
    """Each layer is the function that PyTorch has for it. Images are channels-last."""

    def __init__(self, torch: Any, weights: Mapping[str, Any], prefix: str = "") -> None:
        self.torch, self.weights, self.prefix = torch, weights, prefix
        self.functional = torch.nn.functional
        self.gelu, self.relu = self.functional.gelu, torch.relu
        self.silu, self.max_pool2d = self.functional.silu, self.functional.max_pool2d
        self.softmax, self.mean, self.permute = torch.softmax, torch.mean, torch.permute

    def weight(self, name: str, *shape: int) -> Any:
        return self.weights[self.prefix + name]

    def linear(self, x: Any, name: str, outputs: int) -> Any:
        return self.functional.linear(x, self.weight(f"{name}.weight"), self.weight(f"{name}.bias"))

    def layer(self, prefix: str, body: Callable[[Any, Any], Any], x: Any) -> Any:
        return body(PyTorch(self.torch, self.weights, prefix), x)

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.functional.layer_norm(x, weight.shape, weight, bias)

    def rms_norm(self, x: Any, weight: Any) -> Any:
        return self.functional.rms_norm(x, weight.shape, weight, 1e-6)

    def attention(self, q: Any, k: Any, v: Any, causal: bool = False) -> Any:
        return self.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def conv2d(self, x: Any, weight: Any, bias: Any, stride: int, padding: int) -> Any:
        x = x.contiguous(memory_format=self.torch.channels_last)
        return self.functional.conv2d(x, weight, bias, stride, padding)
