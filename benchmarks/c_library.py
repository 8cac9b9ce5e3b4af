"""GPT-2 from C against GPT-2 from Python: `python -m benchmarks.c_library`. It needs `cc`."""

from __future__ import annotations

import argparse
import itertools
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks import settings
from examples import gpt2_model
from examples.decoding import Session
from examples.hub import model_folder
from stagec.support.system import usable_cores

MODEL = "openai-community/gpt2"
PROMPT = [464, 749, 1593, 1693, 286, 257, 17050, 318]
TOKENS = 33
_SOURCE = Path(__file__).parents[1] / "examples" / "c" / "generate.c"


class Text(NamedTuple):
    """What one run has generated, and the rate of its tokens after the first."""

    tokens: list[int]
    rate: float


def in_python(session: Session) -> Text:
    generated = itertools.islice(session.generate(PROMPT), TOKENS)
    tokens, times = zip(*[(token, perf_counter()) for token in generated], strict=True)
    return Text(list(tokens), (len(tokens) - 1) / (times[-1] - times[0]))


def in_c(program: Path) -> tuple[Text, float, float]:
    """The text, the milliseconds of `gpt2_open`, and those of the first run after it."""
    weights, prompt = program.with_name("gpt2.weights"), ",".join(map(str, PROMPT))
    command = [str(program), str(weights), str(TOKENS), prompt]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    opening, prefill, rate = map(float, re.findall(r"[0-9]+\.[0-9]+", done.stderr))
    return Text(list(map(int, done.stdout.split(","))), rate), opening, prefill


def report(session: Session, program: Path, rounds: int) -> None:
    """Prints the medians of some rounds, in which Python and C take turns."""
    figures = []
    for _ in range(rounds):
        ours, (theirs, opening, prefill) = in_python(session), in_c(program)
        if ours.tokens != theirs.tokens:
            raise SystemExit(f"C generates {theirs.tokens}, and Python {ours.tokens}")
        figures.append((opening, opening + prefill, theirs.rate, ours.rate))
    opening, first, c_rate, python_rate = map(statistics.median, zip(*figures, strict=True))
    code, weights = (program.with_name(name).stat().st_size for name in ("gpt2.o", "gpt2.weights"))
    rows = {
        "The object": (f"{code / 1e3:.0f} kB", "under 1 MB"),
        "The whole program": (f"{program.stat().st_size / 1e3:.0f} kB", "under 1 MB"),
        f"Opening and checking {weights / 1e6:.0f} MB": (f"{opening:.0f} ms", "under 100 ms"),
        f"Until the first token after a prompt of {len(PROMPT)}": (f"{first:.0f} ms", ""),
        "Decoding from Python": (f"{python_rate:.1f} tokens/s", ""),
        "Decoding from C": (f"{c_rate:.1f} tokens/s", "at least Python's"),
    }
    print("| Figure | Measured | Target |\n|---|---|---|")
    for name, (measured, target) in rows.items():
        print(f"| {name} | {measured} | {target} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    settings.apply(usable_cores())
    checkpoint = model_folder(MODEL)
    config = gpt2_model.Config.read(checkpoint)
    run = gpt2_model.stage(config).compile(gpt2_model.read_weights(checkpoint))
    with tempfile.TemporaryDirectory() as folder:
        run.export_c(folder, "gpt2")
        code, program = Path(folder, "gpt2.o"), Path(folder, "generate")
        link = ["cc", "-O2", f"-I{folder}", _SOURCE, code, "-lpthread", "-lm", "-o", program]
        subprocess.run(list(map(str, link)), check=True)
        report(Session(config, run), program, rounds)


if __name__ == "__main__":
    main()
