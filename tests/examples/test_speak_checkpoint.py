"""The real Piper and Kokoro against ONNX Runtime, and the example that speaks."""

import shutil
import wave

import numpy as np
import onnx
import pytest

import stagec.onnx
from benchmarks.workloads import speech
from examples.hub import model_file
from examples.piper_voice import LJSPEECH, Voice
from tests.examples.scripts import run_example
from tests.onnx.texts import by_onnx_runtime

pytestmark = pytest.mark.download
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


@pytest.fixture(scope="module")
def voice():
    return Voice.read(model_file(f"{LJSPEECH}.json"))


def test_one_program_gives_the_sound_of_onnx_runtime_for_each_sentence(voice):
    model = onnx.load(speech.piper_file())
    graph = stagec.onnx.load(speech.piper_file())
    graph.finalize()
    for feeds in (speech.piper_feeds(), voice.inputs("a", speed=2, noise=0)):
        (expected,) = by_onnx_runtime(model, feeds)
        # The compiled function has no other graph to fall back on.
        (sound,) = graph._program.compiled(**feeds, random_seed=np.array(0))
        np.testing.assert_allclose(sound.to_numpy(), expected, atol=5e-4, strict=True)
    first, second = (graph.run(voice.inputs("a"))[0].to_numpy() for _ in range(2))
    assert not np.array_equal(first, second)


@needs_espeak
def test_sentences_keep_their_marks(voice):
    first, second = voice.phonemes('-v, "3.5 of them!" ... \n\n Why?')
    assert [[x for x in sentence if x in ",.?!"] for sentence in (first, second)] == [
        [",", "!"],
        ["?"],
    ]


@needs_espeak
def test_the_example_writes_a_wav_file(tmp_path):
    done = run_example("speak.py", "-o", tmp_path / "a.wav", typed="Hello there. How are you?")
    assert done.returncode == 0, done.stderr
    with wave.open(str(tmp_path / "a.wav")) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        assert 1 < len(samples) / sound.getframerate() < 4
    assert samples.std() > 500
    assert "nothing to say" in run_example("speak.py", "...", "-o", tmp_path / "b.wav").stderr


def decibels(sound):
    """The mean level in each of 32 bands."""
    frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 512)[::128]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(512)))[:, 1:].reshape(-1, 32, 8)
    return 20 * np.log10(magnitudes.mean(2)).mean(0)


def test_kokoro_agrees_on_both_sides_of_its_phases():
    """The phases of its `STFT` are ill-conditioned, so from there both go on with ours."""
    model, feeds = onnx.load(speech.kokoro_file()), speech.kokoro_feeds()
    (transform,) = [node for node in model.graph.node if node.op_type == "STFT"]
    (name,) = transform.output
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    sound, source = stagec.onnx.InferenceSession(model).run(None, feeds)
    their_sound, their_source = by_onnx_runtime(model, feeds)
    np.testing.assert_allclose(source, their_source, atol=5e-3, strict=True)
    model.graph.node.remove(transform)
    model.graph.initializer.append(onnx.numpy_helper.from_array(source, name))
    expected, _ = by_onnx_runtime(model, feeds)
    np.testing.assert_allclose(sound, expected, atol=1e-4 * np.abs(expected).max(), strict=True)
    np.testing.assert_allclose(decibels(sound), decibels(their_sound), atol=3)
