"""Sends numbered random programs through every path, and compares each with NumPy.

`python -m tests.stress.paths 17` repeats program 17, and `17 20` those from 17 to 19.
"""

import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

import stagec
from stagec import Dim, Tensor, compilation, vmap
from stagec import functional as F
from stagec.graph import transforms
from stagec.ir.locations import shareable_text
from stagec.onnx import to_model
from stagec.runtime.target import VECTOR_LEVELS, host_target
from tests.gpu.harness import GPU, run_on, simulated_gpus
from tests.onnx.exporting import run_onnx
from tests.random_programs.batches import batch_of, looped, specs_of
from tests.random_programs.checking import assert_agree, tolerance_of
from tests.random_programs.drawing import LARGEST_FLOAT, random_program
from tests.random_programs.graphs import PREPARATIONS, graph_of, without_writes
from tests.random_programs.layers import weight_values, weights_of
from tests.stress.guards import AT_END, AT_START

#: The share of programs whose shapes reach the kernels' blocks and split reductions.
_LARGE_SHARE = 0.025
#: Every so many programs, one has sizes from data.
_LATE_PERIOD = 4
#: The most steps of a program, besides those of its bodies. Compiling them takes most of the time.
_LENGTHS = [4, 4, 6, 10]


class LazyFunctions:
    """F for tensors outside a capture, where a weight is a tensor like any other."""

    def __getattr__(self, name):
        return getattr(F, name)

    def constant_external(self, name, type):
        return Tensor(weight_values(type.dtype.dtype, type.shape))


def outcome(run, arrays):
    """The outputs, then what the buffer holds."""
    return [*map(np.asarray, run(*arrays)), np.asarray(arrays[-1])]


def assert_right(program, results):
    expected = outcome(partial(program.run, np), program.arguments())
    assert_agree(results, expected, tolerance_of(program), "against NumPy")


def guarded_outcome(makers, arguments):
    """The outcome of each callable that `makers` give, which must be the same bits every way."""
    outcomes = []
    for guards in (AT_END, AT_START):
        with guards.active():
            outcomes += [outcome(make(), [*map(guards.copy, arguments())]) for make in makers]
    bits = [[array.tobytes() for array in arrays] for arrays in outcomes]
    assert all(each == bits[0] for each in bits), [bits.index(each) for each in bits]
    return outcomes[0]


def compiled(program, random):
    """Compiled, then through MLIR's text or bytecode, and through an artifact."""
    stage = compilation.stage(partial(program.run, F), allow_subgraphs=random.random() < 0.8)
    staged = stage(*program.specs())
    weights = weights_of(staged)
    with tempfile.TemporaryDirectory() as folder:
        module = Path(folder, random.choice(["saved.mlir", "saved.mlirbc"]))
        artifact, holds_weights = Path(folder, "saved.stagec"), random.random() < 0.5
        staged.save(module)
        parsed = compilation.parse(module)
        assert str(parsed) == shareable_text(str(staged))
        staged.compile(weights).export(artifact, weights=holds_weights)
        makers = [
            lambda: staged.compile(weights),
            lambda: parsed.compile(weights),
            lambda: stagec.load(artifact, None if holds_weights else weights),
        ]
        assert_right(program, guarded_outcome(makers, program.arguments))


def _without_writes_in_scans(steps):
    """Outside a capture a scan's step is still traced, and cannot write a tensor from outside."""
    rewrite = {"scan_body": without_writes}
    return tuple(
        replace(step, body=rewrite.get(step.name, _without_writes_in_scans)(step.body))
        for step in steps
    )


def _exported(graph, opset):
    """Random numbers and some scatters have a form only from opset 18 on."""
    try:
        return to_model(graph, opset_version=opset)
    except stagec.UnsupportedError as error:
        if not (0 < opset < 18 and "opset 18" in str(error)):
            raise
    return to_model(graph, opset_version=18)


def lazy(program, random):
    program = replace(program, steps=_without_writes_in_scans(program.steps))
    with random.choice([AT_END, AT_START]).active():
        tensors = [Tensor(array) for array in program.arguments()]
        outputs = program.run(LazyFunctions(), *tensors)
        stagec.realize(*outputs)
        assert_right(program, [*map(np.asarray, outputs), np.asarray(tensors[-1])])


def mapped(program, random):
    """The first example is the program's own. A batch whose floats grow too large is cut to it."""
    axes = (*random.choices([0, 0, 1, -1, None], k=2), random.choice([0, 0, 1, -1]))
    for size in (random.choice([3, 2]), 1):
        expected, largest = looped(program, batch_of(program, axes, size), axes, size)
        if largest <= LARGEST_FLOAT:
            break
    specs = specs_of(program, axes, random.choice([Dim("batch"), size]))
    staged = compilation.stage(vmap(partial(program.run, F), axes))(*specs)
    make = partial(staged.compile, weights_of(staged))
    results = guarded_outcome([make], partial(batch_of, program, axes, size))
    assert_agree(results, expected, 2e-5 * largest, "against NumPy")


def through_onnx(program, random):
    program = replace(program, steps=without_writes(program.steps))
    graph = graph_of(program)
    random.choice(list(PREPARATIONS.values()))(graph)
    model = _exported(graph, random.choice([0, *range(13, 29)]))
    with random.choice([AT_END, AT_START]).active() as guards:
        loaded = stagec.onnx.load(model)
        loaded.finalize()
        arrays = [*map(guards.copy, program.arguments())]
        assert_right(program, outcome(lambda *inputs: loaded.run(inputs), arrays))


def in_onnx_runtime(program, random):
    program = replace(program, steps=without_writes(program.steps))
    graph = graph_of(program)
    random.choice(list(PREPARATIONS.values()))(graph)
    model = _exported(graph, random.choice([13, 18, 23]))
    assert_right(program, outcome(lambda *inputs: run_onnx(model, inputs), program.arguments()))


def as_model_graph(program, random):
    program = replace(program, steps=without_writes(program.steps))
    graph = graph_of(program)
    graph.optimize([transforms.inline_calls] if random.random() < 0.5 else [])
    random.choice(list(PREPARATIONS.values()))(graph)
    graph.finalize()
    assert_right(program, outcome(lambda *inputs: graph.run(inputs), program.arguments()))


def on_simulated_gpu(program, random):
    """The simulator has guards and poison of its own. `make test-gpu` is where `ptxas` judges."""
    function, specs = partial(program.run, F), program.specs()
    weights = weights_of(compilation.stage(function)(*specs))
    with simulated_gpus(1, assemble=False, arch=random.choice(["sm_80", "sm_89", "sm_90"])):
        results = run_on(GPU, function, *program.arguments(), specs=specs, weights=weights)
    assert_right(program, results)


@contextmanager
def vectors_of(level):
    target = host_target().with_vectors_of(level)
    with mock.patch("stagec.runtime.target.host_target", lambda: target):
        yield


PATHS = [compiled, lazy, mapped, through_onnx, on_simulated_gpu]
LATE_PATHS = [compiled, lazy, as_model_graph, in_onnx_runtime, on_simulated_gpu]


def check(number):
    """Whether the program passes. Its paths take the vector levels in turn, so it meets all."""
    random = Random(number)
    is_large, is_late = random.random() < _LARGE_SHARE, number % _LATE_PERIOD == 0
    program = random_program(random, is_large, random.choice(_LENGTHS), is_late)
    levels, passes = list(VECTOR_LEVELS), True
    stagec.cache.clear()
    for turn, path in enumerate(LATE_PATHS if is_late else PATHS, start=number):
        level = levels[turn % len(levels)]
        print(f"program {number}, {path.__name__}, {level}", flush=True)
        try:
            with vectors_of(level):
                path(program, Random(f"{number} {path.__name__}"))
        except Exception:
            print(f"FAILED: program {number}, {path.__name__}", program, traceback.format_exc())
            passes = False
    return passes


def main(first, end=None):
    with tempfile.TemporaryDirectory() as folder:
        stagec.set_cache_dir(folder)
        failed = [number for number in range(first, end or first + 1) if not check(number)]
    return f"These programs failed: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
