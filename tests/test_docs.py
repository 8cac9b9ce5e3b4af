"""Runs the Python code blocks of each page, top to bottom, as one script."""

import re
import runpy
import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.gpu.harness import simulated_gpus
from tools import write_pipeline_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Its blocks are edits to files of stagec, not a script. test_adding_an_op.py applies and runs them.
PAGES.remove(ROOT / "docs/adding-an-op.md")
BLOCK = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The code of a page, on the lines that it has there, so that a failure names the right one."""
    lines = []
    for block in BLOCK.finditer(page):
        lines += [""] * (page.count("\n", 0, block.start(2)) - len(lines))
        lines += textwrap.dedent(block[2]).splitlines()
    return "\n".join(lines)


def test_only_python_blocks_are_taken():
    page = "Text\n```python\na = 1\n```\n```sh\nmake\n```\n- Item\n  ```python\n  b = a\n  ```\n"
    assert script_of(page).splitlines() == ["", "", "a = 1", *[""] * 6, "b = a"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with simulated_gpus() if page.name.startswith("gpu") else nullcontext():
        runpy.run_path(str(script), run_name="__main__")


def test_the_listings_of_the_pipeline_are_the_real_ones():
    """To renew them, run `python -m tools.write_pipeline_page`."""
    page = write_pipeline_page.PAGE.read_text(encoding="utf-8")
    assert write_pipeline_page.renewed(page) == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    """A path starts at the repository, or at any folder of the package."""
    text = re.sub(r"```(?s:.*?)```", "", page.read_text(encoding="utf-8"))
    paths = set(re.findall(r"`([a-z_][\w./-]*(?:\.py|\.pipeline|/))`", text))
    assert {path for path in paths if not _exists(path)} == set()


def _exists(path):
    folders = ("stagec", "tests", "benchmarks")
    return (ROOT / path).exists() or any(any((ROOT / each).rglob(path)) for each in folders)
