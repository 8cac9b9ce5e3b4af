import numpy as np

import stagec
from stagec import BufferType, TensorType, compilation
from stagec import functional as F


def score(x, weight):
    return F.sum(F.relu(x @ weight))


scores = stagec.vmap(score, in_axes=(0, None))
weight = np.eye(3, dtype=np.float32)
assert scores(np.ones((2, 3), np.float32), weight).tolist() == [3, 3]

run = compilation.compile(scores)(TensorType("float32", ["batch", 3]), weight)
assert run(np.ones((100, 3), np.float32), weight).shape == (100,)

def distance(a, b):
    return {"squared": F.sum((a - b) ** 2), "dims": a.shape[0]}


to_each = stagec.vmap(distance, (None, 1), {"squared": 0, "dims": None})
pairwise = stagec.vmap(to_each, (0, None), {"squared": 0, "dims": None})
points = np.array([[0, 0], [3, 4]], np.float32)
result = pairwise(points, points.T)
assert (result["squared"].tolist(), result["dims"]) == ([[0, 25], [25, 0]], 2)

fast = stagec.jit(scores, dims={"x": {0: "batch"}})
assert fast(np.ones((5, 3), np.float32), weight).shape == (5,)

def digits(n):
    return F.while_loop(lambda s: s[0] > 0, lambda s: (s[0] // 10, s[1] + 1), (n, 0))[1]


def lookup(table, i):
    return F.cond(i < table.shape[0], lambda: table[i], lambda: -1)


assert stagec.vmap(digits)(np.array([7, 0, 12345])).tolist() == [1, 0, 5]
assert stagec.vmap(lookup, (None, 0))(np.array([5, 6]), np.array([1, 99])).tolist() == [6, -1]

def append(cache, length, token):
    cache[length] = token


cache = np.zeros((2, 3), np.int64)
vector = TensorType("int64", ["batch"])
run = compilation.compile(stagec.vmap(append))(BufferType("int64", ["batch", 3]), vector, vector)
run(cache, np.array([0, 2]), np.array([7, 8]))
assert cache.tolist() == [[7, 0, 0], [0, 0, 8]]
