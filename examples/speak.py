"""Reads text aloud into a WAV file, with a voice of Piper. It needs the program espeak-ng."""

import argparse
import sys
import time
import wave
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

import stagec.onnx
from examples import piper_voice, script
from examples.hub import model_file

_PAUSE_SECONDS = 0.2


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="what to say; by default, the standard input")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument(
        "--model", default=piper_voice.LJSPEECH, help="an ONNX file, here or on the hub"
    )
    parser.add_argument("--device", type=script.device, default="cpu", help="cpu, gpu or gpu:1")
    parser.add_argument("--speaker", type=int, default=0, help="for a voice that has several")
    parser.add_argument("--speed", type=float, default=1, help="2 is twice as fast as usual")
    parser.add_argument("--noise", type=float, default=1, help="0 gives the same sound each time")
    options = parser.parse_args()
    if not (0.1 <= options.speed <= 10 and 0 <= options.noise <= 3):
        parser.error("--speed must be from 0.1 to 10, and --noise from 0 to 3")
    return options


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """One channel of 16 bits. A full swing is from -1 to 1."""
    with path.open("wb") as file, wave.open(file, "wb") as sound:
        sound.setnchannels(1)
        sound.setsampwidth(2)
        sound.setframerate(rate)
        sound.writeframes(np.round(samples.clip(-1, 1) * (2**15 - 1)).astype(np.int16).tobytes())


def main() -> None:
    options = parse_options()
    voice = piper_voice.Voice.read(model_file(f"{options.model}.json"))
    text = script.valid_text(sys.stdin.read() if options.text is None else options.text)
    sentences = [
        voice.inputs(phonemes, options.speaker, options.speed, options.noise)
        for phonemes in voice.phonemes(text)
    ]
    if not sentences:
        raise ValueError("the text has nothing to say")

    path, started = model_file(options.model), time.perf_counter()
    graph = stagec.onnx.load(path)
    graph.to(options.device)
    graph.finalize()
    compiled = time.perf_counter()
    print(f"Compiled the voice for all sentences in {compiled - started:.2f} s")

    pause = np.zeros(round(_PAUSE_SECONDS * voice.sample_rate), np.float32)
    parts = [np.append(graph.run(inputs)[0].to_numpy(), pause) for inputs in sentences]
    samples, elapsed = np.concatenate(parts), time.perf_counter() - compiled
    write_wav(options.output, samples, voice.sample_rate)
    print(
        f"Made {len(samples) / voice.sample_rate:.2f} s of speech in {elapsed:.2f} s, "
        f"and wrote {script.valid_text(str(options.output))}"
    )


if __name__ == "__main__":
    script.run_script(main)
