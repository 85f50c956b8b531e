"""The part of an existing array that ``to_zarr`` writes into."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import zarr

from dask_zarrops.api.writing.fitting import as_stored_by, check_times, in_order_of
from dask_zarrops.api.writing.source import WriteInput
from dask_zarrops.config import Settings
from dask_zarrops.errors import TargetError
from dask_zarrops.plan.views import index_for
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.paths import for_writing, locate_target
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.cf import missing_values_in
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.storage.opening import StoredNode, find_node
from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.existing import existing_destination, half_applied_region
from dask_zarrops.write.origins import Origins
from dask_zarrops.write.sizes.staging import staged_chunks
from dask_zarrops.write.spec import ArraySpec, writes_empty_chunks


@dataclass(frozen=True, eq=False)
class ExistingTarget:
    """An array that exists, and the region of it that is written."""

    opened: StoredNode
    index: tuple[range | int, ...]
    write_empty: bool
    arguments: dict[str, Any]
    """At most the ``fill_value`` for masked elements."""

    @classmethod
    def at(
        cls,
        url: Any,
        component: str,
        storage_options: dict[str, Any] | None,
        region: Any,
        arguments: dict[str, Any],
    ) -> "ExistingTarget":
        if isinstance(url, zarr.Array):
            opened = find_node(url)
            arguments.setdefault("config", url.config)
        else:
            opened = find_node(locate_target(url, storage_options).child(component.strip("/")))
        write_empty = writes_empty_chunks(arguments)
        if not opened.node.is_array:
            raise TargetError(f"{opened.location.label} is a group")
        if refused := [name for name in arguments if name != "fill_value"]:
            raise TargetError(
                f"{opened.location.label} has its layout already, so {', '.join(refused)} cannot be given"
            )
        opened = replace(opened, location=for_writing(opened.location), absent_is_fill=True)
        index = index_for(() if region is None else region, opened.stored().layout.shape)
        if any(isinstance(entry, range) and entry.step < 0 for entry in index):
            raise ValueError("region must not have a negative step; reverse the array instead")
        # The region is counted in the shape that the handle remembers, but chunks keep what was appended.
        shape = list(opened.stored().with_stored_shape().layout.shape)
        opened = replace(opened, node=Node({**opened.node.document, "shape": shape}, is_array=True))
        return cls(opened, index, write_empty, arguments)

    @cached_property
    def _stored(self) -> StoredArray:
        return self.opened.stored()

    @cached_property
    def _packed(self) -> Packed:
        return Packed.at(self.opened.location, self.opened.node)

    @property
    def _box(self) -> Region:
        return tuple(range(at, at + 1) if isinstance(at, int) else at for at in self.index)

    def fitted(self, written: WriteInput, decode: bool | None) -> WriteInput:
        """Return the source with the target's axes, and as the values that the target stores."""
        source, node, dtype = written.source, self.opened.node, self._stored.layout.dtype
        axes = list(range(len(self.index)))
        if drops_axes := len(source.shape) < len(axes):
            axes = [axis for axis in axes if isinstance(self.index[axis], range)]
        names = node.dimension_names and tuple(node.dimension_names[axis] for axis in axes)
        source = in_order_of(source, written.metadata.names, names)
        if decode is not False:
            check_times(
                source, written.metadata, dtype, node.attributes, self.opened.location.label
            )
        source = as_stored_by(self._packed, dtype, source, written.metadata, decode)
        if drops_axes and len(source.shape) == len(axes):
            order = [axes.index(axis) if axis in axes else None for axis in range(len(self.index))]
            source = source.with_axes(order)
        return replace(written, source=source)

    def destination(self, resume: bool, origins: Origins) -> Destination:
        location = self.opened.location
        reads_target = bool(origins.overlap(location))
        return existing_destination(location, self._stored, self._box, resume, reads_target)

    def where_half_applied(self) -> "ExistingTarget":
        """Return the region of the array that an interrupted update has recorded, or else this one."""
        region = half_applied_region(self.opened.location)
        return self if region is None else replace(self, index=region)

    def staged_update(self, settings: Settings) -> tuple[WriteInput, Destination]:
        """Return a stand-in for the source of a half-applied update, and the write that finishes it."""
        destination = self.destination(resume=True, origins=Origins())
        shape = grid.shape_of(self._box)
        record, label = destination.workspace.record(), self.opened.location.label
        if record is None or not record.is_half_applied:
            raise TargetError(
                f"no update of {label} is half done there; for one that release 0.1 began, pass the "
                "region that it covered"
            )
        if (chunks := staged_chunks(destination.workspace, shape)) is None:
            raise TargetError(
                f"the blocks that are staged in {label} do not say where they go; repeat the call "
                "that staged them with resume=True"
            )
        never_computed = da.empty(shape, chunks=chunks, dtype=bool)
        stand_in = replace(WriteInput.of(never_computed, settings, None), is_stand_in=True)
        return stand_in, destination.continuing(record)

    def spec(self, written: WriteInput, destination: Destination) -> ArraySpec:
        missing_values = missing_values_in(self._packed.attributes) if self._packed.changes else []
        return ArraySpec(
            workspace=destination.workspace,
            settings=written.settings,
            dtype=written.array.dtype,
            blocks=written.array.chunks,
            write_empty=self.write_empty,
            arguments=self.arguments,
            existing=(self.opened.node, self._box),
            missing_value=next(iter(missing_values), None),
        )
