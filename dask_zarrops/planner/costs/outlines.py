"""The comparison of costs, estimated quickly from the sizes that a graph declares, before tracing.

Tracing a reduction takes time too, which is lost if it is then left to stock. These estimates rule
out the graphs in which that loss would show.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dask_zarrops.config import Settings
from dask_zarrops.planner.costs.comparison import Cost, is_no_dearer, spilled_of
from dask_zarrops.storage.grid import cell_total, whole
from dask_zarrops.storage.metadata.layout import Layout

_PLANNING_TASKS = 12
"""To trace one reduction and plan its scan takes as long as Dask does over this many tasks."""
_UNNOTICED = 1 / 20
"""Planning that takes this share of stock's time may as well be risked."""
_STOCK_TASKS_PER_BLOCK = 3
"""To slice it, to reduce it, and its share of the tree."""
_CHECKS_PER_READ, _CHECKS_PER_REDUCTION = 8, 64
"""The time saved on one block, by reading it or by reducing it too, pays for checking this many tasks."""
_FEW_PARTS = 256
"""A segment or a call takes as long to plan as Dask does over a task, and this many go unnoticed."""


class Outline(NamedTuple):
    """What the layer that a reduction takes declares of itself."""

    blocks: int
    values: float
    nbytes: float


def is_worth_planning(source: Outline) -> bool:
    """Whether to plan a scan of values that need no reading is quicker than stock's reduction of them.

    Those are a small result's, or blocks that stock reads for another consumer anyway.
    """
    return is_no_dearer(
        Cost(tasks=_PLANNING_TASKS), Cost(computed_values=source.values, tasks=source.blocks)
    )


def is_worth_looking_at(tasks: int, used_blocks: int, are_reduced: bool = False) -> bool:
    """Whether enough of a layer's blocks are used to repay checking every one of its tasks."""
    return tasks <= used_blocks * (_CHECKS_PER_REDUCTION if are_reduced else _CHECKS_PER_READ)


def are_segments_worth_planning(segments: int, tasks: int) -> bool:
    """Whether a view of so many segments may be quicker than the tasks that it stands for."""
    return segments <= max(tasks, _FEW_PARTS)


def are_repeats_worth_tracing(repeated_calls: int, tasks: int) -> bool:
    """Whether the calls that a view repeats would be traced in a small share of stock's time.

    Each later step and slice goes through them all, even if the view is then left to stock.
    """
    return repeated_calls <= max(tasks * _UNNOTICED, _FEW_PARTS)


def are_slices_worth_tracing(slices: Sequence[Outline], layout: Layout) -> bool:
    """Whether the reductions of several slices of one array might pay.

    Unless they can share a scan, which only tracing shows, each decodes a chunk for each of its
    blocks. Stock decodes every chunk once.
    """
    blocks, values = sum(part.blocks for part in slices), sum(part.values for part in slices)
    chunks = min(blocks, cell_total(whole(layout.shape), layout.chunk_shape))
    ours = Cost(blocks, blocks * layout.chunk_bytes, values)
    stock = Cost(chunks, chunks * layout.chunk_bytes, values, _STOCK_TASKS_PER_BLOCK * blocks)
    planning = Cost(tasks=len(slices) * _PLANNING_TASKS / _UNNOTICED)
    return is_no_dearer(ours, stock) or is_no_dearer(planning, stock)


def are_picks_worth_tracing(picks: int, taken: Outline, tasks: int) -> bool:
    """Whether enough goes with each index of a list. Stock has sorted them already, into ``tasks``."""
    work = Cost(taken.blocks, taken.nbytes, taken.values)
    return is_no_dearer(work._replace(picks=picks), work._replace(tasks=tasks))


def is_worth_staging(stages: int, source: Outline, settings: Settings) -> bool:
    """Whether a chain of reductions might pay, each of which computes all the earlier steps again."""
    if spilled_of(source.nbytes, settings):
        return True
    # On average a stage repeats half of the chain. Stock computes each step, and then reduces it.
    return is_no_dearer(Cost(computed_values=stages / 2), Cost(computed_values=2))
