"""A mixture of experts, as in Mixtral: each token passes through the few that a router picks.

How many tokens an expert gets depends on the data. All the experts share one compiled body, and
one binary serves every batch and every routing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stagec import Tensor, TensorType, compilation, nn
from stagec import functional as F


@dataclass(frozen=True)
class Config:
    width: int = 256
    hidden: int = 512
    experts: int = 8
    experts_per_token: int = 2


class Routes(NamedTuple):
    """For each token, the experts that it has chosen, and how much each of them counts."""

    choices: Tensor
    shares: Tensor


class Expert(nn.Module):
    """A gated feed-forward layer, which computes only the tokens that have chosen it."""

    def __init__(self, config: Config) -> None:
        self.gate = nn.Linear(config.width, config.hidden, bias=False)
        self.up = nn.Linear(config.width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, number: Tensor, x: Tensor, routes: Routes, total: Tensor) -> None:
        """Adds its part to `total`. As a tensor, `number` lets all the experts share a body."""
        tokens, ranks = F.nonzero(routes.choices == number)
        own = x[tokens]
        outputs = self.down(F.silu(self.gate(own)) * self.up(own))
        total[tokens] += outputs * routes.shares[tokens, ranks, None]


class MixtureOfExperts(nn.Module):
    def __init__(self, config: Config) -> None:
        self.experts_per_token = config.experts_per_token
        self.router = nn.Linear(config.width, config.experts, bias=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(config.experts))

    def forward(self, x: Tensor) -> Tensor:
        scores, choices = F.top_k(self.router(x), self.experts_per_token)
        routes, total = Routes(choices, F.softmax(scores, axis=-1)), F.zeros_like(x)
        for number, expert in enumerate(self.experts):
            expert(F.asarray(number), x, routes, total)
        return total


def stage(config: Config) -> compilation.StagedGraph:
    """The layer for any number of tokens."""
    spec = TensorType("float32", ["tokens", config.width])
    return compilation.stage(MixtureOfExperts(config))(spec)


def random_weights(staged: compilation.StagedGraph) -> dict[str, np.ndarray]:
    """Weights that keep the scale of their inputs."""
    random, weights = np.random.default_rng(0), {}
    for name, type in staged.weights.items():
        rows, columns = map(int, type.shape)
        weights[name] = random.standard_normal((rows, columns), np.float32) * columns**-0.5
    return weights


def main() -> None:
    config = Config()
    staged = stage(config)
    run = staged.compile(random_weights(staged))
    print(f"Compiled {config.experts} experts into {run.stats.kernels} kernels")
    for count in (1, 100):
        x = np.random.default_rng(count).standard_normal((count, config.width), np.float32)
        print(f"{count} tokens give {run(x).type}")


if __name__ == "__main__":
    main()
