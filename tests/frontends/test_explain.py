"""What ``explain`` says, in its users' terms."""

from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_zarrops as zo


@pytest.fixture
def ds(tmp_path):
    values = np.random.default_rng(0).random((90, 8, 8), "f4")
    variables = dict.fromkeys(["t", "<b>"], (("time", "y", "x"), values))
    data = xr.Dataset(variables, {"time": pd.date_range("2001", periods=90)})
    data.chunk(time=30).to_zarr(tmp_path / "a", consolidated=False)
    return xr.open_zarr(tmp_path / "a", consolidated=False)


def report_of(result):
    return zo.explain(result).results[0]


def verdict_on(result):
    return dict(report_of(result).rows())["ours"]


def test_results_are_named_by_their_variables(ds):
    ratio = ds.t.sum("time") / ds.t.max()
    names = [
        own.name
        for own in zo.explain(ratio, ds[["t", "<b>"]].mean(), ratio.data, ds.t.data.max()).results
    ]
    assert names == ["t", "t, <b>", "8 × 8 float32", "one float32"]


def test_it_says_how_much_is_ours(ds):
    assert verdict_on(ds.t.rolling(time=5).mean().max("time")) == "all of the reading and reducing"
    assert verdict_on(da.fft.fft(ds.t.data)) == "only reading"
    assert verdict_on(ds.t.persist().max()) == "nothing that the plugin adds"
    assert (
        verdict_on(ds.t - ds.t.mean())
        == "reductions of 22.50 kiB; other steps take the blocks of 22.50 kiB"
    )


def test_only_the_step_that_stopped_it_is_given(ds):
    spectrum = da.fft.fft(ds.t.data).real.sum(axis=0).sum()
    assert report_of(spectrum).reasons == ("sum: fft is not a step that can be fused",)


def test_a_coarsening_does_not_hide_why_a_later_reduction_is_left(ds):
    coarse = ds.t.coarsen(time=3).mean()
    spread = coarse.std("time")
    assert zo.explain(spread).results[0].scans
    _, report = zo.explain(coarse, spread).results
    assert report.coarsenings
    assert report.reasons


def test_it_sees_into_an_array_that_dask_has_optimised(ds, plugin):
    report = report_of(*dask.optimize(ds.t.data.sum(axis=0)))
    assert ([scan.label for scan in report.scans], report.reasons) == (["sum"], ())


@pytest.mark.parametrize("is_on", [True, False])
def test_a_delayed_write_is_as_it_was_made(ds, tmp_path, is_on):
    with zo.enable() if is_on else nullcontext():
        write = ds.t.mean("time").to_zarr(tmp_path / "b", compute=False, consolidated=False)
    report = report_of(write)
    assert [(scan.label, scan.chunks) for scan in report.scans] == [("mean", 3)] * is_on
    assert ("has to be on before" in str(report.reasons)) != is_on


def test_the_drawing_keeps_names_as_text(ds):
    drawn = zo.explain((ds["<b>"] - 1).max())._repr_html_()
    assert "<b>" not in drawn
    assert (
        drawn.index("&lt;b&gt;</span>→")
        < drawn.index(">subtract</span>→")
        < drawn.index(">max</span>")
    )


def test_steps_and_stages_are_listed_as_they_were_written(ds):
    pytest.importorskip("flox")
    array = ds.t.assign_coords(x=[4, 5, 6, 7, 0, 1, 2, 3]).sortby("x")
    monthly = array.rolling(time=3).mean().groupby("time.month").max()
    assert report_of(monthly).scans[0].steps == ("sortby", "rolling mean", "groupby")
    assert report_of(ds.t.isel(time=[5, 70, 31]).mean("time")).scans[0].steps == (
        "sel or isel by a list",
    )
    spread = (ds.t.groupby("time.month") - ds.t.groupby("time.month").mean()).std("time")
    first, second = report_of(spread).scans
    assert (first.label, second.label) == ("grouped mean", "var")
    assert second.steps == ("groupby lookup", "subtract")


def test_a_remedy_is_given_only_where_one_helps(ds):
    assert "leave out persist()" in dict(report_of(ds.t.persist().mean()).rows())["try"]
    assert "reduce before reshaping" in report_of(ds.t.data.reshape(90, 64).sum(axis=0)).remedies[0]
    report = report_of(da.fft.fft(ds.t.data).mean())
    assert report.reasons
    assert not any("task-memory" in remedy for remedy in report.remedies)


def test_no_advice_would_change_the_answer_or_name_what_we_lack(ds):
    pytest.importorskip("flox")
    assert not report_of((ds.t * 1j).sum()).remedies
    assert "dask_zarrops.groupby" not in str(report_of(ds.t.groupby("time.month").prod()).reasons)


def test_many_stages_are_cut_short(ds):
    total = sum(ds.t[start::9].max() for start in range(9))
    assert "3 more reductions" in str(zo.explain(total))
