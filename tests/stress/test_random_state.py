from random import Random

from tests.random_programs.outside_state import check


def test_jitted_functions_follow_random_changes(share_of):
    for number in range(share_of(2000)):
        print("program", number)
        check(Random(f"stress {number}"))
