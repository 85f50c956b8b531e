"""``da.coarsen``, and xarray's ``coarsen``, which is a reshape and a reduction within each block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any

import numpy as np
from dask.array import chunk, reductions
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.utils import apply

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.metrics import metered
from dask_zarrops.reducers.coarsening import Kind, WindowStatistic
from dask_zarrops.rewrite.draft import Change, Draft
from dask_zarrops.rewrite.match.reductions import MERGES, check_options, is_reduction
from dask_zarrops.rewrite.nodes import Unfusable, call_of, is_lazy, plain_layer, reference, unknown
from dask_zarrops.rewrite.trace.trees import tree_at

_OF_NUMPY: dict[object, tuple[Kind, bool]] = {
    np.mean: ("mean", False),
    np.nanmean: ("mean", True),
    np.sum: ("sum", False),
    np.nansum: ("sum", True),
    np.min: ("min", False),
    np.amin: ("min", False),
    np.nanmin: ("min", True),
    np.max: ("max", False),
    np.amax: ("max", False),
    np.nanmax: ("max", True),
}
_OF_DASK: dict[object, tuple[Kind, bool]] = {
    reductions.mean_chunk: ("mean", False),
    chunk.sum: ("sum", False),
    chunk.nansum: ("sum", True),
    reductions.chunk_min: ("min", False),
    reductions._nanmin_skip: ("min", True),
    reductions.chunk_max: ("max", False),
    reductions._nanmax_skip: ("max", True),
}
_MAX_STEPS_AFTER_RESHAPE = 4


@dataclass(frozen=True, eq=False)
class _Coarsener:
    """What a block is can be known only when it comes, so others go to stock's own function."""

    statistic: WindowStatistic
    stock: Callable[[Any], Any]
    axes: tuple[int, ...]
    factors: Mapping[int, int] | None = None
    """If the block has yet to be given an axis through each window."""
    trims: bool = False

    def __call__(self, block: Any) -> Any:
        windows = self._in_windows(block) if type(block) is np.ndarray else None
        if windows is None or not self.statistic.accepts(windows):
            return self.stock(block)
        with reusing_memory(), metered() as meter:
            started, found = perf_counter(), self.statistic(windows, self.axes)
            meter["kernel"] += perf_counter() - started
        return found

    def _in_windows(self, block: HostArray) -> HostArray | None:
        if self.factors is None:
            return block
        pairs = [(n // (f := self.factors.get(axis, 1)), f) for axis, n in enumerate(block.shape)]
        kept = block[tuple(slice(count * factor) for count, factor in pairs)]
        fits = block.ndim == len(self.axes) and (self.trims or kept.shape == block.shape)
        return kept.reshape([length for pair in pairs for length in pair]) if fits else None


def rewrite_coarsenings(draft: Draft) -> None:
    graph = draft.original
    for name in draft.live():
        if draft.layers[name] is not graph.layers.get(name):
            continue
        is_dasks = str(name).startswith("coarsen-")
        if not (is_dasks or (is_reduction(name) and _follows_a_reshape(graph, name))):
            continue
        try:
            coarsener, source, keys = (_of_dask if is_dasks else _of_xarray)(graph, name)
        except Unfusable as reason:
            if is_dasks:
                draft.note(name, Change.DECLINED, f"coarsen: {reason}")
            continue
        tasks = {key: Task(key, coarsener, TaskRef(block)) for key, block in keys.items()}
        draft.put(name, MaterializedLayer(tasks), [source])
        draft.layers[name].annotations = None
        draft.note(
            name, Change.COARSENED, f"{coarsener.statistic.kind} of each window, block by block"
        )


def _of_dask(graph: HighLevelGraph, name: str) -> tuple[_Coarsener, str, dict[Any, Any]]:
    layer = plain_layer(graph, name)
    function, arguments = call_of(next(iter(layer.values()), None))
    if function is not apply or len(arguments) != 3 or arguments[0] is not chunk.coarsen:
        raise unknown(name)
    _, (reduction, first, factors, trims), options = arguments
    known = next((own for listed, own in _OF_NUMPY.items() if listed is reduction), None)
    if not known or options.keys() - {"dtype"} or any(map(is_lazy, options.values())):
        raise Unfusable("only mean, sum, min and max are fused, with no option but dtype")
    if reference(first) is None or len(first) < 2 or (options and known[0] in ("min", "max")):
        raise unknown(name)
    keys = {key: (first[0], *key[1:]) for key in layer}
    for key, node in layer.items():
        if node != (apply, chunk.coarsen, [reduction, keys[key], factors, trims], options):
            raise unknown(name)
    dtype = None if options.get("dtype") is None else np.dtype(options["dtype"])
    stock = partial(chunk.coarsen, reduction, axes=dict(factors), trim_excess=trims, **options)
    axes = tuple(range(1, 2 * len(first) - 2, 2))
    coarsener = _Coarsener(WindowStatistic(*known, dtype), stock, axes, dict(factors), bool(trims))
    return coarsener, first[0], keys


def _follows_a_reshape(graph: HighLevelGraph, name: str) -> bool:
    level = graph.dependencies[name]
    for _ in range(_MAX_STEPS_AFTER_RESHAPE):
        steps = (own for own in level if type(graph.layers.get(own)) is Blockwise)
        level = {other for step in steps for other in graph.dependencies[step]}
        if any(str(other).startswith("reshape-") for other in level):
            return True
    return False


def _of_xarray(graph: HighLevelGraph, name: str) -> tuple[_Coarsener, str, dict[Any, Any]]:
    tree = tree_at(graph, name)
    check_options(tree)
    first, bottom = tree.first, plain_layer(graph, tree.bottom)
    counts = tuple(bottom.numblocks[tree.source])
    is_within_blocks = len(tree.levels) == 1 and all(counts[axis] == 1 for axis in tree.axes)
    if first.function not in _OF_DASK or not is_within_blocks or tree.keepdims or not tree.kept:
        raise unknown(name)
    tree.check(MERGES[first.function], counts)
    kind, skipna = _OF_DASK[first.function]
    dtype = None if "dtype" not in first.keywords else np.dtype(first.keywords["dtype"])
    statistic = WindowStatistic(kind, skipna or "sum" in first.keywords, dtype)
    merge = call_of(next(iter(tree.levels[0].values())))[0]
    stock = partial(_as_stock, partial(first.function, **first.keywords), merge, len(tree.axes))
    keys = {
        (name, *(at[axis] for axis in tree.kept)): (tree.source, *at)
        for at in product(*map(range, counts))
    }
    return _Coarsener(statistic, stock, tree.axes), tree.source, keys


def _as_stock(first: Callable[..., Any], merge: Callable[..., Any], depth: int, block: Any) -> Any:
    nested = first(block)
    for _ in range(depth):
        nested = [nested]
    return merge(nested)
