"""An extension op's kernel cannot reach memory that is not its own."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

from stagec import CPU, OutOfRangeError, StagecError, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.extension import CpuKernel, ExtensionOp, apply

TABLE = np.float32([1, 2, 3, 4])


def _masked(k, table, y, i, at):
    y[i] = k.reduce_lanes(table.load(at, 4, k.arange(4) == 2), k.add)


def _stored(k, table, y, i, at):
    with k.when(i == 0):
        y[at] = table[0]


def _tallied(k, table, y, i, at):
    """Reads memory of its own before it writes it, and asks for that in a loop."""
    with k.loop(0, 2):
        is_cpu = isinstance(k, CpuKernel)
        totals, own = (k.scratch("float32", 1), 0) if is_cpu else (k.shared("float32", 32), i % 32)
        totals[own] = totals[own] + table[at]
        y[i] = totals[own]


ACCESSES = {
    "scratch": _tallied,
    "element": lambda k, table, y, i, at: y.store(i, table[at]),
    "vector": lambda k, table, y, i, at: y.store(i, k.reduce_lanes(table.load(at, 2), k.add)),
    "masked": _masked,
    "inactive": lambda k, table, y, i, at: y.store(i, table.load(at, 1, at < 4)),
    "column": lambda k, table, y, i, at: y.store(i, table.reshape(2, 2)[0, at]),
    "reshaped": lambda k, table, y, i, at: y.store(i, table.reshape(table.shape[0] * 2)[at]),
    "store": _stored,
    "unchecked": lambda k, table, y, i, at: y.store(i, table.reshape(2, 2).unchecked()[0, at]),
}
#: For each access: indices that fit, what they give, one that does not, and the error's numbers.
CASES = [
    ("element", [3, 0], [4, 1], 9, (9, 4)),
    ("element", [3, 0], [4, 1], -1, (-1, 4)),
    ("vector", [2, 0], [7, 3], 3, (4, 4)),
    ("masked", [1, -2], [4, 1], 2, (4, 4)),
    ("inactive", [99, 1], [0, 2], -5, (-5, 4)),
    ("column", [1, 0], [2, 1], 2, (2, 2)),
    ("reshaped", [3, 0], [4, 1], 5, (5, 4)),
    ("scratch", [3, 0], [8, 2], 4, (4, 4)),
    ("store", [1, 1], [0, 1], 2**40, (2**40, 70)),
]


@dataclass(frozen=True)
class Lookup(ExtensionOp):
    access: str

    family_id = "tests.lookup.v1"
    input_count, output_count = 2, 1

    def infer_output_meta(self, dtypes, shapes):
        return [(dtypes[0], shapes[1])]

    def cpu_kernel(self, k, table, ids, y):
        (i,) = k.tasks(ids.shape[0])
        ACCESSES[self.access](k, table, y, i, ids[i])

    def gpu_kernel(self, k, table, ids, y):
        block, thread = k.blocks((ids.shape[0] + 31) // 32, threads=32)
        i = block * 32 + thread
        with k.when(i < k.index(ids.shape[0])):
            ACCESSES[self.access](k, table, y, i, ids[i])
        k.barrier()


def specs_on(device):
    return TensorType("float32", ["n"], device), TensorType("int64", ["m"], device)


def check_case(device, access, ids, expected, bad, numbers):
    def lookup(table, ids):
        return apply(Lookup(access), [table, ids])[0] * 1.5

    run = pickle.loads(pickle.dumps(compilation.compile(lookup)(*specs_on(device))))
    message = r"(?s)index {} is out of range for an axis of size {}\b.*test_bounds".format(*numbers)
    for _ in range(2):
        with pytest.raises(OutOfRangeError, match=message):
            run(TABLE, np.full(70, bad)).tolist()
        assert run(TABLE, np.array(ids)).tolist() == [1.5 * x for x in expected]


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_an_index_out_of_range_is_refused(case):
    check_case(CPU(), *case)


def test_the_author_may_opt_out():
    (y,) = apply(Lookup("unchecked"), [Tensor(TABLE), Tensor([3])])
    assert y.tolist() == [4]


def test_the_error_names_the_use_that_failed():
    def twice(table, ids):
        (first,) = apply(Lookup("element"), [table, ids])
        return apply(Lookup("element"), [table, F.astype(first, F.int64)])

    with pytest.raises(OutOfRangeError) as caught:
        compilation.compile(twice)(*specs_on(CPU()))(TABLE, np.array([3]))
    assert caught.value.location.line == twice.__code__.co_firstlineno + 2


def test_a_kernel_cannot_branch_on_a_size_that_is_open():
    class Branching(Lookup):
        family_id = "tests.branching.v1"

        def cpu_kernel(self, k, table, ids, y):
            y[0] = 1 if table.shape == ids.shape else 2

    with pytest.raises(StagecError, match="known only at the call"):
        compilation.compile(lambda *xs: apply(Branching(""), xs))(*specs_on(CPU()))
