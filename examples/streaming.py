"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Iterable, Iterator


def stream_text(tokens: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """Pieces of text that add up to `decode` of all the tokens.

    Tokens are not decoded apart: one may end in the middle of a character, which is held back until
    the rest has come, and many tokenizers drop the space at the start of a text.
    """
    seen: list[int] = []
    text, shown = "", 0
    for token in tokens:
        seen.append(token)
        text = decode(seen)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    if shown < len(text):
        yield text[shown:]
