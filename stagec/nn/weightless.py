"""Activations and other layers without weights, with PyTorch's arguments."""

from __future__ import annotations

from numbers import Real
from typing import Literal

from stagec import functional as F
from stagec.errors import InvalidValueError
from stagec.frontend.functions.arguments import as_float
from stagec.frontend.functions.buffers import update
from stagec.frontend.tensor import Tensor
from stagec.nn.module import Module


class Weightless(Module):
    """A layer that is never a site of a shared body, so that it fuses with its neighbours."""


class Identity(Weightless):
    """Gives its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        return x


class Dropout(Identity):
    """Gives its input, as in inference. `p` and `inplace` matter only to training."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        if not isinstance(p, Real) or not 0 <= p <= 1:
            raise InvalidValueError(f"p must be a probability from 0 to 1, not {p!r}")
        self.p = p


class ReLU(Weightless):
    """`max(x, 0)`. With `inplace`, it is written into `x`, as by `+=`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return _written(x, F.relu(x)) if self.inplace else F.relu(x)


class LeakyReLU(Weightless):
    """`F.leaky_relu`. With `inplace`, it is written into `x`, as by `+=`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = as_float(negative_slope, "negative_slope"), inplace

    def forward(self, x: Tensor) -> Tensor:
        y = F.leaky_relu(x, self.negative_slope)
        return _written(x, y) if self.inplace else y


class SiLU(Weightless):
    """`x * sigmoid(x)`. With `inplace`, it is written into `x`, as by `+=`."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        return _written(x, F.silu(x)) if self.inplace else F.silu(x)


def _written(x: Tensor, result: Tensor) -> Tensor:
    """Writes `result` into `x`, unless that is a NumPy array, which F never writes."""
    return update(x, result) if isinstance(x, Tensor) else result


class GELU(Weightless):
    """`F.gelu`, exact or in its "tanh" form."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise InvalidValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x, self.approximate)


class Flatten(Weightless):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return F.flatten(x, self.start_dim, self.end_dim)
