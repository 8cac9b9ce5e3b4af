"""Each import in a function stands under `with importing:`, so that a fork waits for it."""

import ast

from tests.processes import ROOT


def unguarded(node, is_in_function=False):
    if isinstance(node, ast.With) and "importing" in "".join(map(ast.unparse, node.items)):
        return
    if is_in_function and isinstance(node, ast.Import | ast.ImportFrom):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from unguarded(child, is_in_function or isinstance(node, ast.FunctionDef))


def test_a_fork_knows_of_each_import_in_a_function():
    files = [file for file in (ROOT / "stagec").rglob("*.py") if file.parent.name != "cli"]
    found = [(file, line) for file in files for line in unguarded(ast.parse(file.read_bytes()))]
    assert found == []
