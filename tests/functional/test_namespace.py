"""What `F` shows, and what it says about itself."""

import importlib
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
    assert "linalg" in names
    for name in names:
        importlib.import_module(f"{F.__name__}.{name}")
    assert [name for name in names if hasattr(F, name)] == []
