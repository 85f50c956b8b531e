"""Quantiles by group where each cell's series is short: by sorting each group's share of it."""

from dataclasses import dataclass
from math import prod

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.generic.labels import distinct_labels
from dask_zarrops.reducers.base import VALUES, Progress, Reducers, Result, Statistic
from dask_zarrops.reducers.groups.grouping import Labelling, check_label_count
from dask_zarrops.reducers.groups.slots import places_in
from dask_zarrops.reducers.quantiles.choosing import answers_of, with_nans
from dask_zarrops.reducers.quantiles.methods import Quantiles
from dask_zarrops.reducers.quantiles.samples import Samples, SortedRows, joined


@dataclass(frozen=True, eq=False)
class SortedGroups(Statistic):
    quantiles: Quantiles
    samples: Samples
    labelling: Labelling
    skipna: bool
    most_members: int = 0

    label = "quantile"
    finds_labels = True

    @property
    def held_bytes(self) -> int:
        return self.samples.element_bytes

    def nbytes(self, cells: int) -> int:
        answers = 16 * self.quantiles.q.size
        if self.most_members:
            return (self.samples.element_bytes * self.most_members + answers) * cells
        groups = max(1, self.labelling.expected)
        if self.labelling.is_numbered:
            cells //= groups
        return self.samples.nbytes(cells) + answers * groups * cells

    def first(self) -> Reducers:
        return (self.samples,)

    def result(self, progress: Progress) -> Result:
        quantiles, labels, samples = self.quantiles, self.labelling.known, progress.of(Samples)
        sample = joined(samples) if samples else None
        member_labels = sample.flat_labels() if sample else np.empty(0, self.labelling.dtype)
        labels = distinct_labels(member_labels) if labels is None else labels
        check_label_count(labels.size, self.labelling.max_labels)
        cells = progress.cells
        if self.labelling.is_numbered:  # The tile may have only some groups, numbered from 0.
            cells = prod(sample.values.shape[axis] for axis in sample.kept) if sample else cells
            labels = labels[: progress.cells // max(1, cells)]
        dtype = quantiles.dtype_for(self.samples.dtype)
        by_group = np.empty((labels.size, cells, quantiles.q.size), dtype)
        by_size, start = _by_size(member_labels, labels), 0
        for rows, valid in sample.rows() if sample else ():
            for groups, columns in by_size:
                size = columns.shape[1]
                marks = None if valid is None else valid.take(columns, 1).reshape(-1, size)
                ordered = SortedRows.of_rows(rows.take(columns, 1).reshape(-1, size), marks)
                answers = answers_of(ordered, quantiles, self.skipna)
                answers = answers.reshape(len(rows), groups.size, quantiles.q.size)
                by_group[groups, start : start + len(rows)] = answers.swapaxes(0, 1)
            start += len(rows)
        has_members = np.zeros(labels.size, bool)
        for groups, _ in by_size:
            has_members[groups] = True
        values = with_nans(by_group, has_members).reshape(labels.size * cells, *quantiles.q.shape)
        return Result({VALUES: values}, labels=None if self.labelling.is_numbered else labels)


def _by_size(member_labels: HostArray, labels: HostArray) -> list[tuple[HostArray, HostArray]]:
    """The groups of each size, and a row with the positions of each one's members."""
    slots = np.where(
        np.ma.getmaskarray(member_labels), -1, places_in(labels, np.ma.getdata(member_labels))
    )
    order = np.argsort(slots, kind="stable")
    starts = slots[order].searchsorted(np.arange(labels.size + 1))
    sizes = np.diff(starts)
    return [
        (groups, order[starts[groups, None] + np.arange(size)])
        for size in np.unique(sizes[sizes > 0])
        for groups in [np.flatnonzero(sizes == size)]
    ]
