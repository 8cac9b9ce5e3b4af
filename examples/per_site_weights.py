"""One compiled body that reads different weights at each of its call sites."""

from stagec import CPU, DType, Tensor, TensorType, compilation
from stagec import functional as F

ONE_FLOAT = TensorType(DType.float32, [1], CPU())


def scale(x: Tensor) -> Tensor:
    """Multiplies by a placeholder, whose full name each site completes with its prefix."""
    return x * F.constant_external("w", ONE_FLOAT, is_placeholder=True)


def two_layers(x: Tensor) -> Tensor:
    for index in range(2):
        x = compilation.as_subgraph(scale, prefix=f"layers.{index}.")(x)
    return x


if __name__ == "__main__":
    weights = {"layers.0.w": Tensor([2.0]), "layers.1.w": Tensor([10.0])}
    run = compilation.compile(two_layers, weights=weights)(ONE_FLOAT)
    print(run(Tensor.ones([1])).tolist())
