"""What a scan reads, what it asks of the values, and how it is cut into batches."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeAlias

from dask.base import tokenize

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.scan.steps import Steps
from dask_zarrops.scan.views import ArrayView
from dask_zarrops.storage import grid

MAX_BATCHES = 4096
_MIN_TILE_BYTES = 64 << 10
"""A smaller tile costs about as much as one of this size."""

Reducers: TypeAlias = Reducer | tuple[Reducer | None, ...] | None
"""One reducer for every group, one for each group, or None when there is nothing to find out."""


def reducer_of(reducers: Reducers, group: int) -> Reducer | None:
    return reducers[group] if isinstance(reducers, tuple) else reducers


class Outcome(NamedTuple):
    """What one query found in one group."""

    seen: int
    """The elements met, with those that were masked or ignored."""
    state: Any


Outcomes: TypeAlias = dict[int, Outcome]
"""By group: the C-order number of a position on the kept axes. Groups not met are left out."""


@dataclass(frozen=True, eq=False)
class Query:
    """Which values of a scan go to one reducer."""

    steps: tuple[Steps, ...] = (Steps(),)
    """One for each segment of the view."""
    ignore: Any = None

    def __dask_tokenize__(self) -> object:
        return [steps.token for steps in self.steps], repr(self.ignore)


def batch_count(total_bytes: int, units: int, batch_bytes: int) -> int:
    """Batches of ``batch_bytes``: down to an eighth of that to give a small array 16, and up to four
    times that once there are 64, since a cluster takes some milliseconds over each task."""
    small = min(16, -(-8 * total_bytes // batch_bytes))
    plain = -(-total_bytes // batch_bytes)
    return max(1, min(units, MAX_BATCHES, max(small, min(plain, 64), plain // 4)))


def share(total: int, count: int, number: int) -> range:
    """One of ``count`` near-equal runs of ``range(total)``."""
    return range(total * number // count, total * (number + 1) // count)


@dataclass(frozen=True, eq=False)
class ChunkScan:
    """A scan of stored chunks. The segments' own steps are not run: each query brings its own."""

    view: ArrayView
    kept: tuple[int, ...]
    settings: Settings

    def __post_init__(self) -> None:
        self.view.check_size(self.settings.max_chunk_bytes)

    @cached_property
    def token(self) -> str:
        """Equal for scans that can share one read."""
        places = self.view.placement if self.kept else [
            (segment.array.__dask_tokenize__(), segment.region) for segment in self.view.segments
        ]  # fmt: skip
        return tokenize(repr(places), self.kept, repr(self.settings))

    def __dask_tokenize__(self) -> object:
        return self.token

    @property
    def kept_shape(self) -> tuple[int, ...]:
        return tuple(self.view.shape[axis] for axis in self.kept)

    @cached_property
    def tile_shapes(self) -> list[tuple[int, ...]]:
        return [
            segment.array.tile_shape(self.settings.batch_bytes) for segment in self.view.segments
        ]

    @cached_property
    def _tile_counts(self) -> list[int]:
        segments = zip(self.view.segments, self.tile_shapes)
        return [grid.cell_total(segment.region, tile) for segment, tile in segments]

    @cached_property
    def _first_tiles(self) -> list[int]:
        return [0, *accumulate(self._tile_counts)]

    @cached_property
    def batches(self) -> int:
        work = sum(
            count * max(_MIN_TILE_BYTES, prod(tile) * segment.array.layout.dtype.itemsize)
            for segment, tile, count in zip(self.view.segments, self.tile_shapes, self._tile_counts)
        )
        return batch_count(work, self._first_tiles[-1], self.settings.batch_bytes)

    def batch(self, number: int) -> Iterator[tuple[int, range]]:
        """The segments in a batch, each with a run of its tiles."""
        firsts = self._first_tiles
        tiles = share(firsts[-1], self.batches, number)
        segment = bisect_right(firsts, tiles.start) - 1
        while tiles and firsts[segment] < tiles.stop:
            start, stop = max(tiles.start, firsts[segment]), min(tiles.stop, firsts[segment + 1])
            yield segment, range(start - firsts[segment], stop - firsts[segment])
            segment += 1


@dataclass(frozen=True)
class BlockScan:
    """A scan of the blocks of one dask array, or of several that are chunked alike."""

    dtypes: tuple[DType, ...]
    kept: tuple[int, ...]
    kept_shape: tuple[int, ...]
    settings: Settings
    samples: int = 1
    """How many of the arrays ``ignore`` applies to: all but the weights."""
    rows: bool = False
    """Whether the reducer takes the arrays side by side."""
