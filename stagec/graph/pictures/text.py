"""Users' names as text that can be shown and measured."""

from __future__ import annotations

import unicodedata


def printable(text: str) -> str:
    """`text`, with Python's escape for each character that has no glyph, or no UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, limit: int = 56) -> str:
    """Printable text of at most `limit` characters. Names differ at their ends, so those stay."""
    text = printable(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"


def width_of(text: str, size: float) -> float:
    """An upper estimate of the width of `text` in a monospaced font."""
    wide = 0 if text.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return 0.61 * size * (len(text) + wide)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
