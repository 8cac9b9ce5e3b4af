"""A mixture of experts with random weights, whose tokens are routed by `nonzero`."""

from __future__ import annotations

import numpy as np

from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Suite, Turn
from benchmarks.timing import repeated
from examples import experts
from stagec import Tensor

_FEW_WIDE = experts.Config(width=1024, hidden=2048, experts=8, experts_per_token=2)
_MANY_NARROW = experts.Config(width=1024, hidden=256, experts=64, experts_per_token=8)
#: The layer, and the number of tokens.
_WORK = {
    f"{config.experts_per_token} of {config.experts} experts, {count}x{config.width}": (
        config,
        count,
    )
    for config in (_FEW_WIDE, _MANY_NARROW)
    for count in (1, 32, 512)
}


def _tokens(case: str) -> np.ndarray:
    config, count = _WORK[case]
    return np.random.default_rng(1).standard_normal((count, config.width), np.float32)


def on_stagec(case: str) -> Turn:
    staged, x = experts.stage(_WORK[case][0]), Tensor(_tokens(case))
    run = staged.compile(experts.random_weights(staged))
    return repeated(lambda: run(x))


def on_pytorch(case: str) -> Turn:
    """As `transformers` does it, the loop passes over the experts that no token has chosen."""
    torch, (config, _) = runtimes.pytorch(), _WORK[case]
    arrays = experts.random_weights(experts.stage(config))
    weights, x = {name: torch.tensor(w) for name, w in arrays.items()}, torch.tensor(_tokens(case))

    def linear(x: object, name: str) -> object:
        return torch.nn.functional.linear(x, weights[f"{name}.weight"])

    def forward() -> object:
        scores, choices = torch.topk(linear(x, "router"), config.experts_per_token)
        shares, total = torch.softmax(scores, -1), torch.zeros_like(x)
        for number in choices.unique().tolist():
            tokens, ranks = torch.nonzero(choices == number, as_tuple=True)
            own, name = x[tokens], f"experts.{number}"
            hidden = torch.nn.functional.silu(linear(own, f"{name}.gate")) * linear(
                own, f"{name}.up"
            )
            total.index_add_(
                0, tokens, linear(hidden, f"{name}.down") * shares[tokens, ranks, None]
            )
        return total

    return repeated(forward)


SUITE = Suite(
    "Mixture of experts",
    [Case(case, 1) for case in _WORK],
    {STAGEC: on_stagec},
    {"PyTorch eager": on_pytorch},
    rounds=5,
)
