"""A file tells nothing of a static object, yet a call with another one is refused."""

import enum
import pickle
from pathlib import Path

import numpy as np
import pytest

import stagec
from stagec import InvalidValueError, Tensor, compilation, nn

X = np.ones(2, np.float32)


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Settings:
    def __init__(self, gain):
        self.gain, self.token = np.float32([gain]), "a-private-token"


def scaling(gain):
    return lambda x: x * gain


def ways_of_storing(staged, folder):
    run = staged.compile()
    run.export(folder / "f.stagec")
    staged.save(folder / "f.mlir")
    files = [pickle.dumps(run), *(file.read_bytes() for file in folder.glob("f.*"))]
    assert not any(b"private-token" in data for data in files)
    stagec.load(folder / "f.stagec").export(folder / "again.stagec")
    yield stagec.load(folder / "again.stagec")
    yield pickle.loads(files[0])
    yield compilation.parse(folder / "f.mlir").compile()


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (lambda x, settings: x * settings.gain, Settings),
        (lambda x, scale: scale(x), scaling),
        (lambda x, scale: scale(x), lambda gain: scaling(Tensor([float(gain)]))),
        (lambda x, path: x * int(path.name), lambda gain: Path(f"private-token/{gain}")),
        (lambda x, mode: x * mode.value, lambda gain: Mode(4 - gain)),
    ],
)
def test_a_stored_program_takes_only_an_object_like_its_own(fn, make, tmp_path):
    for run in ways_of_storing(compilation.stage(fn)(X, make(2)), tmp_path):
        assert run(X, make(2)).tolist() == [2, 2]
        with pytest.raises(InvalidValueError, match="static"):
            run(X, make(3))


def test_a_stored_program_sees_a_change_to_an_object_that_it_has_accepted():
    settings = Settings(2)
    run = compilation.compile(lambda x, settings: x * settings.gain)(X, settings)
    run = pickle.loads(pickle.dumps(run))
    assert run(X, settings).tolist() == [2, 2]
    settings.gain[0] = 3
    with pytest.raises(InvalidValueError, match="has changed"):
        run(X, settings)


def test_an_object_may_be_a_key_of_a_stored_argument():
    run = compilation.compile(lambda d: d[Mode.FAST] + d[np.dtype("int8")])(
        given := {Mode.FAST: X, np.dtype("int8"): X}
    )
    assert pickle.loads(pickle.dumps(run))(given).tolist() == [2, 2]


def test_a_stored_layer_is_compared_by_its_own_code_and_not_by_stagecs(monkeypatch):
    class Double(nn.Module):
        def forward(self, x):
            return x * 2

    stored = pickle.dumps(compilation.compile(lambda x, layer: layer(x))(X, Double()))
    monkeypatch.setattr(nn.Module, "__call__", lambda self, x: self.forward(x))  # An upgrade.
    assert pickle.loads(stored)(X, Double()).tolist() == [2, 2]
    monkeypatch.setattr(Double, "forward", lambda self, x: x * 3)
    with pytest.raises(InvalidValueError, match="has changed"):
        pickle.loads(stored)(X, Double())
