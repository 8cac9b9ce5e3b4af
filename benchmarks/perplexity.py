"""SmolLM2's perplexity with each format of weights: `python -m benchmarks.perplexity`.

The text is the Book of Ruth in the King James Version of 1611, which is in the public domain. It
comes from Debian's package bible-kjv-text, with a line for each verse and without their numbers.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from benchmarks import settings
from benchmarks.peers import gguf_files, llama_cpp
from benchmarks.workloads import smollm2
from examples import script
from examples.hub import model_folder
from stagec import Quantization
from stagec.support.system import usable_cores

TEXT = Path(__file__).parent / "texts" / "ruth.txt"
#: The text is cut into windows of this many tokens, and each is read from an empty cache.
WINDOW = 512
FORMS: dict[str, str | Quantization | None] = {
    "float32": None,
    **{format: format for format in ("bfloat16", "float16", "int8", "int4")},
    "int4-16": Quantization("int4", group_size=16),
    "int4-32": Quantization("int4", group_size=32),
    "int4-64": Quantization("int4", group_size=64),
    "int4-128": Quantization("int4", group_size=128),
    "int4-skip-head": Quantization("int4", skip=["embed_tokens.*"]),
    **{
        f"{format}-activations": Quantization(format, activations=True)
        for format in ("bfloat16", "int8", "int4")
    },
}
GGUF_FORMS = {f"llama.cpp-{format}": format for format in ("Q8_0", "Q4_0", "Q4_K_M")}

#: Gives the logits after each token of a new text.
Reader: TypeAlias = Callable[[Sequence[int]], np.ndarray]


def perplexity(read: Reader, tokens: Sequence[int]) -> float:
    """Of every token but the first."""
    surprise = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        logits = read(window[:-1])
        logits = logits - logits.max(-1, keepdims=True)
        totals = np.exp(logits).sum(-1, dtype=np.float64)
        surprise += (np.log(totals) - logits[np.arange(len(logits)), window[1:]]).sum()
    return math.exp(surprise / (len(tokens) - 1))


def of_text(read: Reader) -> float:
    """The perplexity on `TEXT` of a model that has SmolLM2's tokens."""
    tokenizer = script.read_tokenizer(model_folder(smollm2.MODEL))
    return perplexity(read, tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids)


def reader(form: str) -> Reader:
    """SmolLM2 in one of `FORMS` on stagec, or in one of `GGUF_FORMS` on llama.cpp."""
    if form in GGUF_FORMS:
        file = gguf_files.quantized(model_folder(smollm2.MODEL), GGUF_FORMS[form])
        return llama_cpp.Texts(llama_cpp.Model(file), 1, WINDOW, flash_attention=False).all_logits
    session = smollm2.session(FORMS[form], WINDOW, all_logits=True)

    def read(tokens: Sequence[int]) -> np.ndarray:
        session.length = 0
        return session.feed(tokens)

    return read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*FORMS, *GGUF_FORMS]
    parser.add_argument("--forms", nargs="+", choices=known, default=known)
    forms = parser.parse_args().forms
    settings.apply(usable_cores())
    print(f"{smollm2.MODEL} on {TEXT.name}\n")
    print("| Weights | Perplexity |\n|---|---|")
    for form in forms:
        print(f"| {form} | {of_text(reader(form)):.3f} |", flush=True)


if __name__ == "__main__":
    main()
