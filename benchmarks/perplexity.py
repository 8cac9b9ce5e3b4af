"""SmolLM2's perplexity with each format of weights: `python -m benchmarks.perplexity`.

The text is the Book of Ruth in the King James Version of 1611, which is in the public domain. It
comes from Debian's package bible-kjv-text, with a line for each verse and without their numbers.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.workloads import smollm2
from examples import script
from examples.decoding import Session
from examples.hub import model_folder
from stagec import Quantization

TEXT = Path(__file__).parent / "texts" / "ruth.txt"
#: The text is cut into windows of this many tokens, and each is read from an empty cache.
WINDOW = 512
FORMS: dict[str, str | Quantization | None] = {
    "float32": None,
    **{format: format for format in ("bfloat16", "float16", "int8", "int4")},
    "int4-16": Quantization("int4", group_size=16),
    "int4-64": Quantization("int4", group_size=64),
    "int4-128": Quantization("int4", group_size=128),
    "int4-skip-head": Quantization("int4", skip=["embed_tokens.*"]),
    **{
        f"{format}-activations": Quantization(format, activations=True)
        for format in ("bfloat16", "int8", "int4")
    },
}


def perplexity(session: Session, tokens: Sequence[int]) -> float:
    """Of every token but the first. `session` must give logits for all positions."""
    surprise = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        session.length = 0
        logits = session.feed(window[:-1])
        logits = logits - logits.max(-1, keepdims=True)
        totals = np.exp(logits).sum(-1, dtype=np.float64)
        surprise += (np.log(totals) - logits[np.arange(len(logits)), window[1:]]).sum()
    return math.exp(surprise / (len(tokens) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    forms = parser.parse_args().forms
    tokenizer = script.read_tokenizer(model_folder(smollm2.MODEL))
    tokens = tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids
    print(f"{smollm2.MODEL} on {TEXT.name}, {len(tokens)} tokens\n")
    print("| Weights | Perplexity |\n|---|---|")
    for name in forms:
        session = smollm2.session(FORMS[name], WINDOW, all_logits=True)
        print(f"| {name} | {perplexity(session, tokens):.3f} |", flush=True)


if __name__ == "__main__":
    main()
