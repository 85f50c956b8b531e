"""What every back end provides."""

from collections.abc import Callable
from typing import Protocol

from dask_zarrops.kernels.batches import Batch, Moments, Outlines, SlotFinder
from dask_zarrops.kernels.blocks import Block, HostArray, Receiver
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, KeySpans
from dask_zarrops.kernels.rolling import RollingStatistic, RunningTotals


class PatternCounts(Protocol):
    """A count for every bit pattern of an 8- or 16-bit dtype."""

    def add(self, values: Block) -> None: ...

    def totals(self) -> HostArray:
        """Return the count of each bit pattern."""


class LanedCounts(PatternCounts, Protocol):
    """The compiled back end's table, which the compiled read loop can count into directly."""

    def lanes_for(self, count: int) -> tuple[HostArray, HostArray]:
        """Counters that cannot overflow with that many more values, and the value classes."""


class Kernels(Protocol):
    """``values`` are flat, contiguous and native-endian.

    States and results are on the host. A device may put off changing them until
    ``Backend.settle``, and that goes for calling a receiver too.
    """

    @property
    def ValueTable(self) -> Callable[[int, HostArray | None], PatternCounts]:
        """Makes a table, given the values' itemsize and their class ends or None.

        A class is a run of bit patterns, and ``class_ends[p]`` is the last of the class of ``p``. A
        value may be counted as any other of its class that occurs: as one in the same bin, say.
        """

    @property
    def Roller(self) -> Callable[[RollingStatistic, int], Callable[[int, Block], Block]]:
        """Makes the state of a rolling statistic, given the number of lines.

        That is called with a position and the next rows, which are on the host and have a
        column for each line. It casts them to the statistic's dtype, and returns the statistic of
        the window that ends in each row, with the same bits on every back end and however the
        rows are divided.
        After a start in mid-axis, the windows that reach back before it mean nothing.
        """

    def run_totals(self, totals: RunningTotals, position: int, rows: HostArray) -> HostArray:
        """Add each row to the ``recent`` totals, in their dtype, and return ``earlier + recent`` after each."""

    def fill_forward(
        self, rows: HostArray, latest: HostArray, ages: HostArray, limit: int
    ) -> HostArray:
        """Return the rows with each NaN replaced by the last value, if that is within the limit.

        ``latest`` and ``ages`` are each column's last value and the number of rows since.
        """

    def first_extremes(self, values: Block, axis: int, greatest: bool) -> tuple[Block, Block]:
        """Return the extremes along an axis and their first positions. A NaN beats any number.

        The values may have any shape and strides, and the results keep the axis.
        """

    def add_sums(
        self, batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
    ) -> None:
        """Add each value times its weight to its cell's total, and the weight to its count."""

    def add_moments(self, batch: Batch, state: Moments, skipna: bool) -> None: ...

    def add_extremes(self, batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
        """With ``skipna``, a NaN in the state means that the cell has no value yet."""

    def add_outlines(self, batch: Batch, state: Outlines) -> None:
        """Add the positions of a grouped batch's elements to their groups."""

    def grouped(self, batch: Batch, slots_of: SlotFinder, by_line: bool = False) -> Batch | None:
        """Return a labelled batch as kernels take it, or None if it has no member of any group.

        With ``by_line`` every element's run is listed, and none passes the end of the last axis.
        """

    def add_by_group(self, batch: Batch, sums: HostArray) -> None:
        """Do ``add_at`` in each cell's row of ``sums``, for a grouped batch whose values are slots."""

    def count_in_spans(self, batch: Batch, spans: KeySpans, counts: HostArray) -> None:
        """Count a grouped batch's keys in the buckets of their spans. Each span has a row."""

    def collect_in_spans(
        self, batch: Batch, spans: KeySpans, room: int, receiver: Receiver
    ) -> None:
        """Give the receiver the span, the key and the weight or None of what lies in the spans."""

    def find_runs(self, labels: HostArray, row_length: int) -> tuple[HostArray, HostArray]:
        """The start of each run of equal labels, with the end of the last; and each run's label.

        Every row starts a run.
        """

    def mark_new(self, labels: HostArray, table: HostArray, unknown: int) -> HostArray:
        """The distinct labels whose entries in the table are ``unknown``.

        It leaves placeholders in those entries, which the caller must replace.
        """

    def find_spans(self, keys: Block, cells: Block, spans: KeySpans) -> Block:
        """For each key, the number of the span that holds it among those of its cell, or -1."""

    def with_extremes(
        self, values: Block, use: Callable[[HostArray, bool], object], finite: bool = False
    ) -> None:
        """Call ``use`` with the extremes and whether there is a NaN, perhaps in several parts.

        The extremes are the least and the greatest value that is not NaN, or empty if none is.
        With ``finite``, infinities are left out too.
        """

    def count_slots(self, values: Block, cuts: Cuts, counts: HostArray) -> None:
        """Add to ``counts`` the number of values in each slot."""

    def find_slots(self, values: Block, cuts: Cuts) -> Block:
        """Each value's slot, as uint32."""

    def add_at(self, slots: Block, weights: Block | None, sums: HostArray) -> None:
        """Add each weight, or 1, to its slot of ``sums``, which has a 64-bit or complex dtype."""

    def look_up(self, table: HostArray, values: HostArray) -> HostArray:
        """Return the table's entry for the bits of each 8- or 16-bit value, in any shape and strides."""

    def compress(self, values: Block, keep: Block) -> Block:
        """``values[keep]``. On a device it is a ``Filtered``, which only kernels can take."""

    def distinct(self, values: Block, receiver: Receiver, weights: Block | None = None) -> None:
        """Give the receiver values and their counts: in no order, and perhaps in several parts."""

    def collect(self, values: Block, receiver: Receiver) -> None:
        """Give the receiver each value at least once."""

    def count_keys(self, values: Block, ranges: KeyRanges, state: KeyCounts) -> None:
        """Add the values' keys to ``state``."""

    def select_keys(self, values: Block, ranges: KeyRanges, room: int, receiver: Receiver) -> None:
        """Give the receiver the keys that lie in the ranges, in no order.

        If it is due more than ``room`` in all, it may get only that many.
        """
