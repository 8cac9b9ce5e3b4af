"""The messages that docs/errors.md quotes are those that its mistakes really give."""

import math
import re
import time

import numpy as np
import pytest

from stagec import StagecError, Tensor, TensorType, jit, nn
from stagec import functional as F
from stagec.compilation import compile
from tests.processes import ROOT

FOUR, N, M = (TensorType("float32", [size]) for size in (4, "n", "m"))
X, MATRIX = np.ones(4, np.float32), np.ones((4, 4), np.float32)


def writing(x):
    x[0] = 1
    return x


#: In the order of the page.
MISTAKES = [
    lambda: compile(lambda x: x if x.sum() > 0 else -x)(FOUR),
    lambda: compile(lambda x: np.tanh(x))(FOUR),
    lambda: compile(lambda x: x / math.sqrt(x.shape[0]))(N),
    lambda: compile(lambda x: x if x.shape[0] == 4 else -x)(N),
    lambda: compile(lambda x: len(x[x > 0]))(FOUR),
    lambda: compile(writing)(FOUR),
    lambda: compile(F.relu, FOUR),
    lambda: F.softmax(Tensor(X), dim=0),
    lambda: jit(lambda x: x * time.time())(X),
    lambda: nn.Linear(4, 4)(Tensor(X)),
    lambda: compile(nn.Linear(4, 4))(FOUR)(X),
    lambda: compile(nn.Linear(4, 4), {"fc.weight": MATRIX, "bias": X})(FOUR),
    lambda: compile(nn.Linear(4, 4), {"weight": MATRIX.astype(np.float16), "bias": X})(FOUR),
    lambda: compile(F.relu)(FOUR)(np.ones(4)),
    lambda: compile(F.relu)(FOUR)(np.ones(5, np.float32)),
    lambda: compile(lambda x, g: x * g)(FOUR, 2.0)(X, 3.0),
    lambda: compile(F.add)(N, M)(X, X[:1]),
    lambda: compile(lambda x, i: x[i])(FOUR, TensorType("int64", []))(X, 4),
]
QUOTES = re.findall(r"^> (.*)", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize(("quote", "mistake"), list(zip(QUOTES, MISTAKES, strict=True)))
def test_a_mistake_gives_the_quoted_message(quote, mistake):
    with pytest.raises(StagecError, match=re.escape(quote)):
        mistake()
