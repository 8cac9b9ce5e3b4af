"""Concrete tensors: what they copy, what they share, and how they compute."""

import copy
import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import stagec
from stagec import CPU, Accelerator, DType, StagecError, Tensor
from stagec import functional as F
from tests.frontend.helpers import assert_equal, floats


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, DType.float32),
        ([[1, 2.5]], DType.float32),
        (np.float64(1.5), DType.float64),
        ([1, 2], DType.int64),
        ([True], DType.bool),
        ([], DType.float32),
        (np.arange(3.0), DType.float64),
        ([np.arange(3.0)], DType.float64),
        (np.arange(3, dtype=">i2"), DType.int16),
        (np.ones(2, ml_dtypes.bfloat16), DType.bfloat16),
    ],
)
def test_dtype_follows_the_data(data, dtype):
    tensor = Tensor(data)
    assert (tensor.dtype, tensor.device) == (dtype, CPU())
    assert_equal(tensor, data)


def test_a_requested_dtype_loses_no_precision_on_the_way():
    assert Tensor(0.1, "float64").item() == 0.1
    assert Tensor([2**64 - 1, 1], np.uint64).tolist() == [2**64 - 1, 1]
    assert Tensor(floats(1.9, -1.9), DType.int8).tolist() == [1, -1]


@pytest.mark.parametrize(
    "arguments",
    [
        ("text",),
        (None,),
        ([1j],),
        ([[1], [1, 2]],),
        ([300], "int8"),
        ([2**70],),
        ([1], "complex64"),
        (np.array(["a"]),),
        (np.ma.array([1.0], mask=[True]),),
        ([1], None, "cpu"),
        ([1], None, Accelerator(0)),
    ],
)
def test_bad_data_is_refused(arguments):
    with pytest.raises(StagecError):
        Tensor(*arguments)


def test_no_copy_follows_a_later_write():
    array = floats(1, 2)
    tensor = Tensor(array)
    array[0] = 7
    tensor.to_numpy()[0] = 8
    np.asarray(tensor)[0] = 9
    copies = [
        tensor.to_numpy(),
        Tensor(tensor),
        tensor.to(CPU()),
        tensor.astype("float32"),
        tensor.reshape(2, copy=True),
        tensor.flatten(),
        tensor[[0, 1]],
        +tensor,
        copy.copy(tensor),
        pickle.loads(pickle.dumps(tensor)),
    ]
    tensor[0] = 5
    assert_equal(tensor, [5, 2])
    for earlier in copies:
        assert_equal(earlier, [1, 2])


def test_a_write_may_read_the_memory_that_it_changes():
    array = floats(1, 2, 3, 4)
    Tensor.from_dlpack(array[::-1])[...] = Tensor.from_dlpack(array)
    assert array.tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("dtype", DType)
def test_dlpack_shares_in_both_directions(dtype):
    class Foreign:
        def __dlpack__(self, **options):
            return original.__dlpack__(**options)

    array = np.zeros((2, 3), dtype.dtype)
    original = Tensor.from_dlpack(array.T)
    shared = Tensor.from_dlpack(Foreign())
    array[1, 2] = 1
    assert shared.dtype is dtype
    assert_equal(shared, array.T)


def test_bfloat16_crosses_to_and_from_jax():
    tensor = Tensor.from_dlpack(jnp.array([1.5, -2], jnp.bfloat16))
    assert (tensor.dtype, tensor.tolist()) == (DType.bfloat16, [1.5, -2])
    exported = jnp.from_dlpack(Tensor([0.25, 3], "bfloat16"))
    assert (exported.dtype, exported.tolist()) == (jnp.bfloat16, [0.25, 3])


def test_an_exported_tensor_sees_writes():
    tensor = Tensor([1.0, 2.0])
    np.from_dlpack(tensor)[0] = 5
    assert_equal(tensor, [5, 2])


def test_shared_read_only_memory_is_not_written():
    array = floats(1, 2)
    array.flags.writeable = False
    with pytest.raises(stagec.InvalidValueError, match="read-only"):
        Tensor.from_dlpack(array)[0] = 3


def test_python_conversions():
    assert (int(Tensor(2.5)), float(Tensor([2])), bool(Tensor(0))) == (2, 2.0, False)
    assert "abc"[Tensor(1)] == "b"
    assert len(Tensor([[1, 2, 3]])) == 1
    assert repr(Tensor([1, 2], "int8")) == "Tensor([1, 2], dtype=int8)"
    assert f"{Tensor(1.5):.2f}" == "1.50"
    assert Tensor(1) not in (None, "all")
    for conversion in (bool, Tensor.item):
        with pytest.raises(stagec.ShapeError, match="one element"):
            conversion(Tensor([1, 2]))
    with pytest.raises(stagec.InvalidTypeError):
        iter(Tensor(1))


def test_creation_defaults_to_float32():
    made = [Tensor.zeros([2]), Tensor.ones([2], device=CPU()), Tensor.full([2], 2.5)]
    made.append(Tensor.arange(0.0, 1.0, 0.5))
    assert [tensor.tolist() for tensor in made] == [[0, 0], [1, 1], [2.5, 2.5], [0, 0.5]]
    assert {tensor.dtype for tensor in made} == {DType.float32}


def test_every_operator_means_what_it_does_in_numpy():
    def apply(a, b):
        arithmetic = [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a @ b, -a, +a, abs(-a)]
        bits = [a & b, a | b, a ^ b, a << b, a >> b, ~a]
        reflected = [9 - a, 8 / b, 9 // a, 9 % a, 2**a, 1 << a, 64 >> a, np.int32([1, 2]) - a]
        return [*arithmetic, *bits, *reflected, a < b, a <= b, a > b, a >= b, a == b, a != b]

    a, b = np.int32([6, 4]), np.int32([2, 4])
    results = stagec.compilation.compile(apply)(a, b)(a, b)
    for result, expected in zip(results, apply(a, b), strict=True):
        assert_equal(result, expected)


def test_an_op_is_compiled_once_for_all_scalars(monkeypatch):
    x = Tensor([1.0, 2.0, 3.0])
    assert_equal(x * 2, [2, 4, 6])
    monkeypatch.delattr("stagec.compiler.driver.compile_module")
    assert_equal(x * 3, [3, 6, 9])


def test_an_eager_error_names_the_line_of_each_use():
    for index in (5, 6):
        with pytest.raises(IndexError, match=f"index {index}") as caught:
            F.take(Tensor([1.0]), Tensor([index]))
        assert caught.value.location.file == __file__
