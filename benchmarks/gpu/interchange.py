"""Checks DLPack against PyTorch and JAX on a real GPU: layouts, lifetimes and stream order."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.checking import GPU, Mismatch, Skipped, compare, load_case
from stagec import Tensor

#: About a tenth of a second of a GPU's clock, for which a stream is kept busy.
_BUSY_CYCLES = 200_000_000


def pytorch() -> Any:
    try:
        import torch
    except ImportError:
        raise Skipped("PyTorch is not installed") from None
    if not torch.cuda.is_available():
        raise Skipped("PyTorch sees no GPU")
    return torch


def _same(role: str, actual: Any, expected: Any) -> None:
    compare(role, actual.float().cpu().numpy(), expected.float().cpu().numpy())


def pytorch_layouts(bundle: Path) -> str:
    torch = pytorch()
    for dtype in ("float32", "bfloat16", "bool"):
        run, whole = load_case(bundle, f"sum-{dtype}"), torch.randn(40, 66, device="cuda")
        whole = whole > 0 if dtype == "bool" else whole.to(getattr(torch, dtype))
        views = {
            "dense": whole,
            "transposed": whole.T,
            "sliced": whole[1::2, 3:],
            "misaligned": whole.flatten()[1:2601].view(40, 65),
            "broadcast": whole[:1].expand(7, 66),
            "empty": whole[:0],
        }
        for layout, x in views.items():
            y = x.flip(0).contiguous()
            expected = x ^ y if dtype == "bool" else x + y
            _same(f"a {layout} {dtype} sum", torch.from_dlpack(run(x, y)), expected)
    return f"{len(views)} layouts of 3 dtypes"


def pytorch_sharing(bundle: Path) -> str:
    torch, accumulate = pytorch(), load_case(bundle, "accumulate")
    ours = Tensor(np.zeros((8, 8), np.float32), device=GPU)
    theirs = torch.from_dlpack(ours)
    theirs += 1
    accumulate(ours, theirs.clone())
    accumulate(theirs[:, ::2], np.ones((8, 4), np.float32))
    expected = np.tile(np.array([3, 2], np.float32), (8, 4))
    compare("a tensor that both have written", ours.to_numpy(), expected)
    del ours
    Tensor(np.full((8, 8), 9, np.float32), device=GPU)
    compare("an export that outlives its tensor", theirs.cpu().numpy(), expected)
    return "writes in both directions"


def pytorch_streams(bundle: Path) -> str:
    """Each side is made slow in turn, so that a missing wait gives a wrong value."""
    torch, run = pytorch(), load_case(bundle, "sum-float32")
    side, x = torch.cuda.Stream(), torch.zeros(512, 512, device="cuda")
    run(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(_BUSY_CYCLES)
        result = run(x.fill_(1), x)
    compare("a sum after a slow producer", result.to_numpy(), np.full((512, 512), 2, np.float32))

    ours = Tensor(np.full((512, 512), 3, np.float32), device=GPU)
    torch.cuda._sleep(_BUSY_CYCLES)
    result = run(ours, ours)
    with torch.cuda.stream(side):
        _same("a late result on another stream", torch.from_dlpack(result).clone(), 6 + 0 * x)

    torch.cuda._sleep(_BUSY_CYCLES)
    with torch.cuda.stream(side):
        result = run(torch.full_like(x, 4), x)
        torch.full_like(x, -1)  # It would take the memory of the argument, were that free.
        x.zero_()
    compare("a sum of dropped arrays", result.to_numpy(), np.full((512, 512), 5, np.float32))
    return "3 orders"


def jax_arrays(bundle: Path) -> str:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        import jax
    except ImportError:
        raise Skipped("JAX is not installed") from None
    if jax.default_backend() != "gpu":
        raise Skipped("JAX sees no GPU")
    for dtype in ("float32", "bfloat16"):
        x = jax.numpy.arange(600, dtype=dtype).reshape(20, 30)
        result = jax.numpy.from_dlpack(load_case(bundle, f"sum-{dtype}")(x, x * 2))
        if result.dtype != x.dtype or not (result == x + x * 2).all():
            raise Mismatch(f"a {dtype} sum differs from JAX's")
    return "2 dtypes"


CHECKS = {
    "dlpack-pytorch-layouts": pytorch_layouts,
    "dlpack-pytorch-sharing": pytorch_sharing,
    "dlpack-pytorch-streams": pytorch_streams,
    "dlpack-jax": jax_arrays,
}
