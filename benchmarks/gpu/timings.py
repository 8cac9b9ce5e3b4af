"""Times the bundle's large programs against PyTorch, on the same data in the same process."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.gpu.checking import GPU, compare, load_case
from benchmarks.gpu.data import random_weights
from benchmarks.gpu.interchange import pytorch
from stagec import Tensor
from stagec.cli.calls import keyword_arguments
from stagec.compilation import CompiledFunction

_DECODED_TOKENS = 128


def seconds_of(work: Callable[[], object], calls: int = 20, rounds: int = 5) -> float:
    """The median time of a call, over rounds that each end by waiting for the GPU."""
    torch, times = pytorch(), []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        started = perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append((perf_counter() - started) / calls)
    return statistics.median(times[1:])


def _verdict(is_met: bool, target: str) -> str:
    return f"target of {target} {'met' if is_met else 'MISSED'}"


def _random_arguments(run: CompiledFunction) -> tuple[list[Tensor], list[Any]]:
    """The same numbers in stagec's memory and in PyTorch's."""
    torch = pytorch()
    theirs = [
        torch.randn(type.shape, dtype=getattr(torch, type.dtype.name), device="cuda")
        for type in run._program.parameters.types
    ]
    return [Tensor(x) for x in theirs], theirs


def bandwidth(bundle: Path, name: str) -> str:
    """Bytes read and written a second, against the memory's peak and a plain copy."""
    torch, run = pytorch(), load_case(bundle, name)
    functional = torch.nn.functional
    peers: dict[str, Callable[..., Any]] = {
        "elementwise": lambda x, y, b: functional.silu(x + b) * y,
        "layer": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        "rms": lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
        "softmax": lambda x: functional.softmax(x, -1),
    }
    peer = peers[name.split("-")[1]]
    ours, theirs = _random_arguments(run)
    moved = sum(x.nbytes for x in theirs) + theirs[0].nbytes
    rate = moved / seconds_of(lambda: run(*ours))
    eager = moved / seconds_of(lambda: peer(*theirs))
    copy = 2 * theirs[0].nbytes / seconds_of(theirs[0].clone)
    report = f"{rate / 1e9:.0f} GB/s, PyTorch eager {eager / 1e9:.0f}; {rate / copy:.0%} of a copy"
    gpu, limit = torch.cuda.get_device_properties(0), copy
    if hasattr(gpu, "memory_clock_rate"):
        limit = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        report += f", {rate / limit:.0%} of the peak of {limit / 1e9:.0f}"
    return f"{report}; {_verdict(rate >= 0.8 * limit, '80%')}"


def matmul(bundle: Path, name: str) -> str:
    run = load_case(bundle, name)
    ours, theirs = _random_arguments(run)
    operations = 2 * theirs[0].shape[0] ** 3
    rate = operations / seconds_of(lambda: run(*ours))
    cublas = operations / seconds_of(lambda: theirs[0] @ theirs[-1])
    return (
        f"{rate / 1e12:.0f} TFLOP/s, cuBLAS {cublas / 1e12:.0f}: {rate / cublas:.0%}; "
        + _verdict(rate >= 0.5 * cublas, "50%")
    )


def _decode(logits_after: Callable[[int, int], Any]) -> Any:
    """Greedy decoding, in which the host needs each token before it can go on."""
    token = 0
    for position in range(_DECODED_TOKENS):
        token = int(logits_after(token, position).argmax())
    return token


def decoding(bundle: Path, name: str, mode: str | None) -> str:
    """Tokens a second, against PyTorch eager or else `torch.compile` in this mode."""
    torch, run = pytorch(), load_case(bundle, name)
    from benchmarks.gpu.pytorch_gpt2 import Decoder

    shapes = [tuple(map(int, type.shape)) for type in run._program.parameters.types[2:]]
    caches = [Tensor(np.zeros(shape, np.float32), device=GPU) for shape in shapes]
    *_, nested = keyword_arguments(run._program.signature, [None, None, *caches]).values()
    peer = Decoder(random_weights(run._program.weights), shapes[0], "cuda")
    step = peer.step if mode is None else torch.compile(peer.step, mode=mode, dynamic=False)

    def ours(token: int, position: int) -> Any:
        return run(np.array([token]), np.array(position), nested).to_numpy()

    def theirs(token: int, position: int) -> Any:
        where = position if mode is None else torch.tensor([position], device="cuda")
        return step(torch.tensor([token], device="cuda"), where)

    with torch.no_grad():
        for position in range(3):
            compare("the logits", ours(5, position), theirs(5, position).cpu().numpy(), 2e-3)
        rate, other = (
            _DECODED_TOKENS / seconds_of(partial(_decode, side), calls=1, rounds=3)
            for side in (ours, theirs)
        )
    label, factor = ("eager", 2) if mode is None else (f"compiled ({mode})", 1)
    return f"{rate:.0f} tokens/s, PyTorch {label} {other:.0f}: {rate / other:.2f}x; " + _verdict(
        rate >= factor * other, f"{factor}x"
    )


def timings_of(name: str) -> dict[str, Callable[[Path], str]]:
    """The jobs that time a large case, by their names."""
    label = name.replace("large", "time")
    if "decode" not in name:
        return {label: partial(matmul if "matmul" in name else bandwidth, name=name)}
    modes = {"eager": None, "compile": "default", "compile-graphs": "reduce-overhead"}
    return {f"{label}-{key}": partial(decoding, name=name, mode=modes[key]) for key in modes}
