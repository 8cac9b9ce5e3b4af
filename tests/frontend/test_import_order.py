"""The modules of the front end import each other one way, but for `tensor.py`, which imports F."""

import ast
from graphlib import TopologicalSorter

from tests.processes import ROOT
from tests.test_lazy_imports import module_name, targets_of


def test_the_only_import_that_closes_a_circle_is_that_of_f_by_tensor():
    files = {module_name(file): file for file in (ROOT / "stagec" / "frontend").rglob("*.py")}
    imports = {}
    for name, file in files.items():
        targets = [
            each for node in ast.walk(ast.parse(file.read_bytes())) for each in targets_of(node)
        ]
        modules = {each if each in files else each.rpartition(".")[0] for each in targets}
        imports[name] = modules & files.keys()
    imports["stagec.frontend.tensor"].remove("stagec.frontend.functions")

    order = list(TopologicalSorter(imports).static_order())  # Raises for any other circle.
    assert order.index("stagec.frontend.tensor") < order.index("stagec.frontend.functions")
