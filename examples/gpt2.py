"""Continues a prompt with GPT-2, choosing the likeliest token at each step."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import decoding, gpt2_model, script
from examples.hub import model_folder
from examples.streaming import stream_text

ATTENTIONS = {"builtin": decoding.builtin_attention, "composed": decoding.composed_attention}


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="openai-community/gpt2")
    parser.add_argument("prompt", nargs="?", default="The most important job of a compiler is")
    parser.add_argument(
        "--tokens", type=script.positive_int, default=64, help="the most tokens to generate"
    )
    parser.add_argument(
        "--attention",
        choices=ATTENTIONS,
        default="builtin",
        help="F.attention, or attention composed from matmul, where and softmax",
    )
    script.add_quantize_option(parser)
    return parser.parse_args()


def timed(tokens: Iterable[int], arrivals: list[float]) -> Iterator[int]:
    """Passes the tokens on, and notes in `arrivals` when each one came."""
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token


def main() -> None:
    options = parse_options()
    folder = model_folder(options.model)
    config, tokenizer = gpt2_model.Config.read(folder), script.read_tokenizer(folder)
    prompt = tokenizer.encode(script.valid_text(options.prompt)).ids
    decoding.check_length(config, len(prompt))
    run = script.compile_and_report(
        lambda: gpt2_model.stage(config, ATTENTIONS[options.attention]).to(options.device),
        gpt2_model.read_weights(folder),
        config.layer_count,
        options.quantize,
    )
    session = decoding.Session(config, run)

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
    script.run_script(main)
