"""Settings, and the number of cores that a process may use."""

import os

import pytest

from stagec.errors import InvalidValueError
from stagec.support import config
from stagec.support.system import usable_cores


@pytest.fixture(autouse=True)
def default_settings():
    config.set_num_threads(None)
    yield
    config.set_num_threads(None)
    config.set_dump_dir(None)


def test_python_overrides_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("STAGEC_NUM_THREADS", " 3 ")
    monkeypatch.setenv("STAGEC_DUMP_DIR", str(tmp_path))
    assert (config.get_num_threads(), config.get_dump_dir()) == (3, tmp_path)
    config.set_num_threads(5)
    config.set_dump_dir(tmp_path / "other")
    assert (config.get_num_threads(), config.get_dump_dir()) == (5, tmp_path / "other")


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, "2"])
def test_invalid_thread_count(count):
    with pytest.raises(InvalidValueError, match="thread count"):
        config.set_num_threads(count)


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_invalid_environment(monkeypatch, text):
    monkeypatch.setenv("STAGEC_NUM_THREADS", text)
    with pytest.raises(InvalidValueError, match="STAGEC_NUM_THREADS"):
        config.get_num_threads()


@pytest.mark.parametrize(
    ("text", "count"), [("1", 1), (" 4, 2", 4), ("9999", 1024), ("", 8), ("0", 8), ("all", 8)]
)
def test_openmps_variable_is_followed(monkeypatch, text, count):
    monkeypatch.setattr(config, "usable_cores", lambda: 8)
    monkeypatch.delenv("STAGEC_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert (config.get_num_threads(), config.threads_for_a_run()) == (count, min(count, 8))
    monkeypatch.setenv("STAGEC_NUM_THREADS", "3")
    assert config.get_num_threads() == 3


def test_invalid_dump_dir():
    with pytest.raises(InvalidValueError, match="dump folder"):
        config.set_dump_dir(3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "1600000 100000"}, 8),
        ({"self": "0::/a/b", "a/cpu.max": "300000 100000", "a/b/cpu.max": "400000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"self": "4:cpu:/a", "cpu/a/cpu.cfs_quota_us": "4", "cpu/a/cpu.cfs_period_us": "1"}, 4),
    ],
)
def test_cpu_quota(monkeypatch, tmp_path, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path, tmp_path / "self") == cores
