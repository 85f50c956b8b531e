"""Coarsening any blocks: ``da.coarsen``, and xarray's, which is a reshape and a reduction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from time import perf_counter
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.frontends.graph.layers.coarsening import (
    WindowReduction,
    coarsening_in,
    is_coarsening,
    reduction_within_blocks,
)
from dask_zarrops.frontends.graph.layers.trees import tree_at
from dask_zarrops.frontends.graph.match.reductions import is_reduction
from dask_zarrops.frontends.graph.rewriting.draft import Change, Draft
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    first_call,
    outcome_of,
    plain_layer,
)
from dask_zarrops.metrics import metered
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.nodes.reduce import reduced
from dask_zarrops.reducers.groups.grouping import Grouping

_MAX_STEPS_AFTER_RESHAPE = 4


@dataclass(frozen=True, eq=False)
class _Coarsener:
    """Coarsens one block. One that is not a plain NumPy array of whole windows goes to ``stock``."""

    reduction: WindowReduction
    grouping: Grouping
    """It has no windows if the block has axes that run through each already."""
    ndim: int
    stock: Callable[[Any], Any]
    trims: bool = False

    def __call__(self, block: Any) -> Any:
        if not self._suits(block):
            return self.stock(block)
        within = (n for axis, n in enumerate(block.shape) if axis not in self.grouping.kept)
        statistic = self.reduction.statistic_for(block.dtype, prod(self.grouping.windows or within))
        if not statistic:
            return self.stock(block)
        with reusing_memory(), metered() as meter:
            started = perf_counter()
            result = reduced(Terms((block,)), self.grouping, statistic)
            meter["kernel"] += perf_counter() - started
        return result

    def _suits(self, block: Any) -> bool:
        if type(block) is not np.ndarray or block.ndim != self.ndim or not block.size:
            return False
        windows = zip(block.shape, self.grouping.windows)
        fits = all(n >= size and (self.trims or n % size == 0) for n, size in windows)
        is_broadcast = any(n > 1 and not stride for n, stride in zip(block.shape, block.strides))
        return fits and not is_broadcast


def rewrite_coarsenings(draft: Draft) -> None:
    """Replace the coarsenings that were not folded into a read, one block at a time."""
    graph = draft.original
    for name in draft.live():
        if draft.layers[name] is not graph.layers.get(name):
            continue
        if is_coarsening(name):
            replacement = draft.attempt(name, "coarsen", partial(_of_dask, graph, name))
        elif is_reduction(name) and _follows_a_reshape(graph, name):
            outcome = outcome_of(partial(_of_xarray, graph, name))
            replacement = None if isinstance(outcome, Unfusable) else outcome
        else:
            continue
        if not replacement:
            continue
        coarsener, source, keys = replacement
        tasks = {key: Task(key, coarsener, TaskRef(block)) for key, block in keys.items()}
        draft.put(name, MaterializedLayer(tasks), [source])
        draft.layers[name].annotations = None
        text = f"{coarsener.reduction.kind} of each window, block by block"
        draft.note(name, Change.COARSENED, text)


def _of_dask(graph: HighLevelGraph, name: str) -> tuple[_Coarsener, str, dict[Any, Any]]:
    layer: Any = plain_layer(graph, name)
    source, reduction, factors, trims, stock = coarsening_in(name, layer)
    keys = {key: (source, *key[1:]) for key in layer}
    coarsener = _Coarsener(reduction, Grouping.in_windows(factors), len(factors), stock, trims)
    return coarsener, source, keys


def _follows_a_reshape(graph: HighLevelGraph, name: str) -> bool:
    level = graph.dependencies[name]
    for _ in range(_MAX_STEPS_AFTER_RESHAPE):
        steps = (step for step in level if type(graph.layers.get(step)) is Blockwise)
        level = {other for step in steps for other in graph.dependencies[step]}
        if any(str(other).startswith("reshape-") for other in level):
            return True
    return False


def _of_xarray(graph: HighLevelGraph, name: str) -> tuple[_Coarsener, str, dict[Any, Any]]:
    tree = tree_at(graph, name)
    first, counts = tree.first, tuple(plain_layer(graph, tree.bottom).numblocks[tree.source])
    reduction = reduction_within_blocks(name, tree, counts)
    merge = first_call(tree.levels[0])[0]
    stock = partial(_as_stock, partial(first.function, **first.keywords), merge, len(tree.axes))
    keys = {
        (name, *(at[axis] for axis in tree.kept)): (tree.source, *at)
        for at in product(*map(range, counts))
    }
    return _Coarsener(reduction, Grouping(tree.kept), tree.ndim, stock), tree.source, keys


def _as_stock(first: Callable[..., Any], merge: Callable[..., Any], depth: int, block: Any) -> Any:
    nested = first(block)
    for _ in range(depth):
        nested = [nested]
    return merge(nested)
