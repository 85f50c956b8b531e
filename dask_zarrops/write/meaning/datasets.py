"""Adding an array to a group that xarray opens, so that it still does.

xarray refuses a whole group if one array has no dimension names, or a dimension has two lengths.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import isnan

from dask_zarrops.errors import SourceError, TargetError
from dask_zarrops.storage.backends.location import Location, is_work_file
from dask_zarrops.storage.metadata.cf import packing_of
from dask_zarrops.storage.metadata.listed import listed_in
from dask_zarrops.storage.metadata.nodes import Node, read_node, with_attributes
from dask_zarrops.storage.metadata.ome import ome_in
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.write.chunking import Names

_LEVEL = re.compile(r"(s|scale|level)?_?[0-9]+")


@dataclass(frozen=True)
class GroupRules:
    """What a group asks of an array that is written into it. By default, nothing."""

    label: str = ""
    name: str = ""
    needs_names: bool = False
    lengths: dict[str, int] = field(default_factory=dict)
    """Of the dimensions that the array must agree with."""
    replaced: Node | None = None
    scalars: frozenset[str] = frozenset()
    """The names of arrays without axes, which no dimension may have."""

    @classmethod
    def of(cls, group: tuple[Location, Node] | None, target: Location) -> "GroupRules":
        above = target.parent()
        if not (group and above) or "multiscales" in ome_in(group[1].attributes):
            return cls()
        (location, node), name = group, above[1]
        arrays = {}
        for path, member in _members_of(location):
            if not member.is_array or "/" in path or member.zarr_format != node.zarr_format:
                continue
            if not _is_named(member):
                return cls()
            arrays[path] = member
        replaced = arrays.pop(name, None)
        if not (arrays or replaced):
            return cls()
        # The levels of a pyramid share names but not lengths, and are written before its attributes.
        is_level = _LEVEL.fullmatch(name) and not any(map(_is_a_variable, arrays, arrays.values()))
        lengths = {} if is_level else _lengths_in(list(arrays.values()))
        scalars = frozenset(path for path, array in arrays.items() if not array.document["shape"])
        return cls(
            label=location.label,
            name=name,
            needs_names=True,
            lengths=lengths,
            replaced=replaced,
            scalars=scalars,
        )

    def applied_to(self, node: Node, shape: tuple[float, ...]) -> Node:
        """Return the array's metadata with a name for every axis. Raises if a length disagrees."""
        if not self.needs_names:
            return node
        if not _is_named(node):
            node = _with_names(node, self._names_for(node, shape))
        if node.dimension_names:
            clashes = self.scalars.intersection(node.dimension_names)
        else:
            clashes = frozenset({self.name} & self.lengths.keys())
        if clashes:
            raise TargetError(
                f"{min(clashes)!r} would name both a scalar and a dimension in {self.label}, so "
                "xarray could no longer open the group; use another name"
            )
        for dimension, length in zip(node.dimension_names or (), shape):
            expected = self.lengths.get(dimension or "", length)
            if expected != length and not isnan(length):
                raise TargetError(
                    f"the dimension {dimension!r} has length {expected} in {self.label} and {length} "
                    "in this array, so xarray could no longer open the group; pass other "
                    "dimension_names, or write to another group"
                )
        return node

    def _names_for(self, node: Node, shape: tuple[float, ...]) -> Names:
        """Return names for the axes: those of a replaced array of this shape, or else made-up ones."""
        names = node.dimension_names
        if names is None and self.replaced and tuple(self.replaced.document["shape"]) == shape:
            names = self.replaced.dimension_names
        names = names or (None,) * len(shape)
        return tuple(name or f"{self.name}_dim_{axis}" for axis, name in enumerate(names))


def _members_of(group: Location) -> Iterator[tuple[str, Node]]:
    """Yield a group's members: those that are consolidated, and then any others."""
    yield from (listed := listed_in(group)).items()
    for name in sorted(set(group.folders()) - listed.keys()):
        try:
            node = None if is_work_file(name) else read_node(group.child(name))
        except SourceError:  # A damaged neighbour is no reason to refuse the write.
            continue
        if node:
            yield name, node


def _is_named(node: Node) -> bool:
    if node.document["shape"]:
        return None not in (node.dimension_names or (None,))
    return node.zarr_format == 3 or "_ARRAY_DIMENSIONS" in node.attributes


def _is_a_variable(name: str, node: Node) -> bool:
    """Whether it is a coordinate, or has a packing or a missing value, as xarray gives all floats."""
    is_coordinate = node.dimension_names == (name,)
    return Packed(name, packing_of(node, by_fill=False)).is_deliberate or is_coordinate


def _lengths_in(arrays: list[Node]) -> dict[str, int]:
    """Return each dimension's length, or none at all if the arrays disagree already."""
    pairs = {
        (str(name), length)
        for node in arrays
        for name, length in zip(node.dimension_names or (), node.document["shape"])
    }
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def _with_names(node: Node, names: Names) -> Node:
    if node.zarr_format == 2:
        return with_attributes(node, {**node.attributes, "_ARRAY_DIMENSIONS": list(names)})
    return replace(node, document={**node.document, "dimension_names": list(names)})
