import numpy as np
from stagec import TensorType, compilation, functional as F


def standardize(x):
    return (x - F.mean(x, axis=0)) * x.shape[0] ** -0.5


run = compilation.compile(standardize)(TensorType("float16", ["rows", 2]))
result = run(np.float16([[0, 2], [2, 2], [4, 2], [6, 2]]))
assert result.dtype is F.float16
assert result[:, 0].tolist() == [-1.5, -0.5, 0.5, 1.5]

import numpy as np
from stagec import BufferType, TensorType, compilation


def append(cache, rows, pos):
    cache[pos : pos + rows.shape[0]] = rows
    return cache[pos - 1 : pos + 1]


specs = BufferType("int64", [4]), TensorType("int64", ["n"]), TensorType("int64", [])
run = compilation.compile(append)(*specs)
cache = np.array([1, 0, 0, 0])
assert run(cache, np.array([2, 3]), np.array(1)).tolist() == [1, 2]
assert cache.tolist() == [1, 2, 3, 0]
