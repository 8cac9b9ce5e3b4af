"""Small programs that between them have every kind of kernel, control flow and run-time errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.case import Case, case
from stagec import BufferType, Tensor, TensorType, compilation
from stagec import functional as F

_FLOATS = ("float32", "float16", "bfloat16")


def of(dtype: str, *shape: int | str) -> TensorType:
    return TensorType(dtype, shape)


def f32(*shape: int | str) -> TensorType:
    return of("float32", *shape)


def weight(name: str, dtype: str, *shape: int) -> Tensor:
    return F.constant_external(name, of(dtype, *shape))


def each(name: str, *values: int) -> list[dict[str, int]]:
    return [{name: value} for value in values]


def loops() -> Iterator[Case]:
    for dtype in (*_FLOATS, "float64"):
        x = of(dtype, "n", 130)
        yield case(
            f"elementwise-{dtype}",
            lambda x, y: F.tanh(x) * y + F.exp(-F.abs(y)),
            *(x, of(dtype, 130)),
            sizes=each("n", 64, 64, 64, 1, 0, 37),
        )
    yield case("math", lambda x: [F.sin(x), F.erf(x), F.log(x * x), F.gelu(x), x**3], f32(4099))
    ints = of("int32", 1001), of("int8", 1001)
    yield case("integers", lambda a, b: [a // (b - 50), a % (b - 50), a << 3, a > b], *ints)
    yield case("casts", lambda x: [F.astype(x * 200, d) for d in ("int8", "uint64")], f32(515))
    yield case("transpose", lambda x: x.T + 1, f32("n", 200), sizes=each("n", 128, 67))
    yield case("layouts", lambda x: F.pad(F.concat([x[::-2], x[1:]]), 2)[:, 1:], f32(33, 65))


def reductions() -> Iterator[Case]:
    for dtype in _FLOATS:
        yield case(f"softmax-{dtype}", F.softmax, of(dtype, 9, "n"), sizes=each("n", 1024, 7, 5001))
        yield case(f"layer-norm-{dtype}", F.layer_norm, of(dtype, 33, 768), *[of(dtype, 768)] * 2)
    yield case("rms-norm", F.rms_norm, f32(5, 4096), f32(4096))
    yield case("sum-of-all", lambda x: F.sum(x * x), f32("n"), sizes=each("n", 300_001, 3, 0))
    yield case("columns", lambda x: [F.mean(x, axis=0), F.argmax(x, axis=0)], f32(700, 70))
    yield case(
        "pooling", lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)], f32(2, 5, 17, 18)
    )


def _dense(x: Tensor) -> Tensor:
    dtype = x.dtype.name
    return F.gelu(x @ weight("w", dtype, 256, 200) + weight("bias", dtype, 200))


def _convolutions(x: Tensor) -> Tensor:
    x = F.relu(F.conv2d(x, weight("first", x.dtype.name, 32, 16, 3, 3), padding=1))
    return F.conv2d(x, weight("second", x.dtype.name, 8, 8, 3, 3), stride=2, groups=4)


def contractions() -> Iterator[Case]:
    rows = each("m", 1, 1, 1, 5, 130)
    for dtype in _FLOATS:
        yield case(f"matmul-{dtype}", F.matmul, of(dtype, 256, 320), of(dtype, 320, 256))
        yield case(f"matmul-odd-{dtype}", F.matmul, of(dtype, 3, 67, 45), of(dtype, 3, 45, 35))
        yield case(f"dense-{dtype}", _dense, of(dtype, "m", 256), sizes=rows)
        yield case(f"convolution-{dtype}", _convolutions, of(dtype, 2, 16, 13, 14))
    yield case("matmul-tf32", F.matmul, f32(130, 96), f32(96, 136), precision="tf32")
    yield case("matmul-transposed", lambda a, b: a.T @ b.T, f32(2000, 24), f32(40, 2000))
    yield case("matmul-int32", F.matmul, of("int32", 20, 33), of("int32", 33, 17))
    for format in ("bfloat16", "int8", "int4"):
        yield case(f"weights-{format}", _dense, f32("m", 256), sizes=rows, quantize=format)


def _cached_attention(q: Tensor, k: Tensor, v: Tensor, filled: Tensor) -> Tensor:
    return F.attention(q, k, v, causal=True, kv_length=filled)


def attention() -> Iterator[Case]:
    for dtype in _FLOATS:
        cache = of(dtype, 1, 2, 300, 64)
        yield case(
            f"attention-{dtype}",
            _cached_attention,
            *(of(dtype, 1, 4, "n", 64), cache, cache, of("int64")),
            sizes=each("n", 70, 1, 1, 1, 1),
            values={3: [70, 71, 300, 301, 5]},
        )
    heads = f32(2, 3, 37, 40)
    yield case("attention-masked", F.attention, heads, heads, heads, of("bool", 37, 37))


def sequences() -> Iterator[Case]:
    lengths = each("n", 5000, 33, 1)
    yield case("scan", lambda x: F.cumulative_sum(x, axis=1), f32(3, "n"), sizes=lengths)
    yield case("sort", lambda x: [F.sort(x), F.argsort(x)], f32(2, "n"), sizes=lengths)
    yield case("top-k", lambda x: F.top_k(x, 5), f32(3, 3000))
    places = [[3, -1, 0, 7], [1, 50, 2, 3], [2, 4, 6, 8]]
    arguments = f32(50, 24), of("int64", 4)
    yield case("gather", lambda x, i: x[i] * 2, *arguments, values={1: places})
    yield case("scatter", _written_at, BufferType("float32", [50, 24]), of("int64", 4), f32(4, 24),
               values={1: places})  # fmt: skip


def _written_at(buffer: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    buffer[places] = rows
    return F.sum(buffer, axis=1)


def _halved_until_small(x: Tensor) -> Any:
    return F.while_loop(lambda s: F.max(s[0]) > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))


def _block(x: Tensor) -> Tensor:
    return x + F.relu(x @ F.constant_external("w", f32(64, 64), is_placeholder=True))


def _shared_bodies(x: Tensor) -> Tensor:
    for layer in range(3):
        x = compilation.as_subgraph(_block, prefix=f"{layer}.")(x)
    return x


def control() -> Iterator[Case]:
    choices = {0: [True, False, True]}
    yield case("cond", lambda p, x: F.cond(p, F.exp, F.abs, x), of("bool"), f32(99), values=choices)
    yield case("while", _halved_until_small, f32(300))
    yield case("shared-bodies", _shared_bodies, f32(7, 64))


def kernel_cases() -> list[Case]:
    return [*loops(), *reductions(), *contractions(), *attention(), *sequences(), *control()]
