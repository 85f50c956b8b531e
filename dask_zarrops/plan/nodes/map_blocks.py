"""A function that we know nothing of, called on each of stock's blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.boxes import intersection, relative, slices_of
from dask_zarrops.plan.grids import Partition, cell_numbers
from dask_zarrops.plan.positions import taken
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region, shape_of


class UndeclaredBlockError(Exception):
    """The function gave a block of another type, dtype or shape than its array declares.

    The plan was typed by that declaration, so only stock's graph can give stock's answer.
    """


class Argument(NamedTuple):
    view: ArrayView
    blocks: BlockGrid
    follows: tuple[int | None, ...]
    """For each axis, the node's axis whose blocks it goes in step with; None if all are taken."""


@dataclass(frozen=True, eq=False)
class MapBlocks(Node):
    function: Callable[[Shape, Sequence[HostArray]], object]
    """Takes a block's index and, of each argument, the values that the block is made from."""
    arguments: tuple[Argument, ...]
    blocks: Partition
    partition: Partition
    """A box has several blocks where their arguments overlap, so that they share what they read."""
    declared_dtype: DType
    layer: str
    """The name of stock's layer."""
    word: str

    @property
    def name(self) -> str:
        return self.word

    @cached_property
    def token(self) -> str:
        return digest(self.layer, self.blocks, [view.token for view in self.inputs])

    @property
    def dtype(self) -> DType:
        return self.declared_dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return tuple(argument.view for argument in self.arguments)

    def chunk_edges(self, axis: int) -> HostArray:
        return self.blocks.edges[axis]

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        lines = tuple(span.line for span in spans)

        def behind(axis: int, starts: HostArray, stops: HostArray, followed: int | None) -> Spans:
            if followed is None:
                return Spans((axis, lines), starts[:1], stops[-1:])
            along, cuts = spans[followed], self.blocks.edges[followed]
            firsts, lasts = cell_numbers(along.starts, cuts), cell_numbers(along.stops - 1, cuts)
            return along._replace(starts=starts[firsts], stops=stops[lasts])

        return [
            list(map(behind, range(len(follows)), blocks.starts, blocks.stops, follows))
            for _, blocks, follows in self.arguments
        ]

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        wholes = {index: self.blocks.box(index) for index in self.blocks.meeting(box)}
        if len(wholes) == 1:
            ((index, whole),) = wholes.items()
            return self._block(index, values)[slices_of(relative(box, whole))]
        out, held = np.empty(shape_of(box), self.dtype), self.needs(box)
        for index, whole in wholes.items():
            parts = map(relative, self.needs(whole), held)
            block = self._block(index, list(map(taken, values, parts)))
            both = intersection(box, whole)
            out[slices_of(relative(both, box))] = block[slices_of(relative(both, whole))]
        return out

    def trimmed(self, kept: BlockGrid) -> "MapBlocks":
        """Return the node that has only one box of each block."""
        blocks = Partition.of_blocks(kept.chunks)
        axes = zip(self.blocks.edges, blocks.edges, self.partition.cuts)
        cuts = tuple(tuple(new[old.searchsorted(cuts)].tolist()) for old, new, cuts in axes)
        function = partial(self._part_of_block, kept)
        return replace(self, function=function, blocks=blocks, partition=Partition(cuts))

    def _part_of_block(self, kept: BlockGrid, index: Shape, values: Sequence[HostArray]) -> object:
        part = relative(kept.box(index), self.blocks.box(index))
        return self._block(index, values)[slices_of(part)]

    def _block(self, index: Shape, values: Sequence[HostArray]) -> HostArray:
        block, shape = self.function(index, values), shape_of(self.blocks.box(index))
        if type(block) is not np.ndarray or block.dtype != self.dtype or block.shape != shape:
            raise UndeclaredBlockError
        return block
