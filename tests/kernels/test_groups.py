"""What both host back ends must do with labels, against plain loops."""

import numpy as np
import pytest

from dask_zarrops.kernels.backends import kernels_for
from dask_zarrops.kernels.keys import KeySpans
from tests.support.arrays import noise


@pytest.fixture(params=[False, True], ids=["generic", "cpu"])
def kernels(request):
    return kernels_for(np.zeros(1), compiled=request.param)


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "u8", "f4", "M8[D]", "U2"])
@pytest.mark.parametrize("row_length", [1, 7, 210])
def test_runs_end_at_each_change_and_each_row(kernels, dtype, row_length):
    labels = (noise((70,), "u1") % 3).repeat(3).astype(dtype)
    starts = [at for at in range(210) if at % row_length == 0 or labels[at] != labels[at - 1]]
    assert kernels.find_runs(labels, row_length).tolist() == [*starts, 210]


@pytest.mark.parametrize("dtype", ["u1", "u4", "u8"])
def test_a_key_is_found_only_in_its_own_cells_spans(kernels, dtype):
    top = np.iinfo(dtype).max
    owners, lows, highs = [0, 0, 0, 2, 3], [0, 5, 20, 3, 9], [0, 9, top, 6, 9]
    spans = KeySpans(np.searchsorted(owners, range(6)), *np.array([lows, highs], dtype))
    pairs = [(cell, key) for cell in range(5) for key in [*range(22), top]]
    expected = [
        next((n for n in range(5) if owners[n] == cell and lows[n] <= key <= highs[n]), -1)
        for cell, key in pairs
    ]
    cells, keys = zip(*pairs)
    assert kernels.find_spans(np.array(keys, dtype), np.array(cells), spans).tolist() == expected
