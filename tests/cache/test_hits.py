"""A hit gives the same code, and speaks of the program that asked for it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stagec
from stagec import TensorType, cache, compilation
from stagec import functional as F
from stagec.compilation import as_subgraph
from stagec.compiler.cache import memory

X = np.arange(4, dtype=np.float32)


def adding(number):
    return compilation.compile(lambda x: x + number)(X)


def line_of(fn, offset):
    return __file__, fn.__code__.co_firstlineno + offset


def test_each_callable_has_its_own_stats():
    first, second = adding(1), adding(1)
    assert (first.stats.cache_hit, second.stats.cache_hit) == (False, True)
    assert "codegen" in first.stats.times
    assert list(second.stats.times) == ["cache"]
    assert len({first.stats, second.stats}) == 2
    assert second.assembly() == first.assembly()
    assert cache.info()[:2] == (1, 1)
    assert cache.info().bytes > 0


def test_clearing_empties_both_levels_and_is_heard(monkeypatch):
    monkeypatch.setattr(memory, "_listeners", [])
    run, table = adding(1), {"a faster": "table"}
    cache.memory.on_clear(table.clear)
    cache.memory.count_hit()
    assert cache.info().hits == 1
    cache.clear()
    assert (cache.info(), table) == ((0, 0, 0, 0, 0), {})
    assert not adding(1).stats.cache_hit
    np.testing.assert_array_equal(run(X), X + 1)


def test_a_hit_has_its_own_structure_and_captured_weights():
    ones, twos = np.ones((4, 400), np.float32), np.full((4, 400), 2, np.float32)
    first = compilation.compile(lambda x: x @ ones)(X)
    second = compilation.compile(lambda given: {"y": given["x"] @ twos})({"x": X})
    assert second.stats.cache_hit
    assert (first(X)[0].item(), second({"x": X})["y"][0].item()) == (6, 12)


@pytest.mark.parametrize("level", ["memory", "disk"])
def test_errors_and_profiles_name_this_programs_lines_and_bodies(level):
    def on_one_line(x, y, i, j):
        return F.take(x, i), F.take(y, j), x + y

    def spread_out(x, y, i, j):
        first = F.take(x, i)
        second = F.take(y, j)
        return first, second, x + y

    specs = *(TensorType("float32", [dim]) for dim in "nm"), *[TensorType("int64", [1])] * 2
    compilation.compile(as_subgraph(on_one_line, name="first"))(*specs)
    if level == "disk":
        memory.clear()
    run = compilation.compile(as_subgraph(spread_out, name="second"), name="main")(*specs)
    assert run.stats.cache_hit
    good, bad = np.array([0]), np.array([9])
    for offset, arguments in enumerate([(X, bad, good), (X, good, bad), (X[:2], good, good)], 1):
        with pytest.raises((stagec.OutOfRangeError, stagec.ShapeError)) as caught:
            run(X, *arguments)
        assert caught.value.location == line_of(spread_out, offset)
    assert "_second" in run.assembly()
    assert "_first" not in run.assembly()
    kernels = run.profile(X, X, good, good).kernels
    assert {kernel.body for kernel in kernels} == {"second"}
    assert {kernel.location for kernel in kernels} == {line_of(spread_out, i) for i in (1, 2, 3)}


def test_a_cached_program_is_still_dumped(tmp_path, monkeypatch):
    adding(1)
    monkeypatch.setenv("STAGEC_DUMP_DIR", str(tmp_path / "dumps"))
    assert not adding(1).stats.cache_hit
    (dump,) = tmp_path.glob("dumps/*/00-stage.mlir")
    assert __file__ in dump.read_text()


def test_threads_that_ask_at_once_compile_once():
    together = threading.Barrier(6)

    def ask(_):
        staged = compilation.stage(lambda x: x * 3)(X)
        together.wait()
        return staged.compile()(X).tolist()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(ask, range(6))) == [[0, 3, 6, 9]] * 6
    assert cache.info()[:2] == (5, 1)


def test_memory_keeps_the_programs_that_were_used_last(monkeypatch):
    monkeypatch.setenv("STAGEC_CACHE_PROGRAMS", "2")
    monkeypatch.setenv("STAGEC_CACHE_BYTES", "0")
    hits = [adding(number).stats.cache_hit for number in (1, 2, 1, 3, 1, 2)]
    assert hits == [False, False, True, False, True, False]
    assert (cache.info().programs, cache.info().entries) == (2, 0)


def test_the_code_of_dropped_programs_is_unmapped(monkeypatch):
    monkeypatch.setenv("STAGEC_CACHE_PROGRAMS", "2")
    libraries = [weakref.ref(adding(n)._program.executable.code.library) for n in range(1, 7)]
    gc.collect()
    assert [library() is not None for library in libraries] == [False] * 4 + [True] * 2


def test_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("STAGEC_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert stagec.get_cache_dir() == tmp_path / ".cache/stagec"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert stagec.get_cache_dir() == tmp_path / "stagec"
    for name, value in {"dir": tmp_path / "other", "bytes": 0, "programs": 7}.items():
        read, write = getattr(stagec, f"get_cache_{name}"), getattr(stagec, f"set_cache_{name}")
        default = read()
        write(value)
        assert read() == value
        write(None)
        assert read() == default
        with pytest.raises(stagec.InvalidValueError):
            write(-1)
    assert stagec.get_cache_programs() == 128
    monkeypatch.setenv("STAGEC_CACHE_BYTES", "lots")
    with pytest.raises(stagec.InvalidValueError, match="STAGEC_CACHE_BYTES"):
        adding(1)
