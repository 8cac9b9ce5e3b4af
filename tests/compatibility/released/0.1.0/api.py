import numpy as np

import stagec
from stagec import CPU, Accelerator, BufferType, DeviceRef, Dim, DType, Tensor, TensorType
from stagec import compilation, functional as F

image = TensorType("float32", ["batch", 3, 32, 32])
assert image.dtype is DType.float32 and image.dtype == np.float32
assert DeviceRef.CPU() == CPU() == image.device and DeviceRef.GPU(1) == Accelerator(1)

n = Dim("n", min=1, max=8)
assert (2 * n + 2) // 2 - n == 1 and n > 0


def pooled(x):
    rows = x.shape[0]
    return F.where(rows == 1, 0.0, x.sum(0) / rows)


run = compilation.compile(pooled)(TensorType("float32", [n]))
assert run(np.float32([5])).item() == 0 and run(np.float32([1, 2])).item() == 1.5

source = np.float32([[1, 2], [3, 4]])
copied, shared = Tensor(source), Tensor.from_dlpack(source)
doubled = shared * 2
source[0, 0] = 9
assert [t[0, 0].item() for t in (copied, shared, doubled)] == [1, 9, 2]

from pathlib import Path


def project(inputs, *, gain):
    weight = F.constant_external("w", TensorType("float32", [2]))
    return {"y": inputs["x"] @ weight * gain}


staged = compilation.stage(project)({"x": TensorType("float32", ["n", 2])}, gain=10)
assert staged.weights == {"w": TensorType("float32", [2])}
staged.save("project.mlir")
run = compilation.parse(Path("project.mlir")).compile({"w": np.float32([1, 1])})
assert run({"x": source}, gain=10)["y"].tolist() == [110, 70]

negated = run.bind({"w": np.float32([-1, -1]), "unused": np.zeros(3)})
assert negated({"x": source}, gain=10)["y"].tolist() == [-110, -70]

def record(log, position, value):
    log[position] = value


specs = BufferType("float32", [3]), TensorType("int32", []), TensorType("float32", [])
write, log = compilation.compile(record)(*specs), np.zeros(3, np.float32)
write(log, 1, 0.5)
assert log.tolist() == [0, 0.5, 0]

run = compilation.compile(lambda x: F.softmax(x @ x))(np.eye(64))
profile = run.profile(np.eye(64))
print(profile)  # A table of kernel, body, calls, ms, %, GFLOP/s, GB/s and source line.
assert [kernel.calls for kernel in profile.kernels] == [1, 1]
assert len(profile.chrome_trace()["traceEvents"]) == 2

stagec.set_num_threads(1)
assert stagec.get_num_threads() == 1
stagec.set_num_threads(None)

try:
    write(log, 3, 1.0)
except stagec.OutOfRangeError as error:
    assert error.location.line == record.__code__.co_firstlineno + 1
else:
    raise AssertionError("position 3 is out of range")
