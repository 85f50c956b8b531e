"""The array that ``to_zarr`` will write to, given the shape that its source turns out to have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import isnan, prod
from typing import Any

import numpy as np
import zarr

from dask_zarrops.config import Settings
from dask_zarrops.errors import TargetError
from dask_zarrops.kernels.blocks import DType, native
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.visits import block_traffic
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.cf import missing_values_in, packing_of
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write import chunking, shapes
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.meaning.datasets import GroupRules
from dask_zarrops.write.meaning.metadata import SourceMetadata
from dask_zarrops.write.meaning.missing import value_for_masked
from dask_zarrops.write.plan import WritePlan
from dask_zarrops.write.sizes.tiling import GridTiling, Tiling


def writes_empty_chunks(arguments: dict[str, Any]) -> bool:
    """Take the setting out of ``create_array``'s arguments, in whichever way it was given."""
    config = arguments.pop("config", None) or {}
    given = config if isinstance(config, dict) else vars(config)
    if "order" in given and arguments.get("zarr_format") == 2:
        arguments.setdefault("order", given["order"])
    default = given.get("write_empty_chunks", zarr.config.get("array.write_empty_chunks"))
    return bool(arguments.pop("write_empty_chunks", default))


_MAX_READ_OVER_WRITTEN = 16


@dataclass(frozen=True, eq=False)
class ArraySpec:
    workspace: Workspace
    settings: Settings
    dtype: DType
    blocks: Sequence[Sequence[Any]]
    """The source's chunks as it declares them."""
    write_empty: bool
    arguments: dict[str, Any]
    metadata: SourceMetadata = field(default_factory=SourceMetadata)
    group_rules: GroupRules = field(default_factory=GroupRules)
    existing: tuple[Node, Region] | None = None
    missing_value: Any = None
    """The missing value of an array that exists."""
    resumed: bool = False
    compares: bool = False

    def node(self, shape: Sequence[Any]) -> Node:
        return self.existing[0] if self.existing else self.new_node(shape)[0]

    def conversion(self, shape: Sequence[Any]) -> Conversion:
        node, given = self.node(shape), self.arguments.get("fill_value")
        layout, missing_value = layout_of(node), self.missing_value
        if not self.existing:
            missing_value = next(iter(missing_values_in(packing_of(node))), None)
            given = None if given is None else layout.fill[0]
        masked_as = value_for_masked(node, missing_value, given)
        return Conversion(self.dtype, layout.dtype, layout.fill[0], masked_as)

    def new_node(self, shape: Sequence[Any]) -> tuple[Node, list[str]]:
        """Return a new array's metadata, and what of the source's it cannot keep.

        Unknown lengths are taken as long, which is enough to check the arguments early.
        """
        declared = tuple(shape)
        if tuple(self.arguments.get("shape", shape)) != tuple(shape) and not any(map(isnan, shape)):
            raise TargetError(f"shape={self.arguments['shape']} is not the array's, {tuple(shape)}")
        lengths = tuple(1 if isnan(length) else length for length in shape)
        shape = tuple(1 << 30 if isnan(length) else length for length in shape)
        arguments = {"dtype": self._storable_dtype(), **self.arguments, "shape": shape}
        if self.metadata.names and "_ARRAY_DIMENSIONS" not in (arguments.get("attributes") or {}):
            arguments.setdefault("dimension_names", self.metadata.names)
        chunks = shapes.default_chunks(shape, self.blocks, max(1, self.dtype.itemsize))
        names = tuple(arguments.get("dimension_names") or ())
        if chunking.is_by_name(sizes := arguments.get("chunks")):
            chunking.check_names("chunks", arguments["chunks"], names)
            arguments["chunks"] = chunking.spelled_out(sizes, names, lengths, chunks)
        if chunking.is_by_name(sizes := arguments.get("shards")):
            chunking.check_names("shards", arguments["shards"], names)
            inner = arguments.get("chunks") or chunks
            arguments["shards"] = chunking.shards_for(sizes, names, lengths, inner, chunks)
        if arguments.get("chunks") is None:
            shards = arguments.get("shards")
            shards = shards.get("shape") if isinstance(shards, dict) else shards
            shards = (shards,) * len(shape) if isinstance(shards, int) else shards
            arguments["chunks"] = (
                shapes.dividing(chunks, tuple(shards))
                if isinstance(shards, tuple | list)
                else chunks
            )
        return self.metadata.new_node(arguments, self.group_rules, declared)

    def plan(self, shape: tuple[int, ...]) -> WritePlan:
        """With one object to a region."""
        region = self.existing[1] if self.existing else grid.whole(shape)
        if grid.shape_of(region) != shape:
            raise TargetError(
                f"the array has shape {shape}, but its place in {self.workspace.location.label} "
                f"has shape {grid.shape_of(region)}"
            )
        plan = WritePlan(
            self.workspace,
            "",
            self.node(shape),
            region,
            (),
            self.write_empty,
            bool(self.existing),
            self.resumed,
            self.compares,
        )
        plan.check_size(self.settings)
        return replace(plan, region_shape=plan.layout.object_shape)

    def plan_for_blocks(self, tiling: Tiling) -> WritePlan:
        return for_blocks(self.plan(tiling.shape), tiling)

    def _storable_dtype(self) -> Any:
        if self.dtype.kind == "O":
            return np.dtypes.StringDType()
        return self.dtype if self.arguments.get("zarr_format") == 2 else native(self.dtype)


def for_blocks(plan: WritePlan, tiling: Tiling) -> WritePlan:
    return replace(
        plan, region_shape=shapes.region_shape_for_blocks(plan.layout.object_shape, tiling.chunks)
    )


def with_bounded_regions(plan: WritePlan, tiling: Tiling, settings: Settings) -> WritePlan:
    """Where blocks and objects cross, as maps and series do, a region of whole ones is far too large."""
    layout = plan.layout
    max_elements = 4 * settings.batch_bytes // max(1, layout.dtype.itemsize)
    if not isinstance(tiling, GridTiling) or not all(tiling.shape):
        return plan
    block = tuple(map(max, tiling.chunks))
    size = prod(map(min, plan.region_shape, tiling.shape))
    if size <= 4 * max(max_elements, prod(block)) or layout.dtype.kind in "OT":
        return plan
    aligned = [True] * len(block)
    return replace(
        plan,
        region_shape=shapes.region_shape_for_chunks(
            layout.object_shape, block, aligned, layout.shape, max_elements
        ),
    )


def for_view(plan: WritePlan, view: ArrayView, settings: Settings) -> WritePlan:
    chunks, layout = view.chunk_shape(), plan.layout
    aligned = [
        all(
            _first_chunk_offset(segment, axis) == positions.start % chunks[axis]
            for segment in view.segments[:2]
        )
        for axis, positions in enumerate(plan.selection)
    ]
    max_elements = 4 * settings.batch_bytes // max(1, layout.dtype.itemsize, view.dtype.itemsize)
    return replace(
        plan,
        region_shape=shapes.region_shape_for_chunks(
            layout.object_shape, chunks, aligned, layout.shape, max_elements
        ),
    )


def can_read_by_region(plan: WritePlan, view: ArrayView) -> bool:
    """Whether the tasks that write a view's regions should read it too, rather than take Dask's blocks."""
    if all(given.is_slice_of_stored for given in view.inputs):
        # Regions that suit one input then suit all, or else a change of layout does.
        return all(len(set(map(_grid_of, segment.inputs))) <= 1 for segment in view.segments)
    traffic = block_traffic(view, plan.tiles.edges).values()
    decoded = sum(own.decoded_bytes for own in traffic)
    # The tasks are counted by what they write, so they would be too few for a far larger source.
    is_in_proportion = decoded <= _MAX_READ_OVER_WRITTEN * prod(view.shape) * view.dtype.itemsize
    return is_in_proportion and not any(own.is_excessive(0) for own in traffic)


def _grid_of(given: Input) -> tuple[object, ...]:
    assert isinstance(given.source, StoredArray)
    lengths = given.source.layout.chunk_shape
    return tuple(None if a is None else (given.positions[a], lengths[a]) for a in given.axes)


def _first_chunk_offset(segment: Segment, axis: int) -> int:
    """How far into a stored chunk the view's axis would begin; -1 if it runs backwards or skips."""
    given = next(iter(segment.inputs), None)
    if given is None or (stored := given.axes[axis]) is None:
        return 0
    if not isinstance(given.source, StoredArray):
        return -1
    positions, length = given.positions[stored], given.source.layout.chunk_shape[stored]
    if not isinstance(positions, range) or positions.step != 1:
        return -1
    return (positions.start - segment.box[axis].start) % length
