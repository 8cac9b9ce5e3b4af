"""Broadcasting of sizes that a model spells in several ways."""

from __future__ import annotations

from stagec.frontend.functions import views
from stagec.frontend.tensor import Tensor
from stagec.ir import dims
from stagec.ir.dims import Shape, Size


def _stretches(size: Size) -> bool:
    """A size such as that of `x[-1:]` is 1 unless it is 0."""
    return size == 1 or (not isinstance(size, int) and dims.bounds(size)[1] <= 1)


def common_shape(*shapes: Shape) -> Shape:
    """A size is a fixed one if any is, or else as the shape with the most long axes spells it."""
    rank = max(map(len, shapes))
    ranked = sorted(shapes, key=lambda shape: -sum(not _stretches(size) for size in shape))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in ranked], strict=True)
    return tuple(
        min(sizes, key=lambda n: (n == 1, _stretches(n), not isinstance(n, int)))
        for sizes in columns
    )


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """`x` with its dynamic sizes as `shape` spells them. A run checks that they are the same."""
    own = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    sizes = [n if isinstance(n, int) or n == m else 1 if _stretches(n) else m for n, m in own]
    return views.stretched(x, sizes)


def aligned(*tensors: Tensor) -> list[Tensor]:
    """The operands of an elementwise op."""
    shape = common_shape(*(x.shape for x in tensors))
    return [fitted(x, shape) for x in tensors]
