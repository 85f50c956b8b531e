"""The functions that a scan's tasks run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, flattened, native, to_host
from dask_zarrops.kernels.casts import as_declared
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.scan.plan import (
    BlockScan,
    ChunkScan,
    Outcome,
    Outcomes,
    Query,
    Reducers,
    reducer_of,
)
from dask_zarrops.scan.tally import Tally, rows_by_group
from dask_zarrops.scan.views import Segment
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import Piece

PACK_BYTES = 1 << 20
"""Small chunks are decoded side by side up to this size and counted at once, while in cache."""


def scan_batch(
    plan: tuple[ChunkScan, Sequence[Query]], number: int, *reducers: Reducers
) -> list[Outcomes]:
    """Fetch, decode and reduce one batch of tiles."""
    scan, queries = plan
    if all(reducer is None for reducer in reducers):
        return [{} for _ in queries]
    with metered() as meter:
        tally = Tally(queries, reducers, scan.settings.device, meter)
        for index, numbers in scan.batch(number):
            segment = scan.view.segments[index]
            tally.begin(index, segment.array.layout.fill)
            tiles = grid.walk(segment.region, scan.tile_shapes[index], numbers)
            pieces = segment.array.pieces(segment.region, tiles, meter)
            if scan.kept:
                _tally_by_group(scan, segment, pieces, tally, meter)
            else:
                _tally_packed(segment, pieces, tally, meter)
        return tally.outcomes()


def _tally_packed(segment: Segment, pieces: Iterable[Piece], tally: Tally, meter: Meter) -> None:
    array, layout = segment.array, segment.array.layout
    size = layout.codec.size
    pack = np.empty(max(1, PACK_BYTES // layout.chunk_bytes) * size, layout.dtype)
    spare = None
    used = covered = 0
    for key, cells, data in pieces:
        count = prod([cell.size for cell in cells])
        covered += count
        if data is None:
            tally.add_absent(0, count)
            continue
        if used + count > pack.size:
            tally.add(0, pack[:used])
            used = 0
        if count == size:
            array.decode_into(key, data, pack[used : used + size], meter)
        else:  # Padding beyond the array's edge need not be fill, so it is always cropped.
            spare = np.empty(size, layout.dtype) if spare is None else spare
            array.decode_into(key, data, spare, meter)
            values = layout.codec.shaped(spare)[grid.crops_of(cells)]
            pack[used : used + count].reshape(values.shape)[...] = values
        used += count
    if used:
        tally.add(0, pack[:used])
    meter["covered-bytes"] += covered * layout.dtype.itemsize


def _tally_by_group(
    scan: ChunkScan, segment: Segment, pieces: Iterable[Piece], tally: Tally, meter: Meter
) -> None:
    layout = segment.array.layout
    decoded = np.empty(layout.codec.size, layout.dtype)
    for key, cells, data in pieces:
        if data is None:
            values = layout.blank(tuple(cell.size for cell in cells))
        else:
            segment.array.decode_into(key, data, decoded, meter)
            values = layout.codec.shaped(decoded)[grid.crops_of(cells)]
        meter["covered-bytes"] += values.nbytes
        values, corner = segment.arranged(values, tuple(cell.start for cell in cells))
        starts = [corner[axis] for axis in scan.kept]
        for group, row in rows_by_group(values, starts, scan.kept, scan.kept_shape):
            if data is None:
                tally.add_absent(group, row.size)
            else:
                tally.add(group, flattened(row))


def scan_block(
    plan: tuple[BlockScan, Sequence[Query]],
    starts: tuple[int, ...],
    reducers: Reducers,
    *blocks: Any,
) -> list[Outcomes]:
    """Reduce one block of each array. ``starts`` is where its kept axes begin."""
    scan, queries = plan
    if reducers is None:
        return [{}]
    blocks = tuple(as_declared(block, native(dtype)) for block, dtype in zip(blocks, scan.dtypes))
    if len({block.shape for block in blocks}) > 1:
        shapes = " and ".join(str(block.shape) for block in blocks)
        raise ValueError(f"the arrays must have one shape, but their blocks have shapes {shapes}")
    with metered() as meter:
        tally = Tally(queries, [reducers], scan.settings.device, meter)
        tally.begin()
        by_array = [rows_by_group(block, starts, scan.kept, scan.kept_shape) for block in blocks]
        for rows in zip(*by_array) if blocks[0].size else ():
            group, first = rows[0]
            columns = _unmasked([row for _, row in rows])
            tally.add_masked(group, first.size - columns[0].size)
            if scan.rows:
                tally.add_rows(group, columns, scan.samples)
            else:
                tally.add(group, columns[0])
        meter["covered-bytes"] += blocks[0].nbytes
        return tally.outcomes()


def _unmasked(rows: list[Block]) -> list[Block]:
    """The rows made flat, without the places where any of them is masked."""
    masks = [np.ma.getmaskarray(row) for row in rows if np.ma.isMaskedArray(row)]
    if not masks:
        return [flattened(row) for row in rows]
    keep = ~np.logical_or.reduce(masks)
    return [flattened(np.ma.getdata(to_host(row))[keep]) for row in rows]


def merge(count: int, *arguments: Any) -> list[Outcomes]:
    """Merge partial results. The first ``count`` arguments are the queries' reducers."""
    merged = []
    for number, reducers in enumerate(arguments[:count]):
        by_group = defaultdict(list)
        for partial in arguments[count:]:
            for group, outcome in partial[number].items():
                by_group[group].append(outcome)
        merged.append({g: _merged(reducers, g, found) for g, found in by_group.items()})
    return merged


def _merged(reducers: Reducers, group: int, outcomes: list[Outcome]) -> Outcome:
    reducer = reducer_of(reducers, group)
    if len(outcomes) == 1 or reducer is None:
        return outcomes[0]
    return Outcome(sum(o.seen for o in outcomes), reducer.merge([o.state for o in outcomes]))


def pick(
    merged: list[Outcomes], number: int, reducers: Reducers, groups: int
) -> list[Outcome | None]:
    """One query's outcome for every group; None where it had no reducer."""

    def outcome(group: int) -> Outcome | None:
        if group in merged[number]:
            return merged[number][group]
        reducer = reducer_of(reducers, group)
        return None if reducer is None else Outcome(0, reducer.seal(reducer.start()))

    return [outcome(group) for group in range(groups)]
