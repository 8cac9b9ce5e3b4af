"""Continues a prompt with GPT-2, choosing the likeliest token at each step."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import gpt2_model
from examples.decoding import check_length
from examples.hub import model_folder
from examples.streaming import stream_text
from stagec import StagecError

ATTENTIONS = {"builtin": gpt2_model.builtin_attention, "composed": gpt2_model.composed_attention}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The most important job of a compiler is")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument(
        "--attention",
        choices=ATTENTIONS,
        default="builtin",
        help="F.attention, or attention composed from matmul, where and softmax",
    )
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    return options


def read_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def compile_session(
    folder: Path, config: gpt2_model.Config, attend: gpt2_model.Attend
) -> gpt2_model.Session:
    weights = gpt2_model.read_weights(folder)
    started = time.perf_counter()
    unbound = gpt2_model.stage(config, attend).compile()
    compiled = time.perf_counter()
    run = unbound.bind(weights)
    print(
        f"Compiled {config.n_layer} layers into {run.stats.kernels} kernels in "
        f"{compiled - started:.2f} s; bound the weights in {time.perf_counter() - compiled:.2f} s\n"
    )
    return gpt2_model.Session(config, run)


def timed(tokens: Iterable[int], arrivals: list[float]) -> Iterator[int]:
    """Passes the tokens on, and notes in `arrivals` when each one came."""
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token


def continue_prompt(options: argparse.Namespace) -> None:
    folder = model_folder(options.model)
    config, tokenizer = gpt2_model.Config.read(folder), read_tokenizer(folder)
    prompt = tokenizer.encode(options.prompt.encode(errors="replace").decode()).ids
    check_length(config, len(prompt))
    session = compile_session(folder, config, ATTENTIONS[options.attention])

    print(tokenizer.decode(prompt, skip_special_tokens=False), end="", flush=True)
    started = time.perf_counter()
    arrivals: list[float] = []
    tokens = timed(itertools.islice(session.generate(prompt), options.tokens), arrivals)
    for text in stream_text(tokens, tokenizer.decode):
        print(text, end="", flush=True)
    print("\n")
    if arrivals:
        print(f"Prefill: {len(prompt)} tokens in {(arrivals[0] - started) * 1000:.0f} ms")
    if (steps := len(arrivals) - 1) > 0:
        print(f"Decode: {steps} tokens at {steps / (arrivals[-1] - arrivals[0]):.1f} tokens/s")


if __name__ == "__main__":
    try:
        continue_prompt(parse_options())
    except (StagecError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
