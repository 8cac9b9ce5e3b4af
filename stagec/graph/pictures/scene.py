"""What a picture shows, whatever its format. All its text is printable, and none is escaped."""

from __future__ import annotations

import enum
from typing import NamedTuple

TIMES = "\N{MULTIPLICATION SIGN}"


class Style(enum.Enum):
    """A family of boxes, with the colors of their fill and outline."""

    Input = "#e3f6e8", "#3f9960"
    Output = "#ffeede", "#d07a2b"
    Body = "#ece6ff", "#6f4fd1"
    Contraction = "#dfecff", "#3b76cf"
    Reduction = "#dcf5f4", "#2b938f"
    State = "#ffe7ee", "#c9527a"
    Layout = "#f4f5f7", "#9aa3b0"
    Other = "#fff8dc", "#bd9a2a"

    def __init__(self, fill: str, outline: str) -> None:
        self.fill, self.outline = fill, outline


class Fact(NamedTuple):
    """A line of a node's details. `box` is the box on the same sheet that it speaks of."""

    topic: str
    text: str
    box: int | None = None


class Member(NamedTuple):
    """A node or an output that a box stands for."""

    name: str
    facts: list[Fact]


class Box(NamedTuple):
    style: Style
    title: str
    lines: list[str]
    members: list[Member]
    #: The sheets of the bodies that it runs.
    opens: tuple[int, ...] = ()


class Wire(NamedTuple):
    """An output of a box, with the boxes that read it."""

    source: int
    readers: list[int]
    #: The value's type. A wire without one only orders the accesses of a buffer.
    label: str


class Sheet(NamedTuple):
    """One graph. A picture is a list of sheets, in which callers come before their bodies."""

    title: str
    subtitle: str
    boxes: list[Box]
    wires: list[Wire]
