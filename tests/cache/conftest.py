import pytest

import stagec


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, which child processes share."""
    path = tmp_path / "cache"
    monkeypatch.setenv("STAGEC_CACHE_DIR", str(path))
    stagec.cache.clear()
    return path
