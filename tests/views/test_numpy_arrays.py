"""NumPy's operators and ufuncs on tensors."""

import operator

import numpy as np
import pytest

from stagec import CaptureError, Tensor, compilation, jit

X = np.float32([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
)
def test_an_array_is_updated_in_place_and_otherwise_gives_a_tensor(name):
    plain, update = getattr(operator, name), getattr(operator, f"i{name}")
    array, result = X.copy(), plain(X, Tensor(X))
    assert update(array, Tensor(X)) is array
    assert type(result) is Tensor and array.tolist() == result.tolist() == plain(X, X).tolist()


def test_ufuncs_give_arrays_and_write_no_tensor():
    x = Tensor(X)
    for result in (np.exp(x), np.add(x, x), np.maximum(X, x), np.add.reduce(x), np.add(x, 1)):
        assert type(result) is np.ndarray
    assert (np.float64(2) * x).dtype == "float32" and type(np.float64(2) < x) is Tensor
    for write in (lambda: np.add(X, X, out=x), lambda: np.add.at(x, 0, 1)):
        with pytest.raises(TypeError, match="cannot write a tensor"):
            write()


@pytest.mark.parametrize("wrap", [jit, lambda fn: compilation.compile(fn)(X)])
def test_a_traced_update_of_an_array(wrap):
    parameters = [X.copy()]

    def accumulate(x):
        total = np.ones((2, 2), np.float32)
        total += x
        return total

    def step(x):
        for parameter in parameters:
            parameter -= x

    assert wrap(accumulate)(X).tolist() == (X + 1).tolist()
    with pytest.raises(CaptureError, match=r"parameters\[0\] is a NumPy array from outside"):
        wrap(step)(X)
