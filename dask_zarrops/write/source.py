"""What ``to_zarr`` is given to write, and how a later call knows it for the same."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property

from dask.array.core import Array

from dask_zarrops.config import Settings
from dask_zarrops.errors import NotCarriedWarning
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.rewrite.outline import outline_of
from dask_zarrops.sources import Source, decoded, open_source
from dask_zarrops.write.meaning.labels import Labels
from dask_zarrops.write.origins import Origins


@dataclass(frozen=True, eq=False)
class Written:
    source: Source
    labels: Labels
    origins: Origins

    @classmethod
    def of(cls, given: object, settings: Settings, decode: bool | None) -> "Written":
        """A packed array stays packed, and its labels say so, unless ``decode`` is True."""
        source = open_source(given, settings, to_write=True)
        labels = Labels.of(given, source)
        if source.stored:
            origins = Origins((source.stored.location,))
        elif source.is_resident or source.array is None:
            origins = Origins()
        else:
            origins = Origins.of(source.array.dask)
        for gap in origins.gaps:
            warnings.warn(gap, NotCarriedWarning, stacklevel=3)
        real = decoded(source, decode or False)
        return cls(real, labels if real is source else Labels(labels.names, {}), origins)

    def changed(self, source: Source) -> "Written":
        return replace(self, source=source)

    @property
    def view(self) -> ArrayView | None:
        return self.source.direct_view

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
        return self.array.dtype.str if self.source.is_resident else self.array.name

    @property
    def outline(self) -> object:
        """Equal for two runs of one program, even where their names are not."""
        inputs = self.source.view.inputs if self.source.view else []
        places = {array.place.path for array in self.origins.arrays}
        selections = sorted(repr((given.positions, given.axes)) for given in inputs)
        return outline_of(self.array), selections, sorted(places)
