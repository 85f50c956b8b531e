"""The lazy results among Dask's other collections and modes."""

import os
import subprocess
import sys
from itertools import product

import dask
import dask.array as da
import numpy as np
import pytest

import dask_zarrops as zo
from tests.support.arrays import saved

KINDS = {
    "a": (lambda n: da.arange(n + 1), np.ndarray),
    "d": (lambda n: dask.delayed(str)(n), str),
    "s": (lambda n: zo.summarize(np.arange(n + 1)), zo.Summary),
}


def is_in_order_without_summaries(kinds):
    others = "".join(kinds).replace("s", "")
    return not ("ad" in others and "da" in others)


@pytest.mark.parametrize("enabled", [False, True])
def test_a_summary_keeps_its_place(enabled):
    if enabled:
        zo.enable()
    for kinds in filter(is_in_order_without_summaries, product(KINDS, repeat=4)):
        if "s" in kinds:
            found = dask.compute(
                *(KINDS[kind][0](n) for n, kind in enumerate(kinds)), scheduler="sync"
            )
            assert [type(value) for value in found] == [KINDS[kind][1] for kind in kinds]
            assert all(v.count == n + 1 for n, v in enumerate(found) if isinstance(v, zo.Summary))


def test_an_empty_group_does_not_round_the_others_extremes():
    summary = zo.summarize(np.array([[0, 0], [2**62 + 1, 5]]), axis=1, ignore=0).compute()
    assert summary.to_dict()["max"] == [None, 2**62 + 1]
    assert f"{2**62 + 1:,}" in repr(summary)


EXPRESSION_MODE = """
import dask, dask.array as da, numpy as np, zarr, dask_zarrops as zo
median = zo.median("a")
assert isinstance(median, da.Array) and (median + 1).compute() == 5
assert [part.tolist() for part in dask.compute(*zo.histogram("a", 2))] == [[4, 5], [0, 4, 8]]
assert zo.histogram("a", 2, weights="a")[0].compute().tolist() == [6, 30]
assert zo.histogram("a", 2, weights=[2])[0].compute().tolist() == [8, 10]
assert zo.histogram2d("a", "a", 2)[0].compute().tolist() == [[4, 0], [0, 5]]
assert zo.value_counts("a")[1].compute().sum() == zo.summarize("a").compute().count == 9
assert zo.median(da.arange(5, chunks=2) * 2.0).compute() == 4
assert zo.explain(zo.summarize("a")).results[0].fused
assert zo.to_zarr("a", "b", return_stored=True).sum().compute() == 36
zo.to_zarr(median, "c")
zo.copy("a", "d", where={"x": np.arange(9) > 6}, verify=True)
assert zarr.open_array("c")[()] == 4 and zarr.open_array("d")[:].tolist() == [7, 8]
"""


@pytest.mark.slow
def test_dasks_expression_mode(tmp_path):
    saved(tmp_path / "a", np.arange(9), (4,), dimension_names=["x"])
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run(
        [sys.executable, "-c", EXPRESSION_MODE], cwd=tmp_path, env=environment, check=True
    )
