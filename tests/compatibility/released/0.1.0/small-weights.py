import numpy as np

from stagec import Quantization, compilation, nn

rng = np.random.default_rng(0)
weights = {"weight": rng.standard_normal((256, 512), np.float32), "bias": np.zeros(256, np.float32)}
x = rng.standard_normal((1, 512), np.float32)
staged = compilation.stage(nn.Linear(512, 256))(x)

exact = staged.compile(weights)(x).to_numpy()
for quantize, allowed in [("int8", 0.01), (Quantization("int4", group_size=64), 0.1)]:
    close = staged.compile(weights, quantize=quantize)(x).to_numpy()
    assert np.linalg.norm(close - exact) < allowed * np.linalg.norm(exact)
