"""Fills the listings of docs/pipeline.md with what the compiler makes of that page's program.

A comment before each listing has a step and a regular expression. The listing is the first match in
that step's output, or the match's groups if it has any. Run `python -m tools.write_pipeline_page`
after a change to the generated code.
"""

from __future__ import annotations

import re
import textwrap
from pathlib import Path
from typing import Any

from stagec.compiler.driver import lower_to
from stagec.runtime.target import named_target

PAGE = Path(__file__).parents[1] / "docs" / "pipeline.md"
_LISTING = re.compile(r"(<!-- (?P<step>[\w-]+): (?P<lines>.*) -->\n```\w+\n)(?s:.*?)```")


def renewed(page: str) -> str:
    """The text of the page, with every listing made afresh."""
    program: dict[str, Any] = {}
    exec(page.split("```python\n")[1].split("```")[0], program)
    aliases = re.findall(r"^(!\w+) = (.*)", page, re.MULTILINE)

    def listing(match: re.Match[str]) -> str:
        text = lower_to(program["staged"]._program, match["step"], named_target("x86-64-v3"))
        text = re.sub(r" loc\(\S*?\)", "", text)
        for alias, type in aliases:
            text = text.replace(type, alias)
        found = re.search(match["lines"], text, re.MULTILINE)
        assert found, f"the step {match['step']} has no lines like {match['lines']}"
        lines = "\n".join(found.groups()) or found[0]
        return f"{match[1]}{textwrap.dedent(lines.expandtabs())}\n```"

    return _LISTING.sub(listing, page)


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
