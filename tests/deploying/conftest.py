import pytest

from tests.deploying import model


@pytest.fixture(scope="module")
def run():
    return model.stage().compile(model.WEIGHTS)


@pytest.fixture
def path(run, tmp_path):
    """An artifact of `run`, with its weights."""
    run.export(tmp_path / "model.stagec")
    return tmp_path / "model.stagec"
