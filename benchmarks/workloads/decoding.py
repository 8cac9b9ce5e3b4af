"""Prefill and decode, for any language model that can be fed tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from benchmarks.suite import Contender, Turn
from benchmarks.timing import after, repeated
from examples.decoding import Session

PROMPT_LENGTH = 128
DECODE_STEPS = 32
TEXT_LENGTH = PROMPT_LENGTH + DECODE_STEPS
PREFILL, DECODE = f"prefill of {PROMPT_LENGTH} tokens", "decode"

#: `feed(tokens, start)` puts tokens into a text from `start` on, and gives the next logits.
#: `start` is either 0 or the length of the text so far.
Feed: TypeAlias = Callable[[Sequence[int], int], object]

_TEXT: list[int] = np.random.default_rng(0).integers(30_000, size=TEXT_LENGTH).tolist()


def contender(load: Callable[..., Feed], *arguments: object) -> Contender:
    """Runs the cases `PREFILL` and `DECODE` on the one model that `load(*arguments)` gives."""
    return partial(_set_up, partial(load, *arguments))


def feed_of(session: Session) -> Feed:
    def feed(tokens: Sequence[int], start: int) -> object:
        session.length = start
        return session.feed(tokens)

    return feed


@cache
def _loaded(load: Callable[[], Feed]) -> Feed:
    return load()


def _set_up(load: Callable[[], Feed], case: str) -> Turn:
    feed = _loaded(load)
    prefill = partial(feed, _TEXT[:PROMPT_LENGTH], 0)

    def decode() -> object:
        for position in range(PROMPT_LENGTH, TEXT_LENGTH):
            logits = feed([_TEXT[position]], position)
        return logits

    return repeated(prefill) if case == PREFILL else after(prefill, decode)
