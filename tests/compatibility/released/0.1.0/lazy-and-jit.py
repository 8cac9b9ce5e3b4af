import numpy as np

import stagec
from stagec import Tensor, jit, nn
from stagec import functional as F

x = Tensor([1.0, -2.0, 3.0])
y = F.relu(x * 2 + 1)
total = y.sum()
assert y.is_pending and y.shape == (3,)

stagec.realize(y, total)
assert not y.is_pending and total.item() == 10

rows, state = Tensor(np.ones((8, 3), np.float32)), Tensor([0.0, 0.0, 0.0])
misses = stagec.cache.info().misses
for i in range(8):
    state = state * 0.5 + rows[i] * i
    state.max().item()
assert stagec.cache.info().misses - misses <= 1

before = x * 10
x[0] = 7
assert before.tolist() == [10, -20, 30]

@jit
def step(position, velocity, dt):
    return position + velocity * dt


ones = np.ones(4, np.float32)
for dt in (0.1, 0.2):
    step(ones, ones, dt)
assert step.why_recompiled() == "it is the first call"

step(ones, ones[:1], 0.1)
assert step.why_recompiled() == "velocity is float32[1], and was float32[4]"

weights = {"weight": np.eye(4, dtype=np.float32), "bias": ones}
layer = jit(nn.Linear(4, 4), weights=weights, dims={0: {0: "batch"}})
for batch in (1, 5):
    assert layer(np.zeros((batch, 4), np.float32)).shape == (batch, 4)
assert layer.why_recompiled() == "it is the first call"


@jit(buffers="cache")
def remember(cache, row, position):
    cache[position] = row


cache = Tensor.zeros((2, 4))
remember(cache, ones, 1)
assert cache.sum(1).tolist() == [0, 4]

@jit
def head(x, n, scale):
    return x[:n] * scale


head(ones, 2, 0.5), head(ones, 3, 4.0)
assert head.why_recompiled() == "n is 3, and was 2"
