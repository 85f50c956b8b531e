"""Where each piece of a dask array goes in the result, once the pieces' extents are known."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.blocks import Block, DType, HostArray
from dask_zarrops.kernels.moving import joined
from dask_zarrops.storage.grid import Region, shape_of

PieceExtent = tuple[int, ...]
"""A piece's shape; or, for one that is made of runs, their lengths."""


class Runs(NamedTuple):
    """What a mask keeps of an N-D block: several stretches of the flat result, end to end.

    ``Conversion`` gives any other block in this form too, with its shape as the lengths.
    """

    values: Block
    lengths: PieceExtent


class Portion(NamedTuple):
    """The part of a piece that lies in a box of the result: ``box[target] = piece[source]``."""

    piece: int
    source: tuple[slice, ...]
    target: tuple[slice, ...]


class Tiling(Protocol):
    shape: tuple[int, ...]
    chunks: Sequence[Sequence[int]]

    def portions(self, box: Region) -> Iterator[Portion]: ...


class GridTiling:
    """Pieces on a grid, numbered in C order."""

    def __init__(self, chunks: Sequence[Sequence[int]]) -> None:
        self.chunks = chunks
        self.shape = tuple(map(sum, chunks))

    @classmethod
    def of(cls, counts: tuple[int, ...], extents: Sequence[PieceExtent]) -> "GridTiling":
        if any(len(extent) != len(counts) for extent in extents):
            raise DataChangedError(f"the array has {len(counts)} dimensions, but a block has not")
        chunks = [
            [extents[i * prod(counts[axis + 1 :])][axis] for i in range(count)]
            for axis, count in enumerate(counts)
        ]
        if list(extents) != list(product(*chunks)):
            raise DataChangedError("the blocks' shapes do not fit together into one array")
        return cls(chunks)

    @cached_property
    def _edges(self) -> list[list[int]]:
        return [[0, *accumulate(sizes)] for sizes in self.chunks]

    def portions(self, box: Region) -> Iterator[Portion]:
        for axes in product(*map(_overlaps, self._edges, box)):
            piece = 0
            for (number, _, _), sizes in zip(axes, self.chunks):
                piece = piece * len(sizes) + number
            yield Portion(piece, tuple(axis[1] for axis in axes), tuple(axis[2] for axis in axes))


class RunTiling:
    """The flat result of masking an N-D array whose blocks are whole after axis ``split``.

    In C order, each position on the axes before ``split`` takes one run from every block in line.
    """

    def __init__(
        self, blocks: Sequence[Sequence[int]], split: int, extents: Sequence[PieceExtent]
    ) -> None:
        shape = (*map(sum, blocks[:split]), len(blocks[split]))
        lengths, pieces, offsets = (np.empty(shape, np.int64) for _ in range(3))
        spans: Any = [
            [slice(end - n, end) for n, end in zip(s, accumulate(s))] for s in blocks[:split]
        ]
        for piece, (at, extent) in enumerate(zip(product(*spans, range(shape[-1])), extents)):
            runs = np.array(extent).reshape(lengths[at].shape)
            lengths[at], pieces[at] = runs, piece
            offsets[at] = runs.cumsum().reshape(runs.shape) - runs
        used = lengths.ravel() > 0
        self._edges = np.concatenate([[0], lengths.ravel()[used].cumsum()])
        self._pieces, self._offsets = pieces.ravel()[used], offsets.ravel()[used]
        self.shape: tuple[int, ...] = (int(self._edges[-1]),)
        # Runs have no typical size, and this makes each region one object.
        self.chunks: Sequence[Sequence[int]] = [[1]]

    def portions(self, box: Region) -> Iterator[Portion]:
        for run, source, target in _overlaps(self._edges, box[0]):
            offset = int(self._offsets[run])
            within = slice(source.start + offset, source.stop + offset)
            yield Portion(int(self._pieces[run]), (within,), (target,))


def _overlaps(edges: Sequence[int] | HostArray, span: range) -> list[tuple[int, slice, slice]]:
    """Each interval that meets a span, and the part they share, within the one and the other."""
    overlaps = []
    for number in range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop)):
        low = int(edges[number])
        start, stop = max(low, span.start), min(int(edges[number + 1]), span.stop)
        if start < stop:
            in_interval = slice(start - low, stop - low)
            in_span = slice(start - span.start, stop - span.start)
            overlaps.append((number, in_interval, in_span))
    return overlaps


def assembled(
    box: Region,
    dtype: DType,
    portions: Sequence[Portion],
    values_of: Callable[[Sequence[Portion]], Iterator[Block]],
) -> Block:
    """Return a box of the result from its portions."""
    if len(portions) == 1:
        (values,) = values_of(portions)
        return values
    places = (portion.target for portion in portions)
    return joined(shape_of(box), dtype, zip(places, values_of(portions), strict=True))
