import numpy as np

import stagec
from stagec import TensorType, compilation, nn

weights = {"weight": np.ones((8, 4), np.float32), "bias": np.zeros(8, np.float32)}
run = compilation.compile(nn.Linear(4, 8), weights)(TensorType("float32", ["batch", 4]))
run.export("linear.stagec")

loaded = stagec.load("linear.stagec")
x = np.ones((2, 4), np.float32)
assert loaded(x).tolist() == [[4.0] * 8] * 2

run.export("arm.stagec", target="aarch64")
run.export("anywhere.stagec", target="x86-64", weights=False)

import pickle

buffers = []
data = pickle.dumps(run, protocol=5, buffer_callback=buffers.append)
assert pickle.loads(data, buffers=buffers)(x).tolist() == run(x).tolist()

import json
import struct
from pathlib import Path

file = Path("linear.stagec").read_bytes()
version, length = struct.unpack_from("<QQ", file, 8)
header = json.loads(file[64 : 64 + length])
assert (version, header["program"]["dims"]) == (2, ["batch"])
