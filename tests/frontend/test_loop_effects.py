"""The Python code of a traced loop runs once, so its turns may not differ by Python's state."""

import numpy as np
import pytest

from stagec import CaptureError, compilation
from stagec import functional as F

X = np.float32([1])


def looping(next_term):
    return compilation.compile(lambda x: F.while_loop(lambda x: x[0] < 5, next_term, x))(X)


def test_a_counter_that_the_loop_reads_is_refused():
    turn = 0

    def body(x):
        nonlocal turn
        turn += 1
        return x + turn

    with pytest.raises(CaptureError, match="changes turn, which it also reads"):
        looping(body)


def test_a_draw_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(CaptureError, match="draws from a generator"):
        looping(lambda x: x + rng.random())


def test_a_memo_and_a_log_are_no_change():
    memo, log = {}, []

    def body(x):
        log.append("traced")
        return x + memo.setdefault("term", 3)

    assert looping(body)(X).tolist() == [7]
