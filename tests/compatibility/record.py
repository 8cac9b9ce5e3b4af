"""Stores the programs in the README and the docs, so that every later release must run them.

Run `python -m tests.compatibility.record VERSION` when that version is released.
"""

import re
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).with_name("released")


def blocks(page, languages):
    """The fenced blocks of a Markdown page that are in one of these languages."""
    fenced = re.compile(rf"^( *)```(?:{languages})\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block[2]) for block in fenced.finditer(page)]


def record(version, root=ROOT):
    """Writes each page's Python as one script, and its uses of the `stagec` command as another."""
    folder = RELEASED / version
    folder.mkdir()  # A release that is stored is never rewritten.
    for page in [Path(root, "README.md"), *Path(root, "docs").rglob("*.md")]:
        text = page.read_text(encoding="utf-8")
        shell_lines = "".join(blocks(text, "sh")).splitlines(keepends=True)
        scripts = {
            ".py": "\n".join(blocks(text, "python|py")),
            ".sh": "".join(line for line in shell_lines if line.startswith("stagec ")),
        }
        for suffix, script in scripts.items():
            if script:
                (folder / page.name).with_suffix(suffix).write_text(script, encoding="utf-8")


if __name__ == "__main__":
    record(*sys.argv[1:])
