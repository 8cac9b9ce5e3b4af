"""The ONNX files of Silero VAD, on a stream of chunks, against ONNX Runtime."""

from importlib import metadata

import numpy as np
import onnxruntime
import pytest

from stagec.onnx import InferenceSession

pytestmark = pytest.mark.download

#: The samples of a chunk at each rate. An eighth more, from the last chunk, go before them.
_CHUNKS = {16_000: 512, 8_000: 256}


def _files():
    """The package is installed without its dependencies, so it cannot be imported."""
    return [file.locate() for file in metadata.files("silero-vad") if file.suffix == ".onnx"]


def _chunks(rate, batch, count=40):
    """Bursts of a voiced sound in faint noise."""
    size, noise = _CHUNKS[rate], np.random.default_rng(0)
    time = np.arange((count + 1) * size) / rate
    pitch = 2 * np.pi * (120 * time + 3 * np.sin(2 * np.pi * 3 * time))
    voice = sum(np.sin(n * pitch) / n for n in range(1, 20)) * (np.sin(2 * np.pi * 2 * time) > 0)
    audio = np.float32(0.2 * voice + 0.01 * noise.normal(size=(batch, time.size)))
    return [audio[:, n * size - size // 8 : (n + 1) * size] for n in range(1, count + 1)]


def _stream(session, rate, batch):
    """The probabilities of speech, with the state passed from each call to the next."""
    chunks, names = _chunks(rate, batch), {x.name for x in session.get_inputs()}
    results, state = [], np.zeros((2, batch, 128), np.float32)
    if "state" in names:
        for chunk in chunks:
            feed = {"input": chunk, "state": state, "sr": np.array(rate)}
            speech, state = session.run(None, {x: feed[x] for x in names})
            results.append(speech)
        return np.concatenate(results)
    hidden, memory = state[:, None, :1]
    for run in np.split(np.stack(chunks)[:, 0], [1, 8]):
        speech, hidden, memory = session.run(None, {"input": run, "h": hidden, "c": memory})
        results.append(speech)
    return np.concatenate(results)


def test_every_file_runs_at_each_of_its_rates_as_one_program():
    files = _files()
    assert len(files) >= 3
    for file in files:
        ours, theirs = InferenceSession(file), onnxruntime.InferenceSession(file)
        for rate in [16_000] if "16k" in file.name else _CHUNKS:
            for batch in (1, 3):
                expected = _stream(theirs, rate, batch)
                np.testing.assert_allclose(_stream(ours, rate, batch), expected, atol=2e-5)
        (family,) = ours._graphs._families.values()
        assert len(family._graphs) == 1
