"""The quick way through nested arguments gives what the walk gives, or leaves them to it."""

from typing import NamedTuple

import pytest

from stagec.runtime.calling.trees import flatten
from stagec.runtime.calling.unpacking import Unpacker, suitable


class Pair(NamedTuple):
    first: object
    second: object


def tree_of(value):
    return flatten(value, lambda entry: isinstance(entry, str))[0]


ARGUMENTS = ([Pair("a", None), (["b", []], 1), "c"], "d", Pair(("e",), "f"))
UNPACK = Unpacker(tree_of(ARGUMENTS).children)


def test_leaves_of_every_depth_come_in_their_order():
    assert UNPACK(ARGUMENTS) == tuple("abcdef")


@pytest.mark.parametrize(
    "first",
    [
        (Pair("a", None), (["b", []], 1), "c"),
        [("a", None), (["b", []], 1), "c"],
        [Pair("a", 0), (["b", []], 1), "c"],
        [Pair("a", None), (["b", []], True), "c"],
        [Pair("a", None), (["b", ["x"]], 1), "c"],
        [Pair("a", None), (["b", []], 1)],
        "a",
    ],
)
def test_another_class_length_or_static_value_is_left_to_the_walk(first):
    assert UNPACK((first, *ARGUMENTS[1:])) is None


def test_so_is_another_count_of_arguments():
    assert UNPACK(ARGUMENTS[:2]) is UNPACK((*ARGUMENTS, "g")) is None


def test_dicts_and_objects_that_can_change_are_not_suitable():
    assert suitable(tree_of(ARGUMENTS))
    assert not suitable(tree_of([{"key": "a"}]))
    assert not suitable(tree_of(["a", bytearray()]))
