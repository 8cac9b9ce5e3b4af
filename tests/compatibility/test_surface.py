"""A program that one release runs, every later one runs too."""

import importlib
import inspect
import re

import pytest

import stagec
from tests.compatibility.surface import MODULES, recorded, surface
from tests.processes import ROOT


def test_nothing_public_is_lost_or_changed():
    """If every old call still works, as with a new optional parameter, edit the line by hand."""
    assert sorted(set(recorded()) - set(surface())) == []


def test_nothing_becomes_public_by_accident():
    """To support these for good, run `python -m tests.compatibility.surface`."""
    assert sorted(set(surface()) - set(recorded())) == []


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
