"""GPT-2 prefill and decode on stagec, PyTorch eager and ONNX Runtime."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks import gpt2_contenders as contenders
from benchmarks.harness import Contender, Result, measure
from benchmarks.report import median_and_range, speedup, table
from examples import gpt2_model
from examples.hub import model_folder

OURS = {
    "stagec": gpt2_model.builtin_attention,
    "stagec, composed attention": gpt2_model.composed_attention,
}
PEERS = {"PyTorch eager": contenders.pytorch, "ONNX Runtime": contenders.onnx_runtime}
LOGIT_TOLERANCE = 1e-3
MB = 10**6


def times_table(results: Mapping[str, Result]) -> str:
    headings = ["Runtime", f"Prefill of {contenders.PROMPT_LENGTH} tokens, ms", "Decode, tokens/s"]
    rows = []
    for name, result in results.items():
        milliseconds = [1000 * seconds for seconds in result.seconds["prefill"]]
        rates = [contenders.DECODE_STEPS / seconds for seconds in result.seconds["decode"]]
        rows.append([name, median_and_range(milliseconds), median_and_range(rates)])
    return table(headings, rows)


def speedups_table(results: Mapping[str, Result]) -> str:
    rows = [
        [name, task, *(speedup(seconds, results[peer].seconds[task]) for peer in PEERS)]
        for name in OURS
        for task, seconds in results[name].seconds.items()
    ]
    return table(["Runtime", "Work", *(f"Speed over {peer}" for peer in PEERS)], rows)


def memory_table(results: Mapping[str, Result], folder: Path) -> str:
    declared = gpt2_model.stage(gpt2_model.Config.read(folder)).weights
    weight_bytes = sum(int(type.nbytes) for type in declared.values())
    limit = 1.5 * weight_bytes + 300 * MB
    rows = [
        [name, *(f"{size / MB:.0f}" for size in (results[name].peak_bytes, weight_bytes, limit))]
        for name in OURS
    ]
    return table(["Runtime", "Peak memory, MB", "Weights, MB", "1.5 x weights + 300 MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    folder = model_folder(options.model)
    entrants: dict[str, Contender] = {
        **{name: partial(contenders.stagec, folder, attend) for name, attend in OURS.items()},
        **{name: partial(set_up, folder) for name, set_up in PEERS.items()},
    }
    results = measure(
        entrants, threads=options.threads, rounds=options.rounds, tolerance=LOGIT_TOLERANCE
    )
    print(
        f"{options.model}, float32, {options.threads} threads: "
        f"median (range) of {options.rounds} rounds.",
        times_table(results),
        speedups_table(results),
        memory_table(results, folder),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
