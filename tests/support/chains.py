"""Random chains of the operations that the plugin fuses."""

import warnings

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.array.lib.stride_tricks import sliding_window_view
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import regions

STEPS = [
    lambda x: x.astype("f4"),
    lambda x: x.astype("f8") / 3,
    lambda x: x * 100,
    lambda x: 1 - x,
    lambda x: x + np.int64(70_000),
    lambda x: x + 0.5,
    lambda x: x.clip(2, 30),
    lambda x: np.sqrt(abs(x.astype("f8"))),
    lambda x: x * x,
    lambda x: np.maximum(x[1:], x[:-1]) if len(x) > 1 else x,
    lambda x: da.where(x > 5, x, 0),
    lambda x: ((x > 3) & (x < 30)).astype("u1"),
    lambda x: da.round(x * 0.25, 1),
]
REDUCTIONS = [
    *("min", "max", "sum", "mean", "var", "std", "count_nonzero", "any", "all"),
    *("nanmin", "nanmax", "nansum", "nanmean", "nanvar", "nanstd"),
]
WHOLE = {
    **{name: getattr(da, name) for name in REDUCTIONS},
    "ddof": lambda x: x.var(ddof=1, split_every=2, keepdims=True),
    "histogram": lambda x: da.histogram(x, bins=7, range=[0, 50])[0],
    "edges": lambda x: da.histogram(x, bins=[-9, 0, 0.5, 12, 1000], density=True)[0],
    "unique": lambda x: da.unique(x),
    "counts": lambda x: da.unique(x, return_counts=True)[1],
    "bincount": lambda x: da.bincount((x > 1).ravel().astype("u1") * 3, minlength=2),
}


@st.composite
def views(draw, x):
    """``x`` after some steps that keep it an array with axes."""
    for _ in range(draw(st.integers(0, 4))):
        kind = draw(
            st.sampled_from(
                ["index", "rechunk", "transpose", "stack", "concatenate", "step", "step"]
            )
        )
        axis = draw(st.integers(0, x.ndim - 1))
        if kind == "index":
            region = draw(regions(x.shape, integers=True))
            cut = x[region] if draw(st.booleans()) else x[(None, *region)]
            x = cut if cut.ndim and cut.size and 0 not in sum(cut.chunks, ()) else x
        elif kind == "rechunk":
            x = x.rechunk(tuple(draw(st.integers(2, 7)) for _ in x.shape))
        elif kind == "transpose":
            x = x.transpose(draw(st.permutations(range(x.ndim))))
        elif kind == "step":
            x = draw(st.sampled_from(STEPS))(x)
        else:
            x = getattr(da, kind)([x, draw(st.sampled_from([x, x + 1]))], axis)
    return x


@st.composite
def chains(draw, x):
    """Reductions over the whole of a view of ``x``, and their oracles."""
    x = draw(views(x))
    last = draw(st.sampled_from(["none", "ravel", "reshape", "mask", "masks"]))
    if last == "ravel":
        x = x.ravel().rechunk(11) * 2
    elif last == "reshape":
        x = x.reshape(x.shape[0], -1).T
    elif last != "none":
        x = x[x > 2]
        x = (x + 1)[x < 40] if last == "masks" else x
    names = [
        name for name in WHOLE if last[:4] != "mask" or name not in ("nanmin", "nanmax", "counts")
    ]
    ends = [WHOLE[name] for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=3))]
    # Stock's variance is NaN when a block is empty, so a mask's oracle gets its values in one block.
    whole = da.from_array(x.compute(scheduler="sync"), -1) if last[:4] == "mask" else x
    return [end(x) for end in ends], [end(whole) for end in ends]


def _indices(draw, length, count=None):
    size = {"min_size": count or 1, "max_size": count or length + 3}
    return draw(st.lists(st.integers(0, length - 1), **size))


def _taken(draw, x, axis):
    others = (
        st.sampled_from([slice(None), slice(None), slice(n // 2, None), n - 1]) for n in x.shape
    )
    index = [draw(entry) for entry in others]
    index[axis] = _indices(draw, x.shape[axis])
    return x[tuple(index)]


def _masked(draw, x, axis):
    return da.compress(np.isin(np.arange(x.shape[axis]), _indices(draw, x.shape[axis])), x, axis)


def _pointed(draw, x, axis):
    axes, count = {axis, draw(st.integers(0, x.ndim - 1))}, draw(st.integers(1, 9))
    index = (_indices(draw, n, count) if a in axes else slice(None) for a, n in enumerate(x.shape))
    return x.vindex[tuple(index)]


def _reduced(draw, x, axis):
    reduce = draw(st.sampled_from([da.sum, da.max, da.nanmin, da.mean, da.any]))
    return reduce(x, axis, keepdims=x.ndim == 1 or draw(st.booleans())).astype("i8")


def _less_its_reduction(draw, x, axis):
    return x - draw(st.sampled_from([da.min, da.max]))(x, axis, keepdims=True)


def _less_a_lookup(draw, x, axis):
    """As an anomaly is made from a climatology."""
    rows = np.arange(3).reshape([3 if a == axis else 1 for a in range(x.ndim)])
    table = x.max(axis, keepdims=True) + rows
    return x - da.take(table, _indices(draw, 3, x.shape[axis]), axis)


def _coarsened(draw, x, axis):
    factor = draw(st.integers(1, min(3, x.shape[axis])))
    return da.coarsen(np.max, x.rechunk({axis: 2 * factor}), {axis: factor}, trim_excess=True)


def _binned(draw, x, axis):
    """As xarray's ``coarsen`` does it."""
    factor = draw(st.integers(1, min(3, x.shape[axis])))
    count = x.shape[axis] // factor
    whole_bins = x[(slice(None),) * axis + (slice(count * factor),)].rechunk({axis: 2 * factor})
    split = whole_bins.reshape(*x.shape[:axis], count, factor, *x.shape[axis + 1 :])
    return draw(st.sampled_from([da.sum, da.max]))(split, axis + 1)


def _rolled(draw, x, axis):
    windows = sliding_window_view(x, draw(st.integers(1, x.shape[axis])), axis)
    return draw(st.sampled_from([da.sum, da.max]))(windows, -1)


def _plus_neighbours(block):
    return block + sum(np.roll(block, 1, axis) for axis in range(block.ndim))


def _filtered(draw, x, axis):
    boundary = draw(st.sampled_from(["none", "reflect", "nearest", "periodic", 3]))
    depth = draw(st.integers(1, min(3, x.shape[axis])))
    return x.map_overlap(_plus_neighbours, {axis: depth}, boundary, meta=x._meta)


def _located(draw, x, axis):
    return draw(st.sampled_from([da.argmin, da.argmax]))(x, axis, keepdims=True)


def _assigned(draw, x, axis):
    start, changed = draw(st.integers(0, x.shape[axis] - 1)), x.copy()
    index = [draw(st.sampled_from([slice(None), slice(n // 2, None), n - 1])) for n in x.shape]
    index[axis] = slice(start, draw(st.integers(start + 1, x.shape[axis])))
    changed[tuple(index)] = 11
    return x + changed


def _labelled(x):
    return xr.DataArray(x, dims=list(range(x.ndim)))


def _filled(draw, x, axis):
    gaps = _labelled(da.where(x % 3 == 0, np.nan, x % 1000))
    fill = draw(st.sampled_from([gaps.ffill, gaps.bfill]))
    with xr.set_options(use_bottleneck=True, use_numbagg=False):
        return fill(axis, draw(st.sampled_from([None, 1, 2]))).fillna(7).data.astype("i8")


def _multiplied(draw, x, axis):
    signs = 1 - 2 * (x % 2)
    return signs.cumprod(axis) if draw(st.booleans()) else signs.prod(axis, keepdims=True)


def _correlated(x, axes):
    return xr.corr(_labelled(x % 17), _labelled(da.where(x % 4, x % 5, np.nan)), axes).data


def _trend(x, axes):
    if x.ndim == 1 or x.shape[axes[0]] < 3:
        return x.sum(axes)
    names = [f"dim_{axis}" for axis in range(x.ndim)]
    return xr.DataArray(x % 17 / 2, dims=names).polyfit(names[axes[0]], 1).polyfit_coefficients.data


PIPELINE_ENDS = [da.sum, da.max, da.mean, da.var, _correlated, _trend]
PIPELINE_STEPS = [
    *(_filled, _multiplied, _rolled, _filtered, _located, _assigned, _binned),
    lambda draw, x, axis: x.cumsum(axis),
    *(_taken, _masked, _pointed, _reduced, _less_its_reduction, _less_a_lookup, _coarsened),
    lambda draw, x, axis: da.roll(x, draw(st.integers(1, 5)), axis),
    lambda draw, x, axis: da.flip(x, axis)[::2],
    lambda draw, x, axis: da.concatenate([x, x + 1], axis),
    lambda draw, x, axis: x.transpose(draw(st.permutations(range(x.ndim)))),
    lambda draw, x, axis: x.rechunk(draw(st.integers(2, 7))),
    lambda draw, x, axis: da.where(x > 5, x, 1) * 3,
]


@st.composite
def pipelines(draw, x):
    """Some results of a chain of up to eight steps. Its values stay integers, so they are exact."""
    x, ends = x.astype("i8"), []
    steps = draw(st.lists(st.sampled_from(PIPELINE_STEPS), min_size=1, max_size=7))
    for step in steps:
        ends.append(x)
        x = step(draw, x, draw(st.integers(0, x.ndim - 1)))
        x = x if x.size < 3000 and x.npartitions < 200 and 0 not in sum(x.chunks, ()) else ends[-1]
    results = []
    for end in [x, *draw(st.lists(st.sampled_from([x, *ends]), max_size=2))]:
        axes = draw(st.sets(st.integers(0, end.ndim - 1), min_size=1))
        result = draw(st.sampled_from(PIPELINE_ENDS))(end, tuple(axes))
        results.append(result[-1:] if result.ndim and draw(st.booleans()) else result)
    return results


def assert_fused_like_stock(
    results,
    oracles=None,
    beside=None,
    may_refuse=False,
    of_singles=False,
    decodes_as_explained=False,
):
    """Reasons are allowed only if they have the word ``beside``.

    With ``may_refuse``, a job that is not wholly fused need only give stock's answers.
    ``of_singles`` says that stock rounds to float32 on the way to a float64 result.
    """
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            expected = dask.compute(*oracles or results, scheduler="sync", optimize_graph=False)
        except ValueError:  # The minimum of nothing.
            expected = None
        explanation = zo.explain(*results)
        is_excused = may_refuse and any(r.reasons or r.blocks_read for r in explanation.results)
        for report in () if is_excused else explanation.results:
            assert report.fused, explanation
            assert all(beside and beside in reason for reason in report.reasons), explanation
        with zo.enable(), zo.profile() as measured:
            try:
                found = dask.compute(*results)
            except ValueError:
                assert expected is None
                return
    assert is_excused or measured.bytes["covered"] > 0
    if decodes_as_explained and not is_excused:
        scans = {id(scan): scan for report in explanation.results for scan in report.scans}
        foreseen = sum(scan.bytes_to_read / (1 + scan.shared_with) for scan in scans.values())
        assert measured.bytes["decoded"] <= round(foreseen), explanation
    for ours, theirs in zip(found, expected, strict=True):
        if of_singles and np.isnan(theirs).any():  # NumPy may then give the data's dtype instead.
            theirs = theirs.astype(ours.dtype)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            # Stock adds float32 in float32, so its own error is a few units in the last place of the
            # values' size, whatever a sum of both signs comes to.
            rtol = 4e-6 if of_singles or ours.dtype == np.float32 else 1e-11
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=20 * rtol)
        else:
            np.testing.assert_array_equal(ours, theirs)
