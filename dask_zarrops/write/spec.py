"""The array that ``to_zarr`` will write to, given the shape that its source turns out to have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import isnan
from typing import Any

import numpy as np
import zarr

from dask_zarrops.config import Settings
from dask_zarrops.errors import TargetError
from dask_zarrops.kernels.blocks import DType, native
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.planner.writing import for_blocks
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.cf import missing_values_in, packing_of
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write import chunking
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.meaning.datasets import GroupRules
from dask_zarrops.write.meaning.metadata import SourceMetadata
from dask_zarrops.write.meaning.missing import value_for_masked
from dask_zarrops.write.plan import WritePlan
from dask_zarrops.write.sizes.tiling import Tiling


def writes_empty_chunks(arguments: dict[str, Any]) -> bool:
    """Whether to write chunks that are all fill. Takes that and ``config`` out of the arguments."""
    config = arguments.pop("config", None) or {}
    options = config if isinstance(config, dict) else vars(config)
    if "order" in options and arguments.get("zarr_format") == 2:
        arguments.setdefault("order", options["order"])
    default = options.get("write_empty_chunks", zarr.config.get("array.write_empty_chunks"))
    return bool(arguments.pop("write_empty_chunks", default))


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """What is known of ``to_zarr``'s target before the shape is, and makes its plan from that."""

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
        node, fill_value = self.node(shape), self.arguments.get("fill_value")
        layout, missing_value = layout_of(node), self.missing_value
        if not self.existing:
            missing_value = next(iter(missing_values_in(packing_of(node))), None)
            fill_value = None if fill_value is None else layout.fill[0]
        masked_as = value_for_masked(node, missing_value, fill_value)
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
        chunks = chunking.default_chunks(shape, self.blocks, max(1, self.dtype.itemsize))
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
            if isinstance(shards, tuple | list):
                chunks = chunking.dividing(chunks, tuple(shards))
            arguments["chunks"] = chunks
        return self.metadata.new_node(arguments, self.group_rules, declared)

    def plan(self, shape: tuple[int, ...]) -> WritePlan:
        """Return the plan that has one object in each region."""
        region = self.existing[1] if self.existing else grid.whole(shape)
        if grid.shape_of(region) != shape:
            raise TargetError(
                f"the array has shape {shape}, but its place in {self.workspace.location.label} "
                f"has shape {grid.shape_of(region)}"
            )
        node = self.node(shape)
        plan = WritePlan(
            self.workspace,
            "",
            node,
            ZarrSink.of(layout_of(node), region),
            write_empty=self.write_empty,
            existing=bool(self.existing),
            resumed=self.resumed,
            compares=self.compares,
        )
        plan.check_size(self.settings)
        return plan

    def plan_for_blocks(self, tiling: Tiling) -> WritePlan:
        plan = self.plan(tiling.shape)
        return replace(plan, sink=for_blocks(plan.sink, tiling.chunks))

    def _storable_dtype(self) -> Any:
        if self.dtype.kind == "O":
            return np.dtypes.StringDType()
        return self.dtype if self.arguments.get("zarr_format") == 2 else native(self.dtype)
