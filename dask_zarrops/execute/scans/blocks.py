"""Feeding a scan with Dask's own blocks, which may be masked, of unknown size or on a device."""

import numpy as np

from dask_zarrops.execute.scans.accumulator import Accumulator
from dask_zarrops.kernels.blocks import Block, native, unrepeated
from dask_zarrops.kernels.casts import as_declared
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.aggregations import Plan
from dask_zarrops.planner.requests import Scan
from dask_zarrops.storage.grid import Region


def add_blocks(
    scan: Scan,
    boxes: list[Region],
    handed: list[list[Block]],
    accumulator: Accumulator,
    meter: Meter,
) -> None:
    """Reduce Dask's blocks. For each box, ``handed`` has one of each of the plan's dask arrays."""
    plan, by = scan.plan, scan.plan.aggregations[0].terms.by
    names = [source.token for source in plan.blocks]
    dtypes = [native(source.dtype) for source in plan.blocks]
    by_name = [dict(zip(names, map(as_declared, blocks, dtypes))) for blocks in handed]
    labels = [blocks[by.inputs[0].source.token] if by else None for blocks in by_name]
    if by:
        everything = (block for blocks in by_name for block in blocks.values())
        accumulator.placement.expect(everything, labels)
    for box, blocks, block_labels in zip(boxes, by_name, labels):
        filled = _box_filled_by(list(blocks.values()), box, plan, accumulator.needs_places)
        if all(filled):
            meter["covered-bytes"] += blocks[names[0]].nbytes
            accumulator.move_to(box)
            _add(plan, filled, blocks, block_labels, accumulator)


def _box_filled_by(blocks: list[Block], box: Region, plan: Plan, needs_places: bool) -> Region:
    """Return the box that blocks really fill. Along a reduced axis they may share any length."""
    spans = list(box)
    for axis, span in enumerate(box):
        pairs = zip(blocks, plan.blocks)
        lengths = {block.shape[axis] for block, source in pairs if source.chunks[axis] != (1,)}
        is_kept = needs_places or any(axis in each.kept for each in plan.aggregations)
        if len(lengths | {len(span)} if is_kept else lengths) > 1:
            shapes = " and ".join(str(block.shape) for block in blocks)
            raise ValueError(
                f"the arrays must have one shape, with the chunks that they declare, but their "
                f"blocks have shapes {shapes}"
            )
        if not is_kept:
            spans[axis] = range(max(lengths or {block.shape[axis] for block in blocks}))
    return tuple(spans)


def _add(
    plan: Plan,
    box: Region,
    blocks: dict[str, Block],
    labels: Block | None,
    accumulator: Accumulator,
) -> None:
    inputs = accumulator.begin(plan.segments[0])
    masks = [np.ma.getmaskarray(block) for block in blocks.values() if np.ma.isMaskedArray(block)]
    unmasked = [~np.logical_or.reduce(np.broadcast_arrays(*masks))] if masks else []
    if accumulator.placement.task_labels and isinstance(labels, np.ndarray):
        inputs = accumulator.inputs_besides_labels
    elif not np.ma.is_masked(labels):
        labels = None  # They are among the inputs.
    values = [_plain(blocks[source.source.token], bool(masks)) for source in inputs]
    with accumulator.placement.together(values + unmasked) as placed:
        by_token = {source.token: block for source, block in zip(inputs, placed)}
        accumulator.add(box, by_token, placed[-1] if masks else None, labels)


def _plain(block: Block, any_is_masked: bool) -> Block:
    if not isinstance(block, np.ndarray):
        return block
    return np.ma.getdata(block) if any_is_masked else unrepeated(block)
