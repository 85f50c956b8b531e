"""From a statistic and its operands to the lazy results that a function returns."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isnan, nan, prod

from dask.array.core import Array
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.execute.scans.graph import ScanGraph
from dask_zarrops.frontends.graph.replay import replay
from dask_zarrops.frontends.graph.results import ArrayDelayed, lazy_array, with_fused_layers
from dask_zarrops.frontends.graph.tasks import ancestors
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.planner.requests import Edges, Field, Output, Request, labels_of
from dask_zarrops.reducers.base import VALUES, Result, Statistic
from dask_zarrops.reducers.groups.labelled import by_group


class LazyResult:
    """One statistic of some operands, from which lazy arrays and Delayeds are taken."""

    def __init__(
        self,
        operands: Operands,
        statistic: Statistic,
        change: Callable[[Aggregation], Aggregation] | None = None,
        keeps_axes: bool = False,
    ) -> None:
        """With ``keeps_axes`` the statistic sees the axes as they are, not as they are stored."""
        statistic = by_group(statistic, operands.grouping)
        aggregation, arrays = operands.aggregation(statistic)
        aggregation = change(aggregation) if change else aggregation
        self._operands, self._settings = operands, operands.first.settings
        self._request = Request(
            aggregation if keeps_axes else aggregation.as_stored(), statistic, self._settings
        )
        needs = self._request.needs
        sources = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
        self._sources = with_fused_layers(sources, needs, self._settings)
        used = [
            Array(self._sources, array.name, array.chunks, meta=array._meta)
            for array in arrays
            if array.name in needs
        ]
        is_blockwise = not any(view.stored for view in aggregation.terms)
        self._scan = ScanGraph(
            [self._request],
            self._request.scan,
            partial(replay, used) if used and is_blockwise else None,
        )

    def array(
        self,
        word: str,
        dtype: DType,
        field: str = VALUES,
        before: Sequence[int] = (),
        after: Sequence[float] = (),
        keepdims: bool = False,
    ) -> Array:
        """Return a field of the result, whose own axes go ``before`` or ``after`` the kept ones.

        It is one block if that is small, and otherwise has one for each tile of cells.
        """
        aggregation = self._request.aggregation
        kept = (*self._operands.kept, *aggregation.result_axes[len(aggregation.kept) :])
        shape = aggregation.result_shape
        size = prod((*before, *shape, *after)) * dtype.itemsize
        tiles = self._scan.scan.partition.along(aggregation.result_axes).chunks
        is_large = isnan(size) or size > self._settings.batch_bytes // 4
        chunks = tiles if is_large else tuple((length,) for length in shape)
        axes = range(len(self._operands.first.shape)) if keepdims else kept
        middle = [kept.index(axis) if axis in kept else None for axis in axes]
        finish = Field(field, len(before), tuple(axis for axis in axes if axis not in kept))
        key_axes = (*[None] * len(before), *middle, *[None] * len(after))
        output = Output(self._name(word, keepdims), self._request, finish, chunks, key_axes)
        kept_sizes = [(1,) if axis is None else chunks[axis] for axis in middle]
        sizes = [*((n,) for n in before), *kept_sizes, *((n,) for n in after)]
        return lazy_array(self._graph(output), output.name, sizes, dtype)

    def edges(self, dimension: int, size: int, dtype: DType) -> Array:
        output = Output(
            self._name("edges", dimension), self._request, Edges(dimension), None, (None,)
        )
        return lazy_array(self._graph(output), output.name, [(size,)], dtype)

    def labels(self, dtype: DType) -> Array:
        output = Output(self._name("labels", None), self._request, labels_of, None, (None,))
        return lazy_array(self._graph(output), output.name, [(nan,)], dtype)

    def delayed(self, word: str, finish: Callable[[Result], object]) -> Delayed:
        """Return a Delayed of what ``finish`` makes of the result for all the cells at once."""
        chunks = tuple((length,) for length in self._operands.kept_shape)
        output = Output(self._name(word, finish), self._request, finish, chunks, None)
        return ArrayDelayed(output.name, self._graph(output))

    def _name(self, word: str, detail: object) -> str:
        operands = self._operands
        token = tokenize(self._request.token, operands.first.shape, operands.kept, detail)
        return f"zarr-{word}-{token}"

    def _graph(self, output: Output) -> HighLevelGraph:
        self._scan.add_output(output, is_a_function=True)
        layers = {**self._sources.layers, **self._scan.layers}
        needs = {**self._sources.dependencies, **self._scan.dependencies}
        live = ancestors(needs, [output.name])
        return HighLevelGraph(
            {n: v for n, v in layers.items() if n in live}, {n: needs[n] for n in live}
        )
