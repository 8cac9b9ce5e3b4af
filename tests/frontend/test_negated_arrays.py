"""PyTorch may keep a tensor's sign apart from its memory, which DLPack then does not carry."""

import numpy as np
import pytest

from stagec import (
    BufferType,
    InvalidValueError,
    StagecError,
    Tensor,
    TensorType,
    compilation,
    jit,
    vmap,
)
from stagec import functional as F

SPEC = TensorType("float32", [2])


class Negated:
    """It holds -2 and -4, over memory that has 2 and 4."""

    def __init__(self):
        self.memory = np.float32([2, 4])

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def is_neg(self):
        return True

    def resolve_neg(self):
        return -self.memory


@pytest.fixture(params=["stand-in", pytest.param("torch", marks=pytest.mark.download)])
def negated(request):
    if request.param == "stand-in":
        return Negated()
    return pytest.importorskip("torch").tensor([1 + 2j, 3 + 4j]).conj().imag


WAYS_IN = {
    "Tensor": Tensor,
    "from_dlpack": F.from_dlpack,
    "operand": lambda x: F.add(x, 0),
    "argument": lambda x: compilation.compile(F.positive)(SPEC)(x),
    "jit": lambda x: jit(F.positive)(x),
    "vmap": lambda x: vmap(F.positive)(x),
    "weight": lambda x: compilation.compile(lambda: F.constant_external("w", SPEC), {"w": x})()(),
    "snapshot": lambda x: compilation.compile(lambda: F.asarray(x))()(),
}


@pytest.mark.parametrize("read", WAYS_IN.values(), ids=WAYS_IN)
def test_the_sign_comes_along(read, negated):
    assert read(negated).tolist() == [-2, -4]


def test_its_memory_is_neither_shared_nor_written(negated):
    with pytest.raises(InvalidValueError, match="resolve_neg"):
        F.from_dlpack(negated, copy=False)
    with pytest.raises(InvalidValueError, match="read-only"):
        compilation.compile(lambda b: F.buffer_store(b, 1.0))(BufferType("float32", [2]))(negated)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("read", WAYS_IN.values(), ids=WAYS_IN)
def test_a_tensor_without_memory_is_refused(read):
    torch = pytest.importorskip("torch")
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    for tensor in (torch._efficientzerotensor(2), masked):
        with pytest.raises(StagecError, match="no memory of its own"):
            read(tensor)
    assert Tensor(torch.empty(0, 2)).shape == (0, 2)
