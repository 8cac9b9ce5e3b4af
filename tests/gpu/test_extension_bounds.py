"""The checks of an extension op's indices, on a GPU."""

import pytest

from tests.extension.test_bounds import CASES, check_case
from tests.gpu.harness import GPU


@pytest.mark.parametrize(
    "case",
    [pytest.param(CASES[0], marks=pytest.mark.quick), *CASES[1:]],
    ids=[case[0] for case in CASES],
)
def test_an_index_out_of_range_is_refused(case):
    check_case(GPU, *case)
