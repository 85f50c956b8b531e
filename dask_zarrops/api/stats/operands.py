"""Lining up a function's arrays, and making one aggregation of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import isnan, prod

import numpy as np
from dask.array.core import Array

from dask_zarrops.config import Settings, current_settings
from dask_zarrops.frontends.graph.match.devices import holds_cupy
from dask_zarrops.frontends.graph.tracing.declarations import Declarations
from dask_zarrops.frontends.opening import (
    Axis,
    NotNumericError,
    Opened,
    Options,
    open_numbers,
    zero_where_missing,
)
from dask_zarrops.kernels.blocks import Shape, differs_from, host_values, native, on_device
from dask_zarrops.plan.aggregations import Aggregation, Terms
from dask_zarrops.plan.expressions import Constant, Input, Operation
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Computed, DaskBlocks
from dask_zarrops.plan.views import ArrayView, applied
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.reducers.quantiles.choosing import Series
from dask_zarrops.storage import grid

_DIFFERS = Operation(differs_from, "ignore")
_BOTH = Operation(np.logical_and, "where")
_NONZERO = Operation(np.not_equal, "where")


@dataclass(frozen=True, eq=False)
class Operands:
    """A statistic's arrays, cropped to its region, and which of their values go together.

    The weights and the condition have length 1 where they are broadcast.
    """

    sources: Terms[Opened]
    ignore: tuple[object, ...]
    grouping: Grouping

    @classmethod
    def of(
        cls,
        columns: Sequence[Opened],
        axis: Axis,
        region: object,
        ignore: object,
        storage_options: Options = None,
        weights: object = None,
        where: object = None,
        decode: bool | None = False,
        of_histogram: bool = False,
    ) -> "Operands":
        """Open the weights and ``where``, line them up with the arrays, and crop them all.

        ``decode`` is for the weights and ``where``. A histogram's weights may be complex, with
        dimension names of their own.
        """
        first = columns[0]
        if len({str(source.shape) for source in columns}) > 1:
            raise ValueError(f"the arrays must have one shape, not {[s.shape for s in columns]}")

        def fitted(name: str, source: Opened) -> Opened:
            return cropped_like(lined_up(name, source, first), first, region)

        condition = weighting = None
        if where is not None:
            condition = _open_operand("where", where, first.settings, storage_options)
            condition = fitted("where", zero_where_missing(condition, decode))
            if condition.dtype.kind == "f":
                raise NotNumericError(f"where must be booleans or integers, not {condition.dtype}")
        cropped = tuple(source.cropped(region) for source in columns)
        if weights is not None:
            kinds = "biufc" if of_histogram else "biuf"
            weighting = _open_operand(
                "weights", weights, first.settings, storage_options, decode, kinds
            )
            if of_histogram and set(weighting.names or ()).isdisjoint(first.names or ()):
                weighting = replace(weighting, names=None)
            weighting = fitted("weights", weighting)
        sources = Terms(cropped, weighting, condition)
        ignored = _checked_ignore(ignore)
        if of_histogram and any(source.is_decoded for source in columns):
            ignored += (np.nan,)  # Or a missing value would leave it without a range.
        return cls(sources, ignored, Grouping(cropped[0].kept_axes(axis)))

    @property
    def first(self) -> Opened:
        return self.sources.columns[0]

    @property
    def kept(self) -> tuple[int, ...]:
        return self.grouping.kept

    @property
    def kept_shape(self) -> Shape:
        return tuple(self.first.shape[axis] for axis in self.kept)

    @property
    def cells(self) -> int:
        return prod(self.kept_shape)

    @property
    def cell_size(self) -> float:
        return self.first.cell_size(self.kept)

    @property
    def cells_of_a_chunk(self) -> int:
        """How many cells one chunk reaches. To finish fewer would read something twice."""
        first = self.first
        if first.is_resident:
            return 1
        reach = first.view.chunk_shape() if first.view else first.as_array().chunksize
        return prod(min(reach[axis], first.shape[axis]) for axis in self.kept)

    @property
    def reads_views(self) -> bool:
        """Whether a scan's tasks can read the arrays for themselves, rather than take their blocks."""
        sources = list(self.sources)
        return any(s.view for s in sources) and all(s.view or _is_small(s) for s in sources)

    @property
    def series(self) -> Series:
        may_be_masked = not self.reads_views
        return Series(
            self.first.dtype,
            self.first.has_few_values,
            length=self.cell_size,
            cells=self.cells,
            cells_of_a_chunk=self.cells_of_a_chunk,
            may_be_missing=bool(may_be_masked or self.ignore or self.sources.where),
        )

    def aggregation(self, statistic: Statistic) -> tuple[Aggregation, list[Array]]:
        """Return the aggregation of the operands, and the dask arrays that it takes values from."""
        sources, first = list(self.sources), self.first
        if first.scattered and len(sources) == 1 and not self.kept:
            terms, arrays = first.scattered, [first.as_array()]
        elif self.reads_views:
            terms = self.sources.mapped(lambda source: _broadcast_view(source, first.shape))
            arrays = [source.array for source in sources if source.array is not None]
        else:
            arrays = self._with_the_same_blocks(statistic)
            shape = Partition.of_blocks(arrays[0].chunks).shape
            views = (_view_of_blocks(array, shape) for array in arrays)
            terms = self.sources.mapped(lambda _: next(views))
        conditions = [applied(_DIFFERS, c, Constant(v)) for c in terms.columns for v in self.ignore]
        if (where := terms.where) is not None:
            conditions.append(
                where if where.dtype == bool else applied(_NONZERO, where, Constant(0))
            )
        where = reduce(lambda a, b: applied(_BOTH, a, b), conditions) if conditions else None
        return Aggregation(replace(terms, where=where), self.grouping), arrays

    def _with_the_same_blocks(self, statistic: Statistic) -> list[Array]:
        """Return the operands as dask arrays with the same blocks, cut up to fit a task."""
        shape, sources = self.first.shape, list(self.sources)
        whole = [source for source in sources if str(source.shape) == str(shape)]
        if any(map(isnan, shape)) and len({source.as_array().numblocks for source in whole}) > 1:
            raise ValueError("arrays of unknown chunk sizes must have the same number of blocks")
        lazy = [source for source in whole if not source.is_resident] or whole
        lead = max((source.as_array() for source in lazy), key=lambda array: array.npartitions)
        chunks = list(lead.chunks)
        is_cut = any(len(sizes) > 1 for axis, sizes in enumerate(chunks) if axis not in self.kept)
        changes_layout = statistic.held_bytes and is_cut and not self.first.is_resident
        if not changes_layout:
            task_bytes = self.first.settings.task_bytes
            for axis in self.kept:
                while max(chunks[axis]) > 1:
                    if statistic.nbytes(prod(max(chunks[a]) for a in self.kept)) <= task_bytes:
                        break
                    chunks[axis] = _halved(chunks[axis])
        arrays = []
        for source in sources:
            source_chunks = tuple(
                (1,) if length == 1 else sizes for length, sizes in zip(source.shape, chunks)
            )
            array = source.as_array()
            arrays.append(
                array if str(array.chunks) == str(source_chunks) else source.as_array(source_chunks)
            )
        return arrays


def open_operands(
    x: object,
    axis: Axis,
    where: object,
    region: object,
    ignore: object,
    decode: bool | None,
    storage_options: Options,
    weights: object = None,
) -> Operands:
    """Return the operands of a statistic of one array, from the public functions' arguments."""
    source = open_numbers(x, current_settings(), storage_options, decode)
    return Operands.of([source], axis, region, ignore, storage_options, weights, where, decode)


def _open_operand(
    name: str,
    argument: object,
    settings: Settings,
    storage_options: Options,
    decode: bool | None = False,
    kinds: str = "biuf",
) -> Opened:
    options = options_for(argument, storage_options)
    try:
        return open_numbers(argument, settings, options, decode, kinds)
    except NotNumericError as error:
        raise NotNumericError(f"{name}: {error}") from None


def options_for(operand: object, storage_options: Options) -> Options:
    """Return the storage options if the operand is a URL, since nothing else takes any."""
    return storage_options if isinstance(operand, str) and "://" in operand else None


def lined_up(name: str, source: Opened, like: Opened) -> Opened:
    """Return a source with another's axes: by name where both have names, and else as in NumPy."""
    ours, theirs = source.names or (), like.names or ()
    extra = len(like.shape) - len(source.shape)
    order: list[int | None] = [None] * extra + [*range(len(source.shape))]
    is_named = bool(ours) and len(set(ours)) == len(ours) and set(ours) <= set(theirs) - {None}
    if is_named and ours != theirs:
        order = [
            ours.index(n) if n in ours and theirs.index(n) == at else None
            for at, n in enumerate(theirs)
        ]
    elif any(a != b and None not in (a, b) for a, b in zip(ours[::-1], theirs[::-1])):
        raise ValueError(f"the dimensions of {name}, {ours}, are not all among {theirs}")
    check_coordinates(name, source, like)
    lengths = zip((1 if axis is None else source.shape[axis] for axis in order), like.shape)
    if extra < 0 or not all(n in (1, m) or (isnan(n) and isnan(m)) for n, m in lengths):
        verb = "do" if name == "weights" else "does"
        raise ValueError(
            f"{name} of shape {source.shape} {verb} not broadcast to {like.shape}; axes line up "
            "from the last, so insert any that are missing, as in [:, None]"
        )
    return source.with_axes(order)


def check_coordinates(name: str, source: Opened, like: Opened) -> None:
    for dimension, labels in source.labels.items():
        if dimension in like.labels and not labels.equals(like.labels[dimension]):
            raise ValueError(
                f"the {dimension!r} coordinates of {name} are not the array's; "
                "line them up with reindex_like or xarray.align first"
            )


def cropped_like(source: Opened, like: Opened, region: object) -> Opened:
    """Crop a source to a region of ``like``, except along the axes where it is broadcast."""
    if region is None or str(source.shape) == str(like.shape):
        return source.cropped(region)
    entries = list(region) if isinstance(region, tuple | list) else [region]
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    named_axes = len(entries) - 1 if at < len(entries) else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(like.shape) - named_axes)
    like.axes_within(region)  # Raises if the region does not fit.
    source_region = (
        entry if n == m else slice(None) if isinstance(entry, slice) else 0
        for entry, n, m in zip(entries, source.shape, like.shape)
    )
    return source.cropped(tuple(source_region))


def _halved(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(half for size in sizes for half in (size - size // 2, size // 2) if half)


def _view_of_blocks(array: Array, shape: Shape) -> ArrayView:
    """Return a view of a dask array's blocks, with the whole shape even if they are broadcast."""
    blocks = DaskBlocks(array.name, array.chunks, native(array.dtype), _has_device_blocks(array))
    return ArrayView.filled(
        Input(blocks, grid.whole(shape), tuple(range(len(shape)))), shape, blocks.dtype
    )


def _has_device_blocks(array: Array) -> bool:
    """Whether an array's blocks are on a GPU.

    Dask gives ``x[mask]`` NumPy's meta, so this looks back through layers of unknown size.
    """
    if on_device(array._meta):
        return True
    graph, names, seen = array.dask, [array.name], set()
    while names:
        name = names.pop()
        seen.add(name)
        layer = graph.layers[name]
        if holds_cupy(layer):
            return True
        if any(map(isnan, (layer.collection_annotations or {}).get("shape", ()))):
            names += graph.dependencies[name] - seen
    return False


def _is_small(source: Opened) -> bool:
    array = source.as_array()
    if type(array._meta) is not np.ndarray or not array.nbytes <= source.settings.task_bytes:
        return False
    return source.is_resident or not Declarations(array.dask).doubt_about(array.name)


def _broadcast_view(source: Opened, shape: Shape) -> ArrayView:
    view = source.view
    if view is None:
        array = source.as_array()
        view = ArrayView.of(Computed(array.name, array.chunks, array.dtype))
    return view.spread(range(len(shape)), shape)


def _checked_ignore(ignore: object) -> tuple[object, ...]:
    ignore = host_values(ignore)
    if ignore is None:
        return ()
    values = tuple(ignore) if isinstance(ignore, tuple) else (ignore,)
    if not all(isinstance(v, int | float | np.bool_ | np.integer | np.floating) for v in values):
        raise TypeError(f"ignore must be one real number or a tuple of them, not {ignore!r}")
    return values
