"""Every function of `F` that computes on tensors, against the better of NumPy and PyTorch."""

from __future__ import annotations

from functools import partial

import numpy as np

from benchmarks import timing
from benchmarks.peers import runtimes
from benchmarks.suite import STAGEC, Case, Profiled, Suite, Turn
from benchmarks.surveys import slowest_kernels
from benchmarks.workloads.functions import SIDES, functions_to_time
from stagec import Tensor, compilation
from stagec import functional as F

FUNCTIONS = functions_to_time(
    name for name, value in vars(F).items() if name[0] != "_" and callable(value)
)
#: The name of the function, and the side of its square operands.
_WORK = {f"{name}, {side}x{side}": (name, side) for name in FUNCTIONS for side in SIDES}


def on_stagec(case: str) -> Turn:
    name, side = _WORK[case]
    tensors = [Tensor(array) for array in FUNCTIONS[name].operands(side)]
    run = compilation.compile(partial(FUNCTIONS[name].call, getattr(F, name)))(*tensors)
    return Profiled(timing.briefly(partial(run, *tensors)), partial(slowest_kernels, run, *tensors))


def on_numpy(case: str) -> Turn:
    name, side = _WORK[case]
    function = FUNCTIONS[name]
    return timing.briefly(
        partial(function.in_peer(np, function.numpy, name), *function.operands(side))
    )


def on_pytorch(case: str) -> Turn:
    (name, side), torch = _WORK[case], runtimes.pytorch()
    function = FUNCTIONS[name]
    tensors = map(torch.tensor, function.operands(side))
    return timing.briefly(partial(function.in_peer(torch, function.torch, name), *tensors))


SUITE = Suite(
    "Functions",
    [
        Case(case, 0.5, lacking=[] if FUNCTIONS[name].in_numpy else ["NumPy"])
        for case, (name, _) in _WORK.items()
    ],
    {STAGEC: on_stagec},
    {"NumPy": on_numpy, "PyTorch": on_pytorch},
    rounds=5,
    mean_target=1.5,
    is_survey=True,
)
