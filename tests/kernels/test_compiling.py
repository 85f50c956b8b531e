"""The disk cache of compiled loops."""

from functools import partial

import numba
import numpy as np
from numba.core.caching import IndexDataCacheFile

from dask_zarrops.kernels.cpu.compiling import compiled


def first(values):
    return np.float64(values[0])


def test_processes_that_compile_at_once_do_not_mix_up_dtypes(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    floats, integers = np.array([1.5], "f4"), np.array([7], "i4")
    save_data, writes = IndexDataCacheFile._save_data, []
    with monkeypatch.context() as racing:
        # Neither sees the other's index, and the one that began first is the last to finish.
        racing.setattr(IndexDataCacheFile, "_load_index", lambda _: {})
        racing.setattr(
            IndexDataCacheFile, "_save_data", lambda *a: writes.append(partial(save_data, *a))
        )
        compiled()(first)(integers)
        compiled()(first)(floats)
    for write in reversed(writes):
        write()
    later = compiled()(first)
    assert (later(floats), later(integers)) == (1.5, 7)
    assert sum(later.stats.cache_hits.values()) == 2
