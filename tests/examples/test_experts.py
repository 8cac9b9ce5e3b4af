import numpy as np
import pytest

from examples import experts
from tests.examples.scripts import run_example

CONFIG = experts.Config(width=16, hidden=24, experts=5, experts_per_token=2)


def dense(x, weights):
    """Every expert computes every token, and those that it was not chosen for count for nothing."""
    scores = x @ weights["router.weight"].T
    least = np.sort(scores)[:, -CONFIG.experts_per_token, None]
    powers, total = np.exp(scores) * (scores >= least), 0
    for number, shares in enumerate((powers / powers.sum(-1, keepdims=True)).T):
        gate, up, down = (weights[f"experts.{number}.{x}.weight"].T for x in ("gate", "up", "down"))
        gated = x @ gate
        total += (gated / (1 + np.exp(-gated)) * (x @ up)) @ down * shares[:, None]
    return total


def test_the_experts_share_one_body_and_match_the_dense_sum():
    staged = experts.stage(CONFIG)
    assert len(staged.graph.bodies()) == 1
    weights = experts.random_weights(staged)
    run = staged.compile(weights)
    for count in (0, 1, 37):
        x = np.random.default_rng(count).standard_normal((count, CONFIG.width), np.float32)
        np.testing.assert_allclose(run(x), dense(x, weights), atol=1e-5)


@pytest.mark.sweep
def test_the_script():
    assert "100 tokens give float32[100, 256]" in run_example("experts.py").stdout
