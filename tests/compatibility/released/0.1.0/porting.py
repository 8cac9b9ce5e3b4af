import numpy as np

from stagec import BufferType, TensorType, compilation
from stagec import functional as F


def step(x, position, cache, source, mask):
    cache[:, :, position : position + 1] = x
    x = F.attention(x, cache, cache, kv_length=position + 1)
    return x + F.attention(x, source, source, mask[:, None, None, :] != 0)


run = compilation.compile(step)(
    TensorType("float32", ["batch", 1, 1, 2]),
    TensorType("int64", []),
    BufferType("float32", ["batch", 1, "capacity", 2]),
    TensorType("float32", ["batch", 1, "length", 2]),
    TensorType("int64", ["batch", "length"]),
)
x, cache = np.ones((1, 1, 1, 2), np.float32), np.zeros((1, 1, 64, 2), np.float32)
source = np.float32([[[[2, 2], [9, 9]]]])
assert run(x, 0, cache, source, np.array([[1, 0]])).tolist() == [[[[3, 3]]]]
