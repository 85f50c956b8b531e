"""What ``to_zarr`` is given to write, and how a later call knows it for the same."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from dask.array.core import Array

from dask_zarrops.config import Settings
from dask_zarrops.errors import NotCarriedWarning
from dask_zarrops.frontends.graph.outline import outline_of
from dask_zarrops.frontends.opening import Opened, decoded, open_source
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.write.meaning.metadata import SourceMetadata
from dask_zarrops.write.origins import Origins


@dataclass(frozen=True, eq=False)
class WriteInput:
    source: Opened
    metadata: SourceMetadata
    origins: Origins
    is_stand_in: bool = False
    """Whether it has only the chunks of an array whose blocks are all staged already."""

    @classmethod
    def of(cls, given: object, settings: Settings, decode: bool | None) -> "WriteInput":
        """A packed array stays packed, and its metadata say so, unless ``decode`` is True."""
        source = open_source(given, settings, to_write=True)
        metadata = SourceMetadata.of(given, source)
        if source.stored:
            origins = Origins((source.stored.location,))
        elif source.is_resident or source.array is None:
            origins = Origins()
        else:
            origins = Origins.of(source.array.dask)
        for gap in origins.gaps:
            warnings.warn(gap, NotCarriedWarning, stacklevel=3)
        if not (decode and metadata.packing):
            return cls(source, metadata, origins)
        real = decoded(replace(source, packing=Packed("the source", metadata.packing)), True)
        return cls(real, metadata.decoded(), origins)

    def changed(self, source: Opened) -> "WriteInput":
        return replace(self, source=source)

    @property
    def is_in_memory(self) -> bool:
        return self.source.is_resident

    @property
    def settings(self) -> Settings:
        return self.source.settings

    @property
    def view(self) -> ArrayView | None:
        """Its view, unless that takes something from the dask array's graph."""
        view = self.source.view
        return None if view is None or view.computed else view

    @cached_property
    def array(self) -> Array:
        source = self.source
        if source.array is not None:
            return source.array
        assert source.view is not None
        return source.as_array(source.view.chunk_shape())

    @property
    def lasting_name(self) -> object:
        """Hashing an array in memory would slow every write, so resuming compares it instead."""
        if stored := self.source.stored:
            return stored.location.lasting_name(), stored.layout
        return self.array.dtype.str if self.is_in_memory else self.array.name

    @property
    def outline(self) -> object:
        """Equal for two runs of one program, even where their names are not."""
        inputs = self.source.view.inputs if self.source.view else []
        places = {array.place.path for array in self.origins.arrays}
        selections = sorted(repr((given.positions, given.axes)) for given in inputs)
        return outline_of(self.array), selections, sorted(places)
