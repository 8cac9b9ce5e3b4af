"""Touching pages ahead of binding never touches what is filled already."""

import threading

import numpy as np
import pytest

import stagec
from stagec.runtime.weights import pages


def test_filled_bytes_stay(monkeypatch):
    monkeypatch.setattr(pages, "_BYTES_PER_THREAD", 20_000)
    monkeypatch.setattr(stagec.support.config, "get_num_threads", lambda: 3)
    block = np.full(1_000_000, 7, np.uint8)
    toucher, start = pages.PageToucher(block), 0
    for end in (300_000, 300_000, 300_064, 350_000, 420_000, 999_999, 1_000_000):
        toucher.reach(end)
        assert start or block[0] == 0
        block[start:end], start = 1, end
    assert (block == 1).all()


@pytest.mark.parametrize("nbytes", [10, 400_000, 900_000])
def test_an_expected_block_has_the_size_asked_for_and_leaves_no_thread(nbytes, monkeypatch):
    monkeypatch.setattr(pages, "_BYTES_PER_THREAD", 20_000)
    monkeypatch.setattr(stagec.support.config, "get_num_threads", lambda: 2)
    with pages.expecting_weights([100_000] * 4):
        first, second = (pages.block_for_weights(nbytes).block for _ in range(2))
    with pages.expecting_weights([100_000] * 4):
        pass
    assert first.size == second.size == nbytes
    assert not np.shares_memory(first, second)
    assert "stagec-pages" not in [thread.name for thread in threading.enumerate()]
