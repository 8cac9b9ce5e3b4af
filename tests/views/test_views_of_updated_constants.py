"""A view of a concrete tensor is traced once a traced value is written to its base."""

import numpy as np
import pytest

from stagec import Tensor, compilation
from stagec import functional as F


def masked(x, one):
    mask = Tensor([False, False, False, False])
    view = mask[...]
    mask |= x > one
    result = x * 1
    result[view] = 0
    return result


USES = {
    "asarray": (lambda x, one: F.asarray([one, one]), [1, 1]),
    "Tensor": (lambda x, one: Tensor([one, 2]), [1, 2]),
    "index": (lambda x, one: x[one], 1),
    "slice": (lambda x, one: x[one : one + 2], [1, 2]),
    "arange": (lambda x, one: F.arange(one, one + 2), [1, 2]),
    "roll": (lambda x, one: F.roll(x, one, 0), [3, 0, 1, 2]),
    "mask": (masked, [0, 1, 0, 0]),
}


@pytest.mark.parametrize("name", USES)
def test_the_view_serves_wherever_a_traced_tensor_does(name):
    use, expected = USES[name]

    def program(x, amount):
        base = Tensor(0)
        view = base[...]
        base += amount
        return use(x, view)

    arguments = np.arange(4), np.array(1)
    assert compilation.compile(program)(*arguments)(*arguments).tolist() == expected
