import numpy as np

import stagec
from stagec import CPU, Accelerator, BufferType, Tensor, TensorType, compilation
from stagec import functional as F

gpu = Accelerator(0)


def layer(x):
    return F.relu(x @ F.constant_external("w", TensorType("float32", [64, 32])))


weights = {"w": np.ones((64, 32), np.float32)}
run = compilation.compile(layer, weights)(TensorType("float32", [4, 64], gpu))
y = run(Tensor.ones([4, 64], device=gpu))
assert y.device == gpu and y.to_numpy()[0, 0] == 64

x = Tensor(np.arange(4, dtype=np.float32)).to(gpu)
x[0] = 10
assert (x * np.float32([1, 2, 3, 4])).to(CPU()).tolist() == [10, 2, 6, 12]

spec = BufferType("float32", ["n"], Accelerator(0, arch="sm_80"))
double = compilation.compile(lambda x: F.buffer_store(x, 2 * x))(spec)
assert ".target sm_80" in double.assembly()
double.export("double.stagec")

stagec.load("double.stagec")(x)  # This needs the GPU, and no MLIR.
assert x.tolist() == [20, 2, 4, 6]
