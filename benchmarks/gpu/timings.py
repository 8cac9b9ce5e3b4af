"""Checks and times the bundle's large programs against PyTorch, on the same data in one process.

stagec is called from Python as a user calls it, and PyTorch is replayed as a CUDA graph.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.gpu.checking import GPU, Mismatch, load_case
from benchmarks.gpu.data import random_weights
from benchmarks.gpu.interchange import pytorch
from benchmarks.gpu.libraries import PyTorch
from benchmarks.gpu.workloads import WORKLOADS
from stagec import Tensor
from stagec.compilation import CompiledFunction
from stagec.ir.dtypes import Array

_DECODED_TOKENS = 128
#: Of the memory's bandwidth, and of the speed of `torch.compile`.
_DECODING_TARGETS = 0.7, 1.5
#: Our largest error may be this many times PyTorch's, both against a wider dtype.
_ERROR_FACTOR = 4


def median_seconds(*works: Callable[[], object], calls: int = 20, rounds: int = 7) -> list[float]:
    """The time of a call of each. They take turns, so that they meet the same clock rate."""
    torch, times = pytorch(), [list[float]() for _ in works]
    for _ in range(1 + rounds):
        for work, own in zip(works, times, strict=True):
            torch.cuda.synchronize()
            started = perf_counter()
            for _ in range(calls):
                work()
            torch.cuda.synchronize()
            own.append((perf_counter() - started) / calls)
    return [statistics.median(own[1:]) for own in times]


def _as_graph(work: Callable[[], Any]) -> Callable[[], Any]:
    """A function that replays `work`, and gives its result."""
    torch = pytorch()
    graph = torch.cuda.CUDAGraph()
    for _ in range(2):
        work()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def _graphs_by_attention(work: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
    """`work` as a graph: as PyTorch would run it, and with each fused attention that applies."""
    attention = pytorch().nn.attention
    yield _as_graph(work)
    for backend in (attention.SDPBackend.FLASH_ATTENTION, attention.SDPBackend.CUDNN_ATTENTION):
        with attention.sdpa_kernel(backend), suppress(RuntimeError):
            yield _as_graph(work)


def _uploaded(array: Array) -> Any:
    torch = pytorch()
    tensor = torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))
    return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor


def _load(bundle: Path, name: str) -> tuple[CompiledFunction, dict[str, Any]]:
    """The program, and its weights for PyTorch."""
    run = load_case(bundle, name)
    return run, {key: _uploaded(w) for key, w in random_weights(run._program.weights).items()}


def _widened(tensor: Any) -> Any:
    return tensor.double() if tensor.element_size() == 4 else tensor.float()


def _widened_all(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _widened(weight) for name, weight in weights.items()}


def _check(ours: Tensor, theirs: Any, exact: Any) -> None:
    own, allowed = (float((x - exact).abs().max()) for x in (pytorch().from_dlpack(ours), theirs))
    if not own <= _ERROR_FACTOR * allowed:
        raise Mismatch(f"the largest error is {own:.3g}, and PyTorch's is {allowed:.3g}")


def _peak_bandwidth() -> float:
    gpu = pytorch().cuda.get_device_properties(0)
    return float(2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8)


def _verdict(share: float, whole: str, target: float) -> str:
    return f"{share:.0%} of {whole} (target {target:.0%}{'' if share >= target else ', MISSED'})"


def time_workload(bundle: Path, name: str) -> str:
    torch, workload, (run, weights) = pytorch(), WORKLOADS[name], _load(bundle, name)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    dtype = getattr(torch, workload.dtype)
    arguments = [torch.randn(shape, dtype=dtype, device="cuda") for shape in workload.shapes]
    ours = partial(run, *map(Tensor, arguments))
    peer = partial(workload.function, PyTorch(torch, weights), *arguments)
    wide = PyTorch(torch, _widened_all(weights)), *map(_widened, arguments)
    _check(ours(), peer(), workload.function(*wide))

    own, *others = median_seconds(ours, *_graphs_by_attention(peer))
    other = min(others)
    report = f"{own * 1e6:.0f} us, PyTorch {other * 1e6:.0f} us"
    if workload.is_streaming:
        rate = (sum(x.nbytes for x in arguments) + arguments[0].nbytes) / own
        verdict = _verdict(rate / _peak_bandwidth(), "the bandwidth", workload.target)
        return f"{report}; {rate / 1e9:.0f} GB/s, {verdict}"
    rate_text = f"{workload.operations / own / 1e12:.0f} TFLOP/s, " if workload.operations else ""
    return f"{report}; {rate_text}{_verdict(other / own, 'its speed', workload.target)}"


def _decode(logits_after: Callable[[int, int], Any]) -> None:
    """Greedy decoding, in which the host needs each token before it can go on."""
    token = 0
    for position in range(_DECODED_TOKENS):
        token = int(logits_after(token, position).argmax())


def time_decoding(bundle: Path, name: str, is_compiled: bool) -> str:
    """Tokens a second, against PyTorch's own kernels or those of `torch.compile`."""
    torch, (run, weights) = pytorch(), _load(bundle, name)
    from benchmarks.gpu.pytorch_decoders import Gpt2, Llama

    shapes = [tuple(map(int, type.shape)) for type in run._program.parameters.types[2:]]
    caches = [Tensor(np.zeros(shape, np.float32), device=GPU) for shape in shapes]
    *_, nested = run._program.signature.nest_arguments([None, None, *caches]).values()
    model = partial(Llama if "llama" in name else Gpt2, layers=len(shapes) // 2)
    peer, wide = (model(w, cache_shape=shapes[0]) for w in (weights, _widened_all(weights)))
    place = torch.zeros(2, dtype=torch.int64, device="cuda")
    step = torch.compile(peer.step, dynamic=False) if is_compiled else peer.step
    replay = _as_graph(partial(step, place[:1], place[1:]))

    def ours(token: int, position: int) -> Any:
        return run(np.array([token]), np.array(position), nested)

    def theirs(token: int, position: int) -> Any:
        place.copy_(torch.tensor([token, position]))
        return replay()

    for position in range(3):
        _check(ours(5, position), theirs(5, position), wide.step(place[:1], place[1:]))
    sides = partial(_decode, lambda *at: ours(*at).to_numpy()), partial(_decode, theirs)
    rate, other = (_DECODED_TOKENS / t for t in median_seconds(*sides, calls=1, rounds=3))
    report = f"{rate:.0f} tokens/s, PyTorch {other:.0f}"
    if is_compiled:
        return f"{report}; {_verdict(rate / other, 'its speed', _DECODING_TARGETS[1])}"
    read = sum(w.nbytes for key, w in weights.items() if not key.startswith(("embed", "wpe")))
    share = rate * read / _peak_bandwidth()
    return f"{report}; {_verdict(share, 'the bandwidth', _DECODING_TARGETS[0])}"


def timings_of(name: str) -> dict[str, Callable[[Path], str]]:
    """The jobs that time a case, by their names."""
    if name in WORKLOADS:
        return {name: partial(time_workload, name=name)}
    decoding = partial(time_decoding, name=name)
    return {
        name: partial(decoding, is_compiled=False),
        f"{name}-compile": partial(decoding, is_compiled=True),
    }
