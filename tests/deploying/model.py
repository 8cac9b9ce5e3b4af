"""A small program with one of each thing that an artifact must hold."""

from typing import NamedTuple

import numpy as np

from stagec import Dim, TensorType, compilation
from stagec import functional as F

_random = np.random.default_rng(0)
TABLE = _random.normal(size=(20, 64)).astype(np.float32)
SHIFT = np.arange(70, dtype=np.float32)
WEIGHTS = {"w": _random.normal(size=(64, 70)).astype(np.float32)}
OTHER_WEIGHTS = {"w": -WEIGHTS["w"]}
TOKENS = np.arange(300) % 20


class Result(NamedTuple):
    y: object
    count: object


def model(batch, scale):
    x = F.take(F.asarray(TABLE), batch["tokens"], axis=0)
    y = x @ F.constant_external("w", TensorType("float32", [64, 70])) * scale + SHIFT
    return Result(y[::2], x.shape[0])


def stage():
    return compilation.stage(model)({"tokens": TensorType("int64", [Dim("n", min=1)])}, scale=0.5)


def call(run, tokens=TOKENS):
    return run({"tokens": tokens}, scale=0.5)


def check(result, weights=WEIGHTS):
    expected = (TABLE[TOKENS] @ weights["w"] * 0.5 + SHIFT)[::2]
    np.testing.assert_allclose(result.y, expected, rtol=1e-5, atol=1e-4)
    assert result.count == len(TOKENS)
