"""Memory that cannot be had is an error, also where the system would promise it."""

import math

import numpy as np
import pytest

import stagec
from stagec import Dim, OutOfMemoryError, Tensor, TensorType, compilation
from stagec import functional as F
from stagec.runtime.arrays import memory
from stagec.support.system import available_bytes

MIB = 2**20
MEMINFO = "MemTotal: 900 kB\nMemAvailable:   100 kB\nSwapFree:  {} kB"
VERSION_1 = {"memory/a/memory.limit_in_bytes": "900", "memory/a/memory.stat": "total_rss 600"}
VERSION_2 = {"a/memory.max": "900", "a/memory.stat": "anon 600", "a/b/memory.max": "max"}


@pytest.mark.parametrize(
    ("files", "room"),
    [
        ({"meminfo": ""}, math.inf),
        ({}, 102400),
        ({"meminfo": MEMINFO.format(1)}, 103424),
        (VERSION_2, 300),
        (VERSION_2 | {"a/memory.stat": "anon 901"}, 0),
        (VERSION_2 | {"a/memory.stat": "anon 500\nfile 300\nshmem 20\nanon_thp 9"}, 380),
        (VERSION_2 | {"a/memory.stat": ""}, 900),
        (VERSION_2 | {"meminfo": MEMINFO.format(1)}, 1324),
        (VERSION_2 | {"meminfo": MEMINFO.format(1), "a/memory.swap.max": "0"}, 300),
        (VERSION_1 | {"memory/a/memory.stat": "rss 1\ntotal_rss 7\ntotal_shmem 3"}, 890),
        (VERSION_1 | {"meminfo": MEMINFO.format(1)}, 1324),
        (
            VERSION_1
            | {"meminfo": MEMINFO.format(1), "memory/a/memory.memsw.limit_in_bytes": "950"},
            350,
        ),
        (VERSION_1 | {"self": "4:cpu,cpuacct:/b\n3:memory:/a\n0::/c"}, 300),
        (VERSION_1 | {"self": "4:cpu,cpuacct:/a\n3:memory:/b\n0::/a"}, 102400),
        ({"memory/memory.limit_in_bytes": "9223372036854771712"}, 102400),
    ],
)
def test_the_room_that_the_system_leaves(tmp_path, files, room):
    for name, text in ({"self": "0::/a/b", "meminfo": MEMINFO.format(0)} | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_bytes(tmp_path, tmp_path / "self", tmp_path / "meminfo") == room


def stretched(mebibytes):
    """A float32 vector of this size that takes no memory."""
    return np.broadcast_to(np.float32(1), [mebibytes * MIB // 4])


def with_weight(array):
    def total():
        return F.constant_external("w", TensorType(array.dtype, array.shape))

    return compilation.compile(total, {"w": array})()


def ramp(mebibytes):
    return F.arange(mebibytes * MIB // 4, dtype="int32")


REQUESTS = {
    "zeros": lambda: Tensor.zeros([50 * MIB])._memory(),
    "copy": lambda: Tensor(stretched(200)),
    "conversion": lambda: Tensor(stretched(60), "float64"),
    "range": lambda: Tensor(range(50 * MIB)),
    "repeated rows": lambda: Tensor([[0.5] * 8192] * 8192),
    "list": lambda: Tensor.from_dlpack(stretched(50)).tolist(),
    "repeat": lambda: F.repeat(Tensor([1, 2]), [1, 50 * MIB]),
    "weight": lambda: with_weight(stretched(200)),
    "argument": lambda: stagec.jit(F.sum)(stretched(200)),
    "working memory": lambda: F.cumulative_sum(ramp(200))[-1].item(),
    "results together": lambda: stagec.realize(ramp(60) + 1, ramp(60) + 2),
    "result and working memory": lambda: stagec.jit(lambda: F.cumulative_sum(ramp(60))[::-1])(),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", REQUESTS)
def test_more_than_the_system_has_left_is_refused(monkeypatch, name):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100 * MIB)
    with pytest.raises(OutOfMemoryError, match="104,857,600 are left"):
        REQUESTS[name]()


@pytest.mark.cpu_only
def test_each_large_call_asks_for_room_and_no_small_one(monkeypatch):
    def spread(x):
        return [F.broadcast_to(x, [10 * MIB, x.shape[0]]) + number for number in (1, 2)]

    run = compilation.compile(spread)(TensorType("float32", [Dim("n")]))
    one, none = np.ones(1, np.float32), np.ones(0, np.float32)
    run(one)
    monkeypatch.setattr(memory, "available_bytes", lambda: 0)
    with pytest.raises(OutOfMemoryError, match="the results of a run"):
        run(one)
    assert run(none)[0].shape == (10 * MIB, 0)


def test_an_index_whose_factor_is_beyond_int64_is_refused():
    def spread(x):
        return F.broadcast_to(x, [8, x.shape[0] * 2**61, x.shape[0]])[::-1] + 1

    with pytest.raises(stagec.ShapeError, match="does not fit in 64 bits"):
        compilation.compile(spread)(TensorType("float32", ["n"]))


@pytest.mark.parametrize("read", [compilation.parse, stagec.load, stagec.load_weights])
def test_a_file_that_memory_cannot_hold(monkeypatch, tmp_path, read):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(200 * MIB)
    monkeypatch.setattr(memory, "available_bytes", lambda: 100 * MIB)
    with pytest.raises(OutOfMemoryError, match="209,715,200 bytes"):
        read(tmp_path / "large.json")


def test_a_control_group_may_have_any_name(tmp_path):
    (tmp_path / "self").write_bytes(b"0::/\xff\n")
    (tmp_path / "meminfo").write_text("MemAvailable: 2 kB\n")
    assert available_bytes(tmp_path, tmp_path / "self", tmp_path / "meminfo") == 2048
