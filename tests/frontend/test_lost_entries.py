"""A tensor that is only stored into a function's copy of a container is refused."""

import numpy as np
import pytest

from stagec import CaptureError, compilation, vmap
from stagec import functional as F

X = np.ones(2, np.float32)


def remember(state):
    state["last"] = state["x"] + 1
    return state["x"]


def append(cache):
    cache.append(cache[0] * 2)
    return cache[0]


def normalize(batch):
    batch["x"] = batch["x"] * 2
    return batch["x"] + 1


def in_a_branch(fn):
    return lambda given: compilation.compile(lambda y: F.cond(F.asarray(True), fn, fn, y))(given)(
        given
    )


WAYS = [lambda fn: lambda given: compilation.compile(fn)(given)(given), vmap, in_a_branch]


@pytest.mark.parametrize("way", WAYS)
def test_an_entry_that_only_the_caller_could_use_raises(way):
    for fn, given in [(remember, {"x": X}), (append, [X])]:
        with pytest.raises(CaptureError, match="return the tensor") as raised:
            way(fn)(given)
        assert raised.value.location.line == fn.__code__.co_firstlineno + 1


@pytest.mark.parametrize("way", WAYS)
def test_an_entry_that_the_function_goes_on_with_is_its_own(way):
    assert way(normalize)({"x": X}).tolist() == [3, 3]
