"""What the example scripts have in common."""

import argparse
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from stagec import CPU, DeviceRef, Quantization, StagecError, compilation


def option_parser(description: str | None, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name on the hub, or a folder")
    parser.add_argument("--device", type=device, default=CPU(), help="cpu, gpu, or such as gpu:1")
    return parser


def add_quantize_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantize",
        choices=["float16", "bfloat16", "int8", "int4"],
        help="store the weights of matmuls in fewer bits, which makes decoding faster",
    )


def device(text: str) -> DeviceRef:
    try:
        return DeviceRef.parse(text)
    except StagecError as error:
        raise argparse.ArgumentTypeError(error.message) from None


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def valid_text(text: str) -> str:
    """Replaces what a terminal sent that is not Unicode, which a tokenizer would refuse."""
    return text.encode(errors="replace").decode()


def read_tokenizer(folder: Path) -> Tokenizer:
    """A model's tokenizer, without any padding or truncation that it was saved with."""
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def padded_batch(
    tokenizer: Tokenizer, texts: Sequence[str]
) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The texts' tokens, padded to one length, and the mask that is 0 at the padding."""
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch([valid_text(text) for text in texts])
    tokens = np.array([row.ids for row in rows], np.int64)
    return tokens, np.array([row.attention_mask for row in rows], np.int64)


def compile_and_report(
    stage: Callable[[], compilation.StagedGraph],
    weights: Mapping[str, object],
    layers: int,
    quantize: Quantization | str | None = None,
) -> compilation.CompiledFunction:
    """Stages, compiles and binds a model, and prints how long that took."""
    started = time.perf_counter()
    staged = stage()
    traced = time.perf_counter()
    run = staged.compile(weights, quantize=quantize)
    compiled = traced + sum(run.stats.times.values())
    print(
        f"Compiled {layers} layers into {run.stats.kernels} kernels in "
        f"{compiled - started:.2f} s; bound the weights in {time.perf_counter() - compiled:.2f} s\n"
    )
    return run


def run_script(main: Callable[[], None]) -> None:
    """Runs `main`, and ends with a message instead of a traceback if its input was bad."""
    try:
        main()
    except (StagecError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
