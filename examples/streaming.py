"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Iterable, Iterator


def stream_text(tokens: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Pieces of text that add up to `decode` of all the tokens of a byte-level tokenizer.

    A token may end in the middle of a character. It is held back until the rest has come.
    """
    held: list[int] = []
    for token in tokens:
        held.append(token)
        text = decode(held)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            held = []
            yield text
    if held:
        yield decode(held)
