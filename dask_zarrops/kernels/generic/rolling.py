"""Rolling windows with NumPy's own functions, bit for bit as ``cpu.along_loops`` has them.

One job may compute a value twice, as ``r == r.max()`` does, and on either back end. So this is van
Herk's method too, and merges the same values in the same order and dtypes.

The axis is cut into *stretches* of one window's length, and a *slot* is a position within one. A
stretch's *head* is all of it up to a slot, and its *tail* is the rest.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.generic.along import FEW_VALUES, SHORT_STEP, by_few_rows
from dask_zarrops.kernels.rolling import RollingStatistic

_Merge: TypeAlias = Callable[..., HostArray]
"""Joins what is known of two runs of values. It takes ``out``, as a ufunc does."""

_MERGES: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_FEW_VARIANCES, _VARIANCES_PER_TURN = 1 << 13, 1 << 11
"""Each takes about 130 bytes while it is computed."""


class Roller:
    """See ``Kernels.Roller``. The counts of valid values are rolled like any other sum."""

    def __init__(self, statistic: RollingStatistic, lines: int) -> None:
        self._statistic, length = statistic, statistic.length
        self._counts, self._rows_at_once = None, _rows_at_once(statistic, lines)
        if statistic.kind == "var":
            self._totals = _Windows(length, _pooled, np.zeros((3, lines)))
            return
        empty = np.full(lines, statistic.identity)
        self._totals = _Windows(length, _MERGES[statistic.kind], empty, statistic.total_dtype)
        if statistic.needs_counts:
            self._counts = _Windows(length, np.add, np.zeros(lines, np.min_scalar_type(length)))

    def __call__(self, position: int, rows: HostArray) -> HostArray:
        def roll(first: int, some: HostArray) -> HostArray:
            return self._rolled(position + first, some)

        return by_few_rows(roll, rows, self._rows_at_once, self._statistic.dtype)

    def _rolled(self, position: int, rows: HostArray) -> HostArray:
        statistic, rows = self._statistic, np.ascontiguousarray(rows, self._statistic.dtype)
        valid = rows == rows if statistic.skipna else np.ones(rows.shape, bool)
        values = rows if valid.all() else np.where(valid, rows, statistic.identity)
        if statistic.kind == "var":
            return self._variances(position, values, valid)
        result = self._totals(position, values)
        if self._counts:
            counts = self._counts(position, valid.view(np.uint8))
            if statistic.kind == "mean":
                np.divide(result, counts, out=result, dtype=result.dtype)
            if counts.min() < statistic.min_count:
                result[counts < statistic.min_count] = np.nan
        return result

    def _variances(self, position: int, values: HostArray, valid: HostArray) -> HostArray:
        statistic = self._statistic
        alone = np.stack([valid, values, values - values], axis=1, dtype=np.float64)
        counts, _, squares = self._totals(position, alone).swapaxes(0, 1)
        result = (squares / (counts - statistic.ddof)).astype(statistic.dtype)
        result[counts < max(statistic.min_count, statistic.ddof)] = np.nan
        return result


def _rows_at_once(statistic: RollingStatistic, lines: int) -> int:
    """Return how many rows to roll in one go, so that the arrays made from them are small."""
    if statistic.kind != "var":
        return max(1, FEW_VALUES // lines)
    # Variances take a turn of Python for each slot, so few lines need many stretches beside them.
    stretches = _VARIANCES_PER_TURN // lines
    return max(1, _FEW_VARIANCES // lines, stretches * statistic.length)


def _pooled(one: HostArray, other: HostArray, out: HostArray) -> HostArray:
    """Chan's formula. The last axis but one has a count, a mean and a sum of squared deviations."""
    count, shift = one[..., 0, :] + other[..., 0, :], other[..., 1, :] - one[..., 1, :]
    share = other[..., 0, :] / np.maximum(count, 1)
    between = shift * (one[..., 0, :] * share) * shift
    out[..., 2, :] = one[..., 2, :] + other[..., 2, :] + between
    out[..., 1, :] = one[..., 1, :] + shift * share
    out[..., 0, :] = count
    return out


class _Windows:
    """Merges each window from the tail of one stretch and the head of the next.

    The ring has a row for each position in a stretch, and a last one that stays empty.
    """

    def __init__(
        self, length: int, merge: _Merge, empty: HostArray, total_dtype: DType | None = None
    ) -> None:
        self._length, self._merge = length, merge
        self._ring = np.repeat(empty[None], length + 1, axis=0)
        self._head = self._empty = empty.astype(total_dtype or empty.dtype)

    def __call__(self, position: int, rows: HostArray) -> HostArray:
        """Take the rest of one stretch, then all the whole ones at once, and then the start of the last."""
        out, start = np.empty(rows.shape, self._ring.dtype), 0
        while left := len(rows) - start:
            slot = (position + start) % self._length
            slots = min(self._length - slot, left)
            stretches = left // slots if slots == self._length else 1
            part = slice(start, start + stretches * slots)
            shape = stretches, slots, *rows.shape[1:]
            self._advance(slot, *(a[part].reshape(shape).swapaxes(0, 1) for a in (rows, out)))
            start = part.stop
        return out

    def _advance(self, slot: int, values: HostArray, out: HostArray) -> None:
        """The first two axes are the slots from this one on, and the stretches."""
        ring, stop = self._ring, slot + len(values)
        heads = np.empty(values.shape, self._head.dtype)
        self._accumulate(self._head, values, heads)
        self._merge(ring[slot + 1 : stop + 1], heads[:, 0], out=out[:, 0])
        ring[slot:stop], self._head = values[:, -1], heads[-1, -1].copy()
        if values.shape[1] > 1:
            tails = np.empty_like(out[:, 1:])
            tails[-1] = ring[-1]
            self._accumulate(self._empty, values[:0:-1, :-1], tails[-2::-1])
            self._merge(tails, heads[:, 1:], out=out[:, 1:])
        if stop == self._length:
            backwards = ring[-2:0:-1]
            self._accumulate(self._empty, backwards, backwards)
            self._head = self._empty

    def _accumulate(self, first: HostArray, values: HostArray, out: HostArray) -> None:
        """Put the running totals in ``out``. They are added up in the dtype of ``first``, and only then cast."""
        total = np.broadcast_to(first, values.shape[1:]).copy()
        if isinstance(self._merge, np.ufunc) and total.size < SHORT_STEP:
            steps = np.concatenate([total[None], values], dtype=total.dtype)
            out[...] = self._merge.accumulate(steps, dtype=total.dtype)[1:]
            return
        for step, row in enumerate(values):
            out[step] = self._merge(total, row, out=total)
