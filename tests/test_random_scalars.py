"""Random programs of scalars beside tensors, with fixed against symbolic sizes."""

from hypothesis import given
from hypothesis import strategies as st

from tests.random_programs.drawing import example_count
from tests.random_programs.scalars import PATHS, check, random_program

programs = st.randoms(use_true_random=False).map(random_program)


@example_count(150)
@given(programs)
def test_the_graph_rounds_only_results(drawn):
    check(*drawn, {"interpreted": PATHS["interpreted"]})


@example_count(4)
@given(programs)
def test_every_path_rounds_only_results(drawn):
    check(*drawn, PATHS)
