from random import Random

import pytest

from tests.random_programs.outside_state import check


@pytest.mark.parametrize("number", range(20))
def test_a_jitted_function_follows_random_changes(number):
    check(Random(number))
