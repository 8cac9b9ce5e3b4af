"""`jit` follows the settings that libraries keep to themselves."""

import decimal

import numpy as np
import pytest

import stagec
from stagec import UnsupportedError, jit

X = np.ones(1, np.float32)


def test_a_decimal_context():
    fn = jit(lambda x: x * float(decimal.Decimal(1) / 8))
    assert fn(X).item() == 0.125
    with decimal.localcontext(prec=1):
        assert fn(X).item() == np.float32(0.1)


def test_a_setting_that_the_function_asks_for():
    fn = jit(lambda x: x * np.get_printoptions()["precision"])
    for precision in (3, 5):
        with np.printoptions(precision=precision):
            assert fn(X).item() == precision


def test_opening_a_checkpoint_is_refused(tmp_path):
    np.savez(file := str(tmp_path / "w.npz"), w=X)
    with pytest.raises(UnsupportedError, match="load_weights"):
        jit(lambda x: x * stagec.load_weights(file)["w"])(X)


@pytest.mark.download
def test_the_default_dtype_and_the_generator_of_pytorch():
    torch = pytest.importorskip("torch")
    width = jit(lambda x: x * torch.ones(1).element_size())
    assert width(X).item() == 4
    torch.set_default_dtype(torch.float64)
    try:
        assert width(X).item() == 8
    finally:
        torch.set_default_dtype(torch.float32)

    def dropped(x):
        return x * torch.nn.functional.dropout(torch.ones(32)).numpy()

    results = []
    for fn in (dropped, jit(dropped)):
        torch.manual_seed(0)
        results.append([fn(X).tolist() for _ in range(3)])
    assert results[0] == results[1]
