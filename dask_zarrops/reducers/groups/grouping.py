"""Which elements go to which cell of a result."""

from dataclasses import dataclass

import numpy as np
from dask.utils import format_bytes

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.reducers.groups.slots import places_in


@dataclass(frozen=True, eq=False)
class Labelling:
    """The groups that labels divide the reduced axes into."""

    dtype: DType
    known: HostArray | None
    """The result's labels, sorted, unless they are all those that occur."""
    expected: int
    """About how many there are, for sizing tasks."""
    max_labels: int
    max_bytes: int
    only_positive: bool = False
    is_numbered: bool = False
    """Whether the labels are codes from 0, so that the groups are one more axis of the cells."""

    @classmethod
    def numbered(cls, count: int, max_bytes: int) -> "Labelling":
        codes = np.arange(count, dtype=np.int32)
        return cls(codes.dtype, codes, count, count, max_bytes, is_numbered=True)

    def is_wanted(self, labels: HostArray) -> HostArray:
        if self.known is not None:
            return places_in(self.known, labels) >= 0
        return labels > 0 if self.only_positive else np.ones(labels.size, bool)

    def check(self, count: int, bytes_each: int) -> None:
        check_label_count(count, self.max_labels)
        if count * bytes_each > self.max_bytes:
            raise LimitError(
                f"{count:,} labels need {format_bytes(count * bytes_each)} of state in one task, over "
                f"the limit of {format_bytes(self.max_bytes)} in zarrops.max-state-size; pass "
                "labels=, so that the kept axes can be cut to suit, or take some labels at a time"
            )


def check_label_count(count: int, max_labels: int) -> None:
    if count > max_labels:
        raise LimitError(
            f"there are more than {max_labels:,} labels; choose some with labels= or region=, "
            "or raise zarrops.max-labels"
        )


@dataclass(frozen=True)
class Grouping:
    """The cells of a reduction: a position or a window along each kept axis, and perhaps a label."""

    kept: tuple[int, ...] = ()
    """In the result's order."""
    labelling: Labelling | None = None
    windows: Shape = ()
    """For a coarsening, which keeps every axis: how many neighbours along each share a cell."""

    @classmethod
    def in_windows(cls, windows: Shape) -> "Grouping":
        return cls(tuple(range(len(windows))), windows=windows)

    @property
    def numbered(self) -> int | None:
        """The number of groups, if they are numbered. Every cell then has a state for each."""
        labelling = self.labelling
        return labelling.expected if labelling and labelling.is_numbered else None
