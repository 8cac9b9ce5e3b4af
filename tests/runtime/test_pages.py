"""Touching pages ahead of binding never touches what is filled already."""

import numpy as np

import stagec
from stagec.runtime import pages


def test_filled_bytes_stay(monkeypatch):
    monkeypatch.setattr(pages, "_SHARE", 20_000)
    monkeypatch.setattr(stagec.config, "get_num_threads", lambda: 3)
    block = np.full(1_000_000, 7, np.uint8)
    toucher, start = pages.PageToucher(block), 0
    for end in (300_000, 300_000, 300_064, 350_000, 420_000, 999_999, 1_000_000):
        toucher.reach(end)
        assert start or block[0] == 0
        block[start:end], start = 1, end
    assert (block == 1).all()
