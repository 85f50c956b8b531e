"""Reducing a CuPy batch by group, into states that stay on the device."""

from dataclasses import replace
from functools import partial

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, Outlines, positions
from dask_zarrops.kernels.blocks import Block, Filtered, HostArray, Receiver, better_of, namespace
from dask_zarrops.kernels.cuda.counting import add_at, add_on_device, widened
from dask_zarrops.kernels.cuda.launch import device_of
from dask_zarrops.kernels.cuda.listing import collect_pairs
from dask_zarrops.kernels.cuda.residency import accumulating, key_of, uploaded, when_copied
from dask_zarrops.kernels.generic.cells import moments_for, valid_in
from dask_zarrops.kernels.keys import KeySpans, from_keys, to_keys


def members(batch: Batch, skipna: bool = False) -> Filtered:
    """The cells of the elements that count."""
    cells, valid = batch.member_cells, valid_in(batch, skipna)
    assert cells is not None
    assert batch.weights is None
    return cells if valid is None else Filtered(cells.values, cells.keep & batch.flat(valid))


def add_sums(
    batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
) -> None:
    cells = members(batch, skipna)
    if totals is not None:
        add_at(cells, batch.flat(batch.values), totals)
    if counts is not None:
        add_at(cells, None, counts)


def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    cells, values = members(batch, skipna), widened(batch.flat(batch.values), state.means.dtype)
    counts, means, squares = namespace(values).zeros((3, state.means.size))
    add_on_device(cells, None, counts)
    add_on_device(cells, values, means)
    means /= counts + (counts == 0)
    deviations = values - means[cells.values]
    deviations *= deviations
    add_on_device(cells, deviations, squares)
    with moments_for(state, values) as mirror:
        mirror.absorb(Moments(counts, means, squares))


def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    """Finds each cell's greatest key, with the keys inverted for a minimum.

    A NaN gets the highest key of all, which is a NaN's either way. A cell that stays at 0 has met
    nothing, or only the integer that any other beats.
    """
    cells, values = members(batch, skipna), batch.flat(batch.values)
    keys = to_keys(values) if greatest else ~to_keys(values)
    narrow, word = keys.dtype, np.promote_types(keys.dtype, np.uint32)
    if values.dtype.kind == "f":
        keys = np.where(values == values, keys, ~narrow.type(0))
    better = better_of(greatest, skipna)

    def merge(best_keys: HostArray) -> None:
        met = np.flatnonzero(best_keys)
        met_keys = best_keys[met].astype(narrow)
        state[met] = better(state[met], from_keys(met_keys if greatest else ~met_keys, state.dtype))

    with device_of(values) as (cupy, device):
        make = partial(cupy.zeros, state.size, word)
        with accumulating(key_of(state), values, make, partial(when_copied, merge)) as best:
            device.run("raise_at", (word,), cells, keys.astype(word, copy=False), best)


def find_spans(keys: Block, cells: Block, spans: KeySpans) -> Block:
    """See ``Kernels.find_spans``. A cell that is filtered out gets -1 too."""
    with device_of(keys) as (cupy, device):
        word = np.promote_types(keys.dtype, np.uint32)
        numbers = cupy.empty(keys.size, np.int64)
        wide_keys, lows, highs = (
            array.astype(word, copy=False)
            for array in (keys, uploaded(spans.lows, keys), uploaded(spans.highs, keys))
        )
        arguments = wide_keys, uploaded(spans.firsts, keys), lows, highs, numbers
        device.run("find_spans", (word,), cells, *arguments)
        return numbers


def add_by_group(batch: Batch, sums: HostArray) -> None:
    cells = members(batch)
    places = cells.values * np.uint32(sums.shape[1]) + batch.flat(batch.values)
    add_at(Filtered(places, cells.keep), None, sums.reshape(-1))


def add_outlines(batch: Batch, state: Outlines) -> None:
    """Take grouped sums and extremes of the elements' positions."""
    assert batch.place is not None
    corner, batch = batch.place.corner, replace(batch, where=None)
    add_sums(batch, None, state.areas, skipna=False)
    for column, axis in enumerate(range(len(batch.shape))[-state.sums.shape[1] :]):
        along = positions(batch.shape, axis, batch.values) + corner[axis]
        starts, stops = (replace(batch, columns=(ends,)) for ends in (along, along + 1))
        add_sums(starts, state.sums[:, column], None, skipna=False)
        add_extremes(starts, state.starts[:, column], greatest=False, skipna=False)
        add_extremes(stops, state.stops[:, column], greatest=True, skipna=False)


def count_in_spans(batch: Batch, spans: KeySpans, counts: HostArray) -> None:
    assert spans.shifts is not None
    which, keys = _in_spans(batch, spans)
    lows, shifts = (uploaded(table, keys)[which.values] for table in (spans.lows, spans.shifts))
    places = which.values * counts.shape[1] + ((keys - lows) >> shifts).astype(np.intp)
    add_at(Filtered(places.astype(np.uint32), which.keep), None, counts.reshape(-1))


def collect_in_spans(batch: Batch, spans: KeySpans, room: int, receiver: Receiver) -> None:
    def use(pairs: HostArray) -> None:
        receiver.use(pairs[:, 0].astype(np.intp), pairs[:, 1].astype(spans.lows.dtype), None)

    collect_pairs(*_in_spans(batch, spans), room, Receiver(receiver.key, use))


def _in_spans(batch: Batch, spans: KeySpans) -> tuple[Filtered, Block]:
    """Return the span of each element that is in one, and every element's key."""
    keys = to_keys(batch.flat(batch.values))
    which = find_spans(keys, members(batch), spans)
    return Filtered(np.maximum(which, 0), which >= 0), keys
