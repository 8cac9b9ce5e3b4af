"""Extension ops on a GPU."""

import pickle

import numpy as np
import pytest

from stagec import StagecError, TensorType, UnsupportedError, compilation
from stagec import functional as F
from stagec.extension import apply, check
from tests.extension.ops import Best, Fir, Positive, Unary, fir, snake, times
from tests.gpu.harness import GPU, compare
from tests.helpers import assert_close, sample


def spec(*shape):
    return TensorType("float32", shape, GPU)


@pytest.mark.quick
def test_an_elemental_rule_fuses_and_a_whole_kernel_runs():
    a, b = sample(20, 16), sample(16, 24)
    assert (
        compilation.compile(lambda a, b: snake(a @ b))(spec(20, 16), spec(16, 24)).stats.kernels
        == 1
    )
    compare(lambda a, b: fir(snake(a @ b), b[:3, 0]), a, b)


def test_check_covers_the_gpu_and_a_cpu_kernel_gives_way_to_the_expansion():
    assert check(Fir(), spec("rows", 300), spec(3))[-1].startswith("gpu_kernel on")
    compare(lambda a: apply(Best(), [a, a]), sample(5, 7), symbolic=True)


def test_a_block_shares_memory_and_reduces():
    class Centered(Unary):
        family_id = "tests.centered.v1"

        def gpu_kernel(self, k, x, y):
            row, thread = k.blocks(x.shape[0], threads=64)
            stage = k.shared("float32", 64)
            stage[thread] = k.reduce_lanes(x.load((row, 2 * thread), 2), k.add)
            k.barrier()
            mean = k.reduce_block(stage[63 - thread], k.add) / 128
            y.store((row, 2 * thread), x.load((row, 2 * thread), 2) - mean)

    x = sample(3, 128)
    run = compilation.compile(lambda x: apply(Centered(), [x])[0])(spec("rows", 128))
    assert_close(run(x).to_numpy(), x - x.mean(1, keepdims=True))
    with pytest.raises(UnsupportedError, match="cannot run on the CPU: it has gpu_kernel"):
        compilation.compile(lambda x: apply(Centered(), [x]))(x)


def test_a_kernel_without_a_grid_is_refused():
    class Gridless(Unary):
        family_id = "tests.gridless.v1"

        def gpu_kernel(self, k, x, y):
            y[0] = x[0]

    with pytest.raises(StagecError, match=r"gridless\.v1.*blocks\(\)"):
        compilation.compile(lambda x: apply(Gridless(), [x]))(spec(1))


@pytest.mark.quick
def test_a_host_reference_runs_only_on_request():
    with pytest.raises(UnsupportedError, match=r"times\.v1.*using='host_reference'"):
        compilation.compile(lambda x: times(x))(spec(3))

    def model(x):
        (y,) = apply(Positive(), [x + 1], using="host_reference")
        return F.while_loop(lambda y: y[0] < 9, lambda y: times(y, using="host_reference"), y) - 1

    run = pickle.loads(pickle.dumps(compilation.compile(model)(spec("n"))))
    x = np.array([1, 2], np.float32)
    with pytest.raises(ZeroDivisionError, match=r"positive\.v1"):
        run(-x)
    assert run(x).tolist() == run(x).tolist() == [15, 23]
    assert [event.name for event in run.profile(x).events].count("tests.times.v1") == 3
