from dataclasses import dataclass

import numpy as np

from stagec import Tensor, TensorType, compilation, vmap
from stagec import functional as F
from stagec.extension import ExtensionOp, apply, apply_expanded, cached, check, require_equal


@dataclass(frozen=True)
class Quantile(ExtensionOp):
    level: float  # The fields are the payload.

    family_id = "guide.quantile.v1"
    input_count = output_count = 1

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[0][:-1])]

    def host_reference(self, x):
        return [np.quantile(x, self.level, axis=-1).astype(x.dtype)]


(median,) = apply(Quantile(0.5), [Tensor([[1.0, 9.0, 2.0]])])
assert median.tolist() == [2.0]

@dataclass(frozen=True)
class Dft(ExtensionOp):
    family_id = "guide.dft.v1"
    input_count = output_count = 2

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], require_equal(*shapes, "the parts differ"))] * 2

    def host_reference(self, real, imaginary):
        n = real.shape[-1]
        plan = cached(n, lambda: np.exp(-2j * np.pi * np.outer(range(n), range(n)) / n))
        spectrum = (real + 1j * imaginary) @ plan
        return [spectrum.real.astype(real.dtype), spectrum.imag.astype(real.dtype)]

    def batch(self, parts, mapped):
        return apply(self, F.broadcast_arrays(*parts))


def power(x):
    real, imaginary = apply(Dft(), [x, F.zeros_like(x)])
    return real * real + imaginary * imaginary


run = compilation.compile(power)(TensorType("float32", ["n"]))
for size in (8, 8, 5):
    assert run(np.ones(size, np.float32))[0].item() == size**2
stats = run.extension_cache.stats()
assert (stats.entries, stats.hits, stats.misses) == (2, 1, 2)

@dataclass(frozen=True)
class Snake(ExtensionOp):
    frequency: float

    family_id = "guide.snake.v1"
    input_count = output_count = 1

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[0])]

    def elemental(self, b, x):
        wave = b.sin(x * self.frequency)
        return [b.fma(wave * wave, 1 / self.frequency, x)]

    def expand(self, x):
        return [x + F.sin(x * self.frequency) ** 2 / self.frequency]


matrix = TensorType("float32", [64, 64])
layer = compilation.compile(lambda x, w: apply(Snake(2.0), [x @ w]))(matrix, matrix)
assert layer.stats.kernels == 1

x = Tensor([0.0, 1.0])
(y,) = apply_expanded(Snake(2.0), [x])
(z,) = apply_expanded([x], [("float32", [2])], lambda x: [x + F.sin(2 * x) ** 2 / 2])  # No class.
assert y.tolist() == z.tolist()

@dataclass(frozen=True)
class Fir(ExtensionOp):
    family_id = "guide.fir.v1"
    input_count, output_count = 2, 1

    def infer_output_meta(self, dtypes, shapes):
        (rows, length), (count,) = shapes
        return [(dtypes[0], (rows, length - count + 1))]

    def cpu_kernel(self, k, x, taps, y):
        (rows, length), lanes = y.shape, k.lanes(y.dtype)
        (row,) = k.tasks(rows)
        with k.loop(0, length, lanes) as i:
            mask = k.arange(lanes) + i < k.index(length)

            def step(t, total):
                return [k.fma(x.load((row, i + t), lanes, mask), taps[t], total)]

            (total,) = k.fold(0, taps.shape[0], [k.constant(0, y.dtype).spread(lanes)], step)
            y.store((row, i), total, mask)

    def host_reference(self, x, taps):
        return [np.lib.stride_tricks.sliding_window_view(x, len(taps), 1) @ taps]

assert check(Snake(2.0), TensorType("float16", ["n"])) == ["expand", "elemental"]
assert check(Dft(), *[TensorType("float32", ["n"])] * 2) == ["host_reference", "batch"]
check(Fir(), TensorType("float32", ["rows", 100]), TensorType("float32", [7]))

assert vmap(power)(np.ones((3, 4), np.float32))[:, 0].tolist() == [16.0] * 3
