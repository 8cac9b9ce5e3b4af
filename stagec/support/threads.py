"""Shares out jobs that spend their time in native code, without the GIL."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_on_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`function` of each item, on this thread and up to `threads - 1` that end before it returns.

    Unlike an executor of `concurrent.futures`, it also works in an `atexit` handler.
    """
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = function(item)
            except BaseException as error:
                errors.append(error)

    helpers = []
    with suppress(RuntimeError):  # If the system refuses a thread, the others do its share.
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(target=work, name="stagec-helper")
            helper.start()
            helpers.append(helper)
    try:
        work()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(items))]
