"""Programs with sizes that depend on data, scans, functional updates and random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu.case import Case, case
from benchmarks.gpu.kernel_cases import each, f32, of, weight
from stagec import Tensor, compilation, random
from stagec import functional as F

_EXPERTS, _WIDTH = 4, 64


def _selections(x: Tensor) -> list[Tensor]:
    written = x + 0
    written[x > 1] = -x[x > 1]
    return [*F.nonzero(x > 0), x[x > 0], written, F.sort(x[x > 2])]


def _counted(x: Tensor, n: Tensor) -> list[Tensor]:
    """A size that stays has its graph replayed, and one that returns has its grids updated."""
    ramp = F.arange(n)
    for _ in range(4):
        ramp = compilation.as_subgraph(lambda ramp: ramp * 3 + 1)(ramp)
    return [F.cumulative_sum(ramp), F.repeat(x, n % 3), x[:n] * 2, F.ones([n])[-1]]


def _grown(x: Tensor, limit: Tensor) -> Any:
    x = F.cond(limit > 100, lambda: x[x > 0], lambda: x[:3])
    return F.while_loop(lambda x: x.shape[0] < limit, lambda x: F.concat([x, x + 1]), x)


def _expert(rows: Tensor) -> Tensor:
    matrix = of(rows.dtype.name, _WIDTH, _WIDTH)
    return F.relu(rows @ F.constant_external("w", matrix, is_placeholder=True))


def _mixture(x: Tensor, routes: Tensor) -> Tensor:
    total = F.zeros_like(x)
    for number in range(_EXPERTS):
        (chosen,) = F.nonzero(routes % _EXPERTS == number)
        total[chosen] = compilation.as_subgraph(_expert, prefix=f"{number}.")(x[chosen])
    return total


def late_sizes() -> Iterator[Case]:
    lengths = each("n", 5000, 5000, 5000, 33, 1, 0)
    yield case("masks", _selections, f32(2, "n"), sizes=lengths)
    yield case("unique", lambda x: [*F.unique_all(x)], of("int32", "n"), sizes=lengths)
    counts = [300, 300, 300, 7000, 7000, 7000, 0, -1, 300]
    arguments = f32(500), of("int64")
    yield case("counted", _counted, *arguments, sizes=[{}] * len(counts), values={1: counts})
    yield case("loop-that-grows", _grown, *arguments, values={1: [5000, 50, 5000]})
    for dtype in ("float32", "bfloat16"):
        tokens = of(dtype, "n", _WIDTH), of("int32", "n")
        yield case(f"experts-{dtype}", _mixture, *tokens, sizes=each("n", 300, 300, 300, 9, 1))


def _recurrence(xs: Tensor) -> Any:
    def step(state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        state = F.tanh(state @ weight("w", "float32", _WIDTH, _WIDTH) + x)
        return state, state

    return F.scan(step, F.zeros([_WIDTH]), xs)


def _updates(x: Tensor, places: Tensor, rows: Tensor) -> list[Tensor]:
    at = x.at[places % 9]
    return [at.set(rows), at.add(rows), at.min(rows), at.max(rows), x.at[2:5].multiply(3)]


def _draws(seed: Tensor) -> list[Tensor]:
    first, second = random.split(random.key(seed))
    exact = random.bits(first, [1001]), random.bernoulli(second, 0.3, [1001])
    return [*exact, random.uniform(first, [33, 65]), random.normal(second, [33, 65])]


def data_dependent_cases() -> list[Case]:
    return [
        *late_sizes(),
        case("recurrence", _recurrence, f32("n", _WIDTH), sizes=each("n", 20, 20, 1, 0)),
        case("updates", _updates, f32(9, 24), of("int64", 40), f32(40, 24)),
        case("random", _draws, of("int64")),
    ]
