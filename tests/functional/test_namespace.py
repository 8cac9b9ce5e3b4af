"""What `F` shows, and what it says about itself."""

import importlib
import inspect
import pickle
import pkgutil

import pytest

from stagec import CPU, Tensor
from stagec import functional as F
from stagec.frontend import functions


def test_the_inspection_functions_tell_the_truth():
    info = Tensor(0).__array_namespace__().__array_namespace_info__()
    assert info.default_device() == info.devices()[0] == Tensor(0).device == CPU()
    assert info.default_dtypes() == {
        "real floating": F.asarray(0.5).dtype,
        "integral": F.asarray(1).dtype,
        "indexing": F.argmax([1]).dtype,
    }
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert all(getattr(F, name) is dtype for name, dtype in info.dtypes(device=CPU()).items())
    most = info.capabilities()["max dimensions"]
    assert F.zeros([1] * most).ndim == most
    with pytest.raises(ValueError, match="axes"):
        F.zeros([1] * (most + 1))


def test_no_module_shows_as_an_attribute():
    names = [module.name for module in pkgutil.iter_modules(functions.__path__)]
    assert "linalg" in names  # It would pass for the standard's extension.
    assert [name for name in names if hasattr(F, name)] == []


def test_each_function_that_a_module_lists_is_in_f():
    for module in pkgutil.iter_modules(functions.__path__, f"{functions.__name__}."):
        listed = getattr(importlib.import_module(module.name), "__all__", [])
        assert set(listed) <= set(F.__all__), module.name


def test_each_function_has_its_name_and_a_docstring_and_can_be_pickled():
    found = {name: value for name, value in vars(F).items() if inspect.isfunction(value)}
    del found["__getattr__"]
    assert {"add", "cond", "empty", "relu"} <= found.keys() <= set(F.__all__)
    for name, function in found.items():
        assert (function.__module__, function.__name__) == ("stagec.functional", name)
        assert function.__doc__
        assert pickle.loads(pickle.dumps(function)) is function
