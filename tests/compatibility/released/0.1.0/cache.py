import numpy as np

import stagec
from stagec import compilation

stagec.set_cache_dir("my-cache")
stagec.cache.clear()

x = np.ones(4, np.float32)
first = compilation.compile(lambda x: x * 2 + 1)(x)
second = compilation.compile(lambda y: {"result": y * 2 + 1})(x)
assert not first.stats.cache_hit and second.stats.cache_hit

info = stagec.cache.info()
assert (info.hits, info.misses) == (1, 1) and info.bytes > 0
stagec.set_cache_dir(None)
