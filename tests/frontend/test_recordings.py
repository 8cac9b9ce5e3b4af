"""A function of F that repeats its earlier nodes gives what it would have made afresh."""

import gc
import os
from unittest.mock import Mock

import numpy as np
import pytest

from stagec import BufferType, Dim, DType, TensorType, compilation
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.frontend.tracing import recordings
from stagec.support.process import collector_paused

MATRIX = TensorType(DType.float32, [Dim("n", min=2), 4])
BUFFER = BufferType(DType.float32, [4])
INDEX = TensorType(DType.int64, [])


def near_twins(x, y, buffer, i):
    def calls(x, y):
        found = [x + x, x + y, y + x, x * 0.0, x * -0.0, i + 1, i + 1.0, i + True]
        found += [x[0], x[1], x[:, 0], x[None], x[..., :2], x[:, [0, 1]], x[:, [1, 0]], x[0, 1]]
        found += [x[:, i : i + 1], x[:, i : i + 2], x[i], x * x.shape[0], F.mean(x, axis=0)]
        found += [F.sum(x, axis=1), F.sum(x, 1, keepdims=True), F.concat([x, x]), F.concat([x, y])]
        found += [F.layer_norm(x, weight=y[0]), F.layer_norm(x, bias=y[0]), x.astype("float32")]
        found += [x + np.ones(4, np.float32), x + np.zeros(4, np.float32), x + buffer]
        buffer[...] = buffer + 1
        return found

    body = as_subgraph(calls, key=None)
    return calls(x, y), calls(y, x), body(x, y), body(y, y), as_subgraph(lambda z: z + x)(y)


def test_the_program_is_the_same_without_recordings(monkeypatch):
    stage = compilation.stage(near_twins)
    texts, fresh_calls = [], []
    for record in (recordings._record, lambda *args: None):
        spy = Mock(wraps=record)
        monkeypatch.setattr(recordings, "_record", spy)
        texts.append(str(stage(MATRIX, MATRIX, BUFFER, INDEX)))
        fresh_calls.append(spy.call_count)
    assert fresh_calls[0] < fresh_calls[1] / 2
    assert texts[0] == texts[1]


def test_a_repeated_node_has_its_own_line():
    def twice(x):
        x = x + x
        return x + x

    first, second = compilation.stage(twice)(MATRIX)._program.entry.nodes
    assert second.location.line == first.location.line + 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_collector_resumes_after_a_compile_and_in_a_forked_child():
    with collector_paused():
        assert not gc.isenabled()
        child = os.fork()
        if child == 0:
            os._exit(0 if gc.isenabled() else 1)
    assert gc.isenabled()
    assert os.waitpid(child, 0)[1] == 0
