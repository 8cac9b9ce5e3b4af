"""Dtypes, their promotion, and the types of tensors."""

import itertools
import pickle

import numpy as np
import pytest

from stagec.errors import InvalidTypeError, InvalidValueError, ShapeError
from stagec.ir.dims import Dim
from stagec.ir.dtypes import DType, as_dtype, promote
from stagec.ir.types import Accelerator, BufferType, TensorType


def test_promotion_is_numpys_except_that_a_float_absorbs_an_integer():
    for first, second in itertools.product(DType, repeat=2):
        if first.is_float != second.is_float:
            assert promote(first, second) is (first if first.is_float else second)
        elif {first, second} == {DType.float16, DType.bfloat16}:
            assert promote(first, second) is DType.float32
        elif DType.uint64 in (first, second) and (first.is_signed or second.is_signed):
            with pytest.raises(InvalidTypeError, match="uint64"):
                promote(first, second)
        else:
            assert promote(first, second).dtype == np.promote_types(first.dtype, second.dtype)


def test_dtypes_agree_with_numpy():
    for dtype in DType:
        assert as_dtype(dtype.to_numpy()) is as_dtype(dtype.name) is dtype
        assert dtype.itemsize == dtype.dtype.itemsize
        if dtype.is_integer:
            limits = np.iinfo(dtype.dtype)
            assert (dtype.lowest, dtype.highest) == (limits.min, limits.max)


def test_a_type_describes_its_tensor():
    batch = TensorType("float32", ["batch", np.int64(4), Dim("fixed", min=2, max=2)])
    assert str(batch) == "float32[batch, 4, 2]"
    assert (batch.rank, batch.nbytes, batch.is_static) == (3, Dim("batch") * 32, False)
    assert pickle.loads(pickle.dumps(batch)) == batch
    assert batch._key != BufferType(batch.dtype, batch.shape)._key


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (InvalidTypeError, lambda: TensorType("complex64", [])),
        (InvalidTypeError, lambda: TensorType("int8", "batch")),
        (InvalidTypeError, lambda: TensorType("int8", [2.0])),
        (InvalidTypeError, lambda: TensorType("int8", [True])),
        (InvalidTypeError, lambda: TensorType("int8", [], "cpu")),
        (ShapeError, lambda: TensorType("int8", [-1])),
        (ShapeError, lambda: TensorType("int8", [1] * 33)),
        (ShapeError, lambda: TensorType("int8", [2**40, 0, 2**40])),
        (InvalidValueError, lambda: Accelerator(arch="sm_70")),
    ],
)
def test_mistakes(error, mistake):
    with pytest.raises(error):
        mistake()
