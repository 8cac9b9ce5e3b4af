import pytest

from tests.c_library.harness import Library
from tests.deploying import model


@pytest.fixture(scope="session")
def run():
    return model.stage().compile(model.WEIGHTS)


@pytest.fixture(scope="session")
def library(run, tmp_path_factory):
    return Library(run, tmp_path_factory.mktemp("library"))
