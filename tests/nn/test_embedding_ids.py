"""An id of an embedding does not count from the end."""

import numpy as np
import pytest

from stagec import OutOfRangeError, TensorType, compilation, nn, vmap

WEIGHTS = {"weight": np.arange(300, dtype=np.float32)[:, None]}


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize("wrap", [lambda layer: layer, vmap], ids=["plain", "vmap"])
def test_a_negative_id_is_out_of_range(dtype, wrap):
    run = compilation.compile(wrap(nn.Embedding(300, 1)), weights=WEIGHTS)(TensorType(dtype, ["n"]))
    assert run(np.array([0, 100], dtype)).tolist() == [[0], [100]]
    assert run.stats.kernels == 1
    with pytest.raises(OutOfRangeError, match="index -100 is out of range for an axis of size 300"):
        run(np.array([5, -100], dtype))
