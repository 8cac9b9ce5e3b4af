"""The public names are listed and documented, and they are enough for the examples."""

import importlib
import inspect
import re

import pytest

import stagec
from tests.processes import ROOT

MODULES = [
    "stagec",
    "stagec.cache",
    "stagec.compilation",
    "stagec.extension",
    "stagec.functional",
    "stagec.graph",
    "stagec.graph.transforms",
    "stagec.nn",
    "stagec.onnx",
    "stagec.random",
]


@pytest.mark.parametrize("name", MODULES)
def test_every_public_function_and_class_has_a_docstring(name):
    module = importlib.import_module(name)
    values = {each: getattr(module, each) for each in module.__all__}
    defined = {n: v for n, v in values.items() if inspect.isclass(v) or inspect.isfunction(v)}
    assert [each for each, value in defined.items() if not value.__doc__] == []


def test_the_package_lists_its_public_names_and_no_others():
    listed = {name for name in dir(stagec) if not name.startswith("__")}
    assert listed == {*stagec.__all__, "onnx"}
    assert re.fullmatch(r"\d+\.\d+\.\d+\S*", stagec.__version__)


def test_the_examples_import_only_public_modules():
    pattern = re.compile(r"^\s*(?:from|import) (stagec(?:\.\w+)*)\b", re.MULTILINE)
    sources = [path.read_text() for path in (ROOT / "examples").rglob("*.py")]
    assert {name for source in sources for name in pattern.findall(source)} <= set(MODULES)
