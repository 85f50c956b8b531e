"""From labels to the slots of their groups."""

from collections.abc import Callable

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.generic.labels import distinct_labels

_MAX_TABLE = 1 << 22
_UNKNOWN = -2


def places_in(ordered: HostArray, labels: HostArray) -> HostArray:
    """Where each label is among some that are sorted, or -1."""
    if not ordered.size:
        return np.full(labels.shape, -1)
    at = np.minimum(np.searchsorted(ordered, labels), ordered.size - 1)
    return np.where(ordered[at] == labels, at, -1)


class LabelSlots:
    """Gives a slot to each label when it is first met."""

    def __init__(self, dtype: DType, is_wanted: Callable[[HostArray], HostArray]) -> None:
        self.labels, self.slots = np.empty(0, dtype), np.empty(0, np.intp)
        """Those met so far, sorted, and their slots."""
        self._is_wanted = is_wanted
        self._table = np.zeros(0, np.int32)
        """For small integers, which need no search: the slot, -1 or _UNKNOWN."""

    def __call__(self, labels: HostArray, backend: Backend) -> HostArray:
        if (
            labels.dtype.kind not in "iu"
            or labels.min() < 0
            or (most := int(labels.max())) >= _MAX_TABLE
        ):
            return self._searched(labels)
        if most >= self._table.size:
            old, self._table = self._table, np.full(min(2 * most + 1, _MAX_TABLE), _UNKNOWN, "i4")
            self._table[: old.size] = old
        if (new := backend.kernels_for(labels).mark_new(labels, self._table, _UNKNOWN)).size:
            self._table[new] = self._searched(new)
        return self._table.take(labels.astype(np.intp)).astype(np.intp)

    def _searched(self, labels: HostArray) -> HostArray:
        at = places_in(self.labels, labels)
        new = distinct_labels(labels[at < 0])
        if (new := new[self._is_wanted(new)]).size:
            order = np.argsort(both := np.concatenate([self.labels, new]), kind="stable")
            self.slots = np.concatenate([self.slots, np.arange(self.slots.size, both.size)])[order]
            self.labels = both[order]
            at = places_in(self.labels, labels)
        return np.where(at < 0, -1, self.slots[at]) if self.slots.size else at
