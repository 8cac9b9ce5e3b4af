"""The folder: other processes, damage, trust and eviction."""

import errno
import os
import signal
import stat

import numpy as np
import pytest

from stagec import cache, compilation
from stagec.compiler.cache import disk, memory
from stagec.compiler.cache.lookup import executable_for
from stagec.runtime.artifacts import container
from stagec.runtime.target import named_target
from tests.processes import WITHOUT_MLIR, output_of, run_python, start

X = np.arange(4, dtype=np.float32)
ADDING = """
import numpy as np, stagec
x = np.arange(4, dtype=np.float32)
run = stagec.compilation.compile(lambda x: x + 1)(x)
assert run(x).tolist() == [1, 2, 3, 4]
print(run.stats.cache_hit)
"""


def is_on_disk(number=1):
    """Compiles as a new process would, and checks the result."""
    memory.clear()
    run = compilation.compile(lambda x: x + number)(X)
    np.testing.assert_array_equal(run(X), X + number)
    return run.stats.cache_hit


def test_a_hit_in_a_new_process_needs_no_mlir(folder):
    assert not is_on_disk()
    assert run_python(WITHOUT_MLIR, ADDING, "assert 'ret' in run.assembly()") == "True"
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]


@pytest.mark.sweep
def test_eight_processes_on_one_key(folder):
    processes = [start(ADDING) for _ in range(8)]
    assert "False" in [output_of(process) for process in processes]
    assert len(list(folder.iterdir())) == 1
    assert is_on_disk()


def test_a_writer_that_is_killed_leaves_no_entry(folder):
    dying = """
import io, os, signal, stagec

class Dying(io.FileIO):
    def write(self, data):
        super().write(data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

stagec.compiler.cache.disk.open = Dying
"""
    with start(dying + ADDING) as process:
        assert process.wait() == -signal.SIGKILL
    (draft,) = folder.iterdir()
    assert draft.stat().st_size > 0
    os.utime(draft, (0, 0))
    assert [is_on_disk(), is_on_disk()] == [False, True]
    assert not draft.exists()


def test_a_damaged_entry_is_a_miss_and_is_replaced(folder):
    is_on_disk()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    places = [0, 8, 16, 24, 40, 100, len(whole) - 1]
    flipped = [whole[:i] + bytes([whole[i] ^ 2]) + whole[i + 1 :] for i in places]
    no_program = b"".join(container.pack(container.Contents({"key": entry.stem}, {})))
    for damaged in [b"", whole[:30], whole[:-1], whole + b"0", no_program, *flipped]:
        entry.write_bytes(damaged)
        assert not is_on_disk()
    assert is_on_disk()


def test_an_entry_of_another_program_or_cpu_is_a_miss(folder):
    is_on_disk(1)
    (entry,) = folder.iterdir()
    is_on_disk(2)
    executable_for(compilation.stage(lambda x: x + 1)(X)._program, named_target("x86-64-v4"))
    others = set(folder.iterdir()) - {entry}
    assert len(others) == 2
    for other in others:
        other.replace(entry)
        assert not is_on_disk(1)


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_can_write_to_is_not_used(folder, mode):
    is_on_disk(1)
    folder.chmod(mode)
    with pytest.warns(cache.CacheWarning, match="not trusted"):
        assert [is_on_disk(1), is_on_disk(2)] == [False, False]
    assert len(list(folder.iterdir())) == 1


def test_another_users_folder_is_not_used(monkeypatch):
    is_on_disk()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(cache.CacheWarning, match="not trusted"):
        assert not is_on_disk()


def test_only_a_private_regular_file_is_an_entry(folder, tmp_path):
    is_on_disk()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert not is_on_disk()
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert not is_on_disk()
    entry.unlink()
    os.mkfifo(entry)
    assert [is_on_disk(), is_on_disk()] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_is_a_warning(folder, monkeypatch, code):
    def refusing(file, mode, **options):
        if mode != "rb":
            raise OSError(code, os.strerror(code))
        return open(file, mode, **options)

    is_on_disk(1)
    monkeypatch.setattr(disk, "open", refusing, raising=False)
    with pytest.warns(cache.CacheWarning, match=os.strerror(code)):
        assert [is_on_disk(1), is_on_disk(2)] == [True, False]
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_place_of_the_folder_is_a_warning(folder):
    folder.write_text("")
    with pytest.warns(cache.CacheWarning):
        assert not is_on_disk()


def test_eviction_takes_the_entries_that_were_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("STAGEC_CACHE_BYTES", "3500")
    keys = [digit * 64 for digit in "01234"]
    for age, key in enumerate(keys[:3]):
        disk.write(key, [bytes(1000)])
        os.utime(folder / f"{key}.entry", (age, age))
    (folder / "notes.txt").write_text("Not the cache's. " * 1000)
    assert disk.read(keys[0]) == bytes(1000)
    disk.write(keys[3], [bytes(1000)])
    disk.write(keys[4], [bytes(3501)])
    assert [disk.read(key) is not None for key in keys] == [True, False, True, True, False]
    assert cache.info().bytes == 3000
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_an_entry_that_memory_cannot_hold_is_replaced(folder, monkeypatch):
    assert not is_on_disk()
    (entry,) = folder.iterdir()
    os.truncate(entry, 2**27)
    monkeypatch.setattr("stagec.runtime.arrays.memory.available_bytes", lambda: 2**26)
    assert disk.read(entry.stem) is None
    assert not is_on_disk()
    assert is_on_disk()


def test_an_entry_that_names_a_node_that_is_not_there(folder):
    assert not is_on_disk()
    (entry,) = folder.iterdir()
    contents = container.unpack(memoryview(entry.read_bytes()))
    contents.header["linkage"]["launches"][0]["location"]["line"] = 99
    entry.write_bytes(b"".join(container.pack(contents)))
    assert is_on_disk()
