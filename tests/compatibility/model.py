"""The program in the files under `stored/`. What it computes must never change.

When a format gets a new version, `python -m tests.compatibility.model` adds files of that version.
It overwrites none.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import stagec
from stagec import BufferType, Dim, TensorType, compilation
from stagec import functional as F
from stagec.extension import apply
from stagec.ir.mlir import dialect, to_mlir, to_text
from stagec.runtime.artifacts import container
from tests.dialect.programs import PROGRAMS
from tests.extension.ops import Times

STORED = Path(__file__).with_name("stored")
WIDTH, STEPS = 16, 3
_TARGETS = "x86-64", "sm_80"


def _numbers(start, *shape):
    """The same in every version of NumPy, as random ones need not be."""
    return np.sin(np.arange(np.prod(shape)) ** 2 + start).reshape(shape).astype(np.float32)


TABLE = _numbers(0, 20, WIDTH)
WEIGHTS = {f"layers.{i}.w": _numbers(i + 1, WIDTH, WIDTH) / 4 for i in range(2)}
OTHER_WEIGHTS = {name: -weight for name, weight in WEIGHTS.items()}
TOKENS = np.arange(300) ** 2 % 20


class Result(NamedTuple):
    y: object
    count: object


def layer(x):
    w = F.constant_external("w", TensorType("float32", [WIDTH, WIDTH]), is_placeholder=True)
    heads = (F.rms_norm(x) @ w)[None, None]
    return x + F.attention(heads, heads, heads, causal=True)[0, 0]


def model(batch, total, *, scale):
    """It has one of each thing that a file must hold."""
    x = F.take(F.asarray(TABLE), batch["tokens"], axis=0)
    for number in range(2):
        x = compilation.as_subgraph(layer, prefix=f"layers.{number}.")(x)
    _, x = F.while_loop(lambda s: s[0] < STEPS, lambda s: (s[0] + 1, F.tanh(s[1])), (0, x))
    x = F.cond(x.shape[0] > 1, lambda x: x * scale, F.negative, x)
    total += x.mean(0)
    (y,) = apply(Times(2.0), [x[::2]], using="host_reference")
    return Result(y, x.shape[0])


def expected(weights):
    """The result's `y`, and what is added to `total`."""
    x = TABLE[TOKENS].astype(np.float64)
    for w in weights.values():
        h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w
        powers = np.tril(np.exp(h @ h.T / np.sqrt(WIDTH)))
        x = x + powers / powers.sum(-1, keepdims=True) @ h
    for _ in range(STEPS):
        x = np.tanh(x)
    return x[::2], x.mean(0) / 2


def check(run, weights=WEIGHTS):
    total = stagec.Tensor(np.ones(WIDTH, np.float32), device=run.device)
    result = run({"tokens": TOKENS}, total, scale=0.5)
    y, added = expected(weights)
    assert result.count == len(TOKENS)
    np.testing.assert_allclose(result.y, y, rtol=0, atol=1e-4)
    np.testing.assert_allclose(total, 1 + added, rtol=0, atol=1e-4)


def halving(x, activation):
    """Its static object and the long size of its result each need version 3 of artifacts."""
    for _ in range(5):
        x = x[: x.shape[0] // 2 + x.shape[0] // 3]
    return activation(x)


class Doubling:
    def __call__(self, x):
        return x * 2


def export_halving(path):
    staged = compilation.stage(halving)(TensorType("float32", ["n"]), Doubling())
    staged.compile().export(path, target="x86-64")


def selecting(x, limit):
    """Its sizes depend on data. They pass through a body, a branch and a loop that grows."""
    kept = compilation.as_subgraph(lambda x: x[x > 0])(x)
    kept = F.cond(kept.shape[0] > 0, lambda: kept, lambda: x[:1])
    longer = F.while_loop(lambda x: x.shape[0] < limit, lambda x: F.concat([x, x]), kept)
    return F.sum(longer), longer, F.arange(limit)


def check_selecting(run):
    for x, limit, longer in [([1, -2, 3], 3, [1, 3, 1, 3]), ([-5, 0], 0, [-5])]:
        results = run(np.float32(x), limit)
        assert [y.tolist() for y in results] == [sum(longer), longer, list(range(limit))]


def export_selecting(target, path):
    specs = TensorType("float32", [Dim("n", min=1)]), TensorType("int64", [])
    compilation.compile(selecting)(*specs).export(path, target=target)


def writers():
    """What writes each file of today's versions, by the file's name."""
    specs = {"tokens": TensorType("int64", [Dim("n", min=1)])}, BufferType("float32", [WIDTH])
    staged = compilation.stage(model)(*specs, scale=0.5)

    def export(target, path):
        staged.compile(WEIGHTS).export(path, target=target)

    def print_module(program, path):
        path.write_text(to_text(to_mlir(program())))

    modules, artifacts = dialect.FORMAT_VERSION, container.FORMAT_VERSION
    return {
        **{f"model.{modules}.{suffix}": staged.save for suffix in ("mlir", "mlirbc")},
        **{f"{t}.{artifacts}.stagec": partial(export, t) for t in _TARGETS},
        f"halving.{artifacts}.stagec": export_halving,
        **{f"selecting.{t}.{artifacts}.stagec": partial(export_selecting, t) for t in _TARGETS},
        **{f"ops/{p.__name__}.{modules}.mlir": partial(print_module, p) for p in PROGRAMS},
    }


if __name__ == "__main__":
    module = {"__name__": "model", "__file__": __file__}
    exec(compile(Path(__file__).read_text(), "model.py", "exec"), module)  # So no folder is stored.
    for name, write in module["writers"]().items():
        if not (STORED / name).exists():
            write(STORED / name)
