"""Totals of narrow floats, and ids of embeddings, on a GPU."""

import numpy as np
import pytest

from stagec import CPU, OutOfRangeError, Tensor, TensorType, compilation, nn
from stagec import functional as F
from stagec.ir.dtypes import as_dtype
from tests.functional.test_accumulation import totals_of
from tests.gpu.harness import GPU, run_on


@pytest.mark.parametrize(("dtype", "total"), [("float16", 5000), ("bfloat16", 4992)])
def test_a_total_is_rounded_once(dtype, total):
    results = run_on(GPU, totals_of, np.ones(5000, as_dtype(dtype).dtype))
    assert {float(result) for result in results} == {total}


def test_a_negative_id_is_out_of_range():
    weights = {"weight": np.ones((300, 1), np.float32)}
    run = compilation.compile(nn.Embedding(300, 1), weights)(TensorType("int64", [2], GPU))
    for ids in (np.array([5, -100]), Tensor([5, -100], device=GPU)):
        with pytest.raises(OutOfRangeError, match="index -100 is out of range"):
            run(ids)


def test_the_namespace_lists_the_gpu():
    assert F.__array_namespace_info__().devices()[:2] == [CPU(), GPU]


def test_a_few_places_of_a_large_tensor_are_totalled_apart():
    def add(x, ids):
        return [F.scatter(x, ids, 1.0, reduce="add")]

    (totals,) = run_on(GPU, add, np.full(2000, 2048, np.float16), np.array([7, -1, 7, 1999, 7, 7]))
    assert (totals[7], totals[-1], (totals == 2048).sum()) == (2052, 2050, 1998)
