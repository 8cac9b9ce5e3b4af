"""Work on weights ahead of a loop moves into it, where a matmul can read the result packed."""

import numpy as np
import pytest

from stagec import TensorType, compilation
from stagec import functional as F
from stagec.compiler import driver
from tests.helpers import assert_close, sample


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.sweep), "float16"])
def test_a_matrix_that_is_sliced_ahead_of_a_loop_is_packed(dtype):
    x, matrices = sample(2, 4), sample(3, 4, 4, dtype=dtype)

    def power(x):
        matrix = F.constant_external("w", TensorType(dtype, [3, 4, 4]))[1].T.astype("float32")
        return F.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ matrix), (0, x))[1]

    staged = compilation.stage(power)(x)
    assert "stage.packed_matmul" in driver.lower_to(staged._program, "prepare")
    wanted = x @ np.linalg.matrix_power(matrices[1].T.astype(np.float64), 2)
    assert_close(staged.compile({"w": matrices})(x), wanted, "float32")
