"""A compiled function refuses a static object that has changed, however deep the change lies."""

from types import SimpleNamespace

import numpy as np
import pytest

from stagec import InvalidValueError, compilation

X = np.float32([1, 2])
OFFSET = 0


class Model:
    __slots__ = ("config", "log", "table")

    def __init__(self):
        self.config, self.log, self.table = SimpleNamespace(gain=2), [[]], np.ones(2, np.float32)

    def apply(self, x):
        return x * self.config.gain * self.table + OFFSET


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.config, "gain", 3), r"model\.config\.gain is 3, and was 2"),
        (lambda model: model.table.fill(3), r"model\.table has changed"),
    ],
)
def test_a_deep_change_is_refused(change, message, monkeypatch):
    model = Model()
    run = compilation.compile(lambda model, x: model.apply(x))(model, X)
    model.log[0].append("what is not read may change")
    monkeypatch.setitem(globals(), "OFFSET", 1)  # Globals are fixed at staging.
    assert run(model, X).tolist() == [2, 4]
    change(model)
    with pytest.raises(InvalidValueError, match=message):
        run(model, X)
