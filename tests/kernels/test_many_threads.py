"""Every heavy kernel has work for 64 threads, and how it is shared out changes no result."""

import numpy as np
import pytest

from stagec import compilation, nn
from stagec import functional as F
from stagec.compiler import driver
from stagec.compiler.codegen.cpu.host import module as host
from stagec.compiler.codegen.cpu.kernel import THREADS
from stagec.compiler.schedule.launches import LinkageTables
from stagec.ir import dims
from stagec.runtime.target import named_target
from tests.kernels import heavy
from tests.kernels.harness import Compiled, is_the_same_with_any_threads, normal
from tests.kernels.test_contractions import weight

pytestmark = pytest.mark.cpu_only


def tasks_of_the_main_kernel(staged, level, threads, monkeypatch):
    """The main kernel has the most arithmetic, or else the most traffic."""
    kernels, emit_kernel = [], host.emit_kernel

    def recording(unit, name, graph, *rest):
        emitted = emit_kernel(unit, name, graph, *rest)
        work = LinkageTables().work_of(graph)
        tasks = dims.substitute(emitted.tasks, {THREADS.name: threads})
        kernels.append((work.flops, work.bytes, tasks))
        return emitted

    monkeypatch.setattr(host, "emit_kernel", recording)
    driver.lower_to(staged._program, "codegen", named_target(level))
    return max(kernels)[2]


@pytest.mark.any_host
@pytest.mark.parametrize("level", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", heavy.CASES)
def test_a_heavy_kernel_has_tasks_for_64_threads(name, level, monkeypatch):
    assert tasks_of_the_main_kernel(heavy.staged(name), level, 64, monkeypatch) >= 64


@pytest.mark.any_host
def test_few_blocks_of_columns_are_shared_evenly(monkeypatch):
    staged = compilation.stage(nn.Linear(1536, 576))(normal(16, 1536))
    assert tasks_of_the_main_kernel(staged, "x86-64-v3", 2, monkeypatch) == 10


def test_the_thread_count_changes_no_bit_of_a_product():
    weights = {"w": normal(400, 200), "filters": normal(96, 32, 3, 3)}
    weights["filters"][70, 0, 0, 0] = np.inf  # Its neighbors must not follow it to the direct sum.

    def products(x, y, images):
        w, filters = (weight(*item) for item in weights.items())
        return x @ w, x @ y, F.conv2d(images, filters), F.conv2d(images, filters, stride=2)

    run = Compiled(products, ["n", 400], [400, "m"], [1, 32, 20, 22], weights=weights)
    for rows in (1, 7, 131):
        arrays = normal(rows, 400), normal(400, 203), normal(1, 32, 20, 22)
        assert is_the_same_with_any_threads(run, *arrays)
