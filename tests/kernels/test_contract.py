"""What every back end's kernels must do, against NumPy."""

import numpy as np
import pytest

import dask_zarrops as zo
from dask_zarrops.kernels import cpu
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import Receiver, differs_from, flattened, to_host
from dask_zarrops.kernels.counter import ValueCounter
from dask_zarrops.kernels.cuda import launch
from dask_zarrops.kernels.cuts import cuts_for
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, from_keys, key_limits, to_keys
from dask_zarrops.reducers.bins import bins_for
from dask_zarrops.reducers.distinct import Table, combined_tables
from tests.support.arrays import WIDE_DTYPES, assert_same, noise

wide = pytest.mark.parametrize("dtype", WIDE_DTYPES)


def placed(xp, values, offset=1):
    """The values on the back end, starting off the alignment that wide loads want."""
    padded = xp.asarray(np.concatenate([np.zeros(offset, values.dtype), values]))
    return padded[offset:]


def near(edges, dtype):
    """Values on every edge, and one either side."""
    dtype = np.dtype(dtype)
    low, high = from_keys(key_limits(dtype), dtype)
    with np.errstate(all="ignore"):
        keys = to_keys(edges.clip(float(low), float(high)).astype(dtype))
    return from_keys(np.concatenate([keys - 1, keys, keys + 1]), dtype)


def extremes(kernels, values):
    found = []
    kernels.with_extremes(values, lambda *own: found.extend(own))
    return found


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "f2"])
@pytest.mark.parametrize("size", [0, 1, 15, 40_001])
def test_value_counts(xp, backend, dtype, size):
    values = noise(size, dtype, wild=True)
    values[size // 2 :] = values[:1]
    counter = ValueCounter(
        values.dtype, Backend.GENERIC if backend == "generic" else Backend.COMPILED
    )
    for _ in range(2):
        counter.add(placed(xp, values))
    found = combined_tables([Table.of_cell(0, *counter.counted())])
    expected = np.unique(values, return_counts=True)
    assert_same(found.values, expected[0])
    assert_same(found.counts, 2 * expected[1])


@wide
@pytest.mark.parametrize(
    ("bins", "limits"),
    [
        (1, (0, 10)),
        (7, (-0.1, 0.7)),
        (256, (-20, 100)),
        (1000, (3, 11.5)),
        (200_000, (0, 4e9)),
        (10, (2**31 - 2**20, 2**31 + 2**20)),
        (5, (1e30, 2e30)),
        (4, (-1e-39, 1e-39)),
        (np.array([-np.inf, -3, 0, 0, 1e-42, 0.3, 17, np.inf]), None),
        (np.array([-5, 2**53 + 1, 2**62]), None),
        (np.array([0, 0.1, 0.2], "f4"), None),
    ],
)
def test_histogram_slots(xp, kernels, dtype, bins, limits):
    found = bins_for(bins, limits, np.dtype(dtype))
    values = np.concatenate(
        [noise(3000, dtype, wild=True), near(found.edges[:: 1 + len(found) // 3000], dtype)]
    )
    with np.errstate(all="ignore"):
        expected = np.histogram(values, bins, limits)[0]
    slots = to_host(
        found.slots_of(placed(xp, values), Backend.COMPILED if kernels is cpu else Backend.GENERIC)
    )
    assert_same(np.bincount(slots, minlength=len(found) + 2)[1:-1], expected)
    if found.cuts.values.size:
        counts = np.zeros(len(found) + 2, np.int64)
        kernels.count_slots(placed(xp, values), found.cuts, counts)
        assert_same(counts, np.bincount(found.cuts.slots_of(values), minlength=counts.size))
        assert_same(counts[1:-1], expected)


def test_even_edges_take_the_fast_path():
    assert bins_for(256, (0, 1), np.dtype("f4")).cuts.offset_and_scale.dtype == np.float32
    for limits in [(0.1, 0.7), np.array([0.1, 0.7], "f4"), np.array([0.1, 0.7])]:
        assert bins_for(255, tuple(limits), np.dtype("f4")).cuts.linspace
    assert bins_for(np.arange(0, 100, 5), None, np.dtype("i8")).cuts.offset_and_scale is not None
    assert bins_for(np.geomspace(1, 100, 30), None, np.dtype("f8")).cuts.offset_and_scale is None


@pytest.mark.parametrize("dtype", ["i8", "u8", "f8", "c16"])
@pytest.mark.parametrize("slots", [5, 40_000])
def test_weights(xp, kernels, dtype, slots):
    where = np.sort(
        np.random.default_rng(0).integers(slots, size=(50, 100), dtype=np.uint32)
    ).ravel()
    weights = (
        noise(where.size, "i2") * (1 + 2j) if dtype == "c16" else noise(where.size, "i2")
    ).astype(dtype)
    found, expected = np.zeros(slots, dtype), np.zeros(slots, dtype)
    np.add.at(expected, where, weights)
    kernels.add_at(xp.asarray(where), xp.asarray(weights), found)
    assert_same(found, expected)


@wide
@pytest.mark.parametrize("seed", range(3))
def test_extremes(xp, kernels, dtype, seed):
    values = noise(5003, dtype, seed, wild=True)
    ends, has_nan = extremes(kernels, placed(xp, values))
    assert_same(ends, np.array([np.nanmin(values), np.nanmax(values)]))
    assert has_nan == np.isnan(values).any()


def test_extremes_of_nans_and_subnormals(xp, kernels):
    tiny = np.array([2e-45, np.nan, 6e-45], "f4")
    assert extremes(kernels, xp.asarray(tiny[1:2]))[0].size == 0
    assert_same(extremes(kernels, xp.asarray(tiny))[0], tiny[::2])
    batch, total = Batch((xp.asarray(tiny[None]),), (1, 3), Targets.one(0, 1)), np.zeros(1)
    kernels.add_sums(batch, total, None, skipna=True)
    assert total == tiny[::2].sum(dtype="f8")
    assert to_host(differs_from(xp.asarray(np.array([0, -0.0, 2e-45], "f4")), 0)).tolist() == [
        False,
        False,
        True,
    ]


@wide
@pytest.mark.parametrize("ranges", [1, 2, 9])
def test_quantile_passes(xp, kernels, dtype, ranges):
    values = noise(5003, dtype, wild=True)
    keys = to_keys(values)
    present = np.unique(keys[values == values])
    ends = present[np.linspace(1, present.size - 2, 2 * ranges).astype(int)]
    ends = np.array(key_limits(values.dtype), keys.dtype) if ranges == 1 else ends
    wanted = KeyRanges(ends[::2].copy(), ends[1::2].copy(), 16)
    found = KeyCounts.empty(wanted)
    kernels.count_keys(placed(xp, values), wanted, found)
    inside = [keys[(keys >= low) & (keys <= high)] for low, high in zip(wanted.lows, wanted.highs)]
    buckets = [
        ((k - low) >> s).astype(int) + at
        for k, low, s, at in zip(inside, wanted.lows, wanted.shifts, wanted.offsets)
    ]
    assert_same(found.counts, np.bincount(np.concatenate(buckets), minlength=found.counts.size))
    assert found.least.tolist() == [k.min() for k in inside]
    assert found.greatest.tolist() == [k.max() for k in inside]
    selected = []
    kernels.select_keys(placed(xp, values), wanted, values.size, Receiver(0, selected.append))
    assert_same(np.sort(np.concatenate(selected)), np.sort(np.concatenate(inside)))


@pytest.mark.parametrize("dtype", ["u4", "i8", "f4"])
@pytest.mark.parametrize("labels", [3, 5000, 10**6])
def test_distinct(xp, kernels, dtype, labels):
    values = np.random.default_rng(0).integers(labels, size=100_000).repeat(2).astype(dtype)
    parts = []
    kernels.distinct(placed(xp, values), Receiver(0, lambda *part: parts.append(part)))
    found = combined_tables([Table.of_cell(0, *part) for part in parts])
    for ours, theirs in zip(found[1:], np.unique(values, return_counts=True)):
        assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("view", [np.s_[...], np.s_[1:], np.s_[::-1, 1::2], np.s_[:, :, 3]])
def test_is_fill_finds_one_other_value_anywhere(xp, dtype, view):
    block = xp.asarray(np.ones((3, 7, 11), dtype))[view]
    assert zo.is_fill(block, 1)
    for place in np.linspace(0, block.size - 1, 7).astype(int):
        at = np.unravel_index(place, block.shape)
        block[at] = 0
        assert not zo.is_fill(block, 1)
        block[at] = 1


@pytest.mark.parametrize(
    "odd",
    [np.float32(-0.0), np.float32(1e-45), np.complex64(complex(0, -0.0)), np.complex128(5e-324j)],
)
def test_is_fill_compares_bits(xp, odd):
    values = np.zeros(100, odd.dtype)
    assert zo.is_fill(xp.asarray(values), 0)
    values[37] = odd
    assert not zo.is_fill(xp.asarray(values), 0)
    assert zo.is_fill(xp.asarray(values)[:0], 0)


def test_strided_blocks_are_made_flat(xp):
    values = noise((6, 8), "f4")
    assert_same(to_host(flattened(xp.asarray(values)[::2, ::-3].T)), values[::2, ::-3].T.ravel())


def test_narrow_counters_are_flushed_before_they_overflow(xp, kernels, monkeypatch):
    monkeypatch.setattr(cpu.counting, "_LANE_CAPACITY", 1000)
    monkeypatch.setattr(launch, "MAX_PER_LAUNCH", 1001)
    values = noise(9999, "u2")
    table = kernels.ValueTable(2)
    table.add(xp.asarray(values))
    if kernels is cpu:
        assert table._lanes.sum(axis=1).max() <= 1000
    assert_same(table.totals(), np.bincount(values, minlength=65536))


def test_a_block_of_more_than_two_billion_elements(xp, kernels, backend):
    if backend in ("generic", "emulated"):
        pytest.skip("too slow there; the split into launches is tested above")
    values = xp.zeros(2**31 + 9, np.uint8)  # On the host, untouched pages take no memory.
    values[-1] = 5
    table = kernels.ValueTable(1)
    table.add(values)
    assert table.totals()[[0, 5]].tolist() == [2**31 + 8, 1]
    assert not zo.is_fill(values[:-1], 5)
    assert zo.is_fill(values[:-1], 0)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2"])
def test_runs_in_one_bin_may_be_counted_as_one_value(xp, kernels, dtype):
    calm, wild = np.repeat(noise(40, dtype), 300), noise(3000, dtype, wild=True)
    values = np.concatenate([calm + noise(calm.size, "?"), wild, calm])
    cuts = cuts_for(np.linspace(-10, 50, 7), values.dtype)
    table = kernels.ValueTable(values.itemsize, cuts.class_ends)
    table.add(xp.asarray(values))
    found = np.bincount(cuts.table, table.totals(), cuts.slots)
    assert_same(found.astype(int), np.bincount(cuts.slots_of(values), minlength=cuts.slots))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "f2"])
@pytest.mark.parametrize("bins", [None, 3, 40])
def test_runs_across_the_border_of_a_bin_are_split_at_it(xp, kernels, dtype, bins):
    every = np.arange(1 << 8 * np.dtype(dtype).itemsize).astype(f"u{dtype[1]}")
    slots, class_ends = every, None
    if bins:
        cuts = cuts_for(np.linspace(-10, 50, bins + 1), np.dtype(dtype))
        slots, class_ends = cuts.slots_of(every.view(dtype)), cuts.class_ends
    borders = np.flatnonzero(np.diff(slots, append=-1))[-50:, None]
    random, just_one = np.random.default_rng(0), np.arange(128) == 77
    spreads = [random.choice(steps, 128) for steps in ([0, 1], [-1, 2], range(-2, 4))]
    for offsets in *spreads, just_one, ~just_one:
        bits = (borders + offsets).ravel().astype(every.dtype)
        table = kernels.ValueTable(every.itemsize, class_ends)
        table.add(xp.asarray(bits.view(dtype)))
        totals = table.totals()
        assert_same(np.sort(slots.repeat(totals)), np.sort(slots[bits]))
        assert np.isin(np.flatnonzero(totals), bits).all()
