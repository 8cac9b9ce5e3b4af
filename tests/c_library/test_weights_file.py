"""A library accepts only its own weights file, whole and unchanged."""

import os
from pathlib import Path

import numpy as np
import pytest

from stagec import compilation, nn
from tests.c_library.harness import Failed, Library, assert_same_bits
from tests.deploying import model
from tests.helpers import sample


@pytest.fixture
def copy(library, tmp_path):
    (path := tmp_path / "copy.weights").write_bytes(library.weights.read_bytes())
    return path


def flip(path, position, bits=1):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ bits]), position)


def mappings_of(path):
    return Path("/proc/self/maps").read_text().count(str(path))


def test_what_is_no_weights_file_is_named(library, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in [
        (tmp_path / "100%s", "100%s' cannot be opened: No such file"),
        (tmp_path, "cannot be read: Is a directory"),
        (tmp_path / "pipe", "cannot be read"),
        (library.weights.with_suffix(".o"), "is not a weights file"),
    ]:
        with pytest.raises(Failed, match=message):
            library.open(path)


def test_a_file_of_another_length_is_refused(library, copy):
    length = copy.stat().st_size
    for wrong in (length + 1, length - 1, 64, 63, 5, 0):
        os.truncate(copy, wrong)
        cause = "is cut short" if wrong < length else "is damaged"
        with pytest.raises(Failed, match=f"{cause}: it has {wrong} .*{length}"):
            library.open(copy)
    assert mappings_of(copy) == 0


def test_any_flipped_bit_is_found(library, copy):
    length, files = copy.stat().st_size, len(os.listdir("/proc/self/fd"))
    for position in [*range(8, 200), *range(200, length, 97), length - 1]:
        flip(copy, position, bits := 1 << position % 8)
        with pytest.raises(Failed, match="damaged"):
            library.open(copy, threads=1)
        flip(copy, position, bits)
    assert (mappings_of(copy), len(os.listdir("/proc/self/fd"))) == (0, files)


@pytest.mark.parametrize("damage", [np.negative, lambda x: x[::-1], lambda x: np.roll(x, 32)])
def test_regular_damage_does_not_cancel_out(library, copy, damage):
    floats = np.memmap(copy, np.float32, offset=64)
    floats[:2048] = damage(floats[:2048].copy())
    with pytest.raises(Failed, match="the checksum of its bytes from 64 to"):
        library.open(copy)


def test_the_file_of_another_export_is_refused(run, library, tmp_path):
    run.bind(model.OTHER_WEIGHTS).export_c(tmp_path, "other")
    with pytest.raises(Failed, match="belongs to another export of this model"):
        library.open(tmp_path / "other.weights")
    compilation.compile(lambda x: x)(sample(1)).export_c(tmp_path, "other")
    with pytest.raises(Failed, match="belongs to another model"):
        library.open(tmp_path / "other.weights")


def test_sessions_share_one_mapping(library, copy):
    with library.open(copy) as first, library.open():
        with library.open(copy):
            assert mappings_of(copy) == 1
        model.check(model.Result(*first(model.TOKENS)))
    assert mappings_of(copy) == 0


def test_a_run_finds_that_its_file_was_overwritten(run, library, copy):
    contents = copy.read_bytes()
    with library.open(copy) as session:
        copy.write_bytes(contents[:100])
        with pytest.raises(Failed, match="is cut short"):
            session(model.TOKENS)
        copy.write_bytes(contents[:100].ljust(len(contents), b"\xff"))
        with pytest.raises(Failed, match="is damaged"):
            session(model.TOKENS)
        copy.write_bytes(contents)
        copy.unlink()
        assert_same_bits(session(model.TOKENS), model.call(run))


@pytest.mark.sweep
def test_every_chunk_of_a_large_file_is_checked(tmp_path):
    weights = {"weight": sample(1300, 1300)}
    run = compilation.compile(nn.Linear(1300, 1300, bias=False), weights)(sample(8, 1300))
    library = Library(run, tmp_path)
    for start in range(64, library.weights.stat().st_size, 2 << 20):
        flip(library.weights, start + 1000)
        with pytest.raises(Failed, match=f"its bytes from {start} to"):
            library.open()
        flip(library.weights, start + 1000)
    with library.open() as session:
        assert_same_bits(session(sample(8, 1300)), run(sample(8, 1300)))
