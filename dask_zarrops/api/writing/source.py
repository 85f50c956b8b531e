"""What ``to_zarr`` is given to write, and how a later call knows it for the same."""

import sys
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_zarrops.config import Settings
from dask_zarrops.errors import NotCarriedWarning, TargetError
from dask_zarrops.frontends.graph.inspecting.origins import origins_of
from dask_zarrops.frontends.graph.inspecting.outline import outline_of
from dask_zarrops.frontends.graph.inspecting.selections import is_masked_by_block, masking_in
from dask_zarrops.frontends.opening import Opened, decoded, open_source
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import FILL, GDAL_MARK, lost_precisions, packing_in
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.write.meaning.metadata import SourceMetadata
from dask_zarrops.write.origins import Origins
from dask_zarrops.write.sizes.pieces import Pieces, pieces_of

_MEANINGFUL = ("units", "calendar", GDAL_MARK)
"""The attributes of a stored array, besides its packing, without which its numbers mean something else."""


@dataclass(frozen=True, eq=False)
class WriteInput:
    """The array that ``to_zarr`` writes, what its values mean, and where they come from."""

    source: Opened
    metadata: SourceMetadata
    origins: Origins
    is_stand_in: bool = False
    """Whether it has only the chunks of an array whose blocks are all staged already."""

    @classmethod
    def of(cls, argument: object, settings: Settings, decode: bool | None) -> "WriteInput":
        """Open an array to write. A packed one stays packed unless ``decode`` is True."""
        source = open_source(argument, settings, to_write=True)
        metadata = _metadata_of(argument, source)
        if source.stored:
            origins = Origins((source.stored.location,))
        elif source.is_resident or source.array is None:
            origins = Origins()
        else:
            origins = origins_of(source.array.dask)
        for gap in origins.gaps:
            warnings.warn(gap, NotCarriedWarning, stacklevel=3)
        if not (decode and metadata.packing):
            return cls(source, metadata, origins)
        real = decoded(replace(source, packing=Packed("the source", metadata.packing)), decode)
        return cls(real, metadata.decoded(), origins)

    @property
    def is_in_memory(self) -> bool:
        return self.source.is_resident

    @property
    def settings(self) -> Settings:
        return self.source.settings

    @property
    def view(self) -> ArrayView | None:
        """The source's view, unless that takes something from the dask array's graph."""
        view = self.source.view
        return None if view is None or view.computed else view

    @cached_property
    def array(self) -> Array:
        source = self.source
        if source.array is not None:
            return source.array
        assert source.view is not None
        return source.as_array(source.view.chunk_shape())

    def pieces(self, can_stage: bool) -> Pieces:
        array = self.array
        if is_masked_by_block(array):
            raise TargetError(
                "Dask lists what a mask keeps of an array of unknown chunk sizes block by block, not "
                "in NumPy's order; call compute_chunk_sizes() on that array before masking it"
            )
        # A mask gives the sizes along one axis only.
        masking = masking_in(array) if sum(map(isnan, array.shape)) == 1 else None
        if masking:
            masking = masking._replace(
                data_view=_view_of_slices(masking.data, self.settings),
                mask_view=_view_of_slices(masking.mask, self.settings),
            )
        return pieces_of(array, masking, self.settings, can_stage)

    @property
    def lasting_name(self) -> object:
        """What identifies the source to a later call.

        An array in memory has only its dtype: a hash would slow every write, so resuming compares
        the values instead.
        """
        if stored := self.source.stored:
            return stored.location.lasting_name(), stored.layout
        return self.array.dtype.str if self.is_in_memory else self.array.name

    @property
    def outline(self) -> object:
        """A description of the source that two runs of one program share, even if their keys differ."""
        inputs = self.source.view.inputs if self.source.view else []
        places = {array.place.path for array in self.origins.arrays}
        selections = sorted(repr((view_input.positions, view_input.axes)) for view_input in inputs)
        return outline_of(self.array), selections, sorted(places)


def _view_of_slices(array: Array, settings: Settings) -> ArrayView | None:
    view = open_source(array, settings).direct_view
    return view if view and all(len(segment.inputs) == 1 for segment in view.segments) else None


def _metadata_of(argument: Any, source: Opened) -> SourceMetadata:
    """Return the metadata of ``argument``, opened as ``source``. Only xarray's keep all attributes."""
    xarray = sys.modules.get("xarray")
    names: Any = source.names
    if xarray and isinstance(argument, xarray.DataArray | xarray.Variable):
        names, attributes = tuple(map(str, names)), dict(argument.attrs)
        if GDAL_MARK in attributes and argument.dtype == argument.encoding.get("dtype"):
            # In format 3, xarray leaves GDAL's missing value in the data.
            attributes = {FILL: argument.encoding.get("fill_value"), **attributes}
    else:
        attributes = {
            name: source.attributes[name] for name in _MEANINGFUL if name in source.attributes
        }
        if not (source.packing and source.packing.is_deliberate):
            return SourceMetadata(names, None, as_json(attributes)[0], is_masked=_is_masked(source))
        attributes |= source.packing.attributes
    kept, lost = as_json(attributes, hidden=[FILL], strict=True)
    return SourceMetadata(
        names, packing_in(attributes), kept, (*lost, *lost_precisions(attributes))
    )


def _is_masked(source: Opened) -> bool:
    return source.array is not None and np.ma.isMaskedArray(source.array._meta)
