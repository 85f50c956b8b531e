"""The states of one aggregation within a scan task."""

from dataclasses import replace
from math import prod

import numpy as np

from dask_zarrops.execute.scans.tables import ValueTables
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets
from dask_zarrops.kernels.blocks import SHORT_ROW, Block, HostArray, Shape, is_narrow
from dask_zarrops.plan.aggregations import Aggregation, Terms
from dask_zarrops.plan.expressions import Expr
from dask_zarrops.plan.positions import positions_of, taken
from dask_zarrops.reducers.base import Partial, Reducers
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region


class Cells:
    """One aggregation's states for the cells in a task's box."""

    def __init__(
        self,
        number: int,
        aggregation: Aggregation,
        box: Region,
        groups: range | None,
        reducers: Reducers,
        backend: Backend,
    ) -> None:
        self.kept, self.box, self.reducers = frozenset(aggregation.kept), box, reducers
        self.number, self._codes = number, aggregation.codes_along
        self.is_wide = not is_narrow(aggregation.terms.columns[0].dtype)
        self.tile = tuple(len(span) if axis in self.kept else 1 for axis, span in enumerate(box))
        self.takes_weights = all(reducer.takes_weights for reducer in reducers)
        self.needs_places = any(reducer.needs_places for reducer in reducers)
        self.is_vectorised = all(reducer.is_vectorised for reducer in reducers)
        self.takes_tables = self.takes_weights and aggregation.terms.by is None
        self.prefers_tables = self.takes_tables and any(r.prefers_tables for r in reducers)
        by, along = aggregation.terms.by, self._codes
        # A program's rows end where the group may change.
        has_plain_groups = by is None or (
            groups and along and prod(map(len, box[along.axis + 1 :])) >= SHORT_ROW
        )
        self.fits_a_program = bool(
            has_plain_groups
            and not aggregation.terms.selection
            and all(reducer.fits_a_program for reducer in reducers)
        )
        self.terms: Terms[Expr] = Terms(())
        """In the segment that is being read."""
        self.seen = 0
        self._groups = groups
        self._members: HostArray | None = None
        """If places matter and the task has only some of the groups: where their members are."""
        if self.needs_places and along and groups and len(groups) != aggregation.groups:
            self._members = np.flatnonzero(self._slots_of(along.codes) >= 0)
        cells = prod(self.tile) * (1 if groups is None else len(groups))
        self._states = [reducer.start(cells) for reducer in reducers]
        self._tables = ValueTables(prod(self.tile), backend)

    def targets(self, box: Region) -> Targets:
        """Return the cells that a part of the task's box is reduced into."""
        if not self.kept:
            ones = (1,) * len(box)
            return Targets(ones, (0,) * len(box), ones)
        corner = [s.start - o.start if n > 1 else 0 for s, o, n in zip(box, self.box, self.tile)]
        shape = [len(span) if n > 1 else 1 for span, n in zip(box, self.tile)]
        return Targets(self.tile, tuple(corner), tuple(shape))

    def add(self, batch: Batch) -> None:
        if self.prefers_tables and self._tables.accepts(batch):
            self._tables.add(batch)
        elif self._members is not None:
            self._add_members(batch, self._members)
        elif self._groups is None or self.needs_places:
            self.update(batch)
        elif grouped := batch.kernels.grouped(batch, self._slots_of):
            self.update(grouped)

    def _add_members(self, batch: Batch, members: HostArray) -> None:
        """Reduce a batch as if the labelled axis had only the members, labelled by their slots."""
        assert self._codes is not None
        assert batch.place is not None
        axis, place = self._codes.axis, batch.place
        assert place.origin[axis] == 0, "a task that has only some groups has all of this axis"
        start = place.corner[axis]
        first, stop = members.searchsorted([start, start + batch.shape[axis]]).tolist()
        if first == stop:
            return
        index = *grid.whole(batch.shape[:axis]), positions_of(members[first:stop] - start)

        def along(shape: Shape, length: int) -> Shape:
            return *shape[:axis], length, *shape[axis + 1 :]

        def of_members(array: Block) -> Block:
            return taken(array, index) if array.shape[axis] > 1 else array

        batch = batch.mapped(of_members)
        place = place._replace(
            corner=along(place.corner, first), extent=along(place.extent, members.size)
        )
        assert batch.labels is not None
        slots = self._slots_of(batch.labels)
        self.update(
            replace(batch, shape=along(batch.shape, stop - first), place=place, labels=slots)
        )

    def place(self, box: Region) -> BatchPlace | None:
        if not self.needs_places:
            return None
        corner, origin = (tuple(span.start for span in region) for region in (box, self.box))
        return BatchPlace(corner, origin, grid.shape_of(self.box), tuple(sorted(self.kept)))

    def slots_along(self, axis: int, span: range) -> HostArray | None:
        """Return the group of each of some positions, or -1; None if groups do not vary along the axis."""
        if self._groups is None or self._codes is None or self._codes.axis != axis:
            return None
        return self._slots_of(self._codes.codes[span.start : span.stop])

    def _slots_of(self, codes: HostArray, _: Backend | None = None) -> HostArray:
        assert self._groups is not None
        start, stop = self._groups.start, self._groups.stop
        slots = np.subtract(codes, start, dtype=np.intp)
        slots[(codes < start) | (codes >= stop)] = -1
        return slots

    def update(self, batch: Batch) -> None:
        for reducer, state in zip(self.reducers, self._states):
            reducer.update(state, batch)

    def partial(self) -> Partial:
        for batch in self._tables.drained():
            self.update(batch)
        pairs = zip(self.reducers, self._states)
        return Partial(self.seen, {type(r): r.compact(state) for r, state in pairs})
