"""Histogram edges restated in the data's own dtype, so that kernels never round a value.

A value's *slot* is the number of cuts that are at most the value: 0 below the first edge or for
NaN, ``i + 1`` in bin ``i``, and ``bins + 1`` above the last edge.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.keys import from_keys, key_limits, to_keys


@dataclass(frozen=True, eq=False)
class Cuts:
    values: HostArray
    """The least value of each slot from 1 on. Slots that no value can reach have no cut."""
    slots: int
    offset_and_scale: HostArray | None
    """``origin, scale`` if ``(value - origin) * scale`` rounds to a cut next to the value."""
    linspace: tuple[HostArray, HostArray] | None
    """If ``k * step + start`` rounds to edge ``k``: ``[start, step]``, and an empty array of the
    edges' dtype."""

    def slots_of(self, values: HostArray) -> HostArray:
        """Return each value's slot. This is the reference that the kernels must match."""
        return np.where(values == values, self.values.searchsorted(values, "right"), 0)

    @cached_property
    def keys(self) -> HostArray:
        return to_keys(self.values)

    @cached_property
    def table(self) -> HostArray:
        """For an 8- or 16-bit dtype: the slot of every bit pattern."""
        every = np.arange(1 << 8 * self.values.itemsize).astype(f"u{self.values.itemsize}")
        return self.slots_of(every.view(self.values.dtype)).astype(np.uint32)

    @cached_property
    def class_ends(self) -> HostArray:
        """For every bit pattern, the last of the run of patterns around it that share its slot."""
        ends = np.flatnonzero(np.diff(self.table, append=-1))
        return np.repeat(ends.astype(np.uint16), np.diff(ends, prepend=-1))


def cuts_for(edges: HostArray, dtype: DType, limits: tuple[Any, Any] | None = None) -> Cuts:
    """Cuts that sort values of ``dtype`` as NumPy's comparisons with ``edges`` do.

    ``limits`` is the ``range`` of uniform bins. NumPy compares integers with it exactly, and
    only then rounds them to the dtype of the edges.
    """
    with np.errstate(all="ignore"):
        edges = edges.astype(np.result_type(edges, dtype))
        cuts = _float_cuts(edges, dtype) if dtype.kind == "f" else _int_cuts(edges, dtype, limits)
        offset_and_scale = _offset_and_scale(edges, cuts)
        computable = (
            offset_and_scale is not None and cuts.size == edges.size and edges.dtype in ("f4", "f8")
        )
        return Cuts(
            cuts,
            len(edges) + 1,
            offset_and_scale,
            _linspace_parameters(edges, limits) if computable else None,
        )


def _linspace_parameters(
    edges: HostArray, limits: tuple[Any, Any] | None
) -> tuple[HostArray, HostArray] | None:
    """Try the sums that linspace does, and keep one only if it gives every inner edge exactly."""
    for working in (np.float32, np.float64):
        start, stop = np.array(limits or edges[[0, -1]], working)
        step = (stop - start) / (len(edges) - 1)
        remade = np.arange(len(edges) - 1).astype(working) * step + start
        if np.array_equal(remade.astype(edges.dtype), edges[:-1]):
            return np.array([start, step], working), edges[:0].copy()
    return None


def _float_cuts(edges: HostArray, dtype: DType) -> HostArray:
    cuts = edges.astype(dtype)
    too_low = cuts < edges
    too_low[-1] = cuts[-1] <= edges[-1]
    cuts[too_low] = np.nextafter(cuts[too_low], dtype.type(np.inf))
    cuts[cuts == 0] = -0.0  # The lower zero, for kernels that compare keys.
    return cuts[:-1] if edges[-1] == np.inf else cuts


def _int_cuts(edges: HostArray, dtype: DType, limits: tuple[Any, Any] | None) -> HostArray:
    low, high = limits or (edges[:1], edges[-1:])
    first = _least_where(lambda v: v >= low, 1, dtype)
    beyond = _least_where(lambda v: v > high, 1, dtype)
    if not first.size:
        return first
    inner = _least_where(lambda v: v.astype(edges.dtype) >= edges[1:-1], len(edges) - 2, dtype)
    inner = np.maximum(inner, first)
    if beyond.size:
        unreached = np.repeat(beyond, len(edges) - 2 - len(inner))
        inner = np.concatenate([np.minimum(inner, beyond), unreached])
    return np.concatenate([first, inner, beyond])


def _least_where(holds: Callable[[HostArray], HostArray], count: int, dtype: DType) -> HostArray:
    """Bisect for the least integer that passes each rising test; drop tests that none passes."""
    low = np.zeros(count, f"u{dtype.itemsize}")
    high = np.full_like(low, key_limits(dtype)[1])
    for _ in range(8 * dtype.itemsize):
        middle = low + (high - low) // 2
        passed = holds(from_keys(middle, dtype))
        low, high = np.where(passed, low, middle + 1), np.where(passed, middle, high)
    least = from_keys(high, dtype)
    return least[holds(least)]


def _offset_and_scale(edges: HostArray, cuts: HostArray) -> HostArray | None:
    """An origin and scale that are proven for these cuts, or None if the edges are uneven.

    Rounded arithmetic is monotonic, so it is enough to try each cut and the value before it.
    Asking for a quarter of a bin where half would do leaves room for a GPU's fused operations.
    """
    if cuts.size < 2 or cuts.itemsize not in (4, 8):
        return None
    least = key_limits(cuts.dtype)[0]
    before = from_keys(np.maximum(to_keys(cuts), least + 1) - 1, cuts.dtype)
    probes = np.concatenate([cuts, before])
    slots = cuts.searchsorted(probes, "right")
    origin, span = float(edges[0]), np.float64(float(edges[-1]) - float(edges[0]))
    single = cuts.dtype == np.float32 and cuts.size < 1 << 18
    for working in (np.float32, np.float64) if single else (np.float64,):
        offset_and_scale = np.array([origin, (len(edges) - 1) / span], working)
        position = np.clip(
            (probes.astype(working) - offset_and_scale[0]) * offset_and_scale[1], 0, cuts.size - 1
        )
        normal = 1e-30 < offset_and_scale[1] < 1e30  # Flushing a subnormal then moves nothing.
        if normal and np.all((position >= slots - 1.25) & (position <= slots + 0.25)):
            return offset_and_scale
    return None
