"""Recognising the layers of ``da.store``, and the arrays that a graph both reads and writes."""

from pathlib import Path
from typing import Any, NamedTuple

import zarr
from dask.array.core import load_store_chunk
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.layers import ArraySliceDep

from dask_zarrops.frontends.graph.layers.files import is_foreign, path_of
from dask_zarrops.frontends.graph.layers.reads import array_of
from dask_zarrops.frontends.graph.tasks import Operand, blockwise_call, held, unknown
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.paths import locate
from dask_zarrops.storage.backends.places import Overlap

_NEVER_ZARR = {"numpy", "h5py", "h5netcdf", "netCDF4", "xarray"}
"""The packages whose objects, as targets, are not Zarr arrays in disguise."""


class StoreCall(NamedTuple):
    source: str
    chunks: Chunks
    target: Any
    keywords: dict[str, Any]


def is_store(layer: Layer) -> bool:
    return type(layer) is Blockwise and layer.task.func is load_store_chunk


def target_of(layer: Any) -> Any:
    return next((held(value) for value, indices in layer.indices[1:2] if indices is None), None)


def store_call(layer: Any) -> StoreCall:
    call = blockwise_call(layer)
    source, _, slices = call.arguments
    for operand in (source, slices):
        if not isinstance(operand, Operand) or operand.indices != layer.output_indices:
            raise unknown(layer.output)
    if type(blocks := layer.io_deps.get(slices.name)) is not ArraySliceDep:
        raise unknown(layer.output)
    return StoreCall(source.name, blocks.chunks, target_of(layer), call.keywords)


class Overwrites:
    """Which of a graph's reads are of arrays that it also stores into.

    Stock reads each block once, before what is made of it is stored, and jobs that change an array
    in place rely on that. So such an array must not be read later, or more often.
    """

    def __init__(self, graph: HighLevelGraph, is_on_cluster: bool) -> None:
        self._graph, self._is_on_cluster = graph, is_on_cluster
        targets = [target_of(layer) for layer in graph.layers.values() if is_store(layer)]
        self._targets: dict[object, Location] = {}
        packages = set()
        for target in {id(target): target for target in targets}.values():
            if location := _location_of(target):
                self._targets[location.__dask_tokenize__()] = location
            else:
                packages.add(type(target).__module__.partition(".")[0])
        self._others = packages - {"numpy"}
        """The packages of the targets whose place is not known."""
        self._known: dict[str, Overlap] = {}

    def of(self, reads: frozenset[str] | set[str]) -> Overlap:
        """Whether what any of these layers reads is written to."""
        if not (self._targets or self._others):
            return Overlap.NONE
        return max(map(self._of_one, reads), default=Overlap.NONE)

    def _of_one(self, read: str) -> Overlap:
        if read not in self._known:
            array = array_of(self._graph, self._graph.layers[read])
            others = self._others if is_foreign(array) else self._others - _NEVER_ZARR
            overlaps = [Overlap.POSSIBLE if others else Overlap.NONE]
            if source := _location_of(array):
                overlaps += (self._overlap(source, target) for target in self._targets.values())
            elif self._targets:
                overlaps.append(Overlap.POSSIBLE)
            self._known[read] = max(overlaps)
        return self._known[read]

    def _overlap(self, source: Location, target: Location) -> Overlap:
        """Return whether two locations overlap. A scheduler cannot resolve a worker's relative path."""
        locations = source, target
        relative = [end for end in locations if isinstance(end, LocalBackend) and end.is_relative]
        if self._is_on_cluster and len(relative) == 1:
            has_one_name = Path(source.label).name == Path(target.label).name
            return Overlap.CERTAIN if has_one_name else Overlap.POSSIBLE
        return source.place.overlap(target.place, looks_inside=False)


def _location_of(array: Any) -> Location | None:
    if isinstance(array, zarr.Array):
        return locate(array.store_path, pin=False)
    return LocalBackend(path, pinned=False) if (path := path_of(array)) else None
