"""A few of the programs of `programs.py`. The stress tests run many more."""

import pytest

from tests.views.programs import WAYS, check


@pytest.mark.parametrize(("number", "way"), list(enumerate(WAYS)))
def test_writes_through_views_do_what_numpy_does(number, way):
    for seed in range(4 * number, 4 * number + 4):
        check(way, seed)
